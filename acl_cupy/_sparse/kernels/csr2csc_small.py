"""A small transpose in one launch."""

from __future__ import annotations

from ..._core.device import Card, Kernel, Source, Stream
from ..._core.device.declarations import Int, pack
from ..._core.program import launch_now
from ..._core.sizes import ceil_div
from ..._core.specs import Plan
from . import csr2csc_mark
from .transposition import SparseArrays, TransposeTuning, Transposition

THREADS = 512
_BLOCK_COST = 4096  # what a block does besides reading the indices, in reads; modelled

SMALL = Kernel(
    Source("sparse/csr2csc_small.cu", THREADS=THREADS),
    "csr2csc_small",
    {"t": Transposition, "source": SparseArrays, "out": SparseArrays, "width": Int},
    THREADS,
)


def plan(card: Card, t: Transposition) -> Plan | None:
    """None if the matrix is not small. It takes values of any size, stride and alignment."""
    tuning = TransposeTuning.on(card)
    width = min(ceil_div(t.columns, card.multiprocessors), THREADS)
    blocks = ceil_div(t.columns, width)
    reads = blocks * (t.entries + _BLOCK_COST)
    if t.entries > tuning.one_launch_entries or reads > tuning.one_launch_reads * card.multiprocessors:
        return None
    is_tall = t.is_compressed and t.rows > tuning.one_launch_entries  # too many pointers for one block to check
    kernel, packed = SMALL[()], pack(t._replace(marks_faults=False) if is_tall else t)

    def run(stream: Stream, *addresses: int) -> None:
        launch_now(stream, kernel, blocks + 1, t=packed, source=addresses[:3], out=addresses[3:6], width=width)

    return csr2csc_mark.after(card, t, Plan((), 0, run)) if is_tall else Plan((), 0, run)
