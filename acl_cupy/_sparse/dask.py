"""Sparse matrices in blocks. Importing this imports Dask.

Most functions work block by block. The others give blocks of whole lines: rows for CSR, and columns for CSC.
Each block is converted once, by the eager function. The rest is an exchange: in each round, a task cuts one block into
ranges of lines, and another stacks the matching pieces of neighbouring blocks. So a task holds about one block.
"""

from __future__ import annotations

import functools
import itertools
import operator
import sys
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from dask.base import tokenize
from dask.task_spec import Task, TaskRef

from .._core.dask import block_task, check_lazy, lazy_array, places
from .._core.interop.context import type_name
from .._core.sizes import INT32_MAX, ceil_div
from .libraries.family import Order
from .libraries.lookup import family_named, family_of
from .operands import describe

# The most pieces that a task cuts or stacks. With no bound, a thousand blocks would take a million tasks.
FAN = 32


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


class Lines(NamedTuple):
    """A CSR or CSC block as plain arrays, whose size Dask can tell in any library, and so spill when it must."""

    length: int  # of a line
    pointers: Any
    indices: Any
    values: Any


def in_whole_lines(function: Callable[..., Any], a: Any, layout: str, option: str, per_block: Any, order: Order) -> Any:
    """`function` converts one block to `layout`. `order` is what stacking such blocks leaves true of every line."""
    check_sparse({"a": a})
    step = 1 if layout == "csr" else -1  # from (line, place within it) to (row, column), and back
    strips, parts = a.chunks[::step]
    # By default there are as many blocks as the operand has.
    width = max(ceil_div(max(strips), len(parts)), 1) if per_block is None else _checked_width(option, per_block)
    meta = function(a._meta)
    family = family_of("a", meta)
    result = f"{function.__name__}-{tokenize(function, a, width, FAN)}"
    convert, build = (
        functools.partial(_converted, function),
        functools.partial(_built, family.library, family.flavour, layout, order),
    )
    tasks: list[Any] = []
    widths: list[int] = []
    for strip, lines in enumerate(strips):
        bounds = [*range(0, lines or 1, width), lines]
        blocks: list[Any] = [(f"convert-{result}", *(strip, part)[::step]) for part in range(len(parts))]
        tasks += [block_task(key, convert, {"a": a}, key[1:]) for key in blocks]
        for place, key in enumerate(_exchange(blocks, bounds, f"{strip}-{result}", tasks), len(widths)):
            tasks.append(Task((result, *(place, 0)[::step]), build, TaskRef(key)))
        widths += [end - start for start, end in itertools.pairwise(bounds)]
    return lazy_array(result, tasks, (tuple(widths), (sum(parts),))[::step], meta, [a])


def _checked_width(option: str, per_block: Any) -> int:
    if isinstance(per_block, bool) or not isinstance(per_block, Integral):
        raise TypeError(f"{option} must be an integer, but is {per_block!r}")
    if per_block < 1:
        raise ValueError(f"{option} must be at least 1, but is {per_block}")
    return int(per_block)


def _exchange(blocks: list[Any], bounds: list[int], name: str, tasks: list[Any]) -> list[Any]:
    """Adds the tasks that take a stack of blocks to one block for each range of `bounds`, and gives those blocks."""
    ranges = len(bounds) - 1
    if len(blocks) == ranges == 1:
        return blocks
    rounds = next(count for count in itertools.count(1) if FAN**count >= max(len(blocks), ranges))
    # Both fans are spread evenly over the rounds, so that a block keeps its size from one round to the next.
    stacked, cut = (_root(count, rounds) for count in (len(blocks), ranges))
    edges = [ranges * part // cut for part in range(cut + 1)]
    offsets = [bounds[edge] - bounds[0] for edge in edges]
    round_name = f"{rounds}-{bounds[0]}-{bounds[-1]}-{len(blocks)}-{name}"
    cuts = [Task((f"cut-{round_name}", row), _cut, TaskRef(key), offsets) for row, key in enumerate(blocks)]
    tasks += cuts
    finished = []
    for part, (first, last) in enumerate(itertools.pairwise(edges)):
        pieces = [
            Task((f"piece-{round_name}", row, part), operator.getitem, whole.ref(), part)
            for row, whole in enumerate(cuts)
        ]
        stacks = [
            Task((f"stack-{round_name}", row, part), _stack, *(piece.ref() for piece in pieces[row : row + stacked]))
            for row in range(0, len(pieces), stacked)
        ]
        tasks += pieces + stacks
        finished += _exchange([stack.key for stack in stacks], bounds[first : last + 1], name, tasks)
    return finished


def _root(count: int, rounds: int) -> int:
    return next(fan for fan in itertools.count(1) if fan**rounds >= count)


def _converted(function: Callable[..., Any], block: Any) -> Lines:
    describe(("a",), (block,), reads_values=False).check_contents()  # cutting and stacking would hide a bad index
    matrix = function(block)
    return Lines(matrix.shape[1 if matrix.format == "csr" else 0], matrix.indptr, matrix.indices, matrix.data)


def _cut(block: Lines, offsets: Sequence[int]) -> list[Lines]:
    """The pieces are copies: a view would keep the whole block in memory until its last piece had gone."""
    starts = block.pointers[list(offsets)].tolist()
    return [
        Lines(
            block.length,
            block.pointers[left : right + 1] - start,
            block.indices[start:end].copy(),
            block.values[start:end].copy(),
        )
        for (left, right), (start, end) in zip(itertools.pairwise(offsets), itertools.pairwise(starts), strict=True)
    ]


def _stack(*pieces: Lines) -> Lines:
    """Puts pieces of the same lines end to end. Within a line they keep their order."""
    library = np if isinstance(pieces[0].values, np.ndarray) else sys.modules["cupy"]
    length, entries = sum(piece.length for piece in pieces), sum(len(piece.values) for piece in pieces)
    is_wide = max(length, entries) > INT32_MAX or any(piece.indices.itemsize == 8 for piece in pieces)
    index = np.dtype(np.int64 if is_wide else np.int32)
    pointers = functools.reduce(operator.add, (piece.pointers.astype(index) for piece in pieces))
    indices, values = library.empty(entries, index), library.empty(entries, pieces[0].values.dtype)
    cursors, offset = pointers[:-1].copy(), 0
    for piece in pieces:
        lengths = library.diff(piece.pointers)
        if len(piece.values):
            targets = library.repeat(cursors - piece.pointers[:-1], lengths) + library.arange(len(piece.values))
            indices[targets], values[targets] = piece.indices.astype(index) + offset, piece.values
        cursors += lengths
        offset += piece.length
    return Lines(length, pointers, indices, values)


def _built(library: str, flavour: str, layout: str, order: Order, block: Lines) -> Any:
    shape = len(block.pointers) - 1, block.length
    return family_named(library, flavour).build(layout, shape if layout == "csr" else shape[::-1], block[1:], order)
