"""Moves values of any size, and indices, through a permutation."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._core.device import Card, Kernel, Source, Stream
from ..._core.device.declarations import I64, Address, Int, pack, struct
from ..._core.program import launch_now
from ..._core.sizes import ceil_div
from ..._core.specs import PACK_BYTES, Plan, Spec, cached
from ..._core.types import INTEGER_C_NAMES
from .csr import C_INDEX, offset_dtype

THREADS, BATCH = 256, 4
TILE = THREADS * BATCH
MOST_VALUE_BYTES = PACK_BYTES
_PARTS = {1: "u8", 2: "u16", 4: "u32", 8: "u64", 16: "u128"}


@struct
class Rearrangement(NamedTuple):
    """A feature is `parts` consecutive parts, and the strides count parts."""

    entries: I64
    features: I64
    source_stride: I64
    source_feature_stride: I64
    out_stride: I64
    out_feature_stride: I64
    parts: Int
    team_bits: Int  # 2^team_bits threads share an entry
    scatters: Int


_SOURCE = Source("sparse/permute.cu", THREADS=THREADS, BATCH=BATCH)
VALUES = Kernel(
    _SOURCE,
    "permute_values",
    {"r": Rearrangement, "source": Address, "order": Address, "out": Address},
    THREADS,
    samples=[("u128", "int"), ("u8", "i64")],
)
_ROUTE = {"source": Address, "stride": I64, "order": Address, "scatters": Int, "count": I64}
INDICES = Kernel(
    _SOURCE,
    "permute_indices",
    _ROUTE | {"shift": Int, "mask": I64, "out": Address},
    THREADS,
    samples=[("i64", "int", "i64")],
)


@cached
def plan(card: Card, source: Spec, out: Spec, order: np.dtype | None, scatter: bool = False) -> Plan:
    """`run(stream, source, order, out, 0)` makes out[i] = source[order[i]]; `scatter`, out[order[i]] = source[i].

    Both arrays have one axis, or a second of features. With no `order` it copies.
    """
    count, features, *_ = *(source if scatter else out).shape, 1
    size = source.dtype.itemsize
    (source_step, source_feature_step, *_), (out_step, out_feature_step, *_) = (
        [size * stride for stride in (*spec.strides, 1)] for spec in (source, out)
    )
    is_one_run = features == 1 or source_feature_step == out_feature_step == size
    alignment = PACK_BYTES | source.misalignment | out.misalignment
    alignment |= size * features | source_step | out_step if is_one_run else size
    part = alignment & -alignment
    if is_one_run:  # an entry's features are one run of bytes, which is cut into the widest parts that are aligned
        features, size, source_feature_step, out_feature_step = size * features // part, part, part, part
    team_bits = min(features - 1, THREADS - 1).bit_length()
    strides = (step // part for step in (source_step, source_feature_step, out_step, out_feature_step))
    r = pack(Rearrangement._make((count, features, *strides, size // part, team_bits, scatter)))
    kernel = VALUES[_PARTS[part], C_INDEX[offset_dtype(card, count) if order is None else order]]
    blocks = ceil_div(count, TILE >> team_bits) if features else 0

    def run(stream: Stream, source: int, order: int, out: int, workspace: int) -> None:
        if blocks:
            launch_now(stream, kernel, blocks, r=r, source=source, order=order, out=out)

    return Plan((), 0, run)


def plan_bits(
    source: Spec | None,
    count: int,
    out: np.dtype,
    order: np.dtype,
    shift: int = 0,
    mask: int = -1,
    scatter: bool = False,
) -> Plan:
    """As `plan`, for `index >> shift & mask` into a packed array. No `source` stands for 0, 1, 2 and so on."""
    kernel = INDICES[INTEGER_C_NAMES[source.dtype if source else out], C_INDEX[out], C_INDEX[order]]
    constants = {"stride": source.strides[0] if source else 0, "scatters": scatter, "shift": shift, "mask": mask}

    def run(stream: Stream, source: int, order: int, out: int, workspace: int) -> None:
        if count:
            launch_now(
                stream, kernel, ceil_div(count, TILE), source=source, order=order, count=count, out=out, **constants
            )

    return Plan((), 0, run)


@cached
def plan_indices(card: Card, source: Spec | None, count: int, out: np.dtype) -> Plan:
    """`run(stream, source, out, 0)` copies integers of any type and stride to int32 or int64."""
    copy = plan_bits(source, count, out, offset_dtype(card, count)).run
    return Plan((), 0, lambda stream, source, out, workspace: copy(stream, source, 0, out, 0))


@cached
def plan_inverse(card: Card, order: Spec) -> Plan:
    """`run(stream, order, inverse, 0)`, for packed arrays of one type."""
    number = plan_bits(None, order.shape[0], order.dtype, order.dtype, scatter=True).run
    return Plan((), 0, lambda stream, order, inverse, workspace: number(stream, 0, order, inverse, 0))
