"""The emulator's memory: host allocations of the exact size, so that AddressSanitizer sees one byte too many."""

from __future__ import annotations

import bisect
import ctypes
import operator
import os
import weakref

from ..locking import LOCK
from ..protocol import Buffer, Location

_POISON = 0xFB
_POISONED_BYTES = 1 << 28  # beyond this, pages stay untouched until a kernel uses them
_ALIGNMENT = 256

_libc = ctypes.CDLL(None)
_libc.posix_memalign.argtypes = [ctypes.POINTER(ctypes.c_void_p), ctypes.c_size_t, ctypes.c_size_t]
_libc.free.argtypes = [ctypes.c_void_p]


class _Owner:
    pass


class _Block(weakref.ref):
    """An allocation, and a weak reference to its owner."""

    address = size = 0
    on_device = False


_ADDRESS = operator.attrgetter("address")


class Memory:
    """Each table changes in one step, in an order in which an interrupt can at worst leak one block."""

    def __init__(self) -> None:
        self.capacity = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        self.used = 0
        # The garbage collector may add to this at any moment, so it takes no lock; `reclaim` does the freeing.
        self.dropped: list[_Block] = []
        self._blocks: list[_Block] = []  # in order of address

    def allocate(self, nbytes: int, on_device: bool) -> Buffer:
        size, pointer, owner = max(nbytes, 1), ctypes.c_void_p(), _Owner()
        with LOCK:
            if self.used + size > self.capacity or _libc.posix_memalign(pointer, _ALIGNMENT, size) or not pointer.value:
                raise MemoryError(f"cannot allocate {nbytes} bytes")
            block = _Block(owner, self.dropped.append)
            block.address, block.size, block.on_device = pointer.value, size, on_device
            self.used += size
            bisect.insort(self._blocks, block, key=_ADDRESS)
        ctypes.memset(block.address, _POISON, min(size, _POISONED_BYTES))
        return Buffer(block.address, nbytes, owner)

    def reclaim(self) -> None:
        """Frees the dropped blocks. No queued work may use them, and the caller holds the lock."""
        while self.dropped:
            block = self.dropped.pop()
            if self._block_at(block.address) is block:  # an interrupt may have kept it from the table
                del self._blocks[bisect.bisect_left(self._blocks, block.address, key=_ADDRESS)]
                self.used -= block.size
                _libc.free(block.address)

    def locate(self, address: int) -> Location | None:
        with LOCK:
            block = self._block_at(address)
        return Location(block.on_device, 0) if block and block() else None

    def _block_at(self, address: int) -> _Block | None:
        index = bisect.bisect_right(self._blocks, address, key=_ADDRESS)
        block = self._blocks[index - 1] if index else None
        return block if block and address < block.address + block.size else None
