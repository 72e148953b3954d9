"""Describes a call's sparse operands, checks what they hold, and hands its results over."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._core.interop import Context, context_for, is_tensor
from .._core.sizes import INT32_MAX
from .._core.specs import Array, Shape, Spec, cached, new_record, packed_spec
from .kernels import contents, permute
from .kernels.csr import INT32, INT64, Sparse, SparseSpec, vector
from .libraries.family import Family
from .libraries.lookup import family_of


class Operands(NamedTuple):
    """One call's matrices, which are of one library and shape."""

    family: Family
    context: Context
    names: tuple[str, ...]
    matrices: list[Sparse]
    index_dtype: np.dtype  # of the result: int64 if any operand's indices are that wide

    def search(self, term: int) -> contents.Search:
        """Queues a check of an operand's indices."""
        return contents.search(self.context.stream, self.matrices[term], self.context.scratch(contents.SCRATCH_BYTES))

    def verdict(self, term: int, search: contents.Search) -> bool:
        """After a wait: raises if an index is out of place, and says whether the operand is canonical."""
        fault, layout = search.fault(), self.matrices[term].spec.layout
        if fault is None or fault.is_disorder:
            return fault is None and layout != "coo"
        names = array_names(self.family, self.names[term], layout)
        raise ValueError(f"{names.second if fault.array == 'indices' else names.first}[{fault.position}] {fault.rule}")

    def check_contents(self) -> list[bool]:
        """Waits, and gives each operand's verdict."""
        searches = [self.search(term) for term in range(len(self.matrices))]
        self.context.stream.synchronize()
        return [self.verdict(term, search) for term, search in enumerate(searches)]

    def require_waiting(self) -> None:
        if self.context.stream.is_capturing():
            raise ValueError(
                "this call waits for the device, which a capturing stream cannot do: "
                "make a plan before the capture, and apply that"
            )


class Counted(NamedTuple):
    """A result whose size the device has counted. The indices and the payload may have room to spare."""

    entries: int
    pointers: Array
    indices: Array
    payload: Array  # the values, or what a plan keeps in their place

    def delivered(self, context: Context) -> tuple[Any, Any, Any]:
        """The three arrays as the caller's kind."""
        entries, pointers, indices, values = self
        if indices.spec.shape[0] == entries:
            return context.deliver(pointers), context.deliver(indices), context.deliver(values)
        return (
            context.deliver(pointers),
            context.deliver_start(indices, vector(entries, indices.spec.dtype)),
            context.deliver_start(values, vector(entries, values.spec.dtype)),
        )


counted = functools.partial(new_record, Counted)


class ArrayNames(NamedTuple):
    """As the caller would write them, such as "a.indptr"."""

    first: str
    second: str
    values: str


def describe(names: tuple[str, ...], matrices: Sequence[Any], reads_values: bool = True) -> Operands:
    """Puts host arrays on the device. Index arrays become packed int32 or int64, as nearly all already are."""
    kind, family, context, index_dtype = type(matrices[0]), family_of(names[0], matrices[0]), None, INT32
    described: list[Sparse] = []
    for matrix in matrices:
        name = names[len(described)]
        own = family if type(matrix) is kind else _same_library(name, matrix, names[0], family)
        layout, shape, first, second, values = own.take_apart(name, matrix)
        labels = array_names(own, name, layout)
        context = context or context_for(labels.values, values)
        three = context.view(context.accept(labels.values, values)) if reads_values else _unread(values)
        if not (reads_values and own.has_matching_arrays):
            first, second = context.accept(labels.first, first), context.accept(labels.second, second)
        one, two = context.view(first), context.view(second)
        spec, conversion, is_wide = _checked(name, labels, layout, shape, one.spec, two.spec, three.spec)
        if conversion is not None:
            one, two = context.view(first, conversion, packed=True), context.view(second, conversion, packed=True)
            spec = spec._replace(first=one.spec, second=two.spec)
        if described and spec.shape != (expected := described[0].spec.shape):
            raise ValueError(f"{name} must have {names[0]}'s shape {expected}, but has shape {spec.shape}")
        described.append(new_record(Sparse, (spec, one, two, three)))
        if is_wide:
            index_dtype = INT64
    return new_record(Operands, (family, context, names, described, index_dtype))


def sparse_from(layout: str, shape: tuple[int, int], pointers: Array, indices: Array, values: Array) -> Sparse:
    """A program's outputs as the next one's operand."""
    return Sparse(SparseSpec(layout, shape, pointers.spec, indices.spec, values.spec), pointers, indices, values)


def pattern_from(layout: str, shape: tuple[int, int], pointers: Array, indices: Array) -> Sparse:
    """As `sparse_from`, with no values."""
    return sparse_from(layout, shape, pointers, indices, Array(0, vector(indices.shape[0], INT32)))


def copy_of(context: Context, array: Array, dtype: np.dtype) -> Array:
    copy = context.empty(vector(array.shape[0], dtype))
    copy_indices(context, array, copy)
    return copy


def copy_indices(context: Context, source: Array, target: Array) -> None:
    """Fills a packed vector of integers from another."""
    if source.dtype == target.dtype:
        context.stream.copy(target.address, source.address, target.spec.nbytes)
    else:
        context.run(permute.converted(context.stream.card, source.spec, target.spec), source.address, target.address)


@cached
def numbered(name: str, count: int) -> tuple[str, ...]:
    return tuple(f"{name}[{index}]" for index in range(count))


@cached
def array_names(family: Family, name: str, layout: str) -> ArrayNames:
    return ArrayNames._make(f"{name}.{array}" for array in family.array_names(layout))


def _same_library(name: str, matrix: Any, first_name: str, family: Family) -> Family:
    own = family_of(name, matrix)
    if own.library != family.library:
        raise TypeError(f"{name} must be from {family.library} like {first_name}, but is from {own.library}")
    return own


def _unread(values: Any) -> Array:
    """A tensor's features are no part of its pattern."""
    return Array(0, packed_spec(tuple(values.shape[:1] if is_tensor(values) else values.shape), INT32))


@cached
def _checked(
    name: str, labels: ArrayNames, layout: str, shape: Shape, first: Spec, second: Spec, values: Spec
) -> tuple[SparseSpec, np.dtype | None, bool]:
    """The operand's spec, the type to which its index arrays must be converted if any, and whether either is wide."""
    if len(shape) != 2:
        raise ValueError(f"{name} must have 2 dimensions, but has shape {tuple(shape)}")
    rows, columns = shape = int(shape[0]), int(shape[1])
    if not (0 <= rows <= INT32_MAX and 0 <= columns <= INT32_MAX):
        raise ValueError(f"{name} may have at most {INT32_MAX} rows and columns (int32), but has shape {shape}")
    if len(values.shape) != 1:
        raise ValueError(f"{labels.values} must have 1 dimension, but has shape {values.shape}")
    if values.shape[0] and 0 in shape:
        raise ValueError(f"{name} of shape {shape} must have no entries, but has {values.shape[0]}")
    expected = values.shape if layout == "coo" else ((columns if layout == "csc" else rows) + 1,)
    if first.shape != expected:
        reason = f"like {labels.values}" if layout == "coo" else f"for a matrix of shape {shape}"
        raise ValueError(f"{labels.first} must have shape {expected}, {reason}, but has shape {first.shape}")
    if second.shape != values.shape:
        raise ValueError(
            f"{labels.second} must have shape {values.shape}, like {labels.values}, but has shape {second.shape}"
        )
    conversion, is_wide = _index_type(labels, first.dtype, second.dtype, first.strides == second.strides == (1,))
    return new_record(SparseSpec, (layout, shape, first, second, values)), conversion, is_wide


@cached
def _index_type(
    labels: ArrayNames, first: np.dtype, second: np.dtype, are_packed: bool
) -> tuple[np.dtype | None, bool]:
    for label, own in zip(labels, (first, second), strict=False):
        if own.kind not in "iu":
            raise TypeError(f"{label} must hold integers, but its type is {own}")
    dtype = INT32 if first == second == INT32 else INT64
    return None if are_packed and first == second == dtype else dtype, 8 in (first.itemsize, second.itemsize)
