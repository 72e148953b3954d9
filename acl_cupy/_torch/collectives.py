"""The collectives of vocabulary shards. They go by a group's name, so that they can be traced or run in an operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._interop import torch_compat


class Group(NamedTuple):
    name: str
    size: int


def gather(tensor: Any, groups: Sequence[Group]) -> Any:
    """Every rank's tensor, stacked in the order of the shards. The groups are nested, outermost first."""
    stacked = tensor.unsqueeze(0)
    for name, size in groups[::-1]:
        stacked = torch_compat.wait_for(torch_compat.all_gather(stacked, size, name))
    return stacked


class _Replicated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Any, group_name: str) -> Any:
        ctx.group_name = group_name
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, share: Any) -> tuple[Any, None]:
        return torch_compat.wait_for(torch_compat.all_reduce(share.contiguous(), "sum", ctx.group_name)), None


def replicated(tensor: Any, group: Group) -> Any:
    """A tensor that every rank holds whole. If it needs a gradient, the ranks' shares of that are summed."""
    return _Replicated.apply(tensor, group.name) if tensor is not None and tensor.requires_grad else tensor
