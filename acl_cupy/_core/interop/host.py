"""NumPy arrays, and other libraries' arrays in host memory."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..device import Buffer, get_device
from ..specs import Array, Shape, Spec, array_at, packed_spec, row_major_strides
from . import foreign
from .context import Context, spec_of_bytes


class NumpyContext(Context):
    kind = "a NumPy array"
    on_host = True

    def __init__(self, ordinal: int) -> None:
        self.stream = get_device().stream(ordinal)
        self._scratch: list[Buffer] = []
        self._origin: object = None

    def accept(self, name: str, array: Any) -> Any:
        if type(array) is np.ndarray:
            return array
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError(f"{name} must be a plain array, but is a masked array, whose mask would be ignored")
        if isinstance(array, np.ndarray | np.generic):
            return np.asarray(array)
        if foreign.place_of(array) != foreign.HOST:
            raise self._refusal(name, array)
        self._origin = array
        try:
            return np.from_dlpack(array)
        except (BufferError, RuntimeError) as error:
            if hasattr(array, "__array__"):  # NumPy takes no bfloat16 through DLPack
                return np.asarray(array)
            raise TypeError(f"{name} cannot be read through DLPack: {error}") from error

    def dtype(self, array: Any) -> np.dtype:
        return array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")

    def view(self, array: Any, dtype: np.dtype | None = None, *, packed: bool = False) -> Array:
        return self._upload(array, self.dtype(array) if dtype is None else dtype, packed)

    def _upload(self, array: np.ndarray, dtype: np.dtype, packed: bool) -> Array:
        if packed or array.flags.c_contiguous:
            memory, first, strides = array, 0, packed_spec(array.shape, dtype).strides
        else:
            memory, first, strides = _least_memory(array)
        buffer = self.stream.temporary(memory.size * dtype.itemsize)
        self.stream.write(buffer.address, memory.astype(dtype, order="C", copy=False))
        return array_at(buffer.address + first * dtype.itemsize, dtype, array.shape, strides, buffer)

    def empty(self, spec: Spec) -> Array:
        buffer = self.stream.temporary(math.prod(spec.shape) * spec.dtype.itemsize)
        return Array(buffer.address, spec, buffer)

    def scratch(self, nbytes: int) -> int:
        self._scratch.append(self.stream.temporary(nbytes))
        return self._scratch[-1].address

    def scalar(self, value: float, dtype: np.dtype) -> Any:
        return np.asarray(value, dtype)

    def deliver(self, result: Array) -> Any:
        array = self.stream.read(result.address, result.shape, result.dtype)
        return foreign.like(self._origin, array, default=array if array.ndim else array[()])

    def deliver_to(self, out: Any, target: Array) -> Any:
        self._writable(out)[...] = self.stream.read(target.address, target.shape, target.dtype)
        return out

    def footprint(self, array: Any) -> Array:
        return Array(array.ctypes.data, spec_of_bytes(array.shape, array.strides, array.itemsize))

    def _writable(self, out: Any) -> Any:
        if isinstance(out, np.generic):
            raise TypeError("out must be an array, but is a NumPy scalar; h[i, j, ...] is a view of one element")
        if not (array := self.accept("out", out)).flags.writeable:
            raise ValueError("out must be writeable, but is read-only")
        return array


def _least_memory(array: np.ndarray) -> tuple[np.ndarray, int, Shape]:
    """The elements to upload for a strided array, the place of its first element among them, and its strides there."""
    distinct = array[tuple(slice(None if stride else 1) for stride in array.strides)]
    if not any(stride % array.itemsize for stride in array.strides):
        strides = tuple(stride // array.itemsize for stride in array.strides)
        reaches = [(length - 1) * stride for length, stride in zip(array.shape, strides, strict=True)]
        span = 1 + sum(map(abs, reaches))
        if span <= distinct.size:  # no gaps, as in a transpose or in overlapping windows
            rising = array[tuple(slice(None, None, -1 if stride < 0 else 1) for stride in strides)]
            elements = as_strided(rising.view((np.void, array.itemsize)), (span,), (array.itemsize,))
            return elements.view(array.dtype), -sum(reach for reach in reaches if reach < 0), strides
    dense = row_major_strides(distinct.shape)
    return distinct, 0, tuple(step if stride else 0 for step, stride in zip(dense, array.strides, strict=True))
