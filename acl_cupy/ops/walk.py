"""Plans a launch of `map_reduce.cuh`: which operands move in packs, which axis is folded, and who sums what.

Operands sit in five slots: three inputs, then two outputs. An empty slot holds None.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from .axes import MOST_AXES, Axis, Layout, Shape, broadcast_strides, simplify
from .reduce import BLOCKS_PER_MULTIPROCESSOR, PACK_BYTES, REAL_TYPES, SCRATCH_ALIGNMENT, THREADS
from .sizes import ceil_div, round_up
from .types import C_NAMES

SLOTS, INPUTS, FIRST_OUT = 5, 3, 3
WARP = 32
AXES = MOST_AXES + 1  # the folded axis may be cut in two

# Modelled or estimated, not measured.
FLOAT64_BLOCKS = 2  # a multiprocessor; fp64 logarithms need the registers
HELD_WORDS = 36  # registers for a visit's loads
MOST_SUMS = 4  # fp64 sums a thread
SHORTEST_RAGGED_ROW = 16  # in packs; below it, peeling costs more than packs save
FEW_VISITS = 4  # a thread makes this many before more threads, or more blocks, are worth their sum
MOST_WAVES = 32  # of resident blocks; beyond, each block takes several turns
CROSSING_RUN = 16  # the side of a block's square where two operands are transposed to each other
REUSING_RUN = 2 * THREADS  # visits along a broadcast operand before the next reader of the same values starts

_HEAD = struct.Struct(f"5q{SLOTS}q2d2i3Ii")
_AXIS = struct.Struct(f"2Q2q{SLOTS}q")
WALK = f"{{0q{_HEAD.size + AXES * _AXIS.size}s}}"  # `struct Walk` as a kernel parameter, packed once by the plan
CONSTANTS = {
    "THREADS": THREADS,
    "AXES": AXES,
    "BLOCKS_PER_MULTIPROCESSOR": BLOCKS_PER_MULTIPROCESSOR,
    "FLOAT64_BLOCKS": FLOAT64_BLOCKS,
}

Layouts = Sequence[Layout | None]


class Packing(NamedTuple):
    size: int  # values a pack
    access: list[str]  # each slot's `Access`
    is_ragged: bool = False  # rows start or end inside a pack


class Teams(NamedTuple):
    size: int = 1
    spacing: int = 1
    splits: int = 1


class Plan(NamedTuple):
    operands: str  # the kernel's `Operands<...>`
    sums: int  # that a thread holds; 0 if results are stored as they come
    blocks: int
    origins: tuple[int, ...]  # bytes from each slot's element 0 to where the walk starts
    walk: tuple[bytes]
    tickets: int  # 0 unless blocks share outputs
    partials_offset: int
    workspace_bytes: int


def _power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def _choose_packing(axes: list[Axis], starts: list[int], layouts: Layouts, lead: int, size: int) -> Packing:
    """Packs run along the innermost axis. `starts` is each operand's address in elements."""
    singles = Packing(1, ["aligned" if layout else "unused" for layout in layouts])
    inner, outer = axes[0], axes[1:]
    steps = inner.strides
    if steps[lead] != 1 or any(step not in (0, 1) for step in steps):
        return singles
    if not inner.summed and any(layouts[slot] and not steps[slot] for slot in range(INPUTS, SLOTS)):
        return singles

    def phases(slot: int) -> list[int]:
        return [starts[slot] % size, *(axis.strides[slot] % size for axis in outer)]

    is_ragged = bool(inner.size % size) or any(phases(lead))
    runs_across_outputs = not inner.summed and any(axis.summed for axis in outer)
    if is_ragged and (runs_across_outputs or inner.size < SHORTEST_RAGGED_ROW * size):
        return singles
    access = [
        "unused"
        if not layout
        else "uniform"
        if not steps[slot]
        else "aligned"
        if phases(slot) == phases(lead)
        else "shifted"
        for slot, layout in enumerate(layouts)
    ]
    return Packing(size, access, is_ragged)


def _choose_depth(packing: Packing, layouts: Layouts, is_float64: bool) -> int:
    words = 0
    for layout, access in zip(layouts[:INPUTS], packing.access, strict=False):
        if layout:
            values = 1 if access == "uniform" else packing.size
            whole, each = ceil_div(values * layout.dtype.itemsize, 4), ceil_div(layout.dtype.itemsize, 4)
            words += whole if access == "aligned" else values * each
    return min(HELD_WORDS // words, 8 if packing.size == 1 and not is_float64 else 4)


def _find_partner(axes: list[Axis], layouts: Layouts) -> tuple[int, int]:
    """An outer axis along which some input stays nearer than along the innermost one, or 0; and how many visits to
    make along the innermost before a step along it, so that what was fetched for one row serves the next."""
    for slot in range(INPUTS):
        own = [abs(axis.strides[slot]) for axis in axes]
        if own[0] > 1 and (nearest := min(filter(None, own))) < own[0]:
            return own.index(nearest), CROSSING_RUN
    for slot in range(INPUTS):
        own = [axis.strides[slot] for axis in axes]
        if own[0] and 0 in own and axes[0].size >= REUSING_RUN:
            return own.index(0), REUSING_RUN
    return 0, 0


def _choose_teams(kept: int, summed: int, along_rows: bool, side: int, resident: int) -> Teams:
    """`side` neighbouring threads must read neighbouring memory: members along rows, and teams down columns."""
    size = min(side, _power_of_two(summed)) if along_rows else 1
    largest = THREADS if along_rows and side == WARP else THREADS // min(side, _power_of_two(kept))
    while size < largest and summed > size and (summed >= 2 * FEW_VISITS * size or kept * size < resident * THREADS):
        size *= 2
    turns = ceil_div(summed, size)
    splits = min(resident // ceil_div(kept * size, THREADS), turns) if turns > FEW_VISITS else 1
    return Teams(size, 1 if along_rows else THREADS // size, max(splits, 1))


def _pack_axis(axis: Axis, fold_stride: int, itemsizes: list[int]) -> bytes:
    shift = max(axis.size - 1, 0).bit_length()
    reciprocal = ceil_div(1 << 63 + shift, max(axis.size, 1))  # exact for every index below 2**63
    return _AXIS.pack(axis.size, reciprocal, shift, fold_stride, *_in_bytes(axis.strides, itemsizes))


def _in_bytes(strides: Sequence[int], itemsizes: list[int]) -> tuple[int, ...]:
    return tuple(stride * itemsize for stride, itemsize in zip(strides, itemsizes, strict=True))


def plan(
    multiprocessors: int, shape: Shape, summed: Sequence[bool], layouts: Layouts, divisor: float, is_float64: bool
) -> Plan:
    """Every layout broadcasts to `shape`, which has at least one output. A sum has only its first output."""
    itemsizes = [layout.dtype.itemsize if layout else 0 for layout in layouts]
    columns = zip(*(broadcast_strides(layout, len(shape)) for layout in layouts), strict=True)
    axes = [Axis(*fields) for fields in zip(shape, columns, summed, strict=True)]
    is_sum = any(axis.summed and axis.size != 1 for axis in axes)
    moving = [slot for slot in range(INPUTS if is_sum else SLOTS) if layouts[slot]]

    def traffic(slot: int) -> tuple[bool, int]:
        return slot >= INPUTS, itemsizes[slot] * prod(axis.size for axis in axes if axis.strides[slot])

    lead = max(moving, key=traffic)
    lone = Axis(1, (0,) * SLOTS, False)
    axes, origins = simplify([lone, *axes], lead)
    axes = axes or [lone]

    along_rows = axes[0].summed
    widest = 8 if is_float64 else max(itemsizes[slot] for slot in moving if slot == lead or axes[0].strides[slot])
    pack_size = min(PACK_BYTES // widest, MOST_SUMS if is_sum and not along_rows else PACK_BYTES)
    starts = [
        origin + (la.misalignment // la.dtype.itemsize if la else 0)
        for origin, la in zip(origins, layouts, strict=True)
    ]
    packing = _choose_packing(axes, starts, layouts, lead, pack_size)
    depth = _choose_depth(packing, layouts, is_float64)
    ragged_length = axes[0].size if packing.is_ragged else 0
    axes[0] = axes[0].coarsened(packing.size, axes[0].size // packing.size)

    partner, run = _find_partner(axes, layouts)
    if partner:
        axes.insert(1, axes.pop(partner))
    foldable = [position for position, axis in enumerate(axes) if axis.summed == is_sum]
    keeps_inner = foldable[0] == 0 and (ragged_length or (partner and axes[0].size >= run))
    position = 0 if keeps_inner else max(foldable, key=lambda position: axes[position].size)
    folded = axes[position]
    width = ceil_div(folded.size, depth)
    if position == 0:
        width = round_up(width, min(WARP, _power_of_two(width)))
    digits = [(axis, 0) for axis in axes]
    digits[position] = folded._replace(size=width), 1
    if position == 0 and partner and axes[1].summed == folded.summed and width > run:
        runs = ceil_div(width, run)
        run = round_up(ceil_div(width, runs), min(run, WARP))
        width = run * runs
        digits[0] = folded._replace(size=run), 1
        digits.insert(2, (folded.coarsened(run, runs), run))

    kept_digits, summed_digits = (
        [d for d in digits if d[0].summed == kind and d[0].size != 1] for kind in (False, True)
    )
    kept, visits = (prod(axis.size for axis, _ in some) for some in (kept_digits, summed_digits))
    resident = multiprocessors * (FLOAT64_BLOCKS if is_float64 else BLOCKS_PER_MULTIPROCESSOR)
    crosses = run == CROSSING_RUN and axes[1].summed != along_rows
    teams = _choose_teams(kept, visits, along_rows, CROSSING_RUN if crosses else WARP, resident) if is_sum else Teams()
    groups = ceil_div(kept * teams.size, THREADS)
    sums = 0 if not is_sum else 1 if along_rows else packing.size

    out = layouts[FIRST_OUT]
    head = _HEAD.pack(
        kept,
        visits,
        folded.size,
        width,
        ragged_length,
        *_in_bytes(folded.coarsened(width, 0).strides, itemsizes),
        divisor,
        1 / divisor if divisor else float("inf"),
        len(kept_digits),
        len(summed_digits),
        *teams,
        REAL_TYPES[out.dtype] if out else 0,
    )
    spare = [(lone, 0)] * (AXES - len(kept_digits) - len(summed_digits))
    walk = head + b"".join(_pack_axis(*digit, itemsizes) for digit in [*kept_digits, *spare, *reversed(summed_digits)])
    spelled = [
        f"Operand<{C_NAMES[layout.dtype]}, Access::{access}>" if layout else "Unused"
        for layout, access in list(zip(layouts, packing.access, strict=True))[: INPUTS if is_sum else SLOTS]
    ]
    is_split = teams.splits > 1
    partials_offset = round_up(4 * resident, SCRATCH_ALIGNMENT)
    return Plan(
        operands=f"Operands<{packing.size}, {depth}, {', '.join(spelled)}>",
        sums=sums,
        blocks=min(groups, MOST_WAVES * resident) * teams.splits,
        origins=_in_bytes(origins, itemsizes),
        walk=(walk,),
        tickets=groups if is_split else 0,
        partials_offset=partials_offset,
        workspace_bytes=(SCRATCH_ALIGNMENT + partials_offset + resident * THREADS // teams.size * sums * 8) * is_split,
    )
