"""CuPy arrays, and other libraries' arrays in CUDA memory."""

from __future__ import annotations

import math
import weakref
from typing import Any

import cupy
import numpy as np

from ..device import get_device, holding
from ..device.cuda import allocating
from ..specs import PACK_BYTES, Array, Shape, Spec, cached, new_record, row_major_strides
from . import foreign
from .context import Context, spec_of_bytes

_FAILED_ALLOCATION = MemoryError, OverflowError, cupy.cuda.runtime.CUDARuntimeError  # the last with the pool off
_BYTE = np.dtype(np.uint8)
_current_device, _current_stream, _alloc = cupy.cuda.runtime.getDevice, cupy.cuda.get_current_stream, cupy.cuda.alloc
_ndarray, _MemoryPointer = cupy.ndarray, cupy.cuda.MemoryPointer


def _as_cupy(name: str, array: Any) -> Any:
    """Shares a foreign array's memory. Both protocols order CuPy's current stream after the producer's work."""
    try:
        with cupy.cuda.Device(ordinal_of(array)):
            return cupy.from_dlpack(array) if hasattr(array, "__dlpack_device__") else cupy.asarray(array)
    except (BufferError, TypeError, ValueError) as error:
        raise TypeError(f"{name} cannot be shared with CuPy: {error}") from error


def ordinal_of(array: Any) -> int:
    if hasattr(array, "__dlpack_device__"):
        return int(array.__dlpack_device__()[1])
    location = get_device().locate(array.__cuda_array_interface__["data"][0])
    return location.ordinal if location else _current_device()  # an empty array may have no address


@cached
def _spec_of(dtype: np.dtype, shape: Shape, byte_strides: Shape, misalignment: int) -> tuple[Spec | None, bool]:
    """The spec, or None if the elements are not aligned, and whether they are C-contiguous."""
    size, packed = dtype.itemsize, row_major_strides(shape)
    is_packed = byte_strides == tuple([step * size for step in packed]) or 0 in shape
    if not is_packed and 1 in shape:
        axes = zip(shape, byte_strides, packed, strict=True)
        is_packed = all(length == 1 or stride == step * size for length, stride, step in axes)
    if misalignment % (size & -size) or not (is_packed or all(stride % size == 0 for stride in byte_strides)):
        return None, is_packed
    strides = packed if is_packed else tuple(stride // size for stride in byte_strides)
    return Spec(dtype, shape, strides, misalignment), is_packed


class CupyContext(Context):
    kind = "a CuPy array"
    on_host = False

    def __init__(self, ordinal: int) -> None:
        device: Any = get_device()
        ptr = _current_stream(ordinal).ptr
        self.stream = device.stream(ordinal, ptr, _current_stream) if ptr else device.default_streams[ordinal]
        self._is_capturing = ptr and self.stream.is_capturing()
        self._has_peers = not device.is_alone
        self._is_elsewhere = self._has_peers and ordinal != _current_device()
        self._temporaries: list[object] = []
        self._foreign: tuple[Any, ...] = ()  # each such operand, after the array that shares its memory
        if holding.held and not self._is_capturing:
            holding.release_finished()

    def accept(self, name: str, array: Any) -> Any:
        if not isinstance(array, _ndarray):
            if foreign.place_of(array) != foreign.CUDA:
                raise self._refusal(name, array)
            origin, array = array, _as_cupy(name, array)
            self._foreign += array, origin
        if self._has_peers and array.data.device_id != self.stream.ordinal:
            expected, found = self.stream.ordinal, array.data.device_id
            raise ValueError(f"{name} must be on GPU {expected} like the other operands, not GPU {found}")
        return array

    def view(self, array: Any, dtype: np.dtype | None = None, packed: bool = False) -> Array:
        address = array.data.ptr
        spec, is_packed = _spec_of(array.dtype, array.shape, array.strides, address % PACK_BYTES)
        if spec is None:
            as_bytes = cupy.ndarray((*array.shape, array.itemsize), _BYTE, array.data, (*array.strides, 1))
            return self.view(cupy.ndarray(array.shape, array.dtype, self._temporary(as_bytes.copy).data), dtype)
        if dtype is not None and dtype != spec.dtype:
            return self.view(self._temporary(array.astype, dtype, "C"))
        if packed and not is_packed:
            return self.view(self._temporary(array.copy))
        return new_record(Array, (address, spec, array))

    def _memory(self, nbytes: int) -> Any:
        try:
            if not self._is_elsewhere:
                return _alloc(nbytes)
        except _FAILED_ALLOCATION:
            pass
        return self._allocating(_alloc, nbytes)

    def _allocating(self, function: Any, *arguments: Any) -> Any:
        return allocating(self.stream.ordinal, f"memory on GPU {self.stream.ordinal}", function, *arguments)

    def _temporary(self, function: Any, *arguments: Any) -> Any:
        made = self._allocating(function, *arguments)
        self._temporaries.append(made)
        return made

    def empty(self, spec: Spec) -> Array:
        """Only memory. `deliver` makes the CuPy array, so a step's own arrays need none."""
        dtype, shape, _, _ = spec
        memory = self._memory(dtype.itemsize * (shape[0] if len(shape) == 1 else math.prod(shape)))
        if self._is_capturing:
            self._temporaries.append(memory)  # the caller may keep only some of a call's results
        return new_record(Array, (memory.ptr, spec, memory))

    def scratch(self, nbytes: int) -> int:
        self._temporaries.append(memory := self._memory(nbytes or 1))
        return memory.ptr

    def scalar(self, value: float, dtype: np.dtype) -> Any:
        return self._temporary(cupy.full, (), value, dtype)

    def deliver(self, result: Array) -> Any:
        _, spec, owner = result
        array = _ndarray(spec.shape, spec.dtype, owner) if type(owner) is _MemoryPointer else owner
        if not (self._is_capturing or self._foreign):
            return array
        self._hold_memory(array)
        return foreign.like(self._foreign[-1], array, default=array) if self._foreign else array

    def deliver_to(self, out: Any, target: Array) -> Any:
        if self._is_capturing or self._foreign:
            array = target.owner
            self._hold_memory(array if array.base is None else array.base)  # the caller may drop a view at once
        return out

    def footprint(self, array: Any) -> Array:
        return new_record(Array, (array.data.ptr, spec_of_bytes(array.shape, array.strides, array.itemsize), array))

    def _hold_memory(self, result: Any) -> None:
        if self._is_capturing:
            # Each replay uses this memory again, so no pool may hand it out while the result is in use.
            weakref.finalize(result, [*self._temporaries, *self._foreign].clear)
        else:  # another library's pool knows nothing of CuPy's stream
            holding.hold(self.stream, self._foreign)
