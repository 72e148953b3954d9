"""Sums triplets whose rows are short, with one sort by row. assembly.cu finishes each row in shared memory.

The two programs are run on one workspace, which starts with the `AssemblyReport`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np

from ..._core.device import Card, Kernel, Source
from ..._core.device.declarations import U32, Address, Argument, Int, Pointer, layout_of, struct
from ..._core.program import Program
from ..._core.sizes import INT32_MAX, ceil_div
from ..._core.specs import PACK_BYTES, cached
from ..._core.tuning import Tuning, estimated
from . import ordering, planned_sum  # noqa: F401 (planned_sum declares what term.cuh takes)
from .csr import INT32, SparseSpec, offset_dtype, vector
from .factors import VALUE_TYPES

THREADS, ITEMS = 128, 16
TILE = THREADS * ITEMS
OWN_ENTRIES = TILE - 256  # so that a row of up to 256 entries always fits the tile in which it starts
_MOST_ROWS_PER_ENTRY = 2
_STRIPES_PER_MULTIPROCESSOR = 32


@dataclass(frozen=True)
class AssemblyTuning(Tuning):
    longest_mean_row: int = estimated(128, sweep=(0, 128))  # a longer row takes more turns to sort


@struct
class AssemblyReport(NamedTuple):
    distinct: U32
    has_given_up: U32
    is_outside: U32


@struct
class JoinedRows(NamedTuple):
    """What a block of `join_rows` leaves for `close_gaps`."""

    first_row: Annotated[int, "Index"]
    begin: Int
    distinct: Int


@struct
class Assembly(NamedTuple):
    pointers: Annotated[Pointer, "const int*"]  # of the grouped entries, which this library made
    columns: Annotated[Pointer, "const u32*"]
    values: Address
    local_pointers: Annotated[Pointer, "u16*"]  # of the joined entries, within their tile
    joined_columns: Annotated[Pointer, "u32*"]  # each tile's, from where its grouped entries begin
    sums: Address
    joined: Annotated[Pointer, "JoinedRows*"]
    report: Annotated[Pointer, "AssemblyReport*"]
    stripe_counts: Annotated[
        Pointer, "u32*"
    ]  # so that a block of `close_gaps` need not read every earlier tile's count
    stripe_tiles: Int
    rows: Int
    column_count: Int
    entries: Int


_SOURCE = Source("sparse/assembly.cu", THREADS=THREADS, ITEMS=ITEMS, OWN_ENTRIES=OWN_ENTRIES)
_RESULT = {"pointers": Address, "indices": Address, "values": Address, "index_bytes": Int}
JOIN = Kernel(_SOURCE, "join_rows", {"a": Assembly}, THREADS, samples=[("float",), ("double",), ("Boolean",)])
CLOSE = Kernel(_SOURCE, "close_gaps", {"a": Assembly, "tiles": Int} | _RESULT, THREADS, [("float",)])


class _Tiles(NamedTuple):
    total: int
    per_stripe: int
    stripes: int


def _tiles(card: Card, entries: int) -> _Tiles:
    count = entries // OWN_ENTRIES + 1
    per_stripe = ceil_div(count, _STRIPES_PER_MULTIPROCESSOR * card.multiprocessors)
    return _Tiles(count, per_stripe, ceil_div(count, per_stripe))


def _values(p: Program, a: SparseSpec) -> Argument:
    """A tile with no entries may still load the pack that follows the last entry."""
    spec = vector(a.entries, a.values.dtype)
    return p.scratch(spec.nbytes + PACK_BYTES, spec)


def _grouped(p: Program, a: SparseSpec, layout: str) -> tuple[Argument, ordering.Entries]:
    """The report with the stripes' counts, and the entries by row. A spare row collects those that are out of range."""
    counters = p.temporary(vector(len(AssemblyReport._fields) + _tiles(p.card, a.entries).stripes, INT32))
    pointers = p.temporary(vector(a.shape_as(layout)[0] + 2, INT32))
    return counters, ordering.Entries(pointers, p.temporary(vector(a.entries, INT32)), _values(p, a))


def _assembly(p: Program, a: SparseSpec, layout: str, counters: Argument, grouped: ordering.Entries) -> Assembly:
    """The joined entries take the place of the grouping's scratch."""
    (rows, columns), tiles = a.shape_as(layout), _tiles(p.card, a.entries)
    return Assembly(
        pointers=grouped.rows, columns=grouped.columns, values=grouped.payload,
        local_pointers=p.scratch(2 * rows), joined_columns=p.scratch(4 * a.entries), sums=_values(p, a),
        joined=p.scratch(layout_of(JoinedRows).size * tiles.total),
        report=counters, stripe_counts=counters + layout_of(AssemblyReport).size,
        stripe_tiles=tiles.per_stripe, rows=rows, column_count=columns, entries=a.entries,
    )  # fmt: skip


@cached
def join(card: Card, a: SparseSpec, layout: str) -> Program | None:
    """Sorts, sums and reports, or is None where the sizes rule it out. It does not see an int64's high word."""
    entries, (rows, columns) = a.entries, a.shape_as(layout)
    most_entries = AssemblyTuning.on(card).longest_mean_row * rows
    has_short_rows = rows <= _MOST_ROWS_PER_ENTRY * entries and 0 < entries <= most_entries
    is_narrow = offset_dtype(card, entries) == INT32 and max(entries, rows) < INT32_MAX - 16 * TILE
    if a.layout != "coo" or a.values.dtype.itemsize > 8 or not (has_short_rows and is_narrow):
        return None
    p = Program(card)
    source, (counters, grouped) = ordering.inputs(p, a, "values"), _grouped(p, a, layout)
    widened = a._replace(shape=(rows + 1, columns) if layout == "csr" else (columns, rows + 1))
    ordering.sort(p, widened, layout, source, grouped, is_sorted=True)
    p.fill(counters, 0, counters.spec.nbytes)
    p.launch(
        JOIN[VALUE_TYPES[a.values.dtype]], _tiles(card, entries).total, a=_assembly(p, a, layout, counters, grouped)
    )
    return p if p.workspace_bytes <= ordering.budget(a) else None


@cached
def close(card: Card, a: SparseSpec, layout: str, index_dtype: np.dtype) -> Program:
    """Packs the tiles' results into the pointers, indices and values."""
    p, tiles = Program(card), _tiles(card, a.entries)
    result = {"pointers": p.input(), "indices": p.input(), "values": p.input(), "index_bytes": index_dtype.itemsize}
    arrays = _assembly(p, a, layout, *_grouped(p, a, layout))
    p.launch(CLOSE[VALUE_TYPES[a.values.dtype]], tiles.stripes, a=arrays, tiles=tiles.total, **result)
    return p
