"""The steps that the sparse calls share: plans that count their result's entries, and copies of index vectors."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._core.interop import Context
from .._core.specs import Array
from .kernels import permute
from .kernels.counted import CountedPlan, vector
from .operands import Operands

_address = operator.attrgetter("address")


def execute_counted(context: Context, plan: CountedPlan, *inputs: Any) -> tuple[int, list[Array]]:
    """The number of entries, which is negative if the plan refuses the contents, and outputs that may be longer."""
    early, workspace_bytes, count, late, fill = plan
    stream, outputs = context.stream, list(map(context.empty, early))
    workspace = workspace_bytes and context.scratch(workspace_bytes)
    entries = count(stream, *inputs, *map(_address, outputs), workspace)
    if late and fill and entries >= 0:
        outputs += map(context.empty, late(entries))
        fill(stream, *inputs, *map(_address, outputs), workspace, entries)
    return entries, outputs


def deliver_counted(operands: Operands, entries: int, outputs: Sequence[Array]) -> tuple[Any, ...]:
    """A matrix's three arrays as the caller's kind, without the room to spare."""
    context, (pointers, indices, values) = operands.context, outputs
    if indices.spec.shape[0] == entries:
        return tuple(map(context.deliver, outputs))
    return (
        context.deliver(pointers),
        context.deliver_start(indices, vector(entries, indices.spec.dtype)),
        context.deliver_start(values, vector(entries, values.spec.dtype)),
    )


def copy_of(context: Context, array: Array, dtype: np.dtype | None = None) -> Array:
    copy = context.empty(vector(array.shape[0], dtype or array.dtype))
    copy_leading(context, array, copy)
    return copy


def copy_leading(context: Context, source: Array, target: Array) -> None:
    """Fills a packed vector of integers from another."""
    stream, (count,) = context.stream, target.shape
    if source.dtype == target.dtype:
        stream.copy(target.address, source.address, count * target.dtype.itemsize)
    else:
        permute.plan_indices(stream.card, source.spec, count, target.dtype).run(
            stream, source.address, target.address, 0
        )
