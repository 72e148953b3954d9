"""Dot products of arrays in blocks: a 64-bit sum per block, and one more dot product that adds those in order."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.task_spec import Task

from .._core.dask import block_task, check_lazy, lazy_array, places

_SUM_TYPES = {"b": np.bool_, "c": np.complex128, "i": np.int64, "u": np.uint64}  # by the result's kind, or float64


def blockwise_dot(function: Callable[..., Any], x: Any, y: Any, out: Any, dtype: Any) -> Any:
    """`function` is `dot` or `vdot`. y is rechunked to x's blocks."""
    check_lazy({"x": x, "y": y})
    if out is not None:
        raise TypeError("out must be None for Dask arrays, whose result is lazy")
    if x.size != y.size or (function.__name__ == "dot" and (x.ndim, y.ndim) != (1, 1)):
        expected = "be vectors of one length" if function.__name__ == "dot" else "have the same number of elements"
        raise ValueError(f"x and y must {expected}, but have shapes {x.shape} and {y.shape}")
    if not x.size:  # Dask neither rechunks nor flattens an empty array
        x, y = (da.from_array(each._meta.ravel(), chunks=-1, asarray=False) for each in (x, y))
    elif x.shape != y.shape or not x.ndim:
        x, y = x.ravel(), y.ravel()
    operands = {"x": x, "y": y.rechunk(x.chunks)}
    meta = function(x._meta, y._meta, dtype=dtype)
    result = f"{function.__name__}-{tokenize(function, operands, dtype)}"
    of_block = functools.partial(function, dtype=_SUM_TYPES.get(meta.dtype.kind, np.float64))
    sums = [block_task((f"block-{result}", *place), of_block, operands, place) for place in places(x)]
    total = Task((result,), _total, function, meta.dtype, *(each.ref() for each in sums))
    return lazy_array(result, [*sums, total], (), meta[...], operands.values())


def _total(function: Callable[..., Any], dtype: np.dtype, *sums: Any) -> Any:
    library = np if isinstance(sums[0], np.generic) else sys.modules["cupy"]
    terms = library.stack(sums)
    # Real ones, so that an infinite part never meets an imaginary zero.
    return function(library.ones(len(sums), terms.real.dtype), terms, dtype=dtype)
