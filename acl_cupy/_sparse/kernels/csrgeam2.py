"""The C-shaped API's C = alpha A + beta B, for int32 CSR matrices whose columns rise within each row.

`entries` are those of A and B together. The workspace is 4-byte aligned, and nothing in it outlasts a call.
"""

from __future__ import annotations

from ..._core.device import Card, Kernel, Source, Stream
from ..._core.device.declarations import I64, Address, Int
from ..._core.program import launch_now
from ..._core.specs import Plan, cached
from .csr import Csr, write_empty_pointers
from .factors import Factor
from .merge_path import MOST_STRIPES, STRIPES, VALUES, SumTuning

_STRIPE_COUNT_BYTES = 8
MOST_WORKSPACE_BYTES = MOST_STRIPES * _STRIPE_COUNT_BYTES

_SOURCE = Source("sparse/csrgeam2.cu", SumTuning)
_POINTERS = {"pointers": Address, "base": Int, "total": Address}
COUNT = Kernel(_SOURCE, "csrgeam2_count", STRIPES | {"columns": I64} | _POINTERS | {"counts": Address}, "threads")
OFFSET_ROWS = Kernel(_SOURCE, "csrgeam2_offset_rows", {"counts": Address, "rows": I64} | _POINTERS, "offset_threads")
COUNT_TAILS = Kernel(_SOURCE, "csrgeam2_count_tails", STRIPES | {"tails": Address}, "threads")
FILL = Kernel(_SOURCE, "csrgeam2_fill", STRIPES | {"c": Csr, "tails": Address} | VALUES, "threads")


@cached
def plan_count(card: Card, rows: int, entries: int) -> Plan:
    """Writes C's row pointers, and at `total` its number of entries as an int32.

    That and the last pointer are -1 if the entries do not fit an int32, or an operand is not valid and canonical.
    """
    tuning, steps = SumTuning.on(card), rows + entries
    split = tuning.split_into(1, steps) if steps <= tuning.one_launch_count_steps else tuning.split(card, steps)
    stripes, stripe_steps, thread_steps = split
    count, offset_rows = COUNT.variant(tuning), OFFSET_ROWS.variant(tuning)

    def run(stream: Stream, a: Csr, b: Csr, columns: int, pointers: int, base: int, total: int, workspace: int) -> None:
        if not (rows and entries):
            write_empty_pointers(stream, pointers, rows, base)
            stream.fill(total, 0, 4)
            return
        launch_now(stream,
            count, stripes, a=a, b=b, rows=rows, stripe_steps=stripe_steps, thread_steps=thread_steps,
            columns=columns, pointers=pointers, base=base, total=total, counts=workspace,
        )  # fmt: skip
        if stripes > 1:
            launch_now(
                stream, offset_rows, stripes, counts=workspace, rows=rows, pointers=pointers, base=base, total=total
            )

    return Plan((), _STRIPE_COUNT_BYTES * stripes if stripes > 1 else 0, run)


@cached
def plan_fill(card: Card, rows: int, entries: int) -> Plan:
    """Writes C's columns and values, given its pointers. `c.entries` is how many its arrays have room for."""
    tuning, steps = SumTuning.on(card), rows + entries
    stripes, stripe_steps, thread_steps = tuning.split(card, steps)
    fill, count_tails = FILL.variant(tuning), COUNT_TAILS.variant(tuning)
    shares_tails = steps > tuning.one_launch_fill_steps and stripes > 1

    def run(
        stream: Stream, a: Csr, b: Csr, c: Csr,
        values_a: int, values_b: int, values_c: int, alpha: Factor, beta: Factor, workspace: int,
    ) -> None:  # fmt: skip
        if not (rows and entries):
            return
        if shares_tails:
            launch_now(stream,
                count_tails, stripes - 1, a=a, b=b, rows=rows, stripe_steps=stripe_steps, thread_steps=thread_steps,
                tails=workspace,
            )  # fmt: skip
        launch_now(stream,
            fill, stripes, a=a, b=b, rows=rows, stripe_steps=stripe_steps, thread_steps=thread_steps,
            c=c, tails=workspace if shares_tails else 0,
            values_a=values_a, values_b=values_b, values_c=values_c, alpha=alpha, beta=beta,
        )  # fmt: skip

    return Plan((), _STRIPE_COUNT_BYTES * stripes if shares_tails else 0, run)
