"""Any sparse operand as canonical compressed rows or columns: sorted, with its duplicates joined."""

from __future__ import annotations

import numpy as np

from ..._device import Card, Stream
from ..plan import Plan, Spec, Workspace, planner
from ..sizes import INT32_MAX
from . import assembly, contents, duplicates, ordering, planned_sum
from .counted import CountedPlan, vector
from .csr import INT64, offset_dtype
from .factors import ONE
from .matrix import SparseSpec
from .planned_sum import TermSpec


@planner
def plan(card: Card, a: SparseSpec, layout: str, payload: str, index_dtype: np.dtype) -> CountedPlan:
    """Its inputs are the addresses of `a`, whose index arrays are packed, and `layout` is "csr" or "csc".

    With the payload "values", the outputs are pointers, indices and the duplicates' sums, in the values' own type.
    The count is negative if an index is out of range or a pointer out of order.

    With "places", they are pointers, indices with room to spare, the stored place of each sorted entry, and where each
    run of duplicates starts among those. The contents are not checked.
    """
    entries = a.second.shape[0]
    index_dtype = INT64 if entries > INT32_MAX else index_dtype
    if not entries:
        return _plan_empty(card, a, layout, payload, index_dtype)
    if payload == "places":
        return _plan_places(card, a, layout, index_dtype)
    general, short_rows = _plan_values(card, a, layout, index_dtype), assembly.plan(card, a, layout, index_dtype)
    return _with_fallback(short_rows, general) if short_rows else general


class _FallbackCount(int):
    """A count that tells `fill`, which gets it back, which route filled the workspace."""


def _with_fallback(first: CountedPlan, general: CountedPlan) -> CountedPlan:
    """Only a row too long for `first` costs a second wait."""

    def count(stream: Stream, *addresses: int) -> int:
        distinct = first.count(stream, *addresses)
        return _FallbackCount(general.count(stream, *addresses)) if distinct == assembly.GAVE_UP else distinct

    def fill(stream: Stream, *arguments: int) -> None:
        chosen = general if isinstance(arguments[-1], _FallbackCount) else first
        assert chosen.fill
        chosen.fill(stream, *arguments[:-1], int(arguments[-1]))

    return first._replace(workspace_bytes=max(first.workspace_bytes, general.workspace_bytes), count=count, fill=fill)


def _plan_empty(card: Card, a: SparseSpec, layout: str, payload: str, index_dtype: np.dtype) -> CountedPlan:
    outputs, _, run = ordering.plan(card, a, layout, payload, index_dtype)
    offsets = offset_dtype(card, 0)

    def count(stream: Stream, *addresses: int) -> int:
        run(stream, *addresses[:6], 0)
        if payload == "places":
            stream.fill(addresses[6], 0, offsets.itemsize)
        elif a.layout != "coo":
            explain = contents.inspect_matrix(stream, a, addresses, addresses[6])
            stream.synchronize()
            return -1 if explain() else 0
        return 0

    early = tuple(spec for spec in outputs if spec) + ((vector(1, offsets),) if payload == "places" else ())
    return CountedPlan(early, contents.SCRATCH_BYTES, count)


class _Sorted:
    """The sorted pattern in the workspace, and the steps that make it and join it."""

    def __init__(self, card: Card, a: SparseSpec, layout: str, payload: str, index_dtype: np.dtype) -> None:
        self.entries, self.rows = a.second.shape[0], a.shape[layout == "csc"]
        self.offsets, self.workspace = offset_dtype(card, self.entries), Workspace()
        self.sort = ordering.plan(card, a, layout, payload, self.offsets)
        self.join = duplicates.plan(card, self.rows, self.entries, index_dtype)
        self.pointers = self.workspace.reserve((self.rows + 1) * self.offsets.itemsize)
        self.indices = self.workspace.reserve(self.entries * self.offsets.itemsize)
        self.counts = self.workspace.reserve(self.join.workspace_bytes)

    def count(self, stream: Stream, inputs: tuple[int, ...], payload: int, workspace: int, spare: int) -> int:
        pattern = workspace + self.pointers, workspace + self.indices
        self.sort.run(stream, *inputs, *pattern, payload, spare)
        return self.join.count(stream, *pattern, workspace + self.counts)

    def fill(self, stream: Stream, pointers: int, indices: int, runs: int, workspace: int, distinct: int) -> None:
        assert self.join.fill
        pattern = workspace + self.pointers, workspace + self.indices
        self.join.fill(stream, *pattern, pointers, indices, runs, workspace + self.counts, distinct)


def _plan_places(card: Card, a: SparseSpec, layout: str, index_dtype: np.dtype) -> CountedPlan:
    steps = _Sorted(card, a, layout, "places", index_dtype)
    spare = steps.workspace.reserve(steps.sort.workspace_bytes)
    early = (
        vector(steps.rows + 1, index_dtype),
        vector(steps.entries, index_dtype),
        vector(steps.entries, steps.offsets),
    )

    def count(stream: Stream, *addresses: int) -> int:
        order, workspace = addresses[5:]
        return steps.count(stream, addresses[:3], order, workspace, workspace + spare)

    def fill(stream: Stream, *arguments: int) -> None:
        pointers, indices, _, runs, workspace, distinct = arguments[3:]
        steps.fill(stream, pointers, indices, runs, workspace, distinct)

    return CountedPlan(early, steps.workspace.nbytes, count, lambda n: (vector(n + 1, steps.offsets),), fill)


def _plan_values(card: Card, a: SparseSpec, layout: str, index_dtype: np.dtype) -> CountedPlan:
    steps, dtype = _Sorted(card, a, layout, "values", index_dtype), a.values.dtype
    entries, reserve = steps.entries, steps.workspace.reserve
    scratch, values = reserve(contents.SCRATCH_BYTES), reserve(entries * dtype.itemsize)

    def plan_sums(distinct: int) -> Plan:
        term = TermSpec(vector(entries, dtype), dtype, dtype, distinct, longest_run=entries - distinct + 1)
        return planned_sum.plan_values(card, (term,), vector(distinct, dtype))

    # The runs and the sum's workspace take the place of the sort's.
    spare = runs = reserve((entries + 1) * steps.offsets.itemsize)
    pieces = reserve(plan_sums(1).workspace_bytes)

    def count(stream: Stream, *addresses: int) -> int:
        workspace = addresses[-1]
        explain = contents.inspect_matrix(stream, a, addresses, workspace + scratch)
        distinct = steps.count(stream, addresses[:3], workspace + values, workspace, workspace + spare)
        return -1 if (fault := explain()) and not fault.is_disorder else distinct

    def late(distinct: int) -> tuple[Spec, ...]:
        return vector(distinct, index_dtype), vector(distinct, dtype)

    def fill(stream: Stream, *arguments: int) -> None:
        pointers, indices, sums, workspace, distinct = arguments[3:]
        steps.fill(stream, pointers, indices, workspace + runs, workspace, distinct)
        if distinct == entries:
            stream.copy(sums, workspace + values, entries * dtype.itemsize)
        else:
            term = workspace + values, 0, workspace + runs, ONE
            plan_sums(distinct).run(stream, 0, [term], sums, workspace + pieces)

    nbytes = max(steps.workspace.nbytes, spare + steps.sort.workspace_bytes)
    return CountedPlan((vector(steps.rows + 1, index_dtype),), nbytes, count, late, fill)
