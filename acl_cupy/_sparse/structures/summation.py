"""The structure of a planned sum, and the calls that apply it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from ..._core.device import Card
from ..._core.interop import Context, untraced
from ..._core.interop.promotion import Promotion
from ..._core.program import Program
from ..._core.specs import Array, Spec, cached, packed_spec
from ..kernels import presence
from ..kernels.factors import ONE, Factor
from ..kernels.planned_sum import TermArrays, TermSpec, add_terms
from ..libraries.family import Order
from ..libraries.lookup import promotion_for
from ..operands import Operands
from ..sorting import Way
from ..sums import TermSizes, find_union, term_specs
from ..terms import Kinds, SumTypes, Wanted, check_factor_limits, check_summable, read_factors, sum_types
from .structure import Structure, as_table, check_length, keep, unpooled, view_values


@dataclass(frozen=True, eq=False)
class Outline:
    """All that a program may know of a sum. It is hashed by identity, and owns none of the memory that it names."""

    operand_names: tuple[str, ...]
    value_names: tuple[str, ...]
    factor_names: tuple[str, ...]
    wanted: Wanted
    sizes: tuple[TermSizes, ...]
    entries: int
    card: Card  # which decided the width of the offsets
    presence: int
    ways: tuple[tuple[int, int], ...]  # the addresses of each term's order and runs


class Summation(Structure):
    layout, order = "csr", Order.CANONICAL

    def __init__(
        self, operands: Operands, value_names: tuple[str, ...], factor_names: tuple[str, ...], wanted: Wanted
    ) -> None:
        operands.require_waiting()
        super().__init__(operands)
        context = operands.context
        union, sizes, ways = find_union(operands, functools.partial(unpooled, context))
        pattern, self._presence = union.pattern, union.presence
        if union.terms == 1:  # nothing was merged, so the arrays are the caller's or the pool's
            self.keep_pattern(context, pattern.first, pattern.second)
        else:
            self.pointers, self.indices, self.entries = pattern.first, pattern.second, pattern.spec.entries
        self._ways = [Way(*(each and keep(context, each) for each in way)) for way in ways]
        self.outline = Outline(
            operands.names,
            value_names,
            factor_names,
            wanted,
            tuple(_with_longest_run(context, *each) for each in zip(sizes, ways, strict=True)),
            self.entries,
            context.stream.card,
            self._presence.address if self._presence else 0,
            tuple(way.addresses for way in self._ways),
        )
        self._places = [self._find_places(context, term) for term in range(len(sizes))]
        context.stream.synchronize()

    def _find_places(self, context: Context, term: int) -> Array:
        outline = self.outline
        program = presence.places(outline.card, self.entries, outline.sizes[term].stored, outline.sizes[term].distinct)
        places = unpooled(context, cast(Spec, program.outputs[0]))
        own = outline.presence and outline.presence + term * presence.nbytes(outline.card, self.entries)
        context.run(program, own, *outline.ways[term], places.address)
        return places

    def places(self, term: int) -> np.ndarray:
        return self.read(self._places[term])

    def apply(self, values: Sequence[Any], factors: Sequence[Any] | None, out: Any = None) -> Any:
        outline = self.outline
        context = self.context_for(outline.value_names[0], values[0])
        arrays, views, specs, kinds = {}, [], [], None
        inputs: list[int | Factor] = []
        for term, name in enumerate(outline.value_names):  # one loop costs less than a comprehension for each
            arrays[name] = array = context.accept(name, values[term])
            views.append(view := view_values(context, array))
            specs.append(view.spec)
            inputs.append(view.address)
        if factors is not None:
            kinds, read = read_factors(context, outline.factor_names, factors, arrays)
            inputs += read
        call = outline, promotion_for(values[0]), tuple(specs), kinds
        program, types = _summing(*call, None)
        if types.factor_limits:
            check_factor_limits(outline.factor_names, factors, types, unread=read)
        if out is None:
            return context.deliver(context.execute(program, *inputs)[0])
        target = context.destination(out, cast(Spec, program.outputs[0]), arrays)
        program, _ = _summing(*call, target.spec)
        context.run(program, *inputs, target.address)
        return context.deliver_to(out, target)

    apply_untraced = untraced(apply)

    def spread(self, term: int, gradient: Any, factor: Any, dtype: np.dtype) -> Any:
        """The adjoint of `apply` in one term: each of its stored entries gets `factor` times its place's value."""
        context, arrays = self.context_for("gradient", gradient), dict[str, Any]()
        source = view_values(context, context.accept("gradient", gradient))
        _, (read,) = read_factors(context, ("factor",), None if factor is None else (factor,), arrays)
        program = _spreading(self.outline, term, source.spec, dtype)
        return context.deliver(context.execute(program, source.address, self._places[term].address, read)[0])


def _with_longest_run(context: Context, sizes: TermSizes, way: Way) -> TermSizes:
    """The exact length in place of a bound, which would cost every application a launch."""
    if way.runs is None:
        return sizes
    (longest,) = context.execute(
        presence.longest_run(context.stream.card, sizes.stored, sizes.distinct), way.runs.address
    )
    return sizes._replace(longest_run=context.stream.read(longest.address, (), longest.dtype).item())


@cached
def _summing(
    outline: Outline, promotion: Promotion, values: tuple[Spec, ...], kinds: Kinds, out: Spec | None
) -> tuple[Program, SumTypes]:
    """It takes each term's values, and then their factors if they have any. It writes `out`, or else a new array."""
    names, features = outline.value_names, values[0].shape[1:]
    for name, operand, spec, sizes in zip(names, outline.operand_names, values, outline.sizes, strict=True):
        check_length(name, spec, sizes.stored, operand)
        check_summable(name, spec.dtype)
        if spec.shape[1:] != features:
            raise ValueError(f"{name} must have the features {features} of {names[0]}, but has shape {spec.shape}")
    types = sum_types(promotion, tuple(spec.dtype for spec in values), kinds, outline.wanted)
    p, out = Program(outline.card), out or packed_spec((outline.entries, *features), types.result)
    sources, factors = [p.input() for _ in values], [p.value(Factor) if kinds else ONE for _ in values]
    arrays = [
        TermArrays(source, *way, factor) for source, way, factor in zip(sources, outline.ways, factors, strict=True)
    ]
    terms = term_specs(outline.sizes, tuple(map(as_table, names, values)), types)
    add_terms(p, terms, arrays, outline.presence, p.output(out).viewed_as(as_table("out", out)))
    return p, types


@cached
def _spreading(outline: Outline, term: int, gradient: Spec, dtype: np.dtype) -> Program:
    check_length("gradient", gradient, outline.entries, "the sum")
    p, stored = Program(outline.card), outline.sizes[term].stored
    source = TermSpec(as_table("gradient", gradient), gradient.dtype, gradient.dtype, stored)
    arrays = TermArrays(p.input(), order=p.input(), factor=p.value(Factor))
    out = packed_spec((stored, *gradient.shape[1:]), dtype)
    add_terms(p, [source], [arrays], None, p.output(out).viewed_as(as_table("out", out)))
    return p
