"""The dense functions as PyTorch operators: their shapes, what they save, and their gradients.

The array API imports this module when it first meets a tensor, even while `torch.compile` traces it.
"""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

import torch

from .._compute import kl_div as pointwise
from .._compute import kl_logits as logits
from .._compute.dot import compute as compute_dot
from .._compute.kl_checks import REAL_NAMES
from .._ops.dense.kl_logits import saved_size
from .registry import register


def _check_tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a PyTorch tensor like the other operands, but is a {type(value).__name__}")


def _wanted(ctx: Any, gradients: tuple[Any, Any]) -> tuple[Any, ...]:
    """One result for each argument of an operator, of which only the first two have gradients."""
    by_input, by_target = gradients
    wants_input, wants_target, *others = ctx.needs_input_grad
    return by_input if wants_input else None, by_target if wants_target else None, *[None] * len(others)


# Dot products


def _fake_dot(x: Any, y: Any, conjugate: bool) -> Any:
    common = torch.result_type(x, y)
    return x.new_empty((), dtype=common if common.is_floating_point or common.is_complex else torch.get_default_dtype())


def _save_dot(ctx: Any, inputs: Any, output: Any) -> None:
    x, y, ctx.conjugate = inputs
    ctx.save_for_backward(x, y)


def _differentiate_dot(ctx: Any, grad: Any) -> tuple[Any, ...]:
    """Written in PyTorch's operations, so that it has derivatives of its own."""
    x, y = ctx.saved_tensors
    by_x = by_y = None
    if ctx.needs_input_grad[0]:
        by_x = grad.conj() * y.to(grad.dtype) if ctx.conjugate else grad * y.to(grad.dtype).conj()
        by_x = by_x if x.is_complex() else by_x.real
    if ctx.needs_input_grad[1]:
        by_y = grad * (x if ctx.conjugate else x.conj()).to(grad.dtype)
        by_y = by_y if y.is_complex() else by_y.real
    return by_x, by_y, None


_DOT = register(
    "dot(Tensor x, Tensor y, bool conjugate) -> Tensor", compute_dot, _fake_dot, _save_dot, _differentiate_dot
)


def dot(x: Any, y: Any, conjugate: bool) -> Any:
    _check_tensor("y", y)
    return _DOT(x, y, conjugate)


# Pointwise KL divergence


def _fake_kl_div(input: Any, target: Any, reduction: str, log_target: bool, axis: Any, nan: bool, dtype: Any) -> Any:
    shape = pointwise.reduced(input.shape, target.shape, reduction, axis).shape
    return input.new_empty(shape, dtype=dtype or torch.result_type(input, target))


def _fake_kl_div_backward(grad: Any, input: Any, target: Any, *options: Any) -> tuple[Any, ...]:
    return tuple(
        of.new_empty(of.shape) if wants else None for of, wants in zip((input, target), options[-2:], strict=True)
    )


def _save_kl_div(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = inputs[2:-1]


def _differentiate_kl_div(ctx: Any, grad: Any) -> tuple[Any, ...]:
    return _wanted(ctx, _KL_DIV_BACKWARD(grad, *ctx.saved_tensors, *ctx.options, *ctx.needs_input_grad[:2]))


_OPTIONS = "str reduction, bool log_target, int[]? axis, bool zero_target_is_nan"
_GRADIENTS = "bool wants_input, bool wants_target) -> (Tensor, Tensor)"
_KL_DIV = register(
    f"kl_div(Tensor input, Tensor target, {_OPTIONS}, ScalarType? dtype) -> Tensor",
    pointwise.forward,
    _fake_kl_div,
    _save_kl_div,
    _differentiate_kl_div,
)
_KL_DIV_BACKWARD = register(
    f"kl_div_backward(Tensor grad_output, Tensor input, Tensor target, {_OPTIONS}, {_GRADIENTS}",
    pointwise.backward,
    _fake_kl_div_backward,
)


def _at_least_float32(input: Any, target: Any) -> torch.dtype:
    return torch.float64 if torch.float64 in (input.dtype, target.dtype) else torch.float32


def kl_div(input: Any, target: Any, options: pointwise.Options, dtype: Any) -> Any:
    _check_tensor("target", target)
    if dtype is None:
        # Autocast only widens the result. The kernel reads each input as it is, with no copy.
        if torch.is_autocast_enabled("cuda" if input.is_cuda else "cpu"):
            dtype = _at_least_float32(input, target)
    elif not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be PyTorch's {REAL_NAMES}, but is {dtype!r}")
    return _KL_DIV(input, target, *options, dtype)


def kl_div_backward(grad_output: Any, input: Any, target: Any, options: pointwise.Options) -> tuple[Any, Any]:
    _check_tensor("target", target)
    if isinstance(grad_output, (int, float, Real)):
        grad_output = input.new_full((), float(grad_output), dtype=_at_least_float32(input, target))
    _check_tensor("grad_output", grad_output)
    return _KL_DIV_BACKWARD(grad_output, input, target, *options, True, True)


# KL divergence from logits


def _fake_from_logits(input: Any, target: Any, mask: Any, reduction: str, temperature: float) -> tuple[Any, Any]:
    tokens, real = logits.token_shape((*input.shape,), (*target.shape,)), _at_least_float32(input, target)
    result = input.new_empty(tokens if reduction == "none" else (), dtype=real)
    return result, input.new_empty(saved_size(math.prod(tokens)), dtype=real)


def _fake_from_logits_backward(grad: Any, input: Any, target: Any, *options: Any) -> tuple[Any, ...]:
    shape = torch.broadcast_shapes(input.shape, target.shape)
    return tuple(
        of.new_empty(shape) if wants else None for of, wants in zip((input, target), options[-2:], strict=True)
    )


def _save_from_logits(ctx: Any, inputs: Any, output: Any) -> None:
    input, target, _, _, ctx.temperature = inputs
    ctx.save_for_backward(input, target, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or each backward pass would fill a tensor of zeros for the saved numbers


def _differentiate_from_logits(ctx: Any, grad: Any, _: Any) -> tuple[Any, ...]:
    """Autograd itself sums the gradient of a broadcast argument."""
    if grad is None:
        return _wanted(ctx, (None, None))
    return _wanted(ctx, _FROM_LOGITS_BACKWARD(grad, *ctx.saved_tensors, ctx.temperature, *ctx.needs_input_grad[:2]))


_FROM_LOGITS = register(
    "kl_div_from_logits("
    "Tensor input, Tensor target, Tensor? mask, str reduction, float temperature) -> (Tensor, Tensor)",
    logits.forward,
    _fake_from_logits,
    _save_from_logits,
    _differentiate_from_logits,
)
_FROM_LOGITS_BACKWARD = register(
    "kl_div_from_logits_backward("
    f"Tensor grad_output, Tensor input, Tensor target, Tensor saved, float temperature, {_GRADIENTS}",
    logits.backward,
    _fake_from_logits_backward,
)


def kl_div_from_logits(input: Any, target: Any, mask: Any, reduction: str, temperature: float) -> Any:
    _check_tensor("target", target)
    if mask is not None:
        _check_tensor("mask", mask)
    return _FROM_LOGITS(input, target, mask, reduction, temperature)[0]
