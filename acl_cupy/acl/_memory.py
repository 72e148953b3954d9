"""What the host can know about a pointer: which memory it is in, and how many bytes follow it."""

from __future__ import annotations

import bisect
import ctypes
import math
import sys
from typing import Any, NamedTuple

import numpy as np

from .._core.device import Buffer, get_device
from .._core.device.locking import LOCK
from .._core.device.selection import INSTALL_CUDA
from .._core.sizes import round_up
from ._calls import NullRefusal, Refusal, describe
from ._values import INT64_MAX, plain

HOST = -1  # in place of a device's ordinal
UNKNOWN_ROOM = 2**62  # of memory that another library allocated: more than exists, yet no offset overflows
_ALLOCATION_ALIGNMENT = 256  # so the padding after an allocation is no other's


class Element(NamedTuple):
    """What a pointer points to in the C prototype. An array must hold that, or else raw bytes or bits."""

    alignment: int
    name: str = "void"
    dtypes: frozenset[np.dtype] | None = None


def _dtypes(*codes: str) -> frozenset[np.dtype]:
    return frozenset(map(np.dtype, ("i1", "u1", "u4", *codes)))


INT = Element(4, "int32", _dtypes("i4"))
FLOAT = Element(4, "float32", _dtypes("f4", "c8"))
VOID = {alignment: Element(alignment) for alignment in (1, 2, 4, 8, 16)}

# The address, the bytes that follow it, its device, and the array's element type if it came as an array.
Memory = tuple[int, int, int, np.dtype | None]
NOWHERE: Memory = (0, 0, HOST, None)  # a null pointer to no bytes


class Allocation(int):
    """An address from `aclrtMalloc` or `aclrtMallocHost`. It knows that it was freed even when its memory is reused."""

    description = "an address"
    buffer: Buffer | None
    memory: Memory

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)


_live: list[Allocation] = []  # in order of address
_cupy_array: Any = None  # the class, known once the caller has passed one


def register(buffer: Buffer, ordinal: int) -> Allocation:
    allocation = Allocation(buffer.address)
    allocation.buffer, allocation.memory = buffer, (buffer.address, buffer.nbytes, ordinal, None)
    with LOCK:
        bisect.insort(_live, allocation)
    return allocation


def release(name: str, value: Any, *, on_host: bool) -> None:
    expected = f"be an address that {'aclrtMallocHost' if on_host else 'aclrtMalloc'} returned"
    address, _, ordinal, _ = _at_address(name, value, expected)
    if (ordinal == HOST) != on_host:
        raise Refusal(name, expected, f"is {where(ordinal)}")
    with LOCK:
        index = bisect.bisect_left(_live, address)
        if index == len(_live) or _live[index] != address:
            raise Refusal(name, expected, f"{address:#x} is not the start of such an allocation")
        allocation = _live.pop(index)
    allocation.buffer = None  # outside the lock, because CUDA waits here for queued work


def where(ordinal: int) -> str:
    return "host memory" if ordinal == HOST else f"memory of device {ordinal}"


def is_null(value: Any) -> bool:
    address = plain(value)
    return address is None or (type(address) is int and address == 0)


def _at_address(name: str, value: Any, expected: str) -> Memory:
    if type(value) is Allocation:
        if value.buffer is None:
            raise Refusal(name, expected, "has been freed")
        return value.memory
    address = value if type(value) is int else plain(value)
    if address is not None and (type(address) is not int or not 0 <= address <= INT64_MAX):
        raise Refusal(name, expected, f"is {describe(address)}")
    if not address:
        raise NullRefusal(name)
    with LOCK:
        index = bisect.bisect_right(_live, address)
        start, nbytes, ordinal, _ = _live[index - 1].memory if index else NOWHERE
    room = start + nbytes - address
    if room > 0:
        return address, room, ordinal, None
    if start and room > -_ALLOCATION_ALIGNMENT and address - start < round_up(nbytes or 1, _ALLOCATION_ALIGNMENT):
        return address, 0, ordinal, None
    if location := get_device().locate(address):
        return address, UNKNOWN_ROOM, location.ordinal if location.on_device else HOST, None
    if room == 0:  # C allows a pointer one past the end
        return address, 0, ordinal, None
    raise Refusal(name, expected, f"{address:#x} has been freed, or is in no memory that the device knows")


def device_memory(name: str, value: Any, writable: bool = False, or_page_locked: bool = False) -> Memory:
    kind = type(value)
    if kind is Allocation and value.buffer and value.memory[2] != HOST:
        return value.memory
    if kind is _cupy_array and (value.strides == (value.itemsize,) or value.flags.c_contiguous):  # the flags cost more
        data = value.data
        return data.ptr, value.nbytes, data.device_id, value.dtype
    expected = "be device memory (an address or a contiguous device array)"
    if kind is int or not _is_device_array(value):
        memory = _at_address(name, value, expected)
    else:
        memory = _of_device_array(name, value, expected, writable)
    if memory[2] == HOST and not or_page_locked:
        raise Refusal(name, expected, "is host memory")
    return memory


def _is_device_array(value: Any) -> bool:
    try:
        return hasattr(value, "__cuda_array_interface__")
    except Exception:
        return True  # one that will not share its memory, and is about to say why


def _of_device_array(name: str, array: Any, expected: str, writable: bool) -> Memory:
    global _cupy_array
    if get_device().name != "cuda":
        raise Refusal(name, "be the emulator's memory", f"is a CUDA array; to use the GPU, {INSTALL_CUDA}")
    _cupy_array = getattr(sys.modules.get("cupy"), "ndarray", None)
    try:
        interface = array.__cuda_array_interface__
        (address, read_only), shape, dtype = interface["data"], interface["shape"], np.dtype(interface["typestr"])
    except Exception as error:
        raise Refusal(name, expected, f"does not share its memory: {error}") from None
    nbytes, strides = math.prod(shape) * dtype.itemsize, interface.get("strides")
    if nbytes and strides and not is_dense(shape, strides, dtype.itemsize):
        raise Refusal(name, "be contiguous", f"has shape {shape} and strides of {strides} bytes")
    if writable and read_only:
        raise Refusal(name, "be writable", "is read-only")
    if hasattr(array, "is_conj") and (array.is_conj() or array.is_neg()):
        raise Refusal(name, "hold its values in memory", "is a lazily conjugated or negated view")
    if not nbytes:
        return 0, 0, get_device().current(), dtype
    return int(address), nbytes, _at_address(name, address, expected)[2], dtype


def is_dense(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int = 1) -> bool:
    """Whether the elements fill their memory from the first one up, in any order of the axes."""
    filled = itemsize
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride != filled:
            return False
        filled *= size
    return True


def host_memory(name: str, value: Any, *, writable: bool = False) -> Memory:
    expected = "be host memory (a contiguous buffer, or an address from aclrtMallocHost)"
    is_pointer = isinstance(value, ctypes._Pointer)
    if value is None or isinstance(value, int | np.integer | ctypes.c_void_p) or (is_pointer and not value):
        memory = _at_address(name, value, expected)
        if memory[2] != HOST:
            raise Refusal(name, expected, f"is {where(memory[2])}")
        return memory
    if _is_device_array(value):
        raise Refusal(name, expected, "is a device array")
    try:  # NumPy cannot export bfloat16 as a buffer, so its arrays are taken as they are
        array = value if isinstance(value, np.ndarray) else np.asarray(memoryview(value))
    except (TypeError, ValueError, NotImplementedError):
        raise Refusal(name, expected, f"is {describe(value)}") from None
    if not array.flags.forc:
        raise Refusal(name, "be contiguous", f"has shape {array.shape} and strides of {array.strides} bytes")
    if array.dtype.hasobject:
        raise Refusal(name, expected, "holds Python objects")
    if writable and not array.flags.writeable:
        raise Refusal(name, "be writable", "is read-only")
    return array.ctypes.data, array.nbytes, HOST, array.dtype


def fit(name: str, memory: Memory, nbytes: int, element: Element) -> int:
    """The address, if the memory can hold `nbytes` of `element`."""
    address, room, _, dtype = memory
    if dtype is not None and element.dtypes and room and dtype not in element.dtypes:
        raise Refusal(name, f"hold {element.name}", f"holds {dtype}")
    if address % element.alignment:
        raise Refusal(name, f"be aligned to {element.alignment} bytes", f"is at {address:#x}")
    if nbytes > room:
        raise Refusal(name, f"hold {nbytes} bytes", "no memory is so large" if room == UNKNOWN_ROOM else f"has {room}")
    return address
