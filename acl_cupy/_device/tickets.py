"""Memory that each stream keeps: tickets that are already zero, and room for calls that have no allocator.

A stream's launches run one after another, so they can share it, provided that each launch leaves the tickets zero.
Streams are told apart by their handles, as in CuPy's and PyTorch's allocators. Nothing here takes a lock, so neither a
fork nor an interrupt can leave one held.
"""

from __future__ import annotations

import os
import threading
from collections import defaultdict

from .protocol import Buffer, Stream
from .selection import get_device

TICKET_BYTES = 4
KEPT_TICKETS = 1024
KEPT_WORKSPACE_BYTES = 28 << 10

_SLOT_BYTES = KEPT_TICKETS * TICKET_BYTES + KEPT_WORKSPACE_BYTES
_SLOTS_PER_SLAB = 64
_SPARED_FOR_CAPTURES = 32  # a capture may forbid allocation, so other calls refill before these are gone
_PER_THREAD_STREAM = 2  # cudaStreamPerThread, which is another stream in each thread

_slabs: list[Buffer] = []  # never freed: a graph may outlive its stream
_free: defaultdict[int, list[int]] = defaultdict(list)  # by device
_slots: dict[tuple[int, ...], int] = {}  # by device and stream, and by more where those are not enough

os.register_at_fork(after_in_child=_slots.clear)  # the fork may have cut an emulated launch short


def zeroed_tickets(stream: Stream, spare: int, count: int = 1) -> int:
    """The address of `count` zero words, for a launch on `stream` that leaves them zero.

    Usually they are the stream's own, at no cost. A graph may be replayed beside any other work, and a thread's stream
    may outlive the thread, so there they are `spare`: room for them in the call's workspace, which a memset clears.
    """
    if count > KEPT_TICKETS or stream.ptr == _PER_THREAD_STREAM or stream.is_capturing():
        stream.fill(spare, 0, count * TICKET_BYTES)
        return spare
    return _slots.get((stream.ordinal, stream.ptr)) or _new_slot(stream, (stream.ordinal, stream.ptr), False)


def kept_workspace(stream: Stream, nbytes: int) -> int:
    """The address of up to KEPT_WORKSPACE_BYTES that one launch may use. All graphs captured on a stream share another.

    The first call allocates even for 0 bytes, so that a later one, which may be captured, need not.
    """
    if not nbytes and _free[stream.ordinal]:
        return 0
    assert nbytes <= KEPT_WORKSPACE_BYTES
    key: tuple[int, ...] = stream.ordinal, stream.ptr
    is_captured = stream.is_capturing()
    if is_captured or stream.ptr == _PER_THREAD_STREAM:
        key += is_captured, stream.ptr == _PER_THREAD_STREAM and threading.get_ident()
    return (_slots.get(key) or _new_slot(stream, key, is_captured)) + KEPT_TICKETS * TICKET_BYTES


def recycle_slot(stream: Stream) -> None:
    """The stream must have finished its work for good."""
    if slot := _slots.pop((stream.ordinal, stream.ptr), 0):
        _free[stream.ordinal].append(slot)


def _new_slot(stream: Stream, key: tuple[int, ...], is_captured: bool) -> int:
    free = _free[stream.ordinal]
    if len(free) <= (0 if is_captured else _SPARED_FOR_CAPTURES):
        slab = get_device().allocate(_SLOTS_PER_SLAB * _SLOT_BYTES, stream.ordinal)
        _slabs.append(slab)
        free += range(slab.address, slab.address + slab.nbytes, _SLOT_BYTES)
    slot = free.pop()
    if not is_captured:
        stream.fill(slot, 0, KEPT_TICKETS * TICKET_BYTES)  # before another thread can find the slot
    return _slots.setdefault(key, slot)
