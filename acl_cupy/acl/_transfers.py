"""The runtime calls that allocate, copy and fill memory."""

from __future__ import annotations

import ctypes
from typing import Any

from .._core.device import get_device
from ._calls import RUNTIME, Refusal, entry
from ._constants import MallocPolicy, MemcpyKind
from ._memory import HOST, NOWHERE, VOID, Memory, device_memory, fit, host_memory, is_null, register, release
from ._operands import Pointers
from ._scalars import output
from ._streams import Queue, default_queue, queue_for
from ._values import SIZE_MAX, constant, integer

_FROM_DEVICE = (MemcpyKind.ACL_MEMCPY_DEVICE_TO_HOST, MemcpyKind.ACL_MEMCPY_DEVICE_TO_DEVICE)
_TO_DEVICE = (MemcpyKind.ACL_MEMCPY_HOST_TO_DEVICE, MemcpyKind.ACL_MEMCPY_DEVICE_TO_DEVICE)


@entry(RUNTIME)
def aclrtMalloc(out: Any, size: int, policy: int) -> None:
    """Gives the address of `size` bytes on the current device. Every policy does the same.

    Args:
        out: an `acl.Ref`, which gets the address, an `int` that supports arithmetic.
        size: in bytes. Even 0 gives an address that is not null.
        policy: ACL_MEM_MALLOC_HUGE_FIRST, ACL_MEM_MALLOC_HUGE_ONLY or ACL_MEM_MALLOC_NORMAL_ONLY.
    """
    target, device = output("out", out, ctypes.c_size_t), get_device()
    size = integer("size", size, 0, SIZE_MAX)
    constant("policy", policy, MallocPolicy)
    ordinal = device.current()
    target.value = register(device.allocate(size, ordinal), ordinal)


@entry(RUNTIME)
def aclrtFree(pointer: Any) -> None:
    """Frees memory from `aclrtMalloc`. Work that is already queued may still use it.

    Args:
        pointer: the address that it gave. A null or freed one is refused.
    """
    release("pointer", pointer, on_host=False)


@entry(RUNTIME)
def aclrtMallocHost(out: Any, size: int) -> None:
    """Gives the address of `size` bytes of page-locked host memory.

    Args:
        out: an `acl.Ref`, which gets the address.
        size: in bytes.
    """
    target = output("out", out, ctypes.c_size_t)
    target.value = register(get_device().allocate_host(integer("size", size, 0, SIZE_MAX)), HOST)


@entry(RUNTIME)
def aclrtFreeHost(pointer: Any) -> None:
    """Frees memory from `aclrtMallocHost`. Work that is already queued may still use it.

    Args:
        pointer: the address that it gave. A null or freed one is refused.
    """
    release("pointer", pointer, on_host=True)


def _count_within(limit_name: str, limit: Any, count: Any) -> tuple[int, int]:
    limit, count = integer(limit_name, limit, 0, SIZE_MAX), integer("count", count, 0, SIZE_MAX)
    if count > limit:
        raise Refusal("count", f"be at most {limit_name}, {limit}", f"is {count}")
    return limit, count


def _queue_beside(*memories: Memory) -> Queue:
    """The default stream of the device that holds the memory."""
    ordinals = [ordinal for _, _, ordinal, _ in memories if ordinal != HOST]
    return default_queue(ordinals[0] if ordinals else get_device().current())


def _copy(dst: Any, dstMax: Any, src: Any, count: Any, kind: Any, queue: Queue | None) -> Queue:
    kind = constant("kind", kind, MemcpyKind)
    dstMax, count = _count_within("dstMax", dstMax, count)
    find_dst = device_memory if kind in _TO_DEVICE else host_memory
    find_src = device_memory if kind in _FROM_DEVICE else host_memory
    target = NOWHERE if not dstMax and is_null(dst) else find_dst("dst", dst, writable=True)
    source = NOWHERE if not count and is_null(src) else find_src("src", src)
    fit("dst", target, dstMax, VOID[1])
    between_devices = queue is None and HOST != source[2] != target[2] != HOST
    queue = queue or _queue_beside(target, source)
    operands = Pointers(queue.ordinal)
    (Pointers(source[2]) if between_devices else operands).add("src", src, source, count, VOID[1], None, False)
    operands.add("dst", dst, target, count, VOID[1], None, True)
    if between_devices:
        default_queue(source[2]).synchronize()
    queue.stream.copy(target[0], source[0], count, (dst, src))
    operands.keep_alive(queue)
    return queue


@entry(RUNTIME)
def aclrtMemcpy(dst: Any, dstMax: int, src: Any, count: int, kind: int) -> None:
    """Copies `count` bytes, after the default stream's work, and waits. It does not wait for created streams.

    It can copy between devices, whereas `aclrtMemcpyAsync` stays within its stream's device.

    Args:
        dst: where the bytes go: an address, or a contiguous array.
        dstMax: the bytes that `dst` holds.
        src: where they come from. It may not overlap `dst`.
        count: how many bytes, at most `dstMax`.
        kind: ACL_MEMCPY_HOST_TO_DEVICE or one of its three siblings. It must match the two pointers.
    """
    _copy(dst, dstMax, src, count, kind, None).synchronize()


@entry(RUNTIME)
def aclrtMemcpyAsync(dst: Any, dstMax: int, src: Any, count: int, kind: int, stream: Any) -> None:
    """Queues a copy of `count` bytes. Leave host memory alone until the stream has been waited for.

    Args:
        dst: where the bytes go: an address, or a contiguous array.
        dstMax: the bytes that `dst` holds.
        src: where they come from. It may not overlap `dst`.
        count: how many bytes, at most `dstMax`.
        kind: ACL_MEMCPY_HOST_TO_DEVICE or one of its three siblings. It must match the two pointers.
        stream: from `aclrtCreateStream`, an object with `__cuda_stream__`, or `None` for the default stream.
    """
    _copy(dst, dstMax, src, count, kind, queue_for("stream", stream))


def _fill(pointer: Any, maxCount: Any, byte: Any, count: Any, queue: Queue | None) -> Queue:
    maxCount, count = _count_within("maxCount", maxCount, count)
    byte = integer("byte", byte, -128, 255)
    is_nothing = not maxCount and is_null(pointer)
    target = NOWHERE if is_nothing else device_memory("pointer", pointer, writable=True, or_page_locked=True)
    fit("pointer", target, maxCount, VOID[1])
    queue = queue or _queue_beside(target)
    operands = Pointers(queue.ordinal)
    queue.stream.fill(operands.add("pointer", pointer, target, count, VOID[1], None, True), byte & 0xFF, count)
    operands.keep_alive(queue)
    return queue


@entry(RUNTIME)
def aclrtMemset(pointer: Any, maxCount: int, byte: int, count: int) -> None:
    """Fills `count` bytes of device or page-locked memory, after the default stream's work, and waits.

    Args:
        pointer: an address, or a contiguous device array.
        maxCount: the bytes that it holds.
        byte: the value of each byte, from -128 to 255.
        count: how many bytes, at most `maxCount`.
    """
    _fill(pointer, maxCount, byte, count, None).synchronize()


@entry(RUNTIME)
def aclrtMemsetAsync(pointer: Any, maxCount: int, byte: int, count: int, stream: Any) -> None:
    """Queues a fill of `count` bytes of device or page-locked memory.

    Args:
        pointer: an address, or a contiguous device array.
        maxCount: the bytes that it holds.
        byte: the value of each byte, from -128 to 255.
        count: how many bytes, at most `maxCount`.
        stream: from `aclrtCreateStream`, an object with `__cuda_stream__`, or `None` for the default stream.
    """
    _fill(pointer, maxCount, byte, count, queue_for("stream", stream))
