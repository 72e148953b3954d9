"""Brings any sparse operand to sorted compressed rows or columns, by stable transposes and with no wait."""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np

from ..._core.device import Card
from ..._core.device.declarations import Argument
from ..._core.program import Program
from ..._core.sizes import INT32_MAX
from ..._core.specs import Spec, cached
from . import csr2csc
from .csr import INT32, INT64, SparseSpec, offset_dtype, vector
from .permute import move_indices, move_values
from .transposition import VALUE_TYPES, SparseArrays, Transposition

Payload = Literal["values", "places"]  # what travels with an entry: its value, or the place that it is stored at

TAG = np.dtype([("tag", INT32)])  # values of this type, if packed, travel in the stead of 32-bit places

_HALF = 16  # of a column's bits
_SPARE_BYTES = 1 << 20  # of a budget, so that a small matrix keeps its few launches


class Entries(NamedTuple):
    """A source with no payload has its entries numbered, if the result has one."""

    rows: Argument  # pointers, or a row per entry
    columns: Argument
    payload: Argument | None
    is_compressed: bool = True
    is_scattered: bool = False  # whether neighbours are known to lie all over the matrix

    @property
    def arrays(self) -> SparseArrays:
        return SparseArrays(self.rows, self.columns, self.payload)


def budget(a: SparseSpec) -> int:
    """The workspace that summing its duplicates may take: 32 bytes per entry for float32."""
    return a.entries * (20 + 3 * max(a.values.dtype.itemsize, 4)) + _SPARE_BYTES


def fits_budget(p: Program, a: SparseSpec) -> bool:
    """The outputs after the pointers count too, since they are not the result where there are duplicates."""
    return p.workspace_bytes + sum(spec.nbytes for spec in p.outputs[1:] if spec) <= budget(a)


def index_dtype_for(a: SparseSpec, index_dtype: np.dtype) -> np.dtype:
    return INT64 if a.entries > INT32_MAX else index_dtype


def inputs(p: Program, a: SparseSpec, payload: Payload, is_scattered: bool = False) -> Entries:
    """Declares the three addresses of `a` as the next arguments."""
    first, second, values = p.input(a.first), p.input(a.second), p.input(a.values)
    carries_values = payload == "values" or a.values.dtype == TAG
    return Entries(first, second, values if carries_values else None, a.layout != "coo", is_scattered)


@cached
def sorted_as(
    card: Card,
    a: SparseSpec,
    layout: str,
    payload: Payload,
    index_dtype: np.dtype,
    is_sorted: bool = False,
    marks_faults: bool = False,
) -> Program:
    """`sort` by itself. The outputs are the pointers, the indices and the payload."""
    p, index_dtype = Program(card), index_dtype_for(a, index_dtype)
    source, carried = inputs(p, a, payload), a.values.dtype if payload == "values" else offset_dtype(card, a.entries)
    pointers, indices = p.output(a.pointers_as(layout, index_dtype)), p.output(vector(a.entries, index_dtype))
    out = Entries(pointers, indices, p.output(vector(a.entries, carried)))
    sort(p, a, layout, source, out, is_sorted=is_sorted, marks_faults=marks_faults)
    return p


@cached
def copied(card: Card, a: SparseSpec, has_values: bool, index_dtype: np.dtype) -> Program:
    """The outputs are the indices of a compressed `a`, and perhaps its values."""
    p = Program(card)
    source = inputs(p, a, "values")
    move_indices(p, source.columns, None, p.output(vector(a.entries, index_dtype)))
    if has_values:
        copy = p.output(vector(a.entries, INT32 if a.values.dtype == TAG else a.values.dtype))
        _move_payload(p, source, None, source._replace(payload=copy))
    return p


def sort(
    p: Program,
    a: SparseSpec,
    layout: str,
    source: Entries,
    out: Entries,
    *,
    is_sorted: bool = False,
    marks_faults: bool = False,
    spares_memory: bool = False,
) -> None:
    """Writes `a`, whose `inputs` are `source`, as "csr" or "csc". Duplicates end up side by side, in stored order.

    Index arrays hold int32 or int64, and those of `source` may be strided. `is_sorted` trusts the stored order within
    each row, or column, of the result. `marks_faults` keeps the result of an invalid `a` invalid, for a caller that
    does not check `a`. `spares_memory` may take a slower route.
    """
    shape = rows, columns = a.shape_as(layout)
    is_one_flip = is_sorted or not a.entries or a.layout not in (layout, "coo")
    if a.layout == "coo" and (layout == "csr") == is_one_flip:  # the first flip groups by a's rows
        source = source._replace(rows=source.columns, columns=source.rows)
    is_hypersparse = columns > (1 << 20) + 16 * (rows + a.entries)  # a pointer per column would dwarf the matrix
    with p.scope():
        if is_one_flip and a.layout == layout:
            _copy(p, source, out)
        elif is_one_flip:
            _flip_once(p, (columns, rows), source, out, marks_faults)
        elif spares_memory or is_hypersparse:
            _sort_places(p, shape, source, out)
        else:
            _flip_twice(p, shape, source, out)
    if marks_faults and not is_one_flip:
        mark_faults(p, shape, source, out)


def mark_faults(p: Program, shape: tuple[int, int], source: Entries, out: Entries) -> None:
    """Makes the first of `out.rows` -1 if `source` is invalid."""
    csr2csc.mark_faults(p, _transposition(shape, source, out, True), source.arrays, out.rows)


def _copy(p: Program, source: Entries, out: Entries) -> None:
    move_indices(p, source.rows, None, out.rows)
    move_indices(p, source.columns, None, out.columns)
    _move_payload(p, source, None, out)


def _flip_once(p: Program, shape: tuple[int, int], source: Entries, out: Entries, marks_faults: bool) -> None:
    t = _transposition(shape, source, out, marks_faults)
    if _travels(source) or csr2csc.is_small(p.card, t):
        csr2csc.transpose(p, t, source.arrays, out.arrays, is_scattered=source.is_scattered)
    else:
        order = _offsets(p, t.entries)
        _flip(p, shape, source._replace(payload=None), out._replace(payload=order), marks_faults)
        _move_payload(p, source, order, out)


def _flip_twice(p: Program, shape: tuple[int, int], source: Entries, out: Entries) -> None:
    (rows, columns), (entries,) = shape, source.columns.spec.shape
    if not _travels(source):
        order = _offsets(p, entries)
        _flip_twice(p, shape, source._replace(payload=None), out._replace(payload=order))
        _move_payload(p, source, order, out)
        return
    assert out.payload
    pointers = p.temporary(vector(columns + 1, offset_dtype(p.card, entries)))
    by_column = Entries(pointers, _words(p, entries), p.temporary(vector(entries, out.payload.spec.dtype)))
    _flip(p, (rows, columns), source, by_column)
    _flip(p, (columns, rows), by_column._replace(is_scattered=source.is_scattered), out)


def _sort_places(p: Program, shape: tuple[int, int], source: Entries, out: Entries) -> None:
    """Sorts the places by each half of the column, and then by row. The columns and the payload follow at the end.

    So no array has a pointer per column, and the sort by row, which may have the most passes, carries the least.
    """
    (height, _), (entries,) = shape, source.columns.spec.shape
    halves, rows, places = (height, 1 << _HALF), _words(p, entries, out.columns), _words(p, entries, out.payload)
    with p.scope():
        keys, unread = _words(p, entries), p.temporary(vector((1 << _HALF) + 1, offset_dtype(p.card, entries)))
        by_low = Entries(unread, _words(p, entries), _words(p, entries))
        move_indices(p, source.columns, None, keys, mask=(1 << _HALF) - 1)
        _flip(p, halves, source._replace(columns=keys, payload=None), by_low)
        move_indices(p, source.columns, by_low.payload, keys, shift=_HALF)
        _flip(p, halves, Entries(by_low.columns, keys, by_low.payload, False), Entries(unread, rows, places))
    order = _words(p, entries)
    _flip(p, (entries, height), Entries(places, rows, None, False), Entries(out.rows, order, None))
    move_indices(p, source.columns, order, out.columns)
    _move_payload(p, source, order, out)


def _flip(p: Program, shape: tuple[int, int], source: Entries, out: Entries, marks_faults: bool = False) -> None:
    t = _transposition(shape, source, out, marks_faults)
    csr2csc.transpose(p, t, source.arrays, out.arrays, is_scattered=source.is_scattered)


def _transposition(shape: tuple[int, int], source: Entries, out: Entries, marks_faults: bool) -> Transposition:
    rows, columns = source.rows.spec, source.columns.spec
    value_bytes = out.payload.spec.dtype.itemsize if out.payload else 0
    value_step = value_bytes * (source.payload.spec.strides[0] if source.payload else 1)
    row_bytes, column_bytes, base = rows.dtype.itemsize, columns.dtype.itemsize, 0
    row_step, column_step = row_bytes * rows.strides[0], column_bytes * columns.strides[0]
    out_pointer_bytes, out_row_bytes = out.rows.spec.dtype.itemsize, out.columns.spec.dtype.itemsize
    return Transposition(
        *shape, columns.shape[0], value_bytes, value_step, source.is_compressed, row_bytes, row_step, column_bytes,
        column_step, base, base, out_pointer_bytes, out_row_bytes, marks_faults,
    )  # fmt: skip


def _travels(source: Entries) -> bool:
    """Whether the transposes' tiles can carry its payload."""
    if not source.payload:
        return True
    values: Spec = source.payload.spec
    size = values.dtype.itemsize
    return values.shape == (0,) or (size in VALUE_TYPES and values.strides == (1,) and values.misalignment % size == 0)


def _move_payload(p: Program, source: Entries, order: Argument | None, out: Entries) -> None:
    assert out.payload
    if source.payload:
        move_values(p, source.payload, order, out.payload)
    else:
        move_indices(p, None, order, out.payload)


def _offsets(p: Program, entries: int) -> Argument:
    return p.temporary(vector(entries, offset_dtype(p.card, entries)))


def _words(p: Program, entries: int, unwritten: Argument | None = None) -> Argument:
    """An int32 per entry: within an output that is not yet written if they fit there, or else in the workspace."""
    if unwritten and unwritten.spec.dtype.itemsize >= INT32.itemsize:
        return unwritten.viewed_as(vector(entries, INT32))
    return p.temporary(vector(entries, INT32))
