"""Keeps memory alive for queued work, where its owner would not wait for that stream before reusing it."""

from __future__ import annotations

from collections import deque

from .locking import LOCK
from .protocol import Event, Stream
from .selection import get_device

held: dict[tuple[int, int], deque[tuple[Event, object]]] = {}  # by device and stream, oldest first


def hold(stream: Stream, owners: object) -> None:
    """Keeps `owners` until the work queued so far is done. The stream must not be capturing."""
    release_finished()
    event = stream.mark()
    with LOCK:
        held.setdefault((stream.ordinal, stream.ptr), deque()).append((event, owners))


def release_finished() -> None:
    """Never waits. It does nothing during a capture, which forbids even asking about an event."""
    if not held or get_device().may_be_capturing():
        return
    finished = []  # dropped outside the lock, since freeing may wait for the device
    with LOCK:
        for key, waiting in list(held.items()):
            while waiting and waiting[0][0].is_done():
                finished.append(waiting.popleft())
            if not waiting:
                del held[key]
