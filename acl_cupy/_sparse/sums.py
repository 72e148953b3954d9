"""Sparse addition.

One matrix is `tocsr`. Two whose values the merge can read are summed as they are merged, unless one proves not to be
canonical. Any others have their union found first, and then their values gathered, as a plan would do it.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._core.device import Card
from .._core.interop import Context
from .._core.interop.promotion import Promotion
from .._core.specs import Array, Shape, Spec, cached
from . import sorting
from .kernels import ordering, pair_sum, planned_sum
from .kernels.csr import INT64, Sparse, SparseSpec, vector
from .kernels.factors import Factor
from .kernels.pair_sum import Pair
from .libraries.family import Family, Order
from .operands import Counted, Operands, array_names, copy_of, counted, describe, numbered, pattern_from, sparse_from
from .sorting import Way
from .terms import Kinds, SumTypes, Wanted, check_factor_limits, check_summable, read_factors, sum_types

_spec_of = operator.attrgetter("spec")


def csrgeam2(a: Any, b: Any, alpha: Any, beta: Any) -> Any:
    return _sum(describe(("a", "b"), (a, b)), ("alpha", "beta"), (alpha, beta), "floating")


def add(matrices: Sequence[Any], factors: Sequence[Any] | None, dtype: Any) -> Any:
    operands = describe(numbered("matrices", len(matrices)), matrices)
    try:
        wanted = None if dtype is None else operands.context.named_type(dtype)
    except (KeyError, TypeError):
        raise TypeError(f"dtype must be a type of {operands.family.library}'s, but is {dtype!r}") from None
    return _sum(operands, numbered("factors", len(matrices)), factors, wanted)


def _sum(operands: Operands, factor_names: Sequence[str], factors: Sequence[Any] | None, wanted: Wanted) -> Any:
    family, context, names, matrices, index_dtype = operands
    factor_arrays: dict[str, Any] = {}  # which must outlive the launches
    kinds, read = read_factors(context, factor_names, factors, factor_arrays)
    specs = tuple(map(_spec_of, matrices))
    types, pair = _route(context.stream.card, family, family.promotion(), names, specs, kinds, wanted, index_dtype)
    if len(specs) == 1 and factors is None and types.result == specs[0].values.dtype:
        return sorting.canonical(operands, "csr")
    operands.require_waiting()
    if types.factor_limits:
        check_factor_limits(factor_names, factors, types)
    result = (pair and _merge_pair(operands, pair, *read)) or _gather_terms(operands, types, read)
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
) -> tuple[SumTypes, Pair | None]:
    """The sum's types, and the pair to merge if there are two operands whose values the merge can read."""
    forms = tuple([(spec.layout, spec.values.dtype, spec.values.strides) for spec in specs])
    types, is_pair = _types(family, promotion, names, forms, kinds, wanted)
    if not is_pair:
        return types, None
    a, b = _spec_by_rows(card, specs[0], index_dtype), _spec_by_rows(card, specs[1], index_dtype)
    return types, Pair(card, a, b, index_dtype)


@cached
def _types(
    family: Family,
    promotion: Promotion,
    names: tuple[str, ...],
    forms: tuple[tuple[str, np.dtype, Shape], ...],  # each operand's layout, and its values' type and strides
    kinds: Kinds,
    wanted: Wanted,
) -> tuple[SumTypes, bool]:
    """The part of `_route` that no size changes, so that a stream of new sizes does not repeat it."""
    for name, (layout, dtype, _) in zip(names, forms, strict=True):
        check_summable(array_names(family, name, layout).values, dtype)
    types = sum_types(promotion, tuple(dtype for _, dtype, _ in forms), kinds, wanted)
    are_readable = all(layout != "coo" and (dtype, strides) == (types.result, (1,)) for layout, dtype, strides in forms)
    return types, len(forms) == 2 and set(types.products) == {types.result} and are_readable


def _spec_by_rows(card: Card, spec: SparseSpec, index_dtype: np.dtype) -> SparseSpec:
    if spec.layout == "csr":
        return spec
    return SparseSpec._make(("csr", spec.shape, *ordering.sorted_as(card, spec, "csr", "values", index_dtype).outputs))


def _merge_pair(operands: Operands, pair: Pair, alpha: Factor, beta: Factor) -> Counted | None:
    """Most operands are canonical, and the count finds out as it goes. None if one is not."""
    a, b = operands.matrices
    if a.spec.layout == b.spec.layout == "csr":
        return sum_pair(operands.context, pair, a, b, alpha, beta)
    # A transpose hides bad indices from the count, so they are looked for, and the count's wait serves both.
    searches = {term: operands.search(term) for term, side in enumerate((a, b)) if side.spec.layout != "csr"}
    result = sum_pair(operands.context, pair, _by_rows(operands, a), _by_rows(operands, b), alpha, beta)
    for term, search in searches.items() if result else ():
        operands.verdict(term, search)
    return result


def _by_rows(operands: Operands, matrix: Sparse) -> Sparse:
    if matrix.spec.layout == "csr":
        return matrix
    program = ordering.sorted_as(operands.context.stream.card, matrix.spec, "csr", "values", operands.index_dtype)
    return sparse_from("csr", matrix.spec.shape, *operands.context.execute(program, *matrix.addresses))


def sum_pair(context: Context, pair: Pair, a: Sparse, b: Sparse, alpha: Factor, beta: Factor) -> Counted | None:
    """`alpha * a + beta * b` of two CSR matrices, or None unless both are valid and canonical."""
    if pair.is_small:
        return _sum_in_one_block(context, pair, a, b, alpha, beta)
    entries, kept = _count_pair(context, pair, a, b)
    if entries < 0:
        return None
    index_dtype = pair.index_dtype_for(entries)
    pointers, indices, values = _new_matrix(context, pair, entries, index_dtype)
    pair_sum.fill(pair.merge, index_dtype, pair.value_dtype).run(
        context.stream, a.second.address, b.second.address, kept, entries,
        a.values.address, b.values.address, alpha, beta, pointers.address, indices.address, values.address, 0,
    )  # fmt: skip
    return counted((entries, pointers, indices, values))


def _sum_in_one_block(
    context: Context, pair: Pair, a: Sparse, b: Sparse, alpha: Factor, beta: Factor
) -> Counted | None:
    stream, index_dtype = context.stream, pair.index_dtype
    pointers, indices, values = _new_matrix(context, pair, pair.most_entries, index_dtype)
    pair_sum.in_one_block(pair.merge, pair.steps_in_one_block, index_dtype, pair.value_dtype).run(
        stream, *pair.sizes, a.first.address, a.second.address, b.first.address, b.second.address,
        a.values.address, b.values.address, alpha, beta, pointers.address, indices.address, values.address, 0,
    )  # fmt: skip
    entries = stream.read(pointers.address + pair.rows * index_dtype.itemsize, (), index_dtype).item()
    return counted((entries, pointers, indices, values)) if entries >= 0 else None


def _new_matrix(context: Context, pair: Pair, entries: int, index_dtype: np.dtype) -> tuple[Array, Array, Array]:
    pointers = context.empty(vector(pair.rows + 1, index_dtype))
    return pointers, context.empty(vector(entries, index_dtype)), context.empty(vector(entries, pair.value_dtype))


def _count_pair(context: Context, pair: Pair, a: Sparse, b: Sparse) -> tuple[int, int]:
    """Waits for the sum's entries, which are negative if an operand is refused. Also gives what the count has kept."""
    stream, merge = context.stream, pair.merge
    kept, program = context.scratch(merge.kept_bytes), pair_sum.count(merge)
    program.run(stream, *pair.sizes, a.first.address, a.second.address, b.first.address, b.second.address, kept, 0)
    return int(np.add.reduce(stream.read(kept, merge.stripes, INT64))), kept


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


def find_union(operands: Operands) -> tuple[Union, tuple[TermSizes, ...], tuple[Way, ...]]:
    """It waits to check the contents, then once for each operand that is not canonical, and once for each `+`."""
    context, index_dtype, parts, sizes, ways = operands.context, operands.index_dtype, [], [], []
    for matrix, is_canonical in zip(operands.matrices, operands.check_contents(), strict=True):
        pattern, way = sorting.in_order(context, matrix, is_canonical, index_dtype)
        stored, distinct = matrix.spec.entries, pattern.spec.entries
        parts.append(Union(pattern))
        sizes.append(TermSizes(stored, distinct, stored - distinct + 1))
        ways.append(way)
    return unite(context, parts, index_dtype), tuple(sizes), tuple(ways)


def unite(context: Context, parts: Sequence[Union], index_dtype: np.dtype) -> Union:
    """Merges by halves, so that each entry is read once per doubling of the number of terms."""
    if len(parts) == 1:
        return parts[0]
    middle = len(parts) // 2
    a, b = unite(context, parts[:middle], index_dtype), unite(context, parts[middle:], index_dtype)
    pair = pair_sum.pair_of(context.stream.card, a.pattern.spec, b.pattern.spec, index_dtype)
    entries, kept = _count_pair(context, pair, a.pattern, b.pattern)
    if entries < 0:
        raise ValueError("the operands' indices must not change during the call, but did")
    pointers, indices, presence = context.execute(
        pair_sum.record(pair, entries, a.terms, b.terms),
        a.pattern.second.address, b.pattern.second.address, kept, a.presence_address, b.presence_address,
    )  # fmt: skip
    return Union(pattern_from("csr", a.pattern.spec.shape, pointers, indices), a.terms + b.terms, presence)


def term_specs(
    sizes: tuple[TermSizes, ...], values: tuple[Spec, ...], types: SumTypes
) -> tuple[planned_sum.TermSpec, ...]:
    return tuple(
        planned_sum.TermSpec(spec, product, partial, term.distinct, term.longest_run)
        for term, spec, product, partial in zip(sizes, values, types.products, types.partials, strict=True)
    )
