"""The specified CSR to CSC algorithm, ALG1, with its specified workspace."""

from __future__ import annotations

from typing import Annotated, NamedTuple

from ..._core.device import Card, Kernel, Source
from ..._core.device.declarations import I64, Address, Int, Pointer, struct
from ..._core.program import Program
from ..._core.sizes import ceil_div, round_up
from ..._core.specs import cached
from .csr import Csr
from .csr2csc import declared, mark_faults
from .transposition import VALUE_TYPES, Transposition

THREADS, ITEMS = 256, 8
TILE = THREADS * ITEMS
FEWEST_STRIPE_ENTRIES = 256  # as specified
_BLOCKS_PER_MULTIPROCESSOR = 8
_SPARE_ROWS = 2  # of the workspace, before the stripes' own


@struct
class Striped(NamedTuple):
    a: Csr
    rows: Int
    columns: Int
    stripe_entries: Int
    table: Annotated[Pointer, "u32*"]  # a row of columns + 1 counters per stripe


_SOURCE = Source("sparse/csr2csc_atomic.cu", THREADS=THREADS, ITEMS=ITEMS)
_COLUMNS, _SUMS = {"columns": Int, "width": I64}, {"local_starts": Address, "block_totals": Address}
_MOVED = {"values": Address, "pointers": Address, "out_rows": Address, "out_values": Address}
COUNT = Kernel(_SOURCE, "csr2csc_atomic_count", {"striped": Striped}, THREADS)
SCAN = Kernel(_SOURCE, "csr2csc_atomic_scan", {"table": Address, "stripes": Int} | _COLUMNS | _SUMS, THREADS)
BASES = Kernel(_SOURCE, "csr2csc_atomic_bases", _SUMS | _COLUMNS | {"pointers": Address, "base": Int}, THREADS)
SCATTER = Kernel(_SOURCE, "csr2csc_atomic_scatter", {"striped": Striped} | _MOVED, THREADS, samples=[("u32",)])


def stripe_count(entries: int, multiprocessors: int) -> int:
    return min(ceil_div(entries, FEWEST_STRIPE_ENTRIES), multiprocessors)


def workspace_bytes(columns: int, stripes: int) -> int:
    return (_SPARE_ROWS + stripes) * (columns + 1) * 4


def stripes_that_fit(columns: int, nbytes: int) -> int:
    return max(nbytes // ((columns + 1) * 4) - _SPARE_ROWS, 0)


@cached
def program(card: Card, t: Transposition, stripes: int) -> Program:
    """As `csr2csc.program`, for at least one entry and packed int32 indices.

    The specified workspace is an argument after the arrays. It has `workspace_bytes`, and is aligned to 4 bytes.
    """
    p = Program(card)
    (source, out), workspace = declared(p), p.input()
    pitch = 4 * (t.columns + 1)
    width = round_up(ceil_div(t.columns, _BLOCKS_PER_MULTIPROCESSOR * card.multiprocessors), THREADS)
    blocks, table = ceil_div(t.columns, width), workspace + _SPARE_ROWS * pitch
    a = Csr(source.first, source.second, t.entries, t.base)
    striped = Striped(a, t.rows, t.columns, ceil_div(t.entries, stripes), table)
    sums = {"local_starts": workspace, "block_totals": workspace + pitch, "columns": t.columns, "width": width}
    p.fill(table, 0, stripes * pitch)
    p.launch(COUNT[()], stripes, striped=striped)
    p.launch(SCAN[()], blocks, table=table, stripes=stripes, **sums)
    p.launch(BASES[()], blocks, pointers=out.first, base=t.base, **sums)
    p.launch(
        SCATTER[VALUE_TYPES[t.value_bytes or 4]], stripes, striped=striped, pointers=out.first,
        values=source.values if t.value_bytes else None, out_rows=out.second, out_values=out.values,
    )  # fmt: skip
    mark_faults(p, t, source, out.first)
    return p
