"""Pointwise KL divergence as PyTorch operators."""

from __future__ import annotations

from numbers import Real
from typing import Any

import torch

from .._compute import kl_div as pointwise
from .._compute.kl_checks import REAL_NAMES
from .derivatives import save_tensors
from .registry import Operator, check_tensor, register


def _fake_kl_div(input: Any, target: Any, reduction: str, log_target: bool, axis: Any, nan: bool, dtype: Any) -> Any:
    shape = pointwise.reduced(input.shape, target.shape, reduction, axis).shape
    return input.new_empty(shape, dtype=dtype or torch.result_type(input, target))


def _fake_kl_div_backward(grad: Any, input: Any, target: Any, *options: Any) -> tuple[Any, ...]:
    return tuple(
        of.new_empty(of.shape) if wants else None for of, wants in zip((input, target), options[-2:], strict=True)
    )


def _save_kl_div(ctx: Any, arguments: Any, output: Any) -> None:
    save_tensors(ctx, *arguments[:2])
    ctx.options = arguments[2:-1]


def _differentiate_kl_div(ctx: Any, grad: Any) -> tuple[Any, ...]:
    return _KL_DIV_BACKWARD(grad, *ctx.saved_tensors, *ctx.options, *ctx.needs_input_grad[:2])


_OPTIONS = "str reduction, bool log_target, int[]? axis, bool zero_target_is_nan"
GRADIENTS = "bool wants_input, bool wants_target) -> (Tensor, Tensor)"
_KL_DIV = register(
    Operator(
        f"kl_div(Tensor input, Tensor target, {_OPTIONS}, ScalarType? dtype) -> Tensor",
        pointwise.forward,
        _fake_kl_div,
        _save_kl_div,
        _differentiate_kl_div,
    )
)
_KL_DIV_BACKWARD = register(
    Operator(
        f"kl_div_backward(Tensor grad_output, Tensor input, Tensor target, {_OPTIONS}, {GRADIENTS}",
        pointwise.backward,
        _fake_kl_div_backward,
    )
)


def at_least_float32(input: Any, target: Any) -> torch.dtype:
    return torch.float64 if torch.float64 in (input.dtype, target.dtype) else torch.float32


def kl_div(input: Any, target: Any, options: pointwise.Options, dtype: Any) -> Any:
    check_tensor("target", target)
    if dtype is None:
        # Autocast only widens the result. The kernel reads each input as it is, with no copy.
        if torch.is_autocast_enabled("cuda" if input.is_cuda else "cpu"):
            dtype = at_least_float32(input, target)
    elif not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be PyTorch's {REAL_NAMES}, but is {dtype!r}")
    return _KL_DIV(input, target, *options, dtype)


def kl_div_backward(grad_output: Any, input: Any, target: Any, options: pointwise.Options) -> tuple[Any, Any]:
    check_tensor("target", target)
    if isinstance(grad_output, (int, float, Real)):
        grad_output = input.new_full((), float(grad_output), dtype=at_least_float32(input, target))
    check_tensor("grad_output", grad_output)
    return _KL_DIV_BACKWARD(grad_output, input, target, *options, True, True)
