"""The transpose that moves each entry once, where the pattern allows. buckets.cuh explains it."""

from __future__ import annotations

from typing import NamedTuple

from ..._core.device import Card, Kernel, Source, Stream
from ..._core.device.declarations import I64, U32, Address, Int, pack, struct
from ..._core.program import launch_now
from ..._core.sizes import ceil_div, round_up
from ..._core.specs import Plan, Workspace
from .transposition import DIGIT_BITS, THREADS, VALUE_TYPES, SparseArrays, TransposeTuning, Transposition

SLICE, SPAN, MOST_VISITS, MOST_QUADS, PADDING = 256, 1024, THREADS, 32, 64
_ITEMS, _WIDE_ITEMS = 16, 12  # entries per thread that fit shared memory, with values of up to 4 bytes and of 8
_FULLEST = 0.88  # of its capacity, the most that the average bucket holds
_PROBE_THREADS = 512  # each warp samples a slice
_MOST_ENTRIES = 2**32 - 2 * SPAN
_MOST_BYTES_PER_ENTRY = 14
_STATE_BYTES = 16


@struct
class Buckets(NamedTuple):
    """The whole buckets, which the probe may halve."""

    total: U32
    bits: Int  # a bucket has 2^bits columns
    capacity: U32
    rows_each: U32  # a bucket's share of the rows; 0 rules halving out
    slice_visits: Int  # slices with more would overflow the buckets' lists
    cached: U32  # how many buckets are gathered before L2 forgets a sector
    sort_time: Int
    starts: I64  # this and the rest are offsets into the workspace
    visits: I64
    records: I64
    row_marks: I64
    row_lists: I64


def _source(step: str, threads: int = THREADS) -> Source:
    sizes = {"SLICE": SLICE, "SPAN": SPAN, "MOST_VISITS": MOST_VISITS, "MOST_QUADS": MOST_QUADS, "PADDING": PADDING}
    return Source(f"sparse/csr2csc_{step}.cu", None, THREADS=threads, **sizes)


_INPUT, _SURVEYED = {"t": Transposition, "source": SparseArrays}, {"buckets": Buckets, "workspace": Address}
PROBE = Kernel(_source("probe", _PROBE_THREADS), "csr2csc_probe", _INPUT | _SURVEYED, _PROBE_THREADS)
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


def plan(card: Card, t: Transposition) -> Plan | None:
    """None where the sizes rule the route out. Afterwards the workspace's first word is 1 if the route refused."""
    tuning, (value_type, items) = TransposeTuning.on(card), _gather_arguments(t.value_bytes)
    capacity = THREADS * items
    bits = min((int(_FULLEST * capacity) * t.columns // t.entries).bit_length() - 1, DIGIT_BITS)
    radix_passes = ceil_div((t.columns - 1).bit_length(), DIGIT_BITS)
    if bits < 0 or radix_passes < 2 or not tuning.one_pass_entries * card.multiprocessors <= t.entries <= _MOST_ENTRIES:
        return None
    count, spans, workspace = ceil_div(t.columns, 1 << bits), ceil_div(t.entries, SPAN), Workspace()
    rows_each = (t.rows << bits) // t.columns if t.is_compressed and bits else 0
    most_buckets = 2 * count if rows_each else count
    workspace.reserve(_STATE_BYTES + 8 * most_buckets)
    marked = round_up(t.entries, SPAN) if t.is_compressed else 0
    buckets = Buckets(
        count,
        bits,
        capacity,
        rows_each,
        slice_visits=MOST_VISITS * count * SLICE // t.entries,
        cached=min(tuning.cached_entries * card.multiprocessors * count // t.entries, count),
        sort_time=tuning.radix_pass_time * radix_passes,
        starts=workspace.reserve(4 * most_buckets),
        visits=workspace.reserve(8 * MOST_VISITS * most_buckets),
        records=workspace.reserve(2 * (round_up(t.entries, SLICE) + PADDING)),
        row_marks=workspace.reserve(marked // 4),
        row_lists=workspace.reserve(4 * marked),
    )
    if workspace.nbytes > _MOST_BYTES_PER_ENTRY * t.entries:
        return None
    probe, survey, gather = PROBE[()], SURVEY[()], GATHER[value_type, items]
    probe_blocks, survey_blocks = ceil_div(most_buckets, _PROBE_THREADS), ceil_div(spans, THREADS // 32)
    constants = {"t": pack(t), "buckets": pack(buckets)}

    def run(stream: Stream, *addresses: int) -> None:
        source, out, workspace = addresses[:3], addresses[3:6], addresses[6]
        launch_now(stream, probe, probe_blocks, source=source, workspace=workspace, **constants)
        launch_now(stream, survey, survey_blocks, source=source, workspace=workspace, **constants)
        launch_now(stream, gather, count, source=source, out=out, workspace=workspace, **constants)

    return Plan((), workspace.nbytes, run)
