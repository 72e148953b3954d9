"""Joins the duplicates of a pattern whose rows are sorted. Their values are summed later, by `planned_sum`."""

from __future__ import annotations

from ..._device import Kernel, Source, Stream
from ..sizes import ceil_div
from .csr import CSR, Csr

THREADS, ITEMS = 256, 8
TILE = THREADS * ITEMS
_STRIPES_PER_MULTIPROCESSOR = 4

_SOURCE = Source("sparse/duplicates.cu", THREADS=THREADS, ITEMS=ITEMS, RESIDENT=_STRIPES_PER_MULTIPROCESSOR)
FIND_RUNS = Kernel(_SOURCE, "find_runs", f"{CSR} i i P P P", THREADS, samples=[(False,), (True,)])
POINT_AT_RUNS = Kernel(_SOURCE, "point_at_runs", f"{CSR} i P i P", THREADS)


def stripe_count(entries: int, multiprocessors: int) -> int:
    return min(ceil_div(entries, TILE), _STRIPES_PER_MULTIPROCESSOR * multiprocessors)


def count(stream: Stream, rows: int, pattern: Csr, counts: int) -> None:
    """Writes an int32 a stripe. Their sum is the number of distinct entries."""
    stripes = stripe_count(pattern.entries, stream.card.multiprocessors)
    stream.launch(FIND_RUNS[False], stripes, pattern, rows, ceil_div(pattern.entries, stripes), counts, 0, 0)


def join(stream: Stream, rows: int, pattern: Csr, counts: int, joined: Csr, runs: int) -> None:
    """Writes the arrays of `joined`, and in `runs` where each of its entries starts in `pattern`, and then the end."""
    stripes = stripe_count(pattern.entries, stream.card.multiprocessors)
    stripe_entries = ceil_div(pattern.entries, stripes)
    stream.launch(FIND_RUNS[True], stripes, pattern, rows, stripe_entries, counts, runs, joined.indices)
    stream.launch(POINT_AT_RUNS[()], ceil_div(rows + 1, THREADS), pattern, rows, runs, joined.entries, joined.pointers)
