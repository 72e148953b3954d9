"""How a thread of `walk.cuh` moves each operand: how many values per load, how many loads at once, and how aligned.

Operands sit in five slots: three inputs, then two outputs. An empty slot holds None.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..sizes import ceil_div
from ..specs import Spec
from ..tuning import Tuning, estimated, modelled
from .axes import Axis

SLOTS, INPUTS = 5, 3
MOST_DEPTH = 8  # loads of one operand in flight, if they are narrow; otherwise half as many

Specs = Sequence[Spec | None]


@dataclass(frozen=True)
class WalkTuning(Tuning):
    threads: int = estimated(256, sweep=(128, 256))
    float32_blocks: int = modelled(3, sweep=(2, 3))  # per multiprocessor; more leave too few registers for the loads
    float64_blocks: int = modelled(2, sweep=(1, 2))
    held_words: int = modelled(36, sweep=(18, 36))  # registers for the loads in flight
    shortest_ragged_row: int = modelled(16, sweep=(4, 16, 64))  # in packs; below it, peeling costs more than packs save
    few_visits: int = estimated(4, sweep=(1, 4, 16))  # that a thread makes before more threads or blocks are worth it
    most_waves: int = estimated(32, sweep=(2, 8, 32))  # of resident blocks; beyond, each block takes several turns


class Packing(NamedTuple):
    size: int  # values per pack
    access: dict[int, str]  # each used slot's `Access`
    is_ragged: bool = False  # rows start or end inside a pack


def choose_packing(
    tuning: WalkTuning, axes: list[Axis], specs: Specs, origins: list[int], lead: int, size: int
) -> Packing:
    """The largest packs, up to `size`, that can run along the innermost axis with slot `lead` aligned."""
    inner, outer = axes[0], axes[1:]
    steps = inner.strides
    overwrites = not inner.summed and any(specs[slot] and not steps[slot] for slot in range(INPUTS, SLOTS))
    if size == 1 or steps[lead] != 1 or not set(steps) <= {0, 1} or overwrites:
        return Packing(1, {slot: "aligned" for slot, spec in enumerate(specs) if spec})

    # Where in a pack each operand's first row starts, and how that changes along each outer axis.
    phases = {
        slot: [(spec.misalignment // spec.dtype.itemsize + origins[slot]) % size]
        + [axis.strides[slot] % size for axis in outer]
        for slot, spec in enumerate(specs)
        if spec
    }
    is_ragged = bool(inner.size % size) or any(phases[lead])
    runs_across_sums = not inner.summed and any(axis.summed for axis in outer)
    if is_ragged and (runs_across_sums or inner.size < tuning.shortest_ragged_row * size):
        return choose_packing(tuning, axes, specs, origins, lead, size // 2)
    access = {
        slot: "uniform" if not steps[slot] else "aligned" if phase == phases[lead] else "shifted"
        for slot, phase in phases.items()
    }
    return Packing(size, access, is_ragged)


def choose_depth(tuning: WalkTuning, packing: Packing, specs: Specs, is_float64: bool) -> int:
    words = []
    for slot, spec in enumerate(specs[:INPUTS]):
        if spec:
            access = packing.access[slot]
            values, itemsize = 1 if access == "uniform" else packing.size, spec.dtype.itemsize
            words.append(ceil_div(values * itemsize, 4) if access == "aligned" else values * ceil_div(itemsize, 4))
    most = MOST_DEPTH if max(words) == 1 and not is_float64 else MOST_DEPTH // 2
    return min(max(tuning.held_words // sum(words), 1), most)


def with_fixed_inputs(packing: Packing, folded: Axis) -> Packing:
    """An input with one value per pack, which the folded axis does not move, is read once per visit."""
    fixed = {
        slot: "fixed"
        for slot, access in packing.access.items()
        if slot < INPUTS and not folded.strides[slot] and (packing.size == 1 or access == "uniform")
    }
    return packing._replace(access=packing.access | fixed)


def spell_visitor(size: int, depth: int, *operands: tuple[str, str] | None) -> str:
    """`struct Visitor`, from each slot's type and access."""
    spelled = (f"Accessor<{operand[0]}, Access::{operand[1]}>" if operand else "Unused" for operand in operands)
    return f"Visitor<{size}, {depth}, {', '.join(spelled)}>"
