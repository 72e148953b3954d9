"""Dot products."""

from __future__ import annotations

from typing import Any

from .._compute.dot import compute
from .._interop import is_tensor


def dot(x: Any, y: Any) -> Any:
    """The sum of `x * y`, multiplied and added in fp64 and rounded once.

    `x` and `y` are vectors of one length, with any strides, from one library and on one device. The result has rank 0
    and their promoted type; integers and booleans give the type of `x * 1.0`. PyTorch can differentiate it.

    >>> import acl_cupy, numpy as np
    >>> float(acl_cupy.dot(np.float32([1, 2, 3]), np.float32([1, 10, 100])))
    321.0
    """
    return _dot(x, y, False)


def vdot(x: Any, y: Any) -> Any:
    """The sum of `conj(x) * y`. In all else it is `dot`.

    >>> import acl_cupy, numpy as np
    >>> complex(acl_cupy.vdot(np.array([1 + 2j, 3 - 1j]), np.array([2j, 1 + 1j])))
    (6+6j)
    """
    return _dot(x, y, True)


def _dot(x: Any, y: Any, conjugate: bool) -> Any:
    if is_tensor(x):
        from .._torch.operators import dot

        return dot(x, y, conjugate)
    return compute(x, y, conjugate)
