"""Sparse transposes."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._interop import untraced
from ..._ops.plan import packed_spec
from ..._ops.sparse import csr2csc as sort
from ..._ops.sparse import permute
from ..._ops.sparse.csr import Csr
from . import direct
from .call import INT32, Call
from .containers import take_apart
from .operand import Operand
from .ordering import PLACES, Payload, Rows, is_hypersparse, sorted_rows


def check_movable(name: str, dtype: np.dtype) -> None:
    if dtype.hasobject or not 1 <= dtype.itemsize <= permute.MOST_VALUE_BYTES:
        raise TypeError(f"{name} must hold plain values of 1 to 16 bytes, but its type is {dtype}")


class Columns:
    """The CSC pattern of an operand."""

    def __init__(self, a: Any) -> None:
        container = take_apart("a", a)
        self.call = Call(container)
        self.operand = Operand(self.call, container)

    def load(self, *, check: bool) -> None:
        call, operand = self.call, self.operand
        if check or call.is_strict:
            call.require_waiting()
        operand.load(check=check)
        if check or call.is_strict:
            call.settle()
        self.pointers = call.context.empty(packed_spec((operand.shape[1] + 1,), INT32))
        self.indices = call.context.empty(packed_spec((operand.entries,), INT32))
        self.flipped = operand.transposed()

    def arrange(self, payload: Payload, out: int) -> None:
        """Fills the index arrays, and moves `payload` to `out`."""
        stream, entries, stored = self.call.stream, self.operand.entries, self.operand.stored
        if self.operand.layout != "csc":
            into = Rows(Csr(self.pointers.address, self.indices.address, entries), payload._replace(address=out))
            sorted_rows(self.flipped, payload, into)
            return
        stream.copy(self.pointers.address, stored.pointers, 4 * self.pointers.shape[0])
        stream.copy(self.indices.address, stored.indices, 4 * entries)
        if payload.holds_values:
            stream.copy(out, payload.address, payload.itemsize * entries)
        else:
            permute.gather_indices(stream, entries, 0, 0, out)


@untraced
def _by_columns(a: Any, layout: str) -> Any:
    if (result := direct.by_columns(a, layout)) is not None:
        return result
    columns = Columns(a)
    call, operand, context = columns.call, columns.operand, columns.call.context
    check_movable(operand.container.values.name, context.dtype(operand.values))
    columns.load(check=False)
    values = context.view(operand.values)
    out, size = context.empty(packed_spec(values.shape, values.dtype)), values.dtype.itemsize
    can_travel = size in sort.WORDS and values.strides == (1,) and values.address % size == 0
    if can_travel and not (operand.layout == "coo" and is_hypersparse(columns.flipped)):
        columns.arrange(Payload(values.address, size, holds_values=True), out.address)
    else:
        order = call.indices(operand.entries)
        columns.arrange(PLACES, order)
        permute.move(call.stream, operand.entries, size, values.address, values.strides[0], order, out.address, 1)

    # Unsorted rows sort as they turn into columns, so a source that is not canonical may still give a result that is.
    flags = {"has_canonical_format": True} if operand.canonical else {}
    if operand.layout != "csc":
        flags["has_sorted_indices"] = True
    pointers, indices = (call.deliver_indices(array, operand.is_wide) for array in (columns.pointers, columns.indices))
    shape = operand.shape if layout == "csc" else columns.flipped.shape
    return operand.container.build(layout, shape, pointers, indices, context.deliver(out), **flags)


def csr2csc(a: Any) -> Any:
    """The same matrix stored by columns, as a CSC matrix of `a`'s library.

    `a` is a SciPy, CuPy or PyTorch sparse matrix: CSR, COO, or CSC, which is copied. Values of any type of 1 to 16
    bytes keep their bits. Duplicates and zeros stay, in their stored order. Device data is not waited for.

    >>> import scipy.sparse, acl_cupy
    >>> columns = acl_cupy.csr2csc(scipy.sparse.csr_array([[1, 0, 2], [0, 3, 0]]))
    >>> columns.format, columns.data
    ('csc', array([1, 3, 2]))
    """
    return _by_columns(a, "csc")


def transpose(a: Any) -> Any:
    """The transpose, as a CSR matrix of `a`'s library. It takes what `csr2csc` takes, and conjugates nothing.

    >>> import scipy.sparse, acl_cupy
    >>> acl_cupy.transpose(scipy.sparse.csr_array([[1, 0, 2]])).toarray().tolist()
    [[1], [0], [2]]
    """
    return _by_columns(a, "csr")
