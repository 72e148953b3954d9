"""Streams and events as the calls see them, and the arrays that a stream's queued work keeps alive."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Iterable
from typing import Any

from .._device import Event, Stream, get_device
from ._calls import Refusal
from ._memory import is_null
from ._objects import Opaque

_LEGACY_STREAM = 1  # cudaStreamLegacy, the default stream by another name
_BATCH_ARRAYS, _BATCH_BYTES = 64, 256 << 20  # one event marks the end of the work on this much

used_ordinals: set[int] = set()  # waiting for any other device would only open a context on it


class AclEvent(Opaque):
    description = "an event"

    def __init__(self, event: Event) -> None:
        self.event, self.is_recorded = event, False


class Queue(Opaque):
    """A stream, with what the library keeps for it."""

    description = "a stream"

    def __init__(self, stream: Stream, *, is_created: bool = False) -> None:
        self.stream, self.ordinal, self.is_created = stream, stream.ordinal, is_created
        used_ordinals.add(stream.ordinal)
        self._lock = threading.Lock()
        self._held: dict[int, object] = {}
        self._held_bytes = 0
        self._batches: deque[tuple[Event, dict[int, object]]] = deque()

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, Queue.check("the stream", self).stream.ptr

    def follow(self, other: Queue) -> None:
        """Makes later work wait for what `other` has queued. The host does not wait."""
        self.stream.wait_for(other._mark())

    def _mark(self) -> Event:
        event = get_device().create_event(self.ordinal)
        self.stream.record(event)
        return event

    def hold(self, arrays: Iterable[tuple[object, int]]) -> None:
        """Keeps each (array, its bytes) alive until the work queued so far is done."""
        with self._lock:
            held = self._held
            for array, nbytes in arrays:
                if id(array) not in held:
                    held[id(array)] = array
                    if not (self._batches and id(array) in self._batches[-1][1]):  # a loop's arrays count once
                        self._held_bytes += nbytes
            if (len(held) >= _BATCH_ARRAYS or self._held_bytes >= _BATCH_BYTES) and not self.stream.is_capturing():
                self._close_batch()

    def _close_batch(self) -> None:
        while self._batches and self._batches[0][0].is_done():
            self._batches.popleft()
        self._batches.append((self._mark(), self._held))
        self._held, self._held_bytes = {}, 0

    def take_held(self) -> object:
        """Everything held so far, for the caller to drop once it has waited."""
        with self._lock:
            taken = self._held, self._batches
            self._held, self._held_bytes, self._batches = {}, 0, deque()
        return taken

    def synchronize(self) -> None:
        taken = self.take_held()
        self.stream.synchronize()
        del taken

    def destroy(self) -> None:
        _created.pop(self, None)
        super().destroy()


_defaults: dict[int, Queue] = {}
_created: dict[Queue, None] = {}
_foreign: weakref.WeakKeyDictionary[Any, Queue] = weakref.WeakKeyDictionary()


def create_queue(ordinal: int) -> Queue:
    queue = Queue(get_device().create_stream(ordinal), is_created=True)
    _created[queue] = None
    return queue


def default_queue(ordinal: int) -> Queue:
    return _defaults.get(ordinal) or _defaults.setdefault(ordinal, Queue(get_device().stream(ordinal)))


def synchronize_device(ordinal: int) -> None:
    queues = [default_queue(ordinal), *_created.copy()]
    taken = [queue.take_held() for queue in queues if queue.is_alive and queue.ordinal == ordinal]
    get_device().synchronize(ordinal)
    del taken


def queue_for(name: str, value: Any, ordinal: int | None = None) -> Queue:
    """The stream that an argument names. With `ordinal` it must be on that device; a null one is the default stream."""
    if type(value) is Queue:
        queue = Queue.check(name, value)
    else:
        usual = get_device().current() if ordinal is None else ordinal
        if value is None or is_null(value):
            return default_queue(usual)
        queue = _foreign_queue(name, value, usual) if hasattr(value, "__cuda_stream__") else Queue.check(name, value)
    if ordinal is not None and queue.ordinal != ordinal:
        raise Refusal(name, f"be on device {ordinal}", f"is on device {queue.ordinal}")
    return queue


def _foreign_queue(name: str, stream: Any, usual_ordinal: int) -> Queue:
    device = get_device()
    if device.name != "cuda":
        raise Refusal(name, "be a stream of the emulator", "is a CUDA stream")
    try:
        _, ptr = stream.__cuda_stream__()
    except (TypeError, ValueError):
        raise Refusal(name, "be a stream", "does not follow the CUDA stream protocol") from None
    # CuPy says device_id, with -1 for "unknown", and PyTorch says device_index.
    ordinal = stream.device_id if hasattr(stream, "device_id") else getattr(stream, "device_index", -1)
    if ordinal < 0:
        ordinal = usual_ordinal
    if ptr <= _LEGACY_STREAM:
        return default_queue(ordinal)
    try:
        queue = _foreign.get(stream)
    except TypeError:  # it allows no weak reference, so nothing is kept for it between calls
        return Queue(device.stream(ordinal, ptr))
    if queue is None or queue.ordinal != ordinal:
        queue = _foreign[stream] = Queue(device.stream(ordinal, ptr))
    return queue
