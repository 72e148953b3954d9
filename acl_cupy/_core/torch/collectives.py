"""The collectives of vocabulary shards. They go by a group's name, so that they can be traced or run in an operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..interop import torch_compat
from .registry import Function, Operator, register


class Group(NamedTuple):
    name: str
    size: int


def _collective(schema: str, start: Function, fake: Function) -> Function:
    """`start` and its wait. For `vmap` they are one operator, or it would stack results that have not arrived."""

    def run(tensor: Any, *options: Any) -> Any:
        return torch_compat.wait_for(start(tensor.contiguous(), *options))

    operator = register(Operator(schema, run, fake))

    def call(tensor: Any, *options: Any) -> Any:
        is_plain = torch.compiler.is_compiling() or torch_compat.has_storage(tensor)
        return (run if is_plain and not torch_compat.is_transforming() else operator)(tensor, *options)

    return call


_all_gather = _collective(
    "gather_shards(Tensor shard, int ranks, str group_name) -> Tensor",
    lambda shard, ranks, name: torch_compat.all_gather(shard, ranks, name),
    lambda shard, ranks, name: shard.new_empty((ranks * shard.shape[0], *shard.shape[1:])),
)
_all_reduce = _collective(
    "sum_shares(Tensor share, str group_name) -> Tensor",
    lambda share, name: torch_compat.all_reduce(share, "sum", name),
    lambda share, name: share.new_empty(share.shape),
)


def gather(tensor: Any, groups: Sequence[Group]) -> Any:
    """Every rank's tensor, stacked in the order of the shards. The groups are nested, outermost first."""
    stacked = tensor.unsqueeze(0)
    for name, size in groups[::-1]:
        stacked = _all_gather(stacked, size, name)
    return stacked


class _Replicated(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Any, group_name: str) -> Any:
        return tensor.view_as(tensor)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.group_name = inputs[1]

    @staticmethod
    def backward(ctx: Any, share: Any) -> tuple[Any, None]:
        return _all_reduce(share, ctx.group_name), None


def replicated(tensor: Any, group: Group) -> Any:
    """A tensor that every rank holds whole. If it needs a gradient, the ranks' shares of that are summed."""
    # `vmap` hides `requires_grad`.
    may_need_gradient = tensor is not None and (tensor.requires_grad or torch_compat.is_transforming())
    return _Replicated.apply(tensor, group.name) if may_need_gradient else tensor
