"""Checks of what index arrays hold. Unlike the operators, the `find_` functions wait for their answer."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..._core.device import Card, Kernel, Source, Stream
from ..._core.device.declarations import I64, Address
from ..._core.program import launch_now
from ..._core.sizes import ceil_div
from ..._core.tuning import Tuning, estimated
from .csr import C_INDEX, INT32, INT64, Csr, offset_dtype
from .matrix import SparseSpec

SCRATCH_BYTES = 24
_NO_FAULT = -1  # what a position holds until a kernel finds one
_POSITIONS = {INT32: "u32", INT64: "u64"}


@dataclass(frozen=True)
class ContentsTuning(Tuning):
    threads: int = estimated(256)
    items: int = estimated(16)  # a thread's share of a tile
    resident: int = estimated(4)

    def blocks(self, card: Card, count: int) -> int:
        return min(max(ceil_div(count, self.threads * self.items), 1), self.resident * card.multiprocessors)


_SOURCE = Source("sparse/contents.cu", ContentsTuning)
INSPECT = Kernel(
    _SOURCE,
    "inspect_pattern",
    {"a": Csr, "rows": I64, "columns": I64, "stripe_entries": I64, "faults": Address},
    "threads",
    samples=[("int", "int", "int"), ("i64", "i64", "i64")],
)
DIFFERENCE = Kernel(
    _SOURCE, "find_difference", {"actual": Address, "expected": Address, "count": I64, "first": Address}, "threads"
)
OUTSIDE = Kernel(
    _SOURCE,
    "find_outside",
    {"indices": Address, "count": I64, "size": I64, "first": Address},
    "threads",
    [("i64", "u32")],
)


class Fault(NamedTuple):
    array: str  # "pointers" or "indices"; for COO, the rows or the columns
    position: int
    rule: str  # completes "array[position] ..."
    is_disorder: bool = False  # the matrix is valid, and merely has unsorted rows or duplicates


class _Vector(NamedTuple):
    name: str
    address: int
    dtype: np.dtype

    def element(self, stream: Stream, position: int) -> int:
        return int(stream.read(self.address + self.dtype.itemsize * position, (), self.dtype))

    def fault(self, position: int, value: int, rule: str) -> Fault:
        return Fault(self.name, position, f"is {value}, but {rule}")


def checks_enabled() -> bool:
    return os.environ.get("ACL_CUPY_CHECK", "0") not in ("", "0")


def checks_apply(stream: Stream) -> bool:
    """A capture forbids waiting, and its arrays may not be filled until the graph runs."""
    return checks_enabled() and not stream.is_capturing()


def inspect_matrix(
    stream: Stream, spec: SparseSpec, addresses: tuple[int, ...], scratch: int
) -> Callable[[], Fault | None]:
    """Queues the search of packed int32 or int64 index arrays. Call the result once, after a later wait.

    It gives the first fault in the pointers or, failing that, in the indices; disorder only if there is no other.
    """
    first, second = (
        _Vector("pointers", addresses[0], spec.first.dtype),
        _Vector("indices", addresses[1], spec.second.dtype),
    )
    entries = spec.second.shape[0]
    if spec.layout == "coo":
        return _inspect_coordinates(stream, spec.shape, (first, second), entries, scratch)
    rows, columns = spec.shape[::-1] if spec.layout == "csc" else spec.shape
    return _inspect_pattern(
        stream, rows, columns, (first, second), Csr(first.address, second.address, entries), scratch, rising=False
    )


def find_fault(stream: Stream, rows: int, columns: int, pattern: Csr, scratch: int, *, rising: bool) -> Fault | None:
    """The first fault in int32 pointers or, failing that, in the indices. Disorder is one only if they must rise."""
    if not pattern.pointers:
        return None
    arrays = _Vector("pointers", pattern.pointers, INT32), _Vector("indices", pattern.indices, INT32)
    explain = _inspect_pattern(stream, rows, columns, arrays, pattern, scratch, rising=rising)
    stream.synchronize()
    fault = explain()
    return None if fault and fault.is_disorder else fault


def find_difference(stream: Stream, actual: int, expected: int, count: int, scratch: int) -> Fault | None:
    """Compares two arrays of int32 pointers."""
    tuning = ContentsTuning.on(stream.card)
    kernel, blocks = DIFFERENCE.variant(tuning), tuning.blocks(stream.card, count)
    stream.fill(scratch, 0xFF, SCRATCH_BYTES)
    launch_now(stream, kernel, blocks, actual=actual, expected=expected, count=count, first=scratch)
    if (position := int(stream.read(scratch, (), INT32))) == _NO_FAULT:
        return None
    found, wanted = _Vector("pointers", actual, INT32), _Vector("pointers", expected, INT32)
    return found.fault(
        position, found.element(stream, position), f"these operands give {wanted.element(stream, position)}"
    )


def _inspect_pattern(
    stream: Stream,
    rows: int,
    columns: int,
    arrays: tuple[_Vector, _Vector],
    pattern: Csr,
    scratch: int,
    *,
    rising: bool,
) -> Callable[[], Fault | None]:
    (pointers, indices), card, base = arrays, stream.card, pattern.base
    tuning, offset = ContentsTuning.on(card), offset_dtype(card, pattern.entries)
    kernel = INSPECT.variant(tuning, C_INDEX[pointers.dtype], C_INDEX[indices.dtype], C_INDEX[offset])
    blocks = tuning.blocks(card, rows + pattern.entries)
    share = ceil_div(pattern.entries, blocks)
    stream.fill(scratch, 0xFF, SCRATCH_BYTES)
    launch_now(stream, kernel, blocks, a=pattern, rows=rows, columns=columns, stripe_entries=share, faults=scratch)
    collect = stream.read_later(scratch, 3, offset)

    def explain() -> Fault | None:
        pointer, outside, unordered = collect().tolist()
        if pointer != _NO_FAULT:
            return _explain_pointer(stream, pointers, pointer, rows, pattern)
        if rising and unordered != _NO_FAULT and not 0 <= outside <= unordered:
            rule = f"columns must rise within a row, and it follows {indices.element(stream, unordered - 1)}"
            return indices.fault(unordered, indices.element(stream, unordered), rule)
        if outside != _NO_FAULT:
            rule = (
                _within(columns - 1)
                if indices.dtype == INT64
                else f"must be at least {base} and below {columns + base}"
            )
            return indices.fault(outside, indices.element(stream, outside), rule)
        return None if unordered == _NO_FAULT else Fault("indices", unordered, "does not rise within its row", True)

    return explain


def _explain_pointer(stream: Stream, pointers: _Vector, position: int, rows: int, pattern: Csr) -> Fault:
    value, end = pointers.element(stream, position), pattern.base + pattern.entries
    if position == 0 and value == -1:
        rule = (
            f"the first pointer must be {pattern.base}. A transpose gives -1 if its operand has a bad index or "
            "pointer, and names that with ACL_CUPY_CHECK=1"
        )
    elif pointers.dtype == INT64 and not 0 <= value <= end:
        rule = _within(end)
    elif position == 0 and value != pattern.base:
        rule = f"the first pointer must be {pattern.base}"
    elif value > end or position == rows:
        rule = f"with {pattern.entries} entries the pointers must end at {end}"
    else:
        rule = f"pointers must not decrease, and it follows {pointers.element(stream, position - 1)}"
    return pointers.fault(position, value, rule)


def _inspect_coordinates(
    stream: Stream, shape: tuple[int, int], arrays: tuple[_Vector, _Vector], entries: int, scratch: int
) -> Callable[[], Fault | None]:
    tuning, offset = ContentsTuning.on(stream.card), offset_dtype(stream.card, entries)
    blocks = tuning.blocks(stream.card, entries)
    stream.fill(scratch, 0xFF, SCRATCH_BYTES)
    for (_, address, dtype), size, first in zip(arrays, shape, (scratch, scratch + offset.itemsize), strict=True):
        kernel = OUTSIDE.variant(tuning, C_INDEX[dtype], _POSITIONS[offset])
        launch_now(stream, kernel, blocks, indices=address, count=entries, size=size, first=first)
    collect = stream.read_later(scratch, 2, offset)

    def explain() -> Fault | None:
        for array, size, position in zip(arrays, shape, collect().tolist(), strict=True):
            if position != _NO_FAULT:
                return array.fault(position, array.element(stream, position), _within(size - 1))
        return None

    return explain


def _within(limit: int) -> str:
    return f"must be at least 0 and at most {limit}"
