"""The transpose that moves each entry once, where the pattern allows. buckets.cuh explains it."""

from __future__ import annotations

from typing import Annotated, NamedTuple

from ..._core.device import Kernel, Source
from ..._core.device.declarations import U32, Int, Pointer, constant, layout_of, pack, struct
from ..._core.program import Program
from ..._core.sizes import ceil_div, round_up
from .transposition import DIGIT_BITS, FULLEST, THREADS, VALUE_TYPES, SparseArrays, TransposeTuning, Transposition

SLICE, SPAN, MOST_PARCELS, MOST_QUADS, PADDING = 256, 1024, THREADS, 32, 64
_ITEMS, _WIDE_ITEMS = 16, 12  # entries per thread that fit shared memory, with values of up to 4 bytes and of 8
_PROBE_THREADS = 512  # each warp samples a slice
_MOST_ENTRIES = 2**32 - 2 * SPAN
_MOST_BYTES_PER_ENTRY = 14
_COUNTS_BYTES, _PARCEL_BYTES = constant("BUCKET_COUNTS_BYTES", 8), constant("PARCEL_BYTES", 8)
_RECORD_BYTES, _ROW_MARKS_BYTES = constant("RECORD_BYTES", 2), constant("ROW_MARKS_BYTES", 8)


@struct
class SurveyState(NamedTuple):
    """The probe writes it."""

    refused: U32
    is_halved: U32
    ticket: U32
    has_lists: U32


@struct
class Buckets(NamedTuple):
    """The whole buckets, which the probe may halve."""

    total: U32
    bits: Int  # a bucket has 2^bits columns
    capacity: U32
    rows_each: U32  # a bucket's share of the rows; 0 rules halving out
    slice_parcels: Int  # slices with more would overflow the buckets' lists
    state: Annotated[Pointer, "SurveyState*"]
    counts: Annotated[Pointer, "u64*"]  # the `BucketCounts`, which the probe clears
    starts: Annotated[Pointer, "u32*"]
    parcels: Annotated[Pointer, "Parcel*"]
    records: Annotated[Pointer, "Record*"]
    row_marks: Annotated[Pointer, "RowMarks*"]
    row_lists: Annotated[Pointer, "u32*"]


def _source(step: str, threads: int = THREADS) -> Source:
    sizes = {"SLICE": SLICE, "SPAN": SPAN, "MOST_PARCELS": MOST_PARCELS, "MOST_QUADS": MOST_QUADS, "PADDING": PADDING}
    return Source(f"sparse/csr2csc_{step}.cu", None, THREADS=threads, **sizes)


_INPUT, _SURVEYED = {"t": Transposition, "source": SparseArrays}, {"buckets": Buckets}
PROBE = Kernel(
    _source("probe", _PROBE_THREADS), "csr2csc_probe", _INPUT | _SURVEYED | {"average_quads": U32}, _PROBE_THREADS
)
SURVEY = Kernel(_source("survey"), "csr2csc_survey", _INPUT | _SURVEYED, THREADS)


def _gather_arguments(value_bytes: int) -> tuple[str, int]:
    return VALUE_TYPES[value_bytes], _ITEMS if value_bytes <= 4 else _WIDE_ITEMS


GATHER = Kernel(
    _source("gather"),
    "csr2csc_gather",
    _INPUT | {"out": SparseArrays} | _SURVEYED,
    THREADS,
    samples=[_gather_arguments(value_bytes) for value_bytes in VALUE_TYPES],
)


def attempt(p: Program, t: Transposition, source: SparseArrays, out: SparseArrays) -> Pointer:
    """Gives the word that is 1 afterwards if the route refused, or None if the sizes rule it out.

    Of its scratch, only that word outlives the call.
    """
    tuning, (value_type, items) = TransposeTuning.on(p.card), _gather_arguments(t.value_bytes)
    capacity, fewest_entries = THREADS * items, tuning.one_pass_entries * p.card.multiprocessors
    bits = min((int(FULLEST * capacity) * t.columns // t.entries).bit_length() - 1, DIGIT_BITS)
    sorts_in_one_pass = t.columns <= 1 << DIGIT_BITS
    if bits < 0 or sorts_in_one_pass or not fewest_entries <= t.entries <= _MOST_ENTRIES:
        return None
    count, spans = ceil_div(t.columns, 1 << bits), ceil_div(t.entries, SPAN)
    rows_each = (t.rows << bits) // t.columns if t.is_compressed and bits else 0
    most_buckets, marked = 2 * count if rows_each else count, spans * SPAN if t.is_compressed else 0
    nbytes = {
        "counts": _COUNTS_BYTES * most_buckets,
        "starts": 4 * most_buckets,
        "parcels": _PARCEL_BYTES * MOST_PARCELS * most_buckets,
        "records": _RECORD_BYTES * (round_up(t.entries, SLICE) + PADDING),
        "row_marks": _ROW_MARKS_BYTES * marked // 32,
        "row_lists": 4 * marked,
    }
    if sum(nbytes.values()) > _MOST_BYTES_PER_ENTRY * t.entries:
        return None
    state = p.scratch(layout_of(SurveyState).size)
    with p.scope():
        buckets = Buckets(
            count,
            bits,
            capacity,
            rows_each,
            slice_parcels=MOST_PARCELS * count * SLICE // t.entries,
            state=state,
            **{name: p.scratch(size) for name, size in nbytes.items()},
        )
        shared = {"t": pack(t), "source": source, "buckets": buckets}
        p.launch(PROBE[()], ceil_div(most_buckets, _PROBE_THREADS), average_quads=tuning.one_pass_quads, **shared)
        p.launch(SURVEY[()], ceil_div(spans, THREADS // 32), **shared)
        p.launch(GATHER[value_type, items], count, out=out, **shared)
    return state  # which begins with `refused`
