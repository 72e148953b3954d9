"""Sparse addition."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._core.device import Card
from .._core.interop.promotion import Promotion
from .._core.specs import Shape, cached, packed_spec
from .kernels import ordering, pair_sum, planned_sum
from .kernels.counted import CountedPlan
from .kernels.factors import Factor
from .kernels.matrix import Sparse, SparseSpec
from .libraries.lookup import Family, Order
from .operands import Operands, array_names, describe, numbered, sparse_from
from .stages import copy_of, deliver_counted, execute_counted
from .terms import Kinds, SumTypes, Wanted, check_factor_limits, check_summable, read_factors, sum_types
from .union import find_union, term_specs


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
    factor_arrays: dict[str, Any] = {}
    kinds, read = read_factors(context, factor_names, factors, factor_arrays)
    specs = tuple([matrix.spec for matrix in matrices])
    types, pair = _route(context.stream.card, family, family.promotion(), names, specs, kinds, wanted, index_dtype)
    operands.require_waiting()
    if types.factor_limits:
        check_factor_limits(factor_names, factors, types)
    arrays = (pair and _merge_pair(operands, pair, read)) or _gather_terms(operands, types, read)
    return family.build("csr", specs[0].shape, arrays, Order.CANONICAL)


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
) -> tuple[SumTypes, CountedPlan | None]:
    """The sum's types, and the plan that merges two operands with their values, if it can read them."""
    forms = tuple([(spec.layout, spec.values.dtype, spec.values.strides) for spec in specs])
    types, is_pair = _types(family, promotion, names, forms, kinds, wanted)
    if not is_pair:
        return types, None
    a, b = _spec_by_rows(card, specs[0], index_dtype), _spec_by_rows(card, specs[1], index_dtype)
    return types, pair_sum.plan_pair_sum(card, a, b, index_dtype)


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
        check_summable(array_names(family, name, layout)[2], dtype)
    types = sum_types(promotion, tuple(dtype for _, dtype, _ in forms), kinds, wanted)
    are_readable = all(layout != "coo" and (dtype, strides) == (types.result, (1,)) for layout, dtype, strides in forms)
    return types, len(forms) == 2 and set(types.products) == {types.result} and are_readable


def _spec_by_rows(card: Card, spec: SparseSpec, index_dtype: np.dtype) -> SparseSpec:
    if spec.layout == "csr":
        return spec
    return SparseSpec._make(("csr", spec.shape, *ordering.plan(card, spec, "csr", "values", index_dtype).outputs))


def _merge_pair(operands: Operands, plan: CountedPlan, factors: list[Factor]) -> tuple[Any, ...] | None:
    """Most operands are canonical, and the count finds out as it goes. None if one is not."""
    context, (a, b) = operands.context, operands.matrices
    verdicts = []
    if not a.spec.layout == b.spec.layout == "csr":
        # A transpose hides bad indices from the count, so they are looked for, and the count's wait serves both.
        verdicts = [operands.inspect(term) for term, side in enumerate((a, b)) if side.spec.layout != "csr"]
        a, b = _by_rows(operands, a), _by_rows(operands, b)
    entries, outputs = execute_counted(context, plan, *a.addresses, *b.addresses, *factors)
    if entries < 0:
        return None
    for verdict in verdicts:
        verdict()
    return deliver_counted(operands, entries, outputs)


def _by_rows(operands: Operands, matrix: Sparse) -> Sparse:
    if matrix.spec.layout == "csr":
        return matrix
    plan = ordering.plan(operands.context.stream.card, matrix.spec, "csr", "values", operands.index_dtype)
    return sparse_from("csr", matrix.spec.shape, *operands.context.execute(plan, *matrix.addresses))


def _gather_terms(operands: Operands, types: SumTypes, factors: list[Factor]) -> tuple[Any, ...]:
    """Finds the pattern first, and then the values, as a plan would."""
    context, matrices = operands.context, operands.matrices
    pattern, presence, sizes, ways = find_union(operands, operands.check_contents())
    entries = pattern.spec.second.shape[0]
    values = context.empty(packed_spec((entries,), types.result))
    specs = term_specs(sizes, tuple(matrix.spec.values for matrix in matrices), types)
    _, workspace_bytes, run = planned_sum.plan_values(context.stream.card, specs, values.spec)
    terms = [
        (matrix.addresses[2], *way.addresses, factor)
        for matrix, way, factor in zip(matrices, ways, factors, strict=True)
    ]
    workspace = workspace_bytes and context.scratch(workspace_bytes)
    run(context.stream, presence.address if presence else 0, terms, values.address, workspace)
    pointers, indices = pattern.owner[:2]
    if pattern is matrices[0]:
        pointers, indices = (copy_of(context, each, operands.index_dtype) for each in (pointers, indices))
    return deliver_counted(operands, entries, (pointers, indices, values))
