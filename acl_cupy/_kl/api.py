"""Pointwise KL divergence, and its gradients."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from .._core.checks import check_choice
from .._core.interop import Dense, is_tensor
from .eager import Options, backward, forward

AxisOption = int | Sequence[int] | None


def kl_div(
    input: Dense,
    target: Dense,
    reduction: str = "mean",
    log_target: bool = False,
    *,
    axis: AxisOption = None,
    zero_target: str = "zero",
    dtype: Any = None,
) -> Dense:
    """The terms `target * (log(target) - input)`, reduced, as in `torch.nn.functional.kl_div`.

    A negative target gives NaN for its term and for the gradient by the target. A positive one with an input of -inf
    gives +inf for both. The gradient by the input is finite in either case.

    The operands may have any strides. At most 8 axes may remain once those that are contiguous in every array have
    been merged.

    Args:
        input: log-probabilities, as a NumPy, CuPy or PyTorch array of float16, bfloat16, float32 or float64.
        target: probabilities, from the same library and device, in any of those types. The two broadcast.
        reduction: "none", "sum", "mean", or "batchmean", which is the sum divided by `input.shape[0]`, taken before
            broadcasting and whatever `axis` is, or by 1 at rank 0. With no terms, a sum is 0 and a mean is NaN.
        log_target: whether `target` holds logarithms, which makes each term `exp(target) * (target - input)`.
        axis: the axis or axes to reduce; by default, all. "none" takes no `axis`.
        zero_target: a target of probability 0 contributes 0 under "zero", whatever the input, and so do its gradients.
            Under "nan", which the C-shaped API uses, the term and the gradient by the target are NaN. For a finite log
            target whose exponential underflows, they are NaN only if the input is -inf.
        dtype: the result's type; by default, the promoted type, or at least float32 under autocast.

    Returns:
        An array of the broadcast shape without the reduced axes, which for NumPy is a scalar at rank 0. PyTorch can
        differentiate it by both operands.

    Raises:
        TypeError: an operand's library or type is wrong, or that of `log_target`, `axis` or `dtype`.
        ValueError: the shapes do not broadcast, the devices differ, or `reduction`, `axis` or `zero_target` is unknown.

    >>> import acl_cupy, numpy as np
    >>> input, target = np.log([[0.25, 0.75], [0.5, 0.5]]), np.array([[0.5, 0.5], [1.0, 0.0]])
    >>> acl_cupy.kl_div(input, target, "sum", axis=-1).round(6)
    array([0.143841, 0.693147])
    """
    options = _options(reduction, log_target, axis, zero_target)
    if is_tensor(input):
        import acl_cupy._kl.torch as of_tensors

        return of_tensors.kl_div(input, target, options, dtype)
    return forward(input, target, *options, dtype)


def kl_div_backward(
    grad_output: Dense | float,
    input: Dense,
    target: Dense,
    reduction: str = "mean",
    log_target: bool = False,
    *,
    axis: AxisOption = None,
    zero_target: str = "zero",
) -> tuple[Dense, Dense]:
    """The gradients of `kl_div`, for callers who have no autograd.

    Args:
        grad_output: the gradient of `kl_div`'s result: an array of that shape, or one number. Where it is 0, a term
            adds nothing to either gradient, even if it is NaN.
        input, target, reduction, log_target, axis, zero_target: as they were for `kl_div`.

    Returns:
        The gradients by `input` and by `target`, each of its operand's shape and type, and summed over the axes along
        which that operand was broadcast.

    Raises:
        TypeError: as for `kl_div`, or `grad_output` is neither a number nor an array like the others.
        ValueError: as for `kl_div`, or `grad_output` has another shape.

    >>> import acl_cupy, numpy as np
    >>> by_input, by_target = acl_cupy.kl_div_backward(1, np.log([0.25, 0.75]), np.log([0.5, 0.5]), "sum", True)
    >>> by_input.round(6), by_target.round(6)
    (array([-0.5, -0.5]), array([0.846574, 0.297267]))
    """
    options = _options(reduction, log_target, axis, zero_target)
    if is_tensor(input):
        import acl_cupy._kl.torch as of_tensors

        return of_tensors.kl_div_backward(grad_output, input, target, options)
    return backward(grad_output, input, target, *options, True, True)


def _options(reduction: str, log_target: bool, axis: AxisOption, zero_target: str) -> Options:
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
