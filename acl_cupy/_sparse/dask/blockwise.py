"""Sparse functions that work block by block."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from dask.base import tokenize

from ..._core.dask import block_task, check_lazy, lazy_array, places
from ..._core.interop.context import type_name


def check_sparse(operands: dict[str, Any]) -> None:
    check_lazy(operands)
    for name, array in operands.items():
        if array.ndim != 2:
            raise ValueError(f"{name} must have 2 dimensions, but has shape {array.shape}")
        if not hasattr(array._meta, "tocoo"):
            raise TypeError(
                f"{name} must have SciPy or CuPy sparse blocks, but the type of its meta is {type_name(array._meta)}"
            )


def blockwise(function: Callable[..., Any], operands: dict[str, Any], *, flips: bool = False, **options: Any) -> Any:
    """`function` of each set of matching blocks. If it `flips` a block, the blocks' places are flipped too."""
    check_sparse(operands)
    (first_name, first), *others = operands.items()
    for name, array in others:
        if array.shape != first.shape:
            raise ValueError(f"{name} must have {first_name}'s shape {first.shape}, but has shape {array.shape}")
        if array.chunks != first.chunks:
            # Rechunking row blocks to column blocks moves the whole matrix, so the caller should ask for it.
            raise ValueError(
                f"{name} must have {first_name}'s blocks, of up to {first.chunksize}, but has other blocks, of up to "
                f"{array.chunksize}; rechunk one of them, or turn blocks of rows into blocks of columns with tocsc"
            )
    call, step = functools.partial(function, **options), -1 if flips else 1
    meta = call(*(array._meta for array in operands.values()))  # bad options and types show now
    result = f"{function.__name__}-{tokenize(function, operands, options)}"
    tasks = (block_task((result, *place[::step]), call, operands, place) for place in places(first))
    return lazy_array(result, tasks, first.chunks[::step], meta, operands.values())
