"""The structure of a planned sum, and the calls that apply it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from ..._core.device import Card
from ..._core.interop import Context, untraced
from ..._core.interop.promotion import Promotion
from ..._core.specs import Array, Plan, Spec, cached, packed_spec
from ..kernels import planned_sum
from ..kernels.presence import plan_longest_run, plan_places
from ..libraries.lookup import Order, promotion_for
from ..operands import Operands
from ..stages import execute_counted
from ..terms import Kinds, SumTypes, Wanted, check_factor_limits, check_summable, read_factors, sum_types
from ..union import TermSizes, Way, find_union, term_specs
from .structure import Structure, as_table, check_length, keep, unpooled, view_values


@dataclass(frozen=True, eq=False)
class Outline:
    """All that planning a launch may know of a sum. It is hashed by identity, and holds no memory."""

    operand_names: tuple[str, ...]
    value_names: tuple[str, ...]
    factor_names: tuple[str, ...]
    wanted: Wanted
    sizes: tuple[TermSizes, ...]
    entries: int
    card: Card  # which decided the width of the offsets


class Summation(Structure):
    layout, order = "csr", Order.CANONICAL

    def __init__(
        self, operands: Operands, value_names: tuple[str, ...], factor_names: tuple[str, ...], wanted: Wanted
    ) -> None:
        operands.require_waiting()
        super().__init__(operands)
        context = operands.context
        pattern, presence, sizes, ways = find_union(operands, operands.check_contents())
        self.keep_pattern(context, pattern.spec.second.shape[0], *pattern.owner[:2])
        sizes = tuple(_with_longest_run(context, *each) for each in zip(sizes, ways, strict=True))
        self.outline = Outline(
            operands.names, value_names, factor_names, wanted, sizes, self.entries, context.stream.card
        )
        presence = presence and keep(context, presence)
        ways = tuple(Way(*(each and keep(context, each) for each in way)) for way in ways)
        self._memory = presence, ways
        self._presence, self._ways = presence.address if presence else 0, [way.addresses for way in ways]
        self._places = [self._find_places(context, term) for term in range(len(sizes))]
        context.stream.synchronize()

    def _find_places(self, context: Context, term: int) -> Array:
        stored, distinct, _ = self.outline.sizes[term]
        plan = plan_places(context.stream.card, self.entries, stored, distinct)
        places = unpooled(context, cast(Spec, plan.outputs[0]))
        plan.run(context.stream, self._presence, term, *self._ways[term], places.address, 0)
        return places

    def places(self, term: int) -> np.ndarray:
        return self.read(self._places[term])

    def apply(self, values: Sequence[Any], factors: Sequence[Any] | None, out: Any = None) -> Any:
        outline = self.outline
        context = self.context_for(outline.value_names[0], values[0])
        arrays = {name: context.accept(name, each) for name, each in zip(outline.value_names, values, strict=True)}
        views = [view_values(context, array) for array in arrays.values()]
        kinds, read = read_factors(context, outline.factor_names, factors, arrays)
        call = outline, promotion_for(values[0]), tuple([view.spec for view in views]), kinds
        result, plan, types = _plan_sum(*call, None)
        if types.factor_limits:
            check_factor_limits(outline.factor_names, factors, types, unread=read)
        target = context.empty(result) if out is None else context.destination(out, result, arrays)
        _, workspace_bytes, run = plan if target.spec == result else _plan_sum(*call, target.spec)[1]
        terms = [(view.address, *way, factor) for view, way, factor in zip(views, self._ways, read, strict=True)]
        run(context.stream, self._presence, terms, target.address, workspace_bytes and context.scratch(workspace_bytes))
        return context.deliver(target) if out is None else context.deliver_to(out, target)

    apply_untraced = untraced(apply)

    def spread(self, term: int, gradient: Any, factor: Any, dtype: np.dtype) -> Any:
        """The adjoint of `apply` in one term: each of its stored entries gets `factor` times its place's value."""
        context, arrays = self.context_for("gradient", gradient), dict[str, Any]()
        source = view_values(context, context.accept("gradient", gradient))
        _, (read,) = read_factors(context, ("factor",), None if factor is None else (factor,), arrays)
        result, plan = _plan_spread(self.outline, term, source.spec, dtype)
        target, workspace = context.empty(result), plan.workspace_bytes and context.scratch(plan.workspace_bytes)
        plan.run(context.stream, 0, [(source.address, self._places[term].address, 0, read)], target.address, workspace)
        return context.deliver(target)


def _with_longest_run(context: Context, sizes: TermSizes, way: Way) -> TermSizes:
    """The exact length in place of a bound, which would cost every application a launch."""
    if way.runs is None:
        return sizes
    plan = plan_longest_run(context.stream.card, sizes.stored, sizes.distinct)
    return sizes._replace(longest_run=execute_counted(context, plan, way.runs.address)[0])


@cached
def _plan_sum(
    outline: Outline, promotion: Promotion, values: tuple[Spec, ...], kinds: Kinds, out: Spec | None
) -> tuple[Spec, Plan, SumTypes]:
    """The spec of a new result, the plan that writes that or `out`, and its types."""
    names, features = outline.value_names, values[0].shape[1:]
    for name, operand, spec, sizes in zip(names, outline.operand_names, values, outline.sizes, strict=True):
        check_length(name, spec, sizes.stored, operand)
        check_summable(name, spec.dtype)
        if spec.shape[1:] != features:
            raise ValueError(f"{name} must have the features {features} of {names[0]}, but has shape {spec.shape}")
    types = sum_types(promotion, tuple(spec.dtype for spec in values), kinds, outline.wanted)
    result = packed_spec((outline.entries, *features), types.result)
    terms = term_specs(outline.sizes, tuple(map(as_table, names, values)), types)
    return result, planned_sum.plan_values(outline.card, terms, as_table("out", out or result)), types


@cached
def _plan_spread(outline: Outline, term: int, gradient: Spec, dtype: np.dtype) -> tuple[Spec, Plan]:
    check_length("gradient", gradient, outline.entries, "the sum")
    stored = outline.sizes[term].stored
    result = packed_spec((stored, *gradient.shape[1:]), dtype)
    source = planned_sum.TermSpec(as_table("gradient", gradient), gradient.dtype, gradient.dtype, stored)
    return result, planned_sum.plan_values(outline.card, (source,), as_table("out", result))
