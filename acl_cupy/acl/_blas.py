"""The dot products and their handle."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._core.device import Card
from .._core.device.tickets import kept_workspace
from .._core.program import Program
from .._core.sizes import round_up
from .._core.specs import PACK_BYTES, Array, Spec, cached
from .._core.types import COMPLEX64, FLOAT32
from .._dots.kernels import of_vectors
from ._calls import BLAS, Refusal, entry
from ._constants import BlasStatus
from ._handle import Handle
from ._memory import FLOAT
from ._operands import Pointers
from ._streams import Queue, queue_for
from ._values import INT64_MAX, INT64_MIN, integer


class BlasHandle(Handle):
    description = "a BLAS handle"
    refused_with = BlasStatus.ACLBLAS_STATUS_NOT_INITIALIZED


@entry(BLAS)
def aclblasCreate(out: Any) -> None:
    """Stores in `out`, an `acl.Ref`, a handle for the current device, on its default stream."""
    BlasHandle.create(out)


@entry(BLAS)
def aclblasDestroy(handle: Any) -> None:
    """Destroys `handle`, which came from `aclblasCreate`. Work that it has queued still runs."""
    BlasHandle.check("handle", handle).destroy()


@entry(BLAS)
def aclblasSetStream(handle: Any, stream: Any) -> None:
    """Moves `handle` to `stream`, where its work follows what it has queued before.

    `stream` is one from `aclrtCreateStream`, a CuPy or PyTorch stream, or `None` for the default stream.
    """
    BlasHandle.check("handle", handle).set_stream(stream)


@entry(BLAS)
def aclblasGetStream(handle: Any, out: Any) -> None:
    """Stores in `out`, an `acl.Ref`, the stream of `handle` as it was set. The default stream is `None`."""
    BlasHandle.check("handle", handle).get_stream(out)


@entry(BLAS)
def aclblasSetWorkspace(handle: Any, workspace: Any, size: int) -> None:
    """Lends `handle` the `size` bytes of device memory at `workspace`, for partial sums.

    They are used wherever they are enough, which 64 KiB always is. `None` with size 0 takes them back.
    """
    BlasHandle.check("handle", handle).set_workspace(workspace, size)


def _vector(operands: Pointers, name: str, pointer: Any, n: int, increment: Any) -> tuple[int, int]:
    """The address of element 0, and the step from one element to the next."""
    step = integer(f"inc{name}", increment, INT64_MIN, INT64_MAX)
    if step == 0:
        raise Refusal(f"inc{name}", "not be 0", "is")
    if step == 1 or n <= 1:
        return operands.reads(name, pointer, 4 * n, FLOAT, nullable=not n), 1
    reach = 4 * (n - 1) * abs(step)
    address = operands.reads(name, pointer, reach + 4, FLOAT, Array(0, Spec(FLOAT32, (n,), (abs(step),))))
    return (address + reach if step < 0 else address), step


@cached
def _program(card: Card, dtype: np.dtype, n: int, incx: int, incy: int, conjugates: bool) -> Program:
    return of_vectors(card, Spec(dtype, (n,), (incx,)), Spec(dtype, (n,), (incy,)), dtype, (conjugates, False, False))


@entry(BLAS)
def aclblasSdot(handle: Any, n: int, x: Any, incx: int, y: Any, incy: int, result: Any) -> None:
    """Queues `*result = sum(x[i] * y[i])`, summed in fp64 and rounded once.

    Args:
        handle: from `aclblasCreate`. The work goes on its stream.
        n: the number of elements. If it is 0 or less, the result is 0, and `x` and `y` may be `None`.
        x, y: float32 values in device memory.
        incx, incy: the step between elements, in elements, and not 0. A negative one starts at the far end.
        result: device memory for one float32, which shares no element with `x` or `y`.

    Statuses:
        ACLBLAS_STATUS_NOT_INITIALIZED for a null or destroyed handle.
    """
    context = BlasHandle.check("handle", handle)
    n = max(integer("n", n, INT64_MIN, INT64_MAX), 0)
    operands = Pointers(context.ordinal)
    x, incx = _vector(operands, "x", x, n, incx)
    y, incy = _vector(operands, "y", y, n, incy)
    result = operands.writes("result", result, 4, FLOAT)

    queue = context.queue()
    program = _program(queue.stream.card, FLOAT32, n, incx, incy, False)
    if (nbytes := program.workspace_bytes) and context.workspace_bytes >= nbytes + PACK_BYTES:
        program.run(
            queue.stream, x, y, result, round_up(context.use_workspace(operands, nbytes + PACK_BYTES), PACK_BYTES)
        )
    else:
        _run_in_own_workspace(queue, program, x, y, result)
    operands.keep_alive(queue)


def _run_in_own_workspace(queue: Queue, program: Program, *addresses: int) -> None:
    stream, nbytes = queue.stream, program.workspace_bytes
    if (workspace := kept_workspace(stream, nbytes)) is not None:
        program.run(stream, *addresses, workspace)
    else:
        buffer = stream.temporary(nbytes)
        program.run(stream, *addresses, buffer.address)
        queue.hold([(buffer, nbytes)])


def _complex_dot(x: Any, y: Any, result: Any, n: Any, stream: Any, conjugates: bool) -> None:
    n = max(integer("n", n, INT64_MIN, INT64_MAX), 0)
    queue = queue_for("stream", stream)
    operands = Pointers(queue.ordinal)
    x = operands.reads("x", x, 8 * n, FLOAT, nullable=not n)
    y = operands.reads("y", y, 8 * n, FLOAT, nullable=not n)
    result = operands.writes("result", result, 8, FLOAT)

    _run_in_own_workspace(queue, _program(queue.stream.card, COMPLEX64, n, 1, 1, conjugates), x, y, result)
    operands.keep_alive(queue)


@entry(BLAS)
def aclblasCdotu(x: Any, y: Any, result: Any, n: int, stream: Any) -> None:
    """Queues `*result = sum(x[i] * y[i])` of complex numbers, summed in fp64 and rounded once.

    Args:
        x, y: consecutive complex numbers in device memory, each a pair of float32 values with the real part first.
        result: device memory for one such pair, apart from `x` and `y`.
        n: the number of complex elements. If it is 0 or less, the result is 0, and `x` and `y` may be `None`.
        stream: where the work goes; `None` is the default stream.
    """
    _complex_dot(x, y, result, n, stream, False)


@entry(BLAS)
def aclblasCdotc(x: Any, y: Any, result: Any, n: int, stream: Any) -> None:
    """Queues `*result = sum(conj(x[i]) * y[i])` of complex numbers, summed in fp64 and rounded once.

    `x`, `y`, `result`, `n` and `stream` are as for `aclblasCdotu`.
    """
    _complex_dot(x, y, result, n, stream, True)
