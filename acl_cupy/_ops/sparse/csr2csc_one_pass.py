"""The transpose that moves each entry once, where the pattern allows. csr2csc_one_pass.cu explains it."""

from __future__ import annotations

from typing import NamedTuple

from ..._device import Card, Kernel, Source, Stream
from ..._device.declarations import I64, U32, Address, Int, pack, struct
from ..plan import Plan, Workspace
from ..sizes import ceil_div, round_up
from .transposition import DIGIT_BITS, THREADS, VALUE_TYPES, SparseArrays, TransposeTuning, Transposition

SLICE, SPAN, MOST_VISITS = 256, 1024, THREADS
_ITEMS, _WIDE_ITEMS = 16, 12  # entries per thread that fit shared memory, with values of up to 4 bytes and of 8
_FULLEST = 0.88  # of its capacity, the most that the average bucket holds
_CROWDED_SHARE = 8  # the survey refuses once one span in this many is crowded
_MOST_ENTRIES = 2**32 - 2 * SPAN
_MOST_BYTES_PER_ENTRY = 14
_STATE_BYTES = 16


@struct
class Buckets(NamedTuple):
    total: U32
    bits: Int  # a bucket has 2^bits columns
    capacity: U32
    crowded_visits: Int
    far_visits: Int
    cached: U32  # how many buckets' entries L2 holds
    most_crowded: U32
    starts: I64  # this and the rest are offsets into the workspace
    visits: I64
    masks: I64
    row_marks: I64
    row_lists: I64


_SOURCE = Source("sparse/csr2csc_one_pass.cu", THREADS=THREADS, SLICE=SLICE, SPAN=SPAN, MOST_VISITS=MOST_VISITS)
_INPUT, _SURVEYED = {"t": Transposition, "source": SparseArrays}, {"buckets": Buckets, "workspace": Address}
SURVEY = Kernel(_SOURCE, "csr2csc_survey", _INPUT | _SURVEYED, THREADS)


def _gather_arguments(value_bytes: int) -> tuple[str, int]:
    return VALUE_TYPES[value_bytes], _ITEMS if value_bytes <= 4 else _WIDE_ITEMS


GATHER = Kernel(
    _SOURCE,
    "csr2csc_gather",
    _INPUT | {"out": SparseArrays} | _SURVEYED,
    THREADS,
    samples=[_gather_arguments(value_bytes) for value_bytes in VALUE_TYPES],
)


def plan(card: Card, t: Transposition) -> Plan | None:
    """None where the sizes rule the route out. Afterwards the workspace's first word is 1 if the survey refused."""
    tuning, (value_type, items) = TransposeTuning.on(card), _gather_arguments(t.value_bytes)
    capacity = THREADS * items
    bits = min((int(_FULLEST * capacity) * t.columns // t.entries).bit_length() - 1, DIGIT_BITS)
    is_one_radix_pass = t.columns <= 1 << DIGIT_BITS
    if (
        bits < 0
        or is_one_radix_pass
        or not tuning.one_pass_entries * card.multiprocessors <= t.entries <= _MOST_ENTRIES
    ):
        return None
    count, spans, workspace = ceil_div(t.columns, 1 << bits), ceil_div(t.entries, SPAN), Workspace()
    cleared = _STATE_BYTES + 8 * count
    workspace.reserve(cleared)
    marked = round_up(t.entries, SPAN) if t.is_compressed else 0
    buckets = Buckets(
        count,
        bits,
        capacity,
        tuning.crowded_visits,
        tuning.far_visits,
        cached=min(tuning.cached_entries * card.multiprocessors * count // t.entries, count),
        most_crowded=spans // _CROWDED_SHARE,
        starts=workspace.reserve(4 * count),
        visits=workspace.reserve(4 * MOST_VISITS * count),
        masks=workspace.reserve(SLICE // 8 * MOST_VISITS * count),
        row_marks=workspace.reserve(marked // 4),
        row_lists=workspace.reserve(4 * marked),
    )
    if workspace.nbytes > _MOST_BYTES_PER_ENTRY * t.entries:
        return None
    survey, gather, blocks = SURVEY[()], GATHER[value_type, items], ceil_div(spans, THREADS // 32)
    constants = {"t": pack(t), "buckets": pack(buckets)}

    def run(stream: Stream, *addresses: int) -> None:
        source, out, workspace = addresses[:3], addresses[3:6], addresses[6]
        stream.fill(workspace, 0, cleared)
        stream.launch(survey, blocks, source=source, workspace=workspace, **constants)
        stream.launch(gather, count, source=source, out=out, workspace=workspace, **constants)

    return Plan((), workspace.nbytes, run)
