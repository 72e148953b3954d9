"""KL divergence from logits, of the array API."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

from .._interop import context_for
from .._ops.dense import kl_logits as ops
from .._ops.plan import Shape
from .call import execute
from .kl_checks import accept_real, broadcast_shape


def token_shape(input: Shape, target: Shape, mask: Shape = ()) -> Shape:
    """Sizes may be symbolic, when PyTorch traces."""
    if not input or not target or input[-1] != target[-1] or input[-1] == 0:
        raise ValueError(
            f"input and target must have one last axis, and not an empty one, but have shapes {input} and {target}"
        )
    tokens = broadcast_shape(input, target)[:-1]
    if len(mask) > len(tokens) or any(
        own not in (1, size) for own, size in zip(mask[::-1], tokens[::-1], strict=False)
    ):
        raise ValueError(f"mask must have a value a token, in the shape {tokens}, but has shape {mask}")
    return tokens


_token_shape = lru_cache(1024)(token_shape)


def forward(
    input: Any, target: Any, mask: Any, reduction: str, temperature: float, saves: bool = True
) -> tuple[Any, Any]:
    """The result and, if it `saves`, the numbers that `backward` needs."""
    context = context_for("input", input)
    input, target = accept_real(context, "input", input), accept_real(context, "target", target)
    if mask is not None:
        mask = context.accept("mask", mask)
        if context.dtype(mask).kind != "b":
            raise TypeError(f"mask must hold booleans, as `mask != 0` does, but holds {mask.dtype}")
    _token_shape((*input.shape,), (*target.shape,), () if mask is None else (*mask.shape,))
    x, t, live = context.view(input), context.view(target), None if mask is None else context.view(mask)

    plan = ops.plan_forward(context.stream.card, x.spec, t.spec, live and live.spec, reduction, saves)
    result, saved = execute(context, plan, x.address, t.address, live.address if live else 0, 1 / temperature)  # type: ignore[arg-type]
    return context.deliver(result), saved and context.deliver(saved)


def backward(
    grad_output: Any, input: Any, target: Any, saved: Any, temperature: float, wants_input: bool, wants_target: bool
) -> tuple[Any, Any]:
    """The gradients at the broadcast shape. One that is not wanted is None."""
    context = context_for("input", input)
    x, t = context.view(accept_real(context, "input", input)), context.view(accept_real(context, "target", target))
    tokens, real = _token_shape(x.shape, t.shape), ops.real_type(x.dtype, t.dtype)
    upstream = context.view(accept_real(context, "grad_output", grad_output), real)
    numbers = context.view(accept_real(context, "saved", saved), real, packed=True)
    if upstream.shape not in ((), tokens) or numbers.shape != (ops.saved_size(math.prod(tokens)),):
        raise ValueError(f"grad_output and saved must come from a forward pass over tokens of shape {tokens}")
    plan = ops.plan_backward(context.stream.card, x.spec, t.spec, upstream.spec, wants_input, wants_target)
    inputs: tuple[Any, ...] = x.address, t.address, upstream.address, 1 / temperature, numbers.address
    by_input, by_target = execute(context, plan, *inputs)
    return by_input and context.deliver(by_input), by_target and context.deliver(by_target)
