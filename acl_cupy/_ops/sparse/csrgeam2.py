"""C = alpha A + beta B for CSR matrices whose columns rise within each row."""

from __future__ import annotations

import numpy as np

from ..._device import Kernel, Source, Stream
from ..sizes import ceil_div, round_up
from ..types import C_NAMES
from .csr import CSR, Csr, write_empty_pointers

# All modelled or estimated; none is measured.
THREADS = 128
STEPS = 31  # a thread's share of a tile; odd, so that threads start in different banks
TILE = THREADS * STEPS
STRIPES_PER_MULTIPROCESSOR = 8
ONE_LAUNCH_COUNT_STEPS = 2 * TILE  # up to here, one block is quicker than a second launch
ONE_LAUNCH_FILL_STEPS = 8 * TILE  # up to here, so is each block recounting its open row by itself
OFFSET_THREADS = 256

_STRIPE_COUNT_BYTES = 8
_OUTPUTS_PER_GROUP, _GROUP_BYTES = 32, 16

SCALAR = "{Pdd}"
Scalar = tuple[int, float, float]  # a device address, or else 0 and a real and an imaginary part

_PATH = "{PPiiPPiii}"
_SOURCE = Source(
    "sparse/csrgeam2.cu",
    THREADS=THREADS,
    STEPS=STEPS,
    RESIDENT=STRIPES_PER_MULTIPROCESSOR,
    OFFSET_THREADS=OFFSET_THREADS,
)
COUNT = Kernel(_SOURCE, "csrgeam2_count", f"{_PATH} q P i P P", THREADS)
OFFSET_ROWS = Kernel(_SOURCE, "csrgeam2_offset_rows", "P i P i P", OFFSET_THREADS)
COUNT_TAILS = Kernel(_SOURCE, "csrgeam2_count_tails", f"{_PATH} q P", THREADS)
FILL = Kernel(
    _SOURCE,
    "csrgeam2_fill",
    f"{_PATH} q {CSR} P P P P {SCALAR} {SCALAR}",
    THREADS,
    samples=[("float",), ("BFloat16",), ("Complex<double>",)],
)
RECORD = Kernel(_SOURCE, "csrgeam2_record", f"{_PATH} q {CSR} P P", THREADS)


def split(steps: int, multiprocessors: int) -> tuple[int, int]:
    """How many stripes a path of `steps` >= 1 has, and the steps in each. A short tile costs nearly a full one."""
    stripe_steps = round_up(ceil_div(steps, multiprocessors * STRIPES_PER_MULTIPROCESSOR), TILE)
    return ceil_div(steps, stripe_steps), stripe_steps


def scratch_bytes(rows: int, entries_a: int, entries_b: int, multiprocessors: int) -> int:
    """Enough for any one call here. The scratch is 4-byte aligned, and nothing in it outlasts the call."""
    steps = rows + entries_a + entries_b
    return 0 if steps <= ONE_LAUNCH_COUNT_STEPS else _STRIPE_COUNT_BYTES * split(steps, multiprocessors)[0]


def most_scratch_bytes(multiprocessors: int) -> int:
    return _STRIPE_COUNT_BYTES * STRIPES_PER_MULTIPROCESSOR * multiprocessors


def sources_bytes(entries_c: int) -> int:
    return _GROUP_BYTES * ceil_div(entries_c, _OUTPUTS_PER_GROUP)


def scalar(value: complex) -> Scalar:
    return 0, value.real, value.imag


def scalar_at(address: int) -> Scalar:
    return address, 0.0, 0.0


def count(stream: Stream, rows: int, a: Csr, b: Csr, pointers_c: int, base_c: int, total: int, scratch: int) -> None:
    """Writes C's row pointers, and at `total` its number of entries as an int32: -1 if they do not fit one."""
    if not (rows and (a.entries or b.entries)):
        write_empty_pointers(stream, pointers_c, rows, base_c)
        stream.fill(total, 0, 4)
        return
    steps = rows + a.entries + b.entries
    stripes, stripe_steps = (1, steps) if steps <= ONE_LAUNCH_COUNT_STEPS else split(steps, stream.card.multiprocessors)
    stream.launch(COUNT[()], stripes, (*a, *b, rows), stripe_steps, pointers_c, base_c, total, scratch)
    if stripes > 1:
        stream.launch(OFFSET_ROWS[()], stripes, scratch, rows, pointers_c, base_c, total)


def fill(
    stream: Stream,
    rows: int,
    a: Csr,
    b: Csr,
    c: Csr,
    dtype: np.dtype,
    values_a: int,
    values_b: int,
    values_c: int,
    alpha: Scalar,
    beta: Scalar,
    scratch: int,
) -> None:
    """Writes C's columns and values, given its pointers. `c.entries` is how many its arrays have room for."""
    if rows and (a.entries or b.entries):
        leading = _prepare(stream, rows, a, b, c, scratch)
        stream.launch(FILL[C_NAMES[dtype]], *leading, values_a, values_b, values_c, alpha, beta)


def record(stream: Stream, rows: int, a: Csr, b: Csr, c: Csr, sources: int, scratch: int) -> None:
    """As `fill`, but in place of values it writes where they come from, for `planned_sum`."""
    if c.entries:
        stream.fill(sources, 0, sources_bytes(c.entries))
        stream.launch(RECORD[()], *_prepare(stream, rows, a, b, c, scratch), sources)


def _prepare(
    stream: Stream, rows: int, a: Csr, b: Csr, c: Csr, scratch: int
) -> tuple[int, tuple[int, ...], int, Csr, int]:
    """Counts the stripes' tails where that takes a launch. Gives the grid, and the arguments that lead both fills."""
    path, steps = (*a, *b, rows), rows + a.entries + b.entries
    stripes, stripe_steps = split(steps, stream.card.multiprocessors)
    if steps <= ONE_LAUNCH_FILL_STEPS:
        return stripes, path, stripe_steps, c, 0
    stream.launch(COUNT_TAILS[()], stripes - 1, path, stripe_steps, scratch)
    return stripes, path, stripe_steps, c, scratch
