"""Device buffers from the C-shaped API. NVIDIA's libraries are given the same addresses."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from acl_cupy import acl

from .machine import Machine


def ok(status: Any) -> None:
    if status != 0:
        raise RuntimeError(acl.aclGetRecentErrMsg())


def query(function: Callable[..., Any], *arguments: Any) -> Any:
    """The output of a call whose last parameter is one."""
    output = acl.Ref()
    ok(function(*arguments, output))
    return output.value


def bound(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Callable[..., Any]:
    return functools.partial(function, *arguments)


class Buffer:
    """Device memory that starts as NaNs or -1s, so that an element which nothing wrote fails the check."""

    def __init__(self, machine: Machine, size: int, dtype: Any = np.uint8) -> None:
        self.machine, self.stream, self.size, self.dtype = machine, machine.stream, size, np.dtype(dtype)
        self.nbytes, pointer = size * self.dtype.itemsize, acl.Ref()
        ok(acl.aclrtMalloc(pointer, self.nbytes, acl.ACL_MEM_MALLOC_HUGE_FIRST))
        self.address: int = pointer.value
        weakref.finalize(self, acl.aclrtFree, self.address)
        self.spoil()

    def spoil(self) -> None:
        self.stream.fill(self.address, 0xFF, self.nbytes)

    @classmethod
    def holding(cls, machine: Machine, host: np.ndarray, repeats: int = 1) -> Buffer:
        buffer = cls(machine, host.size * repeats, host.dtype)
        write_repeated(machine, buffer.address, host, repeats)
        return buffer

    def get(self) -> np.ndarray:
        return self.stream.read(self.address, self.size, self.dtype)

    def in_place(self) -> Any:
        """As an array of the machine's, valid while the buffer lives. The emulator's is a copy."""
        if not self.machine.is_cuda:
            return self.get()
        cuda = self.machine.arrays.cuda
        memory = cuda.UnownedMemory(self.address, self.nbytes, self, self.stream.ordinal)
        return self.machine.arrays.ndarray(self.size, self.dtype, cuda.MemoryPointer(memory, 0))


def write_repeated(machine: Machine, address: int, host: np.ndarray, repeats: int) -> None:
    machine.stream.write(address, host)
    for index in range(1, repeats):
        machine.stream.copy(address + index * host.nbytes, address, host.nbytes)


class Scalars:
    """The addresses of a sum's two factors and of its count: on the device or on the host, by the pointer mode."""

    def __init__(self, machine: Machine, factors: np.ndarray, on_device: bool) -> None:
        words = np.append(factors, np.float32(0))
        self._owner = Buffer.holding(machine, words) if on_device else words
        start = self._owner.address if isinstance(self._owner, Buffer) else words.ctypes.data
        *self.factors, self.count = range(start, start + words.nbytes, words.itemsize)


class Compressed:
    """The three buffers of a CSR or CSC matrix, in the order of the C signatures."""

    def __init__(self, values: Buffer, pointers: Buffer, indices: Buffer) -> None:
        self.buffers, self.nnz = (values, pointers, indices), values.size
        self.values, self.pointers, self.indices = self.addresses = [buffer.address for buffer in self.buffers]

    @classmethod
    def holding(cls, machine: Machine, a: Any) -> Compressed:
        return cls(*(Buffer.holding(machine, part) for part in (a.data, a.indptr, a.indices)))

    @classmethod
    def with_room_for(cls, machine: Machine, a: Any) -> Compressed:
        pointers, indices = (Buffer(machine, part.size, np.int32) for part in (a.indptr, a.indices))
        return cls(Buffer(machine, a.nnz, np.float32), pointers, indices)
