"""Brings any sparse operand to sorted compressed rows or columns, by stable transposes and with no wait."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from ..._core.device import Card
from ..._core.sizes import INT32_MAX
from ..._core.specs import Plan, Spec, cached
from . import csr2csc, csr2csc_mark, csr2csc_small, permute
from .chain import ABSENT, Chain, Slot
from .counted import vector
from .csr import INT32, INT64, offset_dtype
from .matrix import SparseSpec
from .transposition import VALUE_TYPES, Transposition

_HALF = 16  # of a column's bits


class Entries(NamedTuple):
    """A source with no payload has its entries numbered, if the result has one."""

    rows: Slot  # pointers, or a row per entry
    columns: Slot
    payload: Slot
    is_compressed: bool = True

    @property
    def specs(self) -> tuple[Spec | None, ...]:
        return self.rows.spec, self.columns.spec, self.payload.spec


def _transposition(
    shape: tuple[int, int], source: Any, out: Any, is_compressed: bool, marks_faults: bool
) -> Transposition:
    """`source` and `out` are the specs of three arrays each. A payload's may be None."""
    (rows, columns, payload), (pointers, out_rows, out_payload) = source, out
    value_bytes = out_payload.dtype.itemsize if out_payload else 0
    return Transposition(
        *shape,
        entries=columns.shape[0],
        value_bytes=value_bytes,
        value_step=value_bytes * (payload.strides[0] if payload else 1),
        is_compressed=is_compressed,
        row_bytes=rows.dtype.itemsize,
        row_step=rows.dtype.itemsize * rows.strides[0],
        column_bytes=columns.dtype.itemsize,
        column_step=columns.dtype.itemsize * columns.strides[0],
        out_pointer_bytes=pointers.dtype.itemsize,
        out_row_bytes=out_rows.dtype.itemsize,
        marks_faults=marks_faults,
    )


class _Sorter:
    """The steps that sort the entries of a matrix of this shape by row, and then by column."""

    def __init__(self, card: Card, shape: tuple[int, int], entries: int) -> None:
        self.card, self.chain, self.offsets = card, Chain(), offset_dtype(card, entries)
        (self.rows, self.columns), self.entries = shape, entries

    @property
    def is_hypersparse(self) -> bool:
        """Whether a pointer for every column would dwarf the matrix."""
        return self.columns > (1 << 20) + 16 * (self.rows + self.entries)

    def per_entry(self, dtype: np.dtype) -> Slot:
        return self.chain.temporary(self.entries, dtype)

    def flip(self, shape: tuple[int, int], source: Entries, out: Entries, marks_faults: bool = False) -> None:
        t = _transposition(shape, source.specs, out.specs, source.is_compressed, marks_faults)
        self.chain.then(csr2csc.plan(self.card, t), *source[:3], *out[:3])

    def mark_faults(self, source: Entries, out: Entries) -> None:
        t = _transposition((self.rows, self.columns), source.specs, out.specs, source.is_compressed, True)
        self.chain.then(csr2csc_mark.after(self.card, t, Plan((), 0, lambda *_: None)), *source[:3], *out[:3])

    def order_dtype(self, order: Slot) -> np.dtype:
        return order.spec.dtype if order.spec else self.offsets

    def copy_indices(self, source: Slot, out: Slot, order: Slot = ABSENT, shift: int = 0, mask: int = -1) -> None:
        assert out.spec
        copy = permute.plan_bits(source.spec, out.spec.shape[0], out.spec.dtype, self.order_dtype(order), shift, mask)
        self.chain.then(copy, source, order, out)

    def move_payload(self, payload: Slot, order: Slot, out: Slot) -> None:
        if payload.spec and out.spec:
            self.chain.then(
                permute.plan(self.card, payload.spec, out.spec, self.order_dtype(order)), payload, order, out
            )
        else:
            self.copy_indices(ABSENT, out, order)

    def copy(self, source: Entries, out: Entries) -> None:
        self.copy_indices(source.rows, out.rows)
        self.copy_indices(source.columns, out.columns)
        self.move_payload(source.payload, ABSENT, out.payload)

    def sort(self, source: Entries, out: Entries) -> None:
        assert out.payload.spec
        pointers = self.chain.temporary(self.columns + 1, self.offsets)
        by_column = Entries(pointers, self.per_entry(INT32), self.per_entry(out.payload.spec.dtype))
        self.flip((self.rows, self.columns), source, by_column)
        self.flip((self.columns, self.rows), by_column, out)

    def borrowed(self, output: Slot) -> Slot:
        """An int32 per entry, within an output that is not yet written if they fit there."""
        fits = output.spec and output.spec.dtype.itemsize >= INT32.itemsize
        return output._replace(spec=vector(self.entries, INT32)) if fits else self.per_entry(INT32)

    def sort_places(self, source: Entries, out: Entries) -> None:
        """Sorts the places by each half of the column, and then by row. The columns and the payload follow at the end.

        So no array has a pointer per column, and the sort by row, which may have the most passes, carries the least.
        """
        halves, rows, places = (self.rows, 1 << _HALF), self.borrowed(out.columns), self.borrowed(out.payload)
        with self.chain.scope():
            keys, unread = self.per_entry(INT32), self.chain.temporary((1 << _HALF) + 1, self.offsets)
            by_low = Entries(unread, self.per_entry(INT32), self.per_entry(INT32))
            self.copy_indices(source.columns, keys, mask=(1 << _HALF) - 1)
            self.flip(halves, source._replace(columns=keys, payload=ABSENT), by_low)
            self.copy_indices(source.columns, keys, by_low.payload, shift=_HALF)
            self.flip(halves, Entries(by_low.columns, keys, by_low.payload, False), Entries(unread, rows, places))
        order = self.per_entry(INT32)
        self.flip((self.entries, self.rows), Entries(places, rows, ABSENT, False), Entries(out.rows, order, ABSENT))
        self.copy_indices(source.columns, out.columns, order)
        self.move_payload(source.payload, order, out.payload)


def _travels(values: Spec) -> bool:
    size = values.dtype.itemsize
    return size in VALUE_TYPES and values.strides == (1,) and values.misalignment % size == 0


@cached
def plan(
    card: Card,
    a: SparseSpec,
    layout: str,
    payload: str,
    index_dtype: np.dtype,
    is_sorted: bool = False,
    marks_faults: bool = False,
) -> Plan:
    """The pointers, indices and `payload` of `a` as "csr" or "csc". Duplicates end up side by side, in stored order.

    The payload is the "values", or the "places" that the entries are stored at. Index arrays hold int32 or int64, and
    any array may be strided. `is_sorted` trusts the stored order within each row, or column, of the result.
    `marks_faults` keeps the result of an invalid `a` invalid, for a caller that does not check `a`.
    """
    index_dtype = INT64 if a.second.shape[0] > INT32_MAX else index_dtype
    return _plan(
        card, a, layout, payload, (index_dtype, index_dtype), is_sorted, spares_memory=False, marks_faults=marks_faults
    )


def plan_within(card: Card, a: SparseSpec, layout: str, payload: str, pointer_dtype: np.dtype, budget: float) -> Plan:
    """As `plan`, with int32 indices. It takes a slower route if that brings its workspace nearer to `budget` bytes."""
    call = functools.partial(_plan, card, a, layout, payload, (pointer_dtype, INT32), is_sorted=False)
    quick = call(spares_memory=False)
    if quick.workspace_bytes <= budget or a.second.shape[0] > INT32_MAX:
        return quick
    return min(quick, call(spares_memory=True), key=lambda each: each.workspace_bytes)


def _plan(
    card: Card,
    a: SparseSpec,
    layout: str,
    payload: str,
    dtypes: tuple[np.dtype, np.dtype],  # of the pointers and the indices
    is_sorted: bool,
    spares_memory: bool,
    marks_faults: bool = False,
) -> Plan:
    entries, shape = a.second.shape[0], a.shape if layout == "csr" else a.shape[::-1]
    has_values, is_compressed = payload == "values", a.layout != "coo"
    carried = a.values.dtype if has_values else offset_dtype(card, entries)
    outputs = vector(shape[0] + 1, dtypes[0]), vector(entries, dtypes[1]), vector(entries, carried)
    is_one_flip = is_sorted or not entries or a.layout not in (layout, "coo")
    is_copy = is_one_flip and a.layout == layout
    is_swapped = not is_compressed and (layout == "csr") == is_one_flip  # the first flip groups by a's rows
    moves_values = not has_values or not entries or _travels(a.values)
    if is_one_flip and has_values and not is_copy:
        inputs = (a.second, a.first, a.values) if is_swapped else a[2:]
        t = _transposition(shape[::-1], inputs, outputs, is_compressed, marks_faults)
        moves_values = moves_values or csr2csc_small.plan(card, t) is not None
        if moves_values and not is_swapped:  # the commonest call needs no chain
            return Plan(outputs, *csr2csc.plan(card, t)[1:])

    sorter = _Sorter(card, shape, entries)
    first, second, values, *results = (Slot(spec, place) for place, spec in enumerate((*a[2:], *outputs)))
    rows, columns = (second, first) if is_swapped else (first, second)
    source = Entries(rows, columns, values if has_values else ABSENT, is_compressed)
    out = Entries(results[0], results[1], results[2])
    if is_copy:
        sorter.copy(source, out)
    elif not is_one_flip and (spares_memory or sorter.is_hypersparse):
        sorter.sort_places(source, out)
    else:
        if not moves_values:
            source, out = source._replace(payload=ABSENT), out._replace(payload=sorter.per_entry(sorter.offsets))
        if is_one_flip:
            sorter.flip(shape[::-1], source, out, marks_faults)
        else:
            sorter.sort(source, out)
        if not moves_values:
            sorter.move_payload(values, out.payload, results[2])
    if marks_faults and not is_one_flip:
        sorter.mark_faults(source, out)
    return sorter.chain.plan(outputs)
