"""The plan of an operator whose result has as many entries as the device counts."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._core.specs import Spec


class CountedPlan(NamedTuple):
    """Two stages that share one workspace, with the call's only wait between them.

    `count(stream, *inputs, *early, workspace)` queues the first, waits, and gives the number of entries. It is negative
    if the operands' contents break the plan's rules. The caller then allocates `late(entries)`, and
    `fill(stream, *inputs, *early, *late, workspace, entries)` queues the second.

    A plan with no `fill` has finished in `count`. Its `early` outputs have room to spare, and the caller trims them.
    """

    early: tuple[Spec, ...]
    workspace_bytes: int
    count: Callable[..., int]
    late: Callable[[int], tuple[Spec, ...]] | None = None
    fill: Callable[..., None] | None = None


def vector(length: int, dtype: np.dtype) -> Spec:
    """The spec of a new vector. It bypasses the planners' caches, since every result may have another length."""
    return tuple.__new__(Spec, (dtype, (length,), (1,), 0))
