"""The specified CSR to CSC algorithm, ALG1, with its specified workspace."""

from __future__ import annotations

from ..._device import Kernel, Source, Stream
from ..sizes import ceil_div, round_up
from .csr import Csr
from .csr2csc import WORDS

THREADS, ITEMS = 256, 8
TILE = THREADS * ITEMS
FEWEST_STRIPE_ENTRIES = 256  # as specified
_SPANS_PER_MULTIPROCESSOR = 8
_SPARE_ROWS = 2  # of the workspace, before the stripes' own

_STRIPED = "{PPqi4xiiiP}"
_SOURCE = Source("sparse/csr2csc_atomic.cu", THREADS=THREADS, ITEMS=ITEMS)
COUNT = Kernel(_SOURCE, "csr2csc_atomic_count", _STRIPED, THREADS)
SCAN = Kernel(_SOURCE, "csr2csc_atomic_scan", "P i i q P P", THREADS)
BASES = Kernel(_SOURCE, "csr2csc_atomic_bases", "P P i q P i", THREADS)
SCATTER = Kernel(_SOURCE, "csr2csc_atomic_scatter", f"{_STRIPED} P P P P", THREADS, samples=[("u32",)])


def stripe_count(entries: int, multiprocessors: int) -> int:
    return min(ceil_div(entries, FEWEST_STRIPE_ENTRIES), multiprocessors)


def workspace_bytes(columns: int, stripes: int) -> int:
    return (_SPARE_ROWS + stripes) * (columns + 1) * 4


def stripes_that_fit(columns: int, nbytes: int) -> int:
    return max(nbytes // ((columns + 1) * 4) - _SPARE_ROWS, 0)


def transpose(
    stream: Stream,
    stripes: int,
    rows: int,
    columns: int,
    source: Csr,
    values: int,
    value_bytes: int,
    out_pointers: int,
    out_indices: int,
    out_values: int,
    workspace: int,
) -> None:
    """`source` has at least one entry, and the workspace is 4-byte aligned."""
    pitch = 4 * (columns + 1)
    local_starts, span_totals, table = workspace, workspace + pitch, workspace + _SPARE_ROWS * pitch
    striped = *source, rows, columns, ceil_div(source.entries, stripes), table
    span = round_up(ceil_div(columns, _SPANS_PER_MULTIPROCESSOR * stream.card.multiprocessors), THREADS)
    spans = ceil_div(columns, span)
    stream.fill(table, 0, stripes * pitch)
    stream.launch(COUNT[()], stripes, striped)
    stream.launch(SCAN[()], spans, table, stripes, columns, span, local_starts, span_totals)
    stream.launch(BASES[()], spans, local_starts, span_totals, columns, span, out_pointers, source.base)
    scatter = SCATTER[WORDS[value_bytes or 4]]
    stream.launch(scatter, stripes, striped, values if value_bytes else 0, out_pointers, out_indices, out_values)
