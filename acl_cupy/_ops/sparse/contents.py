"""Checks of what index arrays hold. Unlike the operators, the `find_` functions wait for their answer."""

from __future__ import annotations

import os
from typing import NamedTuple

import numpy as np

from ..._device import Kernel, Source, Stream
from ..._device.declarations import I64, Address, Int
from ..sizes import ceil_div
from ..types import INTEGER_C_NAMES
from .csr import Csr

THREADS, ITEMS = 256, 16
TILE = THREADS * ITEMS
_BLOCKS_PER_MULTIPROCESSOR = 4

SCRATCH_BYTES = 16
NO_FAULT = 2**32 - 1  # what a position holds until a kernel finds one

_SOURCE = Source("sparse/contents.cu", THREADS=THREADS, ITEMS=ITEMS)
INSPECT = Kernel(
    _SOURCE,
    "inspect_pattern",
    {"a": Csr, "rows": Int, "columns": Int, "stripe_entries": Int, "faults": Address},
    THREADS,
)
DIFFERENCE = Kernel(
    _SOURCE, "find_difference", {"actual": Address, "expected": Address, "count": I64, "first": Address}, THREADS
)
NARROW = Kernel(
    _SOURCE,
    "narrow_indices",
    {"source": Address, "stride": I64, "count": I64, "limit": I64, "out": Address, "first": Address},
    THREADS,
    samples=[("i64",)],
)


class Fault(NamedTuple):
    array: str  # "pointers" or "indices"
    position: int
    rule: str  # completes "array[position] ..."


class Findings(NamedTuple):
    """`struct FirstFaults` of contents.cu."""

    pointer: int
    range: int
    order: int


def checks_enabled() -> bool:
    return os.environ.get("ACL_CUPY_CHECK", "0") not in ("", "0")


def checks_apply(stream: Stream) -> bool:
    """A capture forbids waiting, and its arrays may not be filled until the graph runs."""
    return checks_enabled() and not stream.is_capturing()


def clear(stream: Stream, positions: int, nbytes: int) -> None:
    stream.fill(positions, 0xFF, nbytes)


def _blocks(stream: Stream, count: int) -> int:
    return min(max(ceil_div(count, TILE), 1), _BLOCKS_PER_MULTIPROCESSOR * stream.card.multiprocessors)


def _element(stream: Stream, array: int, position: int) -> int:
    return int(stream.read(array + 4 * position, (), np.int32))


def inspect(stream: Stream, rows: int, columns: int, pattern: Csr, findings: int) -> None:
    """Queues the search for `Findings`, into cleared memory."""
    blocks = _blocks(stream, rows + pattern.entries)
    share = ceil_div(pattern.entries, blocks)
    stream.launch(INSPECT[()], blocks, a=pattern, rows=rows, columns=columns, stripe_entries=share, faults=findings)


def narrow(
    stream: Stream, source: int, dtype: np.dtype, stride: int, count: int, limit: int, out: int, first: int
) -> None:
    """Queues a copy to int32, unless `out` is 0. The cleared word `first` gets the first place outside [0, limit]."""
    kernel, blocks = NARROW[INTEGER_C_NAMES[dtype]], _blocks(stream, count)
    stream.launch(kernel, blocks, source=source, stride=stride, count=count, limit=limit, out=out, first=first)


def explain(stream: Stream, rows: int, columns: int, pattern: Csr, found: Findings, *, rising: bool) -> Fault | None:
    base, end = pattern.base, pattern.base + pattern.entries
    if found.pointer != NO_FAULT:
        value = _element(stream, pattern.pointers, found.pointer)
        if found.pointer == 0 and value != base:
            rule = f"the first pointer must be {base}"
        elif value > end or found.pointer == rows:
            rule = f"with {pattern.entries} entries the pointers must end at {end}"
        else:
            rule = f"pointers must not decrease, and it follows {_element(stream, pattern.pointers, found.pointer - 1)}"
        return Fault("pointers", found.pointer, f"is {value}, but {rule}")
    position = min(found.range, found.order if rising else NO_FAULT)
    if position == NO_FAULT:
        return None
    if position == found.range:
        rule = f"must be at least {base} and below {columns + base}"
    else:
        rule = f"columns must rise within a row, and it follows {_element(stream, pattern.indices, position - 1)}"
    return Fault("indices", position, f"is {_element(stream, pattern.indices, position)}, but {rule}")


def find_fault(stream: Stream, rows: int, columns: int, pattern: Csr, scratch: int, *, rising: bool) -> Fault | None:
    """The first fault in the pointers or, failing that, in the indices."""
    if not pattern.pointers:
        return None
    clear(stream, scratch, SCRATCH_BYTES)
    inspect(stream, rows, columns, pattern, scratch)
    found = Findings(*stream.read(scratch, len(Findings._fields), np.uint32).tolist())
    return explain(stream, rows, columns, pattern, found, rising=rising)


def find_difference(stream: Stream, actual: int, expected: int, count: int, scratch: int) -> Fault | None:
    """Compares two arrays of pointers."""
    clear(stream, scratch, SCRATCH_BYTES)
    stream.launch(DIFFERENCE[()], _blocks(stream, count), actual=actual, expected=expected, count=count, first=scratch)
    position = int(stream.read(scratch, (), np.uint32))
    if position == NO_FAULT:
        return None
    values = _element(stream, actual, position), _element(stream, expected, position)
    return Fault("pointers", position, "is {}, but these operands give {}".format(*values))
