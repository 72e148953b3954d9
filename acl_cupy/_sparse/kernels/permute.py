"""Moves values of any size, and indices, through a permutation."""

from __future__ import annotations

from typing import NamedTuple

from ..._core.device import Card, Kernel, Source
from ..._core.device.declarations import I64, Address, Argument, Int, struct
from ..._core.program import Program
from ..._core.sizes import ceil_div
from ..._core.specs import PACK_BYTES, Spec, cached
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


def move_values(p: Program, values: Argument, order: Argument | None, result: Argument, scatter: bool = False) -> None:
    """result[i] = values[order[i]] or, with `scatter`, result[order[i]] = values[i]. With no `order` it copies.

    Both arrays have one axis, or a second of features.
    """
    source: Spec = values.spec
    out: Spec = result.spec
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
    r = Rearrangement._make((count, features, *strides, size // part, team_bits, scatter))
    blocks = ceil_div(count, TILE >> team_bits) if features else 0
    p.launch(VALUES[_PARTS[part], _order_type(p, order, count)], blocks, r=r, source=values, order=order, out=result)


def move_indices(
    p: Program,
    source: Argument | None,
    order: Argument | None,
    out: Argument,
    scatter: bool = False,
    shift: int = 0,
    mask: int = -1,
) -> None:
    """As `move_values`, for `index >> shift & mask` into a packed array. No `source` stands for 0, 1, 2 and so on."""
    (count,), stride = out.spec.shape, source.spec.strides[0] if source else 0
    p.launch(
        INDICES[INTEGER_C_NAMES[(source or out).spec.dtype], C_INDEX[out.spec.dtype], _order_type(p, order, count)],
        ceil_div(count, TILE),
        source=source, stride=stride, order=order, scatters=scatter, count=count, shift=shift, mask=mask, out=out,
    )  # fmt: skip


def _order_type(p: Program, order: Argument | None, count: int) -> str:
    return C_INDEX[order.spec.dtype if order else offset_dtype(p.card, count)]


@cached
def converted(card: Card, source: Spec, out: Spec) -> Program:
    """Copies the first integers of a vector, of any type and stride, to int32 or int64."""
    p = Program(card)
    move_indices(p, p.input(source), None, p.output(out))
    return p


@cached
def inverse(card: Card, order: Spec) -> Program:
    p = Program(card)
    move_indices(p, None, p.input(order), p.output(order), scatter=True)
    return p


@cached
def numbers(card: Card, out: Spec) -> Program:
    """Writes 0, 1, 2 and so on."""
    p = Program(card)
    move_indices(p, None, None, p.output(out))
    return p
