"""Scratch memory for dot products: a slot for each stream, cut from slabs so that a new stream allocates nothing."""

from __future__ import annotations

import threading

from .._device import Buffer, get_device
from .._ops.dense import dot
from .._ops.dense.reduce import ready_scratch
from .._ops.sizes import round_up
from ._streams import Queue

SLOTS_PER_SLAB = 64
_KEPT_FOR_CAPTURES = 32  # a capture may forbid allocation, so other calls refill before these are gone
_PER_THREAD_STREAM = 2  # cudaStreamPerThread, which is another stream in each thread

_lock = threading.Lock()
_free: dict[int, list[Buffer]] = {}  # by device; a slab is freed with the last of its slots
_captured: list[Buffer] = []  # a graph may outlive its stream, so these are never reused


def _add_slab(queue: Queue) -> None:
    size = round_up(dot.scratch_bytes(queue.stream.card.multiprocessors), 256)
    slab = get_device().allocate(SLOTS_PER_SLAB * size, queue.ordinal)
    slots = [Buffer(slab.address + index * size, size, slab) for index in range(SLOTS_PER_SLAB)]
    _free.setdefault(queue.ordinal, [])[:0] = slots


def reserve_scratch(queue: Queue) -> None:
    """For a call that needs none: the first call allocates, whatever its size, so that later ones need not."""
    if queue.ordinal not in _free:
        with _lock:
            _add_slab(queue)


def scratch_for(queue: Queue) -> tuple[int, bool]:
    """The stream's slot, and whether its ticket is clear. Captured work has its own, as it may run on any stream."""
    stream = queue.stream
    is_captured = stream.is_capturing()
    key = is_captured, stream.ptr == _PER_THREAD_STREAM and threading.get_ident()
    slot = queue.dot_scratch.get(key)
    if slot is None:
        with _lock:
            if len(_free.get(queue.ordinal, ())) <= (0 if is_captured else _KEPT_FOR_CAPTURES):
                _add_slab(queue)
            slot = _free[queue.ordinal].pop()
        if is_captured:
            _captured.append(slot)
        else:
            ready_scratch(stream, slot.address, False)
        queue.dot_scratch[key] = slot
    return slot.address, not is_captured


def recycle_scratch(queue: Queue) -> None:
    """The stream must have finished its work for good."""
    with _lock:
        for (is_captured, _), slot in queue.dot_scratch.items():
            if not is_captured:
                _free[queue.ordinal].append(slot)
