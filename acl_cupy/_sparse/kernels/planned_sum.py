"""The values of a sparse sum whose structure is known, for any number of terms of any types."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np

from ..._core.device import Card, Kernel, Source
from ..._core.device.declarations import I64, Address, Argument, Int, Pointer, constant, struct
from ..._core.program import Program
from ..._core.sizes import INT32_MAX, ceil_div
from ..._core.specs import Spec, cached, packed_spec
from ..._core.tuning import Tuning, estimated, modelled
from . import presence
from .csr import C_INDEX, offset_dtype
from .factors import ONE, VALUE_TYPES, Factor, computed
from .presence import WARP

MOST_TERMS = 32  # of one launch, whose arguments may take 4 KiB
# These two decide the order of additions, and so are not for tuning.
LONGEST_WARP_RUN, PIECE = constant("LONGEST_WARP_RUN", 4096), constant("PIECE", 1024)
_PIECE_SUM_BYTES = constant("PIECE_SUM_BYTES", 16)
_REDUCING_KINDS = {"mean": "MeanKind", "max": "MaximumKind", "min": "MinimumKind"}


@dataclass(frozen=True)
class PlannedSumTuning(Tuning):
    threads: int = estimated(256, sweep=(128, 256))
    batch: int = modelled(8, sweep=(4, 8))  # elements per thread, if the widest type has 4 bytes; fewer for wider ones
    batch_with_runs: int = modelled(2, sweep=(1, 2, 4))


class TermSpec(NamedTuple):
    """One term. Its order and runs hold `offset_dtype(card, len(values))`."""

    values: Spec  # (stored,) or (stored, width)
    product: np.dtype  # the type of its product with the factor
    partial: np.dtype  # and of the sum up to it. Either is float32 inside the kernel, if it is a 16-bit float
    entries: int  # distinct ones
    longest_run: int = 1  # 1 if it has no runs. An upper bound will do, but past LONGEST_WARP_RUN it costs a launch


class TermArrays(NamedTuple):
    values: Pointer
    order: Pointer = None
    runs: Pointer = None
    factor: Factor | Argument = ONE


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
    samples=[("TermKind<Boolean, Boolean, Boolean, int, true>",), ("MinimumKind<double, i64>",)],
)
REDUCE = Kernel(
    _SOURCE,
    "reduce_runs",
    {"term": SumTerm, "shape": SumShape, "out": Address},
    "threads",
    samples=[
        ("PackedElements<int, 2>", "MaximumKind<Half, int>"),
        ("StridedElements<i64, 1>", "MeanKind<Complex<double>, i64>"),
    ],
)


@cached
def gathered(card: Card, terms: tuple[TermSpec, ...], out: Spec) -> Program:
    """`add_terms` by itself. The inputs are the presence, and then each term's values, order, runs and factor."""
    p = Program(card)
    within = p.input()
    arrays = [TermArrays(p.input(), p.input(), p.input(), p.value(Factor)) for _ in terms]
    add_terms(p, terms, arrays, within if len(terms) > 1 else None, p.output(out))
    return p


def add_terms(
    p: Program, terms: Sequence[TermSpec], arrays: Sequence[TermArrays], within: Pointer, out: Argument
) -> None:
    """`f0 * a + f1 * b + ...` into `out`, which is (entries,) or (entries, width), with any strides.

    `within` is the terms' presence; one term has none. With an order and no runs it is a scaled gather, such as a
    gradient through `presence.places`. `p.card` is the one that the structure was made for.
    """
    shape, width = out.spec.shape, _width(out.spec)
    if 0 in shape:
        return
    size = presence.nbytes(p.card, shape[0])
    waiting = [
        _Term(spec, own, within + number * size if within else None)
        for number, (spec, own) in enumerate(zip(terms, arrays, strict=True))
    ]
    if len(waiting) > MOST_TERMS:  # each launch leaves its sum in the workspace, as the next one's first term
        carry_bytes = max(computed(term.partial).itemsize for term in terms) * shape[0] * width
        carries = itertools.cycle([p.scratch(carry_bytes), p.scratch(carry_bytes)])
        while len(waiting) > MOST_TERMS:
            first, later = waiting[:MOST_TERMS], waiting[MOST_TERMS:]
            dtype = computed(first[-1].spec.partial)
            carry = next(carries).viewed_as(packed_spec(shape, dtype))
            _launch(p, first, carry)
            waiting = [_Term(TermSpec(carry.spec, dtype, dtype, shape[0]), TermArrays(carry), None), *later]
    _launch(p, waiting, out)


def reduce_runs(p: Program, reduce: str, arrays: TermArrays, values: Spec, out: Argument) -> None:
    """The "sum", "mean", "max" or "min" of each of a term's runs, in the values' own type."""
    stored, distinct, dtype = values.shape[0], out.spec.shape[0], values.dtype
    term = TermSpec(values, dtype, dtype, distinct, longest_run=stored - distinct + 1)
    if reduce == "sum":
        add_terms(p, [term], [arrays], None, out)
    elif 0 not in out.spec.shape:
        kind = f"{_REDUCING_KINDS[reduce]}<{VALUE_TYPES[dtype]}, {C_INDEX[offset_dtype(p.card, stored)]}>"
        summand = _summand(p, _Term(term, arrays, None), kind, _width(values), stretch_end=1)
        elements, blocks, shape = _grid(p.card, [term], out.spec)
        p.launch(
            REDUCE.variant(PlannedSumTuning.on(p.card), elements, kind), blocks, term=summand, shape=shape, out=out
        )


def piece_bytes(stored: int, width: int = 1) -> int:
    """The most scratch that a term of so many values takes."""
    return stored // PIECE * width * _PIECE_SUM_BYTES


class _Term(NamedTuple):
    spec: TermSpec
    arrays: TermArrays
    presence: Pointer


def _launch(p: Program, terms: Sequence[_Term], out: Argument) -> None:
    specs = [term.spec for term in terms]
    kinds, summands = [_kind(p.card, spec) for spec in specs], []
    for index, term in enumerate(terms):
        stretch_end = next((i for i in range(index, len(kinds)) if kinds[i] != kinds[index]), len(kinds))
        summands.append(_summand(p, term, kinds[index], _width(out.spec), stretch_end))
    elements, blocks, shape = _grid(p.card, specs, out.spec)
    stretches = [kind for kind, _ in itertools.groupby(kinds)]
    kernel = SUM.variant(PlannedSumTuning.on(p.card), elements, VALUE_TYPES[out.spec.dtype], *stretches)
    p.launch(kernel, blocks, terms=SumTerms(tuple(summands)), shape=shape, out=out)


def _summand(p: Program, term: _Term, kind: str, width: int, stretch_end: int) -> SumTerm:
    """Also sums the pieces of its very long runs."""
    tuning, (spec, arrays, within) = PlannedSumTuning.on(p.card), term
    stored = spec.values.shape[0]
    pieces = stored // PIECE if spec.longest_run > LONGEST_WARP_RUN else 0
    sums = p.scratch(piece_bytes(stored, width)) if pieces else None
    summand = SumTerm._make((*arrays, within, sums, *_strides(spec.values), spec.entries, stretch_end))
    blocks = ceil_div(pieces * width * WARP, tuning.threads)
    p.launch(PIECES.variant(tuning, kind), blocks, term=summand, pieces=pieces, width=width)
    return summand


def _grid(card: Card, terms: Sequence[TermSpec], out: Spec) -> tuple[str, int, SumShape]:
    """The type of a thread's elements, the number of blocks, and the result's shape."""
    tuning, outputs, width = PlannedSumTuning.on(card), out.shape[0], _width(out)
    lane_bits = _lane_bits(terms, width)
    batch = 1 if lane_bits else _batch(tuning, terms)
    is_packed = width == 1 and not lane_bits and _is_packed(out) and all(_is_packed(term.values) for term in terms)
    elements = f"{'Packed' if is_packed else 'Strided'}Elements<{C_INDEX[offset_dtype(card, outputs)]}, {batch}>"
    blocks = ceil_div(outputs * width << lane_bits, batch * tuning.threads)
    return elements, blocks, SumShape(outputs, *_strides(out), width, lane_bits)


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


def _width(spec: Spec) -> int:
    width = spec.shape[1] if len(spec.shape) > 1 else 1
    if width > INT32_MAX:
        raise ValueError(f"values may have at most {INT32_MAX} features per entry, but have {width}")
    return width


def _is_packed(spec: Spec) -> bool:
    return spec.strides[0] == 1 or spec.shape[0] < 2


def _strides(spec: Spec) -> tuple[int, int]:
    return spec.strides[0], spec.strides[1] if len(spec.shape) > 1 else 0
