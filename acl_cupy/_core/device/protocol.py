"""What both devices offer. Running out of memory raises `MemoryError`; any other failure, a `RuntimeError`."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from .kernel import Variant


class DeviceError(RuntimeError):
    """No device is usable, or a kernel did not compile or run."""


class Buffer(NamedTuple):
    """Memory that lives until its last reference goes. Work that is already queued may still use it then."""

    address: int
    nbytes: int
    owner: object


class Location(NamedTuple):
    on_device: bool  # otherwise page-locked host memory
    ordinal: int


@dataclass(frozen=True, eq=False)
class Card:
    """All that a program may know of a device. It is hashed by identity, which keeps a program's look-up cheap."""

    multiprocessors: int
    capability: int  # 90 for sm_90
    tunings: tuple[Any, ...] = ()  # records that a test or the sweep imposes
    shared_bytes: int = 64 * 1024  # the most that one block can ask for; no supported card has less


class Launch(NamedTuple):
    kernel: Variant
    blocks: int
    start: int  # of its parameters, in a program's block


# A kernel, its blocks, and what its device needs to find it and its parameters.
BoundLaunch = tuple["Variant", int, Any, Any]


class Event(ABC):
    ordinal: int

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def is_done(self) -> bool:
        """Asks without waiting."""

    @abstractmethod
    def milliseconds_since(self, start: Event) -> float:
        """Both events must have been recorded and waited for."""


_kept_for_graphs: dict[int, object] = {}


class Stream(ABC):
    """An ordered queue of work on one device. Only `synchronize`, `read` and `write` wait."""

    device: Device
    ordinal: int
    card: Card
    ptr: int  # the cudaStream_t; 0 is the default stream
    is_lasting = True  # whether the handle is sure to name no other stream while this one has work pending

    @abstractmethod
    def launch(self, bound: BoundLaunch) -> None:
        """Queues it with its parameters as they are now."""

    @abstractmethod
    def fill(self, address: int, byte: int, nbytes: int) -> None: ...

    @abstractmethod
    def copy(self, destination: int, source: int, nbytes: int, owner: object = None) -> None:
        """Either side may be host memory. If it is pageable, `owner` lives until the copy has used it."""

    @abstractmethod
    def record(self, event: Event) -> None: ...

    @abstractmethod
    def mark(self) -> Event:
        """A new event, recorded here."""

    @abstractmethod
    def wait_for(self, event: Event) -> None: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def is_capturing(self) -> bool: ...

    @abstractmethod
    def temporary(self, nbytes: int) -> Buffer:
        """Pooled, uninitialised device memory for work on this stream alone."""

    def keep_if_captured(self, owner: object) -> None:
        """Call it for memory that queued work uses. Nothing tells when a graph is destroyed, so it stays for good."""
        if self.is_capturing():
            _kept_for_graphs[id(owner)] = owner

    def write(self, address: int, array: np.ndarray) -> None:
        packed = np.ascontiguousarray(array)
        self.copy(address, packed.ctypes.data, packed.nbytes, packed)
        self.synchronize()

    def read(self, address: int, shape: int | tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        collect = self.read_later(address, shape, dtype)
        self.synchronize()
        return collect()

    def read_later(self, address: int, shape: int | tuple[int, ...], dtype: DTypeLike) -> Callable[[], np.ndarray]:
        """Queues a read. Call the result once, after a wait for this stream. Only a small read is sure not to wait."""
        array = np.empty(shape, dtype)
        self.copy(array.ctypes.data, address, array.nbytes, array)
        return lambda: array


class Device(ABC):
    """All the GPUs of a machine, or the emulator. Each thread has its own current ordinal."""

    name: str  # "cuda" or "emulator"
    cards: list[Card]  # by ordinal
    reason: str = ""  # why this one is in use
    on_compile: Callable[[Variant], None] | None = None  # told before each compilation

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """The hardware and the software versions, for people to read."""

    @abstractmethod
    def bind(self, launches: Sequence[Launch], parameters: memoryview, ordinal: int) -> list[BoundLaunch]:
        """Ties launches to a block of parameters. It compiles, side by side, the kernels that no cache has."""

    @abstractmethod
    def count(self) -> int: ...

    @abstractmethod
    def current(self) -> int: ...

    @abstractmethod
    def make_current(self, ordinal: int) -> None: ...

    @abstractmethod
    def synchronize(self, ordinal: int) -> None: ...

    @abstractmethod
    def allocate(self, nbytes: int, ordinal: int) -> Buffer:
        """Unpooled device memory for any stream; the address is not null even for 0 bytes."""

    @abstractmethod
    def allocate_host(self, nbytes: int) -> Buffer:
        """Page-locked host memory, which kernels may also write."""

    @abstractmethod
    def release_unused(self, ordinal: int) -> None:
        """Frees what any allocator in the process holds unused, so that another can have it. It may wait."""

    @abstractmethod
    def locate(self, address: int) -> Location | None:
        """None for an address that the device does not know."""

    @abstractmethod
    def create_stream(self, ordinal: int) -> Stream:
        """A stream that orders itself against no other."""

    @abstractmethod
    def stream(self, ordinal: int, ptr: int = 0, native: Callable[[int], object] | None = None) -> Stream:
        """The default stream, or the caller's own cudaStream_t. `native(ordinal)` gives its library's object for it."""

    @abstractmethod
    def may_be_capturing(self) -> bool:
        """Whether a capture is known to be under way. Freeing memory or asking about an event could spoil it."""

    @abstractmethod
    def create_event(self, ordinal: int) -> Event: ...

    @contextlib.contextmanager
    def tuned_as(self, card: Card) -> Iterator[None]:
        """For tests and the sweep: the current device's default stream, and those opened meanwhile, have this card."""
        ordinal = self.current()
        actual = self.cards[ordinal]
        self.cards[ordinal] = self.stream(ordinal).card = card
        try:
            yield
        finally:
            self.cards[ordinal] = self.stream(ordinal).card = actual
