"""C = alpha A + beta B for CSR matrices whose columns rise within each row."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..._device import Card, Kernel, Source, Stream
from ..._device.declarations import I64, Address, Double, Int, struct
from ..plan import Plan, planner
from ..sizes import ceil_div, round_up
from ..tuning import Tuning, estimated, modelled
from ..types import C_NAMES
from .csr import Csr, write_empty_pointers

_MOST_STRIPES, _STRIPE_COUNT_BYTES = 4096, 8
MOST_WORKSPACE_BYTES = _MOST_STRIPES * _STRIPE_COUNT_BYTES


@dataclass(frozen=True)
class SumTuning(Tuning):
    threads: int = modelled(128)
    steps: int = modelled(31, sweep=(15, 23, 31))  # a thread's share of a tile; odd, for the banks of shared memory
    resident: int = modelled(8, sweep=(6, 8))  # stripes per multiprocessor
    offset_threads: int = estimated(256)
    one_launch_count_steps: int = estimated(7936)  # up to here, one block is quicker than a second launch
    one_launch_fill_steps: int = estimated(31744)  # up to here, so is each block recounting its open row by itself

    def split(self, card: Card, steps: int) -> tuple[int, int]:
        """How many stripes a path of `steps` >= 1 has, and the steps in each. A short tile costs nearly a full one."""
        most = min(card.multiprocessors * self.resident, _MOST_STRIPES)
        stripe_steps = round_up(ceil_div(steps, most), self.threads * self.steps)
        return ceil_div(steps, stripe_steps), stripe_steps


@struct
class Path(NamedTuple):
    a: Csr
    b: Csr
    rows: Int


@struct
class Scalar(NamedTuple):
    address: Address  # of the number on the device, or else 0
    re: Double = 0.0
    im: Double = 0.0


_SOURCE = Source("sparse/csrgeam2.cu", SumTuning)
_STRIPES, _POINTERS = {"path": Path, "stripe_steps": I64}, {"pointers": Address, "base": Int, "total": Address}
_FILLING = _STRIPES | {"c": Csr, "tails": Address}
COUNT = Kernel(_SOURCE, "csrgeam2_count", _STRIPES | _POINTERS | {"counts": Address}, "threads")
OFFSET_ROWS = Kernel(_SOURCE, "csrgeam2_offset_rows", {"counts": Address, "rows": Int} | _POINTERS, "offset_threads")
COUNT_TAILS = Kernel(_SOURCE, "csrgeam2_count_tails", _STRIPES | {"tails": Address}, "threads")
_VALUES = {"values_a": Address, "values_b": Address, "values_c": Address, "alpha_at": Scalar, "beta_at": Scalar}
FILL = Kernel(_SOURCE, "csrgeam2_fill", _FILLING | _VALUES, "threads", [("float",), ("Complex<double>",)])
RECORD = Kernel(_SOURCE, "csrgeam2_record", _FILLING | {"plan": Address}, "threads")


@planner
def plan_count(card: Card, rows: int, entries: int) -> Plan:
    """`run(stream, path, pointers, base, total, workspace)` writes C's row pointers, and at `total` its number of
    entries as an int32: -1 if they do not fit one. `entries` are those of A and B together."""
    tuning, steps = SumTuning.on(card), rows + entries
    stripes, stripe_steps = (1, steps) if steps <= tuning.one_launch_count_steps else tuning.split(card, steps)
    count, offset_rows = COUNT.variant(tuning), OFFSET_ROWS.variant(tuning)

    def run(stream: Stream, path: Path, pointers: int, base: int, total: int, workspace: int) -> None:
        if not (rows and entries):
            write_empty_pointers(stream, pointers, rows, base)
            stream.fill(total, 0, 4)
            return
        results = {"pointers": pointers, "base": base, "total": total, "counts": workspace}
        stream.launch(count, stripes, path=path, stripe_steps=stripe_steps, **results)
        if stripes > 1:
            stream.launch(offset_rows, stripes, rows=rows, **results)

    return Plan((), _STRIPE_COUNT_BYTES * stripes * (stripes > 1), run)


@planner
def plan_fill(card: Card, rows: int, entries: int, kernel: Kernel, *types: str) -> Plan:
    """`run(stream, path, c, workspace, **rest)` launches FILL or RECORD with the rest of its arguments, given C's
    pointers. `c.entries` is how many entries its arrays have room for."""
    tuning, steps = SumTuning.on(card), max(rows + entries, 1)
    stripes, stripe_steps = tuning.split(card, steps)
    fill, count_tails = kernel.variant(tuning, *types), COUNT_TAILS.variant(tuning)
    shares_tails = steps > tuning.one_launch_fill_steps and stripes > 1

    def run(stream: Stream, path: Path, c: Csr, workspace: int, **rest: Any) -> None:
        tails = workspace * shares_tails
        if shares_tails:
            stream.launch(count_tails, stripes - 1, path=path, stripe_steps=stripe_steps, tails=tails)
        if rows and entries:
            stream.launch(fill, stripes, path=path, stripe_steps=stripe_steps, c=c, tails=tails, **rest)

    return Plan((), _STRIPE_COUNT_BYTES * stripes * shares_tails, run)


# What _compute/sparse calls until it has moved to the planners.


def most_scratch_bytes(_: int) -> int:
    return MOST_WORKSPACE_BYTES


def sources_bytes(entries_c: int) -> int:
    return 16 * ceil_div(entries_c, 32)


def scalar(value: complex) -> Scalar:
    return Scalar(0, value.real, value.imag)


scalar_at = Scalar


def count(stream: Stream, rows: int, a: Csr, b: Csr, *rest: int) -> None:
    plan_count(stream.card, rows, a.entries + b.entries).run(stream, Path(a, b, rows), *rest)


def fill(stream: Stream, rows: int, a: Csr, b: Csr, c: Csr, dtype: np.dtype, *rest: Any) -> None:
    plan = plan_fill(stream.card, rows, a.entries + b.entries, FILL, C_NAMES[dtype])
    plan.run(stream, Path(a, b, rows), c, rest[-1], **dict(zip(_VALUES, rest, strict=False)))


def record(stream: Stream, rows: int, a: Csr, b: Csr, c: Csr, sources: int, scratch: int) -> None:
    stream.fill(sources, 0, sources_bytes(c.entries))
    plan_fill(stream.card, rows, a.entries + b.entries, RECORD).run(stream, Path(a, b, rows), c, scratch, plan=sources)
