"""The dot products and their handle."""

from __future__ import annotations

from typing import Any

from .._ops.dense import dot
from .._ops.types import COMPLEX64, FLOAT32
from ._calls import BLAS, Refusal, entry
from ._constants import BlasStatus
from ._dot_scratch import reserve_scratch, scratch_for
from ._handle import Handle
from ._memory import FLOAT
from ._operands import Operands
from ._overlap import View
from ._streams import Queue, queue_for
from ._values import INT64_MAX, INT64_MIN, integer


class BlasHandle(Handle):
    description = "a BLAS handle"
    refused_with = BlasStatus.ACLBLAS_STATUS_NOT_INITIALIZED


@entry(BLAS)
def aclblasCreate(out: Any) -> None:
    """Gives a handle for the current device, on its default stream."""
    BlasHandle.create(out)


@entry(BLAS)
def aclblasDestroy(handle: Any) -> None:
    """Destroys the handle. Work that it has queued still runs."""
    BlasHandle.check("handle", handle).destroy()


@entry(BLAS)
def aclblasSetStream(handle: Any, stream: Any) -> None:
    """Moves the handle to a stream, where its work follows what it has queued before."""
    BlasHandle.check("handle", handle).set_stream(stream)


@entry(BLAS)
def aclblasGetStream(handle: Any, out: Any) -> None:
    """Gives the handle's stream, as it was set."""
    BlasHandle.check("handle", handle).get_stream(out)


@entry(BLAS)
def aclblasSetWorkspace(handle: Any, workspace: Any, size: int) -> None:
    """Lends the handle device memory, to use wherever it is large enough. `None` with size 0 takes it back."""
    BlasHandle.check("handle", handle).set_workspace(workspace, size)


def _vector(operands: Operands, name: str, pointer: Any, n: int, increment: Any) -> tuple[int, int]:
    """The address of element 0, and the step from one element to the next."""
    step = integer(f"inc{name}", increment, INT64_MIN, INT64_MAX)
    if step == 0:
        raise Refusal(f"inc{name}", "not be 0", "is")
    if step == 1 or n <= 1:
        return operands.reads(name, pointer, 4 * n, FLOAT, nullable=not n), 1
    reach = 4 * (n - 1) * abs(step)
    address = operands.reads(name, pointer, reach + 4, FLOAT, View((n,), (abs(step),), 0, 4))
    return (address + reach if step < 0 else address), step


def _scratch(queue: Queue, is_needed: bool) -> tuple[int, bool]:
    if is_needed:
        return scratch_for(queue)
    reserve_scratch(queue)
    return 0, True


@entry(BLAS)
def aclblasSdot(handle: Any, n: int, x: Any, incx: int, y: Any, incy: int, result: Any) -> None:
    """Queues `*result = sum(x[i] * y[i])`, summed in fp64. A negative increment starts at the far end."""
    context = BlasHandle.check("handle", handle)
    n = max(integer("n", n, INT64_MIN, INT64_MAX), 0)
    operands = Operands(context.ordinal)
    x, incx = _vector(operands, "x", x, n, incx)
    y, incy = _vector(operands, "y", y, n, incy)
    result = operands.writes("result", result, 4, FLOAT)

    queue = context.queue()
    if context.workspace is not None and context.workspace_bytes >= (
        nbytes := dot.scratch_bytes(queue.stream.card.multiprocessors)
    ):
        scratch, is_clear = context.use_workspace(operands, nbytes), False
    else:
        scratch, is_clear = _scratch(queue, dot.needs_scratch(n, FLOAT32, FLOAT32))
    dot.dot(queue.stream, n, x, incx, FLOAT32, y, incy, FLOAT32, result, FLOAT32, scratch, is_clear)
    operands.keep_alive(queue)


def _complex_dot(x: Any, y: Any, result: Any, n: Any, stream: Any, flags: int) -> None:
    n = max(integer("n", n, INT64_MIN, INT64_MAX), 0)
    queue = queue_for("stream", stream)
    operands = Operands(queue.ordinal)
    x = operands.reads("x", x, 8 * n, FLOAT, nullable=not n)
    y = operands.reads("y", y, 8 * n, FLOAT, nullable=not n)
    result = operands.writes("result", result, 8, FLOAT)

    scratch, is_clear = _scratch(queue, dot.needs_scratch(n, COMPLEX64, COMPLEX64))
    dot.dot(queue.stream, n, x, 1, COMPLEX64, y, 1, COMPLEX64, result, COMPLEX64, scratch, is_clear, flags)
    operands.keep_alive(queue)


@entry(BLAS)
def aclblasCdotu(x: Any, y: Any, result: Any, n: int, stream: Any) -> None:
    """Queues `*result = sum(x[i] * y[i])` over `n` complex numbers, each a pair of floats."""
    _complex_dot(x, y, result, n, stream, 0)


@entry(BLAS)
def aclblasCdotc(x: Any, y: Any, result: Any, n: int, stream: Any) -> None:
    """Queues `*result = sum(conj(x[i]) * y[i])` over `n` complex numbers, each a pair of floats."""
    _complex_dot(x, y, result, n, stream, dot.CONJUGATE_X)
