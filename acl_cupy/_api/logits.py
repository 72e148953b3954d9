"""The losses from logits."""

from __future__ import annotations

from numbers import Real
from typing import Any

from .._compute.kl_checks import check_choice
from .._compute.kl_logits import forward
from .._interop import is_tensor

_COLDEST, _HOTTEST = 1e-30, 1e30  # so that the temperature's inverse is an ordinary float32


def kl_div_from_logits(
    input: Any, target: Any, reduction: str = "mean", *, temperature: float = 1, mask: Any = None
) -> Any:
    """KL(softmax(target / temperature) ‖ softmax(input / temperature)) over the last axis, with no T² factor.

    The other axes are tokens, and broadcast. Logits may be -inf, and float16, bfloat16, float32 or float64; the result
    is float32, or float64 if either argument is. PyTorch can differentiate it by both. Swap them for the reverse KL.

    Args:
        reduction: "none" for a value a token, or their "sum" or "mean".
        temperature: a positive number.
        mask: a boolean a token. A false one is not read, gives 0, has no gradient and is left out of the mean, which
            is 0 if no token is left.

    >>> import acl_cupy, numpy as np
    >>> student, teacher = np.log([[1.0, 3.0], [1.0, 9.0]]), np.zeros((2, 2))
    >>> acl_cupy.kl_div_from_logits(student, teacher, "none").round(6)
    array([0.143841, 0.510826])
    >>> round(float(acl_cupy.kl_div_from_logits(student, teacher, temperature=2, mask=np.array([False, True]))), 6)
    0.143841
    """
    check_choice("reduction", reduction, ("none", "mean", "sum"))
    if not isinstance(temperature, (int, float, Real)):
        raise TypeError(f"temperature must be a real number, but is a {type(temperature).__name__}")
    if not _COLDEST <= temperature <= _HOTTEST:
        raise ValueError(f"temperature must be positive, from {_COLDEST} to {_HOTTEST}, but is {temperature}")
    if is_tensor(input):
        from .._torch.operators import kl_div_from_logits

        return kl_div_from_logits(input, target, mask, reduction, float(temperature))
    return forward(input, target, mask, reduction, float(temperature), False)[0]
