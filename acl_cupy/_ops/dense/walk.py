"""Plans a launch of `map_reduce.cuh`: which axis is folded, in what order threads visit, and who sums what."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from math import inf, prod
from typing import NamedTuple

from ..plan import PACK_BYTES, Shape, Spec
from ..sizes import ceil_div, round_up
from ..types import C_NAMES
from .axes import MOST_AXES, Axis, axes_of, in_memory_order
from .packing import INPUTS, MOST_DEPTH, SLOTS, Layouts, choose_depth, choose_packing, spell_operands, with_fixed_inputs
from .reduce import REAL_TYPES, SCRATCH_ALIGNMENT, THREADS

WARP = 32
AXES = MOST_AXES + 1  # the folded axis may be cut in two
MOST_ELEMENTS = 2**60

# Modelled or estimated, not measured.
FLOAT32_BLOCKS, FLOAT64_BLOCKS = 3, 2  # a multiprocessor; more would leave too few registers for the loads in flight
MOST_SUMS = 4  # fp64 sums a thread
FEW_VISITS = 4  # a thread makes this many before more threads, or more blocks, are worth adding up
MOST_WAVES = 32  # of resident blocks; beyond, each block takes several turns
CROSSING_RUN = 16  # the side of a block's square where two operands are transposed to each other
REUSING_RUN = 2 * THREADS  # visits along a broadcast operand before the next reader of the same values starts

CONSTANTS = {
    "THREADS": THREADS,
    "AXES": AXES,
    "MOST_DEPTH": MOST_DEPTH,
    "FLOAT32_BLOCKS": FLOAT32_BLOCKS,
    "FLOAT64_BLOCKS": FLOAT64_BLOCKS,
}
_HEAD = struct.Struct(f"5q{MOST_DEPTH * SLOTS}q2d2i3I2i0q")
_AXIS = struct.Struct(f"2Q2q{SLOTS}q")
WALK = f"{{0q{_HEAD.size + AXES * _AXIS.size}s}}"  # `struct Walk` as a kernel parameter, packed once by the plan

_POINT = Axis(1, (0,) * SLOTS, False)


class Digit(NamedTuple):
    """An axis of the space of visits, and how far a step along it moves within a part of the folded axis."""

    axis: Axis
    fold_stride: int = 0


class Fold(NamedTuple):
    axis: Axis
    width: int  # of each part
    kept: list[Digit]  # innermost first
    summed: list[Digit]
    side: int  # how many neighbouring threads should follow the innermost axis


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


def plan(
    multiprocessors: int, shape: Shape, summed: Sequence[bool], layouts: Layouts, divisor: float, is_float64: bool
) -> Plan:
    """Every layout broadcasts to `shape`, which has at least one output. A sum has only its first output."""
    if prod(shape) > MOST_ELEMENTS:
        raise ValueError(f"shape {shape} has more than 2**60 elements")
    is_sum = sums_anything(shape, summed)
    axes, origins, lead = _order_axes(shape, summed, layouts, is_sum)
    along_rows = axes[0].summed

    itemsizes = [layout.dtype.itemsize if layout else 0 for layout in layouts]
    moving = [slot for slot in range(INPUTS if is_sum else SLOTS) if axes[0].strides[slot]]
    largest = PACK_BYTES // (8 if is_float64 else max(itemsizes[slot] for slot in [lead, *moving]))
    packing = choose_packing(
        axes, layouts, origins, lead, min(largest, MOST_SUMS) if is_sum and not along_rows else largest
    )
    depth = choose_depth(packing, layouts, is_float64)
    packs = axes[0].coarsened(packing.size, axes[0].size // packing.size)
    fold = _fold([packs, *axes[1:]], depth, is_sum, packing.is_ragged)
    packing = with_fixed_inputs(packing, fold.axis)

    resident = multiprocessors * (FLOAT64_BLOCKS if is_float64 else FLOAT32_BLOCKS)
    teams = _choose_teams(fold, along_rows, resident) if is_sum else Teams()
    groups = ceil_div(_visits(fold.kept) * teams.size, THREADS)
    sums = 0 if not is_sum else 1 if along_rows else packing.size
    partials_offset = round_up(4 * resident, SCRATCH_ALIGNMENT)
    workspace_bytes = SCRATCH_ALIGNMENT + partials_offset + resident * (THREADS // teams.size) * sums * 8

    operands = [layout and (C_NAMES[layout.dtype], packing.access[slot]) for slot, layout in enumerate(layouts)]
    ragged_length = axes[0].size if packing.is_ragged else 0
    return Plan(
        operands=spell_operands(packing.size, depth, *operands[: INPUTS if is_sum else SLOTS]),
        sums=sums,
        blocks=min(groups, MOST_WAVES * resident) * teams.splits,
        origins=_in_bytes(origins, itemsizes),
        walk=(
            _pack_head(fold, teams, ragged_length, divisor, layouts[INPUTS], itemsizes) + _pack_axes(fold, itemsizes),
        ),
        tickets=groups if teams.splits > 1 else 0,
        partials_offset=partials_offset,
        workspace_bytes=workspace_bytes if teams.splits > 1 else 0,
    )


def sums_anything(shape: Shape, summed: Sequence[bool]) -> bool:
    return any(is_summed and size != 1 for size, is_summed in zip(shape, summed, strict=True))


def division_by(size: int) -> tuple[int, int]:
    """`reciprocal` and `shift` such that `index // size == index * reciprocal >> 63 + shift` below 2**63."""
    shift = (size - 1).bit_length()
    return ceil_div(1 << 63 + shift, size), shift


def _power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def _visits(digits: list[Digit]) -> int:
    return prod(digit.axis.size for digit in digits)


def _order_axes(
    shape: Shape, summed: Sequence[bool], layouts: Layouts, is_sum: bool
) -> tuple[list[Axis], list[int], int]:
    """The walk follows the memory of a *lead*: an output that is stored whole, or else the largest input."""
    is_empty = 0 in shape  # the inputs are not read, and their strides mean nothing
    axes = axes_of(shape, [None if is_empty and slot < INPUTS else own for slot, own in enumerate(layouts)], summed)
    weights = {
        slot: (slot >= INPUTS, layout.dtype.itemsize * prod(axis.size for axis in axes if axis.strides[slot]))
        for slot, layout in enumerate(layouts[: INPUTS if is_sum else SLOTS])
        if layout
    }
    lead = max(weights, key=weights.__getitem__)
    axes, origins = in_memory_order([_POINT, *axes], lead)
    return axes or [_POINT], origins, lead


def _find_partner(axes: list[Axis]) -> tuple[int, int]:
    """An outer axis along which some input stays nearer than along the innermost one, or 0; and how many visits to
    make along the innermost before a step along it, so that what was fetched for one row serves the next."""
    inputs = [[abs(axis.strides[slot]) for axis in axes] for slot in range(INPUTS)]
    for strides in inputs:
        if strides[0] and (nearest := min(filter(None, strides))) < strides[0]:
            return strides.index(nearest), CROSSING_RUN
    for strides in inputs:
        if strides[0] and 0 in strides and axes[0].size >= REUSING_RUN:
            return strides.index(0), REUSING_RUN
    return 0, 0


def _fold(axes: list[Axis], depth: int, is_sum: bool, is_ragged: bool) -> Fold:
    """Cuts one axis into `depth` parts: the longest that a thread may walk alone, unless the innermost must be."""
    partner, run = _find_partner(axes)
    if partner:
        axes.insert(1, axes.pop(partner))
    foldable = [position for position, axis in enumerate(axes) if axis.summed == is_sum]
    needs_innermost = foldable[0] == 0 and (is_ragged or 0 < run <= axes[0].size)
    position = 0 if needs_innermost else max(foldable, key=lambda position: axes[position].size)
    folded = axes[position]
    width = max(ceil_div(folded.size, depth), 1)
    if position == 0:
        width = round_up(width, min(WARP, _power_of_two(width)))  # so that a warp's lanes have the same parts

    digits = [Digit(axis) for axis in axes]
    digits[position] = Digit(folded._replace(size=width), 1)
    partner_is_apart = bool(partner) and axes[1].summed != axes[0].summed
    side = min(run, WARP) if partner_is_apart else WARP
    if partner and not partner_is_apart and position == 0 and width > run:
        runs = ceil_div(width, run)
        run = round_up(ceil_div(width, runs), min(run, WARP))
        width = run * runs
        digits[0] = Digit(folded._replace(size=run), 1)
        digits.insert(2, Digit(folded.coarsened(run, runs), run))
    kept, summed = ([d for d in digits if d.axis.summed == kind and d.axis.size != 1] for kind in (False, True))
    return Fold(folded, width, kept, summed, side)


def _choose_teams(fold: Fold, along_rows: bool, resident: int) -> Teams:
    """Neighbouring threads are members of one team along rows, and of different teams down columns."""
    outputs, visits = _visits(fold.kept), _visits(fold.summed)
    size = min(fold.side, _power_of_two(visits)) if along_rows else 1
    largest = THREADS if along_rows and fold.side == WARP else THREADS // min(fold.side, _power_of_two(outputs))
    while size < min(largest, visits) and (visits >= 2 * FEW_VISITS * size or outputs * size < resident * THREADS):
        size *= 2
    turns = ceil_div(visits, size)
    splits = min(resident // ceil_div(outputs * size, THREADS), turns) if turns > FEW_VISITS else 1
    return Teams(size, 1 if along_rows else THREADS // size, max(splits, 1))


def _in_bytes(strides: Sequence[int], itemsizes: list[int]) -> tuple[int, ...]:
    return tuple(stride * itemsize for stride, itemsize in zip(strides, itemsizes, strict=True))


def _pack_head(
    fold: Fold, teams: Teams, ragged_length: int, divisor: float, out: Spec | None, itemsizes: list[int]
) -> bytes:
    last_part, last_fold = divmod(fold.axis.size - 1, fold.width)
    steps = _in_bytes(fold.axis.strides, itemsizes)
    return _HEAD.pack(
        _visits(fold.kept),
        _visits(fold.summed),
        fold.width,
        last_fold,
        ragged_length,
        *(min(part, last_part) * fold.width * step for part in range(MOST_DEPTH) for step in steps),
        divisor,
        1 / divisor if divisor else inf,
        len(fold.kept),
        len(fold.summed),
        *teams,
        last_part,
        REAL_TYPES[out.dtype] if out else 0,
    )


def _pack_axes(fold: Fold, itemsizes: list[int]) -> bytes:
    spare = [Digit(_POINT)] * (AXES - len(fold.kept) - len(fold.summed))
    return b"".join(
        _AXIS.pack(axis.size, *division_by(max(axis.size, 1)), fold_stride, *_in_bytes(axis.strides, itemsizes))
        for axis, fold_stride in [*fold.kept, *spare, *reversed(fold.summed)]
    )
