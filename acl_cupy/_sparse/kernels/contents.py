"""Checks of what index arrays hold. Unlike the operators, the `find_` functions wait for their answer."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from ..._core.device import Card, Kernel, Source, Stream
from ..._core.device.declarations import I64, Address
from ..._core.program import Program
from ..._core.sizes import ceil_div
from ..._core.specs import cached
from ..._core.tuning import Tuning, estimated
from .csr import C_INDEX, INT32, INT64, Csr, Sparse, offset_dtype

THREADS, ITEMS = 256, 16
SCRATCH_BYTES = 3 * INT64.itemsize  # for the position of each kind of fault
_NO_FAULT = -1  # what a position holds until a kernel finds one
_POSITIONS = {INT32: "u32", INT64: "u64"}


@dataclass(frozen=True)
class ContentsTuning(Tuning):
    resident: int = estimated(4, sweep=(2, 4))

    def blocks(self, card: Card, count: int) -> int:
        return min(max(ceil_div(count, THREADS * ITEMS), 1), self.resident * card.multiprocessors)


_SOURCE = Source("sparse/contents.cu", ContentsTuning, THREADS=THREADS, ITEMS=ITEMS)
INSPECT = Kernel(
    _SOURCE,
    "inspect_pattern",
    {"a": Csr, "rows": I64, "columns": I64, "stripe_entries": I64, "faults": Address},
    THREADS,
    samples=[("int", "int", "int"), ("i64", "i64", "i64")],
)
DIFFERENCE = Kernel(
    _SOURCE, "find_difference", {"actual": Address, "expected": Address, "count": I64, "first": Address}, THREADS
)
OUTSIDE = Kernel(
    _SOURCE,
    "find_outside",
    {"indices": Address, "count": I64, "size": I64, "first": Address},
    THREADS,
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


@cached
def _search_pattern(card: Card, blocks: int, offset: np.dtype, pointers: np.dtype, indices: np.dtype) -> Program:
    p = Program(card)
    a, rows, columns, share, faults = p.value(Csr), p.value(I64), p.value(I64), p.value(I64), p.input()
    kernel = INSPECT.variant(ContentsTuning.on(card), C_INDEX[pointers], C_INDEX[indices], C_INDEX[offset])
    p.fill(faults, 0xFF, SCRATCH_BYTES)
    p.launch(kernel, blocks, a=a, rows=rows, columns=columns, stripe_entries=share, faults=faults)
    return p


@cached
def _search_coordinates(card: Card, blocks: int, offset: np.dtype, rows: np.dtype, columns: np.dtype) -> Program:
    """After the number of entries and the scratch, it takes each axis's indices and size."""
    p = Program(card)
    entries, faults = p.value(I64), p.input()
    p.fill(faults, 0xFF, SCRATCH_BYTES)
    for dtype, first in (rows, faults), (columns, faults + offset.itemsize):
        kernel = OUTSIDE.variant(ContentsTuning.on(card), C_INDEX[dtype], _POSITIONS[offset])
        p.launch(kernel, blocks, indices=p.input(), size=p.value(I64), count=entries, first=first)
    return p


@cached
def _search_difference(card: Card, count: int) -> Program:
    p, tuning = Program(card), ContentsTuning.on(card)
    actual, expected, first, blocks = p.input(), p.input(), p.input(), tuning.blocks(card, count)
    p.fill(first, 0xFF, SCRATCH_BYTES)
    p.launch(DIFFERENCE.variant(tuning), blocks, actual=actual, expected=expected, count=count, first=first)
    return p


class PatternSearch:
    """Queues the search of compressed rows. Ask for its `fault` once, after a later wait."""

    def __init__(
        self, stream: Stream, shape: tuple[int, int], arrays: tuple[_Vector, _Vector], pattern: Csr, scratch: int
    ) -> None:
        self._stream, self._shape, self._arrays, self._pattern = stream, shape, arrays, pattern
        card, (rows, columns), (pointers, indices), entries = stream.card, shape, arrays, pattern.entries
        blocks, offset = ContentsTuning.on(card).blocks(card, rows + entries), offset_dtype(card, entries)
        program = _search_pattern(card, blocks, offset, pointers.dtype, indices.dtype)
        program.run(stream, pattern, rows, columns, ceil_div(entries, blocks), scratch, 0)
        self._collect = stream.read_later(scratch, 3, offset)

    def fault(self, rising: bool = False) -> Fault | None:
        """The first in the pointers or, failing that, in the indices. Disorder is last, unless `rising`."""
        stream, (rows, columns), (pointers, indices), base = self._stream, self._shape, self._arrays, self._pattern.base
        pointer, outside, unordered = self._collect().tolist()
        if pointer != _NO_FAULT:
            return _explain_pointer(stream, pointers, pointer, rows, self._pattern)
        if rising and unordered != _NO_FAULT and not 0 <= outside <= unordered:
            rule = f"columns must rise within a row, and it follows {indices.element(stream, unordered - 1)}"
            return indices.fault(unordered, indices.element(stream, unordered), rule)
        if outside != _NO_FAULT:
            is_wide = indices.dtype == INT64
            rule = _within(columns - 1) if is_wide else f"must be at least {base} and below {columns + base}"
            return indices.fault(outside, indices.element(stream, outside), rule)
        return None if unordered == _NO_FAULT else Fault("indices", unordered, "does not rise within its row", True)


class CoordinateSearch:
    """As `PatternSearch`, for a row and a column per entry."""

    def __init__(
        self, stream: Stream, shape: tuple[int, int], arrays: tuple[_Vector, _Vector], entries: int, scratch: int
    ) -> None:
        self._stream, self._shape, self._arrays = stream, shape, arrays
        card, (height, width), (rows, columns) = stream.card, shape, arrays
        blocks, offset = ContentsTuning.on(card).blocks(card, entries), offset_dtype(card, entries)
        program = _search_coordinates(card, blocks, offset, rows.dtype, columns.dtype)
        program.run(stream, entries, scratch, rows.address, height, columns.address, width, 0)
        self._collect = stream.read_later(scratch, 2, offset)

    def fault(self) -> Fault | None:
        for array, size, position in zip(self._arrays, self._shape, self._collect().tolist(), strict=True):
            if position != _NO_FAULT:
                return array.fault(position, array.element(self._stream, position), _within(size - 1))
        return None


Search = PatternSearch | CoordinateSearch


def search(stream: Stream, a: Sparse, scratch: int) -> Search:
    """For packed int32 or int64 index arrays."""
    spec, first, second = a.spec, a.first.address, a.second.address
    arrays = _Vector("pointers", first, spec.first.dtype), _Vector("indices", second, spec.second.dtype)
    if spec.layout == "coo":
        return CoordinateSearch(stream, spec.shape, arrays, spec.entries, scratch)
    return PatternSearch(stream, spec.shape_as(spec.layout), arrays, Csr(first, second, spec.entries), scratch)


def find_fault(stream: Stream, rows: int, columns: int, pattern: Csr, scratch: int, *, rising: bool) -> Fault | None:
    """The first fault in int32 pointers or, failing that, in the indices. Disorder is one only if they must rise."""
    pointers, indices = cast(int, pattern.pointers), cast(int, pattern.indices)
    if not pointers:
        return None
    arrays = _Vector("pointers", pointers, INT32), _Vector("indices", indices, INT32)
    queued = PatternSearch(stream, (rows, columns), arrays, pattern, scratch)
    stream.synchronize()
    fault = queued.fault(rising)
    return None if fault and fault.is_disorder else fault


def find_difference(stream: Stream, actual: int, expected: int, count: int, scratch: int) -> Fault | None:
    """Compares two arrays of int32 pointers."""
    _search_difference(stream.card, count).run(stream, actual, expected, scratch, 0)
    if (position := int(stream.read(scratch, (), INT32))) == _NO_FAULT:
        return None
    found, wanted = _Vector("pointers", actual, INT32), _Vector("pointers", expected, INT32)
    rule = f"these operands give {wanted.element(stream, position)}"
    return found.fault(position, found.element(stream, position), rule)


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


def _within(limit: int) -> str:
    return f"must be at least 0 and at most {limit}"
