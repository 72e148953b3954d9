"""Plans that run one after another, as one plan."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from ..._core.device import Stream
from ..._core.specs import Plan, Spec, Workspace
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
        self._live, self._most_bytes = Workspace(), 0
        self._steps: list[tuple[Callable[..., None], list[tuple[int, int]]]] = []

    def temporary(self, length: int, dtype: np.dtype) -> Slot:
        return Slot(vector(length, dtype), _WORKSPACE, self._live.reserve(length * dtype.itemsize))

    @contextmanager
    def scope(self) -> Iterator[None]:
        """The temporaries that are made inside it leave their room to later steps."""
        outside = self._live.nbytes
        yield
        self._live.nbytes = outside

    def then(self, plan: Plan, *slots: Slot) -> None:
        """`slots` are all of the plan's addresses but its workspace, which lies past the temporaries so far."""
        self._steps.append((plan.run, [slot[1:] for slot in slots] + [(_WORKSPACE, self._live.nbytes)]))
        self._most_bytes = max(self._most_bytes, self._live.nbytes + plan.workspace_bytes)

    def plan(self, outputs: tuple[Spec, ...]) -> Plan:
        steps = self._steps

        def run(stream: Stream, *addresses: int) -> None:
            addresses += (0,)
            for run_step, slots in steps:
                run_step(stream, *[addresses[argument] + offset for argument, offset in slots])

        return Plan(outputs, self._most_bytes, run)
