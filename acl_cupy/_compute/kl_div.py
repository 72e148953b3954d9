"""Pointwise KL divergence of the array API, and its gradients."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from .._interop import Context, context_for, is_tensor
from .._ops.dense import kl_div as ops
from .._ops.dense.kl_logits import real_type
from .._ops.dense.reduce import REAL_TYPES
from .._ops.plan import Shape, packed_spec
from .kl_checks import REAL_NAMES, accept_real, broadcast_shape, check_choice

Axis = int | Sequence[int] | None
Options = tuple[str, bool, Shape | None, bool]  # reduction, log_target, axes, and whether a zero target gives NaN


def kl_div(
    input: Any,
    target: Any,
    reduction: str = "mean",
    log_target: bool = False,
    *,
    axis: Axis = None,
    zero_target: str = "zero",
    dtype: Any = None,
) -> Any:
    """The terms `target * (log(target) - input)`, reduced, as in `torch.nn.functional.kl_div`.

    `input` holds log-probabilities, and `target` probabilities or, with `log_target`, their logarithms. The two
    broadcast, and each may be float16, bfloat16, float32 or float64. PyTorch can differentiate the result by both.

    Args:
        reduction: "none", "sum", "mean", or "batchmean", which is the sum over `input.shape[0]`.
        axis: the axis or axes to reduce; by default, all.
        zero_target: a target of probability 0 contributes 0 under "zero", whatever the input, and NaN under "nan".
        dtype: the result's type; by default, the promoted type, or at least float32 under autocast.

    >>> import acl_cupy, numpy as np
    >>> input, target = np.log([[0.25, 0.75], [0.5, 0.5]]), np.array([[0.5, 0.5], [1.0, 0.0]])
    >>> acl_cupy.kl_div(input, target, "sum", axis=-1).round(6)
    array([0.143841, 0.693147])
    """
    options = _options(reduction, log_target, axis, zero_target)
    if is_tensor(input):
        from .._torch.operators import kl_div

        return kl_div(input, target, options, dtype)
    return forward(input, target, *options, dtype)


def kl_div_backward(
    grad_output: Any,
    input: Any,
    target: Any,
    reduction: str = "mean",
    log_target: bool = False,
    *,
    axis: Axis = None,
    zero_target: str = "zero",
) -> tuple[Any, Any]:
    """The gradients of `kl_div` by `input` and by `target`, each of its argument's shape and type.

    `grad_output` is the gradient of `kl_div`'s result: an array of that shape, or one number.

    >>> import acl_cupy, numpy as np
    >>> by_input, by_target = acl_cupy.kl_div_backward(1, np.log([0.25, 0.75]), np.log([0.5, 0.5]), "sum", True)
    >>> by_input.round(6), by_target.round(6)
    (array([-0.5, -0.5]), array([0.846574, 0.297267]))
    """
    options = _options(reduction, log_target, axis, zero_target)
    if is_tensor(input):
        from .._torch.operators import kl_div_backward

        return kl_div_backward(grad_output, input, target, options)
    return backward(grad_output, input, target, *options, True, True)


def _options(reduction: str, log_target: bool, axis: Axis, zero_target: str) -> Options:
    check_choice("reduction", reduction, ("none", "mean", "sum", "batchmean"))
    check_choice("zero_target", zero_target, ("zero", "nan"))
    if not isinstance(log_target, (bool, np.bool_)):
        raise TypeError(f"log_target must be True or False, but is {log_target!r}")
    if axis is None:
        return reduction, bool(log_target), None, zero_target == "nan"
    if reduction == "none":
        raise ValueError(f"axis must be None when reduction is 'none', but is {axis!r}")
    axes: Any = axis if isinstance(axis, (tuple, list)) else (axis,)
    for each in axes:
        if isinstance(each, bool) or not isinstance(each, (int, Integral)):
            raise TypeError(f"axis must be an integer or a tuple of them, but is {axis!r}")
    return reduction, bool(log_target), tuple([operator.index(each) for each in axes]), zero_target == "nan"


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
