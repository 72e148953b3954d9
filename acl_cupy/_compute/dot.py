"""Dot products of the array API."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from .._device import Card
from .._interop import Context, context_for
from .._ops.dense import dot, vecdot
from .._ops.dense.products import DOT_TYPES, Signs, check_result_type
from .._ops.dense.vecdot import flat_stride
from .._ops.plan import Plan, Spec, packed_spec, planner
from .._ops.types import C_NAMES
from .call import execute

TYPE_NAMES = "16 to 64-bit floats, complex numbers, integers or booleans"


def compute(x: Any, y: Any, conjugate: bool, axis: int | None = None, dtype: Any = None, out: Any = None) -> Any:
    """The sums of `x * y` along `axis`, with `x` conjugated if asked. With no axis it is `dot`, or `vdot`."""
    context = context_for("x", x)
    x, x_is_conjugated, x_is_negated = context.unflagged(context.accept("x", x))
    y, y_is_conjugated, y_is_negated = context.unflagged(context.accept("y", y))
    result_type = context.dtype(x)
    if dtype is not None or out is not None or x.dtype is not y.dtype or result_type not in C_NAMES:
        result_type = _result_type(context, x, y, axis, dtype, out)
    flattens, xs, ys = conjugate and axis is None, context.view(x), context.view(y)
    if flattens and xs.spec.shape != ys.spec.shape and flat_stride(xs.spec) is None and flat_stride(ys.spec) is None:
        ys = context.view(y, packed=True)  # no strides describe both in one shape

    signs = conjugate != x_is_conjugated, y_is_conjugated, x_is_negated != y_is_negated
    plan = _plan(context.stream.card, xs.spec, ys.spec, result_type, axis, flattens, signs)
    if out is None:
        return context.deliver(execute(context, plan, xs.address, ys.address)[0])
    (result,) = plan.outputs
    assert result
    target = context.destination(out, result, {"x": x, "y": y})
    if axis is not None:
        plan = vecdot.plan_along(context.stream.card, xs.spec, ys.spec, target.spec, axis, signs)
    workspace = plan.workspace_bytes and context.scratch(plan.workspace_bytes)
    plan.run(context.stream, xs.address, ys.address, target.address, workspace)
    return context.deliver_to(out, target)


@planner
def _plan(card: Card, x: Spec, y: Spec, dtype: np.dtype, axis: int | None, flattens: bool, signs: Signs) -> Plan:
    if axis is None:
        return (vecdot.plan_flattened if flattens else dot.plan)(card, x, y, dtype, signs)
    return vecdot.plan_along(card, x, y, packed_spec(vecdot.vecdot_shape(x.shape, y.shape, axis), dtype), axis, signs)


def _result_type(context: Context, x: Any, y: Any, axis: int | None, dtype: Any, out: Any) -> np.dtype:
    x_type, y_type = _held_by(context, "x", x), _held_by(context, "y", y)
    if dtype is not None:
        name, chosen = "dtype", _named(context, dtype)
    elif out is not None:
        name, chosen = "out's type", _held_by(context, "out", context.accept("out", out))
    elif x_type.kind in "biu" and y_type.kind in "biu":
        if axis is not None:
            return np.promote_types(x_type, y_type)  # PyTorch's rule is the same, where it has one
        return np.dtype(np.uint64 if x_type.kind == y_type.kind == "u" else np.int64)
    else:
        return context.promote(x, y)
    check_result_type(x_type, y_type, chosen, name)
    return chosen


def _held_by(context: Context, name: str, array: Any) -> np.dtype:
    if (dtype := context.dtype(array)) not in DOT_TYPES:
        raise TypeError(f"{name} must hold {TYPE_NAMES}, not {array.dtype}")
    return dtype


def _named(context: Context, dtype: Any) -> np.dtype:
    with contextlib.suppress(TypeError):
        if (named := context.named_type(dtype)) in DOT_TYPES:
            return named
    raise TypeError(f"dtype must be a type of {TYPE_NAMES}, but is {dtype!r}")
