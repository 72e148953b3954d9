"""The `device` level: a contender's launches are captured once and replayed, so that no host time is in its figure."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable
from typing import Any

from acl_cupy import acl

from .buffers import Buffer, ok, query
from .machine import Machine
from .measuring import Job


def preallocated_levels(machine: Machine) -> list[tuple[str, bool]]:
    """The levels of the C-shaped API, and whether each is captured. The emulator has no graphs."""
    return [("device", True), ("buffers", False)] if machine.is_cuda else [("buffers", False)]


@functools.cache
def capturing_stream(machine: Machine) -> Any:
    return machine.require_cuda("cupy").cuda.Stream(non_blocking=True)


@functools.cache
def sparse_handle(machine: Machine, captured: bool) -> Any:
    """A graph cannot wait for the host, so there the factors and the count stay on the device."""
    handle = query(acl.aclsparseCreate)
    if captured:
        ok(acl.aclsparseSetStream(handle, capturing_stream(machine)))
        ok(acl.aclsparseSetPointerMode(handle, acl.ACL_SPARSE_POINTER_MODE_DEVICE))
    return handle


@functools.cache
def blas_handle(machine: Machine, captured: bool) -> Any:
    handle = query(acl.aclblasCreate)
    if captured:
        ok(acl.aclblasSetStream(handle, capturing_stream(machine)))
    return handle


def replayed(machine: Machine, job: Job, *outputs: Buffer) -> Job:
    """`job` queues on the capturing stream. Its `outputs` are spoilt afterwards, so the check is of the replay."""
    stream = capturing_stream(machine)
    machine.stream.synchronize()
    job.run()  # compiles, and makes whatever a first call keeps
    stream.synchronize()
    stream.begin_capture()
    gc.disable()  # freeing a buffer waits for the device, which would spoil the capture
    try:
        job.run()
    except BaseException:
        with contextlib.suppress(RuntimeError):  # it would only say that the capture is spoilt
            stream.end_capture()
        raise
    finally:
        gc.enable()
    graph = stream.end_capture()
    for output in outputs:
        output.spoil()

    def replay(_kept_alive: Callable[[], object] = job.run) -> None:
        graph.launch()

    return job._replace(run=replay)
