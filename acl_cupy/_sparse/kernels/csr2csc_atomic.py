"""The specified CSR to CSC algorithm, ALG1, with its specified workspace."""

from __future__ import annotations

from typing import Annotated, NamedTuple

from ..._core.device import Card, Kernel, Source, Stream
from ..._core.device.declarations import I64, Address, Int, struct
from ..._core.program import launch_now
from ..._core.sizes import ceil_div, round_up
from ..._core.specs import Plan, cached
from . import csr2csc_mark
from .csr import Csr
from .transposition import VALUE_TYPES, Transposition

THREADS, ITEMS = 256, 8
TILE = THREADS * ITEMS
FEWEST_STRIPE_ENTRIES = 256  # as specified
_SPANS_PER_MULTIPROCESSOR = 8
_SPARE_ROWS = 2  # of the workspace, before the stripes' own


@struct
class Striped(NamedTuple):
    a: Csr
    rows: Int
    columns: Int
    stripe_entries: Int
    table: Annotated[int, "u32*"]  # a row of columns + 1 counters per stripe


_SOURCE = Source("sparse/csr2csc_atomic.cu", THREADS=THREADS, ITEMS=ITEMS)
_SPANS, _SUMS = {"columns": Int, "span": I64}, {"local_starts": Address, "span_totals": Address}
_MOVED = {"values": Address, "pointers": Address, "out_rows": Address, "out_values": Address}
COUNT = Kernel(_SOURCE, "csr2csc_atomic_count", {"striped": Striped}, THREADS)
SCAN = Kernel(_SOURCE, "csr2csc_atomic_scan", {"table": Address, "stripes": Int} | _SPANS | _SUMS, THREADS)
BASES = Kernel(_SOURCE, "csr2csc_atomic_bases", _SUMS | _SPANS | {"pointers": Address, "base": Int}, THREADS)
SCATTER = Kernel(_SOURCE, "csr2csc_atomic_scatter", {"striped": Striped} | _MOVED, THREADS, samples=[("u32",)])


def stripe_count(entries: int, multiprocessors: int) -> int:
    return min(ceil_div(entries, FEWEST_STRIPE_ENTRIES), multiprocessors)


def workspace_bytes(columns: int, stripes: int) -> int:
    return (_SPARE_ROWS + stripes) * (columns + 1) * 4


def stripes_that_fit(columns: int, nbytes: int) -> int:
    return max(nbytes // ((columns + 1) * 4) - _SPARE_ROWS, 0)


@cached
def plan(card: Card, t: Transposition, stripes: int) -> Plan:
    """As `csr2csc.plan`, for at least one entry, packed int32 indices and a workspace that is 4-byte aligned."""
    pitch, scatter = 4 * (t.columns + 1), SCATTER[VALUE_TYPES[t.value_bytes or 4]]
    span = round_up(ceil_div(t.columns, _SPANS_PER_MULTIPROCESSOR * card.multiprocessors), THREADS)
    spans = ceil_div(t.columns, span)

    def run(stream: Stream, *addresses: int) -> None:
        row_pointers, indices, values, pointers, out_rows, out_values, workspace = addresses
        a, table = Csr(row_pointers, indices, t.entries, t.base), workspace + _SPARE_ROWS * pitch
        striped = Striped(a, t.rows, t.columns, ceil_div(t.entries, stripes), table)
        sums = {"local_starts": workspace, "span_totals": workspace + pitch, "columns": t.columns, "span": span}
        moved = {"values": values if t.value_bytes else 0, "out_rows": out_rows, "out_values": out_values}
        stream.fill(table, 0, stripes * pitch)
        launch_now(stream, COUNT[()], stripes, striped=striped)
        launch_now(stream, SCAN[()], spans, table=table, stripes=stripes, **sums)
        launch_now(stream, BASES[()], spans, pointers=pointers, base=t.base, **sums)
        launch_now(stream, scatter, stripes, striped=striped, pointers=pointers, **moved)

    return csr2csc_mark.after(card, t, Plan((), workspace_bytes(t.columns, stripes), run))
