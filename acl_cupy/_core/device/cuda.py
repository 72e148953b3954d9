"""NVIDIA GPUs, through CuPy."""

from __future__ import annotations

import array
import ctypes
import functools
import operator
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np
from cupy.cuda import driver, runtime

from . import cache, nvrtc
from .kernel import Variant
from .locking import LOCK
from .protocol import BoundLaunch, Buffer, Card, Device, DeviceError, Event, Launch, Location, Stream
from .tickets import recycle_slot

_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation
_SMALL_READ_BYTES = 16384
_Staging = ctypes.c_uint8 * _SMALL_READ_BYTES


class _Thread(threading.local):
    has_context = False  # a launch through the driver needs one, which a new thread lacks until it chooses a device


_thread = _Thread()


unfreed: list[object] = []  # unpooled memory that nothing uses any more


def allocating(ordinal: int, wanted: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function that allocates on that device. If memory runs out, frees what is cached and tries once more."""
    with cupy.cuda.Device(ordinal):
        for is_last_try in (False, True):
            try:
                return function(*arguments)
            except (MemoryError, OverflowError, runtime.CUDARuntimeError) as error:
                if getattr(error, "status", _OUT_OF_MEMORY) != _OUT_OF_MEMORY:
                    raise
                if is_last_try or cupy.cuda.get_current_stream().is_capturing():  # a capture forbids freeing
                    if isinstance(error, MemoryError):  # CuPy's own class, which its users catch
                        raise
                    raise MemoryError(f"cannot allocate {wanted}") from None
            _release_unused()


def _release_unused() -> None:
    unfreed.clear()
    cupy.get_default_memory_pool().free_all_blocks()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


class CudaEvent(Event):
    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        with cupy.cuda.Device(ordinal):
            self.native = cupy.cuda.Event()

    def synchronize(self) -> None:
        self.native.synchronize()

    def is_done(self) -> bool:
        return bool(self.native.done)

    def milliseconds_since(self, start: Event) -> float:
        assert isinstance(start, CudaEvent)
        return float(cupy.cuda.get_elapsed_time(start.native, self.native))


class _Lease:
    """Stands for unpooled memory. The memory is held elsewhere, or a collection would free it along with a cycle."""


def _is_lasting(native: Any) -> bool:
    """Whether holding this object keeps its handle from being reused. Another library's stream may be closed."""
    if type(native) is cupy.cuda.Stream:
        origin = getattr(native, "_foreign_stream_ref", None)
        return native.ptr != runtime.streamPerThread and (origin is None or _is_lasting(origin))
    # PyTorch never destroys its own streams. It numbers an external one by its handle.
    return hasattr(native, "cuda_stream") and getattr(native, "stream_id", native.cuda_stream) != native.cuda_stream


def _call_on(ordinal: int, function: Callable[..., Any], *arguments: Any) -> Any:
    """The default stream is another one on each device, and kernels launch on the current device only."""
    if runtime.getDevice() == ordinal:
        return function(*arguments)
    with cupy.cuda.Device(ordinal):
        return function(*arguments)


class CudaStream(Stream):
    device: Cuda

    def __init__(self, device: Cuda, ordinal: int, ptr: int, owner: object = None, is_lasting: bool = True) -> None:
        self.device, self.owner, self.is_lasting = device, owner, is_lasting
        self.ordinal, self.ptr, self.card = ordinal, ptr, device.cards[ordinal]
        self._call: Callable[..., Any] = operator.call if device.is_alone else functools.partial(_call_on, ordinal)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.ptr

    def launch(self, bound: BoundLaunch) -> None:
        if not _thread.has_context:
            runtime.setDevice(runtime.getDevice())
            _thread.has_context = True
        if not self.device.is_alone and runtime.getDevice() != self.ordinal:
            _call_on(self.ordinal, self.launch, bound)
            return
        kernel, blocks, function, (addresses, _) = bound
        driver.launchKernel(function, blocks, 1, 1, kernel.threads, 1, 1, kernel.shared_bytes, self.ptr, addresses, 0)

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        if nbytes:
            self._call(runtime.memsetAsync, address, byte, nbytes, self.ptr)

    def copy(self, destination: int, source: int, nbytes: int, owner: object = None) -> None:
        if nbytes:  # CUDA is done with pageable memory when the call returns
            self._call(runtime.memcpyAsync, destination, source, nbytes, runtime.memcpyDefault, self.ptr)

    def record(self, event: Event) -> None:
        assert isinstance(event, CudaEvent)
        self._call(runtime.eventRecord, event.native.ptr, self.ptr)

    def mark(self) -> Event:
        self.record(event := CudaEvent(self.ordinal))
        return event

    def wait_for(self, event: Event) -> None:
        assert isinstance(event, CudaEvent)
        self._call(runtime.streamWaitEvent, self.ptr, event.native.ptr)

    def synchronize(self) -> None:
        self._call(runtime.streamSynchronize, self.ptr)

    def read(self, address: int, shape: int | tuple[int, ...], dtype: Any) -> np.ndarray:
        if not (staged := self._stage(address, shape, dtype)):
            return super().read(address, shape, dtype)
        self.synchronize()
        return self._collect(*staged)

    def read_later(self, address: int, shape: int | tuple[int, ...], dtype: Any) -> Callable[[], np.ndarray]:
        staged = self._stage(address, shape, dtype)
        return functools.partial(self._collect, *staged) if staged else super().read_later(address, shape, dtype)

    def _stage(self, address: int, shape: int | tuple[int, ...], dtype: Any) -> tuple[np.ndarray, Any] | None:
        """Queues a small read into page-locked memory: the driver would stage a pageable one, and wait by itself."""
        spare = self.device.staging
        try:
            staging = buffer, memory = spare.pop()
        except IndexError:
            buffer = self.device.allocate_host(_SMALL_READ_BYTES)
            staging = buffer, memory = buffer, np.ctypeslib.as_array(_Staging.from_address(buffer.address))
        try:
            staged = np.ndarray(shape, dtype, memory)
        except TypeError:  # it is too large
            spare.append(staging)
            return None
        self.copy(buffer.address, address, staged.nbytes)
        return staged, staging

    def _collect(self, staged: np.ndarray, staging: Any) -> np.ndarray:
        result = staged.copy()
        self.device.staging.append(staging)  # only now, or an abandoned copy could land in a later read
        return result

    def is_capturing(self) -> bool:
        return self.ptr != 0 and bool(runtime.streamIsCapturing(self.ptr))

    def temporary(self, nbytes: int) -> Buffer:
        with cupy.cuda.Device(self.ordinal), cupy.cuda.Stream.from_external(self):
            memory = allocating(self.ordinal, f"{nbytes} bytes", cupy.cuda.alloc, max(nbytes, 1))
        return Buffer(memory.ptr, nbytes, memory)


class Cuda(Device):
    name = "cuda"

    def __init__(self) -> None:
        ordinals = range(runtime.getDeviceCount())
        if not ordinals:
            raise DeviceError("no GPU is visible")
        self.cards = [
            Card(
                runtime.deviceGetAttribute(runtime.cudaDevAttrMultiProcessorCount, ordinal),
                int(cupy.cuda.Device(ordinal).compute_capability),
                shared_bytes=runtime.deviceGetAttribute(runtime.cudaDevAttrMaxSharedMemoryPerBlockOptin, ordinal),
            )
            for ordinal in ordinals
        ]
        self.is_alone = len(ordinals) == 1  # so it is always current, and no call need ask
        self.default_streams = [CudaStream(self, ordinal, 0) for ordinal in ordinals]
        # The driver reuses a destroyed stream's handle while its work is pending, and the tickets and CuPy's pool go by
        # handle. So the caller's streams are held until they are idle.
        self._borrowed: dict[tuple[int, int], CudaStream] = {}
        self._created: weakref.WeakSet[CudaStream] = weakref.WeakSet()
        self.staging: list[tuple[Buffer, np.ndarray]] = []  # for small reads
        self._lock = threading.Lock()
        self._target(self.current())  # so that a missing or too new NVRTC shows now

    def _target(self, ordinal: int) -> str:
        return nvrtc.target_for(self.cards[ordinal].capability)

    def _load(self, missing: Sequence[Variant], ordinal: int) -> None:
        """Keeps each one's `RawKernel`, and the driver's handle for it."""
        requests = [self._request(kernel, self._target(ordinal)) for kernel in missing]
        with self._lock, cache.fetch(*requests) as entries, cupy.cuda.Device(ordinal):
            for kernel, entry in zip(missing, entries, strict=True):
                raw = cupy.RawModule(path=str(entry.path)).get_function(entry.symbol)
                if kernel.shared_bytes:  # a block gets more than 48 KiB in all only if its kernel has asked
                    raw.max_dynamic_shared_size_bytes = kernel.shared_bytes
                kernel.loaded.setdefault(ordinal, (raw, raw.kernel.ptr))

    def _request(self, kernel: Variant, target: str) -> cache.Request:
        def build() -> cache.Compiled:
            if self.on_compile:
                self.on_compile(kernel)
            output = nvrtc.compile_variant(kernel, target)
            return cache.Compiled(output.cubin or output.ptx, output.symbol)

        return (
            self.name,
            nvrtc.version(),
            target,
            *nvrtc.OPTIONS,
            kernel.expression,
            kernel.text,
            kernel.digest,
        ), build

    def bind(self, launches: Sequence[Launch], parameters: memoryview, ordinal: int) -> list[BoundLaunch]:
        """The driver takes the address of each parameter."""
        if missing := [kernel for kernel, _, _ in launches if ordinal not in kernel.loaded]:
            self._load(list(dict.fromkeys(missing)), ordinal)
        base, bound = ctypes.addressof(ctypes.c_char.from_buffer(parameters)), []
        table = array.array("Q", [base + start + offset for kernel, _, start in launches for offset in kernel.offsets])
        row = table.buffer_info()[0]
        for kernel, blocks, _ in launches:
            bound.append((kernel, blocks, kernel.loaded[ordinal][1], (row, table)))
            row += table.itemsize * len(kernel.offsets)
        return bound

    def describe(self) -> dict[str, str]:
        ordinal, version = self.current(), runtime.driverGetVersion()
        return {
            "card": runtime.getDeviceProperties(ordinal)["name"].decode(),
            "architecture": self._target(ordinal),
            "multiprocessors": str(self.cards[ordinal].multiprocessors),
            "CUDA driver": f"{version // 1000}.{version % 1000 // 10}",
            "NVRTC": nvrtc.version(),
            "CuPy": cupy.__version__,
        }

    def count(self) -> int:
        return len(self.cards)

    def current(self) -> int:
        return runtime.getDevice()

    def make_current(self, ordinal: int) -> None:
        runtime.setDevice(ordinal)

    def synchronize(self, ordinal: int) -> None:
        cupy.cuda.Device(ordinal).synchronize()

    def allocate(self, nbytes: int, ordinal: int) -> Buffer:
        self.free_unfreed()
        memory = allocating(ordinal, f"{nbytes} bytes", cupy.cuda.Memory, max(nbytes, 1))
        return self._leased(memory, nbytes)

    def allocate_host(self, nbytes: int) -> Buffer:
        arguments = max(nbytes, 1), runtime.hostAllocPortable
        memory = allocating(self.current(), f"{nbytes} bytes", cupy.cuda.PinnedMemory, *arguments)
        return self._leased(memory, nbytes)

    def _leased(self, memory: Any, nbytes: int) -> Buffer:
        weakref.finalize(lease := _Lease(), self.free_unfreed, memory).atexit = False
        return Buffer(memory.ptr, nbytes, lease)

    def free_unfreed(self, *more: object) -> None:
        """Freeing spoils a capture, and a collection can run in the middle of one. It is then put off."""
        unfreed.extend(more)
        if unfreed and not self.may_be_capturing():
            unfreed.clear()

    def release_unused(self, ordinal: int) -> None:
        with cupy.cuda.Device(ordinal):
            _release_unused()

    def locate(self, address: int) -> Location | None:
        try:
            found = runtime.pointerGetAttributes(address)
        except runtime.CUDARuntimeError:
            return None
        if found.type == runtime.memoryTypeUnregistered:
            return None
        return Location(found.type != runtime.memoryTypeHost, found.device)

    def create_stream(self, ordinal: int) -> Stream:
        with cupy.cuda.Device(ordinal):
            native = cupy.cuda.Stream(non_blocking=True)
        self._created.add(stream := CudaStream(self, ordinal, native.ptr, native))
        return stream

    def stream(self, ordinal: int, ptr: int = 0, native: Callable[[int], object] | None = None) -> Stream:
        if not ptr:
            return self.default_streams[ordinal]
        if known := self._borrowed.get((ordinal, ptr)):
            known.card = self.cards[ordinal]
            return known
        owner = native and native(ordinal)
        if not _is_lasting(owner):
            return CudaStream(self, ordinal, ptr, is_lasting=False)
        self._return_abandoned_streams()
        return self._borrowed.setdefault((ordinal, ptr), CudaStream(self, ordinal, ptr, owner))

    def _return_abandoned_streams(self) -> None:
        """Lets go of CuPy's streams that are idle, and on which nobody can queue more because nobody else has them."""
        with LOCK:
            candidates = [each for each in self._borrowed.copy().values() if type(each.owner) is cupy.cuda.Stream]
            abandoned = [each for each in candidates if sys.getrefcount(each.owner) <= 2]  # `each` and the argument
            if not abandoned or self.may_be_capturing():
                return
            for stream in abandoned:
                if getattr(stream.owner, "_foreign_stream_ref", None) is None and runtime.streamQuery(stream.ptr) == 0:
                    recycle_slot(stream)
                    del self._borrowed[stream.ordinal, stream.ptr]
                    stream.owner, stream.is_lasting = None, False

    def may_be_capturing(self) -> bool:
        torch = sys.modules.get("torch")
        try:
            if torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                return True
            known, current = [*self._borrowed.values(), *self._created], cupy.cuda.get_current_stream().ptr
            return bool(current and runtime.streamIsCapturing(current)) or any(s.is_capturing() for s in known)
        except RuntimeError:  # a spoiled capture, a forked child, or another thread that is making a stream
            return True

    def create_event(self, ordinal: int) -> Event:
        return CudaEvent(ordinal)
