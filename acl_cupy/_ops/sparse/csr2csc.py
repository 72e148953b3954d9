"""CSR to CSC as a stable sort by column, high digit first. segments.cuh explains the passes."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from ..._device import Kernel, Source, Stream, Variant
from ..sizes import ceil_div, round_up
from .csr import Csr, write_empty_pointers

# All modelled or estimated; none is measured.
THREADS = 256
ITEMS, WIDE_ITEMS = 14, 10  # entries a thread: what fits 48 KiB of shared memory, with 4-byte and 8-byte values
TILE = THREADS * ITEMS
STRIPES_PER_MULTIPROCESSOR = 2  # a third would keep more half-written sectors than L2 holds
FEWEST_BITS, MOST_BITS = 8, 10  # of a kernel's digit: it has at least a counter a thread
SEGMENT_WEIGHT = 1024  # a segment's fixed cost, in entries
ONE_BLOCK_LENGTH = 2 * TILE  # up to here, one block is quicker than the launch that counts for several
MOST_UNSCANNED_STRIPES = 32  # up to here, each block adding the counts itself is quicker than the scan's launch
SCAN_THREADS = 512

WORDS = {0: "Nothing", 1: "u8", 2: "u16", 4: "u32", 8: "u64"}  # what the passes carry, by its size
NUMBER_THE_ENTRIES = 0  # in place of 4-byte values, gives the permutation

_ALIGNMENT = 128
_PASS, _ENTRIES, _STARTS, _COUNTS = "{PIiiiiI}", "{PPP}", "{Piii}", "{PPi}"
_SOURCE = Source(
    "sparse/csr2csc.cu",
    THREADS=THREADS,
    ITEMS=ITEMS,
    WIDE_ITEMS=WIDE_ITEMS,
    RESIDENT=STRIPES_PER_MULTIPROCESSOR,
    SEGMENT_WEIGHT=SEGMENT_WEIGHT,
    SCAN_THREADS=SCAN_THREADS,
)
COUNT = Kernel(_SOURCE, "csr2csc_count", f"{_PASS} P {_COUNTS}", THREADS, samples=[("u32", 8), ("u16", 10)])
SCAN = Kernel(_SOURCE, "csr2csc_scan", "P i", SCAN_THREADS, samples=[(8,)])
SCATTER = Kernel(
    _SOURCE,
    "csr2csc_scatter",
    f"{_PASS} {_ENTRIES} {_ENTRIES} {_STARTS} {_COUNTS} i",
    THREADS,
    samples=[
        (True, "u32", "u16", "u32", 10),
        (True, "u32", "Nothing", "Nothing", 8),
        (False, "u32", "u32", "u8", 9),
        (False, "u16", "Nothing", "u64", 10),
    ],
)


class Pass(NamedTuple):
    """The last three fields are offsets into the workspace."""

    histogram: Variant
    scan: Variant
    scatter: Variant
    scan_blocks: int
    stripes: int
    stripe_length: int
    segments: int
    new_segments: int
    bits: int
    shift: int
    closing_counts: int
    new_starts: int
    new_keys: int


class Layout(NamedTuple):
    passes: tuple[Pass, ...]
    spare_rows: int
    spare_values: int
    nbytes: int


def digit_bits(columns: int, entries: int) -> list[int]:
    """Even digits, except that the last one grows until its pass has a tile of entries for each segment."""
    left = (columns - 1).bit_length()
    passes = max(ceil_div(left, MOST_BITS), 1)
    filling = (columns * TILE // entries).bit_length()
    digits = [min(max(ceil_div(left, passes), filling), MOST_BITS, left)]
    while len(digits) < passes:
        digits.insert(0, ceil_div(left - sum(digits), passes - len(digits)))
    return digits


def split(entries: int, segments: int, multiprocessors: int) -> tuple[int, int]:
    """How many stripes a pass has, and the length of each."""
    length = entries + segments * SEGMENT_WEIGHT - (SEGMENT_WEIGHT - 1)  # the last segment needs no gap
    if length <= ONE_BLOCK_LENGTH:
        return 1, length
    stripe_length = max(TILE, ceil_div(length, multiprocessors * STRIPES_PER_MULTIPROCESSOR))
    return ceil_div(length, stripe_length), stripe_length


@lru_cache(maxsize=256)
def layout(columns: int, entries: int, value_bytes: int, multiprocessors: int, expands: bool = True) -> Layout:
    digits = digit_bits(columns, entries)
    shifts = [sum(digits[index + 1 :]) for index in range(len(digits))]
    segment_counts = [1, *(((columns - 1) >> shift) + 1 for shift in shifts)]
    splits = [split(entries, segments, multiprocessors) for segments in segment_counts[:-1]]
    kernel_bits = [max(bits, FEWEST_BITS) for bits in digits]
    tables = [4 * stripes << bits if stripes > 1 else 0 for (stripes, _), bits in zip(splits, kernel_bits, strict=True)]
    key_bytes = [4, *(4 if shift > 16 else 2 for shift in shifts[:-1]), 0]
    end = 2 * max(tables)

    def reserve(nbytes: int) -> int:
        nonlocal end
        start, end = end, end + round_up(nbytes, _ALIGNMENT)
        return start

    passes = []
    for index, ((stripes, stripe_length), bits) in enumerate(zip(splits, kernel_bits, strict=True)):
        key, next_key, is_last = WORDS[key_bytes[index]], WORDS[key_bytes[index + 1]], index == len(digits) - 1
        passes.append(
            Pass(
                COUNT[key, bits],
                SCAN[bits],
                SCATTER[expands and index == 0, key, next_key, WORDS[value_bytes], bits],
                (1 << bits) // 32,
                stripes,
                stripe_length,
                segment_counts[index],
                segment_counts[index + 1],
                digits[index],
                shifts[index],
                closing_counts=tables[index],
                new_starts=0 if is_last else reserve(4 * (segment_counts[index + 1] + 1)),
                new_keys=reserve(key_bytes[index + 1] * entries),
            )
        )
    spare_entries = entries if len(passes) > 1 else 0
    rows, values = reserve(4 * spare_entries), reserve(value_bytes * spare_entries)
    return Layout(tuple(passes), rows, values, end and end + _ALIGNMENT)


def workspace_bytes(columns: int, entries: int, value_bytes: int, multiprocessors: int) -> int:
    """The workspace may have any alignment. Coordinates need the same."""
    return layout(columns, entries, value_bytes, multiprocessors).nbytes if entries else 0


def transpose(
    stream: Stream,
    rows: int,
    columns: int,
    source: Csr,
    values: int,
    value_bytes: int,
    out_pointers: int,
    out_indices: int,
    out_values: int,
    workspace: int,
    *,
    coordinates: bool = False,
) -> None:
    """`value_bytes` is a key of `WORDS`. With `coordinates`, `source.pointers` holds a row an entry, as in COO."""
    if not source.entries:
        write_empty_pointers(stream, out_pointers, columns, source.base)
        return
    plan = layout(columns, source.entries, value_bytes, stream.card.multiprocessors, not coordinates)
    workspace = round_up(workspace, _ALIGNMENT)
    entries, starts = (source.indices, source.pointers, values), 0
    key_base, last_key = source.base, columns - 1
    # Rows and values alternate between the workspace and the outputs, so as to end in the outputs.
    places = (out_indices, out_values), (workspace + plan.spare_rows, workspace + plan.spare_values)
    for passes_left, step in zip(range(len(plan.passes) - 1, -1, -1), plan.passes, strict=True):
        sizes = starts, step.stripe_length, step.segments, source.entries, step.shift, key_base, last_key
        scanned = step.stripes > MOST_UNSCANNED_STRIPES
        counts = workspace, workspace + step.closing_counts, scanned
        if step.stripes > 1:
            stream.launch(step.histogram, step.stripes, sizes, entries[0], counts)
        if scanned:
            stream.launch(step.scan, step.scan_blocks, workspace, step.stripes)
        starts, base = (workspace + step.new_starts, 0) if passes_left else (out_pointers, source.base)
        moved = workspace + step.new_keys, *places[passes_left % 2]
        new_starts = starts, step.new_segments, step.bits, base
        stream.launch(step.scatter, step.stripes, sizes, entries, moved, new_starts, counts, rows)
        entries, key_base, last_key = moved, 0, (1 << step.shift) - 1
