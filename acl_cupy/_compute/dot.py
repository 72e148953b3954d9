"""Dot products of the array API."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._interop import Context, context_for
from .._ops.dense import dot as ops
from .._ops.plan import Array, packed_spec
from .._ops.types import C_NAMES


def compute(x: Any, y: Any, conjugate: bool) -> Any:
    context = context_for("x", x)
    x, x_is_conjugated, x_is_negated = context.unflagged(context.accept("x", x))
    y, y_is_conjugated, y_is_negated = context.unflagged(context.accept("y", y))
    if x.ndim != 1 or x.shape != y.shape:
        raise ValueError(f"x and y must be vectors of one length, but have shapes {(*x.shape,)} and {(*y.shape,)}")
    flags = (
        ops.CONJUGATE_X * (conjugate != x_is_conjugated)
        | ops.CONJUGATE_Y * y_is_conjugated
        | ops.NEGATE * (x_is_negated != y_is_negated)
    )
    result_type = context.dtype(x)
    if result_type in C_NAMES and x.dtype is y.dtype:
        xs, ys = context.view(x), context.view(y)
    else:
        xs, ys, result_type = _promoted(context, x, y)

    stream, n, result = context.stream, xs.shape[0], context.empty(packed_spec((), result_type))
    needs_scratch = ops.needs_scratch(n, xs.dtype, ys.dtype)
    scratch = context.scratch(ops.scratch_bytes(stream.card.multiprocessors)) if needs_scratch else 0
    operands = xs.address, xs.strides[0], xs.dtype, ys.address, ys.strides[0], ys.dtype
    ops.dot(stream, n, *operands, result.address, result_type, scratch, False, flags)
    return context.deliver(result)


def _promoted(context: Context, x: Any, y: Any) -> tuple[Array, Array, np.dtype]:
    """The kernel reads any mix of floating types, so only integers and booleans are converted."""
    for name, array in (("x", x), ("y", y)):
        if context.dtype(array) not in C_NAMES and context.dtype(array).kind not in "biu":
            raise TypeError(f"{name} must hold 16 to 64-bit floats, complex numbers or integers, not {array.dtype}")
    common = context.promote(x, y)
    xs, ys = (context.view(array, None if context.dtype(array) in C_NAMES else common) for array in (x, y))
    return xs, ys, common
