"""The values of a sparse sum whose structure is known, for any number of terms of any types."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np

from ..._core.device import Card, Kernel, Source, Stream
from ..._core.device.declarations import I64, Address, Int, constant, layout_of, pack, struct
from ..._core.program import launch_now
from ..._core.sizes import INT32_MAX, ceil_div
from ..._core.specs import Plan, Spec, Workspace, cached, packed_spec
from ..._core.tuning import Tuning, estimated, modelled
from ..._core.types import BFLOAT16, FLOAT16, FLOAT32
from . import presence
from .csr import C_INDEX, offset_dtype
from .factors import ONE, VALUE_TYPES, Factor
from .presence import WARP

MOST_TERMS = 32  # of one launch, whose arguments may take 4 KiB
# These two decide the order of additions, and so are not for tuning.
LONGEST_WARP_RUN, PIECE = constant("LONGEST_WARP_RUN", 4096), constant("PIECE", 1024)
_PIECE_SUM_BYTES = 16


@dataclass(frozen=True)
class PlannedSumTuning(Tuning):
    threads: int = estimated(256)
    batch: int = modelled(8, sweep=(4, 8))  # elements per thread, if the widest type has 4 bytes; fewer for wider ones
    batch_with_runs: int = modelled(2, sweep=(1, 2, 4))


class TermSpec(NamedTuple):
    """One term. Its order and runs hold `offset_dtype(card, len(values))`."""

    values: Spec  # (stored,) or (stored, width)
    product: np.dtype  # the type of its product with the factor
    partial: np.dtype  # and of the sum up to it. Either is float32 inside the kernel, if it is a 16-bit float
    entries: int  # distinct ones
    longest_run: int = 1  # 1 if it has no runs. An upper bound will do, but past LONGEST_WARP_RUN it costs a launch


TermArguments = tuple[int, int, int, Factor]  # the addresses of values, order and runs, and the factor


@struct
class SumTerm(NamedTuple):
    values: Address
    order: Address  # the stored place of each sorted value; null if they are stored sorted
    runs: Address  # where each entry's duplicates start among the sorted values, and then their end
    factor: Factor
    presence: Address  # null if the term has every entry of the sum
    pieces: Address  # null if no run is long enough for them
    stride: I64
    feature_stride: I64
    entries: I64
    stretch_end: Int  # the first later term of another kind


@struct
class SumTerms(NamedTuple):
    of: Annotated[tuple[SumTerm, ...], MOST_TERMS]


@struct
class SumShape(NamedTuple):
    outputs: I64
    stride: I64
    feature_stride: I64
    width: Int
    lane_bits: Int  # an element takes 2 ** lane_bits lanes, so that a warp has fewer long runs to sum


_PLAIN = "TermKind<float, float, float, int, false>"
_SOURCE = Source("sparse/planned_sum.cu", PlannedSumTuning)
SUM = Kernel(
    _SOURCE,
    "planned_sum",
    {"terms": SumTerms, "shape": SumShape, "out": Address},
    "threads",
    samples=[
        ("PackedElements<int, 8>", "float", _PLAIN),
        ("StridedElements<i64, 1>", "Complex<double>", _PLAIN, "TermKind<i64, double, Complex<double>, i64, true>"),
    ],
)
PIECES = Kernel(
    _SOURCE,
    "sum_pieces",
    {"term": SumTerm, "pieces": I64, "width": I64},
    "threads",
    samples=[("TermKind<Boolean, Boolean, Boolean, int, true>",)],
)

_Launch = Callable[[Stream, int, Sequence[TermArguments], int, int], None]


@cached
def plan_values(card: Card, terms: tuple[TermSpec, ...], out: Spec) -> Plan:
    """`f0 * a + f1 * b + ...` into `out`, which is (entries,) or (entries, width), with any strides.

    `run(stream, presence, arguments, out, workspace)` takes `TermArguments` for each term. A sum of one term has no
    presence. With an order and no runs it is a scaled gather, such as a gradient through `presence.plan_places`.
    `card` is the one that the structure was made for.
    """
    if _width(out) > INT32_MAX:
        raise ValueError(f"values may have at most {INT32_MAX} features per entry, but have {_width(out)}")
    if 0 in out.shape:
        return Plan((), 0, lambda *_: None)
    workspace = Workspace()
    if len(terms) <= MOST_TERMS:
        run = _plan_launch(card, terms, range(len(terms)), out, workspace)
    else:
        run = _plan_launches(card, terms, out, workspace)
    return Plan((), workspace.nbytes, run)


def _plan_launches(card: Card, terms: tuple[TermSpec, ...], out: Spec, workspace: Workspace) -> _Launch:
    """Each launch leaves its sum in the workspace, as the next one's first term."""
    carry_bytes = max(_computed(term.partial).itemsize for term in terms) * out.shape[0] * _width(out)
    carries = workspace.reserve(carry_bytes), workspace.reserve(carry_bytes)
    stages, carried = [], list[TermSpec]()
    for first in range(0, len(terms), MOST_TERMS - 1):
        own = range(len(terms))[first : first + MOST_TERMS - 1]
        dtype = _computed(terms[own[-1]].partial)
        result = out if own.stop == len(terms) else packed_spec(out.shape, dtype)
        specs, numbers = (*carried, *terms[own.start : own.stop]), [None] * len(carried) + list(own)
        stages.append((own, _plan_launch(card, specs, numbers, result, workspace)))
        carried = [TermSpec(result, dtype, dtype, out.shape[0])]

    def run(stream: Stream, within: int, arguments: Sequence[TermArguments], out: int, workspace: int) -> None:
        earlier: list[TermArguments] = []
        for (own, launch), carry in zip(stages, itertools.cycle(carries), strict=False):
            result = out if own.stop == len(terms) else workspace + carry
            launch(stream, within, [*earlier, *arguments[own.start : own.stop]], result, workspace)
            earlier = [(result, 0, 0, ONE)]

    return run


class _TermLayout(NamedTuple):
    presence: int | None  # its offset in the sum's
    pieces: int  # their offset in the workspace
    sum_pieces: Callable[[Stream, bytes], None] | None
    fields: tuple[int, int, int, int]  # the last of a `SumTerm`


def _plan_launch(
    card: Card, terms: Sequence[TermSpec], numbers: Sequence[int | None], out: Spec, workspace: Workspace
) -> _Launch:
    """`numbers` are the terms' places in the sum's presence."""
    tuning, outputs, width = PlannedSumTuning.on(card), out.shape[0], _width(out)
    kinds, layouts = [_kind(card, term) for term in terms], []
    for index, (term, number) in enumerate(zip(terms, numbers, strict=True)):
        stretch_end = next((i for i in range(index, len(kinds)) if kinds[i] != kinds[index]), len(kinds))
        pieces = term.values.shape[0] // PIECE if term.longest_run > LONGEST_WARP_RUN else 0
        layouts.append(
            _TermLayout(
                None if number is None else number * presence.nbytes(card, outputs),
                workspace.reserve(pieces * width * _PIECE_SUM_BYTES),
                _plan_pieces(tuning, kinds[index], pieces, width) if pieces else None,
                (*_strides(term.values), term.entries, stretch_end),
            )
        )

    lane_bits = _lane_bits(terms, width)
    batch = 1 if lane_bits else _batch(tuning, terms)
    stretches = [kind for kind, _ in itertools.groupby(kinds)]
    is_packed = width == 1 and not lane_bits and all(_is_packed(spec) for spec in (out, *(t.values for t in terms)))
    elements = f"{'Packed' if is_packed else 'Strided'}Elements<{C_INDEX[offset_dtype(card, outputs)]}, {batch}>"
    kernel = SUM.variant(tuning, elements, VALUE_TYPES[out.dtype], *stretches)
    blocks = ceil_div(outputs * width << lane_bits, batch * tuning.threads)
    shape, pack_term = pack(SumShape(outputs, *_strides(out), width, lane_bits)), lambda fields: pack(SumTerm(*fields))
    unused = bytes((MOST_TERMS - len(terms)) * layout_of(SumTerm).size)
    long_terms = [(index, layout.sum_pieces) for index, layout in enumerate(layouts) if layout.sum_pieces]

    @functools.lru_cache(maxsize=4)  # a loop passes the same addresses again and again
    def packed(within: int, workspace: int, *arguments: TermArguments) -> tuple[list[bytes], bytes]:
        each = []
        for given, (start, pieces, sum_pieces, fields) in zip(arguments, layouts, strict=True):
            own = within + start if within and start is not None else 0
            each.append(pack_term((*given, own, workspace + pieces if sum_pieces else 0, *fields)))
        return each, b"".join([*each, unused])

    def run(stream: Stream, within: int, arguments: Sequence[TermArguments], out: int, workspace: int) -> None:
        each, together = packed(within, workspace, *arguments)
        for index, sum_pieces in long_terms:
            sum_pieces(stream, each[index])
        launch_now(stream, kernel, blocks, terms=together, shape=shape, out=out)

    return run


def _plan_pieces(tuning: PlannedSumTuning, kind: str, pieces: int, width: int) -> Callable[[Stream, bytes], None]:
    kernel, blocks = PIECES.variant(tuning, kind), ceil_div(pieces * width * WARP, tuning.threads)
    return lambda stream, term: launch_now(stream, kernel, blocks, term=term, pieces=pieces, width=width)


def _kind(card: Card, term: TermSpec) -> str:
    types = ", ".join(VALUE_TYPES[dtype] for dtype in (term.values.dtype, term.product, term.partial))
    return (
        f"TermKind<{types}, {C_INDEX[offset_dtype(card, term.values.shape[0])]}, {str(term.longest_run > 1).lower()}>"
    )


def _batch(tuning: PlannedSumTuning, terms: Sequence[TermSpec]) -> int:
    """Wider values take more registers, and so does the remainder of an integer that becomes a float."""
    widest = max(dtype.itemsize for term in terms for dtype in (term.values.dtype, term.product, term.partial))
    has_remainder = terms[-1].partial.kind not in "biu" and any(term.values.dtype.kind in "iu" for term in terms)
    batch = max(tuning.batch * 4 // max(widest, 4) // (1 + has_remainder), 1)
    return min(batch, tuning.batch_with_runs) if any(term.longest_run > 1 for term in terms) else batch


def _lane_bits(terms: Sequence[TermSpec], width: int) -> int:
    """A warp sums its long runs one after another. Where the mean run is long, it gets fewer of them."""
    mean_run = max(term.values.shape[0] // max(term.entries, 1) if term.longest_run > 1 else 1 for term in terms)
    return min((mean_run // WARP).bit_length(), 5) if width == 1 else 0


def _computed(dtype: np.dtype) -> np.dtype:
    return FLOAT32 if dtype in (FLOAT16, BFLOAT16) else dtype


def _width(spec: Spec) -> int:
    return spec.shape[1] if len(spec.shape) > 1 else 1


def _is_packed(spec: Spec) -> bool:
    return spec.strides[0] == 1 or spec.shape[0] < 2


def _strides(spec: Spec) -> tuple[int, int]:
    return spec.strides[0], spec.strides[1] if len(spec.shape) > 1 else 0
