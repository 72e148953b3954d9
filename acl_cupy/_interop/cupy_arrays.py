"""CuPy arrays, and other libraries' arrays in CUDA memory."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import cupy
import numpy as np

from .._device import get_device
from .._ops.plan import Array, Spec, array_at, packed_spec
from . import foreign
from .context import Context

_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation, which CuPy lets through when its pool is off
_BYTE = np.dtype(np.uint8)
_current_device, _current_stream = cupy.cuda.runtime.getDevice, cupy.cuda.get_current_stream
_array = functools.partial(tuple.__new__, Array)  # skips the constructor that `NamedTuple` writes in Python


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


class CupyContext(Context):
    kind = "a CuPy array"
    on_host = False
    _origin: object = None

    def __init__(self, ordinal: int) -> None:
        self.stream = get_device().stream(ordinal, _current_stream(ordinal).ptr)
        self._is_capturing = self.stream.is_capturing()
        self._is_elsewhere = ordinal != _current_device()
        self._temporaries: list[object] = []

    def accept(self, name: str, array: Any) -> Any:
        if not isinstance(array, cupy.ndarray):
            if foreign.place_of(array) != foreign.CUDA:
                raise self._refusal(name, array)
            self._origin, array = array, _as_cupy(name, array)
        if array.data.device_id != self.stream.ordinal:
            expected, found = self.stream.ordinal, array.data.device_id
            raise ValueError(f"{name} must be on GPU {expected} like the other operands, not GPU {found}")
        return array

    def view(self, array: Any, dtype: np.dtype | None = None, *, packed: bool = False) -> Array:
        size, address, strides = array.itemsize, array.data.ptr, array.strides
        if strides == (size,) and dtype is None and not address % size:  # the commonest operand, at half the cost
            return array_at(address, array.dtype, array.shape, (1,), array)
        if address % (size & -size) or not (array.flags.c_contiguous or all(s % size == 0 for s in strides)):
            as_bytes = cupy.ndarray((*array.shape, size), _BYTE, array.data, (*strides, 1))
            aligned = cupy.ndarray(array.shape, array.dtype, self._temporary(as_bytes.copy).data)
            return self.view(aligned, dtype)
        if dtype is not None and dtype != array.dtype:
            return self.view(self._temporary(array.astype, dtype, "C"))
        if array.flags.c_contiguous:
            return array_at(address, array.dtype, array.shape, packed_spec(array.shape, array.dtype).strides, array)
        if packed:
            return self.view(self._temporary(array.copy))
        return array_at(address, array.dtype, array.shape, tuple([stride // size for stride in strides]), array)

    def _allocating(self, function: Any, *arguments: Any) -> Any:
        try:
            if not self._is_elsewhere:
                return function(*arguments)
            with cupy.cuda.Device(self.stream.ordinal):
                return function(*arguments)
        except cupy.cuda.runtime.CUDARuntimeError as error:
            if error.status == _OUT_OF_MEMORY:
                raise MemoryError(f"GPU {self.stream.ordinal} is out of memory") from error
            raise

    def _temporary(self, function: Any, *arguments: Any) -> Any:
        made = self._allocating(function, *arguments)
        self._temporaries.append(made)
        return made

    def empty(self, spec: Spec) -> Array:
        array = self._allocating(cupy.ndarray, spec.shape, spec.dtype)
        if self._is_capturing:
            self._temporaries.append(array.data)  # the caller may keep only some of a call's results
        return _array((array.data.ptr, spec, array))

    def scratch(self, nbytes: int) -> int:
        return self._temporary(cupy.cuda.alloc, nbytes or 1).ptr

    def scalar(self, value: float, dtype: np.dtype) -> Any:
        return self._temporary(cupy.full, (), value, dtype)

    def deliver(self, result: Array) -> Any:
        array = result.owner
        if self._is_capturing:
            # Each replay uses the temporaries again, so the pool must not hand them out while the result is in use.
            weakref.finalize(array, self._temporaries.copy().clear)
        return array if self._origin is None else foreign.like(self._origin, array, default=array)
