"""`coalesce`. An edge list becomes the pattern of a matrix with few enough rows, which `sorting` sorts and joins."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._core.checks import check_choice
from .._core.interop import Context, context_for
from .._core.specs import Array, Shape, Spec, cached
from .._core.tuning import Tuning, estimated
from . import sorting
from .kernels import edges, presence
from .kernels.csr import INT32
from .operands import copy_of, pattern_from
from .structures.structure import as_table, check_length, view_values
from .terms import check_summable

REDUCTIONS = "sum", "mean", "max", "min", "first", "last"
_INDEX_LIMIT = 2**31


@dataclass(frozen=True)
class EdgeTuning(Tuning):
    """An axis is renumbered where a pointer for each of its indices would cost more than a further sort."""

    rows_per_entry: int = estimated(16, sweep=(4, 16))
    spare_rows: int = estimated(4096, sweep=(1024, 4096))  # per multiprocessor


class Runs(NamedTuple):
    """The sorted entries, in runs that share a place."""

    distinct: int
    order: Array  # the stored place of each sorted entry
    starts: Array  # where each run starts in `order`, and then their end
    columns: Array  # of each run, in the matrix that was sorted

    def numbers(self, context: Context) -> Array:
        """For each stored entry, its run."""
        program = presence.places(context.stream.card, self.distinct, self.order.shape[0], self.distinct)
        return context.execute(program, 0, self.order.address, self.starts.address)[0]


class Coalesced(NamedTuple):
    indices: Any
    values: Any
    context: Context
    runs: Runs


def coalesce(indices: Any, values: Any, shape: Any, reduce: str) -> Coalesced:
    check_choice("reduce", reduce, REDUCTIONS)
    context = context_for("indices", indices)
    stream, source = context.stream, context.view(context.accept("indices", indices))
    stored = None if values is None else context.accept("values", values)
    if stored is not None and context.dtype(stored).hasobject:
        sorting.check_movable("values", context.dtype(stored))
    table = None if stored is None else view_values(context, stored)
    table_spec, features = _checked(source.spec, table and table.spec, reduce)
    sizes = _checked_sizes(shape, source.shape[0], features)
    if stream.is_capturing():
        raise ValueError(
            "coalesce waits for the size of its result, which a capturing stream cannot do: call it before the capture"
        )

    tuning, entries = EdgeTuning.on(stream.card), source.shape[1]
    most_rows = min(tuning.rows_per_entry * entries + tuning.spare_rows * stream.card.multiprocessors, _INDEX_LIMIT - 2)
    measures = max(sizes) > most_rows
    report, *axes = context.execute(edges.narrowed(stream.card, source.spec, sizes, measures), source.address)
    collect = stream.read_later(report.address, report.shape, report.dtype)
    if measures or (entries and 0 in sizes):
        stream.synchronize()
        runs, are_columns_joined = _sorted(context, axes, _extents(context, source, sizes, collect), most_rows)
    else:  # the sort's wait serves the check too
        runs, are_columns_joined = _sorted(context, axes, sizes, most_rows)
        _extents(context, source, sizes, collect)

    program = edges.joined(stream.card, source.spec, runs.distinct, are_columns_joined, table_spec, features, reduce)
    columns = 0 if len(axes) == 1 else (runs.columns if are_columns_joined else axes[1]).address
    joined, reduced = context.execute(
        program, runs.order.address, runs.starts.address, axes[0].address, columns, table.address if table else 0
    )
    return Coalesced(context.deliver(joined), reduced and context.deliver(reduced), context, runs)


def _sorted(context: Context, axes: list[Array], sizes: Shape, most_rows: int) -> tuple[Runs, bool]:
    """Also says whether the runs' columns are the list's own."""
    if len(axes) == 1:
        return _runs_of_one(context, axes[0], sizes[0]), False
    (rows, columns), (height, width) = axes, sizes
    if height > most_rows:
        rows, height = _renumbered(context, rows, height)
    if width == _INDEX_LIMIT:  # the sort takes any narrower matrix with no pointer per column
        columns, width = _renumbered(context, columns, width)
    runs = _runs(context, rows, columns, (height, width))
    return runs, columns is axes[1] and runs.columns.dtype == INT32


def _renumbered(context: Context, indices: Array, size: int) -> tuple[Array, int]:
    """Each index as its rank among the distinct ones, and the number of those."""
    runs = _runs_of_one(context, indices, size)
    ranks = runs.numbers(context)
    return ranks if ranks.dtype == INT32 else copy_of(context, ranks, INT32), runs.distinct


def _runs_of_one(context: Context, indices: Array, size: int) -> Runs:
    """An index's high bits are its row, of which there are about as many as entries."""
    entries = indices.shape[0]
    low_bits = min((size // max(entries, 1)).bit_length(), 30)
    high, low = context.execute(edges.halves(context.stream.card, entries, low_bits), indices.address)
    return _runs(context, high, low, ((size - 1 >> low_bits) + 1, 1 << low_bits))


def _runs(context: Context, rows: Array, columns: Array, shape: tuple[int, int]) -> Runs:
    joined, starts = sorting.joined_places(context, pattern_from("coo", shape, rows, columns), "csr", INT32)
    return Runs(joined.entries, joined.payload, starts, joined.indices)


def _extents(context: Context, indices: Array, sizes: Shape, collect: Callable[[], np.ndarray]) -> Shape:
    """After a wait: raises if an index is out of place, and gives each axis's largest index plus one."""
    report, (axes, entries) = edges.EdgeReport(*collect().tolist()), indices.shape
    for axis, size in enumerate(sizes):
        if from_end := report.fault_from_end[axis]:
            offset = axis * indices.strides[0] + (entries - from_end) * indices.strides[1]
            found = context.stream.read(indices.address + offset * indices.dtype.itemsize, (), indices.dtype)
            raise ValueError(
                f"indices[{axis}, {entries - from_end}] is {found}, but must be at least 0 and below {size}"
            )
    return tuple(largest + 1 for largest in report.largest[:axes])


@cached
def _checked(indices: Spec, values: Spec | None, reduce: str) -> tuple[Spec | None, Shape]:
    """The values as a table, and the shape of their features."""
    if indices.dtype.kind not in "iu":
        raise TypeError(f"indices must hold integers, but its type is {indices.dtype}")
    if len(indices.shape) != 2 or indices.shape[0] not in (1, 2):
        is_pairs = len(indices.shape) == 2 and indices.shape[1] in (1, 2)
        advice = "; pass indices.T" if is_pairs else "; pass indices[None]" if len(indices.shape) == 1 else ""
        raise ValueError(f"indices must have shape (2, n) or (1, n), but has shape {indices.shape}{advice}")
    if values is None:
        return None, ()
    check_length("values", values, indices.shape[1], "indices")
    if reduce in ("first", "last"):
        sorting.check_movable("values", values.dtype)
    else:
        check_summable("values", values.dtype)
    if reduce == "mean" and values.dtype.kind in "biu":
        raise TypeError(f"values must hold floats or complex numbers for reduce='mean', but its type is {values.dtype}")
    if reduce in ("max", "min") and values.dtype.kind == "c":
        raise TypeError(f"values must be real for reduce={reduce!r}, but its type is {values.dtype}")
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
