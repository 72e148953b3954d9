"""Lines up DTensors, so that an operator can run on each rank's shards. It is imported once a DTensor has arrived."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from ..interop import torch_compat
from .collectives import Group, gather

Axes = Sequence[int | None]  # for each axis of a tensor, which of the call's axes it is; None if it must stay whole

# Under 255 characters, which is all that an assertion on a GPU takes.
_MISPLACED = (
    "a DTensor must have one shape on all ranks, shards as torch.chunk cuts them, and a mesh whose ranks ascend; give "
    "from_local the whole shape and stride, or pass plain tensors, with group= for other shards of the vocabulary"
)


def broadcast_axes(*tensors: Any) -> list[Axes]:
    rank = max([tensor.ndim for tensor in tensors])
    return [list(range(rank - tensor.ndim, rank)) for tensor in tensors]


def _spread(mesh: Any, local: Any, placements: Any, shape: Sequence[int]) -> Any:
    strides = (*[math.prod([*shape[place + 1 :]]) for place in range(len(shape))],)
    return DTensor.from_local(local, mesh, placements, run_check=False, shape=torch.Size(shape), stride=strides)


def _without_partials(placements: Any) -> tuple[Any, ...]:
    return (*[Replicate() if each.is_partial() else each for each in placements],)


def _is_split(placement: Any) -> bool:
    """Also true of the strided shards that FSDP makes beside tensor parallelism, which are no `Shard`."""
    return not placement.is_replicate() and not placement.is_partial()


def _group(mesh: Any, dimension: int) -> Group:
    return Group(mesh.get_group(dimension).group_name, mesh.size(dimension))


def _extent(mesh: Any, dimensions: Sequence[int], size: int) -> tuple[int, int, int]:
    """This rank's start and size, and the widest shard's size, if each of these dimensions splits as `chunk` does."""
    first, widest = 0, size
    for dimension in dimensions:
        ranks = mesh.size(dimension)
        step, widest = -(-size // ranks), -(-widest // ranks)
        start = min(size, step * mesh.get_local_rank(dimension))
        first, size = first + start, min(step, size - start)
    return first, size, widest


def _follows_the_rule(tensor: Any) -> bool:
    """As far as this rank can see. PyTorch cuts by a rank's place in the mesh, but gathers by that in the group."""
    mesh, local = tensor.device_mesh, tensor.to_local()
    cuts = [(dimension, each) for dimension, each in enumerate(tensor.placements) if _is_split(each)]
    for dimension, placement in cuts:
        along = [(other, each) for other, each in cuts if each.dim == placement.dim]
        if mesh.get_coordinate()[dimension] != mesh.get_local_rank(dimension):
            return False
        if all([type(each) is Shard for _, each in along]):  # noqa: C419
            size = _extent(mesh, [other for other, _ in along], tensor.shape[placement.dim])[1]
            if local.shape[placement.dim] != size:
                return False
    return True


def _check_shards(tensors: dict[str, Any]) -> None:
    """Raises on all ranks unless the DTensors, of one mesh, are spread as their shapes and placements say.

    `from_local` takes every shard to be as large as its own, so only an exchange shows that the ranks disagree.
    """
    first = next(iter(tensors.values()))
    mesh, sizes = first.device_mesh, [size for tensor in tensors.values() for size in tensor.shape]
    if mesh.get_coordinate() is None:
        raise ValueError(f"this rank must be in the device mesh of {next(iter(tensors))}")
    split = {place for of in tensors.values() for place, each in enumerate(of.placements) if _is_split(each)}
    groups = [_group(mesh, dimension) for dimension in sorted(split) if mesh.size(dimension) > 1]
    if not groups:
        return
    digest = sum([size * (7919 ** (place + 1) % 1_048_573) for place, size in enumerate(sizes)])
    is_sound = all([_follows_the_rule(tensor) for tensor in tensors.values()])  # noqa: C419
    own = torch.full((), digest if is_sound else -1, dtype=torch.int64, device=first.device)
    agree = (gather(own, groups) == digest).all()
    if torch.compiler.is_compiling() or not agree.is_cpu or type(agree) is not torch.Tensor:
        torch_compat.assert_async(agree, _MISPLACED)  # reading it would wait
    elif not agree:
        seen = [f"{name} is {(*of.to_local().shape,)} of {(*of.shape,)}" for name, of in tensors.items()]
        raise ValueError(f"{_MISPLACED}. On this rank, {' and '.join(seen)}")


def _unnested(tensor: Any) -> Any:
    """With no uneven axis split twice. If the mesh has been flattened, PyTorch gathers such an axis out of order."""
    mesh, placements = tensor.device_mesh, [*tensor.placements]
    for dimension in range(mesh.ndim - 1, 0, -1):
        inner = placements[dimension]
        ranks = [mesh.size(other) for other, each in enumerate(placements) if each == inner]
        if type(inner) is Shard and len(ranks) > 1 and tensor.shape[inner.dim] % math.prod(ranks):
            placements[dimension] = Replicate()
            tensor = tensor.redistribute(mesh, (*placements,))
    return tensor


def _placed(tensor: Any, placements: Any) -> Any:
    if tensor.placements == placements:
        return tensor
    mesh, shape = tensor.device_mesh, tensor.shape
    if not tensor.is_complex():
        return _unnested(tensor).redistribute(mesh, placements)
    # Collectives take only real numbers.
    pairs = _spread(mesh, torch.view_as_real(tensor.to_local().resolve_conj()), tensor.placements, (*shape, 2))
    local = _placed(pairs, placements).to_local()
    return _spread(mesh, torch.view_as_complex(local.contiguous()), placements, shape)


# Each of these two is the other's derivative. With PyTorch's own conversions, second derivatives silently lose terms,
# and an uneven shard's gradient has wrong strides, to mend which a leaf would gather all of it. A compiled graph has
# no second derivatives, and takes PyTorch's.


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Any, placements: Any, of_gradient: Any) -> Any:
        final = of_gradient if tensor.placements == placements else _without_partials(tensor.placements)
        ctx.layout = tensor.device_mesh, tensor.shape, of_gradient, final, ()
        return _placed(tensor, placements).to_local()[...]

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        return _FromLocal.apply(gradient.contiguous(), *ctx.layout), None, None


class _FromLocal(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, local: Any, mesh: Any, shape: Sequence[int], placements: Any, final: Any, watched: Any
    ) -> Any:
        ctx.placements = placements
        ctx.save_for_backward(*[each for each in watched if not each.is_inference()])
        return _placed(_spread(mesh, local, placements, shape), final)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        _ = ctx.saved_tensors  # raises if one was changed in place, which its local tensor would not show
        return _ToLocal.apply(gradient, _without_partials(ctx.placements), ctx.placements), *[None] * 5


def _to_local(tensor: Any, placements: Any, of_gradient: Any) -> Any:
    if torch.compiler.is_compiling():
        return _placed(tensor, placements).to_local(grad_placements=of_gradient)
    return _ToLocal.apply(tensor, placements, of_gradient)


def _from_local(local: Any, mesh: Any, shape: Sequence[int], placements: Any, watched: Sequence[Any] = ()) -> Any:
    """The DTensor of these local tensors, with partial ones summed. Its backward pass needs `watched` unchanged."""
    final = _without_partials(placements)
    if torch.compiler.is_compiling():
        return _placed(_spread(mesh, local, placements, shape), final)
    return _FromLocal.apply(local, mesh, shape, placements, final, watched)


def gathered(name: str, parameter: Any, dtype: torch.dtype) -> Any:
    """A data-parallel parameter, whole and plain. Its gradient is averaged over the mesh, in the parameter's type."""
    mesh = parameter.device_mesh
    _check_shards({name: parameter})
    whole = _unnested(parameter).redistribute(
        mesh, (Replicate(),) * mesh.ndim, forward_dtype=dtype, backward_dtype=parameter.dtype
    )
    return whole.to_local(grad_placements=(Partial("avg"),) * mesh.ndim)


def splits_alike(first: Any, second: Any) -> bool:
    """Whether one dimension of the mesh shards both DTensors."""
    pairs = zip(first.placements, second.placements, strict=False)
    return any([_is_split(one) and _is_split(other) for one, other in pairs])  # noqa: C419


class Shards:
    """One call's operands, by name, each with its `Axes`. A plain tensor counts as replicated, and None stays None.

    Each dimension of the mesh splits one of the call's axes, or none: that of the first operand that is sharded there.
    Any operand that is placed otherwise is redistributed. `are_saved` says whether the backward pass reads them.
    """

    def __init__(self, operands: dict[str, tuple[Any, Axes]], *, are_saved: bool = True) -> None:
        spread = [(name, tensor, axes) for name, (tensor, axes) in operands.items() if isinstance(tensor, DTensor)]
        first_name, first, _ = spread[0]
        self.mesh = first.device_mesh
        self._watched = [tensor for _, tensor, _ in spread if are_saved]
        self.split: list[int | None] = [None] * self.mesh.ndim
        for name, tensor, axes in spread:
            if tensor.device_mesh != self.mesh:
                raise ValueError(f"{name} must be on the device mesh of {first_name}, but is on another")
            for dimension, placement in enumerate(tensor.placements):
                if self.split[dimension] is None and type(placement) is Shard and tensor.shape[placement.dim] != 1:
                    self.split[dimension] = axes[placement.dim]
        _check_shards({name: tensor for name, tensor, _ in spread})
        self.local: dict[str, Any] = {
            name: None if tensor is None else self._localize(tensor, axes) for name, (tensor, axes) in operands.items()
        }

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
            tensor = _from_local(tensor, self.mesh, tensor.shape, (Replicate(),) * self.mesh.ndim)
        return _to_local(tensor, *[self._placements(axes, tensor.shape, each) for each in (Replicate(), Partial())])

    def join(self, local: Any, axes: Axes, shape: Sequence[int], whole: int | None = None) -> Any:
        """Local results as a DTensor of that shape, summed over each split axis that they lack other than `whole`."""
        parts = zip(self.split, self._placements(axes, shape, Partial()), strict=True)
        placements = (*[Replicate() if axis == whole else part for axis, part in parts],)
        return _from_local(local, self.mesh, shape, placements, self._watched)

    def _dimensions(self, axis: int) -> list[int]:
        return [dimension for dimension, split in enumerate(self.split) if split == axis]

    def groups(self, axis: int) -> list[Group]:
        """The process groups that split the axis, outermost first."""
        return [_group(self.mesh, dimension) for dimension in self._dimensions(axis)]

    def extent(self, axis: int, size: int) -> tuple[int, int]:
        """Where this rank's shard of the axis starts, and the size of the widest shard."""
        first, _, widest = _extent(self.mesh, self._dimensions(axis), size)
        return first, widest
