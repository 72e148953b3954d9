"""Pointwise KL divergence of the array API, and its gradients."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from .._core.checks import REAL_NAMES, accept_real, broadcast_shape
from .._core.device import Card
from .._core.interop import Context, context_for
from .._core.program import Program
from .._core.specs import Shape, Spec, cached, packed_spec
from .._core.types import FLOAT32, FLOAT64, REAL_TYPES
from .kernels import Formula, gradients_program, loss_program

Options = tuple[str, bool, Shape | None, bool]  # reduction, log_target, axes, and whether a zero target gives NaN


class Reduced(NamedTuple):
    shape: Shape  # the result's
    axes: Shape | None  # counted from 0
    divisor: int


def reduced(input: Shape, target: Shape, reduction: str, axis: Shape | None) -> Reduced:
    """Sizes may be symbolic, when PyTorch traces."""
    shape = broadcast_shape(input, target)
    if reduction == "none":
        return Reduced(shape, (), 1)
    rank = len(shape)
    axes = range(rank) if axis is None else {each % rank for each in axis if -rank <= each < rank}
    if axis is not None and len(axes) != len(axis):
        raise ValueError(f"axis must name distinct axes of the shape {shape}, but is {(*axis,)}")
    count, batch = math.prod([shape[each] for each in axes]), input[0] if input else 1
    divisor = {"sum": 1, "mean": count, "batchmean": batch}[reduction]
    return Reduced(tuple(shape[each] for each in range(rank) if each not in axes), tuple(sorted(axes)), divisor)


def _formula(x: Spec, t: Spec, options: Options) -> tuple[Shape, Formula]:
    reduction, log_target, axis, zero_is_nan = options
    shape, axes, divisor = reduced(x.shape, t.shape, reduction, axis)
    return shape, Formula(axes, divisor, log_target, zero_is_nan)


@cached
def _forward(card: Card, x: Spec, t: Spec, dtype: np.dtype, options: Options) -> Program:
    shape, formula = _formula(x, t, options)
    return loss_program(card, x, t, packed_spec(shape, dtype), formula)


@cached
def _backward(card: Card, x: Spec, t: Spec, upstream: Spec, wants: tuple[bool, bool], options: Options) -> Program:
    gradients = [packed_spec(of.shape, of.dtype) if wanted else None for of, wanted in zip((x, t), wants, strict=True)]
    return gradients_program(card, x, t, upstream, tuple(gradients), _formula(x, t, options)[1])


def _result_type(context: Context, dtype: Any) -> np.dtype:
    try:
        if (named := context.named_type(dtype)) in REAL_TYPES:
            return named
    except TypeError:
        pass
    raise TypeError(f"dtype must be {REAL_NAMES}, but is {dtype!r}")


def forward(
    input: Any, target: Any, reduction: str, log_target: bool, axis: Shape | None, zero_is_nan: bool, dtype: Any
) -> Any:
    context = context_for("input", input)
    input, target = accept_real(context, "input", input), accept_real(context, "target", target)
    dtype = context.promote(input, target) if dtype is None else _result_type(context, dtype)
    x, t = context.view(input), context.view(target)
    options = reduction, log_target, None if axis is None else (*axis,), zero_is_nan
    program = _forward(context.stream.card, x.spec, t.spec, dtype, options)
    return context.deliver(context.execute(program, x.address, t.address)[0])


def backward(
    grad_output: Any,
    input: Any,
    target: Any,
    reduction: str,
    log_target: bool,
    axis: Shape | None,
    zero_is_nan: bool,
    wants_input: bool,
    wants_target: bool,
) -> tuple[Any, Any]:
    """A gradient that is not wanted is None."""
    context = context_for("input", input)
    input, target = accept_real(context, "input", input), accept_real(context, "target", target)
    x, t = context.view(input), context.view(target)
    if isinstance(grad_output, Real):
        grad_output = context.scalar(float(grad_output), FLOAT64 if FLOAT64 in (x.dtype, t.dtype) else FLOAT32)
    upstream = context.view(accept_real(context, "grad_output", grad_output))
    options = reduction, log_target, None if axis is None else (*axis,), zero_is_nan
    program = _backward(context.stream.card, x.spec, t.spec, upstream.spec, (wants_input, wants_target), options)
    by_input, by_target = context.execute(program, x.address, t.address, upstream.address)
    return by_input and context.deliver(by_input), by_target and context.deliver(by_target)
