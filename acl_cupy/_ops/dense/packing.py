"""How a thread of `walk.cuh` moves each operand: how many values a load, how many loads at once, and how aligned.

Operands sit in five slots: three inputs, then two outputs. An empty slot holds None.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..plan import Spec
from ..sizes import ceil_div
from .axes import Axis

SLOTS, INPUTS = 5, 3

# Modelled or estimated, not measured.
HELD_WORDS = 36  # registers for the loads in flight
MOST_DEPTH = 8  # loads of one operand in flight, if they are narrow; otherwise half as many
SHORTEST_RAGGED_ROW = 16  # in packs; below it, peeling costs more than packs save

Layouts = Sequence[Spec | None]


class Packing(NamedTuple):
    size: int  # values a pack
    access: dict[int, str]  # each used slot's `Access`
    is_ragged: bool = False  # rows start or end inside a pack


def choose_packing(axes: list[Axis], layouts: Layouts, origins: list[int], lead: int, size: int) -> Packing:
    """The largest packs, up to `size`, that can run along the innermost axis with slot `lead` aligned."""
    inner, outer = axes[0], axes[1:]
    steps = inner.strides
    overwrites = not inner.summed and any(layouts[slot] and not steps[slot] for slot in range(INPUTS, SLOTS))
    if size == 1 or steps[lead] != 1 or not set(steps) <= {0, 1} or overwrites:
        return Packing(1, {slot: "aligned" for slot, layout in enumerate(layouts) if layout})

    # Where in a pack each operand's first row starts, and how that changes along each outer axis.
    phases = {
        slot: [(layout.misalignment // layout.dtype.itemsize + origins[slot]) % size]
        + [axis.strides[slot] % size for axis in outer]
        for slot, layout in enumerate(layouts)
        if layout
    }
    is_ragged = bool(inner.size % size) or any(phases[lead])
    runs_across_sums = not inner.summed and any(axis.summed for axis in outer)
    if is_ragged and (runs_across_sums or inner.size < SHORTEST_RAGGED_ROW * size):
        return choose_packing(axes, layouts, origins, lead, size // 2)
    access = {
        slot: "uniform" if not steps[slot] else "aligned" if phase == phases[lead] else "shifted"
        for slot, phase in phases.items()
    }
    return Packing(size, access, is_ragged)


def choose_depth(packing: Packing, layouts: Layouts, is_float64: bool) -> int:
    words = []
    for slot, layout in enumerate(layouts[:INPUTS]):
        if layout:
            access = packing.access[slot]
            values, itemsize = 1 if access == "uniform" else packing.size, layout.dtype.itemsize
            words.append(ceil_div(values * itemsize, 4) if access == "aligned" else values * ceil_div(itemsize, 4))
    return min(HELD_WORDS // sum(words), MOST_DEPTH if max(words) == 1 and not is_float64 else MOST_DEPTH // 2)


def with_fixed_inputs(packing: Packing, folded: Axis) -> Packing:
    """An input with one value a pack, which the folded axis does not move, is read once a visit."""
    fixed = {
        slot: "fixed"
        for slot, access in packing.access.items()
        if slot < INPUTS and not folded.strides[slot] and (packing.size == 1 or access == "uniform")
    }
    return packing._replace(access=packing.access | fixed)


def spell_operands(size: int, depth: int, *operands: tuple[str, str] | None) -> str:
    """`struct Operands`, from each slot's type and access."""
    spelled = (f"Operand<{operand[0]}, Access::{operand[1]}>" if operand else "Unused" for operand in operands)
    return f"Operands<{size}, {depth}, {', '.join(spelled)}>"
