"""Device buffers and handles from the C-shaped API. NVIDIA's libraries are given the same addresses."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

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


@functools.cache
def handle(machine: Machine, create: Callable[..., Any]) -> Any:
    """One of each kind for a run."""
    return query(create)


class Buffer:
    """Device memory that starts as NaNs or -1s, so that an element which nothing wrote fails the check."""

    def __init__(self, machine: Machine, size: int, dtype: Any = np.uint8) -> None:
        self.stream, self.size, self.dtype = machine.stream, size, np.dtype(dtype)
        self.nbytes, pointer = size * self.dtype.itemsize, acl.Ref()
        ok(acl.aclrtMalloc(pointer, self.nbytes, acl.ACL_MEM_MALLOC_HUGE_FIRST))
        self.address: int = pointer.value
        weakref.finalize(self, acl.aclrtFree, self.address)
        self.stream.fill(self.address, 0xFF, self.nbytes)

    @classmethod
    def holding(cls, machine: Machine, host: np.ndarray, repeats: int = 1) -> Buffer:
        buffer = cls(machine, host.size * repeats, host.dtype)
        write_repeated(machine, buffer.address, host, repeats)
        return buffer

    def get(self) -> np.ndarray:
        return self.stream.read(self.address, self.size, self.dtype)


def write_repeated(machine: Machine, address: int, host: np.ndarray, repeats: int) -> None:
    machine.stream.write(address, host)
    for index in range(1, repeats):
        machine.stream.copy(address + index * host.nbytes, address, host.nbytes)


class HostMatrix(NamedTuple):
    """Raw arrays, which SciPy's constructor would refuse or repair if they were wrong."""

    data: np.ndarray
    indptr: np.ndarray
    indices: np.ndarray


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

    def get(self) -> HostMatrix:
        return HostMatrix(*(buffer.get() for buffer in self.buffers))
