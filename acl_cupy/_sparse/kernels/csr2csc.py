"""CSR to CSC: the choice of route, and the stable sort by column. segments.cuh explains its passes."""

from __future__ import annotations

from typing import Annotated, NamedTuple

from ..._core.device import Card, Kernel, Source, Stream
from ..._core.device.declarations import U32, Address, Int, pack, struct
from ..._core.program import launch_now
from ..._core.sizes import ceil_div, round_up
from ..._core.specs import WORKSPACE_ALIGNMENT, Plan, Workspace, cached
from . import csr2csc_mark, csr2csc_one_pass, csr2csc_small
from .csr import C_INDEX, offset_dtype, write_empty_pointers
from .transposition import DIGIT_BITS, THREADS, VALUE_TYPES, SparseArrays, TransposeTuning, Transposition

SCAN_THREADS = 512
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
_LONGEST_STRIPE = 1 << 30  # so that a piece's counts fit a word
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
    refused: Annotated[int, "const u32*"]  # if not null, the pass runs only where the one-pass route has set this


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


def _plan_sort(card: Card, t: Transposition, stripes_by: TransposeTuning) -> Plan:
    """Its `run` takes one more address, `PassArrays.refused`."""
    tuning, offsets, workspace = TransposeTuning.on(card), offset_dtype(card, t.entries), Workspace()
    count, scan = COUNT.variant(tuning, C_INDEX[offsets]), SCAN.variant(tuning, C_INDEX[offsets])
    scatter = SCATTER.variant(tuning, *_scatter_arguments(t.value_bytes, C_INDEX[offsets]))
    steps = passes(card, stripes_by, t.columns, t.entries, t.value_bytes)
    # The counts come first. A row of them has all of an owner's four digits.
    workspace.reserve(
        max(2 * offsets.itemsize * step.stripes * max(1 << step.bits, 4) * step.splits_segments for _, step in steps)
    )
    spare = t.entries if len(steps) > 1 else 0
    spare_rows, spare_values = workspace.reserve(4 * spare), workspace.reserve(t.value_bytes * spare)
    # The first count reads every column, and so can check them, unless one stripe has them all.
    first = steps[0][1]
    checking = first.stripes if t.marks_faults and first.splits_segments and first.stripe_length < t.entries else 0
    strays = workspace.reserve(4 * checking)
    launches, incoming = [], t
    for blocks, step in steps:
        inner = incoming._replace(out_base=0, out_pointer_bytes=offsets.itemsize, out_row_bytes=4)
        new_starts = workspace.reserve(offsets.itemsize * (step.new_segments + 1) if step.shift else 0)
        new_keys = workspace.reserve(step.new_key_bytes * t.entries)
        constants = {"t": pack(inner if step.shift else incoming), "pass": pack(step)}
        launches.append((blocks, step, constants, new_starts, new_keys))
        keys = {"columns": 1 << step.shift, "column_bytes": step.new_key_bytes, "column_step": step.new_key_bytes}
        incoming = t._replace(is_compressed=False, row_bytes=4, row_step=4, base=0, **keys)

    def run(stream: Stream, *addresses: int) -> None:
        source, (pointers, *outputs), (workspace, refused) = addresses[:3], addresses[3:6], addresses[6:]
        # Rows and values alternate between the workspace and the outputs, so as to end in the outputs.
        targets, starts = (outputs, (workspace + spare_rows, workspace + spare_values)), 0
        for done, (blocks, step, constants, new_starts, new_keys) in enumerate(launches, 1):
            rows, values = targets[(len(launches) - done) % 2]
            arrays = starts, workspace + new_keys, workspace, refused
            starts = workspace + new_starts if step.shift else pointers
            if step.splits_segments:
                flags = workspace + strays if checking and done == 1 else 0
                launch_now(stream, count, step.stripes, source=source, arrays=arrays, strays=flags, **constants)
            if step.is_scanned:
                digits = max(1 << step.bits, 4)
                launch_now(stream, scan, ceil_div(digits, 32), arrays=arrays, stripes=step.stripes, digits=digits)
            launch_now(stream, scatter, blocks, source=source, out=(starts, rows, values), arrays=arrays, **constants)
            source = rows, workspace + new_keys, values

    return csr2csc_mark.after(card, t, Plan((), workspace.nbytes, run), checking, strays)


def _plan_empty(t: Transposition) -> Plan:
    words = (t.columns + 1) * t.out_pointer_bytes // 4

    def run(stream: Stream, *addresses: int) -> None:
        write_empty_pointers(stream, addresses[3], words - 1, t.out_base)

    return Plan((), 0, run)


@cached
def plan(card: Card, t: Transposition, spares_memory: bool = False) -> Plan:
    """`run(stream, *source, *out, workspace)` takes two `SparseArrays`, and a workspace of any alignment.

    Unless the matrix is small, the values are packed and aligned, and their size is a key of `VALUE_TYPES`.
    `spares_memory` gives up some speed for a smaller workspace.
    """
    if not t.entries:
        return csr2csc_mark.after(card, t, _plan_empty(t))
    if small := csr2csc_small.plan(card, t):
        return small
    sort = _plan_sort(card, t, _LEAST_MEMORY if spares_memory else TransposeTuning.on(card))
    one_pass = None if spares_memory else csr2csc_one_pass.plan(card, t)
    # The routes share the workspace, but for the word in which one pass refuses.
    nbytes = (
        max(one_pass.workspace_bytes, WORKSPACE_ALIGNMENT + sort.workspace_bytes) if one_pass else sort.workspace_bytes
    )

    def run(stream: Stream, *addresses: int) -> None:
        arrays, workspace = addresses[:6], round_up(addresses[6], WORKSPACE_ALIGNMENT)
        if one_pass:
            one_pass.run(stream, *arrays, workspace)
            sort.run(stream, *arrays, workspace + WORKSPACE_ALIGNMENT, workspace)
        else:
            sort.run(stream, *arrays, workspace, 0)

    return Plan((), nbytes and nbytes + WORKSPACE_ALIGNMENT, run)
