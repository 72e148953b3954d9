"""Memory that each stream keeps: tickets that are already zero, and a small workspace.

A stream's launches run one after another, so they can share it, provided that each launch leaves the tickets zero.
Streams are told apart by their handles, so only one that `is_lasting` keeps any. A call takes no lock here, so neither
a fork nor an interrupt can leave one held.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from .locking import in_forked_child
from .protocol import Buffer, Stream

TICKET_BYTES = 4
KEPT_TICKETS = 1024
KEPT_WORKSPACE_BYTES = 28 << 10

_SLOT_BYTES = KEPT_TICKETS * TICKET_BYTES + KEPT_WORKSPACE_BYTES
_SLOTS_PER_SLAB = 64
_SPARED_FOR_CAPTURES = 128  # a capture may forbid allocation, so other calls refill before these are gone
_PART_BYTES = 128

_slabs: list[Buffer] = []  # never freed: a graph may outlive its stream
_free: defaultdict[int, list[int]] = defaultdict(list)  # by device
_slots: dict[tuple[int, int], int] = {}  # by device and stream
_parts: dict[tuple[int, int], Iterator[int]] = {}  # by device and size, what is left of the slot that captures divide

in_forked_child(_slots.clear)  # the fork may have cut an emulated launch short


def zeroed_tickets(stream: Stream, spare: int, count: int = 1) -> int:
    """The address of `count` zero words, for a launch on `stream` that leaves them zero.

    Usually they are the stream's own, at no cost. A graph may be replayed beside any other work, and a handle that does
    not last may pass to another stream, so there they are `spare`: room in the call's workspace, which a memset clears.
    """
    if count > KEPT_TICKETS or (stream.ptr and not _may_keep(stream)):
        stream.fill(spare, 0, count * TICKET_BYTES)
        return spare
    return _slots.get((stream.ordinal, stream.ptr)) or _new_slot(stream)


def stream_workspace(stream: Stream) -> int:
    """The address of KEPT_WORKSPACE_BYTES that one launch may use, or 0 where it may not use the stream's tickets."""
    if stream.ptr and not _may_keep(stream):
        return 0
    return (_slots.get((stream.ordinal, stream.ptr)) or _new_slot(stream)) + KEPT_TICKETS * TICKET_BYTES


def kept_workspace(stream: Stream, nbytes: int) -> int | None:
    """As `stream_workspace`, for a call that has no allocator. It is None if the stream can keep none.

    A captured launch gets memory of its own, for good. Other calls set that aside, even if they need 0 bytes.
    """
    is_stocked = len(_free[stream.ordinal]) >= _SPARED_FOR_CAPTURES
    if not nbytes and is_stocked:
        return 0
    assert nbytes <= KEPT_WORKSPACE_BYTES
    if stream.is_capturing():
        return nbytes and _part_for_good(stream, nbytes + -nbytes % _PART_BYTES)
    while len(_free[stream.ordinal]) <= _SPARED_FOR_CAPTURES:
        _add_slab(stream)
    return stream_workspace(stream) or None


def recycle_slot(stream: Stream) -> None:
    """The stream must have finished its work for good."""
    if slot := _slots.pop((stream.ordinal, stream.ptr), 0):
        _free[stream.ordinal].append(slot)


def _may_keep(stream: Stream) -> bool:
    """The default stream always may."""
    return stream.is_lasting and not stream.is_capturing()


def _add_slab(stream: Stream) -> None:
    _slabs.append(slab := stream.device.allocate(_SLOTS_PER_SLAB * _SLOT_BYTES, stream.ordinal))
    _free[stream.ordinal] += range(slab.address, slab.address + slab.nbytes, _SLOT_BYTES)


def _free_slot(stream: Stream) -> int:
    while True:
        try:
            return _free[stream.ordinal].pop()
        except IndexError:
            _add_slab(stream)


def _new_slot(stream: Stream) -> int:
    slot = _free_slot(stream)
    stream.fill(slot, 0, KEPT_TICKETS * TICKET_BYTES)  # before another thread can find the slot
    return _slots.setdefault((stream.ordinal, stream.ptr), slot)


def _part_for_good(stream: Stream, nbytes: int) -> int:
    key = stream.ordinal, nbytes
    while not (part := next(_parts.get(key, iter(())), 0)):
        slot = _free_slot(stream)
        _parts[key] = iter(range(slot, slot + _SLOT_BYTES - nbytes + 1, nbytes))
    return part
