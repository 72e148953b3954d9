"""Any sparse operand as canonical compressed rows or columns: sorted, with its duplicates joined."""

from __future__ import annotations

import math

import numpy as np

from ..._core.device import Card, Stream
from ..._core.sizes import INT32_MAX
from ..._core.specs import Plan, Spec, Workspace, cached
from . import assembly, contents, duplicates, ordering, planned_sum
from .counted import CountedPlan, vector
from .csr import INT32, INT64, offset_dtype
from .factors import ONE
from .matrix import SparseSpec
from .planned_sum import TermSpec

_SPARE_BYTES = 1 << 20  # of a budget, so that a small matrix keeps its few launches


@cached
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
    budget = entries * (20 + 3 * max(a.values.dtype.itemsize, 4)) + _SPARE_BYTES  # 32 per entry for float32
    general = _plan_values(card, a, layout, index_dtype, budget)
    short_rows = assembly.plan(card, a, layout, index_dtype)
    return _with_fallback(short_rows, general) if short_rows and short_rows.workspace_bytes <= budget else general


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
    """The steps that sort a pattern and join it. Its pointers are in the result, and its indices in the workspace."""

    def __init__(
        self,
        card: Card,
        a: SparseSpec,
        layout: str,
        payload: str,
        index_dtype: np.dtype,
        kept: Workspace,
        budget: float,
    ) -> None:
        """The sort's workspace follows what is `kept` until the fill, from `spare` on."""
        rows, entries = a.shape[layout == "csc"], a.second.shape[0]
        self.pointers, self.offsets = vector(rows + 1, index_dtype), offset_dtype(card, entries)
        self.join = duplicates.plan(card, rows, entries, index_dtype)
        self.indices, self.counts = kept.reserve(entries * INT32.itemsize), kept.reserve(self.join.workspace_bytes)
        self.spare = kept.nbytes
        self.sort = ordering.plan_within(card, a, layout, payload, index_dtype, budget - self.spare)
        self.workspace_bytes = self.spare + self.sort.workspace_bytes

    def count(self, stream: Stream, inputs: tuple[int, ...], pointers: int, payload: int, workspace: int) -> int:
        self.sort.run(stream, *inputs, pointers, workspace + self.indices, payload, workspace + self.spare)
        return self.join.count(stream, pointers, workspace + self.indices, workspace + self.counts)

    def fill(self, stream: Stream, pointers: int, indices: int, runs: int, workspace: int, distinct: int) -> None:
        assert self.join.fill
        self.join.fill(stream, pointers, workspace + self.indices, indices, runs, workspace + self.counts, distinct)


def _plan_places(card: Card, a: SparseSpec, layout: str, index_dtype: np.dtype) -> CountedPlan:
    steps, entries = _Sorted(card, a, layout, "places", index_dtype, Workspace(), math.inf), a.second.shape[0]
    early = steps.pointers, vector(entries, index_dtype), vector(entries, steps.offsets)

    def count(stream: Stream, *addresses: int) -> int:
        pointers, _, order, workspace = addresses[3:]
        return steps.count(stream, addresses[:3], pointers, order, workspace)

    def fill(stream: Stream, *arguments: int) -> None:
        pointers, indices, _, runs, workspace, distinct = arguments[3:]
        steps.fill(stream, pointers, indices, runs, workspace, distinct)

    return CountedPlan(early, steps.workspace_bytes, count, lambda n: (vector(n + 1, steps.offsets),), fill)


def _plan_values(card: Card, a: SparseSpec, layout: str, index_dtype: np.dtype, budget: int) -> CountedPlan:
    entries, dtype, kept = a.second.shape[0], a.values.dtype, Workspace()
    scratch, values = kept.reserve(contents.SCRATCH_BYTES), kept.reserve(entries * dtype.itemsize)
    steps = _Sorted(card, a, layout, "values", index_dtype, kept, budget)

    def plan_sums(distinct: int) -> Plan:
        term = TermSpec(vector(entries, dtype), dtype, dtype, distinct, longest_run=entries - distinct + 1)
        return planned_sum.plan_values(card, (term,), vector(distinct, dtype))

    # The runs and the sum's workspace take the place of the sort's.
    runs, pieces = kept.reserve((entries + 1) * steps.offsets.itemsize), kept.reserve(plan_sums(1).workspace_bytes)

    def count(stream: Stream, *addresses: int) -> int:
        pointers, workspace = addresses[3:]
        explain = contents.inspect_matrix(stream, a, addresses, workspace + scratch)
        distinct = steps.count(stream, addresses[:3], pointers, workspace + values, workspace)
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

    return CountedPlan((steps.pointers,), max(kept.nbytes, steps.workspace_bytes), count, late, fill)
