"""The two operators for `kl_div_from_logits` that programs exported by version 0.1 name. No new call uses them."""

from __future__ import annotations

from typing import Any

import torch

from ..._core.torch.registry import Operator, register
from .. import eager as logits
from ..eager import Loss
from . import logits_rules
from .logits_rules import LossCall

_RECORD = 5  # numbers per token. These operators keep them together, where the kernels keep a row of each


def _transposed(saved: Any, shape: tuple[int, int]) -> Any:
    """The last number belongs to no token. A tensor of another size stays as it is, for the backward pass to refuse."""
    if saved.ndim != 1 or saved.shape[0] % _RECORD != 1:
        return saved
    return torch.cat([saved[:-1].reshape(shape).T.flatten(), saved[-1:]])


def _as_records(saved: Any) -> Any:
    return _transposed(saved, (_RECORD, -1))


def _as_rows(saved: Any) -> Any:
    return _transposed(saved, (-1, _RECORD))


def _call(input: Any, target: Any, mask: Any, reduction: str, temperature: float) -> LossCall:
    return LossCall(input, target, None, None, mask, temperature, reduction, Loss())


def _compute(input: Any, target: Any, mask: Any, reduction: str, temperature: float) -> tuple[Any, ...]:
    divergence, saved = logits.forward(input, target, None, mask, temperature, reduction, Loss())[::2]
    return divergence, _as_records(saved)


def _save(ctx: Any, arguments: Any, output: Any) -> None:
    logits_rules.save(ctx, _call(*arguments), _as_rows(output[1]), None)
    ctx.mark_non_differentiable(output[1])


def _compute_backward(grad: Any, input: Any, target: Any, saved: Any, temperature: float, *wants: bool) -> Any:
    wanted = wants[0], wants[1], False
    return logits.backward(grad, None, input, target, None, temperature, _as_rows(saved), None, Loss(), wanted)[:2]


def _fake_backward(grad: Any, input: Any, target: Any, saved: Any, temperature: float, *wants: bool) -> Any:
    shape = torch.broadcast_shapes(input.shape, target.shape)
    return (*[of.new_empty(shape) if wanted else None for of, wanted in zip((input, target), wants, strict=True)],)


register(
    Operator(
        "kl_div_from_logits(Tensor input, Tensor target, Tensor? mask, str reduction, float temperature)"
        " -> (Tensor, Tensor)",
        _compute,
        lambda *arguments: logits_rules.fake_results(_call(*arguments))[::2],
        _save,
        lambda ctx, grad, _: logits_rules.backward(ctx, grad),
    )
)
register(
    Operator(
        "kl_div_from_logits_backward(Tensor grad_output, Tensor input, Tensor target, Tensor saved, float temperature, "
        "bool wants_input, bool wants_target) -> (Tensor, Tensor)",
        _compute_backward,
        _fake_backward,
    )
)
