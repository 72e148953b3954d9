"""The runtime calls for the library, devices, streams and events."""

from __future__ import annotations

import ctypes
import os
from typing import Any

from .._core.device import get_device
from .._core.device.tickets import recycle_slot
from .._core.sizes import INT32_MAX
from ._calls import RUNTIME, Refusal, describe, entry, set_finalized
from ._constants import Status
from ._objects import object_output
from ._scalars import output
from ._streams import AclEvent, Queue, create_queue, queue_for, synchronize_device, used_ordinals
from ._values import integer


@entry(RUNTIME, starts_library=True)
def aclInit(config: str | bytes | os.PathLike | None = None) -> None:
    """Opens the device. It is needed only after `aclFinalize`, and may be repeated. The `config` file is not read.

    Args:
        config: `None` or a path.
    """
    if not isinstance(config, str | bytes | os.PathLike | None):
        raise Refusal("config", "be None or a path", f"is {describe(config)}")
    get_device()
    set_finalized(False)


@entry(RUNTIME)
def aclFinalize() -> None:
    """Waits for queued work. Every call then fails until the next `aclInit`; the array API is unaffected."""
    set_finalized(True)
    for ordinal in used_ordinals.copy():
        synchronize_device(ordinal)


def _ordinal(deviceId: Any) -> int:
    ordinal, count = integer("deviceId", deviceId, -INT32_MAX - 1, INT32_MAX), get_device().count()
    if not 0 <= ordinal < count:
        raise Refusal("deviceId", f"be from 0 to {count - 1}", f"is {ordinal}", Status.ACL_ERROR_INVALID_DEVICE)
    return ordinal


@entry(RUNTIME)
def aclrtSetDevice(deviceId: int) -> None:
    """Sets the calling thread's current device, which CuPy and PyTorch share.

    Args:
        deviceId: from 0 to one less than `aclrtGetDeviceCount` gives.

    Statuses:
        ACL_ERROR_INVALID_DEVICE if there is no such device.
    """
    get_device().make_current(_ordinal(deviceId))


@entry(RUNTIME)
def aclrtGetDevice(out: Any) -> None:
    """Gives the calling thread's current device.

    Args:
        out: an `acl.Ref`, which gets the device's number.
    """
    output("out", out, ctypes.c_int).value = get_device().current()


@entry(RUNTIME)
def aclrtGetDeviceCount(out: Any) -> None:
    """Gives the number of devices.

    Args:
        out: an `acl.Ref`, which gets the count. The emulator has one device.
    """
    output("out", out, ctypes.c_int).value = get_device().count()


@entry(RUNTIME)
def aclrtResetDevice(deviceId: int) -> None:
    """Waits for the device. It frees nothing, because other libraries in the process use the same context.

    Args:
        deviceId: from 0 to one less than `aclrtGetDeviceCount` gives.

    Statuses:
        ACL_ERROR_INVALID_DEVICE if there is no such device.
    """
    synchronize_device(_ordinal(deviceId))


@entry(RUNTIME)
def aclrtSynchronizeDevice() -> None:
    """Waits for every stream of the current device."""
    synchronize_device(get_device().current())


@entry(RUNTIME)
def aclrtCreateStream(out: Any) -> None:
    """Gives a stream on the current device. It orders itself against no other.

    Args:
        out: an `acl.Ref`, which gets the stream.
    """
    target = object_output("out", out)
    create_queue(get_device().current()).store(target)


@entry(RUNTIME)
def aclrtDestroyStream(stream: Any) -> None:
    """Waits for a stream from `aclrtCreateStream`, and destroys it.

    Args:
        stream: the stream. A handle that is set to it needs another before its next call.
    """
    queue = Queue.check("stream", stream)
    queue.synchronize()
    recycle_slot(queue.stream)
    queue.destroy()


@entry(RUNTIME)
def aclrtSynchronizeStream(stream: Any) -> None:
    """Waits for the work queued on the stream.

    Args:
        stream: from `aclrtCreateStream`, an object with `__cuda_stream__`, or `None` for the default stream.
    """
    queue_for("stream", stream).synchronize()


@entry(RUNTIME)
def aclrtCreateEvent(out: Any) -> None:
    """Gives an event on the current device.

    Args:
        out: an `acl.Ref`, which gets the event.
    """
    target, device = object_output("out", out), get_device()
    AclEvent(device.create_event(device.current())).store(target)


@entry(RUNTIME)
def aclrtDestroyEvent(event: Any) -> None:
    """Destroys the event. Waits that are already queued still hold.

    Args:
        event: from `aclrtCreateEvent`.
    """
    AclEvent.check("event", event).destroy()


@entry(RUNTIME)
def aclrtRecordEvent(event: Any, stream: Any) -> None:
    """Marks the end of the work queued on the stream so far.

    Args:
        event: from `aclrtCreateEvent`, on the stream's device.
        stream: from `aclrtCreateStream`, an object with `__cuda_stream__`, or `None` for the default stream.
    """
    mark, queue = AclEvent.check("event", event), queue_for("stream", stream)
    if mark.event.ordinal != queue.ordinal:
        raise Refusal("event", f"be on device {queue.ordinal}, as stream is", f"is on device {mark.event.ordinal}")
    queue.stream.record(mark.event)
    mark.is_recorded = True


@entry(RUNTIME)
def aclrtSynchronizeEvent(event: Any) -> None:
    """Waits for the work that the event marks, if any.

    Args:
        event: from `aclrtCreateEvent`.
    """
    AclEvent.check("event", event).event.synchronize()


@entry(RUNTIME)
def aclrtStreamWaitEvent(stream: Any, event: Any) -> None:
    """Makes the stream's later work wait for the event, which may be of another device. The host does not wait.

    Args:
        stream: from `aclrtCreateStream`, an object with `__cuda_stream__`, or `None` for the default stream.
        event: from `aclrtCreateEvent`.
    """
    queue_for("stream", stream).stream.wait_for(AclEvent.check("event", event).event)


@entry(RUNTIME)
def aclrtEventElapsedTime(out: Any, start: Any, end: Any) -> None:
    """Gives the milliseconds between two events that have been recorded and waited for.

    Args:
        out: an `acl.Ref`, which gets the time as a float.
        start, end: events of one device.

    Statuses:
        ACL_ERROR_RT_FAILURE until the device has reached both events.
    """
    target = output("out", out, ctypes.c_float)
    first, last = AclEvent.check("start", start), AclEvent.check("end", end)
    if first.event.ordinal != last.event.ordinal:
        raise Refusal("end", f"be on device {first.event.ordinal}, as start is", f"is on device {last.event.ordinal}")
    for name, mark in (("start", first), ("end", last)):
        if not mark.is_recorded:
            raise Refusal(name, "have been recorded", "has not")
        if not mark.event.is_done():
            raise Refusal(name, "have been waited for", "is still queued", Status.ACL_ERROR_RT_FAILURE)
    target.value = last.event.milliseconds_since(first.event)
