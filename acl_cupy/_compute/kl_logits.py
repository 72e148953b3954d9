"""KL divergence from logits, with the arguments of the released PyTorch operators."""

from __future__ import annotations

from typing import Any

from .._ops.plan import Shape
from . import logits

_KL = logits.Loss()


def token_shape(input: Shape, target: Shape) -> Shape:
    return logits.token_shape(_KL, input, target)


def forward(input: Any, target: Any, mask: Any, reduction: str, temperature: float) -> tuple[Any, ...]:
    return logits.forward(input, target, None, mask, temperature, reduction, _KL)[::2]


def backward(
    grad_output: Any, input: Any, target: Any, saved: Any, temperature: float, wants_input: bool, wants_target: bool
) -> tuple[Any, ...]:
    wants = wants_input, wants_target, False
    return logits.backward(grad_output, None, input, target, None, temperature, saved, None, _KL, wants)[:2]
