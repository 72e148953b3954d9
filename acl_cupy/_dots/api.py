"""Dot products."""

from __future__ import annotations

import operator
from numbers import Integral
from typing import Any

from .._core.interop import Dense, is_lazy, is_tensor
from .eager import compute


def dot(x: Dense, y: Dense, *, out: Dense | None = None, dtype: Any = None) -> Dense:
    """The sum of `x * y`, multiplied and added in fp64 and rounded once. No operand is rounded beforehand.

    Args:
        x, y: NumPy, CuPy or PyTorch vectors of one length, from one library and on one device. They may have any
            strides, and hold any mix of 16 to 64-bit floats, complex numbers, integers and booleans. Dask arrays
            give a lazy result.
        out: an array of rank 0 for the result, such as `h[i, j]` (in NumPy, `h[i, j, ...]`).
        dtype: the result's type, which `out` must then have. By default it is `out`'s, or else that of `x * y`, but
            integers and booleans give int64, or uint64 if both are unsigned. An integer result is exact, and wraps.

    Returns:
        `out`, or a new array of rank 0, which for NumPy is a scalar. Without `out`, PyTorch can differentiate it.

    Raises:
        TypeError: an argument's library or type is wrong, or the result's type is of a lower kind than an operand's.
        ValueError: the shapes or devices differ, or `out` is read-only or overlaps an operand.

    >>> import acl_cupy, numpy as np
    >>> float(acl_cupy.dot(np.float32([1, 2, 3]), np.float32([1, 10, 100])))
    321.0
    >>> int(acl_cupy.dot(np.array([2**60 + 1, 7]), np.array([3, -1]))) - 3 * 2**60
    -4
    """
    return _dot(x, y, False, None, dtype, out)


def vdot(x: Dense, y: Dense, *, out: Dense | None = None, dtype: Any = None) -> Dense:
    """The sum of `conj(x) * y` over all elements, each array taken in row-major order.

    It copies `y` if the shapes differ and neither operand's elements are evenly spaced in memory.

    Args:
        x, y: arrays with the same number of elements, of any shapes. In all else they are as for `dot`.
        out: an array of rank 0 for the result.
        dtype: the result's type, as for `dot`.

    Returns:
        `out`, or a new array of rank 0, which for NumPy is a scalar. Without `out`, PyTorch can differentiate it.

    Raises:
        TypeError: an argument's library or type is wrong, or the result's type is of a lower kind than an operand's.
        ValueError: the sizes or devices differ, or `out` is read-only or overlaps an operand.

    >>> import acl_cupy, numpy as np
    >>> complex(acl_cupy.vdot(np.array([1 + 2j, 3 - 1j]), np.array([2j, 1 + 1j])))
    (6+6j)
    >>> float(acl_cupy.vdot(np.array([[1, 2], [3, 4]]), np.array([[1, 10], [100, 1000]])))
    4321.0
    """
    return _dot(x, y, True, None, dtype, out)


def vecdot(x: Dense, y: Dense, *, axis: int = -1, out: Dense | None = None, dtype: Any = None) -> Dense:
    """The sums of `conj(x) * y` along an axis, as `numpy.vecdot` gives them, in one launch and as accurate as `dot`.

    Args:
        x, y: arrays of one length along `axis`, whose other axes broadcast. In all else they are as for `dot`.
        axis: the axis to sum over. It counts in each operand by itself, so 0 takes a matrix's columns with a vector.
        out: an array of the result's shape, with any strides.
        dtype: the result's type. By default it is `out`'s, or else that of `x * y`, so integers stay integers.

    Returns:
        `out`, or a new array of the other axes' broadcast shape. Without `out`, PyTorch can differentiate it.

    Raises:
        TypeError: an argument's library or type is wrong, or the result's type is of a lower kind than an operand's.
        ValueError: `axis`, the shapes or the devices do not fit, or `out` is read-only or overlaps an operand.

    >>> import acl_cupy, numpy as np
    >>> basis = np.array([[1, 2, 3], [4, 5, 6]])
    >>> acl_cupy.vecdot(basis, np.array([1, 10, 100]))
    array([321, 654])
    >>> acl_cupy.vecdot(basis, np.array([0.5, 1]), axis=0)
    array([4.5, 6. , 7.5])
    """
    if isinstance(axis, bool) or not isinstance(axis, (int, Integral)):
        raise TypeError(f"axis must be an integer, but is {axis!r}")
    return _dot(x, y, True, operator.index(axis), dtype, out)


def _dot(x: Dense, y: Dense, conjugate: bool, axis: int | None, dtype: Any, out: Dense | None) -> Dense:
    if is_tensor(x):
        import acl_cupy._dots.torch as of_tensors

        return of_tensors.dot(x, y, conjugate, axis, dtype, out)
    if axis is None and is_lazy(x):
        from .dask import blockwise_dot

        return blockwise_dot(vdot if conjugate else dot, x, y, out, dtype)
    return compute(x, y, conjugate, axis, dtype, out)
