"""The losses from logits where each rank has a shard of the vocabulary. Ranks exchange tokens' states, never logits.

`bounds` is an int64 tensor of two: the shard's first entry, and the width of all shards together.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..._core.torch.collectives import Group, gather, replicated
from ..._core.torch.operands import real_type
from ..._core.torch.records import Operator
from ..._core.torch.registry import register
from .. import eager as logits
from ..eager import Loss
from . import rules
from .rules import LossCall


class ReleasedStatesArguments(NamedTuple):
    input: torch.Tensor
    target: torch.Tensor
    temperature: torch.Tensor | None
    indices: torch.Tensor | None
    mask: torch.Tensor | None
    bounds: torch.Tensor | None
    first: torch.Tensor | None
    number: float
    reduction: str
    beta: float
    tail: str | None
    ignore_index: int | None
    vocab_size: int | None


class ReleasedMergeArguments(NamedTuple):
    """It has the logits for their gradients alone."""

    input: torch.Tensor
    target: torch.Tensor
    temperature: torch.Tensor | None
    indices: torch.Tensor | None
    mask: torch.Tensor | None
    bounds: torch.Tensor | None
    witness: torch.Tensor
    first: torch.Tensor
    second: torch.Tensor | None
    number: float
    reduction: str
    beta: float
    tail: str | None
    ignore_index: int | None
    vocab_size: int | None


StatesArguments = rules.with_every_option("StatesArguments", ReleasedStatesArguments)
MergeArguments = rules.with_every_option("MergeArguments", ReleasedMergeArguments)


def states_of(call: LossCall, bounds: Any, first: Any = None) -> tuple[Any, ...]:
    """This shard's states and witness. Jensen-Shannon's second pass takes the gathered states of the `first`."""
    temperature, loss, earlier = call.temperature, call.loss, None
    if first is not None:
        earlier = logits.merge_states(first, first.new_empty(0), temperature, call.reduction, loss)[2]
    return logits.shard_states(
        call.input, call.target, call.indices, call.mask, temperature, loss, bounds, earlier, labels=call.labels
    )


def merged(call: LossCall, witness: Any, first: Any, second: Any = None) -> tuple[Any, ...]:
    """The divergence, the cross-entropy, the saved numbers and any report, from each pass's gathered states."""
    options = call.temperature, call.reduction, call.loss
    divergence, cross_entropy, saved, *report = logits.merge_states(first, witness, *options, mask=call.mask)
    if second is not None:
        divergence, _, saved, *later = logits.merge_states(second, witness, *options, saved, mask=call.mask)
        report = [one._replace(divergence=other.divergence) for one, other in zip(report, later, strict=True)]
    return divergence, cross_entropy, saved, *report


def _states(arguments: Any) -> tuple[Any, ...]:
    return states_of(LossCall.of(arguments), arguments.bounds, arguments.first)


def _fake_states(arguments: Any) -> tuple[Any, Any]:
    call = LossCall.of(arguments)
    tokens, size = call.tokens(is_shard=True), logits.state_size(call.loss, arguments.first is not None)
    return call.new_numbers(*tokens, size), call.input.new_empty((*tokens, 2), dtype=real_type(call.input, call.target))


def _merged(arguments: Any) -> tuple[Any, ...]:
    call = LossCall.of(arguments)
    return call.flat(merged(call, arguments.witness, arguments.first, arguments.second))


def _fake_merged(arguments: Any) -> tuple[Any, ...]:
    call = LossCall.of(arguments)
    divergence, cross_entropy, numbers, _, *terms = call.flat(call.fake(is_shard=True))
    return divergence, cross_entropy, numbers, *terms


def _save_merged(arguments: Any, results: Any) -> rules.Saved:
    _, _, numbers, *_ = results
    return rules.save(LossCall.of(arguments), numbers, arguments.witness, arguments.bounds, is_shard=True)


_STATES_RECORD = Operator("logits_terms_states", StatesArguments, _states, _fake_states, rules.tensors(2))
_MERGED_RECORD = Operator(
    "logits_terms_merged",
    MergeArguments,
    _merged,
    _fake_merged,
    results=rules.tensors(6),
    differentiable_results=2,
    save=_save_merged,
    backward=rules.backward,
)
_STATES, _MERGED = register(_STATES_RECORD), register(_MERGED_RECORD)

# The two that stored programs may name. No new call uses them.
register(_STATES_RECORD._replace(name="logits_shard_states", arguments=ReleasedStatesArguments))
register(
    _MERGED_RECORD._replace(
        name="logits_shard_loss",
        arguments=ReleasedMergeArguments,
        compute=lambda arguments: _merged(arguments)[:3],
        fake=lambda arguments: _fake_merged(arguments)[:3],
        results=rules.tensors(3),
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


def loss_on_shard(call: LossCall, bounds: Any, groups: Sequence[Group]) -> tuple[Any, ...]:
    """The divergence, the cross-entropy and the three `TokenTerms`, whole on every rank.

    Of the gradients of the temperature and of a top-k teacher, each rank gets a share.
    """
    temperature = call.temperature.detach() if torch.is_tensor(call.temperature) else call.temperature
    constant = call._replace(input=call.input.detach(), target=call.target.detach(), temperature=temperature)
    states, witness = _STATES(constant.as_arguments(StatesArguments, bounds=bounds, first=None))
    first, second = gather(states, groups), None
    if call.loss.exchanges == 2:
        states, witness = _STATES(constant.as_arguments(StatesArguments, bounds=bounds, first=first))
        second = gather(states, groups)
    arguments = call.as_arguments(MergeArguments, bounds=bounds, witness=witness, first=first, second=second)
    divergence, cross_entropy, _, *terms = _MERGED(arguments)
    return divergence, cross_entropy, *terms


def group_and_bounds(process_group: Any, like: Any, width: int, loss: Loss) -> tuple[Group, Any]:
    """For plain tensors that are shards in rank order, of which this rank's has that `width`."""
    if not (torch.distributed.is_available() and isinstance(process_group, torch.distributed.ProcessGroup)):
        raise TypeError(f"group must be a ProcessGroup that this rank is in, but is a {type(process_group).__name__}")
    group, bounds = Group(process_group.group_name, process_group.size()), None
    if needs_bounds(loss):  # shards may be uneven, so only the other ranks can tell where this one starts
        widths = gather(like.new_full((), width, dtype=torch.int64), [group])
        bounds = torch.stack([widths[: process_group.rank()].sum(), widths.sum()])
    return group, bounds


def loss_in_group(call: LossCall, process_group: Any) -> tuple[Any, ...]:
    """Plain tensors that are shards in rank order."""
    call.tokens(is_shard=True)
    check_widths(call)
    group, bounds = group_and_bounds(process_group, call.input, call.input.shape[-1], call.loss)
    target = replicated(call.target, group) if call.loss.tail else call.target
    temperature = replicated(call.temperature, group) if torch.is_tensor(call.temperature) else call.temperature
    return loss_on_shard(call._replace(target=target, temperature=temperature), bounds, [group])
