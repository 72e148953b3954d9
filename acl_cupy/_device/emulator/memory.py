"""The emulator's memory: host allocations of the exact size, so that AddressSanitizer sees one byte too many."""

from __future__ import annotations

import bisect
import ctypes
import os
import threading
import weakref

from ..protocol import Buffer, Location

_POISON = 0xFB
_POISONED_BYTES = 1 << 28  # beyond this, pages stay untouched until a kernel uses them
_ALIGNMENT = 256

_libc = ctypes.CDLL(None)
_libc.posix_memalign.argtypes = [ctypes.POINTER(ctypes.c_void_p), ctypes.c_size_t, ctypes.c_size_t]
_libc.free.argtypes = [ctypes.c_void_p]


class _Owner:
    pass


class Memory:
    def __init__(self) -> None:
        self.capacity = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        self.used = 0
        # The garbage collector may add to this at any moment, so it takes no lock; `reclaim` does the freeing.
        self.dropped: list[int] = []
        self._lock = threading.Lock()
        self._starts: list[int] = []
        self._blocks: dict[int, tuple[int, bool]] = {}

    def allocate(self, nbytes: int, on_device: bool) -> Buffer:
        size, pointer = max(nbytes, 1), ctypes.c_void_p()
        with self._lock:
            if self.used + size > self.capacity or _libc.posix_memalign(pointer, _ALIGNMENT, size) or not pointer.value:
                raise MemoryError(f"cannot allocate {nbytes} bytes")
            address = pointer.value
            self.used += size
            self._blocks[address] = size, on_device
            bisect.insort(self._starts, address)
        ctypes.memset(address, _POISON, min(size, _POISONED_BYTES))
        owner = _Owner()
        weakref.finalize(owner, self.dropped.append, address)
        return Buffer(address, nbytes, owner)

    def reclaim(self, count: int) -> None:
        """Frees the first `count` dropped buffers. No queued work may use them."""
        with self._lock:
            for address in self.dropped[:count]:
                self.used -= self._blocks.pop(address)[0]
                del self._starts[bisect.bisect_left(self._starts, address)]
                _libc.free(address)
            del self.dropped[:count]

    def locate(self, address: int) -> Location | None:
        with self._lock:
            index = bisect.bisect_right(self._starts, address)
            if not index:
                return None
            start = self._starts[index - 1]
            size, on_device = self._blocks[start]
            return Location(on_device, 0) if address < start + size and start not in self.dropped else None
