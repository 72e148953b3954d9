"""What every sparse plan keeps on the device, and how it shows its result's pattern."""

from __future__ import annotations

import itertools
import math
import secrets
import weakref
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from ..._core.device import get_device
from ..._core.interop import Context, context_for, is_tensor
from ..._core.interop.context import type_name
from ..._core.specs import Array, Spec, packed_spec
from ..libraries.family import Order
from ..libraries.lookup import family_named
from ..operands import Operands, copy_indices, copy_of

_structures: weakref.WeakValueDictionary[int, Structure] = weakref.WeakValueDictionary()


class Structure(ABC):
    """It never changes once it is made. Its memory is unpooled, so any stream may use it."""

    layout: str  # of the result
    order: Order
    pointers: Array
    indices: Array

    def __init__(self, operands: Operands) -> None:
        self.home, self.ordinal = type(operands.context), operands.context.stream.ordinal
        self.flavour, self.index_dtype = operands.family.flavour, operands.index_dtype
        self.shape = operands.matrices[0].spec.shape
        self.layouts = tuple(matrix.spec.layout for matrix in operands.matrices)
        self.stored = tuple(matrix.spec.entries for matrix in operands.matrices)
        # Random, so that a program exported from another process finds no plan, rather than the wrong one.
        self.key = secrets.randbits(62)
        _structures[self.key] = self

    @abstractmethod
    def places(self, term: int) -> np.ndarray:
        """For each of an operand's stored entries, the result's entry that it goes to."""

    def keep_pattern(self, context: Context, pointers: Array, indices: Array) -> None:
        dtype = np.promote_types(pointers.dtype, self.index_dtype)
        self.entries = indices.shape[0]
        self.pointers, self.indices = keep(context, pointers, dtype), keep(context, indices, dtype)

    def context_for(self, name: str, values: Any) -> Context:
        """For work that reads the structure, which a graph that captures that work keeps alive."""
        context = context_for(name, values)
        if context.stream.ordinal != self.ordinal:
            if not context.on_host:
                found = context.stream.ordinal
                raise ValueError(f"{name} must be on GPU {self.ordinal} like the plan, not GPU {found}")
            context = type(context)(self.ordinal)
        context.stream.keep_if_captured(self)
        return context

    def empty_gpu_tensor(self) -> Any:
        """One with the index arrays' type and device, if the operands were PyTorch's on a GPU. Otherwise None."""
        if self.home.on_host:
            return None
        context = self.home(self.ordinal)
        empty = context.deliver(context.empty(packed_spec((0,), self.indices.dtype)))
        return empty if is_tensor(empty) else None

    def copy_of(self, name: str) -> Any:
        """The index array of that name in the operands' library, in the order of its current stream."""
        context = self.home(self.ordinal)
        context.stream.keep_if_captured(self)
        return self._copy(context, getattr(self, name))

    def _copy(self, context: Context, array: Array) -> Any:
        copy = context.deliver(copy_of(context, array, self.indices.dtype))
        if not is_tensor(copy):  # each replay writes it, and only PyTorch's pool keeps a graph's memory for it
            context.stream.keep_if_captured(copy)
        return copy

    def matrix(self, values: Any) -> Any:
        """A matrix of the values' library, on those very values and on new index arrays."""
        context = self.context_for("values", values)
        values, library = context.accept("values", values), _library_of(values)
        features = tuple(values.shape[1:]) if library == "PyTorch" else ()
        if tuple(values.shape) != (self.entries, *features):
            shape = (*values.shape,)
            advice = _axis_advice(shape, self.entries) if features else ""
            raise ValueError(f"values must have shape ({self.entries},), the plan's nnz, but has shape {shape}{advice}")
        arrays = self._copy(context, self.pointers), self._copy(context, self.indices), values
        return family_named(library, self.flavour).build(self.layout, (*self.shape, *features), arrays, self.order)

    def read(self, array: Array) -> np.ndarray:
        return get_device().stream(self.ordinal).read(array.address, array.shape, array.dtype)


def structure_by_key(key: int) -> Any:
    if (structure := _structures.get(key)) is None:
        raise RuntimeError("this program applies a sparse plan that has been freed, or that another process made")
    return structure


def unpooled(context: Context, spec: Spec) -> Array:
    buffer = context.allocate(spec.nbytes)
    return Array(buffer.address, spec, buffer)


def keep(context: Context, array: Array, dtype: np.dtype | None = None) -> Array:
    """A copy of a vector of integers, in memory that a plan can keep."""
    kept = unpooled(context, packed_spec(array.shape, dtype or array.dtype))
    copy_indices(context, array, kept)
    return kept


def view_values(context: Context, array: Any) -> Array:
    """Several axes of features become one, which takes a copy unless they are packed."""
    return context.view(array, packed=array.ndim > 2)


def as_table(name: str, spec: Spec) -> Spec:
    """Values of shape (nnz, *features) as kernels take them: with no axis of features, or one."""
    if len(spec.shape) <= 2:
        return spec
    axes = [(size, stride) for size, stride in zip(spec.shape[1:], spec.strides[1:], strict=True) if size > 1]
    if any(outer != size * inner for (_, outer), (size, inner) in itertools.pairwise(axes)):
        raise ValueError(f"{name} must have evenly spaced features, but has strides {spec.strides} in elements")
    shape, strides = (spec.shape[0], math.prod(spec.shape[1:])), (spec.strides[0], axes[-1][1] if axes else 1)
    return spec._replace(shape=shape, strides=strides)


def check_length(name: str, spec: Spec, stored: int, operand: str) -> None:
    if spec.shape[:1] != (stored,):
        shapes = f"({stored},) or ({stored}, *features)" if len(spec.shape) > 1 else f"({stored},)"
        raise ValueError(
            f"{name} must have shape {shapes}, one value for each stored entry of {operand}, "
            f"but has shape {spec.shape}{_axis_advice(spec.shape, stored)}"
        )


def _axis_advice(shape: tuple[int, ...], entries: int) -> str:
    if entries not in shape[1:]:
        return ""
    return f"; the entries come first, so pass moveaxis(values, {shape.index(entries)}, 0)"


def _library_of(values: Any) -> str:
    if is_tensor(values):
        return "PyTorch"
    library = {"numpy": "SciPy", "cupy": "CuPy"}.get(type(values).__module__.partition(".")[0])
    if library is None:
        raise TypeError(f"values must be a NumPy, CuPy or PyTorch array, but its type is {type_name(values)}")
    return library
