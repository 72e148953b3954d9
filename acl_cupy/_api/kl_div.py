"""Pointwise KL divergence, and its gradients."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from .._compute.kl_checks import check_choice
from .._compute.kl_div import Options, backward, forward
from .._interop import is_tensor

Axis = int | Sequence[int] | None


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
    if not isinstance(log_target, (int, np.bool_, np.integer)) or log_target not in (0, 1):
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
