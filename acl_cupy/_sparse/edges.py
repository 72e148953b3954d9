"""`coalesce`. An edge list becomes the pattern of a matrix with few enough rows, which `sorting` sorts and joins."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._core.checks import check_choice
from .._core.device import Card
from .._core.interop import Context, context_for, is_tensor
from .._core.specs import Array, Shape, Spec, cached
from .._core.tuning import Tuning, estimated
from . import sorting
from .kernels import edges, presence
from .kernels.csr import INT32, offset_dtype, vector
from .kernels.ordering import TAG
from .operands import Counted, copy_of, pattern_from, sparse_from
from .structures.structure import as_table, check_length, view_values
from .terms import check_summable

REDUCTIONS = "sum", "mean", "max", "min", "first", "last"
_INDEX_LIMIT = 2**31

Label = Callable[[int, int], str]  # from an axis and a position
_element: Label = "indices[{}, {}]".format


@dataclass(frozen=True)
class EdgeTuning(Tuning):
    """An axis is renumbered where a pointer for each of its indices would cost more than a further sort."""

    rows_per_entry: int = estimated(16, sweep=(4, 16))
    spare_rows: int = estimated(4096, sweep=(1024, 4096))  # per multiprocessor


class Runs(NamedTuple):
    """An edge list as a canonical matrix, each of whose entries is a run of sorted edges."""

    joined: Counted  # its payload is each sorted edge's stored place, or its tag
    starts: Array  # of the runs among the sorted edges, and then their end
    low_bits: int = 0  # of a list of one axis, which are the matrix's columns
    names: tuple[Array | None, Array | None] = None, None  # what the rows and the columns stand for, if renumbered

    def numbers(self, context: Context) -> Array:
        """For each stored edge, its run."""
        distinct, order = self.joined.entries, self.joined.payload
        program = presence.places(context.stream.card, distinct, order.shape[0], distinct)
        return context.execute(program, 0, order.address, self.starts.address)[0]

    def listed(self, context: Context, axes: int, dtype: np.dtype) -> Array:
        distinct, pointers, columns, _ = self.joined
        program = edges.listed(context.stream.card, edges.Joined(pointers.spec, distinct, self.low_bits), axes, dtype)
        names = (each.address if each else 0 for each in self.names)
        return context.execute(program, pointers.address, columns.address, *names)[0]


class Coalesced(NamedTuple):
    indices: Any
    values: Any
    context: Context
    runs: Runs


def coalesce(
    indices: Any, values: Any, shape: Any, reduce: str, *, keeps_order: bool = False, label: Label = _element
) -> Coalesced:
    """Only with `keeps_order` are the runs sure to have the stored places. `label` names an index in an error."""
    check_choice("reduce", reduce, REDUCTIONS)
    context = context_for("indices", indices)
    indices, values = context.accept("indices", indices), None if values is None else context.accept("values", values)
    _check_types(context.dtype(indices), None if values is None else context.dtype(values), reduce)
    stream, source = context.stream, context.view(indices)
    stored = None if values is None else view_values(context, values)
    table, features = _checked_shapes(source.shape, stored and stored.spec)
    card, (count, entries) = stream.card, source.shape
    sizes = _checked_sizes(shape, count, features)
    if stream.is_capturing():
        raise ValueError(
            "coalesce waits for the size of its result, which a capturing stream cannot do: call it before the capture"
        )

    tuning = EdgeTuning.on(card)
    most_rows = min(tuning.rows_per_entry * entries + tuning.spare_rows * card.multiprocessors, _INDEX_LIMIT - 2)
    measures = max(sizes) > most_rows
    report, *axes = context.execute(edges.narrowed(card, source.spec, sizes, measures), source.address)
    collect = stream.read_later(report.address, report.shape, report.dtype)
    tags = None if keeps_order else _as_tags(card, stored)
    if measures or 0 in sizes or not entries:
        stream.synchronize()
        runs = _sorted(context, axes, _extents(context, source, sizes, collect, label), most_rows, tags)
    else:  # the sort's wait serves the check too
        runs = _sorted(context, axes, sizes, most_rows, tags)
        _extents(context, source, sizes, collect, label)
    del axes

    joined, reduced, (distinct, _, _, carried) = runs.listed(context, count, source.dtype), None, runs.joined
    if stored and tags and distinct == entries:  # the tags are the result, but for their type
        owner = carried.owner.view(values.dtype) if is_tensor(carried.owner) else carried.owner
        reduced = Array(carried.address, vector(entries, stored.dtype), owner)
    elif stored and table:
        table, address = (vector(entries, table.dtype), carried.address) if tags else (table, stored.address)
        program = edges.reduced(card, table, features, distinct, reduce, is_sorted=tags is not None)
        (reduced,) = context.execute(program, address, carried.address, runs.starts.address)
    return Coalesced(context.deliver(joined), reduced and context.deliver(reduced), context, runs)


def _as_tags(card: Card, values: Array | None) -> Array | None:
    """Values that can travel with their edges, which costs less than gathering them afterwards."""
    if not (values and values.strides == (1,) and values.dtype.itemsize == TAG.itemsize):
        return None
    fits = values.address % TAG.itemsize == 0 and offset_dtype(card, values.shape[0]) == INT32
    return Array(values.address, values.spec._replace(dtype=TAG)) if fits else None


def _sorted(context: Context, axes: list[Array], sizes: Shape, most_rows: int, tags: Array | None) -> Runs:
    if len(axes) == 1:
        return _runs_of_one(context, axes[0], sizes[0], tags)
    (rows, columns), (height, width), row_names, column_names = axes, sizes, None, None
    if height > most_rows:
        rows, row_names = _renumbered(context, rows, height)
        height = row_names.shape[1]
    if width == _INDEX_LIMIT:  # the sort takes any narrower matrix with no pointer per column
        columns, column_names = _renumbered(context, columns, width)
        width = column_names.shape[1]
    return Runs(*_joined(context, rows, columns, (height, width), tags), names=(row_names, column_names))


def _renumbered(context: Context, indices: Array, size: int) -> tuple[Array, Array]:
    """Each index as its rank among the distinct ones, and those as a list of one axis."""
    runs = _runs_of_one(context, indices, size, None)
    ranks = runs.numbers(context)
    return ranks if ranks.dtype == INT32 else copy_of(context, ranks, INT32), runs.listed(context, 1, INT32)


def _runs_of_one(context: Context, indices: Array, size: int, tags: Array | None) -> Runs:
    """An index's high bits are its row, of which there are about as many as entries."""
    entries = indices.shape[0]
    low_bits = min((size // max(entries, 1)).bit_length(), 30)
    high, low = context.execute(edges.halves(context.stream.card, entries, low_bits), indices.address)
    return Runs(*_joined(context, high, low, ((size - 1 >> low_bits) + 1, 1 << low_bits), tags), low_bits)


def _joined(
    context: Context, rows: Array, columns: Array, shape: tuple[int, int], tags: Array | None
) -> tuple[Counted, Array]:
    a = sparse_from("coo", shape, rows, columns, tags) if tags else pattern_from("coo", shape, rows, columns)
    return sorting.joined_places(context, a, "csr", INT32)


def _extents(context: Context, indices: Array, sizes: Shape, collect: Callable[[], np.ndarray], label: Label) -> Shape:
    """After a wait: raises if an index is out of place, and gives each axis's largest index plus one."""
    report, (axes, entries) = edges.EdgeReport(*collect().tolist()), indices.shape
    for axis, size in enumerate(sizes):
        if from_end := report.fault_from_end[axis]:
            offset = axis * indices.strides[0] + (entries - from_end) * indices.strides[1]
            found = context.stream.read(indices.address + offset * indices.dtype.itemsize, (), indices.dtype)
            raise ValueError(f"{label(axis, entries - from_end)} is {found}, but must be at least 0 and below {size}")
    return tuple(largest + 1 for largest in report.largest[:axes])


@cached
def _check_types(indices: np.dtype, values: np.dtype | None, reduce: str) -> None:
    if indices.kind not in "iu":
        raise TypeError(f"indices must hold integers, but its type is {indices}")
    if values is None:
        return
    (sorting.check_movable if reduce in ("first", "last") else check_summable)("values", values)
    if reduce == "mean" and values.kind in "biu":
        raise TypeError(f"values must hold floats or complex numbers for reduce='mean', but its type is {values}")
    if reduce in ("max", "min") and values.kind == "c":
        raise TypeError(f"values must be real for reduce={reduce!r}, but its type is {values}")


def _checked_shapes(indices: Shape, values: Spec | None) -> tuple[Spec | None, Shape]:
    """The values as a table, and the shape of their features."""
    if len(indices) != 2 or indices[0] not in (1, 2):
        is_pairs = len(indices) == 2 and indices[1] in (1, 2)
        advice = "; pass indices.T" if is_pairs else "; pass indices[None]" if len(indices) == 1 else ""
        raise ValueError(f"indices must have shape (2, n) or (1, n), but has shape {indices}{advice}")
    if values is None:
        return None, ()
    check_length("values", values, indices[1], "indices")
    return as_table("values", values), values.shape[1:]


def _checked_sizes(shape: Any, axes: int, features: Shape) -> Shape:
    if shape is None:
        return (_INDEX_LIMIT,) * axes
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(f"shape must be None or a sequence of integers, but is {shape!r}") from None
    if len(sizes) < axes or sizes[axes:] not in ((), features):
        also = f", which the features {features} may follow" if features else ""
        raise ValueError(f"shape must have a size for each of the {axes} rows of indices{also}, but is {sizes}")
    for axis, size in enumerate(sizes[:axes]):
        if not 0 <= size <= _INDEX_LIMIT:
            raise ValueError(f"shape[{axis}] is {size}, but must be at least 0 and at most {_INDEX_LIMIT}")
    return sizes[:axes]
