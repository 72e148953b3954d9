"""Streams and events as the calls see them, and the arrays that a stream's queued work keeps alive."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from .._core.device import Event, Stream, get_device, holding
from .._core.device.locking import LOCK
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
        self._batch: dict[int, object] = {}  # arrays by their identities, which no event covers yet
        self._batch_bytes = 0
        self._counted: set[int] = set()  # the batch before: a loop's arrays count once

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, Queue.check("the stream", self).stream.ptr

    def follow(self, other: Queue) -> None:
        """Makes later work wait for what `other` has queued. The host does not wait."""
        self.stream.wait_for(other.stream.mark())

    def hold(self, arrays: Iterable[tuple[object, int]]) -> None:
        """Keeps each (array, its bytes) alive until the work queued so far is done."""
        with LOCK:
            batch, counted = self._batch, self._counted
            for array, nbytes in arrays:
                if (key := id(array)) not in counted and key not in batch:
                    self._batch_bytes += nbytes
                batch[key] = array
        is_foreign = not self.is_created and self.stream.ptr  # so it may be gone before the next call
        if is_foreign or len(batch) >= _BATCH_ARRAYS or self._batch_bytes >= _BATCH_BYTES:
            self.close_batch()

    def close_batch(self) -> None:
        with LOCK:
            if self._batch and not self.stream.is_capturing():
                holding.hold(self.stream, self._batch)
                self._batch, self._batch_bytes, self._counted = {}, 0, set(self._batch)

    def synchronize(self) -> None:
        """The wait covers the open batch, which therefore needs no event."""
        batch: dict[int, object] = {}
        try:
            with LOCK:
                batch, self._batch, self._batch_bytes = self._batch, {}, 0
            self.stream.synchronize()
        except BaseException:
            with LOCK:
                self._batch.update(batch)
            raise
        self._counted = set(batch) or self._counted
        holding.release_finished()

    def destroy(self) -> None:
        _created.pop(self, None)
        super().destroy()


_defaults: dict[int, Queue] = {}
_created: dict[Queue, None] = {}


def create_queue(ordinal: int) -> Queue:
    queue = Queue(get_device().create_stream(ordinal), is_created=True)
    _created[queue] = None
    return queue


def default_queue(ordinal: int) -> Queue:
    return _defaults.get(ordinal) or _defaults.setdefault(ordinal, Queue(get_device().stream(ordinal)))


def synchronize_device(ordinal: int) -> None:
    for queue in (default_queue(ordinal), *_created.copy()):
        if queue.is_alive and queue.ordinal == ordinal:
            queue.close_batch()
    get_device().synchronize(ordinal)
    holding.release_finished()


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
    if get_device().name != "cuda":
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
    queue = _queue_at(ordinal, ptr)
    queue.stream = get_device().stream(ordinal, ptr, lambda _: stream)  # the handle may have passed to a new stream
    return queue


@functools.lru_cache(maxsize=256)
def _queue_at(ordinal: int, ptr: int) -> Queue:
    """By handle: PyTorch makes a new object for the same stream each time, and a weak reference to it can dangle."""
    return Queue(get_device().stream(ordinal, ptr))
