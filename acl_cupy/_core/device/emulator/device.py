"""The emulator's streams and events. Work runs only when something waits for it, so a missing wait shows."""

from __future__ import annotations

import ctypes
import functools
import itertools
import operator
import platform
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from ..locking import LOCK
from ..protocol import BoundLaunch, Buffer, Card, Device, DeviceError, Event, Launch, Location, Stream
from .compiler import Compiler
from .memory import Memory

_CARD = Card(multiprocessors=4, capability=90)
_MOST_BLOCKS, _MOST_THREADS, _WARP = 2**31 - 1, 1024, 32
_MOST_QUEUED = 1024  # a GPU's launch queue fills up too
_MOST_DROPPED, _MOST_DROPPED_BYTES = 1024, 16 << 20  # beyond this, queued work runs so that they can be freed

_Mark = tuple["EmulatorStream", int]  # a stream, and the position of some work in it
_positions = itertools.count()


class _Work(functools.partial):
    position: int
    after: _Mark | None
    owner: object


class EmulatorEvent(Event):
    def __init__(self) -> None:
        self.ordinal = 0
        self.mark: _Mark | None = None
        self.reached_at: float | None = None

    def synchronize(self) -> None:
        if self.mark:
            self.mark[0].run_until(self.mark[1])

    def is_done(self) -> bool:
        return self.mark is None or self.mark[0].has_passed(self.mark[1])

    def milliseconds_since(self, start: Event) -> float:
        assert isinstance(start, EmulatorEvent)
        if start.reached_at is None or self.reached_at is None:
            raise DeviceError("both events must have been recorded and waited for")
        return (self.reached_at - start.reached_at) * 1000


class EmulatorStream(Stream):
    device: Emulator

    def __init__(self, device: Emulator, ptr: int) -> None:
        self.ordinal, self.ptr, self.card = 0, ptr, device.cards[0]
        self.device = device
        self._work: deque[_Work] = deque()
        # Takes the next work and runs it with no Python in between, where an interrupt could lose it or repeat it.
        self._steps = map(operator.call, iter(self._work.popleft, None))

    def _enqueue(self, call: Callable[..., Any], *values: Any, after: _Mark | None = None, owner: object = None) -> int:
        work = _Work(call, *values)
        with LOCK:
            if len(self._work) >= _MOST_QUEUED:
                self.synchronize()
            work.position, work.after, work.owner = next(_positions), after, owner
            self.device.busy[self] = None
            self._work.append(work)
        return work.position

    def has_passed(self, position: int) -> bool:
        with LOCK:
            return not self._work or self._work[0].position > position

    def run_until(self, position: int) -> None:
        with LOCK:
            while not self.has_passed(position):
                if after := self._work[0].after:
                    after[0].run_until(after[1])
                next(self._steps)
            if not self._work:
                self.device.busy.pop(self, None)
            self.device.reclaim_if_idle()

    def launch(self, bound: BoundLaunch) -> None:
        _, blocks, library, parameters = bound
        self._enqueue(library.function, *library.arguments(blocks, parameters))

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        if nbytes:
            self._enqueue(ctypes.memset, address, byte, nbytes)

    def copy(self, destination: int, source: int, nbytes: int, owner: object = None) -> None:
        if nbytes:
            self._enqueue(ctypes.memmove, destination, source, nbytes, owner=owner)

    def record(self, event: Event) -> None:
        assert isinstance(event, EmulatorEvent)
        with LOCK:
            position = self._enqueue(lambda: setattr(event, "reached_at", time.perf_counter()))
            event.mark, event.reached_at = (self, position), None

    def mark(self) -> Event:
        self.record(event := EmulatorEvent())
        return event

    def wait_for(self, event: Event) -> None:
        assert isinstance(event, EmulatorEvent)
        if event.mark:
            self._enqueue(lambda: None, after=event.mark)

    def synchronize(self) -> None:
        self.run_until(next(_positions))

    def is_capturing(self) -> bool:
        return False

    def temporary(self, nbytes: int) -> Buffer:
        return self.device.allocate(nbytes, 0)


class Emulator(Device):
    name = "emulator"

    def __init__(self) -> None:
        self.busy: dict[EmulatorStream, None] = {}  # streams with work to do, which outlive their last reference
        self.cards, self.memory = [_CARD], Memory()
        self._compiler = Compiler()
        self._default_stream = EmulatorStream(self, 0)
        self._stream_numbers = itertools.count(3)  # as in CUDA, 1 and 2 name default streams

    def bind(self, launches: Sequence[Launch], parameters: memoryview, ordinal: int) -> list[BoundLaunch]:
        for kernel, blocks, _ in launches:
            if not (0 < blocks <= _MOST_BLOCKS and 0 < kernel.threads <= _MOST_THREADS and kernel.threads % _WARP == 0):
                raise DeviceError(f"{kernel} cannot launch {blocks} blocks of {kernel.threads} threads")
        with LOCK:
            if missing := list({kernel: None for kernel, _, _ in launches if self.name not in kernel.loaded}):
                for kernel, library in zip(missing, self._compiler.load(missing, self.on_compile), strict=True):
                    kernel.loaded[self.name] = library
        return [
            (kernel, blocks, kernel.loaded[self.name], parameters[start : start + kernel.signature.size])
            for kernel, blocks, start in launches
        ]

    def reclaim_if_idle(self) -> None:
        with LOCK:
            if not self.busy:
                self.memory.reclaim()

    def describe(self) -> dict[str, str]:
        return {"processor": platform.machine(), "compiler": self._compiler.version}

    def count(self) -> int:
        return 1

    def current(self) -> int:
        return 0

    def make_current(self, ordinal: int) -> None:
        if ordinal:
            raise DeviceError(f"the emulator has only device 0, not {ordinal}")

    def synchronize(self, ordinal: int) -> None:
        with LOCK:
            while self.busy:
                next(iter(self.busy)).synchronize()
            self.reclaim_if_idle()

    def _allocate(self, nbytes: int, on_device: bool) -> Buffer:
        self.reclaim_if_idle()
        dropped = self.memory.dropped.copy()
        is_hoarding = len(dropped) > _MOST_DROPPED or sum(block.size for block in dropped) > _MOST_DROPPED_BYTES
        if is_hoarding or (dropped and self.memory.used + nbytes > self.memory.capacity):
            self.release_unused(0)
        return self.memory.allocate(nbytes, on_device)

    def release_unused(self, ordinal: int) -> None:
        self.synchronize(ordinal)  # queued work is all that holds dropped buffers

    def allocate(self, nbytes: int, ordinal: int) -> Buffer:
        return self._allocate(nbytes, on_device=True)

    def allocate_host(self, nbytes: int) -> Buffer:
        return self._allocate(nbytes, on_device=False)

    def locate(self, address: int) -> Location | None:
        return self.memory.locate(address)

    def create_stream(self, ordinal: int) -> Stream:
        return EmulatorStream(self, next(self._stream_numbers))

    def stream(self, ordinal: int, ptr: int = 0, native: Callable[[int], object] | None = None) -> Stream:
        if ptr:
            raise DeviceError("the emulator cannot use a CUDA stream")
        return self._default_stream

    def may_be_capturing(self) -> bool:
        return False

    def create_event(self, ordinal: int) -> Event:
        return EmulatorEvent()
