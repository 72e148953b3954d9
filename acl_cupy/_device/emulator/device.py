"""The emulator's streams and events. Work runs only when something waits for it, so a missing wait shows."""

from __future__ import annotations

import ctypes
import itertools
import platform
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from ..kernel import Variant
from ..protocol import Buffer, Card, Device, DeviceError, Event, Location, Stream
from .compiler import Compiler, Program
from .memory import Memory

_CARD = Card(multiprocessors=4, capability=90)
_MOST_BLOCKS, _MOST_THREADS, _WARP = 2**31 - 1, 1024, 32
_MOST_QUEUED = 1024  # a GPU's launch queue fills up too


class EmulatorEvent(Event):
    def __init__(self) -> None:
        self.ordinal = 0
        self.mark: tuple[EmulatorStream, int] | None = None  # a stream, and how much of its work precedes the event
        self.reached_at: float | None = None

    def synchronize(self) -> None:
        if self.mark:
            self.mark[0].run_until(self.mark[1])

    def is_done(self) -> bool:
        return self.mark is None or self.reached_at is not None

    def milliseconds_since(self, start: Event) -> float:
        assert isinstance(start, EmulatorEvent)
        if start.reached_at is None or self.reached_at is None:
            raise DeviceError("both events must have been recorded and waited for")
        return (self.reached_at - start.reached_at) * 1000


class EmulatorStream(Stream):
    def __init__(self, device: Emulator, ptr: int) -> None:
        self.ordinal, self.ptr, self.card = 0, ptr, device.cards[0]
        self._device = device
        self._work: deque[Callable[[], object]] = deque()
        self._queued = 0

    def _enqueue(self, work: Callable[[], object]) -> None:
        with self._device.lock:
            if len(self._work) >= _MOST_QUEUED:
                self.synchronize()
            self._work.append(work)
            self._queued += 1
            self._device.busy[self] = None

    def run_until(self, position: int) -> None:
        with self._device.lock:
            while self._queued - len(self._work) < position:
                self._work.popleft()()
            if not self._work:
                self._device.busy.pop(self, None)
            self._device.reclaim_if_idle()

    def launch(self, kernel: Variant, blocks: int, /, *arguments: Any, **named: Any) -> None:
        if not (0 < blocks <= _MOST_BLOCKS and 0 < kernel.threads <= _MOST_THREADS and kernel.threads % _WARP == 0):
            raise DeviceError(f"{kernel} cannot launch {blocks} blocks of {kernel.threads} threads")
        program = kernel.loaded.get(self._device.name) or self._device.load(kernel)
        packed = program.pack(arguments or kernel.in_order(named))
        self._enqueue(lambda: program.run(blocks, packed))

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        if nbytes:
            self._enqueue(lambda: ctypes.memset(address, byte, nbytes))

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        if nbytes:
            self._enqueue(lambda: ctypes.memmove(destination, source, nbytes))

    def record(self, event: Event) -> None:
        assert isinstance(event, EmulatorEvent)
        with self._device.lock:
            self._enqueue(lambda: setattr(event, "reached_at", time.perf_counter()))
            event.mark, event.reached_at = (self, self._queued), None

    def wait_for(self, event: Event) -> None:
        assert isinstance(event, EmulatorEvent)
        if mark := event.mark:
            self._enqueue(lambda: mark[0].run_until(mark[1]))

    def synchronize(self) -> None:
        self.run_until(self._queued)

    def is_capturing(self) -> bool:
        return False

    def temporary(self, nbytes: int) -> Buffer:
        return self._device.allocate(nbytes, 0)


class Emulator(Device):
    name = "emulator"

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.busy: dict[EmulatorStream, None] = {}  # streams with work to do, which outlive their last reference
        self.cards, self.memory = [_CARD], Memory()
        self._compiler = Compiler()
        self._default_stream = EmulatorStream(self, 0)
        self._stream_numbers = itertools.count(3)  # as in CUDA, 1 and 2 name default streams

    def load(self, variant: Variant) -> Program:
        with self.lock:
            if self.name not in variant.loaded:
                variant.loaded[self.name] = self._compiler.load(variant, self.on_compile)
            return variant.loaded[self.name]

    def reclaim_if_idle(self) -> None:
        with self.lock:
            if self.memory.dropped and not self.busy:
                self.memory.reclaim(len(self.memory.dropped))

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
        with self.lock:
            while self.busy:
                next(iter(self.busy)).synchronize()
            self.reclaim_if_idle()

    def _allocate(self, nbytes: int, on_device: bool) -> Buffer:
        self.reclaim_if_idle()
        try:
            return self.memory.allocate(nbytes, on_device)
        except MemoryError:
            self.synchronize(0)  # queued work may be all that holds dropped buffers
            return self.memory.allocate(nbytes, on_device)

    def allocate(self, nbytes: int, ordinal: int) -> Buffer:
        return self._allocate(nbytes, on_device=True)

    def allocate_host(self, nbytes: int) -> Buffer:
        return self._allocate(nbytes, on_device=False)

    def locate(self, address: int) -> Location | None:
        return self.memory.locate(address)

    def create_stream(self, ordinal: int) -> Stream:
        return EmulatorStream(self, next(self._stream_numbers))

    def stream(self, ordinal: int, ptr: int = 0) -> Stream:
        if ptr:
            raise DeviceError("the emulator cannot use a CUDA stream")
        return self._default_stream

    def create_event(self, ordinal: int) -> Event:
        return EmulatorEvent()
