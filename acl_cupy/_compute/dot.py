"""Dot products of the array API."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._interop import Context, context_for
from .._ops.dense import dot as ops
from .._ops.plan import Array
from .._ops.types import C_NAMES
from .call import execute


def compute(x: Any, y: Any, conjugate: bool) -> Any:
    context = context_for("x", x)
    x, x_is_conjugated, x_is_negated = context.unflagged(context.accept("x", x))
    y, y_is_conjugated, y_is_negated = context.unflagged(context.accept("y", y))
    result_type = context.dtype(x)
    if result_type in C_NAMES and x.dtype is y.dtype:
        xs, ys = context.view(x), context.view(y)
    else:
        xs, ys, result_type = _promoted(context, x, y)
    signs = conjugate != x_is_conjugated, y_is_conjugated, x_is_negated != y_is_negated
    plan = ops.plan(context.stream.card, xs.spec, ys.spec, result_type, signs)
    return context.deliver(execute(context, plan, xs.address, ys.address)[0])


def _promoted(context: Context, x: Any, y: Any) -> tuple[Array, Array, np.dtype]:
    """The kernel reads any mix of floating types, so only integers and booleans are converted."""
    for name, array in (("x", x), ("y", y)):
        if context.dtype(array) not in C_NAMES and context.dtype(array).kind not in "biu":
            raise TypeError(f"{name} must hold 16 to 64-bit floats, complex numbers or integers, not {array.dtype}")
    common = context.promote(x, y)
    xs, ys = (context.view(array, None if context.dtype(array) in C_NAMES else common) for array in (x, y))
    return xs, ys, common
