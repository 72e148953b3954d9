"""The array API's sum of two CSR matrices, and the union of their patterns.

Index arrays are packed int32 or int64, in any mix. The count checks pointers, range and order, and is negative unless
both operands are valid and canonical; `contents` can then say why. The result's indices are of `index_dtype`, or
int64 if its entries need that.
"""

from __future__ import annotations

import numpy as np

from ..._core.device import Card, Kernel, Source
from ..._core.device.declarations import I64, Address, Argument, constant
from ..._core.program import WORKSPACE_ALIGNMENT, Program
from ..._core.sizes import INT32_MAX, ceil_div, round_up
from ..._core.specs import cached
from . import presence
from .csr import BYTE, C_INDEX, INT64, Csr, SparseSpec, offset_dtype, vector
from .factors import VALUE_TYPES, Factor
from .merge_path import OPERANDS, STRIPES, VALUES, SumTuning

# What the count keeps of a tile: something for each thread, and a header.
_KEPT_SHARE_BYTES, _KEPT_HEADER_BYTES = constant("KEPT_SHARE_BYTES", 16), constant("KEPT_HEADER_BYTES", 64)

_NARROW, _MIXED, _WIDE = "CsrOf<int, int, int>", "CsrOf<i64, i64, int>", "CsrOf<i64, i64, i64>"
_SOURCE, _PATTERN = Source("sparse/pair_sum.cu", SumTuning), {"pointers": Address, "indices": Address}
_KEPT = {"counts": Address, "kept": Address}
_REPLAY = {"indices_a": Address, "indices_b": Address, **_KEPT, "tiles": I64, "stripe_tiles": I64, "entries": I64}
COUNT = Kernel(
    _SOURCE,
    "pair_count",
    STRIPES | {"columns": I64, "stripe_tiles": I64} | _KEPT,
    "threads",
    samples=[(_NARROW, _MIXED), (_WIDE, _WIDE)],
)
FILL = Kernel(
    _SOURCE,
    "pair_fill",
    _REPLAY | _PATTERN | VALUES,
    "threads",
    samples=[("int", "int", "int", "int", "float"), ("i64", "int", "i64", "i64", "Complex<double>")],
)
RECORD = Kernel(
    _SOURCE,
    "pair_record",
    _REPLAY | _PATTERN | {"in_a": Address, "in_b": Address},
    "threads",
    samples=[("int", "i64", "int", "i64", "int")],
)
SMALL = Kernel(
    _SOURCE,
    "pair_sum_small",
    OPERANDS | {"thread_steps": I64, "columns": I64} | _PATTERN | VALUES,
    "threads",
    samples=[(_MIXED, _MIXED, "i64", "BFloat16")],
)


class Pair:
    """Two operands' sizes and types, and how their merge is cut. It is hashed by identity, which is cheap.

    The count leaves `kept_bytes` for the program that follows it: an int64 for each stripe, and then the tiles' bits.
    """

    def __init__(self, card: Card, a: SparseSpec, b: SparseSpec, index_dtype: np.dtype) -> None:
        assert (a.layout, b.layout, a.shape) == ("csr", "csr", b.shape)
        self.card, self.index_dtype, self.value_dtype = card, index_dtype, a.values.dtype
        self.rows, self.columns = a.shape
        self.entries_a, self.entries_b = a.entries, b.entries
        self.steps = self.rows + self.entries_a + self.entries_b
        offset = C_INDEX[offset_dtype(card, self.entries_a, self.entries_b)]
        self.pattern_types = [f"CsrOf<{C_INDEX[m.first.dtype]}, {C_INDEX[m.second.dtype]}, {offset}>" for m in (a, b)]
        self.replay_types = C_INDEX[a.second.dtype], C_INDEX[b.second.dtype], offset
        self.tuning = tuning = SumTuning.on(card)
        self.is_small = self.steps <= tuning.small_sum_steps
        self.stripes, self.stripe_steps, self.thread_steps = tuning.split(card, self.steps)
        tile_steps = tuning.threads * self.thread_steps
        self.tiles, self.stripe_tiles = ceil_div(self.steps, tile_steps), self.stripe_steps // tile_steps
        self.count_bytes = round_up(INT64.itemsize * self.stripes, WORKSPACE_ALIGNMENT)
        self.kept_bytes = self.count_bytes + self.tiles * (tuning.threads * _KEPT_SHARE_BYTES + _KEPT_HEADER_BYTES)

    def index_dtype_for(self, entries: int) -> np.dtype:
        return self.index_dtype if entries <= INT32_MAX else INT64


pair_of = cached(Pair)


@cached
def in_one_block(pair: Pair) -> Program:
    """`alpha * a + beta * b`, into arrays with room for both operands' entries. The last pointer is the count."""
    p, tuning, room = Program(pair.card), pair.tuning.for_one_block, pair.entries_a + pair.entries_b
    a, values_a = Csr(p.input(), p.input(), pair.entries_a), p.input()
    b, values_b = Csr(p.input(), p.input(), pair.entries_b), p.input()
    alpha, beta = p.value(Factor), p.value(Factor)
    pointers, indices = p.output(vector(pair.rows + 1, pair.index_dtype)), p.output(vector(room, pair.index_dtype))
    values = p.output(vector(room, pair.value_dtype))
    p.launch(
        SMALL.variant(tuning, *pair.pattern_types, C_INDEX[pair.index_dtype], VALUE_TYPES[pair.value_dtype]), 1,
        a=a, b=b, rows=pair.rows, columns=pair.columns, thread_steps=tuning.split_into(1, pair.steps).thread_steps,
        pointers=pointers, indices=indices,
        values_a=values_a, values_b=values_b, values_c=values, alpha=alpha, beta=beta,
    )  # fmt: skip
    return p


@cached
def count(pair: Pair) -> Program:
    """The sum has as many entries as its stripes' counts add up to."""
    p = Program(pair.card)
    a, b, kept = Csr(p.input(), p.input(), pair.entries_a), Csr(p.input(), p.input(), pair.entries_b), p.input()
    p.launch(
        COUNT.variant(pair.tuning, *pair.pattern_types), pair.stripes,
        a=a, b=b, rows=pair.rows, columns=pair.columns, stripe_steps=pair.stripe_steps, thread_steps=pair.thread_steps,
        stripe_tiles=pair.stripe_tiles, counts=kept, kept=kept + pair.count_bytes,
    )  # fmt: skip
    return p


def _replayed(p: Program, pair: Pair) -> dict[str, Argument | int]:
    """The first arguments of a program that follows the count: A's indices, B's, and what the count has kept."""
    indices_a, indices_b, kept = p.input(), p.input(), p.input()
    return {
        "indices_a": indices_a, "indices_b": indices_b, "counts": kept, "kept": kept + pair.count_bytes,
        "tiles": pair.tiles, "stripe_tiles": pair.stripe_tiles,
    }  # fmt: skip


@cached
def fill(pair: Pair, index_dtype: np.dtype) -> Program:
    """`alpha * a + beta * b`, for packed values of the result's type."""
    p = Program(pair.card)
    replayed, values_a, values_b = _replayed(p, pair), p.input(), p.input()
    alpha, beta, entries = p.value(Factor), p.value(Factor), p.value(I64)
    pointers, indices, values = p.input(), p.input(), p.input()
    p.launch(
        FILL.variant(pair.tuning, *pair.replay_types, C_INDEX[index_dtype], VALUE_TYPES[pair.value_dtype]),
        pair.stripes, **replayed, entries=entries, pointers=pointers, indices=indices,
        values_a=values_a, values_b=values_b, values_c=values, alpha=alpha, beta=beta,
    )  # fmt: skip
    return p


@cached
def record(pair: Pair, entries: int, terms_a: int, terms_b: int) -> Program:
    """The pattern of the sum, and the presence of each of its terms, for `planned_sum`. It reads no values.

    An operand may itself be the union of several terms, whose presence in it is an input.
    """
    p, index_dtype, size = Program(pair.card), pair.index_dtype_for(entries), presence.nbytes(pair.card, entries)
    replayed, within_a, within_b = _replayed(p, pair), p.input(), p.input()
    pointers, indices = p.output(vector(pair.rows + 1, index_dtype)), p.output(vector(entries, index_dtype))
    of_a = p.output(vector((terms_a + terms_b) * size, BYTE))
    of_b = of_a + terms_a * size
    # The presence of a side that has several terms is only a step towards theirs.
    in_a, in_b = p.scratch(size) if terms_a > 1 else of_a, p.scratch(size) if terms_b > 1 else of_b
    p.fill(in_a, 0, size)
    p.fill(in_b, 0, size)
    types = *pair.replay_types, C_INDEX[index_dtype], C_INDEX[offset_dtype(pair.card, entries)]
    p.launch(
        RECORD.variant(pair.tuning, *types), pair.stripes,
        **replayed, entries=entries, pointers=pointers, indices=indices, in_a=in_a, in_b=in_b,
    )  # fmt: skip
    if terms_a > 1:
        presence.compose(p, in_a, within_a, of_a, entries, pair.entries_a, terms_a)
    if terms_b > 1:
        presence.compose(p, in_b, within_b, of_b, entries, pair.entries_b, terms_b)
    return p
