"""What the routes of the transpose share: the description of one, and their tuning."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, NamedTuple

from ..._core.device import Card
from ..._core.device.declarations import I64, Address, Int, Pointer, constant, struct
from ..._core.sizes import ceil_div
from ..._core.tuning import Tuning, estimated, modelled

Bytes = Annotated[Pointer, "char*"]

THREADS = 256
DIGIT_BITS = constant("DIGIT_BITS", 10)  # the most that a tile is sorted by at once
VALUE_TYPES = {0: "Nothing", 1: "u8", 2: "u16", 4: "u32", 8: "u64"}  # what tiles carry, by its size
FULLEST = 0.88  # of a block's capacity, the most that the average bucket holds
_MARK_ITEMS, _MARK_RESIDENT = 4, 8  # the fewest indices per thread, and the most blocks per multiprocessor; estimated


@dataclass(frozen=True)
class TransposeTuning(Tuning):
    one_launch_entries: int = modelled(1 << 14, sweep=(1 << 13, 1 << 14, 1 << 15))
    # Per multiprocessor, where every block reads every index
    one_launch_reads: int = estimated(1 << 17, sweep=(1 << 15, 1 << 17, 1 << 19))
    tiled_entries: int = modelled(1 << 16, sweep=(1 << 12, 1 << 14, 1 << 16))  # per multiprocessor, at most
    # Per multiprocessor, the most columns beyond 8 per entry. A bucket takes a block even if it is nearly empty
    tiled_columns: int = modelled(1 << 16, sweep=(1 << 12, 1 << 16, 1 << 20))
    one_pass_entries: int = modelled(1 << 16, sweep=(1 << 14, 1 << 16, 1 << 18))  # per multiprocessor, at least
    one_pass_quads: int = modelled(11, sweep=(8, 11, 16))  # the most that the average slice may meet
    resident: int = modelled(3, sweep=(2, 3))  # the scatter's blocks per multiprocessor
    crowding_digits: int = modelled(192, sweep=(192, 1024))  # with more, a third block may crowd L2
    fewest_items: int = modelled(4, sweep=(4, 12))  # entries per thread, where the scatter's grid is underfilled
    # Up to here, each block adding the counts is quicker than a scan's launch
    unscanned_stripes: int = estimated(32, sweep=(16, 32, 64))


@struct
class SparseArrays(NamedTuple):
    """An input whose `values` are null has its entries numbered instead."""

    first: Bytes  # pointers, or a row per entry
    second: Bytes
    values: Address


@struct
class Transposition(NamedTuple):
    """A stable sort of entries by column. Steps count bytes; the outputs are packed."""

    rows: Int
    columns: Int
    entries: I64
    value_bytes: Int  # 0 moves no values
    value_step: I64
    is_compressed: Int = True  # whether the rows come as pointers
    row_bytes: Int = 4
    row_step: I64 = 4
    column_bytes: Int = 4
    column_step: I64 = 4
    base: Int = 0
    out_base: Int = 0
    out_pointer_bytes: Int = 4
    out_row_bytes: Int = 4
    marks_faults: Int = False  # whether a bad index or pointer makes the result's first pointer -1


def checking_blocks(card: Card, indices: int) -> int:
    """The blocks that share a search for faults among that many indices."""
    return min(ceil_div(indices, THREADS * _MARK_ITEMS), _MARK_RESIDENT * card.multiprocessors)
