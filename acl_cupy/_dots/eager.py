"""Dot products of the array API."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from .._core.interop import Context, context_for
from .._core.products import check_result_type
from .._core.specs import Shape, Spec, cached, packed_spec
from .._core.types import C_NAMES, NUMBER_C_NAMES
from .kernels import along_axis, flat_stride, of_all_elements, of_vectors, vecdot_shape

TYPE_NAMES = "16 to 64-bit floats, complex numbers, integers or booleans"


def compute(x: Any, y: Any, conjugate: bool, axis: int | None = None, dtype: Any = None, out: Any = None) -> Any:
    """The sums of `x * y` along `axis`, with `x` conjugated if asked. With no axis it is `dot`, or `vdot`."""
    context = context_for("x", x)
    x, y, signs = context.accept("x", x), context.accept("y", y), (conjugate, False, False)
    if context.has_lazy_flags:
        (x, x_is_conjugated, x_is_negated), (y, y_is_conjugated, y_is_negated) = map(context.unflagged, (x, y))
        signs = conjugate != x_is_conjugated, y_is_conjugated, x_is_negated != y_is_negated
    result_type = context.dtype(x)
    if dtype is not None or out is not None or x.dtype is not y.dtype or result_type not in C_NAMES:
        result_type = _result_type(context, x, y, axis, dtype, out)
    xs, ys, card = context.view(x), context.view(y), context.stream.card
    if axis is not None:
        result = _vecdot_spec(xs.spec.shape, ys.spec.shape, axis, result_type)
        program = along_axis(card, xs.spec, ys.spec, result, axis, signs)
    elif conjugate:
        if xs.spec.shape != ys.spec.shape and flat_stride(xs.spec) is None and flat_stride(ys.spec) is None:
            ys = context.view(y, packed=True)  # no strides describe both in one shape
        program = of_all_elements(card, xs.spec, ys.spec, result_type, signs)
    else:
        program = of_vectors(card, xs.spec, ys.spec, result_type, signs)
    if out is None:
        return context.deliver(context.execute(program, xs.address, ys.address)[0])
    target = context.destination(out, packed_spec((), result_type) if axis is None else result, {"x": x, "y": y})
    if axis is not None:
        program = along_axis(card, xs.spec, ys.spec, target.spec, axis, signs)
    context.run(program, xs.address, ys.address, target.address)
    return context.deliver_to(out, target)


@cached
def _vecdot_spec(x: Shape, y: Shape, axis: int, dtype: np.dtype) -> Spec:
    return packed_spec(vecdot_shape(x, y, axis), dtype)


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
    if (dtype := context.dtype(array)) not in NUMBER_C_NAMES:
        raise TypeError(f"{name} must hold {TYPE_NAMES}, not {array.dtype}")
    return dtype


def _named(context: Context, dtype: Any) -> np.dtype:
    with contextlib.suppress(TypeError):
        if (named := context.named_type(dtype)) in NUMBER_C_NAMES:
            return named
    raise TypeError(f"dtype must be a type of {TYPE_NAMES}, but is {dtype!r}")
