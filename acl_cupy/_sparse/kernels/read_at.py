"""One compressed matrix's values at the stored entries of another, which is the gradient of a sum by one term."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..._core.device import Card, Kernel, Source
from ..._core.device.declarations import I64, Address, Int, struct
from ..._core.program import Program
from ..._core.sizes import ceil_div
from ..._core.specs import Spec, cached, packed_spec
from .csr import C_INDEX, INT32, Csr, SparseSpec, offset_dtype, vector
from .merge_path import STRIPES, SumTuning

_PARTS = {1: "u8", 2: "u16", 4: "u32", 8: "u64"}
_LARGEST_TEAM = 32


@struct
class ValueShape(NamedTuple):
    parts: I64  # of one entry's value, with all its features
    team_bits: Int  # 2^team_bits threads share an entry
    slices: Int  # blocks that share a stripe


READ_AT = Kernel(
    Source("sparse/read_at.cu", SumTuning),
    "read_at",
    STRIPES | {"columns": I64, "shape": ValueShape, "values": Address, "out": Address, "is_refused": Address},
    "threads",
    samples=[
        ("CsrOf<int, int, int>", "CsrOf<i64, i64, int>", "u32"),
        ("CsrOf<i64, i64, i64>", "CsrOf<i64, i64, i64>", "u64"),
    ],
)


@cached
def read_at(card: Card, source: SparseSpec, target: SparseSpec, values: Spec) -> Program:
    """It takes both patterns' pointers and indices, and then the source's packed values, which may have features.

    The outputs are the target's values, and flags that are all 0 if both patterns are valid and canonical.
    """
    assert (source.layout, source.shape) == (target.layout, target.shape)
    p, tuning, (rows, columns) = Program(card), SumTuning.on(card), source.shape_as(source.layout)
    a, b = (Csr(p.input(), p.input(), each.entries) for each in (source, target))
    stripes, stripe_steps, thread_steps = tuning.split(card, rows + source.entries + target.entries)

    features = values.shape[1:]
    nbytes = values.dtype.itemsize * math.prod(features)
    part = math.gcd(max(_PARTS), values.misalignment, nbytes)
    team_bits = (min(nbytes // part or 1, _LARGEST_TEAM) - 1).bit_length()
    slices = min(ceil_div(nbytes // part, 1 << team_bits), card.multiprocessors * tuning.resident // stripes) or 1

    offset = C_INDEX[offset_dtype(card, source.entries, target.entries)]
    types = (f"CsrOf<{C_INDEX[each.first.dtype]}, {C_INDEX[each.second.dtype]}, {offset}>" for each in (source, target))
    p.launch(
        READ_AT.variant(tuning, *types, _PARTS[part]), stripes * slices,
        a=a, b=b, rows=rows, columns=columns, stripe_steps=stripe_steps, thread_steps=thread_steps,
        shape=ValueShape(nbytes // part, team_bits, slices), values=p.input(),
        out=p.output(packed_spec((target.entries, *features), values.dtype)),
        is_refused=p.output(vector(stripes, INT32)),
    )  # fmt: skip
    return p
