"""Sorts and joins entries whose rows are short. assembly.cu finishes each row in shared memory.

`join` writes arrays with room for every entry. Only if it finds duplicates must `close` follow, on the same workspace,
which starts with the report: the count of duplicates, and whether the operand was refused.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np

from ..._core.device import Card, Kernel, Source
from ..._core.device.declarations import Address, Argument, Int, Pointer, constant, layout_of, struct
from ..._core.program import Program
from ..._core.sizes import INT32_MAX, ceil_div
from ..._core.specs import Spec, cached
from ..._core.tuning import Tuning, estimated
from . import ordering, planned_sum  # noqa: F401 (planned_sum declares what term.cuh takes)
from .csr import C_INDEX, INT32, SparseSpec, offset_dtype, vector
from .factors import VALUE_TYPES, Factor
from .first_look import FINDINGS_TICKETS
from .ordering import Entries, Payload
from .permute import move_values
from .transposition import VALUE_TYPES as WORDS

THREADS, ITEMS = 128, 16
TILE = THREADS * ITEMS
OWN_ENTRIES = TILE - 256  # so that a row of up to 256 entries always fits the tile in which it starts
REPORT_WORDS = 2
MOST_ADDENDS = constant("MOST_ADDENDS", 4)
_MOST_ROWS_PER_ENTRY = 2
_STRIPES_PER_MULTIPROCESSOR = 16


@dataclass(frozen=True)
class AssemblyTuning(Tuning):
    longest_mean_row: int = estimated(192, sweep=(0, 128, 192))  # a longer row takes more turns to sort


@struct
class JoinedRows(NamedTuple):
    """Where a block of `join_rows` began."""

    first_row: Annotated[int, "Index"]
    begin: Int


@struct
class Assembly(NamedTuple):
    pointers: Address
    columns: Address
    values: Address  # null numbers the entries
    joined_pointers: Address
    joined_columns: Address  # each tile's, from where its rows begin
    sums: Address  # or, for places, where each run ends. The word before those is written too
    order: Address  # null unless the entries carry places
    report: Address
    joined: Annotated[Pointer, "JoinedRows*"]
    counts: Annotated[Pointer, "u32*"]  # of each tile's joined entries
    tickets: Annotated[Pointer, "u32*"]
    rows: Int
    column_count: Int
    entries: Int
    index_bytes: Int  # of the joined pointers and columns


@struct
class Addend(NamedTuple):
    """A CSR matrix whose rows may be unsorted."""

    pointers: Address
    columns: Address
    values: Address
    factor: Factor
    entries: Int
    pointer_bytes: Int
    column_bytes: Int


@struct
class Addends(NamedTuple):
    of: Annotated[tuple[Addend, ...], MOST_ADDENDS]


_SOURCE = Source("sparse/assembly.cu", THREADS=THREADS, ITEMS=ITEMS, OWN_ENTRIES=OWN_ENTRIES)
_SAMPLES = [("float", "int"), ("double", "i64"), ("Boolean", "int"), ("Places", "i64")]
JOIN = Kernel(_SOURCE, "join_rows", {"a": Assembly}, THREADS, _SAMPLES)
JOIN_TERMS = Kernel(
    _SOURCE, "join_terms", {"a": Assembly, "terms": Addends}, THREADS, [("float",), ("double",), ("Complex<float>",)]
)
_CLOSING = {"a": Assembly, "tiles": Int, "stripe_tiles": Int, "indices": Address, "sums": Address}
CLOSE = Kernel(_SOURCE, "close_gaps", _CLOSING, THREADS, [("u32",)])


def suits(card: Card, a: SparseSpec, layout: str, payload: Payload = "values") -> bool:
    """Whether the sizes and types allow `sort_rows`, and make it likely to succeed."""
    entries, (rows, _) = a.entries, a.shape_as(layout)
    most_entries = AssemblyTuning.on(card).longest_mean_row * rows
    has_short_rows = rows <= _MOST_ROWS_PER_ENTRY * entries and 0 < entries <= most_entries
    is_narrow = offset_dtype(card, entries) == INT32 and max(entries, rows) < INT32_MAX - 16 * TILE
    is_summable = payload == "places" or (a.values.dtype in VALUE_TYPES and a.values.dtype.itemsize <= 8)
    is_readable = a.layout == "coo" or (a.layout == layout and a.first.dtype == a.second.dtype)
    return is_readable and has_short_rows and is_narrow and is_summable


def _tiles(entries: int) -> int:
    return ceil_div(entries, OWN_ENTRIES)


def _assembly(p: Program, a: SparseSpec, layout: str, out: Entries, runs: Argument | None) -> Assembly:
    """All but the source. With `runs`, the payload of `out` is the order."""
    (rows, columns), tiles = a.shape_as(layout), _tiles(a.entries)
    return Assembly(
        pointers=None, columns=None, values=None, joined_pointers=out.rows, joined_columns=out.columns,
        sums=runs + INT32.itemsize if runs else out.payload, order=out.payload if runs else None,
        report=p.temporary(vector(REPORT_WORDS, INT32)), joined=p.scratch(layout_of(JoinedRows).size * tiles),
        counts=p.temporary(vector(tiles, INT32)), tickets=None,
        rows=rows, column_count=columns, entries=a.entries, index_bytes=out.columns.spec.dtype.itemsize,
    )  # fmt: skip


def sort_rows(
    p: Program, a: SparseSpec, layout: str, source: Entries, out: Entries, runs: Argument | None = None
) -> None:
    """A part for sums: sorts within each row of `a`, which `suits`, with its values. For CSR that is one launch.

    The first pointer of `out` is -1 if a row was too long, an index or a pointer is bad, or there are duplicates.
    Triplets are grouped by row first, which does not see the high word of an int64.
    """
    assert out.payload
    arrays = _assembly(p, a, layout, out, runs)
    with p.scope():
        if a.layout == "coo":
            source = _grouped(p, a, layout, source, out)
        elif source.payload and source.payload.spec.strides != (1,):
            move_values(p, source.payload, None, out.payload)
            source = source._replace(payload=out.payload)
        kernel = JOIN["Places" if runs else VALUE_TYPES[a.values.dtype], C_INDEX[source.columns.spec.dtype]]
        arrays = arrays._replace(pointers=source.rows, columns=source.columns, values=source.payload)
        p.launch(kernel, _tiles(a.entries), a=arrays._replace(tickets=p.tickets(FINDINGS_TICKETS)))


def _grouped(p: Program, a: SparseSpec, layout: str, source: Entries, out: Entries) -> Entries:
    """The triplets by row, within `out` where they fit it."""
    rows, _ = a.shape_as(layout)
    indices = out.columns if out.columns.spec.dtype == INT32 else p.temporary(vector(a.entries, INT32))
    grouped = Entries(p.temporary(vector(rows + 2, INT32)), indices, out.payload)
    _group(p, a, layout, source, grouped)
    return grouped


def _group(p: Program, a: SparseSpec, layout: str, source: Entries, out: Entries) -> None:
    """A spare row collects the triplets that are out of range."""
    rows, columns = a.shape_as(layout)
    widened = a._replace(shape=(rows + 1, columns) if layout == "csr" else (columns, rows + 1))
    ordering.sort(p, widened, layout, source, out, is_sorted=True)


def _outputs(
    declare: Callable[[Spec], Argument], a: SparseSpec, layout: str, payload: Payload, index_dtype: np.dtype
) -> tuple[Entries, Argument | None]:
    pointers, indices = declare(a.pointers_as(layout, index_dtype)), declare(vector(a.entries, index_dtype))
    carried = declare(vector(a.entries, a.values.dtype if payload == "values" else INT32))
    return Entries(pointers, indices, carried), declare(vector(a.entries + 1, INT32)) if payload == "places" else None


@cached
def join(
    card: Card, a: SparseSpec, layout: str, payload: Payload, index_dtype: np.dtype, is_scattered: bool = False
) -> Program | None:
    """A part for sums: `sort_rows` by itself, or None where it does not suit `a`.

    The outputs are the pointers, the indices and the payload, and for places also where each run starts.
    """
    if not suits(card, a, layout, payload):
        return None
    p = Program(card)
    sort_rows(
        p, a, layout, ordering.inputs(p, a, payload, is_scattered), *_outputs(p.output, a, layout, payload, index_dtype)
    )
    return p if payload == "places" or ordering.fits_budget(p, a) else None


@cached
def grouped(card: Card, a: SparseSpec, is_scattered: bool) -> Program:
    """Triplets as int32 CSR with unsorted rows. The pointers, which have a spare, end short if a row is bad."""
    p = Program(card)
    source, rows = ordering.inputs(p, a, "values", is_scattered), a.shape[0]
    pointers, indices = p.output(vector(rows + 2, INT32)), p.output(vector(a.entries, INT32))
    _group(p, a, "csr", source, Entries(pointers, indices, p.output(vector(a.entries, a.values.dtype))))
    return p


def stacked(terms: Sequence[SparseSpec]) -> SparseSpec:
    """One matrix with the entries of them all, for `suits` and `close`."""
    entries = sum(term.entries for term in terms)
    indices = vector(entries, INT32)
    return SparseSpec("coo", terms[0].shape, indices, indices, vector(entries, terms[0].values.dtype))


@cached
def join_terms(card: Card, terms: tuple[SparseSpec, ...], index_dtype: np.dtype) -> Program:
    """As `join`, for the sum of CSR terms of one type. The inputs are each term's three arrays and its factor."""
    p, whole, addends = Program(card), stacked(terms), []
    for term in terms:
        given: Any = p.input(), p.input(), p.input(), p.value(Factor)
        addends.append(Addend._make((*given, term.entries, term.first.dtype.itemsize, term.second.dtype.itemsize)))
    arrays = _assembly(p, whole, "csr", *_outputs(p.output, whole, "csr", "values", index_dtype))
    p.launch(
        JOIN_TERMS[VALUE_TYPES[whole.values.dtype]], _tiles(whole.entries),
        a=arrays._replace(tickets=p.tickets(FINDINGS_TICKETS)), terms=Addends(tuple(addends)),
    )  # fmt: skip
    return p


@cached
def close(card: Card, a: SparseSpec, layout: str, payload: Payload, index_dtype: np.dtype) -> Program:
    """It takes the outputs of `join`, whose pointers it mends, and new arrays for the indices and the sums or runs."""
    p, tiles = Program(card), _tiles(a.entries)
    arrays = _assembly(p, a, layout, *_outputs(p.input, a, layout, payload, index_dtype))
    indices, sums = p.input(), p.input()
    word, sums = (4, sums + INT32.itemsize) if payload == "places" else (a.values.dtype.itemsize, sums)
    per_stripe = ceil_div(tiles, _STRIPES_PER_MULTIPROCESSOR * card.multiprocessors)
    blocks = ceil_div(tiles, per_stripe)
    p.launch(CLOSE[WORDS[word]], blocks, a=arrays, tiles=tiles, stripe_tiles=per_stripe, indices=indices, sums=sums)
    return p
