"""Sums, transposes and conversions of sparse matrices. Dask arrays of sparse blocks give lazy Dask arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, Protocol, TypeVar, overload

from .._core.interop import is_lazy, is_tensor, untraced
from .._core.interop.context import Dense, type_name
from . import edges, sorting, sums
from .libraries.family import Order
from .operands import numbered

_Result = TypeVar("_Result", covariant=True)
_Own = TypeVar("_Own")  # a tensor or a Dask array, whose class does not tell its layout


class _HasRows(Protocol[_Result]):
    """SciPy's and CuPy's matrices. A result is of the class that their own conversion gives."""

    def tocsr(self) -> _Result: ...


class _HasColumns(Protocol[_Result]):
    def tocsc(self) -> _Result: ...


@overload
def add(
    first: _HasRows[_Result], /, *others: Any, factors: Iterable[Any] | None = None, dtype: Any = None
) -> _Result: ...
@overload
def add(*matrices: _Own, factors: Iterable[Any] | None = None, dtype: Any = None) -> _Own: ...
@untraced
def add(*matrices: Any, factors: Iterable[Any] | None = None, dtype: Any = None) -> Any:
    """The sum `factors[0] * matrices[0] + factors[1] * matrices[1] + ...` of sparse matrices.

    The call waits for the size of the result; `plan_add` does that once for many sums. PyTorch can differentiate it by
    the matrices and by the factors.

    Args:
        matrices: One or more SciPy, CuPy or PyTorch sparse matrices of one shape, in any format. They may have
            unsorted entries and duplicates, and hold floats, complex numbers, integers or booleans. A tensor's
            values may have features.
        factors: For each matrix a number, or an array of rank 0 from its library, which is read in stream order.
            Without them, nothing is scaled.
        dtype: The type to compute in and return. It may be narrower than the terms, but not of a lower kind, such as
            an integer for floats.

    Returns:
        A canonical CSR matrix (sorted, with no duplicates) of the operands' library, with the union of their patterns,
        zeros included. Its type is the one that the library gives the same expression. Integers wrap, and booleans
        combine by OR.

    Raises:
        TypeError: There is no matrix, the libraries differ, or a type cannot be summed.
        ValueError: The shapes differ, an index is out of place, there are too many or too few factors, or an
            integer factor does not fit its term's type. A negative factor may still subtract unsigned values of the
            result's type.

    >>> import acl_cupy, scipy.sparse
    >>> k = scipy.sparse.csr_array([[0, 2], [3, 0]])
    >>> acl_cupy.add(k, k.T, scipy.sparse.eye_array(2, dtype=int), factors=(1, 1, -4)).toarray().tolist()
    [[-4, 5], [5, -4]]
    """
    terms = count_terms("add", matrices)
    scales = checked_factors(factors, terms)
    if is_lazy(matrices[0]):
        named = dict(zip(numbered("matrices", terms), matrices, strict=True))
        return _blockwise(add, named, factors=scales, dtype=dtype)
    if is_tensor(matrices[0]):
        import acl_cupy._sparse.torch.features as of_tensors

        return _linear(of_tensors.Addition(terms, dtype), matrices, scales or ())
    return sums.add(matrices, scales, dtype)


@overload
def csrgeam2(a: _HasRows[_Result], b: Any, alpha: Any = 1, beta: Any = 1) -> _Result: ...
@overload
def csrgeam2(a: _Own, b: Any, alpha: Any = 1, beta: Any = 1) -> _Own: ...
@untraced
def csrgeam2(a: Any, b: Any, alpha: Any = 1, beta: Any = 1) -> Any:
    """`alpha * a + beta * b`, in floating point. Apart from its types and their rounding, it is `add`.

    Args:
        a, b: SciPy, CuPy or PyTorch sparse matrices of one shape, in any format.
        alpha, beta: Numbers, or arrays of rank 0 from the matrices' library.

    Returns:
        A canonical CSR matrix of the operands' library, with the union of their patterns, zeros included. Its type is
        that of `a + b`, or float64 for integers and booleans. The factors never widen it, except to make it complex.

    Raises:
        TypeError: The libraries differ, or a type cannot be summed.
        ValueError: The shapes differ, or an index is out of place.

    >>> import acl_cupy, scipy.sparse
    >>> s = scipy.sparse.csr_array([[1.0, 2.0], [0.0, 3.0]])
    >>> acl_cupy.csrgeam2(s, s.T, beta=-1).data
    array([ 0.,  2., -2.,  0.])
    """
    if is_lazy(a):
        return _blockwise(csrgeam2, {"a": a, "b": b}, alpha=alpha, beta=beta)
    return _linear(sums.csrgeam2, (a, b), (alpha, beta))


@overload
def csr2csc(a: _HasColumns[_Result], *, columns_per_block: int | None = None) -> _Result: ...
@overload
def csr2csc(a: _Own, *, columns_per_block: int | None = None) -> _Own: ...
@untraced
def csr2csc(a: Any, *, columns_per_block: int | None = None) -> Any:
    """The same matrix stored by columns. Device data is not waited for, and PyTorch can differentiate it.

    Args:
        a: A SciPy, CuPy or PyTorch sparse matrix in any format, with values of any type of 1 to 16 bytes.
        columns_per_block: For a Dask array, the width of the result's blocks of whole columns. By default there are as
            many blocks as `a` has blocks of rows.

    Returns:
        A CSC matrix of `a`'s library, with sorted indices unless `a` is CSC, which is copied as it is. Values keep
        their bits, and zeros and duplicates stay, in their stored order. PyTorch allows no duplicates in CSC, so those
        of a tensor that is not coalesced are summed, which waits, and so raises `ValueError` in a graph capture.

    Raises:
        TypeError: `a` is not sparse, or its values are objects or too large.
        ValueError: Its arrays do not fit its shape. On the host, or with ACL_CUPY_CHECK=1, an index is out of place.
            Otherwise such an index gives an invalid result, which the next call that waits refuses.

    >>> import acl_cupy, scipy.sparse
    >>> columns = acl_cupy.csr2csc(scipy.sparse.csr_array([[1, 0, 2], [0, 3, 0]]))
    >>> columns.format, columns.data
    ('csc', array([1, 3, 2]))
    """
    if columns_per_block is not None or is_lazy(a):
        return _in_whole_lines(csr2csc, a, "csc", columns_per_block, Order.UNKNOWN)
    return _linear(sorting.csr2csc, (a,))


@overload
def transpose(a: _HasRows[_Result]) -> _Result: ...
@overload
def transpose(a: _Own) -> _Own: ...
@untraced
def transpose(a: Any) -> Any:
    """The transpose, which conjugates nothing. It is the arrays of `csr2csc(a)`, labelled as CSR.

    Args:
        a: A sparse matrix, as for `csr2csc`.

    Returns:
        A CSR matrix of `a`'s library, with the shape reversed.

    Raises:
        TypeError, ValueError: As `csr2csc` does.

    >>> import acl_cupy, scipy.sparse
    >>> acl_cupy.transpose(scipy.sparse.csr_array([[1, 0, 2]])).toarray().tolist()
    [[1], [0], [2]]
    """
    if is_lazy(a):
        return _blockwise(transpose, {"a": a}, flips=True)
    return _linear(sorting.transpose, (a,), transposes=True)


@overload
def tocsr(a: _HasRows[_Result], *, rows_per_block: int | None = None) -> _Result: ...
@overload
def tocsr(a: _Own, *, rows_per_block: int | None = None) -> _Own: ...
@untraced
def tocsr(a: Any, *, rows_per_block: int | None = None) -> Any:
    """The same matrix as canonical CSR: sorted, with duplicates summed and zeros kept.

    The call waits for the size of the result; `plan_add(a)` does that once for many sets of values. PyTorch can
    differentiate it.

    Args:
        a: A SciPy, CuPy or PyTorch sparse matrix in any format, such as the triplets of finite elements.
        rows_per_block: For a Dask array, the height of the result's blocks, which then hold whole rows. By default the
            result has `a`'s blocks.

    Returns:
        A new CSR matrix of `a`'s library and type. Integers wrap, and booleans combine by OR.

    Raises:
        TypeError: `a` is not sparse, or has duplicates of a type that cannot be summed.
        ValueError: Its arrays do not fit its shape, or an index is out of place.

    >>> import acl_cupy, scipy.sparse
    >>> triplets = scipy.sparse.coo_array(([1, 2, 4], ([1, 0, 1], [0, 1, 0])))
    >>> acl_cupy.tocsr(triplets).data
    array([2, 5])
    """
    if rows_per_block is not None:
        return _in_whole_lines(tocsr, a, "csr", rows_per_block, Order.CANONICAL)
    if is_lazy(a):
        return _blockwise(tocsr, {"a": a})
    return _linear(sorting.tocsr, (a,))


@overload
def tocsc(a: _HasColumns[_Result], *, columns_per_block: int | None = None) -> _Result: ...
@overload
def tocsc(a: _Own, *, columns_per_block: int | None = None) -> _Own: ...
@untraced
def tocsc(a: Any, *, columns_per_block: int | None = None) -> Any:
    """The same matrix as canonical CSC. In all but the layout it is `tocsr`.

    Args:
        a: A SciPy, CuPy or PyTorch sparse matrix in any format.
        columns_per_block: For a Dask array, the width of the result's blocks of whole columns. By default there are as
            many blocks as `a` has blocks of rows.

    Returns:
        A new CSC matrix of `a`'s library and type.

    Raises:
        TypeError, ValueError: As `tocsr` does.

    >>> import acl_cupy, scipy.sparse
    >>> triplets = scipy.sparse.coo_array(([1, 2, 4], ([1, 0, 1], [0, 1, 0])))
    >>> acl_cupy.tocsc(triplets).data
    array([5, 2])
    """
    if columns_per_block is not None or is_lazy(a):
        return _in_whole_lines(tocsc, a, "csc", columns_per_block, Order.CANONICAL)
    return _linear(sorting.tocsc, (a,))


@overload
def coalesce(
    indices: Dense, values: None = None, shape: Sequence[int] | None = None, *, reduce: str = "sum"
) -> tuple[Dense, None]: ...
@overload
def coalesce(
    indices: Dense, values: _Own, shape: Sequence[int] | None = None, *, reduce: str = "sum"
) -> tuple[Dense, _Own]: ...
@untraced
def coalesce(
    indices: Any, values: Any = None, shape: Sequence[int] | None = None, *, reduce: str = "sum"
) -> tuple[Any, Any]:
    """An edge list sorted by row and then column, with each place once.

    The call waits for the size of the result. Its time and memory follow the entries, not the shape. PyTorch can
    differentiate it by the values, to any order in reverse mode. Values that equal a maximum or minimum, as −0 does +0,
    share its gradient equally.

    Args:
        indices: A NumPy, CuPy or PyTorch array of integers, of shape (2, n) like an `edge_index`, or (1, n) like the
            indices of a sparse embedding's gradient.
        values: An array of the same library, of shape `(n, *features)`, or None.
        shape: A size for each row of `indices`, which the features' sizes may follow. Without it, an index may be
            anything from 0 to 2³¹ − 1. A shape that is not far larger than the list saves one wait.
        reduce: What the values at one place become: their "sum", "mean", "max" or "min", or the "first" or "last" in
            stored order. NaN wins a maximum and a minimum, and −0 is below +0. A mean of 16-bit floats is rounded
            once. "first" and "last" take any type of 1 to 16 bytes.

    Returns:
        The new indices and values, of the library and the types that were given. The values are None if none were.

    Raises:
        TypeError: The libraries differ, the indices are not integers, or `reduce` does not suit the values' type: a
            mean of integers or booleans, or a maximum or minimum of complex numbers.
        ValueError: A shape is wrong, an index is out of place, or `reduce` is unknown.

    >>> import acl_cupy, numpy
    >>> edges, weights = numpy.array([[1, 0, 1], [0, 1, 0]]), numpy.array([1.0, 2.0, 4.0])
    >>> [each.tolist() for each in acl_cupy.coalesce(edges, weights, reduce="max")]
    [[[0, 1], [1, 0]], [2.0, 4.0]]
    """
    if is_tensor(indices):
        import acl_cupy._sparse.torch.edges as of_tensors

        return of_tensors.coalesce(indices, values, shape, reduce)
    return edges.coalesce(indices, values, shape, reduce)[:2]


def count_terms(function: str, matrices: Sequence[Any]) -> int:
    if not matrices:
        raise TypeError(f"{function} needs at least one matrix")
    return len(matrices)


def checked_factors(factors: Iterable[Any] | None, terms: int) -> tuple[Any, ...] | None:
    if factors is None:
        return None
    if not (isinstance(factors, (list, tuple)) or _is_ordered(factors)):
        raise TypeError(f"factors must be a sequence with a factor for each term, but its type is {type_name(factors)}")
    factors = tuple(factors)
    if len(factors) != terms:
        raise ValueError(f"factors must have one for each of the {terms} terms, but has {len(factors)}")
    return factors


def _blockwise(function: Callable[..., Any], operands: dict[str, Any], **options: Any) -> Any:
    from .dask import blockwise

    return blockwise(function, operands, **options)


def _in_whole_lines(function: Callable[..., Any], a: Any, layout: str, per_block: int | None, order: Order) -> Any:
    option = "rows_per_block" if layout == "csr" else "columns_per_block"
    if not is_lazy(a):
        raise TypeError(f"{option} must be None unless a is a Dask array, but is {per_block!r}")
    from .dask import in_whole_lines

    return in_whole_lines(function, a, layout, option, per_block, order)


def _is_ordered(items: Any) -> bool:
    return hasattr(items, "__iter__") and getattr(items, "ndim", 1) > 0 and not isinstance(items, (Set, Mapping))


def _linear(compute: Callable[..., Any], matrices: Any, factors: Any = (), *, transposes: bool = False) -> Any:
    if is_tensor(matrices[0]):
        import acl_cupy._sparse.torch.matrices as of_tensors

        return of_tensors.linear(compute, matrices, factors, transposes)
    return compute(*matrices, *factors)
