"""How arrays are described. A call looks its program up by its operands' specs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from .device.declarations import constant

Shape = tuple[int, ...]

PACK_BYTES = constant("PACK_BYTES", 16)  # the widest load or store
_MOST_BYTES = 2**56  # far past any memory, and short of where the libraries' own size arithmetic wraps

_Function = TypeVar("_Function", bound=Callable[..., Any])


def cached(function: _Function) -> _Function:
    """For a pure function of cards, specs and options."""
    return cast(_Function, functools.lru_cache(maxsize=1024)(function))


class Spec(NamedTuple):
    """All that a program may know of an array. Strides count elements, and may be 0 or negative."""

    dtype: np.dtype
    shape: Shape
    strides: Shape
    misalignment: int = 0  # the address modulo PACK_BYTES

    @property
    def nbytes(self) -> int:
        """If it is packed."""
        return math.prod(self.shape) * self.dtype.itemsize


class Array(NamedTuple):
    """An array in device memory. `address` is that of element [0, ..., 0], and is aligned for the type."""

    address: int
    spec: Spec
    owner: Any = None  # keeps the memory alive

    @property
    def dtype(self) -> np.dtype:
        return self.spec.dtype

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def strides(self) -> Shape:
        return self.spec.strides


new_record = tuple.__new__  # skips the constructor that `NamedTuple` writes in Python, at half the cost


def array_at(address: int, dtype: np.dtype, shape: Shape, strides: Shape, owner: Any = None) -> Array:
    return new_record(Array, (address, new_record(Spec, (dtype, shape, strides, address % PACK_BYTES)), owner))


def row_major_strides(shape: Shape) -> Shape:
    return (1,) if len(shape) == 1 else tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


@cached
def packed_spec(shape: Shape, dtype: np.dtype) -> Spec:
    """The spec of a new array. Refuses one that no memory could hold."""
    if (nbytes := math.prod(shape) * dtype.itemsize) > _MOST_BYTES:
        raise MemoryError(f"cannot allocate {nbytes} bytes for an array of shape {shape}")
    return Spec(dtype, shape, row_major_strides(shape))
