"""Which entries of a sum each of its terms has, and what a plan derives from that.

A term's presence is a mask and an offset for every 32 entries of the sum. The terms' records follow one another.
"""

from __future__ import annotations

from ..._core.device import Card, Kernel, Source
from ..._core.device.declarations import I64, Address, Argument, constant
from ..._core.program import Program
from ..._core.sizes import ceil_div, round_up
from ..._core.specs import cached
from .csr import C_INDEX, INT64, offset_dtype, vector

WARP, _THREADS, _RESIDENT = 32, 256, 8
_PADDING = constant("PRESENCE_PADDING", 8)  # groups

_SOURCE, _WIDTHS = Source("sparse/presence.cu", THREADS=_THREADS, RESIDENT=_RESIDENT), [("int", "int"), ("i64", "i64")]
COMPOSE = Kernel(
    _SOURCE,
    "compose_presence",
    {"part": Address, "in_part": Address, "part_groups": I64, "terms": I64, "groups": I64, "in_whole": Address},
    _THREADS,
    _WIDTHS[1:],
)
LIST_OUTPUTS = Kernel(
    _SOURCE,
    "list_outputs",
    {"presence": Address, "order": Address, "groups": I64, "entries": I64, "places": Address},
    _THREADS,
    _WIDTHS,
)
FIND_OUTPUTS = Kernel(
    _SOURCE,
    "find_outputs",
    {"of_entries": Address, "order": Address, "runs": Address, "stored": I64, "entries": I64, "places": Address},
    _THREADS,
    _WIDTHS[:1],
)
LONGEST_RUN = Kernel(
    _SOURCE, "find_longest_run", {"runs": Address, "entries": I64, "longest": Address}, _THREADS, [("int",)]
)


def nbytes(card: Card, entries: int) -> int:
    """The size of one term's presence in a sum of that many entries."""
    return 2 * offset_dtype(card, entries).itemsize * _groups(entries)


def _groups(entries: int) -> int:
    return round_up(entries // WARP + 1, _PADDING)


def compose(
    p: Program, part: Argument, in_part: Argument, in_whole: Argument, entries: int, part_entries: int, terms: int
) -> None:
    """From a part's presence in a sum, and that of its terms in the part, the terms' presence in the sum."""
    kernel = COMPOSE[C_INDEX[offset_dtype(p.card, entries)], C_INDEX[offset_dtype(p.card, part_entries)]]
    sizes = {"part_groups": _groups(part_entries), "groups": _groups(entries), "terms": terms}
    p.launch(
        kernel, ceil_div(_groups(entries) * WARP, _THREADS), part=part, in_part=in_part, in_whole=in_whole, **sizes
    )


@cached
def places(card: Card, outputs: int, stored: int, entries: int) -> Program:
    """For each of a term's `stored` values, which make `entries` distinct ones, its place among a sum's `outputs`.

    The inputs are the term's presence, order and runs. Gathering through the result is the term's gradient.
    """
    p, dtype = Program(card), offset_dtype(card, outputs)
    presence, order, runs, result = p.input(), p.input(), p.input(), p.output(vector(stored, dtype))
    types, groups = (C_INDEX[dtype], C_INDEX[offset_dtype(card, stored)]), _groups(outputs)
    of_entries = None
    if entries < outputs:  # otherwise the term has every output, and its presence may be null
        listing = {"presence": presence, "groups": groups, "entries": entries}
        if stored == entries:
            p.launch(LIST_OUTPUTS[types], ceil_div(groups, _THREADS), order=order, places=result, **listing)
            return p
        of_entries = p.temporary(vector(entries, dtype))
        p.launch(LIST_OUTPUTS[types], ceil_div(groups, _THREADS), order=None, places=of_entries, **listing)
    term = {"of_entries": of_entries, "order": order, "runs": runs, "stored": stored, "entries": entries}
    p.launch(FIND_OUTPUTS[types], ceil_div(stored, _THREADS), places=result, **term)
    return p


@cached
def longest_run(card: Card, stored: int, entries: int) -> Program:
    """From the runs of so many entries, the most duplicates that any has."""
    p = Program(card)
    runs, longest = p.input(), p.output(vector(1, INT64))
    blocks = min(ceil_div(entries, _THREADS), _RESIDENT * card.multiprocessors)
    p.fill(longest, 0, INT64.itemsize)
    p.launch(LONGEST_RUN[C_INDEX[offset_dtype(card, stored)]], blocks, runs=runs, entries=entries, longest=longest)
    return p
