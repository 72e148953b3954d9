"""Sums triplets whose rows are short, with one sort by row. assembly.cu finishes each row in shared memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np

from ..._core.device import Card, Kernel, Source, Stream
from ..._core.device.declarations import U32, Address, Int, struct
from ..._core.program import launch_now
from ..._core.sizes import INT32_MAX, ceil_div
from ..._core.specs import PACK_BYTES, Workspace
from ..._core.tuning import Tuning, estimated
from . import contents, ordering, planned_sum  # noqa: F401 (planned_sum declares what term.cuh takes)
from .counted import CountedPlan, vector
from .csr import INT32, offset_dtype
from .factors import VALUE_TYPES
from .matrix import SparseSpec

THREADS, ITEMS = 128, 16
TILE = THREADS * ITEMS
OWN_ENTRIES = TILE - 256  # so that a row of up to 256 entries always fits the tile in which it starts
INVALID, GAVE_UP = -1, -2  # in place of a count
_MOST_ROWS_PER_ENTRY = 2
_STRIPES_PER_MULTIPROCESSOR = 32
_JOINED_ROWS_BYTES = _REPORT_BYTES = 12


@dataclass(frozen=True)
class AssemblyTuning(Tuning):
    longest_mean_row: int = estimated(128, sweep=(0, 128))  # a longer row takes more turns to sort


@struct
class AssemblyReport(NamedTuple):
    distinct: U32
    has_given_up: U32
    is_outside: U32


@struct
class Assembly(NamedTuple):
    pointers: Annotated[int, "const int*"]  # of the grouped entries, which this library made
    columns: Annotated[int, "const u32*"]
    values: Address
    local_pointers: Annotated[int, "u16*"]  # of the joined entries, within their tile
    joined_columns: Annotated[int, "u32*"]  # each tile's, from where its grouped entries begin
    sums: Address
    joined: Annotated[int, "JoinedRows*"]
    report: Annotated[int, "AssemblyReport*"]
    stripe_counts: Annotated[int, "u32*"]  # so that a block of `close_gaps` need not read every earlier tile's count
    stripe_tiles: Int
    rows: Int
    column_count: Int
    entries: Int


_SOURCE = Source("sparse/assembly.cu", THREADS=THREADS, ITEMS=ITEMS, OWN_ENTRIES=OWN_ENTRIES)
_RESULT = {"pointers": Address, "indices": Address, "values": Address, "index_bytes": Int}
JOIN = Kernel(_SOURCE, "join_rows", {"a": Assembly}, THREADS, samples=[("float",), ("double",), ("Boolean",)])
CLOSE = Kernel(_SOURCE, "close_gaps", {"a": Assembly, "tiles": Int} | _RESULT, THREADS, [("float",)])


def plan(card: Card, a: SparseSpec, layout: str, index_dtype: np.dtype) -> CountedPlan | None:
    """As `canonical.plan` for values, or None where the sizes rule it out. Its count may also be GAVE_UP."""
    entries, dtype, (rows, columns) = a.second.shape[0], a.values.dtype, a.shape if layout == "csr" else a.shape[::-1]
    has_short_rows = (
        rows <= _MOST_ROWS_PER_ENTRY * entries and entries <= AssemblyTuning.on(card).longest_mean_row * rows
    )
    is_narrow = offset_dtype(card, entries) == INT32 and max(entries, rows) < INT32_MAX - 16 * TILE
    if a.layout != "coo" or dtype.itemsize > 8 or not (has_short_rows and is_narrow):
        return None
    # A spare row collects the entries whose row is out of range.
    widened = a._replace(shape=(rows + 1, columns) if layout == "csr" else (columns, rows + 1))
    group, workspace = ordering.plan(card, widened, layout, "values", INT32, is_sorted=True), Workspace()
    tiles = entries // OWN_ENTRIES + 1
    stripe_tiles = ceil_div(tiles, _STRIPES_PER_MULTIPROCESSOR * card.multiprocessors)
    stripes = ceil_div(tiles, stripe_tiles)
    # A tile with no entries may still load the pack that follows the last entry.
    per_entry = 4 * entries, dtype.itemsize * entries + PACK_BYTES
    offsets = [workspace.reserve(nbytes) for nbytes in (4 * (rows + 2), *per_entry)]
    scratch, spare = workspace.reserve(contents.SCRATCH_BYTES), workspace.nbytes
    # The joined entries take the place of the grouping's workspace.
    sizes = 2 * rows, *per_entry, _JOINED_ROWS_BYTES * tiles, _REPORT_BYTES, 4 * stripes
    offsets += [workspace.reserve(nbytes) for nbytes in sizes]
    nbytes = max(workspace.nbytes, spare + group.workspace_bytes)
    join, close = JOIN[VALUE_TYPES[dtype]], CLOSE[VALUE_TYPES[dtype]]
    is_checked_here = a.first.dtype == a.second.dtype == INT32  # grouping drops an int64's high word

    def arrays_in(workspace: int) -> Assembly:
        return Assembly._make((*(workspace + offset for offset in offsets), stripe_tiles, rows, columns, entries))

    def count(stream: Stream, *addresses: int) -> int:
        workspace = addresses[-1]
        arrays = arrays_in(workspace)
        explain = None if is_checked_here else contents.inspect_matrix(stream, a, addresses, workspace + scratch)
        group.run(stream, *addresses[:3], *arrays[:3], workspace + spare)
        stream.fill(arrays.report, 0, arrays.stripe_counts + 4 * stripes - arrays.report)
        launch_now(stream, join, tiles, a=arrays)
        report = AssemblyReport(*stream.read(arrays.report, 3, np.uint32).tolist())
        if (explain and explain()) or report.is_outside:
            return INVALID
        return GAVE_UP if report.has_given_up else report.distinct

    def fill(stream: Stream, *arguments: int) -> None:
        pointers, indices, values, workspace, _ = arguments[3:]
        result = {"pointers": pointers, "indices": indices, "values": values, "index_bytes": index_dtype.itemsize}
        launch_now(stream, close, stripes, a=arrays_in(workspace), tiles=tiles, **result)

    early = (vector(rows + 1, index_dtype),)
    return CountedPlan(early, nbytes, count, lambda n: (vector(n, index_dtype), vector(n, dtype)), fill)
