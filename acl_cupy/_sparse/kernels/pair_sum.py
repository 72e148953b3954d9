"""The array API's sum of two CSR matrices, and the union of their patterns.

Index arrays are packed int32 or int64, in any mix. The count checks pointers, range and order, and is negative unless
both operands are valid and canonical; its low bits then hint at why. The result's indices are of `index_dtype`, or
int64 if its entries need that.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._core.device import Card, Kernel, Source
from ..._core.device.declarations import I64, Address, Argument, constant
from ..._core.program import WORKSPACE_ALIGNMENT, Program
from ..._core.sizes import INT32_MAX, ceil_div, round_up
from ..._core.specs import cached
from . import presence
from .csr import BYTE, C_INDEX, INT64, Csr, SparseSpec, offset_dtype, vector
from .factors import VALUE_TYPES, Factor, computed
from .merge_path import OPERANDS, STRIPES, VALUES, Split, SumTuning

# What the count keeps of a tile: something for each thread, and a header.
_KEPT_SHARE_BYTES, _KEPT_HEADER_BYTES = constant("KEPT_SHARE_BYTES", 16), constant("KEPT_HEADER_BYTES", 64)

_NARROW, _MIXED, _WIDE = "CsrOf<int, int, int>", "CsrOf<i64, i64, int>", "CsrOf<i64, i64, i64>"
_SOURCE, _PATTERN = Source("sparse/pair_sum.cu", SumTuning), {"pointers": Address, "indices": Address}
_PLAIN = "Scaled<float, float>"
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
    samples=[
        ("int", "int", "int", "int", "float", _PLAIN, _PLAIN),
        ("i64", "int", "i64", "i64", "Complex<double>", "Scaled<Complex<double>, Complex<double>>", _PLAIN),
    ],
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
    samples=[(_MIXED, _MIXED, "i64", "BFloat16", _PLAIN, "Scaled<BFloat16, BFloat16>")],
)


class Merge:
    """The types of a sum, and how its merge is cut. Sums of nearly the same size share one, and so their programs.

    The count leaves `kept_bytes` for the program that follows it: an int64 for each stripe, and then the tiles' bits.
    """

    def __init__(
        self, card: Card, index_dtypes: tuple[np.dtype, ...], offsets: np.dtype, split: Split, tiles: int
    ) -> None:
        pointers_a, indices_a, pointers_b, indices_b, offset = (C_INDEX[each] for each in (*index_dtypes, offsets))
        self.pattern_types = (
            f"CsrOf<{pointers_a}, {indices_a}, {offset}>",
            f"CsrOf<{pointers_b}, {indices_b}, {offset}>",
        )
        self.replay_types = indices_a, indices_b, offset
        self.card, self.tuning, self.tiles = card, SumTuning.on(card), tiles
        self.stripes, self.stripe_steps, self.thread_steps = split
        self.stripe_tiles = self.stripe_steps // (self.tuning.threads * self.thread_steps)
        self.count_bytes = round_up(INT64.itemsize * self.stripes, WORKSPACE_ALIGNMENT)
        self.kept_bytes = self.count_bytes + tiles * (self.tuning.threads * _KEPT_SHARE_BYTES + _KEPT_HEADER_BYTES)


_merge = cached(Merge)  # which is then hashed by identity


class Sizes(NamedTuple):
    """The first arguments of a program that merges."""

    rows: int
    columns: int
    entries_a: int
    entries_b: int


class PairTypes(NamedTuple):
    """Of the values. A 16-bit float is float32 inside the kernel, until the sum is stored."""

    a: np.dtype
    product_a: np.dtype
    b: np.dtype
    product_b: np.dtype
    result: np.dtype

    @classmethod
    def all(cls, dtype: np.dtype) -> PairTypes:
        return cls._make([dtype] * len(cls._fields))

    def sums_as_stored(self, side: int) -> bool:
        """Whether A's or B's duplicates are summed in the type of its values."""
        values, product = (self.b, self.product_b) if side else (self.a, self.product_a)
        return values == computed(product)

    @property
    def in_c(self) -> tuple[str, str, str]:
        a, product_a, b, product_b, result = (VALUE_TYPES[each] for each in self)
        return result, f"Scaled<{a}, {product_a}>", f"Scaled<{b}, {product_b}>"


class Pair:
    """What a call knows of its two operands before it reads them."""

    def __init__(
        self, card: Card, a: SparseSpec, b: SparseSpec, index_dtype: np.dtype, types: PairTypes | None = None
    ) -> None:
        assert (a.layout, b.layout, a.shape) == ("csr", "csr", b.shape)
        self.sizes = rows, _, entries_a, entries_b = Sizes(*a.shape, a.entries, b.entries)
        self.rows, self.most_entries = rows, entries_a + entries_b
        self.index_dtype, self.types = index_dtype, types or PairTypes.all(a.values.dtype)
        tuning, steps = SumTuning.on(card), rows + self.most_entries
        split, index_dtypes = tuning.split(card, steps), (a.first.dtype, a.second.dtype, b.first.dtype, b.second.dtype)
        tiles = ceil_div(steps, tuning.threads * split.thread_steps)
        self.merge = _merge(card, index_dtypes, offset_dtype(card, entries_a, entries_b), split, tiles)
        self.is_small = steps <= tuning.small_sum_steps
        self.steps_in_one_block = tuning.for_one_block.split_into(1, steps).thread_steps if self.is_small else 0

    def index_dtype_for(self, entries: int) -> np.dtype:
        return self.index_dtype if entries <= INT32_MAX else INT64


pair_of = cached(Pair)


def _operands(p: Program) -> dict[str, Argument | Csr]:
    """The `Sizes`, and then the pointers and indices of A and of B."""
    rows, columns, entries_a, entries_b = (p.value(I64) for _ in Sizes._fields)
    a, b = (Csr._make((p.input(), p.input(), entries, 0)) for entries in (entries_a, entries_b))
    return {"a": a, "b": b, "rows": rows, "columns": columns}


def _values(p: Program) -> dict[str, Argument]:
    """The operands' values and factors, and then the result's three arrays."""
    terms = {"values_a": p.input(), "values_b": p.input(), "alpha": p.value(Factor), "beta": p.value(Factor)}
    return terms | {"pointers": p.input(), "indices": p.input(), "values_c": p.input()}


@cached
def in_one_block(merge: Merge, thread_steps: int, index_dtype: np.dtype, values: PairTypes) -> Program:
    """`alpha * a + beta * b`, into arrays with room for both operands' entries. The last pointer is the count."""
    p, types = Program(merge.card), (*merge.pattern_types, C_INDEX[index_dtype], *values.in_c)
    p.launch(
        SMALL.variant(merge.tuning.for_one_block, *types), 1, thread_steps=thread_steps, **_operands(p), **_values(p)
    )
    return p


@cached
def count(merge: Merge) -> Program:
    """The sum has as many entries as its stripes' counts add up to."""
    p = Program(merge.card)
    operands, kept = _operands(p), p.input()
    p.launch(
        COUNT.variant(merge.tuning, *merge.pattern_types), merge.stripes, **operands,
        stripe_steps=merge.stripe_steps, thread_steps=merge.thread_steps, stripe_tiles=merge.stripe_tiles,
        counts=kept, kept=kept + merge.count_bytes,
    )  # fmt: skip
    return p


def _replayed(p: Program, merge: Merge) -> dict[str, Argument | int]:
    """The first arguments of a program that follows the count: A's indices, B's, and what the count has kept."""
    indices_a, indices_b, kept = p.input(), p.input(), p.input()
    return {
        "indices_a": indices_a, "indices_b": indices_b, "counts": kept, "kept": kept + merge.count_bytes,
        "tiles": merge.tiles, "stripe_tiles": merge.stripe_tiles,
    }  # fmt: skip


@cached
def fill(merge: Merge, index_dtype: np.dtype, values: PairTypes) -> Program:
    """`alpha * a + beta * b`, for packed values."""
    p = Program(merge.card)
    kernel = FILL.variant(merge.tuning, *merge.replay_types, C_INDEX[index_dtype], *values.in_c)
    p.launch(kernel, merge.stripes, **_replayed(p, merge), entries=p.value(I64), **_values(p))
    return p


@cached
def record(pair: Pair, entries: int, terms_a: int, terms_b: int) -> Program:
    """The pattern of the sum, and the presence of each of its terms, for `planned_sum`. It reads no values.

    An operand may itself be the union of several terms, whose presence in it is an input.
    """
    merge = pair.merge
    p, index_dtype, size = Program(merge.card), pair.index_dtype_for(entries), presence.nbytes(merge.card, entries)
    replayed, within_a, within_b = _replayed(p, merge), p.input(), p.input()
    pointers, indices = p.output(vector(pair.rows + 1, index_dtype)), p.output(vector(entries, index_dtype))
    of_a = p.output(vector((terms_a + terms_b) * size, BYTE))
    of_b = of_a + terms_a * size
    # The presence of a side that has several terms is only a step towards theirs.
    in_a, in_b = p.scratch(size) if terms_a > 1 else of_a, p.scratch(size) if terms_b > 1 else of_b
    p.fill(in_a, 0, size)
    p.fill(in_b, 0, size)
    types = *merge.replay_types, C_INDEX[index_dtype], C_INDEX[offset_dtype(merge.card, entries)]
    p.launch(
        RECORD.variant(merge.tuning, *types), merge.stripes,
        **replayed, entries=entries, pointers=pointers, indices=indices, in_a=in_a, in_b=in_b,
    )  # fmt: skip
    if terms_a > 1:
        presence.compose(p, in_a, within_a, of_a, entries, pair.sizes.entries_a, terms_a)
    if terms_b > 1:
        presence.compose(p, in_b, within_b, of_b, entries, pair.sizes.entries_b, terms_b)
    return p
