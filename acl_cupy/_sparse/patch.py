"""Routes the sums and conversions of `cupyx.scipy.sparse` through this library."""

from __future__ import annotations

import functools
import importlib
import threading
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from .._core.device import get_device
from .._core.sizes import INT32_MAX
from . import edges, sorting, sums
from .kernels import ordering
from .kernels.edges import lines
from .operands import describe

Method = Callable[..., Any]


def _sum_by_rows(a: Any, b: Any, alpha: int, beta: int) -> Any:
    dtype, is_plain = np.promote_types(a.dtype, b.dtype), alpha == beta == 1
    if a.shape != b.shape or (dtype.kind == "b" and not is_plain):
        return NotImplemented
    return sums.add((a, b), None if is_plain else (alpha, beta), dtype)


def _sum_by_columns(a: Any, b: Any, alpha: int, beta: int) -> Any:
    total = _sum_by_rows(a.T, b.T, alpha, beta)
    return total if total is NotImplemented else total.T


def _flipped(a: Any, result: Any) -> Any:
    """CuPy hands the flag on. Its public property would wait where the flag is not yet known."""
    if getattr(a, "_has_canonical_format", False):
        result.has_canonical_format = True
    return result


def _sum_triplets(a: Any) -> None:
    if not a.has_canonical_format:
        indices = importlib.import_module("cupy").stack([a.row, a.col])
        joined = edges.coalesce(
            indices, a.data, a.shape, "sum", label=lambda axis, at: f"a.{('row', 'col')[axis]}[{at}]"
        )
        (a.row, a.col), a.data, a.has_canonical_format = joined.indices, joined.values, True


def _sum_compressed(a: Any) -> None:
    """As in CuPy, a set flag is believed, and a matrix that is found canonical keeps its arrays."""
    if getattr(a, "_has_canonical_format", False):
        return
    operands = describe(("a",), (a,))
    operands.require_waiting()
    if not operands.check_contents()[0]:
        joined = sorting.canonical(operands, a.format)
        a.indptr, a.indices, a.data = joined.indptr, joined.indices, joined.data
    a.has_canonical_format = True


def _sort_indices(a: Any) -> None:
    """It writes the matrix's own arrays, so that a transpose which shares them is sorted too."""
    if getattr(a, "_has_sorted_indices", False):
        return
    _, context, _, (stored,), index_dtype = operands = describe(("a",), (a,))
    operands.require_waiting()
    if not operands.check_contents()[0]:
        program = ordering.sorted_as(context.stream.card, stored.spec, a.format, "values", index_dtype)
        _, a.indices[...], a.data[...] = map(context.deliver, context.execute(program, *stored.addresses))
    a.has_sorted_indices = True


def _tocoo(a: Any, copy: bool = False) -> Any:
    _, context, _, (stored,), _ = describe(("a",), (a,), reads_values=False)
    own = context.deliver(context.execute(lines(context.stream.card, stored.spec), *stored.addresses)[0])
    indices, values = (a.indices.copy(), a.data.copy()) if copy else (a.indices, a.data)
    places = (own, indices) if a.format == "csr" else (indices, own)
    is_canonical = a.format == "csr" and getattr(a, "_has_canonical_format", False)
    return a._coo_container._from_parts(values, *places, a.shape, has_canonical_format=is_canonical)


# By module, class and method. CuPy's conversions to CSR and CSC ignore `copy`, and only those from COO sum duplicates.
_ROUTES: dict[tuple[str, str, str], Method] = {
    ("_csr", "_csr_base", "_add_sparse"): _sum_by_rows,
    ("_csc", "_csc_base", "_add_sparse"): _sum_by_columns,
    ("_csr", "_csr_base", "tocsc"): lambda a, copy=False: _flipped(a, sorting.csr2csc(a)),
    ("_csc", "_csc_base", "tocsr"): lambda a, copy=False: _flipped(a, sorting.transpose(a.T)),
    ("_coo", "_coo_base", "tocsr"): lambda a, copy=False: sorting.tocsr(a),
    ("_coo", "_coo_base", "tocsc"): lambda a, copy=False: sorting.tocsc(a),
    ("_csr", "_csr_base", "tocoo"): _tocoo,
    ("_csc", "_csc_base", "tocoo"): _tocoo,
    ("_csr", "_csr_base", "sort_indices"): _sort_indices,
    ("_csc", "_csc_base", "sort_indices"): _sort_indices,
    ("_coo", "_coo_base", "sum_duplicates"): _sum_triplets,
    ("_compressed", "_compressed_sparse_matrix", "sum_duplicates"): _sum_compressed,
}

_lock = threading.Lock()
_handles: set[CupyPatch] = set()
_originals: dict[tuple[type, str], Method] = {}


def _hook(module: str, kind: str, method: str) -> tuple[type, str]:
    owner = getattr(getattr(importlib.import_module("cupyx.scipy.sparse"), module, None), kind, object)
    if method not in vars(owner):
        version = importlib.import_module("cupy").__version__
        raise RuntimeError(f"patch_cupy needs CuPy 14.2 or 14.3, as {version} lacks {kind}.{method}")
    return owner, method


def _routed(ours: Method, original: Method) -> Method:
    @functools.wraps(original)
    def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
        is_ours = len(self.shape) == 2 and max(self.shape) <= INT32_MAX and get_device().name == "cuda"
        result = ours(self, *arguments, **keywords) if is_ours else NotImplemented
        return original(self, *arguments, **keywords) if result is NotImplemented else result

    return method


class CupyPatch:
    """What `patch_cupy` returns. CuPy stays patched until every handle has been undone."""

    def __init__(self) -> None:
        routes = {_hook(*place): ours for place, ours in _ROUTES.items()}  # all are found before any is replaced
        with _lock:
            if not _handles:
                for (owner, method), ours in routes.items():
                    _originals[owner, method] = vars(owner)[method]
                    setattr(owner, method, _routed(ours, _originals[owner, method]))
            _handles.add(self)

    def undo(self) -> None:
        """Gives up this handle. Doing so again has no effect."""
        with _lock:
            _handles.discard(self)
            while _originals and not _handles:
                (owner, method), original = _originals.popitem()
                setattr(owner, method, original)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch_cupy() -> CupyPatch:
    """Makes CuPy's own sparse matrices use this library, in every thread.

    It covers `+`, `-`, `tocsr`, `tocsc`, `tocoo`, `sum_duplicates` and `sort_indices`, and so the constructors that
    take `(values, (rows, columns))`. Results have the formats, types and flags that CuPy gives them. What this library
    cannot do is left to CuPy: arrays of one dimension, 2³¹ rows or columns, the difference of booleans, and everything
    while the emulator is in use.

    As in CuPy, `sum_duplicates` and `sort_indices` change the matrix, and do nothing if its flag says that there is no
    need. Otherwise they wait, and check its indices. `tocoo` does not wait, and shares the values unless `copy=True`.
    Given a bad index or pointer, it makes the first row (for CSC, column) -1, which the next call that waits refuses.

    Returns:
        A handle, whose `undo()` restores CuPy. It is also a context manager. The call may be repeated, and CuPy is
        restored when the last handle is undone.

    Raises:
        ImportError: CuPy is not installed.
        RuntimeError: This CuPy lacks a method that is to be replaced. Nothing is changed then.

    >>> import acl_cupy, cupy, cupyx.scipy.sparse
    >>> rows, columns = cupy.array([1, 0, 1]), cupy.array([0, 1, 0])
    >>> with acl_cupy.patch_cupy():
    ...     a = cupyx.scipy.sparse.csr_array((cupy.array([1.0, 2.0, 4.0]), (rows, columns)))
    ...     (a - a.T).data.tolist()
    [-3.0, 3.0]
    """
    return CupyPatch()
