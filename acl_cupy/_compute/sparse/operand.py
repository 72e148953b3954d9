"""A sparse operand on the device, with int32 indices, and the checks of its structure."""

from __future__ import annotations

import weakref
from typing import Any

from ..._ops.plan import Array
from ..._ops.sizes import INT32_MAX
from ..._ops.sparse import contents
from ..._ops.sparse.contents import NO_FAULT, Findings
from ..._ops.sparse.csr import Csr
from .call import INT32, Call
from .containers import Container, Named

_FLIPPED = {"csr": "csc", "csc": "csr", "coo": "coo"}


def accept_vector(context: Any, name: str, array: Any, length: int | None = None, reason: str = "") -> Any:
    array = context.accept(name, array)
    if array.ndim != 1 or length not in (None, array.shape[0]):
        expected = "1 dimension" if length is None else f"shape ({length},), {reason}"
        raise ValueError(f"{name} must have {expected}, but has shape {tuple(array.shape)}")
    return array


class Operand:
    """For CSC, `stored` is the `Csr` of the transpose. For COO, its pointers are a row an entry."""

    def __init__(self, call: Call, container: Container) -> None:
        """Checks what the host can see, and touches no device memory."""
        # The call refers to this operand until it settles. A cycle would keep a failed call's memory from the next.
        self.call: Call = weakref.proxy(call)
        self.container = container
        self.layout, self.shape = container.layout, container.shape
        self.values = accept_vector(call.context, *container.values)
        self.entries = entries = self.values.shape[0]
        if entries > INT32_MAX:
            raise ValueError(f"{container.name} may have at most {INT32_MAX} entries (int32), but has {entries}")
        if entries and 0 in self.shape:
            raise ValueError(f"{container.name} of shape {self.shape} must have no entries, but has {entries}")
        self._stored_shape = self.shape[::-1] if self.layout == "csc" else self.shape
        pointers = self._stored_shape[0] + 1, f"for a matrix of shape {self.shape}"
        each_entry = entries, f"like {container.values.name}"
        self._first = self._accept_indices(container.first, *(each_entry if self.layout == "coo" else pointers))
        self._second = self._accept_indices(container.second, *each_entry)
        self.is_wide = any(call.context.dtype(array).itemsize == 8 for _, array in (self._first, self._second))
        # None until someone looks. Where contents are checked, a flag is not taken on trust.
        self.canonical = True if entries < 2 or (container.canonical and not call.is_strict) else None
        self._views: list[Array] = []

    def _accept_indices(self, named: Named, length: int, reason: str) -> Named:
        array = accept_vector(self.call.context, *named, length, reason)
        if self.call.context.dtype(array).kind not in "iu":
            raise TypeError(f"{named.name} must hold integers, but its type is {array.dtype}")
        return Named(named.name, array)

    def load(self, *, check: bool) -> None:
        """Sets `stored`. With `check`, or in a strict call, the next `settle` raises if the contents are wrong."""
        (major, minor), is_coo = self._stored_shape, self.layout == "coo"
        check = self.call.is_strict or (check and not self.container.canonical)
        first = self._narrowed(self._first, major - 1 if is_coo else self.entries, check and is_coo)
        self.stored = Csr(first, self._narrowed(self._second, minor - 1, check and is_coo), self.entries)
        if check and not is_coo:
            findings = self.call.expect(len(Findings._fields), self._read_findings)
            contents.inspect(self.call.stream, major, minor, self.stored, findings)

    def transposed(self) -> Operand:
        """The same loaded arrays, seen as the transpose."""
        flipped = object.__new__(Operand)
        vars(flipped).update(vars(self), layout=_FLIPPED[self.layout], shape=self.shape[::-1])
        if self.layout == "coo":
            flipped.stored = Csr(self.stored.indices, self.stored.pointers, self.entries)
        return flipped

    def _narrowed(self, named: Named, limit: int, check: bool) -> int:
        view, stream = self.call.context.view(named.array), self.call.stream
        self._views.append(view)
        count, stride = view.shape[0], view.strides[0]
        is_usable = view.dtype == INT32 and (stride == 1 or count < 2)
        if not count or (is_usable and not check):
            return view.address

        def read_position(position: int) -> None:
            if position != NO_FAULT:
                value = stream.read(view.address + position * stride * view.dtype.itemsize, (), view.dtype)
                raise ValueError(f"{named.name}[{position}] is {value}, but must be at least 0 and at most {limit}")

        copy = 0 if is_usable else self.call.indices(count)
        contents.narrow(
            stream, view.address, view.dtype, stride, count, limit, copy, self.call.expect(1, read_position)
        )
        return copy or view.address

    def _read_findings(self, *positions: int) -> None:
        found = Findings(*positions)
        if fault := contents.explain(self.call.stream, *self._stored_shape, self.stored, found, rising=False):
            name = self._first.name if fault.array == "pointers" else self._second.name
            raise ValueError(f"{name}[{fault.position}] {fault.rule}")
        self.canonical = found.order == NO_FAULT
