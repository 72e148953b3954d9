"""The transpose of everyday sizes, in three launches whatever the pattern. pieces.cuh explains it."""

from __future__ import annotations

from typing import Annotated, NamedTuple

from ..._core.device import Card, Kernel, Source
from ..._core.device.declarations import U32, Address, Int, Pointer, pack, struct
from ..._core.program import Program
from ..._core.sizes import ceil_div, round_up
from .transposition import (
    DIGIT_BITS,
    FULLEST,
    THREADS,
    VALUE_TYPES,
    SparseArrays,
    TransposeTuning,
    Transposition,
    checking_blocks,
)

MOST_TILES, GROUP, RUN_PACK = 2 * THREADS, 16, 8
ITEMS = {0: 16, 1: 16, 2: 16, 4: 16, 8: 12}  # entries per thread that fit shared memory, by the values' size
_RESIDENT = 3


@struct
class Tiling(NamedTuple):
    tile_length: Int
    pitch: U32  # the tiles, rounded up to RUN_PACK
    buckets: U32
    helpers: U32
    bucket_bits: Int
    bits: Int  # a bucket has 2^bits columns
    record_words: U32
    records: Address
    run_starts: Annotated[Pointer, "u16*"]
    piece_counts: Annotated[Pointer, "u64*"]
    group_counts: Address
    helped: Annotated[Pointer, "u32*"]  # each helper's bucket
    is_invalid: Annotated[Pointer, "u32*"]


_SOURCE = Source(
    "sparse/csr2csc_tiled.cu", THREADS=THREADS, MOST_TILES=MOST_TILES, GROUP=GROUP, RUN_PACK=RUN_PACK,
    TILED_RESIDENT=_RESIDENT,
)  # fmt: skip
_SAMPLES = [(VALUE_TYPES[size], ITEMS[size]) for size in (4, 8)]
_INPUT = {"t": Transposition, "source": SparseArrays, "tiling": Tiling}
_OUTPUT = {"t": Transposition, "out": SparseArrays, "tiling": Tiling}
SORT_TILES = Kernel(_SOURCE, "csr2csc_sort_tiles", _INPUT, THREADS, samples=_SAMPLES)
COUNT_PIECES = Kernel(_SOURCE, "csr2csc_count_pieces", _INPUT, THREADS, samples=[(ITEMS[4],)])
SORT_PIECES = Kernel(_SOURCE, "csr2csc_sort_pieces", _OUTPUT, THREADS, samples=_SAMPLES)


def cut(card: Card, t: Transposition) -> tuple[int, int] | None:
    """A tile's entries and the bits of a column within its bucket, or None if the sizes rule the route out."""
    tuning, capacity = TransposeTuning.on(card), THREADS * ITEMS[t.value_bytes]
    column_bits = (t.columns - 1).bit_length()
    most_entries = min(tuning.tiled_entries * card.multiprocessors, MOST_TILES * capacity)
    if t.entries > most_entries or not DIGIT_BITS < column_bits <= 2 * DIGIT_BITS:
        return None
    if t.columns - 8 * t.entries > tuning.tiled_columns * card.multiprocessors:
        return None
    # Whole rounds of blocks over the card, and as few as hold the entries.
    blocks = min(round_up(ceil_div(t.entries, capacity), card.multiprocessors), MOST_TILES)
    length = max(round_up(ceil_div(t.entries, blocks), 2 * THREADS), tuning.fewest_items * THREADS)
    filling = min(2 * length, int(FULLEST * capacity)) * t.columns // t.entries
    bits = min(max(filling.bit_length() - 1, column_bits - DIGIT_BITS), DIGIT_BITS)
    return None if t.rows + t.base >> 32 - bits else (min(length, capacity), bits)


def transpose(p: Program, t: Transposition, source: SparseArrays, out: SparseArrays, length: int, bits: int) -> None:
    """The last two are the `cut`."""
    items, words = ITEMS[t.value_bytes], 1 + ceil_div(t.value_bytes, 4)
    variant = VALUE_TYPES[t.value_bytes], items
    pitch, buckets = round_up(ceil_div(t.entries, length), RUN_PACK), ceil_div(t.columns, 1 << bits)
    helpers, digits = ceil_div(t.entries, THREADS * items), max(1 << bits, 4)
    tiling = Tiling(
        length, pitch, buckets, helpers, (buckets - 1).bit_length(), bits, words,
        records=p.scratch(4 * words * t.entries),
        run_starts=p.scratch(2 * pitch * (buckets + 1)),
        piece_counts=p.scratch(2 * 2 * helpers * digits),
        group_counts=p.scratch(4 * (helpers // GROUP) * digits),
        helped=p.scratch(4 * helpers),
        is_invalid=p.scratch(4),
    )  # fmt: skip
    packed, checkers = pack(t), checking_blocks(p.card, t.rows) if t.marks_faults and t.is_compressed else 0
    p.launch(SORT_TILES[variant], pitch, t=packed, source=source, tiling=tiling)
    p.launch(COUNT_PIECES[items], max(buckets, checkers) + helpers, t=packed, source=source, tiling=tiling)
    p.launch(SORT_PIECES[variant], buckets + helpers, t=packed, out=out, tiling=tiling)
