"""The losses from logits as one PyTorch operator, on whole tensors and on DTensors."""

from __future__ import annotations

from numbers import Real
from typing import Any

import torch

from ..._core.torch.operands import beside, fixed, scalar_on
from ..._core.torch.registry import Operator, check_tensor, is_sharded, register, savable
from .. import eager as logits
from ..eager import Loss
from ..kernels.losses import COLDEST, HOTTEST
from . import logits_rules, vocabulary_shards
from .logits_formulas import kept_tokens
from .logits_rules import OPTIONS, TENSORS, LossCall

VOCABULARY = -1  # among a call's axes, where the tokens' count from 0


def _compute(*arguments: Any, saves: bool = True) -> tuple[Any, ...]:
    input, target, temperature, indices, mask, number, reduction, *options = arguments
    heat = number if temperature is None else temperature
    return logits.forward(input, target, indices, mask, heat, reduction, Loss(*options), saves)


def _save(ctx: Any, arguments: Any, output: Any) -> None:
    logits_rules.save(ctx, LossCall.of(arguments), *output[2:])
    ctx.mark_non_differentiable(*output[2:])


def token_axes(tensor: Any, tokens: tuple[int, ...], *last: int | None) -> tuple[Any, list[int | None]]:
    """An operand of `Shards` whose axes are the last of the tokens', and then `last`."""
    rank = 0 if tensor is None else tensor.ndim - len(last)
    return tensor, [*range(len(tokens) - rank, len(tokens)), *last]


def join_sums(shards: Any, sums: list[Any], count: Any) -> list[Any]:
    """Token shards' sums as DTensors, from one exchange. With each shard's `count` of tokens, they become means."""
    parts = [each.double() for each in (sums if count is None else [*sums, count])]
    totals = shards.join(torch.stack(parts), [None], [len(parts)], VOCABULARY)
    means = totals if count is None else totals / totals[-1].clamp(min=1)
    return [means[place].to(each.dtype) for place, each in enumerate(sums)]


def _on_shards(*arguments: Any) -> tuple[Any, ...]:
    from ..._core.torch.sharding import Shards

    call = LossCall.of(arguments)
    tokens, loss, width = call.tokens(), call.loss, call.input.shape[-1]
    shards = Shards(
        {
            "input": token_axes(call.input, tokens, VOCABULARY),
            "target": token_axes(call.target, tokens, None if loss.tail else VOCABULARY),
            "temperature": (call.temperature, []),
            "indices": token_axes(call.indices, tokens, *[None] * bool(loss.tail)),
            "mask": token_axes(call.mask, tokens),
        }
    )
    reduction = "none" if call.reduction == "none" else "sum"
    local = LossCall.of((*savable((*shards.local,)), call.number, reduction, *loss[:4]))
    if groups := shards.groups(VOCABULARY):
        vocabulary_shards.check_widths(call)
        first, bounds = shards.extent(VOCABULARY, width)[0], None
        if vocabulary_shards.needs_bounds(loss):
            bounds = vocabulary_shards.known_bounds(local.input.device, first, width)
        results = vocabulary_shards.loss_on_shard(local, bounds, groups)
    else:
        results = _LOSS(*local.arguments())
    terms, count = [*results[: 2 if loss.has_labels else 1]], None
    if call.reduction == "none":
        return *[shards.join(each, range(len(tokens)), tokens, VOCABULARY) for each in terms], None
    if call.reduction == "mean":
        count = kept_tokens(local.input, local.indices, local.mask, loss, local.tokens(is_shard=True)).sum()
    return *join_sums(shards, terms, count), None


_LOSS = register(
    Operator(
        f"logits_loss({TENSORS}, {OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor)",
        _compute,
        lambda *arguments: logits_rules.fake_results(LossCall.of(arguments)),
        _save,
        logits_rules.backward,
        lambda arguments, tangents: (*logits_rules.tangent(LossCall.of(arguments), tangents), None, None),
        shard=_on_shards,
        without_derivative=lambda *arguments: _compute(*arguments, saves=False),
        saves_operands=True,
    )
)


def accept_temperature(input: Any, temperature: Any) -> tuple[Any, float]:
    """The temperature as a tensor or else as a number, which a compiled graph must not hold."""
    if isinstance(temperature, (float, int)) and torch.compiler.is_compiling():
        if not COLDEST <= temperature <= HOTTEST:
            raise ValueError("temperature must be positive, from 1e-30 to 1e+30")
        return scalar_on(input.device, temperature), 1.0
    if isinstance(temperature, (float, int, Real)):
        return None, logits.check_temperature(temperature)
    if not isinstance(temperature, torch.Tensor):
        kind = type(temperature).__name__
        raise TypeError(f"temperature must be a real number or a tensor of rank 0, but is a {kind}")
    if temperature.ndim:
        raise ValueError(f"temperature must be a number or an array of rank 0, but has shape {(*temperature.shape,)}")
    return beside(input, temperature), 1.0


def from_logits(
    input: Any, target: Any, indices: Any, mask: Any, temperature: Any, reduction: str, loss: Loss, group: Any
) -> tuple[Any, Any]:
    """The divergence, and the cross-entropy if there are labels."""
    beta, tail, ignore_index, vocab_size, _, _ = loss
    check_tensor("input", input)
    check_tensor("target_logprobs" if tail else "target", target)
    if tail or ignore_index is not None:
        check_tensor("target_indices" if tail else "labels", indices)
    if mask is not None:
        check_tensor("mask", mask)
    heat, number = accept_temperature(input, temperature)
    arguments = input, target, heat, indices, mask, number, reduction, fixed(beta), tail, ignore_index, vocab_size
    if group is None:
        results = _LOSS(*arguments)
    elif any([is_sharded(each) for each in arguments[:5]]):  # noqa: C419
        raise ValueError("group must be None with DTensors, whose placements say how they are sharded")
    else:
        results = vocabulary_shards.loss_in_group(LossCall.of((*savable(arguments[:5]), *arguments[5:])), group)
    return results[0], None if ignore_index is None else results[1]
