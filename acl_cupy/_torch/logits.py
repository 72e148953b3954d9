"""The losses from logits as PyTorch operators."""

from __future__ import annotations

import math
from typing import Any

import torch

from .._compute import kl_logits as logits
from .._ops.dense.kl_logits import saved_size
from .derivatives import save_tensors
from .kl_div import GRADIENTS, at_least_float32
from .registry import Operator, check_tensor, register


def _fake_from_logits(input: Any, target: Any, mask: Any, reduction: str, temperature: float) -> tuple[Any, Any]:
    tokens, real = logits.token_shape((*input.shape,), (*target.shape,)), at_least_float32(input, target)
    result = input.new_empty(tokens if reduction == "none" else (), dtype=real)
    return result, input.new_empty(saved_size(math.prod(tokens)), dtype=real)


def _fake_from_logits_backward(grad: Any, input: Any, target: Any, *options: Any) -> tuple[Any, ...]:
    shape = torch.broadcast_shapes(input.shape, target.shape)
    return tuple(
        of.new_empty(shape) if wants else None for of, wants in zip((input, target), options[-2:], strict=True)
    )


def _save_from_logits(ctx: Any, arguments: Any, output: Any) -> None:
    input, target, _, _, ctx.temperature = arguments
    save_tensors(ctx, input, target, output[1])
    ctx.mark_non_differentiable(output[1])


def _differentiate_from_logits(ctx: Any, grad: Any, _: Any) -> tuple[Any, ...]:
    """Autograd itself sums the gradient of a broadcast argument."""
    return _FROM_LOGITS_BACKWARD(grad, *ctx.saved_tensors, ctx.temperature, *ctx.needs_input_grad[:2])


_FROM_LOGITS = register(
    Operator(
        "kl_div_from_logits("
        "Tensor input, Tensor target, Tensor? mask, str reduction, float temperature) -> (Tensor, Tensor)",
        logits.forward,
        _fake_from_logits,
        _save_from_logits,
        _differentiate_from_logits,
    )
)
_FROM_LOGITS_BACKWARD = register(
    Operator(
        "kl_div_from_logits_backward("
        f"Tensor grad_output, Tensor input, Tensor target, Tensor saved, float temperature, {GRADIENTS}",
        logits.backward,
        _fake_from_logits_backward,
    )
)


def kl_div_from_logits(input: Any, target: Any, mask: Any, reduction: str, temperature: float) -> Any:
    check_tensor("target", target)
    if mask is not None:
        check_tensor("mask", mask)
    return _FROM_LOGITS(input, target, mask, reduction, temperature)[0]
