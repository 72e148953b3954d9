"""Pointwise KL divergence as PyTorch operators. The kernels give the loss and its gradients, and PyTorch the rest."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch

from .._core.checks import REAL_NAMES
from .._core.torch.derivatives import formula_gradients, formula_tangent
from .._core.torch.operands import beside, promoted_type, real_type, scalar_on
from .._core.torch.records import Gradients, Operator
from .._core.torch.registry import check_tensor, register
from . import eager as pointwise


class LossArguments(NamedTuple):
    input: torch.Tensor
    target: torch.Tensor
    reduction: str
    log_target: bool
    axis: Sequence[int] | None
    zero_target_is_nan: bool
    dtype: torch.dtype | None


class BackwardArguments(NamedTuple):
    grad_output: torch.Tensor
    input: torch.Tensor
    target: torch.Tensor
    reduction: str
    log_target: bool
    axis: Sequence[int] | None
    zero_target_is_nan: bool
    wants_input: bool
    wants_target: bool

    @property
    def operands(self) -> tuple[tuple[Any, bool], ...]:
        """In the results' order, each with whether its gradient is wanted."""
        return (self.input, self.wants_input), (self.target, self.wants_target)


Arguments = LossArguments | BackwardArguments


def _options(arguments: Arguments) -> pointwise.Options:
    axis = None if arguments.axis is None else (*arguments.axis,)
    return arguments.reduction, arguments.log_target, axis, arguments.zero_target_is_nan


def _reduced(arguments: Arguments) -> pointwise.Reduced:
    reduction, _, axis, _ = _options(arguments)
    return pointwise.reduced(arguments.input.shape, arguments.target.shape, reduction, axis)


def _kept_axes(arguments: Arguments) -> list[int]:
    reduced = _reduced(arguments).axes or ()
    return [axis for axis in range(max(arguments.input.ndim, arguments.target.ndim)) if axis not in reduced]


def _slopes(arguments: Arguments) -> tuple[Any, Any]:
    """Each term's derivatives by the input and by the target."""
    real, log_target = real_type(arguments.input, arguments.target), arguments.log_target
    input, target = torch.broadcast_tensors(arguments.input.to(real), arguments.target.to(real))
    p = target.exp() if log_target else target
    is_ignored = (p == 0) & (not arguments.zero_target_is_nan)
    kept = target.masked_fill(is_ignored, 1)  # or the logarithm's own derivative would be 0 times infinity
    by_target = ((kept if log_target else kept.log()) - input + 1).masked_fill(is_ignored, 0)
    return -p, by_target * p if log_target else by_target


# The gradients


def _compute_backward(arguments: BackwardArguments) -> Any:
    grad, input, target = arguments.grad_output, arguments.input, arguments.target
    return pointwise.backward(grad, input, target, *_options(arguments), arguments.wants_input, arguments.wants_target)


def _fake_backward(arguments: BackwardArguments) -> tuple[Any, ...]:
    return (*[of.new_empty(of.shape) if wanted else None for of, wanted in arguments.operands],)


def _gradient_formula(arguments: BackwardArguments) -> list[Any]:
    grad, reduced = arguments.grad_output, _reduced(arguments)
    for axis in reduced.axes or () if grad.ndim else ():
        grad = grad.unsqueeze(axis)
    gradients = []
    for slope, of in zip(_slopes(arguments), (arguments.input, arguments.target), strict=True):
        terms = slope.masked_fill((grad == 0) & ~slope.isfinite(), 0) * grad / reduced.divisor
        gradients.append(terms.sum_to_size(of.shape).to(of.dtype))
    return gradients


def _second_backward(arguments: BackwardArguments, needs: Any, of_input: Any, of_target: Any) -> Gradients:
    upstream = of_input if arguments.wants_input else None, of_target if arguments.wants_target else None
    return formula_gradients(_gradient_formula, arguments, needs, upstream)


def _backward_tangent(arguments: BackwardArguments, tangents: Any) -> list[Any]:
    changes = formula_tangent(_gradient_formula, arguments, tangents)
    return [
        of.new_zeros(of.shape if wanted else 0) if change is None or not wanted else change
        for change, (of, wanted) in zip(changes, arguments.operands, strict=True)
    ]


def _backward_on_shards(arguments: BackwardArguments) -> list[Any]:
    from .._core.torch.sharding import Shards, broadcast_axes

    grad, input, target = arguments.grad_output, arguments.input, arguments.target
    (shape, _, divisor), (x, t), kept = _reduced(arguments), broadcast_axes(input, target), _kept_axes(arguments)
    if (*grad.shape,) not in ((), shape):
        raise ValueError(f"grad_output must have the result's shape, {shape}, but has shape {(*grad.shape,)}")
    shards = Shards({"input": (input, x), "target": (target, t), "grad_output": (grad, kept[: grad.ndim])})
    local = arguments._replace(**shards.local, reduction="none" if arguments.reduction == "none" else "sum")
    scaled = local.grad_output.to(real_type(grad, input, target)) / divisor
    by_input, by_target = _BACKWARD(local._replace(grad_output=scaled))
    return [shards.join(by_input, x, input.shape), shards.join(by_target, t, target.shape)]


_BACKWARD = register(
    Operator(
        "kl_div_backward",
        BackwardArguments,
        _compute_backward,
        _fake_backward,
        results=tuple[torch.Tensor, torch.Tensor],
        backward=_second_backward,
        tangent=_backward_tangent,
        shard=_backward_on_shards,
        saves_operands=True,
    )
)


# The loss


def _compute(arguments: LossArguments) -> Any:
    return pointwise.forward(arguments.input, arguments.target, *_options(arguments), arguments.dtype)


def _result_type(arguments: LossArguments) -> torch.dtype:
    return arguments.dtype or promoted_type(arguments.input, arguments.target)


def _fake(arguments: LossArguments) -> Any:
    return arguments.input.new_empty(_reduced(arguments).shape, dtype=_result_type(arguments))


def _backward(arguments: LossArguments, needs: Any, grad: Any) -> Gradients:
    by_input, by_target = _BACKWARD(
        BackwardArguments(grad, arguments.input, arguments.target, *_options(arguments), needs.input, needs.target)
    )
    return {"input": by_input, "target": by_target}


def _tangent(arguments: LossArguments, tangents: Any) -> Any:
    _, axes, divisor = _reduced(arguments)
    pairs = zip(_slopes(arguments), (tangents.input, tangents.target), strict=True)
    terms: Any = sum(slope * change for slope, change in pairs if change is not None)
    return ((terms.sum(axes) if axes else terms) / divisor).to(_result_type(arguments))


def _on_shards(arguments: LossArguments) -> Any:
    """Shards' sums are added before they are divided and rounded."""
    from .._core.torch.sharding import Shards, broadcast_axes

    input, target, dtype = arguments.input, arguments.target, _result_type(arguments)
    (shape, _, divisor), (x, t), kept = _reduced(arguments), broadcast_axes(input, target), _kept_axes(arguments)
    shards = Shards({"input": (input, x), "target": (target, t)})
    if arguments.reduction == "none":
        return shards.join(_KL_DIV(arguments._replace(**shards.local, dtype=dtype)), kept, shape)
    wide = torch.promote_types(dtype, real_type(input, target))
    sums = _KL_DIV(arguments._replace(**shards.local, reduction="sum", dtype=wide))
    return (shards.join(sums, kept, shape) / divisor).to(dtype)


_KL_DIV = register(
    Operator(
        "kl_div",
        LossArguments,
        _compute,
        _fake,
        backward=_backward,
        tangent=_tangent,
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
    return _KL_DIV(LossArguments(input, target, *options, dtype))


def kl_div_backward(grad_output: Any, input: Any, target: Any, options: pointwise.Options) -> tuple[Any, ...]:
    input, target = _on_one_device(input, target)
    if isinstance(grad_output, (int, float, Real)):
        grad_output = scalar_on(input.device, float(grad_output), real_type(input, target))
    check_tensor("grad_output", grad_output)
    return (*_BACKWARD(BackwardArguments(beside(input, grad_output), input, target, *options, True, True)),)
