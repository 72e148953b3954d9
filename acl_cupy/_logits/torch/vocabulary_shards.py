"""The losses from logits where each rank has a shard of the vocabulary. Ranks exchange tokens' states, never logits.

`bounds` is an int64 tensor of two: the shard's first entry, and the width of all shards together.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..._core.torch.collectives import Group, gather, replicated
from ..._core.torch.operands import real_type
from ..._core.torch.registry import Operator, register
from .. import eager as logits
from ..eager import Loss
from . import logits_rules
from .logits_rules import OPTIONS, TENSORS, LossCall


def states_of(call: LossCall, bounds: Any, first: Any = None) -> tuple[Any, ...]:
    """This shard's states and witness. Jensen-Shannon's second pass takes the gathered states of the `first`."""
    heat, earlier = call.any_temperature(), None
    if first is not None:
        earlier = logits.merge_states(first, first.new_empty(0), heat, call.reduction, call.loss)[2]
    return logits.shard_states(call.input, call.target, call.indices, call.mask, heat, call.loss, bounds, earlier)


def merged(call: LossCall, witness: Any, first: Any, second: Any = None) -> tuple[Any, ...]:
    """The divergence, the cross-entropy and the saved numbers, from each pass's gathered states."""
    options = call.any_temperature(), call.reduction, call.loss
    divergence, cross_entropy, saved = logits.merge_states(first, witness, *options)
    if second is not None:
        divergence, _, saved = logits.merge_states(second, witness, *options, saved)
    return divergence, cross_entropy, saved


def _fake_states(*arguments: Any) -> tuple[Any, Any]:
    call = LossCall.of(arguments)
    tokens, size = call.tokens(is_shard=True), logits.state_size(call.loss, arguments[6] is not None)
    return call.new_numbers(*tokens, size), call.input.new_empty((*tokens, 2), dtype=real_type(*call[:2]))


def _save_merged(ctx: Any, arguments: Any, output: Any) -> None:
    logits_rules.save(ctx, LossCall.of(arguments), output[2], arguments[6], arguments[5], is_shard=True)
    ctx.mark_non_differentiable(output[2])


_STATES = register(
    Operator(
        f"logits_shard_states({TENSORS}, Tensor? bounds, Tensor? first, {OPTIONS}) -> (Tensor, Tensor)",
        lambda *arguments: states_of(LossCall.of(arguments), *arguments[5:7]),
        _fake_states,
    )
)
# It takes the logits for their gradients alone.
_MERGED = register(
    Operator(
        f"logits_shard_loss({TENSORS}, Tensor? bounds, Tensor witness, Tensor first, Tensor? second, {OPTIONS})"
        " -> (Tensor, Tensor, Tensor)",
        lambda *arguments: merged(LossCall.of(arguments), *arguments[6:9]),
        lambda *arguments: logits_rules.fake_results(LossCall.of(arguments), is_shard=True)[:3],
        _save_merged,
        logits_rules.backward,
    )
)


def needs_bounds(loss: Loss) -> bool:
    return loss.tail is not None or loss.ignore_index is not None or loss.vocab_size is not None


def known_bounds(device: torch.device, first: int, total: int) -> Any:
    """Made on the device, as a copy from the host would wait."""
    return torch.arange(2, device=device) * (total - first) + first


def check_widths(call: LossCall) -> None:
    widths = call.input.shape[-1:], call.target.shape[-1:]
    if call.loss.tail is None and widths[0] != widths[1]:
        raise ValueError(
            f"on shards of the vocabulary, input and target must be padded alike, but have last axes "
            f"{(*widths[0],)} and {(*widths[1],)}"
        )


def loss_on_shard(call: LossCall, bounds: Any, groups: Sequence[Group]) -> tuple[Any, Any]:
    """The whole loss on every rank. Of the gradients of the temperature and of a top-k teacher, each gets a share."""
    detached = [None if tensor is None else tensor.detach() for tensor in call[:3]]
    constant, passes = LossCall.of((*detached, *call.arguments()[3:])), [None, None]
    for number in range(call.loss.exchanges):
        states, witness = _STATES(*constant.arguments(bounds, passes[0]))
        passes[number] = gather(states, groups)
    return _MERGED(*call.arguments(bounds, witness, *passes))[:2]


def loss_in_group(call: LossCall, process_group: Any) -> tuple[Any, Any]:
    """Plain tensors that are shards in rank order."""
    if not (torch.distributed.is_available() and isinstance(process_group, torch.distributed.ProcessGroup)):
        raise TypeError(f"group must be a ProcessGroup that this rank is in, but is a {type(process_group).__name__}")
    group, bounds = Group(process_group.group_name, process_group.size()), None
    call.tokens(is_shard=True)
    check_widths(call)
    if needs_bounds(call.loss):  # shards may be uneven, so only the other ranks can tell where this one starts
        widths = gather(call.input.new_full((), call.input.shape[-1], dtype=torch.int64), [group])
        bounds = torch.stack([widths[: process_group.rank()].sum(), widths.sum()])
    target = replicated(call.target, group) if call.loss.tail else call.target
    return loss_on_shard(LossCall(call.input, target, replicated(call.temperature, group), *call[3:]), bounds, [group])
