"""Sparse plans as PyTorch operators.

An operator finds its plan's structure by a key, so a compiled graph serves every plan, and an exported one serves only
the process that has the plan. The backward pass of each operator is another of them.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._core.interop.tensors import NUMPY_TYPES, TORCH_TYPES
from ..._core.torch.operands import beside, scalar_on
from ..._core.torch.records import Gradients, Operator, Scalar, SymInt
from ..._core.torch.registry import check_tensor, may_write_out, register
from ..._dots.torch import dot
from ..libraries.tensors import TENSORS
from ..structures.permutation import Permutation
from ..structures.structure import structure_by_key
from ..structures.summation import Summation
from ..terms import as_python_number, sum_types

_NUMBERS = {torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float} | {k: k for k in (bool, int, float, complex)}


# What the plans share


class HoldArguments(NamedTuple):
    like: torch.Tensor
    key: SymInt


def _hold(arguments: HoldArguments) -> Any:
    holder: Any = arguments.like.new_empty(1)
    holder.untyped_storage().structure = structure_by_key(arguments.key)
    return holder


_HOLD = register(Operator("hold_plan", HoldArguments, _hold, fake=lambda arguments: arguments.like.new_empty(1)))


def _holder(key: int, operands: Sequence[Any]) -> Any:
    """A compiled backward pass keeps nothing but tensors, so one of them has to keep the plan alive."""
    if torch.compiler.is_compiling() and any(each is not None and each.requires_grad for each in operands):
        return _HOLD(HoldArguments(operands[0].detach(), key))
    return None


def _kept_alive(arguments: PermuteArguments | SumArguments | SpreadArguments) -> Any:
    """For the backward pass: the plan's structure, unless a holder has it."""
    return structure_by_key(arguments.key) if arguments.holder is None else None


class IndicesArguments(NamedTuple):
    like: torch.Tensor
    key: SymInt
    name: str
    length: SymInt


_INDICES = register(
    Operator(
        "planned_indices",
        IndicesArguments,
        compute=lambda arguments: structure_by_key(arguments.key).copy_of(arguments.name),
        fake=lambda arguments: arguments.like.new_empty(arguments.length),
    )
)


def planned_indices(like: Any, key: int, name: str, length: int) -> Any:
    return _INDICES(IndicesArguments(like, key, name, length))


def note_sharing(matrix: Any, values: Any) -> None:
    """A sparse tensor counts its versions apart from the values that it is made on, so `out` has to find it."""
    matrices = vars(values.untyped_storage()).setdefault("matrices", weakref.WeakValueDictionary())
    matrices[id(matrix)] = matrix


def _written(out: Any) -> Any:
    """Tells autograd that the matrices on this storage have changed, as PyTorch does for every view of one."""
    if matrices := getattr(out.untyped_storage(), "matrices", None):
        torch.autograd.graph.increment_version(list(matrices.values()))
    return out


def _check_out(out: Any, operands: Sequence[Any]) -> None:
    check_tensor("out", out)
    for each in (out, *operands) if torch.is_grad_enabled() else ():
        if isinstance(each, torch.Tensor) and each.requires_grad:
            raise ValueError("out cannot be given where it or an operand requires a gradient; use the returned tensor")


def _copy_to(out: Any, result: Any) -> Any:
    if out.shape != result.shape:
        raise ValueError(f"out must have shape {(*result.shape,)}, as the result does, but has shape {(*out.shape,)}")
    if out.dtype != result.dtype:
        raise TypeError(f"out must have the result's type {result.dtype}, but its type is {out.dtype}")
    return out.copy_(result)


# Transposes


class PermuteArguments(NamedTuple):
    values: torch.Tensor
    holder: torch.Tensor | None
    key: SymInt
    inverse: bool


class _SavedPermute(NamedTuple):
    holder: Any
    key: int
    inverse: bool
    structure: Any


def _compute_permute(arguments: PermuteArguments) -> Any:
    return structure_by_key(arguments.key).apply(arguments.values, inverse=arguments.inverse)


def _save_permute(arguments: PermuteArguments, result: Any) -> _SavedPermute:
    return _SavedPermute(arguments.holder, arguments.key, arguments.inverse, _kept_alive(arguments))


def _backward_permute(saved: _SavedPermute, needs: Any, grad: Any) -> Gradients:
    return {"values": _PERMUTE(PermuteArguments(grad, saved.holder, saved.key, not saved.inverse))}


_PERMUTE: Any = register(
    Operator(
        "planned_permute",
        PermuteArguments,
        _compute_permute,
        fake=lambda arguments: arguments.values.new_empty(arguments.values.shape),
        save=_save_permute,
        backward=_backward_permute,
        tangent=lambda arguments, tangents: _PERMUTE(arguments._replace(values=tangents.values)),
    )
)


def planned_permute(structure: Permutation, values: Any, out: Any) -> Any:
    if out is not None:
        _check_out(out, [values])
        if may_write_out(values, out):
            return _written(structure.apply_untraced(values, out))
    result = _PERMUTE(PermuteArguments(values, _holder(structure.key, [values]), structure.key, False))
    return result if out is None else _copy_to(out, result)


# Sums. A factor is its tensor if it has one, and otherwise its number. Absent values are zeros.


def _either(tensor: Any, other: Any) -> Any:
    return other if tensor is None else tensor


def as_real_as(gradient: Any, dtype: torch.dtype) -> Any:
    return gradient.real if gradient.is_complex() and not dtype.is_complex else gradient


def conjugate(factor: Any) -> Any:
    if isinstance(factor, torch.Tensor):
        return factor.conj()
    return factor.conjugate() if isinstance(factor, complex) else factor


def factor_gradient(values: Any, gradient: Any, factor: Any) -> Any:
    """The gradient of a factor, given that of its product with the values."""
    return as_real_as(dot(values.reshape(-1), gradient.reshape(-1), True), factor.dtype)


class SumArguments(NamedTuple):
    values: list[torch.Tensor | None]
    factors: list[torch.Tensor | None]  # empty if the terms are not scaled
    holder: torch.Tensor | None
    numbers: list[Scalar]
    key: SymInt
    entries: SymInt
    floating: bool


class _SavedSum(NamedTuple):
    arguments: SumArguments  # with only those values whose factor needs a gradient
    terms: list[tuple[int, torch.dtype] | None]  # the length and the type of each term's values
    structure: Any


def _compute_sum(arguments: SumArguments) -> Any:
    structure, values = structure_by_key(arguments.key), arguments.values
    if any(each is None for each in values):
        present = next(each for each in values if each is not None)
        zero, features = present.new_zeros(()), present.shape[1:]
        values = [_either(each, zero.expand(n, *features)) for each, n in zip(values, structure.stored, strict=True)]
    return structure.apply(values, list(map(_either, arguments.factors, arguments.numbers)) or None)


def _fake_sum(arguments: SumArguments) -> Any:
    present = next(each for each in arguments.values if each is not None)
    dtypes = tuple(NUMPY_TYPES[_either(each, present).dtype] for each in arguments.values)
    pairs = zip(arguments.factors, arguments.numbers, strict=True)
    kinds = tuple(_NUMBERS[type(number)] if tensor is None else NUMPY_TYPES[tensor.dtype] for tensor, number in pairs)
    types = sum_types(TENSORS.promotion(), dtypes, kinds or None, "floating" if arguments.floating else None)
    return present.new_empty((arguments.entries, *present.shape[1:]), dtype=TORCH_TYPES[types.result])


def _save_sum(arguments: SumArguments, result: Any) -> _SavedSum:
    terms = [None if each is None else (each.shape[0], each.dtype) for each in arguments.values]
    pairs = zip(arguments.values, arguments.factors, strict=False)
    scaled = [values if factor is not None and factor.requires_grad else None for values, factor in pairs]
    return _SavedSum(arguments._replace(values=scaled), terms, _kept_alive(arguments))


def _term_alone(of: SumArguments | SpreadArguments, entries: int, values: Any, term: int, terms: int) -> Any:
    """The sum, unscaled, with zeros for the other terms."""
    alone = [values if each == term else None for each in range(terms)]
    return _SUM(SumArguments(alone, [], of.holder, [], of.key, entries, of.floating))


def _backward_sum(saved: _SavedSum, needs: Any, grad: Any) -> Gradients:
    of_sum, terms = saved.arguments, len(saved.terms)
    by_values, by_factors = list[Any]([None] * terms), list[Any]([None] * len(of_sum.factors))
    for term, present in enumerate(saved.terms):
        if present is None:
            continue
        stored, dtype = present
        factor, number = (of_sum.factors[term], of_sum.numbers[term]) if of_sum.factors else (None, 1)
        unscaled = SpreadArguments(
            grad, None, of_sum.holder, 1, of_sum.key, term, terms, stored, of_sum.floating, grad.dtype
        )
        if of_sum.factors and needs.factors[term]:
            if dtype is torch.bool:  # duplicates count once
                pair = _term_alone(of_sum, of_sum.entries, of_sum.values[term], term, terms), grad
            else:
                pair = of_sum.values[term], _SPREAD(unscaled)
            by_factors[term] = factor_gradient(*pair, factor)
        if needs.values[term]:
            own = dtype if dtype.is_complex == grad.is_complex() else grad.dtype
            spread = _SPREAD(unscaled._replace(factor=conjugate(factor), number=conjugate(number), dtype=own))
            by_values[term] = as_real_as(spread, dtype)
    return {"values": by_values, "factors": by_factors}


def _tangent_sum(arguments: SumArguments, tangents: Any) -> Any:
    zeros = [None if each is None else each.new_zeros(()).expand_as(each) for each in arguments.values]
    tangent = _SUM(arguments._replace(values=list(map(_either, tangents.values, zeros))))
    if any(each is not None for each in tangents.factors):
        terms = zip(arguments.values, tangents.factors, zeros, strict=True)
        moving = [zero if change is None else values for values, change, zero in terms]
        factors = list(map(_either, tangents.factors, arguments.factors))
        tangent = tangent + _SUM(arguments._replace(values=moving, factors=factors))
    return tangent


_SUM: Any = register(
    Operator(
        "planned_sum",
        SumArguments,
        _compute_sum,
        _fake_sum,
        save=_save_sum,
        backward=_backward_sum,
        tangent=_tangent_sum,
    )
)


def planned_sum(structure: Summation, values: Sequence[Any], factors: Sequence[Any] | None, out: Any) -> Any:
    outline = structure.outline
    if out is not None:
        _check_out(out, [*values, *(factors or ())])
        if may_write_out(*values, *(factors or ()), out):
            return _written(structure.apply_untraced(values, factors, out))
    for name, each in zip(outline.value_names, values, strict=True):
        check_tensor(name, each)
    tensors, numbers = [], []
    for name, each, factor in zip(outline.factor_names, values, factors or (), strict=False):
        factor = _as_argument(name, factor, each)
        tensors.append(factor if isinstance(factor, torch.Tensor) else None)
        numbers.append(1 if isinstance(factor, torch.Tensor) else factor)
    holder = _holder(structure.key, [*values, *tensors])
    floating = outline.wanted is not None
    result = _SUM(SumArguments(list(values), tensors, holder, numbers, structure.key, structure.entries, floating))
    return result if out is None else _copy_to(out, result)


def _as_argument(name: str, factor: Any, values: Any) -> Any:
    """A tensor, or one of Python's numbers. A float is kept out of a compiled graph, which would be made for each."""
    if torch.compiler.is_compiling() and isinstance(factor, (float, np.generic, np.ndarray)):
        factor = factor if isinstance(factor, float) else torch.as_tensor(factor)  # NumPy's are traced as tensors
        if isinstance(factor, float) or factor.is_floating_point():
            is_floating = values.is_floating_point() or values.is_complex()
            return scalar_on(values.device, factor, torch.float64 if is_floating else torch.get_default_dtype())
    if isinstance(factor, torch.Tensor):
        return beside(values, factor)
    return factor if type(factor) in _NUMBERS else as_python_number(name, factor)


# The adjoint of a sum in one of its terms


class SpreadArguments(NamedTuple):
    grad: torch.Tensor
    factor: torch.Tensor | None
    holder: torch.Tensor | None
    number: Scalar
    key: SymInt
    term: int
    terms: int
    stored: SymInt
    floating: bool
    dtype: torch.dtype


class _SavedSpread(NamedTuple):
    arguments: SpreadArguments  # with `grad` only if the factor needs a gradient
    entries: int
    structure: Any


def _compute_spread(arguments: SpreadArguments) -> Any:
    factor, dtype = _either(arguments.factor, arguments.number), NUMPY_TYPES[arguments.dtype]
    return structure_by_key(arguments.key).spread(arguments.term, arguments.grad, factor, dtype)


def _fake_spread(arguments: SpreadArguments) -> Any:
    return arguments.grad.new_empty((arguments.stored, *arguments.grad.shape[1:]), dtype=arguments.dtype)


def _save_spread(arguments: SpreadArguments, result: Any) -> _SavedSpread:
    grad: Any = arguments.grad if arguments.factor is not None and arguments.factor.requires_grad else None
    return _SavedSpread(arguments._replace(grad=grad), arguments.grad.shape[0], _kept_alive(arguments))


def _backward_spread(saved: _SavedSpread, needs: Any, upstream: Any) -> Gradients:
    spread = saved.arguments
    summed = _term_alone(spread, saved.entries, upstream, spread.term, spread.terms)
    by_factor = factor_gradient(spread.grad, summed, spread.factor) if needs.factor else None
    return {"grad": summed * conjugate(_either(spread.factor, spread.number)), "factor": by_factor}


def _tangent_spread(arguments: SpreadArguments, tangents: Any) -> Any:
    parts = [] if tangents.grad is None else [_SPREAD(arguments._replace(grad=tangents.grad))]
    parts += [] if tangents.factor is None else [_SPREAD(arguments._replace(factor=tangents.factor))]
    return sum(parts[1:], parts[0])


_SPREAD: Any = register(
    Operator(
        "planned_spread",
        SpreadArguments,
        _compute_spread,
        _fake_spread,
        save=_save_spread,
        backward=_backward_spread,
        tangent=_tangent_spread,
    )
)


def from_first_to_second(structure: Summation, values: Any) -> Any:
    """The first of a sum's two matrices, given its values, read at the stored entries of the second."""
    key, (_, stored) = structure.key, structure.stored
    summed = _SUM(SumArguments([values, None], [], None, [], key, structure.entries, floating=False))
    return _SPREAD(
        SpreadArguments(summed, None, None, 1, key, term=1, terms=2, stored=stored, floating=False, dtype=values.dtype)
    )
