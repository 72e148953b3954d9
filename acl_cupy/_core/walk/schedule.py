"""Schedules a launch of `map_reduce.cuh`: which axis is folded, in what order threads visit, and who sums what."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Annotated, Any, NamedTuple

from ..device import Card, Source
from ..device.declarations import I64, U32, U64, Address, Int, struct
from ..program import Program
from ..sizes import ceil_div, round_up
from ..specs import PACK_BYTES, Shape
from ..types import NUMBER_C_NAMES
from .axes import MOST_AXES, Axis, axes_of, in_memory_order
from .packing import INPUTS, SLOTS, Specs, WalkTuning, choose_depth, choose_packing, spell_visitor, with_fixed_inputs

WARP = 32
AXES = MOST_AXES + 1  # the folded axis may be cut in two
MOST_ELEMENTS = 2**60
MOST_SUM_BYTES = 32  # per thread
CROSSING_RUN = 16  # the side of a block's square where two operands are transposed to each other

_POINT = Axis(1, (0,) * SLOTS, False)
BytesPerSlot = Annotated[tuple[I64, ...], SLOTS]


@struct
class WalkAxis(NamedTuple):
    size: U64
    reciprocal: U64  # and `shift`: see `division_by`
    shift: I64
    fold_stride: I64
    strides: BytesPerSlot


@struct
class Walk(NamedTuple):
    origins: BytesPerSlot  # from element 0 to where the walk starts
    kept_visits: I64  # the product of the kept axes
    summed_visits: I64
    width: I64  # packs in a part
    last_fold: I64  # where the folded axis ends, in `last_part`
    ragged_length: I64  # the folded axis in values if its ends need peeling, otherwise 0
    part_strides: BytesPerSlot
    last_part: Int
    kept_rank: Int
    summed_rank: Int
    team: U32  # these three are `Teams`
    spacing: U32
    splits: U32
    axes: Annotated[tuple[WalkAxis, ...], AXES]  # innermost first: kept ones from the front, summed ones from the back


SUM_PARAMETERS = {"out": Address, "walk": Walk, "tickets": Address, "partials": Address}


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


class Schedule(NamedTuple):
    visitor: str  # the kernel's `Visitor<...>`
    sums: int  # that a thread holds, if the launch sums
    blocks: int
    walk: Walk
    tickets: int  # 0 unless blocks share outputs
    partial_bytes: int

    def sum_parameters(self, p: Program) -> dict[str, Any]:
        """SUM_PARAMETERS, but for `out`."""
        if not self.tickets:
            return {"walk": self.walk, "tickets": None, "partials": None}
        return {"walk": self.walk, "tickets": p.tickets(self.tickets), "partials": p.scratch(self.partial_bytes)}


def walk_source(filename: str) -> Source:
    return Source(filename, WalkTuning, SLOTS=SLOTS, AXES=AXES)


def schedule(
    card: Card, shape: Shape, summed: Sequence[bool], specs: Specs, is_float64: bool, sum_bytes: int = 0
) -> Schedule:
    """Every spec broadcasts to `shape`, which has at least one output.

    With `sum_bytes`, the size of a partial sum, it schedules `sum_terms`, which has only the first output.
    """
    if prod(shape) > MOST_ELEMENTS:
        raise ValueError(f"shape {shape} has more than 2**60 elements")
    tuning, is_sum = WalkTuning.on(card), sum_bytes > 0
    axes, origins, lead = _order_axes(shape, summed, specs, is_sum)
    along_rows, packed_slots = axes[0].summed, range(INPUTS if is_sum else SLOTS)

    itemsizes = [spec.dtype.itemsize if spec else 0 for spec in specs]
    moving = [slot for slot in packed_slots if axes[0].strides[slot]]
    largest = PACK_BYTES // max(8 if is_float64 else 2, *(itemsizes[slot] for slot in [lead, *moving]))
    largest = min(largest, MOST_SUM_BYTES // sum_bytes) if is_sum and not along_rows else largest
    packing = choose_packing(tuning, axes, specs, origins, lead, largest)
    depth = choose_depth(tuning, packing, specs, is_float64)
    packs = axes[0].coarsened(packing.size, axes[0].size // packing.size)
    fold = _fold(tuning, [packs, *axes[1:]], depth, is_sum, packing.is_ragged)
    access = with_fixed_inputs(packing, fold.axis).access
    accessors = [
        spec and (NUMBER_C_NAMES[spec.dtype], access[slot]) for slot, spec in zip(packed_slots, specs, strict=False)
    ]

    resident = card.multiprocessors * (tuning.float64_blocks if is_float64 else tuning.float32_blocks)
    teams = _choose_teams(tuning, fold, along_rows, resident) if is_sum else Teams()
    groups, sums = ceil_div(_visits(fold.kept) * teams.size, tuning.threads), 1 if along_rows else packing.size
    return Schedule(
        visitor=spell_visitor(packing.size, depth, *accessors),
        sums=sums,
        blocks=min(groups, tuning.most_waves * resident) * teams.splits,
        walk=_walk(fold, teams, origins, axes[0].size if packing.is_ragged else 0, itemsizes),
        tickets=groups if teams.splits > 1 else 0,
        partial_bytes=resident * (tuning.threads // teams.size) * sums * sum_bytes,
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


def _order_axes(shape: Shape, summed: Sequence[bool], specs: Specs, is_sum: bool) -> tuple[list[Axis], list[int], int]:
    """The walk follows the memory of a *lead*: an output that is stored whole, or else the largest input."""
    is_empty = 0 in shape  # the inputs are not read, and their strides mean nothing
    axes = axes_of(shape, [None if is_empty and slot < INPUTS else own for slot, own in enumerate(specs)], summed)
    weights = {
        slot: (slot >= INPUTS, spec.dtype.itemsize * prod(axis.size for axis in axes if axis.strides[slot]))
        for slot, spec in enumerate(specs[: INPUTS if is_sum else SLOTS])
        if spec
    }
    lead = max(weights, key=weights.__getitem__)
    axes, origins = in_memory_order([_POINT, *axes], lead)
    if is_sum and not any(axis.summed for axis in axes):
        axes.append(_POINT._replace(summed=True))
    return axes or [_POINT], origins, lead


def _find_partner(axes: list[Axis], reusing_run: int) -> tuple[int, int]:
    """An outer axis along which some input stays nearer than along the innermost one, or 0; and how many visits to
    make along the innermost before a step along it, so that what was fetched for one row serves the next."""
    inputs = [[abs(axis.strides[slot]) for axis in axes] for slot in range(INPUTS)]
    for strides in inputs:
        if strides[0] and (nearest := min(filter(None, strides))) < strides[0]:
            return strides.index(nearest), CROSSING_RUN
    for strides in inputs:
        if strides[0] and 0 in strides and axes[0].size >= reusing_run:
            return strides.index(0), reusing_run
    return 0, 0


def _fold(tuning: WalkTuning, axes: list[Axis], depth: int, is_sum: bool, is_ragged: bool) -> Fold:
    """Cuts one axis into `depth` parts: the longest that a thread may walk alone, unless the innermost must be."""
    partner, run = _find_partner(axes, reusing_run=2 * tuning.threads)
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


def _choose_teams(tuning: WalkTuning, fold: Fold, along_rows: bool, resident: int) -> Teams:
    """Neighbouring threads are members of one team along rows, and of different teams down columns."""
    outputs, visits, threads = _visits(fold.kept), _visits(fold.summed), tuning.threads
    size = min(fold.side, _power_of_two(visits)) if along_rows else 1
    largest = threads if along_rows and fold.side == WARP else threads // min(fold.side, _power_of_two(outputs))
    while size < min(largest, visits) and (
        visits >= 2 * tuning.few_visits * size or outputs * size < resident * threads
    ):
        size *= 2
    turns = ceil_div(visits, size)
    splits = min(resident // ceil_div(outputs * size, threads), turns) if turns > tuning.few_visits else 1
    return Teams(size, 1 if along_rows else threads // size, max(splits, 1))


def _walk(fold: Fold, teams: Teams, origins: list[int], ragged_length: int, itemsizes: list[int]) -> Walk:
    def in_bytes(strides: Sequence[int], factor: int = 1) -> tuple[int, ...]:
        return tuple([factor * stride * itemsize for stride, itemsize in zip(strides, itemsizes, strict=True)])

    def declared(digits: list[Digit]) -> list[WalkAxis]:
        return [WalkAxis(a.size, *division_by(max(a.size, 1)), step, in_bytes(a.strides)) for a, step in digits]

    last_part, last_fold = divmod(fold.axis.size - 1, fold.width)
    parts = in_bytes(fold.axis.strides, fold.width if last_part > 0 else 0)
    counts = _visits(fold.kept), _visits(fold.summed), fold.width, last_fold, ragged_length
    spare: list[Any] = [None] * (AXES - len(fold.kept) - len(fold.summed))
    axes = *declared(fold.kept), *spare, *declared(fold.summed[::-1])
    return Walk(in_bytes(origins), *counts, parts, last_part, len(fold.kept), len(fold.summed), *teams, axes)
