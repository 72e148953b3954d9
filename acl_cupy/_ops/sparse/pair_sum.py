"""The array API's sum of two CSR matrices, and the union of their patterns.

Index arrays are packed int32 or int64, in any mix. The count checks pointers, range and order, and is negative unless
both operands are valid and canonical; `contents` can then say why. The result's indices are of `index_dtype`, or
int64 if its entries need that.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np

from ..._device import Card, Kernel, Source, Stream
from ..._device.declarations import I64, Address
from ..plan import Spec, Workspace, planner
from ..sizes import INT32_MAX
from . import presence
from .counted import CountedPlan, vector
from .csr import C_INDEX, INT64, Csr, offset_dtype
from .factors import VALUE_TYPES, Factor
from .matrix import SparseSpec
from .merge_path import OPERANDS, STRIPES, VALUES, SumTuning

_BYTE = np.dtype(np.uint8)
_NARROW, _MIXED, _WIDE = "CsrOf<int, int, int>", "CsrOf<i64, int, int>", "CsrOf<i64, i64, i64>"
_LONG = "CsrOf<i64, i64, int>"
_SUMS = [(_NARROW, _NARROW, "int", "float"), (_LONG, _MIXED, "i64", "BFloat16"), (_WIDE, _WIDE, "i64", "Boolean")]

_SOURCE = Source("sparse/pair_sum.cu", SumTuning)
_CHECKED, _PATTERN = {"columns": I64, "counts": Address}, {"pointers": Address, "indices": Address}
_FILLING = STRIPES | {"counts": Address, "entries": I64} | _PATTERN
COUNT = Kernel(_SOURCE, "pair_count", STRIPES | _CHECKED, "threads", [(_NARROW, _LONG), (_WIDE, _WIDE)])
FILL = Kernel(_SOURCE, "pair_fill", _FILLING | VALUES, "threads", _SUMS)
SMALL = Kernel(
    _SOURCE, "pair_sum_small", OPERANDS | {"thread_steps": I64} | _CHECKED | _PATTERN | VALUES, "threads", _SUMS[:1]
)
RECORD = Kernel(
    _SOURCE, "pair_record", _FILLING | {"in_a": Address, "in_b": Address}, "threads", [(_NARROW, _LONG, "i64", "int")]
)


class _Pair(NamedTuple):
    """What all the plans here know of their operands."""

    types: tuple[str, str]
    rows: int
    columns: int
    entries_a: int
    entries_b: int

    @classmethod
    def of(cls, card: Card, a: SparseSpec, b: SparseSpec) -> _Pair:
        assert (a.layout, b.layout, a.shape) == ("csr", "csr", b.shape)
        entries = a.second.shape[0], b.second.shape[0]
        offset = C_INDEX[offset_dtype(card, *entries)]
        first, second = (f"CsrOf<{C_INDEX[m.first.dtype]}, {C_INDEX[m.second.dtype]}, {offset}>" for m in (a, b))
        return cls((first, second), *a.shape, *entries)

    @property
    def steps(self) -> int:
        return self.rows + self.entries_a + self.entries_b


class _Stripes:
    """The count that the two-launch plans share. It leaves an int64 per stripe at the start of the workspace."""

    def __init__(self, card: Card, pair: _Pair, index_dtype: np.dtype) -> None:
        self.pair, self._index_dtype, self.tuning = pair, index_dtype, SumTuning.on(card)
        split = self.tuning.split(card, pair.steps)
        self.blocks, self.sizes = split.stripes, split.arguments(pair.rows)
        self.workspace = Workspace()
        self.workspace.reserve(INT64.itemsize * self.blocks)
        self._count = COUNT.variant(self.tuning, *pair.types)

    def count(self, stream: Stream, a: Csr, b: Csr, workspace: int) -> int:
        stream.launch(self._count, self.blocks, a=a, b=b, columns=self.pair.columns, counts=workspace, **self.sizes)
        return int(np.add.reduce(stream.read(workspace, self.blocks, INT64)))

    def index_dtype(self, entries: int) -> np.dtype:
        return self._index_dtype if entries <= INT32_MAX else INT64

    def pattern(self, entries: int) -> tuple[Spec, Spec]:
        dtype = self.index_dtype(entries)
        return vector(self.pair.rows + 1, dtype), vector(entries, dtype)


def _csr(pointers: int, indices: int, entries: int) -> Csr:
    return tuple.__new__(Csr, (pointers, indices, entries, 0))


@planner
def plan_pair_sum(card: Card, a: SparseSpec, b: SparseSpec, index_dtype: np.dtype) -> CountedPlan:
    """`alpha * a + beta * b`, for packed values of the result's type.

    The inputs are A's three addresses, B's, and the two `Factor`s. The outputs are pointers, indices and values.
    """
    assert a.values.dtype == b.values.dtype
    pair, dtype = _Pair.of(card, a, b), a.values.dtype
    if pair.steps <= SumTuning.on(card).small_sum_steps:
        return _plan_small_sum(card, pair, dtype, index_dtype)
    stripes, entries_a, entries_b = _Stripes(card, pair, index_dtype), pair.entries_a, pair.entries_b
    kernels = {t: FILL.variant(stripes.tuning, *pair.types, C_INDEX[t], VALUE_TYPES[dtype]) for t in C_INDEX}

    def count(stream: Stream, *arguments: int) -> int:
        pointers_a, indices_a, _, pointers_b, indices_b, *_, workspace = arguments
        a, b = _csr(pointers_a, indices_a, entries_a), _csr(pointers_b, indices_b, entries_b)
        return stripes.count(stream, a, b, workspace)

    def late(entries: int) -> tuple[Spec, ...]:
        return *stripes.pattern(entries), vector(entries, dtype)

    def fill(
        stream: Stream, pointers_a: int, indices_a: int, values_a: int, pointers_b: int, indices_b: int, values_b: int,
        alpha: Factor, beta: Factor, pointers: int, indices: int, values: int, workspace: int, entries: int,
    ) -> None:  # fmt: skip
        stream.launch(
            kernels[stripes.index_dtype(entries)], stripes.blocks,
            a=_csr(pointers_a, indices_a, entries_a), b=_csr(pointers_b, indices_b, entries_b),
            counts=workspace, entries=entries, pointers=pointers, indices=indices,
            values_a=values_a, values_b=values_b, values_c=values, alpha=alpha, beta=beta, **stripes.sizes,
        )  # fmt: skip

    return CountedPlan((), stripes.workspace.nbytes, count, late, fill)


def _plan_small_sum(card: Card, pair: _Pair, dtype: np.dtype, index_dtype: np.dtype) -> CountedPlan:
    (types, rows, columns, entries_a, entries_b), usual = pair, SumTuning.on(card)
    tuning = dataclasses.replace(usual, threads=usual.small_threads, steps=usual.small_steps)
    kernel = SMALL.variant(tuning, *types, C_INDEX[index_dtype], VALUE_TYPES[dtype])
    thread_steps, room = tuning.split_into(1, pair.steps).thread_steps, entries_a + entries_b

    def count(
        stream: Stream, pointers_a: int, indices_a: int, values_a: int, pointers_b: int, indices_b: int, values_b: int,
        alpha: Factor, beta: Factor, pointers: int, indices: int, values: int, workspace: int,
    ) -> int:  # fmt: skip
        stream.launch(
            kernel, 1, a=_csr(pointers_a, indices_a, entries_a), b=_csr(pointers_b, indices_b, entries_b),
            rows=rows, thread_steps=thread_steps, columns=columns, counts=workspace, pointers=pointers, indices=indices,
            values_a=values_a, values_b=values_b, values_c=values, alpha=alpha, beta=beta,
        )  # fmt: skip
        return stream.read(workspace, (), INT64).item()

    outputs = vector(rows + 1, index_dtype), vector(room, index_dtype), vector(room, dtype)
    return CountedPlan(outputs, INT64.itemsize, count)


@planner
def plan_union(
    card: Card, a: SparseSpec, b: SparseSpec, index_dtype: np.dtype, terms_a: int = 1, terms_b: int = 1
) -> CountedPlan:
    """The pattern of a sum, and the presence of each of its terms, for `planned_sum`. It reads no values.

    An operand may itself be the union of several terms. The inputs are A's pointers, indices and presence, then B's;
    one term has no presence. The outputs are pointers, indices and presence.
    """
    pair = _Pair.of(card, a, b)
    stripes, most = _Stripes(card, pair, index_dtype), pair.entries_a + pair.entries_b
    # The presence of a side that has several terms is only a step towards theirs.
    spare_a, spare_b = (stripes.workspace.reserve(presence.nbytes(card, most) * (n > 1)) for n in (terms_a, terms_b))

    def count(stream: Stream, *arguments: int) -> int:
        pointers_a, indices_a, _, pointers_b, indices_b, _, workspace = arguments
        a, b = _csr(pointers_a, indices_a, pair.entries_a), _csr(pointers_b, indices_b, pair.entries_b)
        return stripes.count(stream, a, b, workspace)

    def late(entries: int) -> tuple[Spec, ...]:
        return *stripes.pattern(entries), vector((terms_a + terms_b) * presence.nbytes(card, entries), _BYTE)

    def fill(
        stream: Stream, pointers_a: int, indices_a: int, within_a: int, pointers_b: int, indices_b: int, within_b: int,
        pointers: int, indices: int, within_sum: int, workspace: int, entries: int,
    ) -> None:  # fmt: skip
        size = presence.nbytes(card, entries)
        of_a, of_b = within_sum, within_sum + terms_a * size
        in_a, in_b = workspace + spare_a if terms_a > 1 else of_a, workspace + spare_b if terms_b > 1 else of_b
        stream.fill(in_a, 0, size)
        stream.fill(in_b, 0, size)
        types = *pair.types, C_INDEX[stripes.index_dtype(entries)], C_INDEX[offset_dtype(card, entries)]
        stream.launch(
            RECORD.variant(stripes.tuning, *types), stripes.blocks,
            a=_csr(pointers_a, indices_a, pair.entries_a), b=_csr(pointers_b, indices_b, pair.entries_b),
            counts=workspace, entries=entries, pointers=pointers, indices=indices, in_a=in_a, in_b=in_b,
            **stripes.sizes,
        )  # fmt: skip
        if terms_a > 1:
            presence.plan_composition(card, entries, pair.entries_a, terms_a).run(stream, in_a, within_a, of_a, 0)
        if terms_b > 1:
            presence.plan_composition(card, entries, pair.entries_b, terms_b).run(stream, in_b, within_b, of_b, 0)

    return CountedPlan((), stripes.workspace.nbytes, count, late, fill)
