"""The collectives of vocabulary shards. They go by a group's name, so that they can be traced or run in an operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..interop import torch_compat
from .records import Operator
from .registry import register


class Group(NamedTuple):
    name: str
    size: int


class _GatherArguments(NamedTuple):
    shard: torch.Tensor
    ranks: int
    group_name: str


class _SumArguments(NamedTuple):
    share: torch.Tensor
    group_name: str


def _gather(arguments: _GatherArguments) -> Any:
    started = torch_compat.all_gather(arguments.shard.contiguous(), arguments.ranks, arguments.group_name)
    return torch_compat.wait_for(started)


def _fake_gather(arguments: _GatherArguments) -> Any:
    shard = arguments.shard
    return shard.new_empty((arguments.ranks * shard.shape[0], *shard.shape[1:]))


def _sum(arguments: _SumArguments) -> Any:
    return torch_compat.wait_for(torch_compat.all_reduce(arguments.share.contiguous(), "sum", arguments.group_name))


def _fake_sum(arguments: _SumArguments) -> Any:
    return arguments.share.new_empty(arguments.share.shape)


# For `vmap`, a collective and its wait are one operator, or it would stack results that have not arrived.
_GATHER = register(Operator("gather_shards", _GatherArguments, _gather, _fake_gather))
_SUM = register(Operator("sum_shares", _SumArguments, _sum, _fake_sum))


def _may_be_batched(tensor: Any) -> bool:
    return not (torch.compiler.is_compiling() or torch_compat.has_storage(tensor)) or torch_compat.is_transforming()


def gather(tensor: Any, groups: Sequence[Group]) -> Any:
    """Every rank's tensor, stacked in the order of the shards. The groups are nested, outermost first."""
    stacked = tensor.unsqueeze(0)
    for name, size in groups[::-1]:
        stacked = (_GATHER if _may_be_batched(stacked) else _gather)(_GatherArguments(stacked, size, name))
    return stacked


class _Replicated(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Any, group_name: str) -> Any:
        return tensor.view_as(tensor)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _, ctx.group_name = inputs

    @staticmethod
    def backward(ctx: Any, share: Any) -> tuple[Any, None]:
        return (_SUM if _may_be_batched(share) else _sum)(_SumArguments(share, ctx.group_name)), None


def replicated(tensor: Any, group: Group) -> Any:
    """A tensor that every rank holds whole. If it needs a gradient, the ranks' shares of that are summed."""
    # `vmap` hides `requires_grad`.
    may_need_gradient = tensor is not None and (tensor.requires_grad or torch_compat.is_transforming())
    return _Replicated.apply(tensor, group.name) if may_need_gradient else tensor
