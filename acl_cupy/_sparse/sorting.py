"""Transposes and changes of layout, and the sorting that the sums' operands need.

`_joined` chooses the route, both for values and for a plan, which keeps the entries' places instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._core.device import Card
from .._core.interop import Context
from .._core.program import Program
from .._core.specs import Array, cached
from .kernels import assembly, contents, duplicates, first_look, ordering, permute
from .kernels.csr import BYTE, INT32, Sparse, SparseSpec, offset_dtype, vector
from .kernels.duplicates import Known
from .kernels.factors import VALUE_TYPES, Factor
from .kernels.first_look import COLUMNS_FALL, COLUMNS_REPEAT, HAS_LONG_LINE, IS_LOCAL, IS_NOT_BY_COLUMNS, ROWS_FALL
from .kernels.ordering import Payload
from .libraries.family import Order
from .libraries.lookup import family_of
from .operands import Counted, Operands, array_names, copy_of, describe, pattern_from, sparse_from
from .terms import check_summable

_NAMES = ("a",)
_UNSEEN = ROWS_FALL | IS_LOCAL  # the flags that promise nothing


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
    if (dtype := a.spec.values.dtype) not in VALUE_TYPES:
        check_movable(array_names(family, "a", a.spec.layout).values, dtype)
    program = ordering.sorted_as(context.stream.card, a.spec, layout, "values", index_dtype, is_sorted, marks_faults)
    return context.execute(program, a.first.address, a.second.address, a.values.address)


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


def _look_at(
    context: Context, a: Sparse, layout: str, index_dtype: np.dtype, long_line: int = assembly.TILE
) -> tuple[Sparse | None, int]:
    """Triplets that lie line by line as a compressed matrix, and the flags. It waits, unless no look would pay."""
    stream, spec, flags = context.stream, a.spec, _UNSEEN
    for by in _orders_to_look_for(stream.card, spec, layout):
        report = context.scratch(INT32.itemsize)
        program = first_look.look(stream.card, spec, by, layout, index_dtype, long_line)
        (pointers,) = context.execute(program, a.first.address, a.second.address, report)
        flags = stream.read(report, (), INT32).item()
        if not flags & ROWS_FALL:
            return sparse_from(by, spec.shape, pointers, a.second if by == "csr" else a.first, a.values), flags
        if flags & IS_NOT_BY_COLUMNS:
            break
    return None, flags


@cached
def _orders_to_look_for(card: Card, a: SparseSpec, layout: str) -> tuple[str, ...]:
    if a.layout != "coo" or not a.entries or a.first.dtype != a.second.dtype:
        return ()
    if not first_look.is_worth_a_look(card, a) and assembly.suits(card, a, layout, "places"):
        return ()
    # Pointers that are not the result's must not outweigh the entries.
    return tuple(by for by in ("csr", "csc") if by == layout or a.shape_as(by)[0] <= a.entries)


def summed(
    context: Context, a: Sparse, layout: str, index_dtype: np.dtype, long_line: int = assembly.TILE
) -> Counted | None:
    """`a` as canonical "csr" or "csc", or None if an index is out of place. Each route that is tried costs a wait."""
    arrays = _joined(context, a, layout, "values", index_dtype, long_line)
    return Counted(arrays[1].spec.shape[0], *arrays) if arrays else None


def summed_in_long_rows(context: Context, a: Sparse, index_dtype: np.dtype) -> Counted | None:
    """As `summed` for CSR, straight by the general route."""
    arrays = _summed_by_sorting(context, a, "csr", index_dtype, Known())
    return Counted(arrays[1].spec.shape[0], *arrays) if arrays else None


def _joined(
    context: Context, a: Sparse, layout: str, payload: Payload, index_dtype: np.dtype, long_line: int = assembly.TILE
) -> list[Array]:
    """The canonical pointers and indices, and then the sums or a `Way`. A bad index leaves sums with no arrays."""
    card, index_dtype = context.stream.card, ordering.index_dtype_for(a.spec, index_dtype)
    lines, flags = _look_at(context, a, layout, index_dtype, long_line)
    is_sorted, is_scattered = not flags & (ROWS_FALL | COLUMNS_FALL), not flags & IS_LOCAL
    if lines and is_sorted and not flags & COLUMNS_REPEAT:
        if lines.spec.layout != layout:
            return context.execute(ordering.sorted_as(card, lines.spec, layout, payload, index_dtype), *lines.addresses)
        has_values = payload == "values" or a.spec.values.dtype == ordering.TAG
        program = ordering.copied(card, lines.spec, has_values, index_dtype)
        return [lines.first, *context.execute(program, *lines.addresses)]
    if lines and (lines.spec.layout != layout or lines.first.shape[0] > a.spec.entries):
        lines = None  # the budget has no room for its pointers
    if not flags & HAS_LONG_LINE:
        arrays = joined_in_short_rows(context, lines or a, layout, payload, index_dtype, is_scattered)
        if arrays:
            return arrays
    a, lines = lines if lines and is_sorted else a, None
    # Shuffled triplets may be local once they are sorted by column, but a long line is too much for one pass anyway.
    known = Known(is_sorted, is_scattered and bool(flags & HAS_LONG_LINE))
    return (_summed_by_sorting if payload == "values" else _placed_by_sorting)(context, a, layout, index_dtype, known)


def joined_in_short_rows(
    context: Context, a: Sparse, layout: str, payload: Payload, index_dtype: np.dtype, is_scattered: bool = False
) -> list[Array] | None:
    """The outputs of `assembly.join`, with no gaps. None if it does not suit `a`, or refuses it."""
    stream, spec = context.stream, a.spec
    call = stream.card, spec, layout, payload, index_dtype
    if not (join := assembly.join(*call, is_scattered)):
        return None
    return _run_join(context, join, a.addresses, call, _searches_of_high_words(context, [a]))


def _searches_of_high_words(context: Context, matrices: Sequence[Sparse]) -> list[contents.Search]:
    """Grouping triplets by row does not see those."""
    wide = [a for a in matrices if a.spec.layout == "coo" and not a.spec.first.dtype == a.spec.second.dtype == INT32]
    return [contents.search(context.stream, a, context.scratch(contents.SCRATCH_BYTES)) for a in wide]


def grouped_terms(context: Context, terms: Sequence[Sparse], by_rows: Sequence[Sparse]) -> list[Sparse] | None:
    """CSR and COO terms as CSR whose rows may be unsorted. In `by_rows`, COO has its `first_look.pointers_of_rows`.

    None if a row seems long, if one of the first two seems sorted by columns, so that merging is quicker, or if an
    int64 index is bad. Any other fault stays one.
    """
    stream, shuffled = context.stream, {}
    for term, (a, rows) in enumerate(zip(terms, by_rows, strict=True)):
        if a.spec.layout != "coo":
            continue
        flags = -stream.read(rows.first.address, (), rows.spec.first.dtype).item()
        if flags and not first_look.is_worth_a_look(stream.card, a.spec):
            flags = _UNSEEN | IS_NOT_BY_COLUMNS
        if flags & HAS_LONG_LINE or (term < 2 and not flags & IS_NOT_BY_COLUMNS):
            return None
        if flags:
            shuffled[term] = not flags & IS_LOCAL
    searches, grouped = _searches_of_high_words(context, [terms[term] for term in shuffled]), list(by_rows)
    for term, is_scattered in shuffled.items():
        grouped[term] = _grouped_by_row(context, terms[term], is_scattered)
    if searches:
        stream.synchronize()  # their answers come with a wait
    return None if any(search.fault() for search in searches) else grouped


def _grouped_by_row(context: Context, a: Sparse, is_scattered: bool) -> Sparse:
    pointers, indices, values = context.execute(
        assembly.grouped(context.stream.card, a.spec, is_scattered), *a.addresses
    )
    spec = SparseSpec("csr", a.spec.shape, a.spec.pointers_as("csr", INT32), indices.spec, values.spec)
    return Sparse(spec, pointers, indices, values)


def joined_terms(
    context: Context, terms: Sequence[Sparse], factors: Sequence[Factor], index_dtype: np.dtype
) -> Counted | None:
    """The sum of `grouped_terms`, or None if a row or a run is too long or an index is out of place."""
    card, specs = context.stream.card, tuple(a.spec for a in terms)
    inputs = [each for a, factor in zip(terms, factors, strict=True) for each in (*a.addresses, factor)]
    call = card, assembly.stacked(specs), "csr", "values", index_dtype
    arrays = _run_join(context, assembly.join_terms(card, specs, index_dtype), inputs, call, [])
    return Counted(arrays[1].spec.shape[0], *arrays) if arrays else None


def _run_join(
    context: Context, join: Program, inputs: Sequence[Any], call: tuple[Any, ...], searches: list[contents.Search]
) -> list[Array] | None:
    """`call` has the arguments of `assembly.close`."""
    stream = context.stream
    arrays, workspace = [context.empty(each) for each in join.outputs if each], _workspace(context, join)
    addresses = [array.address for array in arrays]
    join.run(stream, *inputs, *addresses, workspace.address)
    repeats, is_refused = stream.read(workspace.address, assembly.REPORT_WORDS, INT32).tolist()
    if any(search.fault() for search in searches) or is_refused:
        return None
    if repeats:
        indices, sums = (context.empty(vector(each.shape[0] - repeats, each.dtype)) for each in (arrays[1], arrays[-1]))
        assembly.close(*call).run(stream, *addresses, indices.address, sums.address, workspace.address)
        return [arrays[0], indices, *arrays[2:-1], sums]
    return arrays


def _summed_by_sorting(context: Context, a: Sparse, layout: str, index_dtype: np.dtype, known: Known) -> list[Array]:
    stream, call = context.stream, (context.stream.card, a.spec, layout, index_dtype)
    search = contents.search(stream, a, context.scratch(contents.SCRATCH_BYTES))
    count = duplicates.count_values(*call, known)
    pointers, columns, values = (context.empty(each) for each in count.outputs if each)
    addresses, workspace = (pointers.address, columns.address, values.address), _workspace(context, count)
    count.run(stream, *a.addresses, *addresses, workspace.address)
    distinct = _distinct(context, a, workspace)
    if (fault := search.fault()) and not fault.is_disorder:
        return []
    if distinct == a.spec.entries:
        return [pointers, columns if index_dtype == INT32 else copy_of(context, columns, index_dtype), values]
    indices, sums = context.empty(vector(distinct, index_dtype)), context.empty(vector(distinct, a.values.dtype))
    duplicates.join_values(*call, distinct).run(stream, *addresses, indices.address, sums.address, workspace.address)
    return [pointers, indices, sums]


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
    pointers, indices, way = _with_way(context, a, "csr", index_dtype)
    has_repeats = indices.shape[0] < spec.entries
    return pattern_from("csr", spec.shape, pointers, indices), way if has_repeats else Way(way.order)


def joined_places(context: Context, a: Sparse, layout: str, index_dtype: np.dtype) -> tuple[Counted, Array]:
    """The canonical pattern of a valid `a` with the order as its payload, and the runs."""
    (pointers, indices, way), entries = _with_way(context, a, layout, index_dtype), a.spec.entries
    order, runs = way.order or _numbers(context, entries, entries), way.runs or _numbers(context, entries + 1, entries)
    return Counted(indices.shape[0], pointers, indices, order), runs


def _numbers(context: Context, count: int, entries: int) -> Array:
    card = context.stream.card
    return context.execute(permute.numbers(card, vector(count, offset_dtype(card, entries))))[0]


def _with_way(context: Context, a: Sparse, layout: str, index_dtype: np.dtype) -> tuple[Array, Array, Way]:
    pointers, indices, *way = _joined(context, a, layout, "places", index_dtype)
    return pointers, indices, Way(*way)


def _placed_by_sorting(context: Context, a: Sparse, layout: str, index_dtype: np.dtype, known: Known) -> list[Array]:
    stream = context.stream
    call, offsets = (stream.card, a.spec, layout, index_dtype), offset_dtype(stream.card, a.spec.entries)
    count = duplicates.count_places(*call, known)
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
    return [pointers, indices, order, runs]


def _workspace(context: Context, program: Program) -> Array:
    """Unlike the context's scratch it goes with its last reference, so a route leaves its room to the next."""
    return context.empty(vector(program.workspace_bytes, BYTE))


def _distinct(context: Context, a: Sparse, workspace: Array) -> int:
    """Waits for a count of `duplicates`."""
    card, entries = context.stream.card, a.spec.entries
    counts = context.stream.read(workspace.address, duplicates.stripes(card, entries), offset_dtype(card, entries))
    return int(np.add.reduce(counts, dtype=np.int64))
