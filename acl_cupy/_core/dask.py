"""What every graph shares: the checks of an operand, a task on blocks whose errors name them, and the lazy result."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from .interop.context import type_name

Place = tuple[int, ...]  # of a block in its array
Chunks = tuple[tuple[int, ...], ...]


class Promise(NamedTuple):
    """What a lazy operand says of one of its blocks. The result's `meta` and chunks rest on it."""

    name: str
    place: Place
    shape: tuple[int, ...]
    dtype: np.dtype

    def check(self, block: Any) -> None:
        shape, dtype = getattr(block, "shape", None), getattr(block, "dtype", None)
        if shape != self.shape:
            raise ValueError(f"{self.name} must have shape {self.shape}, as its chunks say, but has {shape}")
        if dtype != self.dtype:
            raise TypeError(f"{self.name} must hold {self.dtype}, as its meta says, but holds {dtype}")


def check_lazy(operands: dict[str, Any]) -> None:
    for name, array in operands.items():
        if not isinstance(array, da.Array):
            raise TypeError(f"{name} must be a Dask array, as every operand must if one is, not {type_name(array)}")
        if any(math.isnan(size) for size in array.shape):
            raise ValueError(f"{name} must have blocks of known sizes; call {name}.compute_chunk_sizes()")


def places(array: da.Array) -> Iterator[Place]:
    return itertools.product(*map(range, array.numblocks))


def block_task(key: tuple[Any, ...], function: Callable[..., Any], operands: dict[str, Any], place: Place) -> Task:
    """A task that calls `function` on each operand's block at `place`."""
    promises = [
        Promise(name, place, tuple(sizes[index] for sizes, index in zip(array.chunks, place, strict=True)), array.dtype)
        for name, array in operands.items()
    ]
    return Task(key, _call, function, promises, *(TaskRef((array.name, *place)) for array in operands.values()))


def _call(function: Callable[..., Any], promises: list[Promise], *blocks: Any) -> Any:
    try:
        for promise, block in zip(promises, blocks, strict=True):
            promise.check(block)
        return function(*blocks)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"in block {promises[0].place}: {error}") from error


def lazy_array(name: str, tasks: Iterable[Task], chunks: Chunks, meta: Any, operands: Iterable[Any]) -> da.Array:
    graph = HighLevelGraph.from_collections(name, {task.key: task for task in tasks}, dependencies=list(operands))
    array = da.Array(graph, name, chunks, dtype=meta.dtype)
    array._meta = meta  # the constructor would slice it, and put a NumPy array in its place if the library cannot
    return array
