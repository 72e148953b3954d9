"""The C-shaped API's C = alpha A + beta B, for int32 CSR matrices whose columns rise within each row.

`entries` are those of A and B together. The workspace is 4-byte aligned, and nothing in it outlasts a call.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._device import Card, Kernel, Source, Stream
from ..._device.declarations import I64, Address, Int
from ..plan import Plan, planner
from ..types import FLOAT32
from .csr import Csr, write_empty_pointers
from .factors import VALUE_TYPES, Factor, factor, factor_at
from .merge_path import MOST_STRIPES, STRIPES, VALUES, SumTuning

_STRIPE_COUNT_BYTES = 8
MOST_WORKSPACE_BYTES = MOST_STRIPES * _STRIPE_COUNT_BYTES

_SOURCE = Source("sparse/csrgeam2.cu", SumTuning)
_POINTERS = {"pointers": Address, "base": Int, "total": Address}
COUNT = Kernel(_SOURCE, "csrgeam2_count", STRIPES | _POINTERS | {"counts": Address}, "threads")
OFFSET_ROWS = Kernel(_SOURCE, "csrgeam2_offset_rows", {"counts": Address, "rows": I64} | _POINTERS, "offset_threads")
COUNT_TAILS = Kernel(_SOURCE, "csrgeam2_count_tails", STRIPES | {"tails": Address}, "threads")
FILL = Kernel(_SOURCE, "csrgeam2_fill", STRIPES | {"c": Csr, "tails": Address} | VALUES, "threads", [("float",)])


@planner
def plan_count(card: Card, rows: int, entries: int) -> Plan:
    """Writes C's row pointers, and at `total` its number of entries as an int32: -1 if they do not fit one."""
    tuning, steps = SumTuning.on(card), rows + entries
    split = tuning.split_into(1, steps) if steps <= tuning.one_launch_count_steps else tuning.split(card, steps)
    stripes, sizes = split.stripes, split.arguments(rows)
    count, offset_rows = COUNT.variant(tuning), OFFSET_ROWS.variant(tuning)

    def run(stream: Stream, a: Csr, b: Csr, pointers: int, base: int, total: int, workspace: int) -> None:
        if not (rows and entries):
            write_empty_pointers(stream, pointers, rows, base)
            stream.fill(total, 0, 4)
            return
        stream.launch(count, stripes, a=a, b=b, pointers=pointers, base=base, total=total, counts=workspace, **sizes)
        if stripes > 1:
            stream.launch(offset_rows, stripes, counts=workspace, rows=rows, pointers=pointers, base=base, total=total)

    return Plan((), _STRIPE_COUNT_BYTES * stripes if stripes > 1 else 0, run)


@planner
def plan_fill(card: Card, rows: int, entries: int, dtype: np.dtype = FLOAT32) -> Plan:
    """Writes C's columns and values, given its pointers. `c.entries` is how many its arrays have room for."""
    tuning, steps = SumTuning.on(card), rows + entries
    split = tuning.split(card, steps)
    stripes, sizes = split.stripes, split.arguments(rows)
    fill, count_tails = FILL.variant(tuning, VALUE_TYPES[dtype]), COUNT_TAILS.variant(tuning)
    shares_tails = steps > tuning.one_launch_fill_steps and stripes > 1

    def run(
        stream: Stream, a: Csr, b: Csr, c: Csr,
        values_a: int, values_b: int, values_c: int, alpha: Factor, beta: Factor, workspace: int,
    ) -> None:  # fmt: skip
        if not (rows and entries):
            return
        if shares_tails:
            stream.launch(count_tails, stripes - 1, a=a, b=b, tails=workspace, **sizes)
        stream.launch(
            fill, stripes, a=a, b=b, c=c, tails=workspace if shares_tails else 0,
            values_a=values_a, values_b=values_b, values_c=values_c, alpha=alpha, beta=beta, **sizes,
        )  # fmt: skip

    return Plan((), _STRIPE_COUNT_BYTES * stripes if shares_tails else 0, run)


# What _compute/sparse calls until it has moved to the planners.

Scalar = Factor
scalar, scalar_at = factor, factor_at


def most_scratch_bytes(_: int) -> int:
    return MOST_WORKSPACE_BYTES


def sources_bytes(entries_c: int) -> int:
    return 128 * (entries_c // 256 + 1)


def count(stream: Stream, rows: int, a: Csr, b: Csr, *rest: int) -> None:
    plan_count(stream.card, rows, a.entries + b.entries).run(stream, a, b, *rest)


def fill(stream: Stream, rows: int, a: Csr, b: Csr, c: Csr, dtype: np.dtype, *rest: Any) -> None:
    plan_fill(stream.card, rows, a.entries + b.entries, dtype).run(stream, a, b, c, *rest)


def record(stream: Stream, rows: int, a: Csr, b: Csr, c: Csr, sources: int, scratch: int) -> None:
    from .pair_sum import COUNT, RECORD

    tuning, kind, size = SumTuning.on(stream.card), "CsrOf<int, int, int>", sources_bytes(c.entries)
    split = tuning.split(stream.card, rows + a.entries + b.entries)
    shared = {"a": a, "b": b, "counts": scratch, **split.arguments(rows)}
    outputs = {"pointers": c.pointers, "indices": c.indices, "in_a": sources, "in_b": sources + size // 2}
    stream.fill(sources, 0, size)
    stream.launch(COUNT.variant(tuning, kind, kind), split.stripes, columns=2**31, **shared)
    kernel = RECORD.variant(tuning, kind, kind, "int", "int")
    stream.launch(kernel, split.stripes, entries=c.entries, **outputs, **shared)
