"""CSR to CSC: the choice of route, the small transpose, and the radix sort, whose passes segments.cuh explains."""

from __future__ import annotations

from typing import Annotated, NamedTuple

from ..._core.device import Card, Kernel, Source
from ..._core.device.declarations import U32, Address, Int, Pointer, pack, struct
from ..._core.program import Program
from ..._core.sizes import ceil_div, round_up
from ..._core.specs import cached
from . import csr2csc_one_pass, csr2csc_tiled
from .csr import C_INDEX, offset_dtype, write_empty_pointers
from .transposition import (
    DIGIT_BITS,
    THREADS,
    VALUE_TYPES,
    SparseArrays,
    TransposeTuning,
    Transposition,
    checking_blocks,
)

SCAN_THREADS = _SMALL_THREADS = 512
_SMALL_BLOCK_COST = 4096  # what a block of the small transpose does besides reading the indices, in reads; modelled
SEGMENT_WEIGHT = 1024  # a segment's fixed cost, in entries; estimated
# Entries per thread that fit shared memory, and three blocks' registers with no spill, by the offsets' type. Wide
# values have 8 bytes.
_ITEMS, _WIDE_ITEMS = {"int": 12, "i64": 10}, {"int": 10, "i64": 8}
TILE = THREADS * _ITEMS["int"]
_ROOM_FOR_TWO = {86, 89, 120, 121}  # cards whose 100 KiB of shared memory would leave a third block to run alone
ONE_BLOCK_LENGTH = 2 * TILE  # up to here, one block is quicker than the launch that counts for several
_NEARBY_ENTRIES = 2 * TILE  # three blocks finish a segment this long each before L2 forgets its start
_COUNT_BYTES_PER_ENTRY = 8  # the most that the stripes' counts may add to the workspace
_MOST_BYTES_PER_ENTRY = 24  # with what the passes carry; the segments' starts come on top
_LONGEST_STRIPE = 1 << 30  # so that a portion's counts fit a word
_LEAST_MEMORY = TransposeTuning(resident=1, fewest_items=ONE_BLOCK_LENGTH // THREADS)


@struct
class Pass(NamedTuple):
    stripes: U32  # the scatter may have more blocks, which take only short segments
    stripe_length: U32
    gap: Int  # SEGMENT_WEIGHT or 0
    segments: Int
    new_segments: Int
    bits: Int
    shift: Int  # a key's digit is what lies above this many bits
    new_key_bytes: Int
    splits_segments: Int  # otherwise a segment belongs to the stripe that it starts in
    is_scanned: Int


@struct
class PassArrays(NamedTuple):
    starts: Address
    new_keys: Address
    counts: Address
    refused: Annotated[Pointer, "const u32*"]  # if not null, the pass runs only where the one-pass route has set this


_SOURCE = Source(
    "sparse/csr2csc.cu", TransposeTuning, THREADS=THREADS, SEGMENT_WEIGHT=SEGMENT_WEIGHT, SCAN_THREADS=SCAN_THREADS
)
_INPUT, _OFFSETS = {"t": Transposition, "pass": Pass, "source": SparseArrays}, [("int",), ("i64",)]
COUNT = Kernel(_SOURCE, "csr2csc_count", _INPUT | {"arrays": PassArrays, "strays": Address}, THREADS, _OFFSETS)
SCAN = Kernel(_SOURCE, "csr2csc_scan", {"arrays": PassArrays, "stripes": Int, "digits": Int}, SCAN_THREADS, _OFFSETS)


def _scatter_arguments(value_bytes: int, offset: str) -> tuple[str, str, int]:
    return VALUE_TYPES[value_bytes], offset, (_ITEMS if value_bytes <= 4 else _WIDE_ITEMS)[offset]


SCATTER = Kernel(
    _SOURCE,
    "csr2csc_scatter",
    _INPUT | {"out": SparseArrays, "arrays": PassArrays},
    THREADS,
    samples=[_scatter_arguments(*each) for each in [(0, "int"), (2, "int"), (4, "int"), (8, "int"), (8, "i64")]],
)
SMALL = Kernel(
    Source("sparse/csr2csc_small.cu", THREADS=_SMALL_THREADS),
    "csr2csc_small",
    {"t": Transposition, "source": SparseArrays, "out": SparseArrays, "width": Int},
    _SMALL_THREADS,
)
MARK = Kernel(
    Source("sparse/csr2csc_mark.cu", THREADS=THREADS),
    "csr2csc_mark",
    {"t": Transposition, "source": SparseArrays, "strays": Address, "stripes": Int, "pointers": Address},
    THREADS,
)


def transpose(
    p: Program,
    t: Transposition,
    source: SparseArrays,
    out: SparseArrays,
    spares_memory: bool = False,
    is_scattered: bool = False,
) -> None:
    """Unless `is_small`, the values are packed and aligned, and their size is a key of `VALUE_TYPES`.

    `spares_memory` gives up some speed for a smaller workspace. `is_scattered` spares the one-pass route a refusal.
    """
    if not t.entries:
        words = (t.columns + 1) * t.out_pointer_bytes // 4  # only pointers of one word come with a base
        write_empty_pointers(p, out.first, words - 1, t.out_base)
        mark_faults(p, t, source, out.first)
    elif is_small(p.card, t):
        _transpose_small(p, t, source, out)
    elif not spares_memory and (cut := csr2csc_tiled.cut(p.card, t)):
        with p.scope():
            csr2csc_tiled.transpose(p, t, source, out, *cut)
    else:
        with p.scope():
            refused = None if spares_memory or is_scattered else csr2csc_one_pass.attempt(p, t, source, out)
            _sort(p, t, source, out, _LEAST_MEMORY if spares_memory else TransposeTuning.on(p.card), refused)


def mark_faults(
    p: Program, t: Transposition, source: SparseArrays, pointers: Pointer, strays: Pointer = None, stripes: int = 0
) -> None:
    """If `t` asks for it, makes the first of the result's `pointers` -1 where `source` is invalid.

    A route that has looked at the columns has left a flag in `strays` for each of its `stripes`.
    """
    if t.marks_faults:
        indices = max(t.rows if t.is_compressed else t.entries, stripes or t.entries, 1)
        blocks = checking_blocks(p.card, indices)
        p.launch(MARK[()], blocks, t=t, source=source, strays=strays, stripes=stripes, pointers=pointers)


def _small_width(card: Card, t: Transposition) -> int:
    """The columns that a block of the small transpose takes."""
    return min(ceil_div(t.columns, card.multiprocessors), _SMALL_THREADS)


def is_small(card: Card, t: Transposition) -> bool:
    """Whether one launch does it, which takes values of any size, stride and alignment. `t` has entries."""
    tuning = TransposeTuning.on(card)
    reads = ceil_div(t.columns, _small_width(card, t)) * (t.entries + _SMALL_BLOCK_COST)
    return t.entries <= tuning.one_launch_entries and reads <= tuning.one_launch_reads * card.multiprocessors


def _transpose_small(p: Program, t: Transposition, source: SparseArrays, out: SparseArrays) -> None:
    """One more block checks the operand, unless there are too many pointers for it."""
    width = _small_width(p.card, t)
    is_tall = t.is_compressed and t.rows > TransposeTuning.on(p.card).one_launch_entries
    launched = t._replace(marks_faults=False) if is_tall else t
    p.launch(SMALL[()], ceil_div(t.columns, width) + 1, t=launched, source=source, out=out, width=width)
    if is_tall:
        mark_faults(p, t, source, out.first)


def digit_bits(columns: int, entries: int) -> list[int]:
    """Even digits, except that the last one grows while its pass's segments, on average, fit a tile with room over.

    It also grows to keep the others below `DIGIT_BITS`: they write far apart, and so many places overflow L2.
    """
    left = (columns - 1).bit_length()
    passes = max(ceil_div(left, DIGIT_BITS), 1)
    filling = (columns * int(0.9 * TILE) // entries).bit_length() - 1
    digits = [min(max(left // passes, left - (DIGIT_BITS - 1) * (passes - 1), filling), DIGIT_BITS, left)]
    while len(digits) < passes:
        digits.insert(0, ceil_div(left - sum(digits), passes - len(digits)))
    return digits


def _key_bytes(shift: int) -> int:
    return 0 if not shift else 2 if shift <= 16 else 4


def _stripe_length(tuning: TransposeTuning, length: int, blocks: int) -> int:
    even = round_up(ceil_div(length, blocks), 32)  # whole lines
    return min(max(even, THREADS * tuning.fewest_items), _LONGEST_STRIPE)


def passes(
    card: Card, tuning: TransposeTuning, columns: int, entries: int, value_bytes: int = 0
) -> list[tuple[int, Pass]]:
    """Each pass, after the number of its scatter's blocks."""
    digits = digit_bits(columns, entries)
    shifts = [sum(digits[done:]) for done in range(1, len(digits) + 1)]
    carried = 4 + value_bytes + sum(map(_key_bytes, shifts))
    count_bytes = min(_COUNT_BYTES_PER_ENTRY, _MOST_BYTES_PER_ENTRY - carried) * entries
    result, segments = [], 1
    for bits, shift in zip(digits, shifts, strict=True):
        new_segments = ((columns - 1) >> shift) + 1
        gap = SEGMENT_WEIGHT
        length = stripe_length = entries + (segments - 1) * gap + 1  # the last segment needs no gap
        if length > ONE_BLOCK_LENGTH:
            # Where blocks write far apart, each keeps a half-written sector per digit, and L2 must hold them all.
            crowds_l2 = entries > _NEARBY_ENTRIES * segments and new_segments > tuning.crowding_digits * segments
            resident = min(tuning.resident, 2) if crowds_l2 or card.capability in _ROOM_FOR_TWO else tuning.resident
            blocks, room = card.multiprocessors * resident, max(count_bytes // (8 << bits), 1)
            stripe_length = _stripe_length(tuning, length, blocks)
            if ceil_div(length, stripe_length) > room:  # too many stripes to count, so they cut the entries alone
                gap, length = 0, entries + 1
                stripe_length = _stripe_length(tuning, length, room)
        stripes = ceil_div(length, stripe_length)
        splits = stripes > 1 and (gap > 0 or entries >= ONE_BLOCK_LENGTH)
        is_scanned = splits and stripes > tuning.unscanned_stripes
        sizes = stripes, stripe_length, gap, segments, new_segments
        blocks = stripes if gap else stripes + ceil_div(segments, THREADS // 32)
        result.append((blocks, Pass(*sizes, bits, shift, _key_bytes(shift), splits, is_scanned)))
        segments = new_segments
    return result


def _sort(
    p: Program, t: Transposition, source: SparseArrays, out: SparseArrays, stripes_by: TransposeTuning, refused: Pointer
) -> None:
    tuning, offsets = TransposeTuning.on(p.card), offset_dtype(p.card, t.entries)
    count, scan = COUNT.variant(tuning, C_INDEX[offsets]), SCAN.variant(tuning, C_INDEX[offsets])
    scatter = SCATTER.variant(tuning, *_scatter_arguments(t.value_bytes, C_INDEX[offsets]))
    steps = passes(p.card, stripes_by, t.columns, t.entries, t.value_bytes)
    counted = max(step.stripes * _counted_digits(step) * step.splits_segments for _, step in steps)
    counts = p.scratch(2 * offsets.itemsize * counted)
    spare_entries = t.entries if len(steps) > 1 else 0
    spare = SparseArrays(None, p.scratch(4 * spare_entries), p.scratch(t.value_bytes * spare_entries))
    # The first count reads every column, and so can check them, unless one stripe has them all.
    _, first = steps[0]
    checking = first.stripes if t.marks_faults and first.splits_segments and first.stripe_length < t.entries else 0
    strays = p.scratch(4 * checking) if checking else None

    incoming, entries, starts = t, source, None
    for done, (blocks, step) in enumerate(steps, 1):
        # Rows and values alternate between the workspace and the outputs, so as to end in the outputs.
        target = spare if (len(steps) - done) % 2 else out
        if step.shift:  # another pass follows
            incoming = incoming._replace(out_base=0, out_pointer_bytes=offsets.itemsize, out_row_bytes=4)
            target = target._replace(first=p.scratch(offsets.itemsize * (step.new_segments + 1)))
        keys = p.scratch(step.new_key_bytes * t.entries) if step.shift else None
        arrays = PassArrays(starts, keys, counts, refused)
        shared = {"t": pack(incoming), "pass": pack(step), "source": entries, "arrays": arrays}
        if step.splits_segments:
            p.launch(count, step.stripes, strays=strays if step is first else None, **shared)
        if step.is_scanned:
            digits = _counted_digits(step)
            p.launch(scan, ceil_div(digits, 32), arrays=arrays, stripes=step.stripes, digits=digits)
        p.launch(scatter, blocks, out=target, **shared)
        if step.shift:
            entries, starts = SparseArrays(target.second, keys, target.values), target.first
            incoming = t._replace(
                columns=1 << step.shift, column_bytes=step.new_key_bytes, column_step=step.new_key_bytes,
                is_compressed=False, row_bytes=4, row_step=4, base=0,
            )  # fmt: skip
    mark_faults(p, t, source, out.first, strays, checking)


def _counted_digits(step: Pass) -> int:
    """A row of counts has all of an owner's four digits."""
    return max(1 << step.bits, 4)


def declared(p: Program) -> tuple[SparseArrays, SparseArrays]:
    """The next six arguments, as a source and a result whose memory the caller has."""
    return SparseArrays(p.input(), p.input(), p.input()), SparseArrays(p.input(), p.input(), p.input())


@cached
def program(card: Card, t: Transposition, spares_memory: bool = False) -> Program:
    """It takes two `SparseArrays`, field by field."""
    p = Program(card)
    transpose(p, t, *declared(p), spares_memory)
    return p
