"""Times one call, with a cold L2."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from pathlib import Path

from acl_cupy._core.device import Buffer, Device, Kernel, Source, Stream
from acl_cupy._core.device.declarations import I64, Address
from acl_cupy._core.program import Program
from acl_cupy._core.sizes import ceil_div
from acl_cupy._core.specs import PACK_BYTES

READ_THROUGH = Kernel(
    Source(str(Path(__file__).with_name("read_through.cu"))), "read_through", {"zeros": Address, "words": I64}, 512
)


class Clock:
    def __init__(self, device: Device, stream: Stream, clearing_bytes: int) -> None:
        self._device, self._stream, self.clearing_bytes = device, stream, clearing_bytes
        self._events = [device.create_event(stream.ordinal) for _ in range(2)]

    def seconds(self, run: Callable[[], object], on_host: bool, from_idle: bool) -> float:
        """Unless the call starts `from_idle`, it is queued while L2 is being cleared."""
        if on_host or self._device.name != "cuda":
            started = time.perf_counter()
            run()
            self._stream.synchronize()
            return time.perf_counter() - started
        start, end = self._events
        self._clear_l2()
        if from_idle:
            self._stream.synchronize()
        self._stream.record(start)
        result = run()
        self._stream.record(end)
        end.synchronize()
        del result  # only now, so that freeing it is not timed
        return end.milliseconds_since(start) / 1000

    def _clear_l2(self) -> None:
        self._reading.run(self._stream, self._zeros.address, 0)

    @functools.cached_property
    def _reading(self) -> Program:
        p, kernel = Program(self._stream.card), READ_THROUGH[()]
        blocks = ceil_div(self.clearing_bytes, PACK_BYTES * kernel.threads)
        p.launch(kernel, blocks, zeros=p.input(), words=self.clearing_bytes // 4)
        return p

    @functools.cached_property
    def _zeros(self) -> Buffer:
        zeros = self._device.allocate(self.clearing_bytes, self._stream.ordinal)
        self._stream.fill(zeros.address, 0, zeros.nbytes)
        return zeros
