"""Sparse addition.

One matrix is `tocsr`. A few whose values the merge can read are summed as they are merged, from left to right. Each is
first taken to be in order, and is sorted only as far as the count's refusals show that it must be. Shuffled triplets
are sorted together. Any others have their union found first, and then their values gathered, as a plan would do it.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._core.device import Card
from .._core.interop import Context
from .._core.interop.promotion import Promotion
from .._core.program import Program
from .._core.specs import Array, Shape, Spec, cached
from . import sorting
from .kernels import assembly, first_look, ordering, pair_sum, planned_sum
from .kernels.csr import INT64, Sparse, SparseSpec, vector
from .kernels.factors import ONE, Factor
from .kernels.merge_path import REASON_BITS, REASON_POINTERS, SumTuning
from .kernels.pair_sum import Pair, PairTypes
from .libraries.family import Family, Order
from .operands import Counted, Operands, array_names, copy_of, counted, describe, numbered, pattern_from, sparse_from
from .sorting import Way
from .terms import Kinds, SumTypes, Wanted, check_factor_limits, check_summable, pair_types, read_factors, sum_types

_spec_of = operator.attrgetter("spec")
_OWN_REASONS, _BOTH_REASONS = (1 << REASON_BITS) - 1, (1 << 2 * REASON_BITS) - 1
_BOTH_POINTERS = REASON_POINTERS << REASON_BITS | REASON_POINTERS
# A term with such a row tries no tile: several terms' long rows are often the same, and each failure wastes a sort.
_LONG_ROW = assembly.TILE // assembly.MOST_ADDENDS


def csrgeam2(a: Any, b: Any, alpha: Any, beta: Any) -> Any:
    return _sum(describe(("a", "b"), (a, b)), ("alpha", "beta"), (alpha, beta), "floating")


def add(matrices: Sequence[Any], factors: Sequence[Any] | None, dtype: Any) -> Any:
    terms = len(matrices)
    operands = describe(numbered("matrices", terms), matrices)
    return _sum(operands, numbered("factors", terms), factors, None if dtype is None else wanted_type(operands, dtype))


def wanted_type(operands: Operands, dtype: Any) -> Wanted:
    try:
        return None if dtype is None else operands.context.named_type(dtype)
    except (KeyError, TypeError):
        raise TypeError(f"dtype must be a type of {operands.family.library}'s, but is {dtype!r}") from None


def _sum(operands: Operands, factor_names: Sequence[str], factors: Sequence[Any] | None, wanted: Wanted) -> Any:
    family, context, names, matrices, index_dtype = operands
    factor_arrays: dict[str, Any] = {}  # which must outlive the launches
    kinds, read = read_factors(context, factor_names, factors, factor_arrays)
    specs = tuple(map(_spec_of, matrices))
    types, steps, pair = _route(
        context.stream.card, family, family.promotion(), names, specs, kinds, wanted, index_dtype
    )
    if len(specs) == 1 and factors is None and types.result == specs[0].values.dtype:
        return sorting.canonical(operands, "csr")
    operands.require_waiting()
    if types.factor_limits:
        check_factor_limits(factor_names, factors, types)
    result = (pair and _merge_terms(operands, steps, pair, read)) or _gather_terms(operands, types, read)
    return family.build("csr", specs[0].shape, result.delivered(context), Order.CANONICAL)


@cached
def _route(
    card: Card,
    family: Family,
    promotion: Promotion,
    names: tuple[str, ...],
    specs: tuple[SparseSpec, ...],
    kinds: Kinds,
    wanted: Wanted,
    index_dtype: np.dtype,
) -> tuple[SumTypes, tuple[PairTypes, ...], Pair | None]:
    """The sum's types. If it is to be merged, also those of each `+`, and the first pair."""
    forms = tuple([(spec.layout, spec.values.dtype, spec.values.strides) for spec in specs])
    types, steps = _types(family, promotion, names, forms, kinds, wanted)
    if not steps or len(specs) > SumTuning.on(card).most_merged_terms:
        return types, (), None
    a, b = _spec_by_rows(specs[0], index_dtype), _spec_by_rows(specs[1], index_dtype)
    return types, steps, Pair(card, a, b, index_dtype, steps[0])


@cached
def _types(
    family: Family,
    promotion: Promotion,
    names: tuple[str, ...],
    forms: tuple[tuple[str, np.dtype, Shape], ...],  # each operand's layout, and its values' type and strides
    kinds: Kinds,
    wanted: Wanted,
) -> tuple[SumTypes, tuple[PairTypes, ...]]:
    """The part of `_route` that no size changes, so that a stream of new sizes does not repeat it."""
    for name, (layout, dtype, _) in zip(names, forms, strict=True):
        check_summable(array_names(family, name, layout).values, dtype)
    dtypes = tuple(dtype for _, dtype, _ in forms)
    types = sum_types(promotion, dtypes, kinds, wanted)
    return types, pair_types(dtypes, types) if all(strides == (1,) for _, _, strides in forms) else ()


class _Effort(enum.IntEnum):
    """What has been done to bring an operand to canonical CSR."""

    LEAST = 0  # CSR is as stored, COO has been given pointers, and CSC is transposed
    ROWS_SORTED = 1
    SUMMED = 2  # it is sure to be canonical


def _merge_terms(
    operands: Operands, steps: tuple[PairTypes, ...], pair: Pair | None, factors: list[Factor]
) -> Counted | None:
    """Most operands are canonical, and the count finds out as it goes. None if the sum needs the general route."""
    context, matrices = operands.context, operands.matrices
    a, alpha, term = matrices[0], factors[0], 1
    if a.spec.layout != "csr":
        a = _by_rows(operands, a)
    while True:
        b = matrices[term]
        if b.spec.layout != "csr":
            b = _by_rows(operands, b)
        if term > 1 or not pair:
            pair = pair_sum.pair_of(context.stream.card, a.spec, b.spec, operands.index_dtype, steps[term - 1])
        result: Any = sum_pair(context, pair, a, b, alpha, factors[term])
        if (
            type(result) is int
            and term == 1
            and result == _BOTH_POINTERS
            and (terms := _grouped(operands, steps, a, b))
        ):
            term = len(terms) - 1
            result = sorting.joined_terms(context, terms, factors[: len(terms)], operands.index_dtype)
            if result is None:
                rest = _with_long_rows_sorted(operands, terms)
                return rest and _merge_terms(rest, steps, None, factors)
        elif type(result) is int:
            result = _sort_and_sum(operands, term, pair.types, [a, b], (alpha, factors[term]), result)
        if result is None or term == len(steps):
            return result
        a, alpha, term = _as_operand(a.spec.shape, result), ONE, term + 1


def _grouped(operands: Operands, steps: tuple[PairTypes, ...], a: Sparse, b: Sparse) -> list[Sparse] | None:
    """The leading terms by row, if the first two are shuffled triplets and one sort of them all beats the merges."""
    matrices, specs = operands.matrices, tuple(map(_spec_of, operands.matrices))
    count = _terms_to_join(operands.context.stream.card, specs, steps)
    if not count:
        return None
    later = [each if each.spec.layout == "csr" else _by_rows(operands, each) for each in matrices[2:count]]
    return sorting.grouped_terms(operands.context, matrices[:count], [a, b, *later])


def _with_long_rows_sorted(operands: Operands, grouped: list[Sparse]) -> Operands | None:
    """Once they have not fitted a tile together, most would not fit alone. None if an index is out of place."""
    matrices = list(operands.matrices)
    for term, rows in enumerate(grouped):
        if rows.second is matrices[term].second:  # it was not shuffled, so it may well be canonical
            matrices[term] = rows
        elif summed := sorting.summed_in_long_rows(operands.context, rows, operands.index_dtype):
            matrices[term] = _as_operand(rows.spec.shape, summed)
        else:
            return None
    return operands._replace(matrices=matrices)


@cached
def _terms_to_join(card: Card, specs: tuple[SparseSpec, ...], steps: tuple[PairTypes, ...]) -> int:
    """Two are merged as quickly. CSR is most likely in order, so it is taken only if it is small beside the others."""
    count, entries, types = 0, specs[0].entries, PairTypes.all(specs[0].values.dtype)
    if not (specs[0].layout == specs[1].layout == "coo" and types.sums_as_stored(0)):
        return 0
    for term, spec in enumerate(specs[1 : assembly.MOST_ADDENDS], 1):
        is_wanted = spec.layout == "coo" or (spec.layout == "csr" and 2 * spec.entries <= entries)
        if not (
            is_wanted and steps[term - 1] == types and assembly.suits(card, assembly.stacked(specs[: term + 1]), "csr")
        ):
            break
        count, entries = term + 1, entries + spec.entries
    return count if count > 2 else 0


def _sort_and_sum(
    operands: Operands, term: int, types: PairTypes, sides: list[Sparse], factors: tuple[Factor, Factor], reasons: int
) -> Counted | None:
    """The `+` before that term, once the count has refused it. Each turn spends more on a side, so it ends."""
    context, index_dtype = operands.context, operands.index_dtype
    efforts = [_Effort.LEAST if term == 1 else _Effort.SUMMED, _Effort.LEAST]
    while unsure := [side for side in (0, 1) if efforts[side] != _Effort.SUMMED]:
        own = reasons & _OWN_REASONS, reasons >> REASON_BITS
        for side in [side for side in unsure if own[side]] or unsure:
            matrix = operands.matrices[term - 1 + side]
            # A transpose's rows are sorted already.
            may_be_unsorted = efforts[side] == _Effort.LEAST and matrix.spec.layout != "csc"
            if may_be_unsorted and own[side] != REASON_POINTERS and (rows := _with_sorted_rows(operands, sides[side])):
                sides[side], efforts[side] = rows, _Effort.ROWS_SORTED
            elif types.sums_as_stored(side) and (
                summed := sorting.summed(context, matrix, "csr", index_dtype, _LONG_ROW)
            ):
                sides[side], efforts[side] = _as_operand(matrix.spec.shape, summed), _Effort.SUMMED
            else:
                return None
        a, b = sides
        result = sum_pair(
            context, pair_sum.pair_of(context.stream.card, a.spec, b.spec, index_dtype, types), a, b, *factors
        )
        if not isinstance(result, int):
            return result
        reasons = result
    return None


def _spec_by_rows(spec: SparseSpec, index_dtype: np.dtype) -> SparseSpec:
    """That of what `_by_rows` gives."""
    if spec.layout == "csr":
        return spec
    dtype = ordering.index_dtype_for(spec, index_dtype)
    indices = spec.second if spec.layout == "coo" else vector(spec.entries, dtype)
    return SparseSpec("csr", spec.shape, spec.pointers_as("csr", dtype), indices, spec.values)


def _by_rows(operands: Operands, matrix: Sparse) -> Sparse:
    """CSC or COO as CSR, with no wait. The result is invalid if the operand is, or if COO's rows are out of order."""
    context, spec = operands.context, matrix.spec
    program, by_rows = _to_rows(context.stream.card, spec, operands.index_dtype)
    if spec.layout == "csc":
        return Sparse(by_rows, *context.execute(program, *matrix.addresses))
    (pointers,) = context.execute(program, matrix.first.address, matrix.second.address)
    return Sparse(by_rows, pointers, matrix.second, matrix.values)


@cached
def _to_rows(card: Card, spec: SparseSpec, index_dtype: np.dtype) -> tuple[Program, SparseSpec]:
    by_rows = _spec_by_rows(spec, index_dtype)
    if spec.layout == "csc":
        return ordering.sorted_as(card, spec, "csr", "values", index_dtype, False, True), by_rows
    p = Program(card)
    rows, columns = p.input(spec.first), p.input(spec.second if first_look.is_worth_a_look(card, spec) else None)
    first_look.pointers_of_rows(p, rows, p.output(by_rows.first), columns, spec.shape[1], _LONG_ROW)
    return p, by_rows


def _with_sorted_rows(operands: Operands, matrix: Sparse) -> Sparse | None:
    """With no wait, so the pointers are invalid if it fails or meets duplicates. None if it is unlikely to succeed."""
    context, spec = operands.context, matrix.spec
    program = assembly.join(context.stream.card, spec, "csr", "values", operands.index_dtype)
    return sparse_from("csr", spec.shape, *context.execute(program, *matrix.addresses)) if program else None


def _as_operand(shape: tuple[int, int], result: Counted) -> Sparse:
    """Its spec leaves out any room to spare."""
    entries, pointers, indices, values = result
    specs = pointers.spec, vector(entries, indices.spec.dtype), vector(entries, values.spec.dtype)
    return Sparse(SparseSpec("csr", shape, *specs), pointers, indices, values)


def sum_pair(context: Context, pair: Pair, a: Sparse, b: Sparse, alpha: Factor, beta: Factor) -> Counted | int:
    """`alpha * a + beta * b` of two CSR matrices if both are valid and canonical, or else the count's reasons."""
    if pair.is_small:
        return _sum_in_one_block(context, pair, a, b, alpha, beta)
    entries, kept = _count_pair(context, pair, a, b)
    if entries < 0:
        return entries & _BOTH_REASONS
    index_dtype = pair.index_dtype_for(entries)
    pointers, indices, values = _new_matrix(context, pair, entries, index_dtype)
    pair_sum.fill(pair.merge, index_dtype, pair.types).run(
        context.stream, a.second.address, b.second.address, kept, entries,
        a.values.address, b.values.address, alpha, beta, pointers.address, indices.address, values.address, 0,
    )  # fmt: skip
    return counted((entries, pointers, indices, values))


def _sum_in_one_block(context: Context, pair: Pair, a: Sparse, b: Sparse, alpha: Factor, beta: Factor) -> Counted | int:
    stream, index_dtype = context.stream, pair.index_dtype
    pointers, indices, values = _new_matrix(context, pair, pair.most_entries, index_dtype)
    pair_sum.in_one_block(pair.merge, pair.steps_in_one_block, index_dtype, pair.types).run(
        stream, *pair.sizes, a.first.address, a.second.address, b.first.address, b.second.address,
        a.values.address, b.values.address, alpha, beta, pointers.address, indices.address, values.address, 0,
    )  # fmt: skip
    entries = stream.read(pointers.address + pair.rows * index_dtype.itemsize, (), index_dtype).item()
    return counted((entries, pointers, indices, values)) if entries >= 0 else entries & _BOTH_REASONS


def _new_matrix(context: Context, pair: Pair, entries: int, index_dtype: np.dtype) -> tuple[Array, Array, Array]:
    pointers = context.empty(vector(pair.rows + 1, index_dtype))
    return pointers, context.empty(vector(entries, index_dtype)), context.empty(vector(entries, pair.types.result))


def _count_pair(context: Context, pair: Pair, a: Sparse, b: Sparse) -> tuple[int, int]:
    """Waits for the sum's entries, or a negative number that ends in reasons. Also gives what the count has kept."""
    stream, merge = context.stream, pair.merge
    kept, program = context.scratch(merge.kept_bytes), pair_sum.count(merge)
    program.run(stream, *pair.sizes, a.first.address, a.second.address, b.first.address, b.second.address, kept, 0)
    counts = stream.read(kept, merge.stripes, INT64)
    entries = int(counts.dot(_ones(len(counts))))  # in half the time of a ufunc's sum
    return entries if entries >= 0 else int(np.bitwise_or.reduce(counts[counts < 0])), kept


@cached
def _ones(count: int) -> np.ndarray:
    return np.ones(count, INT64)


def _gather_terms(operands: Operands, types: SumTypes, factors: list[Factor]) -> Counted:
    context, matrices = operands.context, operands.matrices
    union, sizes, ways = find_union(operands)
    entries, pointers, indices = union.pattern.spec.entries, union.pattern.first, union.pattern.second
    terms = term_specs(sizes, tuple(matrix.spec.values for matrix in matrices), types)
    inputs: list[int | Factor] = [union.presence_address]
    for matrix, way, factor in zip(matrices, ways, factors, strict=True):
        inputs += matrix.values.address, *way.addresses, factor
    (values,) = context.execute(
        planned_sum.gathered(context.stream.card, terms, vector(entries, types.result)), *inputs
    )
    if union.pattern is matrices[0]:  # a lone term's arrays are the caller's
        pointers, indices = (copy_of(context, each, operands.index_dtype) for each in (pointers, indices))
    return Counted(entries, pointers, indices, values)


Allocator = Callable[[Spec], Array]


class Union(NamedTuple):
    pattern: Sparse  # canonical CSR
    terms: int = 1
    presence: Array | None = None  # which entries each term has; None for one term

    @property
    def presence_address(self) -> int:
        return self.presence.address if self.presence else 0


class TermSizes(NamedTuple):
    stored: int
    distinct: int
    longest_run: int  # of entries at one place, at most


def find_union(
    operands: Operands, new: Allocator | None = None
) -> tuple[Union, tuple[TermSizes, ...], tuple[Way, ...]]:
    """It waits to check the contents, then once for each operand that is not canonical, and once for each `+`."""
    context, index_dtype, parts, sizes, ways = operands.context, operands.index_dtype, [], [], []
    for matrix, is_canonical in zip(operands.matrices, operands.check_contents(), strict=True):
        pattern, way = sorting.in_order(context, matrix, is_canonical, index_dtype)
        stored, distinct = matrix.spec.entries, pattern.spec.entries
        parts.append(Union(pattern))
        sizes.append(TermSizes(stored, distinct, stored - distinct + 1))
        ways.append(way)
    return unite(context, parts, index_dtype, new), tuple(sizes), tuple(ways)


def unite(context: Context, parts: Sequence[Union], index_dtype: np.dtype, new: Allocator | None = None) -> Union:
    """Merges by halves, so that each entry is read once per doubling of the number of terms.

    With several parts, `new` allocates the result in place of the context.
    """
    if len(parts) == 1:
        return parts[0]
    middle = len(parts) // 2
    a, b = unite(context, parts[:middle], index_dtype), unite(context, parts[middle:], index_dtype)
    pair = pair_sum.pair_of(context.stream.card, a.pattern.spec, b.pattern.spec, index_dtype)
    entries, kept = _count_pair(context, pair, a.pattern, b.pattern)
    if entries < 0:
        raise ValueError("the operands' indices must not change during the call, but did")
    program = pair_sum.record(pair, entries, a.terms, b.terms)
    pointers, indices, presence = [(new or context.empty)(spec) for spec in program.outputs if spec]
    context.run(
        program, a.pattern.second.address, b.pattern.second.address, kept, a.presence_address, b.presence_address,
        pointers.address, indices.address, presence.address,
    )  # fmt: skip
    return Union(pattern_from("csr", a.pattern.spec.shape, pointers, indices), a.terms + b.terms, presence)


def term_specs(
    sizes: tuple[TermSizes, ...], values: tuple[Spec, ...], types: SumTypes
) -> tuple[planned_sum.TermSpec, ...]:
    return tuple(
        planned_sum.TermSpec(spec, product, partial, term.distinct, term.longest_run)
        for term, spec, product, partial in zip(sizes, values, types.products, types.partials, strict=True)
    )
