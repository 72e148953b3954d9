"""Any operand as canonical rows or columns: one program sorts it and counts its distinct entries, another joins them.

The two are run on one workspace, which starts with the stripes' counts. The index arrays of `a` are packed.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..._core.device import Card, Kernel, Source
from ..._core.device.declarations import I64, Address, Argument, Int
from ..._core.program import Program
from ..._core.sizes import INT32_MAX, ceil_div
from ..._core.specs import Spec, cached
from ..._core.tuning import Tuning, estimated
from . import ordering, planned_sum
from .csr import C_INDEX, INT32, Csr, SparseSpec, offset_dtype, vector

THREADS, ITEMS = 256, 8
TILE = THREADS * ITEMS


@dataclass(frozen=True)
class RunTuning(Tuning):
    resident: int = estimated(3, sweep=(2, 3))  # stripes per multiprocessor
    shortest_stripe: int = estimated(TILE, sweep=(TILE, 4 * TILE))


_SOURCE = Source("sparse/duplicates.cu", RunTuning, THREADS=THREADS, ITEMS=ITEMS)
_PATTERN, _WIDTHS = {"a": Csr, "rows": Int}, [("int", "int"), ("i64", "i64")]
_FINDING = {"stripe_entries": I64, "counts": Address, "runs": Address, "columns": Address}
FIND_RUNS = Kernel(_SOURCE, "find_runs", _PATTERN | _FINDING, THREADS, _WIDTHS)
POINT_AT_RUNS = Kernel(_SOURCE, "point_at_runs", _PATTERN | {"runs": Address, "count": I64}, THREADS, _WIDTHS)


def stripes(card: Card, entries: int) -> int:
    tuning = RunTuning.on(card)
    return min(ceil_div(entries, tuning.shortest_stripe), tuning.resident * card.multiprocessors)


class Known(NamedTuple):
    """What spares the sort some work."""

    is_sorted: bool = False  # by rows or by columns, so only duplicates keep it from being canonical
    is_scattered: bool = False


_NOTHING = Known()


class SortedRows(NamedTuple):
    pointers: Argument
    indices: Argument  # int32
    counts: Argument  # of the runs that start in each stripe


def find_runs(p: Program, a: SortedRows, runs: Argument | None = None, joined: Argument | None = None) -> None:
    """Writes the counts. Or, given those, the joined indices and where each starts, followed by the end."""
    (pointers,), (entries,) = a.pointers.spec.shape, a.indices.spec.shape
    blocks = stripes(p.card, entries)
    p.launch(
        FIND_RUNS.variant(RunTuning.on(p.card), *_types(a)), blocks,
        a=Csr(a.pointers, a.indices, entries), rows=pointers - 1, stripe_entries=ceil_div(entries, blocks or 1),
        counts=a.counts, runs=runs, columns=joined,
    )  # fmt: skip


def join_runs(p: Program, a: SortedRows, runs: Argument, joined: Argument, distinct: Argument | int) -> None:
    """Follows the count. The joined pointers replace the given ones."""
    (pointers,), (entries,) = a.pointers.spec.shape, a.indices.spec.shape
    if not entries:
        p.fill(runs, 0, a.counts.spec.dtype.itemsize)
        return
    find_runs(p, a, runs, joined)
    p.launch(
        POINT_AT_RUNS.variant(RunTuning.on(p.card), *_types(a)), ceil_div(pointers, THREADS),
        a=Csr(a.pointers, a.indices, entries), rows=pointers - 1, runs=runs, count=distinct,
    )  # fmt: skip


def _types(a: SortedRows) -> tuple[str, str]:
    return C_INDEX[a.pointers.spec.dtype], C_INDEX[a.counts.spec.dtype]


def _counts(p: Program, a: SparseSpec) -> Argument:
    return p.temporary(vector(stripes(p.card, a.entries), offset_dtype(p.card, a.entries)))


def _kept(p: Program, a: SparseSpec, pointers: Argument) -> SortedRows:
    counts = _counts(p, a)
    return SortedRows(pointers, p.temporary(vector(a.entries, INT32)), counts)


def _sorted_values(
    p: Program, declare: Callable[[Spec], Argument], a: SparseSpec, layout: str, index_dtype: np.dtype
) -> tuple[SortedRows, Argument]:
    pointers, indices = declare(a.pointers_as(layout, index_dtype)), declare(vector(a.entries, INT32))
    return SortedRows(pointers, indices, _counts(p, a)), declare(vector(a.entries, a.values.dtype))


def _runs(p: Program, a: SparseSpec) -> Argument:
    return p.temporary(vector(a.entries + 1, offset_dtype(p.card, a.entries)))


@cached
def count_places(card: Card, a: SparseSpec, layout: str, index_dtype: np.dtype, known: Known = _NOTHING) -> Program:
    """The outputs are the pointers, still to be joined, and the stored place of each sorted entry."""
    p = Program(card)
    source = ordering.inputs(p, a, "places", known.is_scattered)
    kept = _kept(p, a, p.output(a.pointers_as(layout, index_dtype)))
    order = p.output(vector(a.entries, offset_dtype(card, a.entries)))
    ordering.sort(p, a, layout, source, ordering.Entries(kept.pointers, kept.indices, order), is_sorted=known.is_sorted)
    find_runs(p, kept)
    return p


@cached
def join_places(card: Card, a: SparseSpec, layout: str, index_dtype: np.dtype) -> Program:
    """Writes the joined indices, and where each one's duplicates start among the sorted entries."""
    p = Program(card)
    kept = _kept(p, a, p.input(a.pointers_as(layout, index_dtype)))
    distinct, joined, runs = p.value(I64), p.input(), p.input()
    join_runs(p, kept, runs, joined, distinct)
    return p


@cached
def count_values(card: Card, a: SparseSpec, layout: str, index_dtype: np.dtype, known: Known = _NOTHING) -> Program:
    """The outputs are the sorted pointers, int32 indices and values, which are the result if no entry repeats.

    It takes a slower sort if that is nearer to the budget.
    """
    quick = _count_values(card, a, layout, index_dtype, known, spares_memory=False)
    if ordering.fits_budget(quick, a) or a.entries > INT32_MAX:
        return quick
    slow = _count_values(card, a, layout, index_dtype, known, spares_memory=True)
    return slow if slow.workspace_bytes < quick.workspace_bytes else quick


def _count_values(
    card: Card, a: SparseSpec, layout: str, index_dtype: np.dtype, known: Known, spares_memory: bool
) -> Program:
    p = Program(card)
    source = ordering.inputs(p, a, "values", known.is_scattered)
    kept, values = _sorted_values(p, p.output, a, layout, index_dtype)
    out = ordering.Entries(kept.pointers, kept.indices, values)
    ordering.sort(p, a, layout, source, out, is_sorted=known.is_sorted, spares_memory=spares_memory)
    find_runs(p, kept)
    # Room for `join_values`, in the place of the sort's.
    _runs(p, a)
    p.scratch(planned_sum.piece_bytes(a.entries))
    return p


@cached
def join_values(card: Card, a: SparseSpec, layout: str, index_dtype: np.dtype, distinct: int) -> Program:
    """It takes the outputs of `count_values`, and gives the joined indices and their sums, in the values' type."""
    p, dtype = Program(card), a.values.dtype
    (kept, values), runs = _sorted_values(p, p.input, a, layout, index_dtype), _runs(p, a)
    joined, sums = p.output(vector(distinct, index_dtype)), p.output(vector(distinct, dtype))
    join_runs(p, kept, runs, joined, distinct)
    term = planned_sum.TermSpec(values.spec, dtype, dtype, distinct, longest_run=a.entries - distinct + 1)
    planned_sum.add_terms(p, [term], [planned_sum.TermArrays(values, runs=runs)], None, sums)
    return p
