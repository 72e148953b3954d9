"""Pointwise KL divergence as PyTorch operators. The kernels give the loss and its gradients, and PyTorch the rest."""

from __future__ import annotations

from functools import partial
from numbers import Real
from typing import Any

import torch

from .._core.checks import REAL_NAMES
from .._core.torch.derivatives import formula_gradients, formula_tangent, save_tensors
from .._core.torch.operands import beside, promoted_type, real_type, scalar_on
from .._core.torch.registry import Operator, check_tensor, register
from . import eager as pointwise

_OPTIONS = "str reduction, bool log_target, int[]? axis, bool zero_target_is_nan"


def _reduced(input: Any, target: Any, options: Any) -> pointwise.Reduced:
    return pointwise.reduced(input.shape, target.shape, options[0], options[2])


def _slopes(input: Any, target: Any, options: Any) -> tuple[Any, Any]:
    """Each term's derivatives by the input and by the target."""
    _, log_target, _, zero_is_nan = options
    input, target = torch.broadcast_tensors(input.to(real := real_type(input, target)), target.to(real))
    p = target.exp() if log_target else target
    is_ignored = (p == 0) & (not zero_is_nan)
    kept = target.masked_fill(is_ignored, 1)  # or the logarithm's own derivative would be 0 times infinity
    by_target = ((kept if log_target else kept.log()) - input + 1).masked_fill(is_ignored, 0)
    return -p, by_target * p if log_target else by_target


# The gradients


def _fake_backward(grad: Any, input: Any, target: Any, *options: Any) -> tuple[Any, ...]:
    return (
        *[of.new_empty(of.shape) if wants else None for of, wants in zip((input, target), options[4:], strict=True)],
    )


def _gradient_formula(options: Any, grad: Any, input: Any, target: Any) -> list[Any]:
    _, axes, divisor = _reduced(input, target, options)
    for axis in axes or () if grad.ndim else ():
        grad = grad.unsqueeze(axis)
    return [
        (slope.masked_fill((grad == 0) & ~slope.isfinite(), 0) * grad / divisor).sum_to_size(of.shape).to(of.dtype)
        for slope, of in zip(_slopes(input, target, options[:4]), (input, target), strict=True)
    ]


def _save_backward(ctx: Any, arguments: Any, output: Any) -> None:
    save_tensors(ctx, *arguments[:3])
    ctx.options = arguments[3:]


def _second_backward(ctx: Any, *gradients: Any) -> list[Any]:
    upstream = [gradient if wants else None for gradient, wants in zip(gradients, ctx.options[4:], strict=True)]
    return formula_gradients(partial(_gradient_formula, ctx.options), ctx.saved_tensors, ctx.needs_input_grad, upstream)


def _backward_tangent(arguments: Any, tangents: Any) -> list[Any]:
    changes = formula_tangent(partial(_gradient_formula, arguments[3:]), arguments[:3], tangents)
    return [
        of.new_zeros(of.shape if wants else 0) if change is None or not wants else change
        for change, of, wants in zip(changes, arguments[1:3], arguments[7:], strict=True)
    ]


def _backward_on_shards(grad: Any, input: Any, target: Any, *options: Any) -> list[Any]:
    from .._core.torch.sharding import Shards, broadcast_axes

    (shape, reduced, divisor), (x, t) = _reduced(input, target, options), broadcast_axes(input, target)
    if (*grad.shape,) not in ((), shape):
        raise ValueError(f"grad_output must have the result's shape, {shape}, but has shape {(*grad.shape,)}")
    kept = [axis for axis in range(max(input.ndim, target.ndim)) if axis not in (reduced or ())]
    shards = Shards({"input": (input, x), "target": (target, t), "grad_output": (grad, kept[: grad.ndim])})
    local_input, local_target, local_grad = shards.local
    scaled = local_grad.to(real_type(grad, input, target)) / divisor
    gradients = _BACKWARD(scaled, local_input, local_target, _undivided(options[0]), *options[1:])
    return [shards.join(*each) for each in zip(gradients, (x, t), (input.shape, target.shape), strict=True)]


def _undivided(reduction: str) -> str:
    return "none" if reduction == "none" else "sum"


_BACKWARD = register(
    Operator(
        f"kl_div_backward(Tensor grad_output, Tensor input, Tensor target, {_OPTIONS}, "
        "bool wants_input, bool wants_target) -> (Tensor, Tensor)",
        pointwise.backward,
        _fake_backward,
        _save_backward,
        _second_backward,
        _backward_tangent,
        shard=_backward_on_shards,
        saves_operands=True,
    )
)


# The loss


def _fake(input: Any, target: Any, *options: Any) -> Any:
    return input.new_empty(_reduced(input, target, options).shape, dtype=options[4] or torch.result_type(input, target))


def _save(ctx: Any, arguments: Any, output: Any) -> None:
    save_tensors(ctx, *arguments[:2])
    ctx.options = arguments[2:6]


def _backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
    return _BACKWARD(grad, *ctx.saved_tensors, *ctx.options, *ctx.needs_input_grad[:2])


def _tangent(arguments: Any, tangents: Any) -> Any:
    input, target, *options, dtype = arguments
    _, axes, divisor = _reduced(input, target, options)
    pairs = zip(_slopes(input, target, options), tangents[:2], strict=True)
    terms: Any = sum(slope * change for slope, change in pairs if change is not None)
    return ((terms.sum(axes) if axes else terms) / divisor).to(dtype or torch.result_type(input, target))


def _on_shards(input: Any, target: Any, *options: Any) -> Any:
    """Shards' sums are added before they are divided and rounded."""
    from .._core.torch.sharding import Shards, broadcast_axes

    (shape, reduced, divisor), (x, t) = _reduced(input, target, options), broadcast_axes(input, target)
    shards, dtype = Shards({"input": (input, x), "target": (target, t)}), options[4] or promoted_type(input, target)
    kept = [axis for axis in range(max(input.ndim, target.ndim)) if axis not in (reduced or ())]
    if options[0] == "none":
        return shards.join(_KL_DIV(*shards.local, *options[:4], dtype), kept, shape)
    sums = _KL_DIV(*shards.local, "sum", *options[1:4], torch.promote_types(dtype, real_type(input, target)))
    return (shards.join(sums, kept, shape) / divisor).to(dtype)


_KL_DIV = register(
    Operator(
        f"kl_div(Tensor input, Tensor target, {_OPTIONS}, ScalarType? dtype) -> Tensor",
        pointwise.forward,
        _fake,
        _save,
        _backward,
        _tangent,
        shard=_on_shards,
        saves_operands=True,
    )
)


def _on_one_device(input: Any, target: Any) -> tuple[Any, Any]:
    check_tensor("input", input)
    check_tensor("target", target)
    return (input, target) if input.is_cpu == target.is_cpu else (beside(target, input), beside(input, target))


def kl_div(input: Any, target: Any, options: pointwise.Options, dtype: Any) -> Any:
    input, target = _on_one_device(input, target)
    if dtype is None:
        # Autocast only widens the result. The kernel reads each input as it is, with no copy.
        if torch.is_autocast_enabled("cuda" if input.is_cuda else "cpu"):
            dtype = real_type(input, target)
    elif not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be PyTorch's {REAL_NAMES}, but is {dtype!r}")
    return _KL_DIV(input, target, *options, dtype)


def kl_div_backward(grad_output: Any, input: Any, target: Any, options: pointwise.Options) -> tuple[Any, ...]:
    input, target = _on_one_device(input, target)
    if isinstance(grad_output, (int, float, Real)):
        grad_output = scalar_on(input.device, float(grad_output), real_type(input, target))
    check_tensor("grad_output", grad_output)
    return (*_BACKWARD(beside(input, grad_output), input, target, *options, True, True),)
