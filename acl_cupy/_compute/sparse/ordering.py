"""Brings an operand to sorted CSR with stable transposes, into new arrays. The operand's own are only read."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._ops.sparse import csr2csc, duplicates, permute
from ..._ops.sparse.csr import Csr
from .call import Call
from .operand import Operand

_HALF = 16  # of a column's bits


class Payload(NamedTuple):
    """What moves with the entries: their values, or their stored places as int32. Address 0 stands for 0, 1, 2..."""

    address: int = csr2csc.NUMBER_THE_ENTRIES
    itemsize: int = 4
    holds_values: bool = False


PLACES = Payload()


class Rows(NamedTuple):
    pattern: Csr
    payload: Payload
    runs: int = 0  # if duplicates were joined: where each entry's own start in the payload


def new_rows(call: Call, rows: int, entries: int, like: Payload) -> Rows:
    pattern = Csr(call.indices(rows + 1), call.indices(entries), entries)
    return Rows(pattern, like._replace(address=call.context.scratch(like.itemsize * entries)))


def flip(
    call: Call, shape: tuple[int, int], source: Rows, into: Rows | None = None, *, coordinates: bool = False
) -> Rows:
    """The rows of the transpose. Those of a CSR source come out sorted."""
    (pattern, (values, itemsize, _), _), stream = source, call.stream
    into = into or new_rows(call, shape[1], pattern.entries, source.payload)
    workspace = call.workspace(
        csr2csc.workspace_bytes(shape[1], pattern.entries, itemsize, stream.card.multiprocessors)
    )
    outputs = into.pattern.pointers, into.pattern.indices, into.payload.address
    csr2csc.transpose(stream, *shape, pattern, values, itemsize, *outputs, workspace, coordinates=coordinates)
    return into


def _group_by(
    call: Call, keys: int, limit: int, others: int, entries: int, payload: Payload, into: Rows | None = None
) -> Rows:
    """Sorts coordinates by `keys`, which are below `limit`. The result's indices are the `others`."""
    return flip(call, (0, limit), Rows(Csr(others, keys, entries), payload), into, coordinates=True)


def is_hypersparse(operand: Operand) -> bool:
    """Whether a pointer for every column would dwarf the matrix. Sorting it then needs `PLACES` as the payload."""
    rows, columns = operand.shape
    return columns > (1 << 20) + 16 * (rows + operand.entries)


def _sort_hypersparse(call: Call, rows: int, source: Rows, into: Rows | None) -> Rows:
    """Sorts by each half of the column, and then by row."""
    pattern, entries = source.pattern, source.pattern.entries

    def gathered(array: int, order: int, shift: int = 0, bits: int = 32) -> int:
        out = call.indices(entries)
        permute.gather_indices(call.stream, entries, array, order, out, shift=shift, bits=bits)
        return out

    low = Csr(pattern.pointers, gathered(pattern.indices, 0, bits=_HALF), entries)
    by_low = flip(call, (rows, 1 << _HALF), Rows(low, PLACES))
    high = gathered(pattern.indices, by_low.payload.address, shift=_HALF)
    by_column = _group_by(call, high, 1 << (31 - _HALF), by_low.pattern.indices, entries, by_low.payload)
    order = by_column.payload.address
    places = Payload(gathered(source.payload.address, order))
    return _group_by(call, by_column.pattern.indices, rows, gathered(pattern.indices, order), entries, places, into)


def sorted_rows(operand: Operand, payload: Payload, into: Rows | None = None) -> Rows:
    """Duplicates end up side by side, in their stored order."""
    call, (rows, columns), stored = operand.call, operand.shape, Rows(operand.stored, payload)
    if operand.layout == "csc":
        return flip(call, (columns, rows), stored, into)
    if operand.layout == "coo" and (operand.canonical or is_hypersparse(operand)):
        first, second, entries, _ = operand.stored
        stored = _group_by(call, first, rows, second, entries, payload, into if operand.canonical else None)
    if operand.canonical:
        return stored
    if is_hypersparse(operand):
        return _sort_hypersparse(call, rows, stored, into)
    return flip(call, (columns, rows), flip(call, operand.shape, stored, coordinates=operand.layout == "coo"), into)


def join_duplicates(call: Call, rows: int, source: Rows) -> Rows:
    """Waits for the number of distinct entries."""
    stream, pattern = call.stream, source.pattern
    stripes = duplicates.stripe_count(pattern.entries, stream.card.multiprocessors)
    counts = call.indices(stripes)
    duplicates.count(stream, rows, pattern, counts)
    distinct = int(stream.read(counts, stripes, np.int32).sum())
    if distinct == pattern.entries:
        return source
    joined, runs = Csr(call.indices(rows + 1), call.indices(distinct), distinct), call.indices(distinct + 1)
    duplicates.join(stream, rows, pattern, counts, joined, runs)
    return Rows(joined, source.payload, runs)
