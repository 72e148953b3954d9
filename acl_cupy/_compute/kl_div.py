"""Pointwise KL divergence of the array API, and its gradients."""

from __future__ import annotations

import math
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from .._interop import Context, context_for
from .._ops.dense import kl_div as ops
from .._ops.dense.kl_logits import real_type
from .._ops.dense.reduce import REAL_TYPES
from .._ops.plan import Shape, packed_spec
from .kl_checks import REAL_NAMES, accept_real, broadcast_shape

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
    count, batch = math.prod(shape[each] for each in axes), input[0] if input else 1
    divisor = {"sum": 1, "mean": count, "batchmean": batch}[reduction]
    return Reduced(tuple(shape[each] for each in range(rank) if each not in axes), tuple(sorted(axes)), divisor)


_reduced = lru_cache(1024)(reduced)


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
    shape, axes, divisor = _reduced((*input.shape,), (*target.shape,), reduction, None if axis is None else (*axis,))
    result = context.empty(
        packed_spec(shape, context.promote(input, target) if dtype is None else _result_type(context, dtype))
    )
    x, t = context.view(input), context.view(target)
    tensors = x, t, result
    _run(context, ops.forward(context.stream.card.multiprocessors, *tensors, axes, divisor, log_target, zero_is_nan))
    return context.deliver(result)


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
    _, axes, divisor = _reduced((*input.shape,), (*target.shape,), reduction, None if axis is None else (*axis,))
    x, t = context.view(input), context.view(target)
    if isinstance(grad_output, Real):
        grad_output = context.scalar(float(grad_output), real_type(x.dtype, t.dtype))
    upstream = context.view(accept_real(context, "grad_output", grad_output))
    by_input = context.empty(packed_spec(x.shape, x.dtype)) if wants_input else None
    by_target = context.empty(packed_spec(t.shape, t.dtype)) if wants_target else None
    tensors = upstream, x, t, by_input, by_target
    _run(context, ops.backward(context.stream.card.multiprocessors, *tensors, axes, divisor, log_target, zero_is_nan))
    return by_input and context.deliver(by_input), by_target and context.deliver(by_target)


def _run(context: Context, job: ops.Job) -> None:
    job.run(context.stream, job.workspace_bytes and context.scratch(job.workspace_bytes))
