"""The second half of every call: allocate what a plan asks for, and run it."""

from __future__ import annotations

from typing import Any

from .._interop import Context
from .._ops.plan import Plan


def execute(context: Context, plan: Plan, *inputs: int) -> list[Any]:
    """The plan's outputs as `Array`s, with None for one that is not wanted. `inputs` are addresses."""
    specs, workspace_bytes, run = plan
    outputs, addresses = [], []
    for spec in specs:  # one loop costs less than two comprehensions, each of which is a call
        outputs.append(output := spec and context.empty(spec))
        addresses.append(output.address if output else 0)
    run(context.stream, *inputs, *addresses, workspace_bytes and context.scratch(workspace_bytes))
    return outputs
