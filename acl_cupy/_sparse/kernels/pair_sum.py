"""The array API's sum of two CSR matrices, and the union of their patterns.

Index arrays are packed int32 or int64, in any mix. The count checks pointers, range and order, and is negative unless
both operands are valid and canonical; `contents` can then say why. The result's indices are of `index_dtype`, or
int64 if its entries need that.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._core.device import Card, Kernel, Source, Stream
from ..._core.device.declarations import I64, Address, constant
from ..._core.program import launch_now
from ..._core.sizes import INT32_MAX, ceil_div
from ..._core.specs import Spec, Workspace, cached
from . import presence
from .counted import CountedPlan, vector
from .csr import C_INDEX, INT64, offset_dtype
from .factors import VALUE_TYPES, Factor
from .matrix import SparseSpec
from .merge_path import OPERANDS, STRIPES, VALUES, SumTuning, operand_at

_BYTE = np.dtype(np.uint8)
# What the count keeps of a tile: something for each thread, and a header.
_KEPT_SHARE_BYTES, _KEPT_HEADER_BYTES = constant("KEPT_SHARE_BYTES", 16), constant("KEPT_HEADER_BYTES", 64)

_NARROW, _MIXED, _WIDE = "CsrOf<int, int, int>", "CsrOf<i64, i64, int>", "CsrOf<i64, i64, i64>"
_SOURCE, _PATTERN = Source("sparse/pair_sum.cu", SumTuning), {"pointers": Address, "indices": Address}
_KEPT = {"counts": Address, "kept": Address}
_REPLAY = {"indices_a": Address, "indices_b": Address, **_KEPT, "tiles": I64, "stripe_tiles": I64, "entries": I64}
COUNT = Kernel(
    _SOURCE,
    "pair_count",
    STRIPES | {"columns": I64, "stripe_tiles": I64} | _KEPT,
    "threads",
    samples=[(_NARROW, _MIXED), (_WIDE, _WIDE)],
)
FILL = Kernel(
    _SOURCE,
    "pair_fill",
    _REPLAY | _PATTERN | VALUES,
    "threads",
    samples=[("int", "int", "int", "int", "float"), ("i64", "int", "i64", "i64", "Complex<double>")],
)
RECORD = Kernel(
    _SOURCE,
    "pair_record",
    _REPLAY | _PATTERN | {"in_a": Address, "in_b": Address},
    "threads",
    samples=[("int", "i64", "int", "i64", "int")],
)
SMALL = Kernel(
    _SOURCE,
    "pair_sum_small",
    OPERANDS | {"thread_steps": I64, "columns": I64} | _PATTERN | VALUES,
    "threads",
    samples=[(_MIXED, _MIXED, "i64", "BFloat16")],
)


class _Pair:
    """What the plans here know of their operands."""

    def __init__(self, card: Card, a: SparseSpec, b: SparseSpec) -> None:
        assert (a.layout, b.layout, a.shape) == ("csr", "csr", b.shape)
        self.rows, self.columns = a.shape
        self.entries_a, self.entries_b = a.second.shape[0], b.second.shape[0]
        self.most_entries = self.entries_a + self.entries_b
        self.steps = self.rows + self.most_entries
        offset = C_INDEX[offset_dtype(card, self.entries_a, self.entries_b)]
        self.pattern_types = [f"CsrOf<{C_INDEX[m.first.dtype]}, {C_INDEX[m.second.dtype]}, {offset}>" for m in (a, b)]
        self.replay_types = C_INDEX[a.second.dtype], C_INDEX[b.second.dtype], offset


class _Counting:
    """The first stage of the plans that have two, and its workspace, which starts with an int64 per stripe."""

    def __init__(self, card: Card, pair: _Pair, index_dtype: np.dtype) -> None:
        self._pair, self._index_dtype, self.tuning = pair, index_dtype, SumTuning.on(card)
        split = self.tuning.split(card, pair.steps)
        tile_steps = self.tuning.threads * split.thread_steps
        self._split, self.stripes = split, split.stripes
        self.tiles, self.stripe_tiles = ceil_div(pair.steps, tile_steps), split.stripe_steps // tile_steps
        self.workspace = Workspace()
        self.workspace.reserve(INT64.itemsize * self.stripes)
        self.kept = self.workspace.reserve(self.tiles * (self.tuning.threads * _KEPT_SHARE_BYTES + _KEPT_HEADER_BYTES))
        self._kernel = COUNT.variant(self.tuning, *pair.pattern_types)

    def count(self, stream: Stream, *arguments: Any) -> int:
        """The arguments begin with three for A and three for B, and end with the workspace."""
        pointers_a, indices_a, _, pointers_b, indices_b, *_, workspace = arguments
        pair, (stripes, stripe_steps, thread_steps) = self._pair, self._split
        launch_now(stream,
            self._kernel, stripes,
            a=operand_at(pointers_a, indices_a, pair.entries_a), b=operand_at(pointers_b, indices_b, pair.entries_b),
            rows=pair.rows, stripe_steps=stripe_steps, thread_steps=thread_steps, columns=pair.columns,
            stripe_tiles=self.stripe_tiles, counts=workspace, kept=workspace + self.kept,
        )  # fmt: skip
        return int(np.add.reduce(stream.read(workspace, stripes, INT64)))

    def index_dtype(self, entries: int) -> np.dtype:
        return self._index_dtype if entries <= INT32_MAX else INT64

    def pattern(self, entries: int) -> tuple[Spec, Spec]:
        dtype = self.index_dtype(entries)
        return vector(self._pair.rows + 1, dtype), vector(entries, dtype)


@cached
def plan_pair_sum(card: Card, a: SparseSpec, b: SparseSpec, index_dtype: np.dtype) -> CountedPlan:
    """`alpha * a + beta * b`, for packed values of the result's type.

    The inputs are A's three addresses, B's, and the two `Factor`s. The outputs are pointers, indices and values.
    """
    assert a.values.dtype == b.values.dtype
    pair, dtype = _Pair(card, a, b), a.values.dtype
    if pair.steps <= SumTuning.on(card).small_sum_steps:
        return _plan_small_sum(card, pair, dtype, index_dtype)
    counting = _Counting(card, pair, index_dtype)
    kernels = {
        index: FILL.variant(counting.tuning, *pair.replay_types, C_INDEX[index], VALUE_TYPES[dtype])
        for index in (index_dtype, counting.index_dtype(pair.most_entries))
    }

    def late(entries: int) -> tuple[Spec, ...]:
        return *counting.pattern(entries), vector(entries, dtype)

    def fill(
        stream: Stream, _a: int, indices_a: int, values_a: int, _b: int, indices_b: int, values_b: int,
        alpha: Factor, beta: Factor, pointers: int, indices: int, values: int, workspace: int, entries: int,
    ) -> None:  # fmt: skip
        launch_now(stream,
            kernels[counting.index_dtype(entries)], counting.stripes,
            indices_a=indices_a, indices_b=indices_b, counts=workspace, kept=workspace + counting.kept,
            tiles=counting.tiles, stripe_tiles=counting.stripe_tiles, entries=entries, pointers=pointers,
            indices=indices, values_a=values_a, values_b=values_b, values_c=values, alpha=alpha, beta=beta,
        )  # fmt: skip

    return CountedPlan((), counting.workspace.nbytes, counting.count, late, fill)


def _plan_small_sum(card: Card, pair: _Pair, dtype: np.dtype, index_dtype: np.dtype) -> CountedPlan:
    tuning = SumTuning.on(card).for_one_block
    kernel = SMALL.variant(tuning, *pair.pattern_types, C_INDEX[index_dtype], VALUE_TYPES[dtype])
    thread_steps = tuning.split_into(1, pair.steps).thread_steps
    last_pointer = pair.rows * index_dtype.itemsize

    def count(
        stream: Stream, pointers_a: int, indices_a: int, values_a: int, pointers_b: int, indices_b: int, values_b: int,
        alpha: Factor, beta: Factor, pointers: int, indices: int, values: int, _workspace: int,
    ) -> int:  # fmt: skip
        launch_now(stream,
            kernel, 1,
            a=operand_at(pointers_a, indices_a, pair.entries_a), b=operand_at(pointers_b, indices_b, pair.entries_b),
            rows=pair.rows, thread_steps=thread_steps, columns=pair.columns, pointers=pointers,
            indices=indices, values_a=values_a, values_b=values_b, values_c=values, alpha=alpha, beta=beta,
        )  # fmt: skip
        return stream.read(pointers + last_pointer, (), index_dtype).item()

    room = pair.most_entries
    outputs = vector(pair.rows + 1, index_dtype), vector(room, index_dtype), vector(room, dtype)
    return CountedPlan(outputs, 0, count)


@cached
def plan_union(
    card: Card, a: SparseSpec, b: SparseSpec, index_dtype: np.dtype, terms_a: int = 1, terms_b: int = 1
) -> CountedPlan:
    """The pattern of a sum, and the presence of each of its terms, for `planned_sum`. It reads no values.

    An operand may itself be the union of several terms. The inputs are A's pointers, indices and presence, then B's;
    one term has no presence. The outputs are pointers, indices and presence.
    """
    pair = _Pair(card, a, b)
    counting, most_bytes = _Counting(card, pair, index_dtype), presence.nbytes(card, pair.most_entries)
    # The presence of a side that has several terms is only a step towards theirs.
    spare_a, spare_b = (counting.workspace.reserve(most_bytes if terms > 1 else 0) for terms in (terms_a, terms_b))

    def late(entries: int) -> tuple[Spec, ...]:
        return *counting.pattern(entries), vector((terms_a + terms_b) * presence.nbytes(card, entries), _BYTE)

    def fill(
        stream: Stream, _a: int, indices_a: int, within_a: int, _b: int, indices_b: int, within_b: int,
        pointers: int, indices: int, within_sum: int, workspace: int, entries: int,
    ) -> None:  # fmt: skip
        size = presence.nbytes(card, entries)
        of_a, of_b = within_sum, within_sum + terms_a * size
        in_a, in_b = workspace + spare_a if terms_a > 1 else of_a, workspace + spare_b if terms_b > 1 else of_b
        stream.fill(in_a, 0, size)
        stream.fill(in_b, 0, size)
        types = *pair.replay_types, C_INDEX[counting.index_dtype(entries)], C_INDEX[offset_dtype(card, entries)]
        launch_now(stream,
            RECORD.variant(counting.tuning, *types), counting.stripes,
            indices_a=indices_a, indices_b=indices_b, counts=workspace, kept=workspace + counting.kept,
            tiles=counting.tiles, stripe_tiles=counting.stripe_tiles, entries=entries, pointers=pointers,
            indices=indices, in_a=in_a, in_b=in_b,
        )  # fmt: skip
        if terms_a > 1:
            presence.plan_composition(card, entries, pair.entries_a, terms_a).run(stream, in_a, within_a, of_a, 0)
        if terms_b > 1:
            presence.plan_composition(card, entries, pair.entries_b, terms_b).run(stream, in_b, within_b, of_b, 0)

    return CountedPlan((), counting.workspace.nbytes, counting.count, late, fill)
