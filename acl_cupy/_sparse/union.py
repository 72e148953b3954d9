"""The pattern of a sum of any operands, and the way from its entries to each operand's stored values."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._core.interop import Context
from .._core.specs import Array, Spec
from .kernels import canonical, ordering, pair_sum, planned_sum
from .kernels.counted import vector
from .kernels.matrix import Sparse
from .operands import Operands, pattern_from
from .stages import execute_counted
from .terms import SumTypes


class TermSizes(NamedTuple):
    stored: int
    distinct: int
    longest_run: int = 1  # of entries at one place, at most


class Way(NamedTuple):
    order: Array | None = None  # the stored place of each entry, in canonical order
    runs: Array | None = None  # where each distinct entry starts in `order`

    @property
    def addresses(self) -> tuple[int, ...]:
        return tuple(each.address if each else 0 for each in self)


class Union(NamedTuple):
    pattern: Sparse  # canonical CSR, which may be an operand's own
    presence: Array | None  # which entries each term has; None for one term
    sizes: tuple[TermSizes, ...]
    ways: tuple[Way, ...]


def find_union(operands: Operands, are_canonical: list[bool]) -> Union:
    """The contents must have been checked. It waits once for each operand that is not canonical, and for each `+`."""
    context, index_dtype = operands.context, operands.index_dtype
    patterns, sizes, ways = zip(
        *(_in_order(context, *each, index_dtype) for each in zip(operands.matrices, are_canonical, strict=True)),
        strict=True,
    )
    return Union(*_merged(context, patterns, index_dtype), sizes, ways)


def term_specs(
    sizes: tuple[TermSizes, ...], values: tuple[Spec, ...], types: SumTypes
) -> tuple[planned_sum.TermSpec, ...]:
    return tuple(
        planned_sum.TermSpec(spec, product, partial, term.distinct, term.longest_run)
        for term, spec, product, partial in zip(sizes, values, types.products, types.partials, strict=True)
    )


def _in_order(
    context: Context, matrix: Sparse, is_canonical: bool, index_dtype: np.dtype
) -> tuple[Sparse, TermSizes, Way]:
    (spec, addresses, _), card = matrix, context.stream.card
    stored = spec.second.shape[0]
    if is_canonical and spec.layout == "csr":
        return matrix, TermSizes(stored, stored), Way()
    if is_canonical:
        pointers, indices, order = context.execute(ordering.plan(card, spec, "csr", "places", index_dtype), *addresses)
        return pattern_from("csr", spec.shape, pointers, indices, stored), TermSizes(stored, stored), Way(order)
    plan = canonical.plan(card, spec, "csr", "places", index_dtype)
    distinct, (pointers, indices, order, runs) = execute_counted(context, plan, *addresses)
    sizes = TermSizes(stored, distinct, stored - distinct + 1)
    way = Way(order, runs._replace(spec=vector(distinct + 1, runs.dtype)) if distinct < stored else None)
    return pattern_from("csr", spec.shape, pointers, indices, distinct), sizes, way


def _merged(context: Context, patterns: tuple[Sparse, ...], index_dtype: np.dtype) -> tuple[Sparse, Array | None]:
    """Merges by halves, so that each entry is read once per doubling of the number of terms."""
    if len(patterns) == 1:
        return patterns[0], None
    halves = patterns[: len(patterns) // 2], patterns[len(patterns) // 2 :]
    sides = [_merged(context, half, index_dtype) for half in halves]
    (a, _), (b, _) = sides
    plan = pair_sum.plan_union(context.stream.card, a.spec, b.spec, index_dtype, *map(len, halves))
    inputs = [each for side, presence in sides for each in (*side.addresses[:2], presence.address if presence else 0)]
    entries, (pointers, indices, presence) = execute_counted(context, plan, *inputs)
    if entries < 0:
        raise ValueError("the operands' indices must not change during the call, but did")
    return pattern_from("csr", patterns[0].spec.shape, pointers, indices, entries), presence
