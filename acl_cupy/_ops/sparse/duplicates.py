"""Joins the duplicates of a pattern whose rows are sorted. Their values are summed later, by `planned_sum`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..._device import Card, Kernel, Source, Stream
from ..._device.declarations import I64, Address, Int
from ..plan import planner
from ..sizes import ceil_div
from ..tuning import Tuning, estimated
from .counted import CountedPlan, vector
from .csr import C_INDEX, Csr, offset_dtype

THREADS, ITEMS = 256, 8
TILE = THREADS * ITEMS


@dataclass(frozen=True)
class RunTuning(Tuning):
    resident: int = estimated(3)  # stripes per multiprocessor
    shortest_stripe: int = estimated(TILE)


_SOURCE = Source("sparse/duplicates.cu", RunTuning, THREADS=THREADS, ITEMS=ITEMS)
_PATTERN, _OFFSETS = {"a": Csr, "rows": Int}, [("int",), ("i64",)]
_FINDING = {"stripe_entries": I64, "counts": Address, "runs": Address, "columns": Address, "column_bytes": Int}
_POINTING = {"runs": Address, "count": I64, "pointers": Address, "pointer_bytes": Int}
FIND_RUNS = Kernel(_SOURCE, "find_runs", _PATTERN | _FINDING, THREADS, _OFFSETS)
POINT_AT_RUNS = Kernel(_SOURCE, "point_at_runs", _PATTERN | _POINTING, THREADS, _OFFSETS)


@planner
def plan(card: Card, rows: int, entries: int, index_dtype: np.dtype) -> CountedPlan:
    """The inputs are the pointers and indices of at least one entry, in the type of their offsets.

    The late outputs are the joined pointers and indices, and where each joined entry starts, followed by the end.
    """
    tuning, offsets, width = RunTuning.on(card), offset_dtype(card, entries), index_dtype.itemsize
    find, point = (kernel.variant(tuning, C_INDEX[offsets]) for kernel in (FIND_RUNS, POINT_AT_RUNS))
    stripes = min(ceil_div(entries, tuning.shortest_stripe), tuning.resident * card.multiprocessors)
    sizes = {"rows": rows, "stripe_entries": ceil_div(entries, stripes), "column_bytes": width}

    def count(stream: Stream, pointers: int, indices: int, counts: int) -> int:
        stream.launch(find, stripes, a=Csr(pointers, indices, entries), counts=counts, runs=0, columns=0, **sizes)
        return int(stream.read(counts, stripes, offsets).sum())

    def fill(stream: Stream, *arguments: int) -> None:
        pointers, indices, out_pointers, out_indices, runs, counts, distinct = arguments
        a, blocks = Csr(pointers, indices, entries), ceil_div(rows + 1, THREADS)
        stream.launch(find, stripes, a=a, counts=counts, runs=runs, columns=out_indices, **sizes)
        stream.launch(
            point, blocks, a=a, rows=rows, runs=runs, count=distinct, pointers=out_pointers, pointer_bytes=width
        )

    return CountedPlan(
        (),
        stripes * offsets.itemsize,
        count,
        lambda distinct: (vector(rows + 1, index_dtype), vector(distinct, index_dtype), vector(distinct + 1, offsets)),
        fill,
    )
