"""The memory of one call: each pointer is checked by itself, and each output against all that came before it."""

from __future__ import annotations

import functools
from typing import Any

from ._calls import Refusal
from ._memory import HOST, Element, Memory, device_memory, fit, is_null, where
from ._overlap import View, views_overlap
from ._streams import Queue


class Operands:
    """Declare the inputs, then the outputs; launch; then call `keep_alive`."""

    __slots__ = ("_arrays", "_must_hold", "_ordinal", "_spans")

    def __init__(self, ordinal: int) -> None:
        self._ordinal = ordinal
        self._spans: list[tuple[str, int, int, View | None, int]] = []  # name, start, end, view, room
        self._arrays: list[tuple[object, int]] = []
        self._must_hold = False

    def reads(
        self, name: str, value: Any, nbytes: int, element: Element, view: View | None = None, *, nullable: bool = False
    ) -> int:
        """The address of an input in device memory. With a `view`, it uses only some of its `nbytes`."""
        if nullable and (value is None or is_null(value)):
            return 0
        return self.add(name, value, device_memory(name, value), nbytes, element, view, False)

    def writes(
        self, name: str, value: Any, nbytes: int, element: Element, view: View | None = None, *, nullable: bool = False
    ) -> int:
        """As `reads`, for an output or a workspace."""
        if nullable and (value is None or is_null(value)):
            return 0
        return self.add(name, value, device_memory(name, value, writable=True), nbytes, element, view, True)

    def add(
        self, name: str, value: Any, memory: Memory, nbytes: int, element: Element, view: View | None, is_written: bool
    ) -> int:
        address = fit(name, memory, nbytes, element)
        _, room, ordinal, dtype = memory
        if ordinal != self._ordinal and room and ordinal != HOST:
            raise Refusal(name, f"be {where(self._ordinal)}, where the call runs", f"is {where(ordinal)}")
        if nbytes:
            end = address + nbytes
            if is_written:
                for span in self._spans:
                    if span[1] < end and address < span[2]:
                        _refuse_if_shared(name, address, end, view, *span[:4])
            self._spans.append((name, address, end, view, room))
            if dtype is not None:
                self._arrays.append((value, room))
                self._must_hold |= not _follows_streams(type(value).__module__)
        return address

    def room_at(self, address: int) -> int:
        """The bytes from an output's address to the end of its memory, or to the next operand if that is nearer."""
        limits = [start - address or room for _, start, _, _, room in self._spans if start >= address]
        return min(limits, default=0)

    def keep_alive(self, queue: Queue) -> None:
        if self._must_hold or (self._arrays and queue.is_created):
            queue.hold(self._arrays)


@functools.lru_cache(maxsize=64)
def _follows_streams(module: str) -> bool:
    """Whether an array's allocator orders the reuse of its memory on the caller's streams. None knows a created one."""
    return module.partition(".")[0] in ("cupy", "torch")


def _refuse_if_shared(
    name: str,
    start: int,
    end: int,
    view: View | None,
    other: str,
    other_start: int,
    other_end: int,
    theirs: View | None,
) -> None:
    if views_overlap(start, view or _bytes(end - start), other_start, theirs or _bytes(other_end - other_start)):
        places = f"{start:#x} to {end:#x} meets {other_start:#x} to {other_end:#x}"
        raise Refusal(name, f"not overlap {other}", places)


def _bytes(count: int) -> View:
    return View((count,), (1,), 0, 1)
