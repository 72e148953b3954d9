"""Plans that run one after another, as one plan."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._device import Stream
from ..plan import Plan, Spec, Workspace
from .counted import vector


class Slot(NamedTuple):
    """An array whose address is known only when the chain runs: one of its arguments, or a part of its workspace."""

    spec: Spec | None
    argument: int
    offset: int = 0


_WORKSPACE, _NULL = -2, -1
ABSENT = Slot(None, _NULL)


class Chain:
    def __init__(self) -> None:
        self.workspace = Workspace()
        self._steps: list[tuple[Plan, tuple[Slot, ...]]] = []

    def temporary(self, length: int, dtype: np.dtype) -> Slot:
        return Slot(vector(length, dtype), _WORKSPACE, self.workspace.reserve(length * dtype.itemsize))

    def then(self, plan: Plan, *slots: Slot) -> None:
        """`slots` are all of the plan's addresses but its workspace, which the steps share."""
        self._steps.append((plan, slots))

    def plan(self, outputs: tuple[Spec, ...]) -> Plan:
        shared = self.workspace.nbytes
        steps = [(plan.run, [slot[1:] for slot in slots] + [(_WORKSPACE, shared)]) for plan, slots in self._steps]

        def run(stream: Stream, *addresses: int) -> None:
            addresses += (0,)
            for run_step, slots in steps:
                run_step(stream, *[addresses[argument] + offset for argument, offset in slots])

        return Plan(outputs, shared + max(plan.workspace_bytes for plan, _ in self._steps), run)
