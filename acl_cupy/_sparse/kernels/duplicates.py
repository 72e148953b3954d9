"""Joins the duplicates of a pattern whose rows are sorted. Their values are summed later, by `planned_sum`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..._core.device import Card, Kernel, Source, Stream
from ..._core.device.declarations import I64, Address, Int
from ..._core.program import launch_now
from ..._core.sizes import ceil_div
from ..._core.specs import Spec, cached
from ..._core.tuning import Tuning, estimated
from .counted import CountedPlan, vector
from .csr import C_INDEX, Csr, offset_dtype

THREADS, ITEMS = 256, 8
TILE = THREADS * ITEMS


@dataclass(frozen=True)
class RunTuning(Tuning):
    resident: int = estimated(3)  # stripes per multiprocessor
    shortest_stripe: int = estimated(TILE)


_SOURCE = Source("sparse/duplicates.cu", RunTuning, THREADS=THREADS, ITEMS=ITEMS)
_PATTERN, _WIDTHS = {"a": Csr, "rows": Int}, [("int", "int"), ("i64", "i64")]
_FINDING = {"stripe_entries": I64, "counts": Address, "runs": Address, "columns": Address}
FIND_RUNS = Kernel(_SOURCE, "find_runs", _PATTERN | _FINDING, THREADS, _WIDTHS)
POINT_AT_RUNS = Kernel(_SOURCE, "point_at_runs", _PATTERN | {"runs": Address, "count": I64}, THREADS, _WIDTHS)


@cached
def plan(card: Card, rows: int, entries: int, index_dtype: np.dtype) -> CountedPlan:
    """The inputs are the pointers, of `index_dtype`, and the int32 indices of at least one entry.

    The late outputs are the joined indices, and where each joined entry starts, followed by the end. The joined
    pointers replace the given ones.
    """
    tuning, offsets = RunTuning.on(card), offset_dtype(card, entries)
    find, point = (each.variant(tuning, C_INDEX[index_dtype], C_INDEX[offsets]) for each in (FIND_RUNS, POINT_AT_RUNS))
    stripes = min(ceil_div(entries, tuning.shortest_stripe), tuning.resident * card.multiprocessors)
    sizes = {"rows": rows, "stripe_entries": ceil_div(entries, stripes)}

    def count(stream: Stream, pointers: int, indices: int, counts: int) -> int:
        launch_now(stream, find, stripes, a=Csr(pointers, indices, entries), counts=counts, runs=0, columns=0, **sizes)
        return int(stream.read(counts, stripes, offsets).sum())

    def fill(stream: Stream, pointers: int, indices: int, joined: int, runs: int, counts: int, distinct: int) -> None:
        a = Csr(pointers, indices, entries)
        launch_now(stream, find, stripes, a=a, counts=counts, runs=runs, columns=joined, **sizes)
        launch_now(stream, point, ceil_div(rows + 1, THREADS), a=a, rows=rows, runs=runs, count=distinct)

    def late(distinct: int) -> tuple[Spec, ...]:
        return vector(distinct, index_dtype), vector(distinct + 1, offsets)

    return CountedPlan((), stripes * offsets.itemsize, count, late, fill)
