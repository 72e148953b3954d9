"""Sparse plans as PyTorch operators.

An operator finds its plan's structure by a key, so a compiled graph serves every plan, and an exported one serves only
the process that has the plan. The backward pass of each operator is another of them.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..._core.interop.tensors import NUMPY_TYPES, TORCH_TYPES
from ..._core.torch.derivatives import save_tensors
from ..._core.torch.operands import beside, scalar_on
from ..._core.torch.registry import Operator, check_tensor, may_write_out, register
from ..._dots.torch import dot
from ..libraries.tensors import TENSORS
from ..plans.permutation import Permutation
from ..plans.structure import structure_by_key
from ..plans.summation import Summation
from ..terms import as_python_number, sum_types

_NUMBERS = {torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float} | {k: k for k in (bool, int, float, complex)}


# What the plans share


def _hold(like: Any, key: int) -> Any:
    holder = like.new_empty(1)
    holder.untyped_storage().structure = structure_by_key(key)
    return holder


_HOLD = register(Operator("hold_plan(Tensor like, SymInt key) -> Tensor", _hold, lambda like, key: like.new_empty(1)))


def _holder(key: int, operands: Sequence[Any]) -> Any:
    """A compiled backward pass keeps nothing but tensors, so one of them has to keep the plan alive."""
    if torch.compiler.is_compiling() and any(each is not None and each.requires_grad for each in operands):
        return _HOLD(operands[0].detach(), key)
    return None


def _keep_plan(ctx: Any, holder: Any, key: int) -> None:
    ctx.key, ctx.structure = key, structure_by_key(key) if holder is None else None


planned_indices = register(
    Operator(
        "planned_indices(Tensor like, SymInt key, str name, SymInt length) -> Tensor",
        compute=lambda like, key, name, length: structure_by_key(key).copy_of(name),
        fake=lambda like, key, name, length: like.new_empty(length),
    )
)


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


def _save_permute(ctx: Any, arguments: Any, output: Any) -> None:
    _, holder, key, ctx.inverse = arguments
    _keep_plan(ctx, holder, key)
    save_tensors(ctx, holder)


_PERMUTE: Any = register(
    Operator(
        "planned_permute(Tensor values, Tensor? holder, SymInt key, bool inverse) -> Tensor",
        compute=lambda values, holder, key, inverse: structure_by_key(key).apply(values, inverse=inverse),
        fake=lambda values, *_: values.new_empty(values.shape),
        save=_save_permute,
        backward=lambda ctx, grad: (_PERMUTE(grad, *ctx.saved_tensors, ctx.key, not ctx.inverse),),
        tangent=lambda arguments, tangents: _PERMUTE(tangents[0], *arguments[1:]),
    )
)


def planned_permute(structure: Permutation, values: Any, out: Any) -> Any:
    if out is not None:
        _check_out(out, [values])
        if may_write_out(values, out):
            return _written(structure.apply_untraced(values, out))
    result = _PERMUTE(values, _holder(structure.key, [values]), structure.key, False)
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


def _compute_sum(values: Any, tensors: Any, holder: Any, numbers: Any, key: int, entries: int, floating: bool) -> Any:
    structure, present = structure_by_key(key), next(each for each in values if each is not None)
    if any(each is None for each in values):
        zero, features = present.new_zeros(()), present.shape[1:]
        values = [_either(each, zero.expand(n, *features)) for each, n in zip(values, structure.stored, strict=True)]
    return structure.apply(values, list(map(_either, tensors, numbers)) or None)


def _fake_sum(values: Any, tensors: Any, holder: Any, numbers: Any, key: Any, entries: Any, floating: bool) -> Any:
    present = next(each for each in values if each is not None)
    dtypes = tuple(NUMPY_TYPES[_either(each, present).dtype] for each in values)
    pairs = zip(tensors, numbers, strict=True)
    kinds = tuple(_NUMBERS[type(number)] if tensor is None else NUMPY_TYPES[tensor.dtype] for tensor, number in pairs)
    types = sum_types(TENSORS.promotion(), dtypes, kinds or None, "floating" if floating else None)
    return present.new_empty((entries, *present.shape[1:]), dtype=TORCH_TYPES[types.result])


def _save_sum(ctx: Any, arguments: Any, output: Any) -> None:
    values, tensors, holder, ctx.numbers, key, ctx.entries, ctx.floating = arguments
    _keep_plan(ctx, holder, key)
    ctx.terms = [None if each is None else (each.shape[0], each.dtype) for each in values]
    scaled = [values[term] if each is not None and each.requires_grad else None for term, each in enumerate(tensors)]
    save_tensors(ctx, holder, *tensors, *scaled)


def _term_alone(ctx: Any, holder: Any, values: Any, term: int, terms: int) -> Any:
    """The sum, unscaled, with zeros for the other terms."""
    alone = [values if each == term else None for each in range(terms)]
    return _SUM(alone, [], holder, [], ctx.key, ctx.entries, ctx.floating)


def _backward_sum(ctx: Any, grad: Any) -> tuple[Any, Any]:
    (holder, *saved), factors, terms = ctx.saved_tensors, len(ctx.numbers), len(ctx.terms)
    by_values, by_factors = list[Any]([None] * terms), list[Any]([None] * factors)
    for term, present in enumerate(ctx.terms):
        if present is None:
            continue
        stored, dtype = present
        tensor, number = (saved[term], ctx.numbers[term]) if factors else (None, 1)
        place = ctx.key, term, terms, stored, ctx.floating
        if factors and ctx.needs_input_grad[1][term]:
            if dtype is torch.bool:  # duplicates count once
                pair = _term_alone(ctx, holder, saved[factors + term], term, terms), grad
            else:
                pair = saved[factors + term], _SPREAD(grad, None, holder, 1, *place, grad.dtype)
            by_factors[term] = factor_gradient(*pair, tensor)
        if ctx.needs_input_grad[0][term]:
            own = dtype if dtype.is_complex == grad.is_complex() else grad.dtype
            spread = _SPREAD(grad, conjugate(tensor), holder, conjugate(number), *place, own)
            by_values[term] = as_real_as(spread, dtype)
    return by_values, by_factors


def _tangent_sum(arguments: Any, tangents: Any) -> Any:
    (values, tensors, *rest), (by_values, by_factors, *_) = arguments, tangents
    zeros = [None if each is None else each.new_zeros(()).expand_as(each) for each in values]
    tangent = _SUM(list(map(_either, by_values, zeros)), tensors, *rest)
    if any(each is not None for each in by_factors):
        moving = [zero if by is None else each for each, by, zero in zip(values, by_factors, zeros, strict=True)]
        tangent = tangent + _SUM(moving, list(map(_either, by_factors, tensors)), *rest)
    return tangent


_SUM: Any = register(
    Operator(
        "planned_sum(Tensor?[] values, Tensor?[] factors, Tensor? holder, Scalar[] numbers, SymInt key, "
        "SymInt entries, bool floating) -> Tensor",
        _compute_sum,
        _fake_sum,
        _save_sum,
        _backward_sum,
        _tangent_sum,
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
    result = _SUM(list(values), tensors, holder, numbers, structure.key, structure.entries, outline.wanted is not None)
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


def _compute_spread(grad: Any, tensor: Any, holder: Any, number: Any, key: int, term: int, *rest: Any) -> Any:
    return structure_by_key(key).spread(term, grad, _either(tensor, number), NUMPY_TYPES[rest[-1]])


def _fake_spread(grad: Any, *arguments: Any) -> Any:
    *_, stored, _, dtype = arguments
    return grad.new_empty((stored, *grad.shape[1:]), dtype=dtype)


def _save_spread(ctx: Any, arguments: Any, output: Any) -> None:
    grad, tensor, holder, ctx.number, key, ctx.term, ctx.terms, _, ctx.floating, _ = arguments
    _keep_plan(ctx, holder, key)
    ctx.entries = grad.shape[0]
    save_tensors(ctx, grad if tensor is not None and tensor.requires_grad else None, tensor, holder)


def _backward_spread(ctx: Any, upstream: Any) -> tuple[Any, Any]:
    grad, tensor, holder = ctx.saved_tensors
    summed = _term_alone(ctx, holder, upstream, ctx.term, ctx.terms)
    by_factor = factor_gradient(grad, summed, tensor) if ctx.needs_input_grad[1] else None
    return summed * conjugate(_either(tensor, ctx.number)), by_factor


def _tangent_spread(arguments: Any, tangents: Any) -> Any:
    (grad, tensor, *rest), (by_grad, by_factor, *_) = arguments, tangents
    parts = [] if by_grad is None else [_SPREAD(by_grad, tensor, *rest)]
    parts += [] if by_factor is None else [_SPREAD(grad, by_factor, *rest)]
    return sum(parts[1:], parts[0])


_SPREAD: Any = register(
    Operator(
        "planned_spread(Tensor grad, Tensor? factor, Tensor? holder, Scalar number, SymInt key, int term, int terms, "
        "SymInt stored, bool floating, ScalarType dtype) -> Tensor",
        _compute_spread,
        _fake_spread,
        _save_spread,
        _backward_spread,
        _tangent_spread,
    )
)


def from_first_to_second(structure: Summation, values: Any) -> Any:
    """The first of a sum's two matrices, given its values, read at the stored entries of the second."""
    summed = _SUM([values, None], [], None, [], structure.key, structure.entries, False)
    return _SPREAD(summed, None, None, 1, structure.key, 1, 2, structure.stored[1], False, values.dtype)
