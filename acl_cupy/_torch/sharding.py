"""Lines up DTensors, so that an operator can run on each rank's shards. It is imported once a DTensor has arrived."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from .collectives import Group

Axes = Sequence[int | None]  # for each axis of a tensor, which of the call's axes it is; None if it must stay whole


def broadcast_axes(*tensors: Any) -> list[Axes]:
    rank = max([tensor.ndim for tensor in tensors])
    return [list(range(rank - tensor.ndim, rank)) for tensor in tensors]


def _spread(mesh: Any, local: Any, placements: Any, shape: Sequence[int]) -> Any:
    strides = (*[math.prod([*shape[place + 1 :]]) for place in range(len(shape))],)
    return DTensor.from_local(local, mesh, placements, run_check=False, shape=torch.Size(shape), stride=strides)


class _ToLocal(torch.autograd.Function):
    """`to_local` gives an uneven shard's gradient wrong strides, to mend which a leaf would gather all of it."""

    @staticmethod
    def forward(ctx: Any, tensor: Any, gradient_placements: Any) -> Any:
        ctx.mesh, ctx.placements, ctx.shape = tensor.device_mesh, gradient_placements, tensor.shape
        return tensor.to_local()[...]

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, None]:
        return _spread(ctx.mesh, gradient.contiguous(), ctx.placements, ctx.shape), None


class Shards:
    """One call's operands, by name, each with its `Axes`. A plain tensor counts as replicated, and None stays None.

    Each dimension of the mesh splits one of the call's axes, or none: that of the first operand that is sharded there.
    Any operand that is placed otherwise is redistributed.
    """

    def __init__(self, operands: dict[str, tuple[Any, Axes]]) -> None:
        spread = [(name, tensor, axes) for name, (tensor, axes) in operands.items() if isinstance(tensor, DTensor)]
        first_name, self.mesh = spread[0][0], spread[0][1].device_mesh
        self.split: list[int | None] = [None] * self.mesh.ndim
        for name, tensor, axes in spread:
            if tensor.device_mesh != self.mesh:
                raise ValueError(f"{name} must be on the device mesh of {first_name}, but is on another")
            for dimension, placement in enumerate(tensor.placements):
                if self.split[dimension] is None and type(placement) is Shard and tensor.shape[placement.dim] != 1:
                    self.split[dimension] = axes[placement.dim]
        self.local: list[Any] = [
            None if tensor is None else self._localize(tensor, axes) for tensor, axes in operands.values()
        ]

    def _placements(self, axes: Axes, shape: Sequence[int], lacking: Any) -> tuple[Any, ...]:
        """`lacking` is for a dimension of the mesh that splits an axis along which this tensor is constant."""
        places = {axis: place for place, axis in enumerate(axes) if axis is not None and shape[place] != 1}
        return (
            *[
                Replicate() if axis is None else Shard(places[axis]) if axis in places else lacking
                for axis in self.split
            ],
        )

    def _localize(self, tensor: Any, axes: Axes) -> Any:
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, self.mesh, [Replicate()] * self.mesh.ndim, run_check=False)
        placements = self._placements(axes, tensor.shape, Replicate())
        if tensor.placements != placements:
            tensor = tensor.redistribute(self.mesh, placements)
        of_gradient = self._placements(axes, tensor.shape, Partial())
        if torch.compiler.is_compiling():
            return tensor.to_local(grad_placements=of_gradient)
        return _ToLocal.apply(tensor, of_gradient)

    def join(self, local: Any, axes: Axes, shape: Sequence[int], whole: int | None = None) -> Any:
        """Local results as a DTensor of that shape, summed over each split axis that they lack other than `whole`."""
        final = self._placements(axes, shape, Replicate())
        parts = zip(self.split, final, self._placements(axes, shape, Partial()), strict=True)
        placements = (*[merged if axis == whole else part for axis, merged, part in parts],)
        if placements == final:
            return _spread(self.mesh, local, final, shape)
        if not local.is_complex():
            return _spread(self.mesh, local, placements, shape).redistribute(self.mesh, final)
        pairs = _spread(
            self.mesh, torch.view_as_real(local), placements, (*shape, 2)
        )  # collectives add only real numbers
        return _spread(self.mesh, torch.view_as_complex(pairs.redistribute(self.mesh, final).to_local()), final, shape)

    def groups(self, axis: int) -> list[Group]:
        """The process groups that split the axis, outermost first."""
        return [
            Group(self.mesh.get_group(dimension).group_name, self.mesh.size(dimension))
            for dimension, split in enumerate(self.split)
            if split == axis
        ]

    def extent(self, axis: int, size: int) -> tuple[int, int]:
        """Where this rank's shard of the axis starts, and the size of the widest shard. DTensor splits as `chunk`."""
        first, widest = 0, size
        for dimension, split in enumerate(self.split):
            if split == axis:
                ranks = self.mesh.size(dimension)
                step, widest = -(-size // ranks), -(-widest // ranks)
                start = min(size, step * self.mesh.get_local_rank(dimension))
                first, size = first + start, min(step, size - start)
        return first, widest
