"""Keeps tensors for the backward pass, so that it reads what the forward pass did or says that it cannot.

Autograd notices when an ordinary tensor is changed in place. One made under `torch.inference_mode` has no version to
check. So a small one is copied, and a large one is kept where it is, with checksums of its contents.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ..interop import context_for, torch_compat
from ..products import sum_products
from ..specs import packed_spec

MOST_COPIED_BYTES = 2**22
_ROW = 4096  # numbers to a checksum, in a contiguous tensor
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_CHANGED = "a tensor that was made under torch.inference_mode() has been modified since the forward pass saved it"


class _Memory:
    """At a graph break, compiled autograd would replace a bare weak reference with what it refers to."""

    __slots__ = ("storage",)

    def __init__(self, storage: Any) -> None:
        self.storage = weakref.ref(storage)


_PLAIN_VALUES = frozenset({type(None), bool, int, float, str, torch.dtype, _Memory})

# A container's type, its other items, and the places where it lacks a tensor (None) or a container of some (a Hollow).
Hollow = tuple[Any, list[Any], dict[int, Any]]


def save_record(ctx: Any, record: tuple[Any, ...]) -> None:
    """Saves the tensors of a record, and of the records and lists in it. `ctx.record` keeps the rest."""
    tensors: list[Any] = []
    ctx.record = _without_tensors(record, tensors)
    save_tensors(ctx, *tensors)


def _without_tensors(container: Any, tensors: list[Any]) -> Hollow:
    """Moves them to `tensors`."""
    items = [*container]
    holes: dict[int, Any] = {}
    for place, each in enumerate(container):
        if type(each) in _PLAIN_VALUES:  # far cheaper than asking whether it is a tensor
            continue
        if isinstance(each, torch.Tensor):
            tensors.append(each)
            items[place] = holes[place] = None
        elif isinstance(each, (list, tuple)) and not _PLAIN_VALUES.issuperset(map(type, each)):
            items[place], holes[place] = None, _without_tensors(each, tensors)
    return type(container), items, holes


def with_tensors(hollow: Hollow, tensors: Iterator[Any]) -> Any:
    """The record that was saved, from `ctx.record` and the saved tensors."""
    kind, items, holes = hollow
    items = [*items]
    for place, inner in holes.items():
        items[place] = next(tensors) if inner is None else with_tensors(inner, tensors)
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def save_tensors(ctx: Any, *tensors: Any) -> None:
    """`ctx.save_for_backward`, which also takes tensors made under `torch.inference_mode`."""
    kept = [*tensors]
    for place, tensor in enumerate(tensors):
        if tensor is not None and tensor.is_inference():
            own = _without_broadcast(tensor)
            if hasattr(ctx, "checksums") and _is_worth_sharing(own):  # only a registered operator's node checks them
                kept[place] = own.new_empty(0).set_(
                    own.untyped_storage(), own.storage_offset(), tensor.shape, tensor.stride()
                )
                ctx.checksums += ((place, memory_of(own), _checksums(own)),)
            else:
                kept[place] = own.clone() if own is tensor else own.clone().expand(tensor.shape)
    ctx.save_for_backward(*kept)


def checked(tensors: Sequence[Any], checksums: Any, gradients: Sequence[Any]) -> tuple[tuple[Any, ...], list[Any]]:
    """The saved tensors and the upstream gradients. A change raises, or gives NaN on a GPU so as not to wait."""
    tensors, gradients = [*tensors], [*gradients]
    for place, memory, earlier in checksums:
        if not lies_in(tensors[place], memory):  # a hook has copied it
            continue
        is_changed = (_checksums(_without_broadcast(tensors[place])) != earlier).any()
        if not is_changed.is_cpu:
            gradients = [None if each is None else each.masked_fill(is_changed, math.nan) for each in gradients]
        elif is_changed:
            raise RuntimeError(f"{_CHANGED}; pass a clone() of it, or run the backward pass first")
        if torch.is_grad_enabled():  # the next derivative's graph would keep it unchecked
            tensors[place] = tensors[place].clone()
    return (*tensors,), gradients


def memory_of(tensor: Any) -> _Memory | None:
    """For `lies_in`. It does not keep the memory alive."""
    is_real = type(tensor) in (torch.Tensor, torch.nn.Parameter) and torch_compat.has_storage(tensor)
    return _Memory(tensor.untyped_storage()) if is_real else None


def lies_in(tensor: Any, memory: _Memory | None) -> bool:
    """Whether a saved tensor came back as it was, and not from a hook, a recomputation or a tracer."""
    return memory is not None and torch_compat.has_storage(tensor) and memory.storage() is tensor.untyped_storage()


def _without_broadcast(tensor: Any) -> Any:
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or 0 not in tensor.stride():
        return tensor
    return tensor[(*[slice(None if stride else 1) for stride in tensor.stride()],)]


def _is_worth_sharing(tensor: Any) -> bool:
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or tensor.is_meta:
        return False
    return tensor.nbytes > MOST_COPIED_BYTES and not (tensor.is_conj() or tensor.is_neg() or torch_compat.is_watched())


def _checksums(tensor: Any) -> Any:
    """Exact sums of the numbers' bits, from one read. Each is weighted by its place, so a reordering shows too."""
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    # Whole 64-bit numbers would wrap around, and hide an even number of changed signs.
    bits = real.unsqueeze(-1).view(_BITS[min(real.itemsize, 4)])
    bits = bits.permute(sorted(range(bits.ndim), key=bits.stride, reverse=True))
    if bits.is_contiguous():
        flat = bits.view(-1)
        parts = [flat.unfold(0, _ROW, _ROW), flat[-_ROW:]]
    else:
        parts = [bits.movedim(bits.shape.index(max(bits.shape)), -1)]
    places = torch.arange(1, parts[0].shape[-1] + 1, device=bits.device)
    weights = ((places * 48271 % 65521) ** 3 % 65521 * 2 + 1).to(bits.dtype)  # odd, so that none is cut to 0
    return torch.cat([_weighted_sums(part, weights).reshape(-1) for part in parts])


def _weighted_sums(rows: Any, weights: Any) -> Any:
    context = context_for("tensor", rows)
    x, y = context.view(rows), context.view(weights)
    sums = packed_spec(x.shape[:-1], np.dtype(np.int64))
    program = sum_products(context.stream.card, x.shape, x.spec, y.spec, sums, (False, False, False))
    return context.deliver(context.execute(program, x.address, y.address)[0])
