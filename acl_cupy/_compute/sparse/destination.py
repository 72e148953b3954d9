"""Where a plan's values go: a new array, or the caller's `out`."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from ..._interop import Context, is_tensor
from ..._ops.plan import packed_spec
from .operand import accept_vector


def _elements(array: Any) -> tuple[int, int, int, int]:
    """A vector's lowest address, the bytes between its elements, their number and their size."""
    if is_tensor(array):
        first, step = array.data_ptr(), array.stride(0) * array.itemsize
    else:
        first, step = array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr, array.strides[0]
    count = array.shape[0]
    return first + min(step * (count - 1), 0), abs(step), count, array.itemsize


def _may_overlap(x: Any, y: Any) -> bool:
    (low_x, step_x, count_x, size_x), (low_y, step_y, count_y, size_y) = _elements(x), _elements(y)
    if not (count_x and count_y):
        return False
    if low_x + step_x * (count_x - 1) + size_x <= low_y or low_y + step_y * (count_y - 1) + size_y <= low_x:
        return False
    interleaved = step_x == step_y > 0 and size_x <= (low_y - low_x) % step_x <= step_x - size_y
    return not interleaved


class Destination:
    def __init__(self, context: Context, out: Any, count: int, dtype: np.dtype, inputs: dict[str, Any]) -> None:
        self._context, self._out = context, out
        if out is None:
            self.view = context.empty(packed_spec((count,), dtype))
            return
        self._accepted = array = accept_vector(context, "out", out, count, "one value for each entry of the result")
        if context.dtype(array) != dtype:
            raise TypeError(f"out must have the result's type {dtype}, but its type is {array.dtype}")
        if isinstance(array, np.ndarray) and not array.flags.writeable:
            raise ValueError("out must be writeable, but is read-only")
        if count > 1 and _elements(array)[1] < dtype.itemsize:
            raise ValueError("out must have a place of its own for each value, but is a broadcast view")
        for name, values in inputs.items():
            if _may_overlap(array, values):
                raise ValueError(f"out must not share memory with {name}, but does")
        self.view = context.empty(packed_spec((count,), dtype)) if context.on_host else context.view(array)
        if not context.on_host and self.view.owner is not array:
            raise ValueError("out must be aligned, and not lazily conjugated or negated")

    def deliver(self) -> Any:
        if self._out is None:
            return self._context.deliver(self.view)
        if self._context.on_host:
            self._accepted[...] = self._context.deliver(self.view)
        elif is_tensor(self._out):
            sys.modules["torch"].autograd.graph.increment_version(self._out)  # so that autograd sees the change
        return self._out
