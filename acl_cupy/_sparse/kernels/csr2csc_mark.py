"""Gives the transpose of an invalid operand a first pointer of -1, with no wait."""

from __future__ import annotations

from ..._core.device import Card, Kernel, Source, Stream
from ..._core.device.declarations import Address, Int, pack
from ..._core.program import launch_now
from ..._core.sizes import ceil_div
from ..._core.specs import Plan
from .transposition import THREADS, SparseArrays, Transposition

_ITEMS, _RESIDENT = 4, 8  # the fewest indices per thread, and the most blocks per multiprocessor; estimated

MARK = Kernel(
    Source("sparse/csr2csc_mark.cu", THREADS=THREADS),
    "csr2csc_mark",
    {"t": Transposition, "source": SparseArrays, "strays": Address, "stripes": Int, "pointers": Address},
    THREADS,
)


def after(card: Card, t: Transposition, route: Plan, stripes: int = 0, strays: int = 0) -> Plan:
    """`route` and then the mark, if `t` asks for it. Its `run` begins with two `SparseArrays` and the workspace.

    A route that looks at the columns leaves a flag for each of its `stripes`, at the workspace's offset `strays`.
    """
    if not t.marks_faults:
        return route
    rows = t.rows if t.is_compressed else t.entries
    blocks = min(ceil_div(max(rows, stripes or t.entries, 1), THREADS * _ITEMS), _RESIDENT * card.multiprocessors)
    kernel, constants, run_route = MARK[()], {"t": pack(t), "stripes": stripes}, route.run

    def run(stream: Stream, *addresses: int) -> None:
        run_route(stream, *addresses)
        source, pointers, workspace = addresses[:3], addresses[3], addresses[6]
        launch_now(stream, kernel, blocks, source=source, strays=workspace + strays, pointers=pointers, **constants)

    return route._replace(run=run)
