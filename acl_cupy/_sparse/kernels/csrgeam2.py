"""The C-shaped API's C = alpha A + beta B, for int32 CSR matrices whose columns rise within each row.

`entries` are those of A and B together. The workspace is 4-byte aligned, and nothing in it outlasts a call.
"""

from __future__ import annotations

from ..._core.device import Card, Kernel, Source
from ..._core.device.declarations import I64, Address, Int, constant
from ..._core.program import Program
from ..._core.sizes import ceil_div
from ..._core.specs import cached
from .csr import Csr, write_empty_pointers
from .factors import Factor
from .merge_path import MOST_STRIPES, STRIPES, VALUES, SumTuning

_STRIPE_COUNT_BYTES = constant("STRIPE_COUNT_BYTES", 8)
MOST_WORKSPACE_BYTES = MOST_STRIPES * _STRIPE_COUNT_BYTES

OFFSET_THREADS = 256

_SOURCE = Source("sparse/csrgeam2.cu", SumTuning, OFFSET_THREADS=OFFSET_THREADS)
_POINTERS = {"pointers": Address, "base": Int, "total": Address}
COUNT = Kernel(_SOURCE, "csrgeam2_count", STRIPES | {"columns": I64} | _POINTERS | {"counts": Address}, "threads")
OFFSET_ROWS = Kernel(
    _SOURCE,
    "csrgeam2_offset_rows",
    {"counts": Address, "rows": I64} | _POINTERS | {"has_long_row": Address},
    OFFSET_THREADS,
)
COUNT_TAILS = Kernel(_SOURCE, "csrgeam2_count_tails", STRIPES | {"tails": Address}, "threads")
FILL = Kernel(_SOURCE, "csrgeam2_fill", STRIPES | {"slack": I64, "c": Csr, "tails": Address} | VALUES, "threads")


@cached
def count(card: Card, rows: int, entries: int, base: int) -> Program:
    """Writes C's row pointers, and at `total` its number of entries as an int32.

    That and the last pointer are -1 if the entries do not fit an int32, or an operand is not valid and canonical.
    The last input is null, or an int32 that it sets to 1 if a row covers a whole stripe and otherwise leaves.
    """
    p = Program(card)
    a, b, columns, pointers, total = p.value(Csr), p.value(Csr), p.value(I64), p.input(), p.input()
    has_long_row = p.input()
    if not (rows and entries):
        write_empty_pointers(p, pointers, rows, base)
        p.fill(total, 0, 4)
        return p
    tuning, steps = SumTuning.on(card), rows + entries
    split = tuning.split_into(1, steps) if steps <= tuning.one_launch_count_steps else tuning.split(card, steps)
    stripes, stripe_steps, thread_steps = split
    counts = p.scratch(_STRIPE_COUNT_BYTES * stripes) if stripes > 1 else None
    result = {"rows": rows, "pointers": pointers, "base": base, "total": total, "counts": counts}
    path = {"a": a, "b": b, "stripe_steps": stripe_steps, "thread_steps": thread_steps}
    p.launch(COUNT.variant(tuning), stripes, columns=columns, **path, **result)
    if counts:
        p.launch(OFFSET_ROWS.variant(tuning), stripes, has_long_row=has_long_row, **result)
    return p


@cached
def fill(card: Card, rows: int, entries: int, may_have_long_row: bool) -> Program:
    """Writes C's columns and values, given its pointers. `c.entries` is how many its arrays have room for.

    `may_have_long_row` changes only the time: with it a launch is added, and without it long rows are slow.
    """
    p = Program(card)
    a, b, c = p.value(Csr), p.value(Csr), p.value(Csr)
    values = {"values_a": p.input(), "values_b": p.input(), "values_c": p.input()}
    alpha, beta = p.value(Factor), p.value(Factor)
    if not (rows and entries):
        return p
    tuning, steps, tails = SumTuning.on(card), rows + entries, None
    stripes, stripe_steps, thread_steps = tuning.split(card, steps)
    counts_tails, slack = may_have_long_row and steps > tuning.one_launch_fill_steps and stripes > 1, 0
    if stripes > 1 and not counts_tails:  # each stripe leaves room in its tiles for the start of its first row
        slack, most_stripes = tuning.row_slack, min(card.multiprocessors * tuning.resident, MOST_STRIPES)
        _, stripe_steps, thread_steps = tuning.split(card, steps + slack * most_stripes)
        stripe_steps -= slack
        stripes = ceil_div(steps, stripe_steps)
    path = {"a": a, "b": b, "rows": rows, "stripe_steps": stripe_steps, "thread_steps": thread_steps}
    if counts_tails:
        tails = p.scratch(_STRIPE_COUNT_BYTES * stripes)
        p.launch(COUNT_TAILS.variant(tuning), stripes - 1, tails=tails, **path)
    p.launch(FILL.variant(tuning), stripes, slack=slack, c=c, tails=tails, alpha=alpha, beta=beta, **path, **values)
    return p
