"""The index arrays that a plan hands out."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from ..._device.locking import LOCK
from ..._interop.tracing import imported, is_tensor, may_be_compiling
from ..._ops.plan import Array
from .structure import Structure

_MOST_KEPT = 4


class Copies:
    """Gives a copy of one array at each call, with no wait.

    A caller may take a copy's address, or capture work on it, and drop the copy. So its memory stays here, and serves
    again once no array uses it. The first is filled beforehand, so that any stream may read it.
    """

    def __init__(self, structure: Structure, array: Array, dtype: np.dtype | None = None) -> None:
        self._home, self._ordinal = structure.home, structure.ordinal
        self._original = structure.shown(array, dtype)
        self._kept, self._captured = [_memory_of(structure.shown(array, dtype))], list[Any]()

    def __call__(self) -> Any:
        original = self._original
        if _is_traced(original):
            return original.clone() if is_tensor(original) else original.copy()
        is_capturing = not self._home.on_host and self._home(self._ordinal).stream.is_capturing()
        with LOCK:
            place = next((place for place in range(len(self._kept)) if _is_idle(self._kept, place, original)), None)
            copy = _array_like(original, None if place is None else self._kept.pop(place))
            if is_capturing:  # each replay writes it
                self._captured.append(_memory_of(copy))
            elif len(self._kept) < _MOST_KEPT:
                self._kept.insert(place or 0, _memory_of(copy))
        if is_tensor(copy) or self._home.on_host:
            copy[...] = original
        else:
            self._home(self._ordinal).stream.copy(copy.data.ptr, original.data.ptr, original.nbytes)
        return copy


def _is_traced(original: Any) -> bool:
    if not is_tensor(original):
        return may_be_compiling() and imported.torch.compiler.is_compiling()
    from ..._interop.torch_compat import is_transforming

    return imported.torch.compiler.is_compiling() or is_transforming()


def _memory_of(array: Any) -> Any:
    """The object that every view of a new array keeps alive."""
    if is_tensor(array):
        return array.untyped_storage()
    return array if isinstance(array, np.ndarray) else array.data.mem


def _is_idle(kept: list[Any], place: int, original: Any) -> bool:
    """Whether only the list refers to that memory, and no user has resized or retyped it."""
    if is_tensor(original):
        from ..._interop.torch_compat import has_tensors

        return not has_tensors(kept[place]) and kept[place].nbytes() == original.nbytes
    if sys.getrefcount(kept[place]) > 2:  # the list's reference, and the argument's
        return False
    memory = kept[place]
    return not isinstance(memory, np.ndarray) or (
        memory.flags.writeable and (memory.dtype, memory.shape) == (original.dtype, original.shape)
    )


def _array_like(original: Any, memory: Any) -> Any:
    """An unfilled array on that memory, or on new memory for None."""
    if is_tensor(original):
        return original.new_empty(original.shape) if memory is None else original.new_empty(0).set_(memory)
    if isinstance(original, np.ndarray):
        return np.empty_like(original) if memory is None else memory
    cupy = imported.cupy
    with original.device:
        return cupy.ndarray(original.shape, original.dtype, memory and cupy.cuda.MemoryPointer(memory, 0))
