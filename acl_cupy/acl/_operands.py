"""The memory of one call: each pointer is checked by itself, and each output against all that came before it."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._core.overlap import overlap, reach
from .._core.specs import Array, Spec
from ._calls import Refusal
from ._memory import HOST, Element, Memory, device_memory, fit, is_null, where
from ._streams import Queue

# Their allocators order the reuse of memory on the caller's streams. None knows a stream from `aclrtCreateStream`.
_STREAM_AWARE_MODULES = frozenset(["cupy", "torch", "torch.nn.parameter"])


class Pointers:
    """Declare the inputs, then the outputs; launch; then call `keep_alive`.

    An operand that uses only some of its `nbytes` says which by `used`, whose address counts from the pointer.
    """

    __slots__ = ("_arrays", "_ordinal", "_spans")

    def __init__(self, ordinal: int) -> None:
        self._ordinal = ordinal
        self._spans: list[tuple[str, int, int, Array | None, int]] = []  # name, start, end, used, room
        self._arrays: list[tuple[object, int]] = []

    def reads(
        self, name: str, value: Any, nbytes: int, element: Element, used: Array | None = None, nullable: bool = False
    ) -> int:
        """The address of an input in device memory."""
        if nullable and (value is None or is_null(value)):
            return 0
        return self.add(name, value, device_memory(name, value), nbytes, element, used, False)

    def writes(
        self, name: str, value: Any, nbytes: int, element: Element, used: Array | None = None, nullable: bool = False
    ) -> int:
        """As `reads`, for an output or a workspace."""
        if nullable and (value is None or is_null(value)):
            return 0
        return self.add(name, value, device_memory(name, value, True), nbytes, element, used, True)

    def add(
        self, name: str, value: Any, memory: Memory, nbytes: int, element: Element, used: Array | None, is_written: bool
    ) -> int:
        address, room, ordinal, dtype = memory
        alignment, _, dtypes = element
        if nbytes > room or address % alignment or (dtypes and dtype not in dtypes and dtype is not None):
            fit(name, memory, nbytes, element)  # which says what is wrong, if anything
        if ordinal != self._ordinal and room and ordinal != HOST:
            raise Refusal(name, f"be {where(self._ordinal)}, where the call runs", f"is {where(ordinal)}")
        if nbytes:
            end = address + nbytes
            if is_written:
                for other, start, stop, theirs, _ in self._spans:
                    if start < end and address < stop:
                        _refuse_overlap(name, _placed(address, end, used), other, _placed(start, stop, theirs))
            self._spans.append((name, address, end, used, room))
            if dtype is not None:
                self._arrays.append((value, room))
        return address

    def room_at(self, address: int) -> int:
        """The bytes from an output's address to the end of its memory, or to the next operand if that is nearer."""
        least = 0
        for _, start, _, _, room in self._spans:
            if start >= address and ((limit := start - address or room) < least or not least):
                least = limit
        return least

    def keep_alive(self, queue: Queue) -> None:
        for array, _ in self._arrays:
            if queue.is_created or type(array).__module__ not in _STREAM_AWARE_MODULES:
                queue.hold(self._arrays)
                return


def _refuse_overlap(name: str, mine: Array, other: str, theirs: Array) -> None:
    if overlap(mine, theirs):
        spans = [" to ".join(f"{each.address + edge:#x}" for edge in reach(each.spec)) for each in (mine, theirs)]
        raise Refusal(name, f"not overlap {other}", " meets ".join(spans))


def _placed(start: int, end: int, used: Array | None) -> Array:
    offset, spec, _ = used or Array(0, Spec(np.dtype(np.uint8), (end - start,), (1,)))
    return Array(start + offset, spec)
