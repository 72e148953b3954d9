"""The losses from logits as PyTorch operators, on whole tensors and on DTensors."""

from __future__ import annotations

from numbers import Real
from typing import Any, NamedTuple

import torch

from ..._core.torch.operands import beside, fixed, scalar_on
from ..._core.torch.records import Operator
from ..._core.torch.registry import check_tensor, is_sharded, register, savable
from .. import eager as logits
from ..eager import Loss
from ..kernels.losses import COLDEST, HOTTEST
from . import rules
from .rules import LossCall, kept_tokens
from .shards import check_widths, known_bounds, loss_in_group, loss_on_shard, needs_bounds

VOCABULARY = -1  # among a call's axes, where the tokens' count from 0


class LossArguments(NamedTuple):
    input: torch.Tensor
    target: torch.Tensor
    temperature: torch.Tensor | None
    indices: torch.Tensor | None
    mask: torch.Tensor | None
    number: float
    reduction: str
    beta: float
    tail: str | None
    ignore_index: int | None
    vocab_size: int | None


def _save(arguments: LossArguments, results: Any) -> rules.Saved:
    _, _, numbers, witness = results
    return rules.save(LossCall.of(arguments), numbers, witness)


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


def _on_shards(arguments: LossArguments) -> tuple[Any, ...]:
    from ..._core.torch.sharding import Shards

    call = LossCall.of(arguments)
    tokens, loss, width = call.tokens(), call.loss, call.input.shape[-1]
    shards = Shards(
        {
            "input": token_axes(call.input, tokens, VOCABULARY),
            "target": token_axes(call.target, tokens, None if loss.tail else VOCABULARY),
            "temperature": (arguments.temperature, []),
            "indices": token_axes(arguments.indices, tokens, *[None] * bool(loss.tail)),
            "mask": token_axes(call.mask, tokens),
        }
    )
    reduction = "none" if call.reduction == "none" else "sum"
    own = savable(arguments._replace(**shards.local, reduction=reduction))
    local = LossCall.of(own)
    if groups := shards.groups(VOCABULARY):
        check_widths(call)
        first, bounds = shards.extent(VOCABULARY, width)[0], None
        if needs_bounds(loss):
            bounds = known_bounds(local.input.device, first, width)
        divergence, cross_entropy = loss_on_shard(local, bounds, groups)
    else:
        divergence, cross_entropy, _, _ = _LOSS(own)
    terms, count = [divergence, cross_entropy] if loss.has_labels else [divergence], None
    if call.reduction == "none":
        terms = [shards.join(each, range(len(tokens)), tokens, VOCABULARY) for each in terms]
    else:
        if call.reduction == "mean":
            count = kept_tokens(local.input, local.labels, local.mask, loss, local.tokens(is_shard=True)).sum()
        terms = join_sums(shards, terms, count)
    return terms[0], terms[1] if loss.has_labels else None, None, None


_LOSS = register(
    Operator(
        "logits_loss",
        LossArguments,
        compute=lambda arguments: LossCall.of(arguments).forward(),
        fake=lambda arguments: LossCall.of(arguments).fake(),
        results=tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor],
        differentiable_results=2,
        save=_save,
        backward=rules.backward,
        tangent=lambda arguments, tangents: rules.tangent(LossCall.of(arguments), tangents),
        shard=_on_shards,
        without_derivative=lambda arguments: LossCall.of(arguments).forward(False),
        saves_operands=True,
    )
)


def accept_temperature(input: Any, temperature: Any) -> torch.Tensor | float:
    """A float, or a tensor beside `input`. A compiled graph must not hold a number, so it always gets a tensor."""
    if isinstance(temperature, (float, int)) and torch.compiler.is_compiling():
        if not COLDEST <= temperature <= HOTTEST:
            raise ValueError("temperature must be positive, from 1e-30 to 1e+30")
        return scalar_on(input.device, temperature)
    if isinstance(temperature, (float, int, Real)):
        return logits.check_temperature(temperature)
    if not isinstance(temperature, torch.Tensor):
        kind = type(temperature).__name__
        raise TypeError(f"temperature must be a real number or a tensor of rank 0, but is a {kind}")
    if temperature.ndim:
        raise ValueError(f"temperature must be a number or an array of rank 0, but has shape {(*temperature.shape,)}")
    return beside(input, temperature)


def from_logits(
    input: Any, target: Any, indices: Any, mask: Any, temperature: Any, reduction: str, loss: Loss, group: Any
) -> tuple[Any, Any]:
    """The divergence, and the cross-entropy if there are labels."""
    tail, ignore_index = loss.tail, loss.ignore_index
    check_tensor("input", input)
    check_tensor("target_logprobs" if tail else "target", target)
    if tail or ignore_index is not None:
        check_tensor("target_indices" if tail else "labels", indices)
    if mask is not None:
        check_tensor("mask", mask)
    temperature = accept_temperature(input, temperature)
    tensor, number = (None, temperature) if isinstance(temperature, float) else (temperature, 1.0)
    arguments = LossArguments(
        input, target, tensor, indices, mask, number, reduction, fixed(loss.beta), tail, ignore_index, loss.vocab_size
    )
    if group is None:
        divergence, cross_entropy, _, _ = _LOSS(arguments)
    elif any([is_sharded(each) for each in arguments]):  # noqa: C419
        raise ValueError("group must be None with DTensors, whose placements say how they are sharded")
    else:
        divergence, cross_entropy = loss_in_group(LossCall.of(savable(arguments)), group)
    return divergence, None if ignore_index is None else cross_entropy


# The two operators that programs exported by version 0.1 name. No new call uses them.


class KlArguments(NamedTuple):
    input: torch.Tensor
    target: torch.Tensor
    mask: torch.Tensor | None
    reduction: str
    temperature: float

    @property
    def call(self) -> LossCall:
        return LossCall(self.input, self.target, None, self.mask, self.temperature, self.reduction, Loss())


class KlBackwardArguments(NamedTuple):
    grad_output: torch.Tensor
    input: torch.Tensor
    target: torch.Tensor
    saved: torch.Tensor
    temperature: float
    wants_input: bool
    wants_target: bool


def _kl_results(divergence: Any, cross_entropy: Any, numbers: Any, witness: Any) -> tuple[Any, Any]:
    return divergence, numbers


def _save_kl(arguments: KlArguments, results: Any) -> rules.Saved:
    _, numbers = results
    return rules.save(arguments.call, numbers, None)


def _compute_kl_backward(arguments: KlBackwardArguments) -> tuple[Any, Any]:
    by_input, by_target, _ = logits.backward(
        arguments.grad_output, None, arguments.input, arguments.target, None, arguments.temperature, arguments.saved,
        None, Loss(), (arguments.wants_input, arguments.wants_target, False),
    )  # fmt: skip
    return by_input, by_target


def _fake_kl_backward(arguments: KlBackwardArguments) -> tuple[Any, Any]:
    shape = torch.broadcast_shapes(arguments.input.shape, arguments.target.shape)
    by_input = arguments.input.new_empty(shape) if arguments.wants_input else None
    return by_input, arguments.target.new_empty(shape) if arguments.wants_target else None


register(
    Operator(
        "kl_div_from_logits",
        KlArguments,
        compute=lambda arguments: _kl_results(*arguments.call.forward()),
        fake=lambda arguments: _kl_results(*arguments.call.fake()),
        results=tuple[torch.Tensor, torch.Tensor],
        differentiable_results=1,
        save=_save_kl,
        backward=rules.backward,
    )
)
register(
    Operator(
        "kl_div_from_logits_backward",
        KlBackwardArguments,
        _compute_kl_backward,
        _fake_kl_backward,
        results=tuple[torch.Tensor, torch.Tensor],
    )
)
