"""Transposes and changes of layout, and the sorting that the sums' operands need.

`summed` chooses the route for values, and `in_order` that for a plan, which keeps the entries' places instead.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .._core.device import Card
from .._core.interop import Context
from .._core.program import Program
from .._core.specs import Array, cached
from .kernels import assembly, contents, duplicates, ordering, permute
from .kernels.csr import BYTE, INT32, Sparse, SparseSpec, offset_dtype, vector
from .kernels.factors import VALUE_TYPES
from .libraries.family import Family, Order
from .libraries.lookup import family_of
from .operands import Counted, Operands, array_names, describe, pattern_from, sparse_from
from .terms import check_summable

_NAMES = ("a",)


def csr2csc(a: Any) -> Any:
    return _by_columns(a, "csc")


def transpose(a: Any) -> Any:
    return _by_columns(a, "csr")


def tocsr(a: Any) -> Any:
    return canonical(describe(_NAMES, (a,)), "csr")


def tocsc(a: Any) -> Any:
    return canonical(describe(_NAMES, (a,)), "csc")


def in_coo_order(name: str, a: Any) -> Any:
    """CuPy's DIA is read by columns, though a plan takes its values as `tocoo` has them, which is by rows."""
    return tocsr(a) if family_of(name, a).library == "CuPy" and a.format == "dia" else a


def check_movable(name: str, dtype: np.dtype) -> None:
    if dtype.hasobject or not 1 <= dtype.itemsize <= permute.MOST_VALUE_BYTES:
        raise TypeError(f"{name} must hold plain values of 1 to 16 bytes, but its type is {dtype}")


def _by_columns(a: Any, label: str) -> Any:
    """The arrays of `a` by columns, as that matrix if `label` is "csc", or as its transpose if it is "csr"."""
    operands = describe(_NAMES, (a,))
    family, context, spec = operands.family, operands.context, operands.matrices[0].spec
    is_checked = context.on_host or contents.checks_apply(context.stream)  # host data is waited for in any case
    is_canonical = operands.check_contents()[0] if is_checked else family.must_be_canonical(a)
    shape = spec.shape if label == "csc" else spec.shape[::-1]
    if not (is_canonical or family.allows_duplicates):
        return family.build(label, shape, _without_duplicates(operands, "csc"), Order.CANONICAL)
    is_copy = spec.layout == "csc"
    order = Order.CANONICAL if is_canonical else Order.UNKNOWN if is_copy else Order.SORTED
    outputs = _sorted(operands, "csc", is_copy or is_canonical, not is_checked)
    return family.build(label, shape, map(context.deliver, outputs), order)


def canonical(operands: Operands, layout: str) -> Any:
    """The one operand as a matrix of the caller's kind, sorted and with its duplicates summed."""
    spec = operands.matrices[0].spec
    operands.require_waiting()
    if spec.layout != "coo" and operands.check_contents()[0]:
        arrays = tuple(map(operands.context.deliver, _sorted(operands, layout, is_sorted=True)))
    else:
        arrays = _without_duplicates(operands, layout)
    return operands.family.build(layout, spec.shape, arrays, Order.CANONICAL)


def _sorted(operands: Operands, layout: str, is_sorted: bool, marks_faults: bool = False) -> list[Array]:
    family, context, _, (a,), index_dtype = operands
    program = _sorting(context.stream.card, family, a.spec, layout, index_dtype, is_sorted, marks_faults)
    return context.execute(program, a.first.address, a.second.address, a.values.address)


@cached
def _sorting(
    card: Card, family: Family, a: SparseSpec, layout: str, index_dtype: np.dtype, is_sorted: bool, marks_faults: bool
) -> Program:
    check_movable(array_names(family, "a", a.layout).values, a.values.dtype)
    return ordering.sorted_as(card, a, layout, "values", index_dtype, is_sorted, marks_faults)


def _without_duplicates(operands: Operands, layout: str) -> tuple[Any, ...]:
    family, context, _, (a,), index_dtype = operands
    if a.spec.values.dtype in VALUE_TYPES and (result := summed(context, a, layout, index_dtype)):
        return result.delivered(context)
    operands.check_contents()
    # Values that cannot be summed can still be moved, if none has to be.
    outputs = _sorted(operands, layout, is_sorted=False)
    if not operands._replace(matrices=[sparse_from(layout, a.spec.shape, *outputs)]).check_contents()[0]:
        check_summable(f"a has duplicates, so {array_names(family, 'a', a.spec.layout).values}", a.spec.values.dtype)
    return tuple(map(context.deliver, outputs))


def summed(context: Context, a: Sparse, layout: str, index_dtype: np.dtype) -> Counted | None:
    """`a` as canonical "csr" or "csc", or None if an index is out of place. Each route that is tried costs a wait."""
    index_dtype = ordering.index_dtype_for(a.spec, index_dtype)
    return summed_in_short_rows(context, a, layout, index_dtype) or _summed_by_sorting(context, a, layout, index_dtype)


def summed_in_short_rows(context: Context, a: Sparse, layout: str, index_dtype: np.dtype) -> Counted | None:
    """Also None if the route does not suit `a`, or a row turns out too long for it."""
    stream, spec = context.stream, a.spec
    if not (join := assembly.join(stream.card, spec, layout)):
        return None
    search = None
    if not spec.first.dtype == spec.second.dtype == INT32:
        search = contents.search(stream, a, context.scratch(contents.SCRATCH_BYTES))
    workspace = _workspace(context, join)
    join.run(stream, *a.addresses, workspace.address)
    words = stream.read(workspace.address, len(assembly.AssemblyReport._fields), np.uint32)
    distinct, has_given_up, is_outside = assembly.AssemblyReport(*words.tolist())
    if (search and search.fault()) or has_given_up or is_outside:
        return None
    pointers = context.empty(spec.pointers_as(layout, index_dtype))
    indices, values = context.empty(vector(distinct, index_dtype)), context.empty(vector(distinct, spec.values.dtype))
    close = assembly.close(stream.card, spec, layout, index_dtype)
    close.run(stream, pointers.address, indices.address, values.address, workspace.address)
    return Counted(distinct, pointers, indices, values)


def _summed_by_sorting(context: Context, a: Sparse, layout: str, index_dtype: np.dtype) -> Counted | None:
    stream, call = context.stream, (context.stream.card, a.spec, layout, index_dtype)
    search, count = contents.search(stream, a, context.scratch(contents.SCRATCH_BYTES)), duplicates.count_values(*call)
    pointers, workspace = context.empty(a.spec.pointers_as(layout, index_dtype)), _workspace(context, count)
    count.run(stream, *a.addresses, pointers.address, workspace.address)
    distinct = _distinct(context, a, workspace)
    if (fault := search.fault()) and not fault.is_disorder:
        return None
    indices, sums = context.empty(vector(distinct, index_dtype)), context.empty(vector(distinct, a.values.dtype))
    join = duplicates.join_values(*call, distinct)
    join.run(stream, pointers.address, indices.address, sums.address, workspace.address)
    return Counted(distinct, pointers, indices, sums)


class Way(NamedTuple):
    """From a canonical pattern's entries to an operand's stored values."""

    order: Array | None = None  # the stored place of each entry, in canonical order
    runs: Array | None = None  # where each distinct entry starts in `order`

    @property
    def addresses(self) -> tuple[int, int]:
        return self.order.address if self.order else 0, self.runs.address if self.runs else 0


def in_order(context: Context, a: Sparse, is_canonical: bool, index_dtype: np.dtype) -> tuple[Sparse, Way]:
    """The canonical CSR pattern of a valid `a`, which may be `a` itself. It waits unless `a` is canonical."""
    spec = a.spec
    if is_canonical and spec.layout == "csr":
        return a, Way()
    if is_canonical:
        program = ordering.sorted_as(context.stream.card, spec, "csr", "places", index_dtype)
        pointers, indices, order = context.execute(program, *a.addresses)
        return pattern_from("csr", spec.shape, pointers, indices), Way(order)
    (distinct, pointers, indices, order), runs = joined_places(context, a, "csr", index_dtype)
    return pattern_from("csr", spec.shape, pointers, indices), Way(order, runs if distinct < spec.entries else None)


def joined_places(context: Context, a: Sparse, layout: str, index_dtype: np.dtype) -> tuple[Counted, Array]:
    """The canonical pattern with the order as its payload, and the runs."""
    stream, index_dtype = context.stream, ordering.index_dtype_for(a.spec, index_dtype)
    call, offsets = (stream.card, a.spec, layout, index_dtype), offset_dtype(stream.card, a.spec.entries)
    count = duplicates.count_places(*call)
    pointers, order = (
        context.empty(a.spec.pointers_as(layout, index_dtype)),
        context.empty(vector(a.spec.entries, offsets)),
    )
    workspace = _workspace(context, count)
    count.run(stream, *a.addresses, pointers.address, order.address, workspace.address)
    distinct = _distinct(context, a, workspace)
    indices, runs = context.empty(vector(distinct, index_dtype)), context.empty(vector(distinct + 1, offsets))
    join = duplicates.join_places(*call)
    join.run(stream, pointers.address, distinct, indices.address, runs.address, workspace.address)
    return Counted(distinct, pointers, indices, order), runs


def _workspace(context: Context, program: Program) -> Array:
    """Unlike the context's scratch it goes with its last reference, so a route leaves its room to the next."""
    return context.empty(vector(program.workspace_bytes, BYTE))


def _distinct(context: Context, a: Sparse, workspace: Array) -> int:
    """Waits for a count of `duplicates`."""
    card, entries = context.stream.card, a.spec.entries
    counts = context.stream.read(workspace.address, duplicates.stripes(card, entries), offset_dtype(card, entries))
    return int(np.add.reduce(counts, dtype=np.int64))
