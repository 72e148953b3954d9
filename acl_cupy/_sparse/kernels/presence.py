"""Which entries of a sum each of its terms has, and what a plan derives from that.

A term's presence is a mask and an offset for every 32 entries of the sum. The terms' records follow one another.
"""

from __future__ import annotations

from dataclasses import dataclass

from ..._core.device import Card, Kernel, Source, Stream
from ..._core.device.declarations import I64, Address, constant
from ..._core.program import launch_now
from ..._core.sizes import ceil_div, round_up
from ..._core.specs import Plan, cached
from ..._core.tuning import Tuning, estimated
from .counted import CountedPlan, vector
from .csr import C_INDEX, INT64, offset_dtype

WARP = 32
_PADDING = constant("PRESENCE_PADDING", 8)  # groups


@dataclass(frozen=True)
class PresenceTuning(Tuning):
    threads: int = estimated(256)
    resident: int = estimated(8)


_SOURCE, _WIDTHS = Source("sparse/presence.cu", PresenceTuning), [("int", "int"), ("i64", "i64")]
COMPOSE = Kernel(
    _SOURCE,
    "compose_presence",
    {"part": Address, "in_part": Address, "part_groups": I64, "terms": I64, "groups": I64, "in_whole": Address},
    "threads",
    _WIDTHS[1:],
)
FIND_OUTPUTS = Kernel(
    _SOURCE,
    "find_outputs",
    {"presence": Address, "order": Address, "runs": Address}
    | {"stored": I64, "entries": I64, "outputs": I64, "places": Address},
    "threads",
    _WIDTHS[:1],
)
LONGEST_RUN = Kernel(
    _SOURCE, "find_longest_run", {"runs": Address, "entries": I64, "longest": Address}, "threads", [("int",)]
)


def nbytes(card: Card, entries: int) -> int:
    """The size of one term's presence in a sum of that many entries."""
    return 2 * offset_dtype(card, entries).itemsize * _groups(entries)


def _groups(entries: int) -> int:
    return round_up(entries // WARP + 1, _PADDING)


@cached
def plan_composition(card: Card, entries: int, part_entries: int, terms: int) -> Plan:
    """From a part's presence in a sum, and that of its terms in the part, the terms' presence in the sum."""
    tuning, groups = PresenceTuning.on(card), _groups(entries)
    kernel = COMPOSE.variant(tuning, C_INDEX[offset_dtype(card, entries)], C_INDEX[offset_dtype(card, part_entries)])
    blocks, sizes = ceil_div(groups * WARP, tuning.threads), {"part_groups": _groups(part_entries), "groups": groups}

    def run(stream: Stream, part: int, in_part: int, in_whole: int, _: int) -> None:
        launch_now(stream, kernel, blocks, part=part, in_part=in_part, in_whole=in_whole, terms=terms, **sizes)

    return Plan((), 0, run)


@cached
def plan_places(card: Card, outputs: int, stored: int, entries: int) -> Plan:
    """For each of a term's `stored` values, which make `entries` distinct ones, its place among a sum's `outputs`.

    The inputs are the sum's presence, the term's number, and its order and runs. Gathering through the result is the
    term's gradient.
    """
    tuning, dtype, size = PresenceTuning.on(card), offset_dtype(card, outputs), nbytes(card, outputs)
    kernel = FIND_OUTPUTS.variant(tuning, C_INDEX[dtype], C_INDEX[offset_dtype(card, stored)])
    blocks, sizes = ceil_div(stored, tuning.threads), {"stored": stored, "entries": entries, "outputs": outputs}

    def run(stream: Stream, presence: int, term: int, order: int, runs: int, places: int, _: int) -> None:
        if stored:
            own = presence and presence + term * size
            launch_now(stream, kernel, blocks, presence=own, order=order, runs=runs, places=places, **sizes)

    return Plan((vector(stored, dtype),), 0, run)


@cached
def plan_longest_run(card: Card, stored: int, entries: int) -> CountedPlan:
    """Counts the most duplicates that any of `entries` >= 1 has. The input is their runs, and there are no outputs."""
    tuning = PresenceTuning.on(card)
    kernel = LONGEST_RUN.variant(tuning, C_INDEX[offset_dtype(card, stored)])
    blocks = min(ceil_div(entries, tuning.threads), tuning.resident * card.multiprocessors)

    def count(stream: Stream, runs: int, workspace: int) -> int:
        stream.fill(workspace, 0, INT64.itemsize)
        launch_now(stream, kernel, blocks, runs=runs, entries=entries, longest=workspace)
        return stream.read(workspace, (), INT64).item()

    return CountedPlan((), INT64.itemsize, count)
