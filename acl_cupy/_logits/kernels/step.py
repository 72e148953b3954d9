"""The programs of a training step: one visit to the logits where that pays, and otherwise the usual two passes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from ..._core.device import Card, Kernel, Source
from ..._core.device.declarations import Address, Argument, Double
from ..._core.program import Program
from ..._core.sizes import round_up
from ..._core.specs import Spec, cached, packed_spec
from ..._core.tuning import Tuning, modelled
from ..._core.types import C_NAMES, FLOAT32, FLOAT64
from ..._core.walk.schedule import WARP
from . import losses, tokens
from .declarations import (
    MOST_TOTALS,
    REDUCTIONS,
    GradientArrays,
    LossInputs,
    LossOptions,
    LossOutputs,
    StepFactors,
    reader,
)
from .losses import Loss
from .programs import CheckedCall, LossSpecs, Terms, is_laid_out_as, loss_outputs, with_reports
from .tokens import TokenLayout, any_length

_RESERVED_BYTES = 1024  # of shared memory, which CUDA takes for each block


@dataclass(frozen=True)
class StepTuning(Tuning):
    """Of the smallest block. Two or four are joined into one where tokens are long, or too few for so many blocks."""

    threads: int = modelled(128)
    blocks_per_multiprocessor: int = modelled(4)  # they leave a thread 128 registers
    shared_bytes: int = modelled(57 * 1024, sweep=(16 * 1024, 40 * 1024, 57 * 1024))  # at most
    least_entries: int = modelled(4096, sweep=(2048, 4096, 16384))  # fewer do not pay for a block's barriers
    token_bytes: int = modelled(64 * 1024, sweep=(32 * 1024, 64 * 1024))  # of logits, to stay on the chip
    least_busy_percent: int = modelled(70, sweep=(0, 70))  # of the multiprocessors, which take whole tokens


_SOURCE = Source(
    "logits/step.cu", StepTuning, NONE=REDUCTIONS["none"], MEAN=REDUCTIONS["mean"], MOST_TOTALS=MOST_TOTALS
)
_PAIR, _ALONE = reader("BFloat16", "BFloat16", any_length(8, 2)), reader("BFloat16", "NoLogits", any_length(8, 1))
_FINE_KL = "Kl<float, true, false>"
STEP = Kernel(
    _SOURCE,
    "step_kernel",
    {
        "inputs": LossInputs,
        "options": LossOptions,
        "layout": TokenLayout,
        "outputs": LossOutputs,
        "arrays": GradientArrays,
    },
    "threads",
    samples=[
        ("Labelled<KlNormalisers>", "Labelled<KlNormalisers>", "Labelled<KlAtOnce>", _PAIR, "BFloat16", True, False),
        ("Normalisers<float>", *["Mixture<float, false, true>"] * 2, _PAIR, "BFloat16", True, True),
        (*[_FINE_KL] * 3, reader("float", "float", any_length(4, 2)), "BFloat16", True, False),
        (*["TopK<float>"] * 3, _ALONE, "BFloat16", True, False),
    ],
    shared="shared_bytes",
)
WHOLE_LOSS = Kernel(
    _SOURCE,
    "whole_loss_kernel",
    {"factors": StepFactors, "divergence": Address, "cross_entropy": Address, "loss": Address},
    WARP,
    samples=[("float",)],
)


class Wanted(NamedTuple):
    gradient: bool
    temperature: bool
    out: Spec | None = None  # the caller's memory for the gradient
    overwrites: bool = False  # whether that is the logits'


@cached
def step(card: Card, loss: Loss, specs: LossSpecs, reduction: str, wanted: Wanted) -> Program:
    """It takes the operands of `CheckedCall`, those of `_factors`, the gain and `out`.

    It gives the loss, the two gradients, the saved numbers, the witness and, if the loss `reports`, the tokens' terms.
    """
    p = Program(card)
    call = CheckedCall(p, loss, specs)
    factors, gain, out = _factors(p, call), p.input(), p.input(wanted.out)
    gradient, scalar = _gradient_spec(call, wanted.out), packed_spec((), call.real)
    total, new = p.output(scalar), p.output(gradient if wanted.gradient and not out else None)
    of_x, of_temperature = out.viewed_as(gradient) if out else new, p.output(scalar if wanted.temperature else None)
    saved, witness = p.output(call.saved), p.output(call.witness)
    terms = with_reports(p, loss, Terms(total, total if loss.has_labels else None), call.tokens, call.real)

    if of_x and (tuning := _one_visit_tuning(call)):
        arrays = GradientArrays(gain, None, of_x, None, of_temperature, None, None, False, factors)
        _visit(call, tuning, call.inputs(saved=saved, witness=witness), terms, arrays, reduction, wanted)
        return p
    divergence, cross_entropy = p.temporary(scalar), p.temporary(scalar) if loss.has_labels else None
    call.forward(saved, witness, terms._replace(divergence=divergence, cross_entropy=cross_entropy), reduction)
    kernel = WHOLE_LOSS.variant(StepTuning(), C_NAMES[call.real])
    p.launch(kernel, 1, factors=factors, divergence=divergence, cross_entropy=cross_entropy, loss=total)
    if of_temperature or (of_x and prod(call.tokens)):
        upstream = Terms(gain.viewed_as(scalar))
        call.differentiate(call.inputs(saved=saved), upstream, of_x, None, of_temperature, False, factors)
    return p


@cached
def step_backward(card: Card, loss: Loss, specs: LossSpecs, written: Spec | None, may_be_rounded: bool) -> Program:
    """It takes the operands of `CheckedCall` and `_factors`, the saved numbers, the witness and the upstream gradient.

    Last comes the gradient that is `written` already. If there is none, it gives a new one.
    """
    p = Program(card)
    call = CheckedCall(p, loss, specs)
    factors, inputs = _factors(p, call), call.inputs(saved=p.input(), witness=p.input())
    upstream, gradient = Terms(p.input(packed_spec((), call.real))), _gradient_spec(call, written)
    given, new = p.input(gradient if written else None), p.output(None if written else gradient)
    if prod(call.tokens):
        factors = factors._replace(is_written=bool(written))
        call.differentiate(inputs, upstream, given or new, None, None, may_be_rounded, factors)
    return p


def _factors(p: Program, call: CheckedCall) -> StepFactors:
    """Declares the factors' address, and the two numbers that count if it is 0."""
    return StepFactors(p.input(), p.value(Double), p.value(Double), True, call.loss.has_labels)


def _gradient_spec(call: CheckedCall, out: Spec | None) -> Spec:
    x = call.specs.x
    if out and out.dtype != x.dtype and (x.dtype != FLOAT32 or out.dtype.itemsize != 2):
        raise TypeError(f"out must have the type of input, {x.dtype}, or 16 bits beside float32, but has {out.dtype}")
    gradient = packed_spec((*call.tokens, x.shape[-1]), (out or x).dtype)
    if out and not is_laid_out_as(out, gradient):
        raise ValueError(f"out must be aligned and C-contiguous, in the shape {gradient.shape}; it has {out.shape}")
    return gradient


def _one_visit_tuning(call: CheckedCall) -> StepTuning | None:
    """The block that takes a token, or None where two passes are faster."""
    card, count, entries = call.p.card, prod(call.tokens), call.specs.x.shape[-1]
    tuning, is_top_k = StepTuning.on(card), call.loss.is_top_k
    if not count or 100 * count < tuning.least_busy_percent * round_up(count, card.multiprocessors):
        return None
    if call.real == FLOAT64 or entries < max(tuning.least_entries, call.tuning.short_backward_entries + 1):
        return None  # float64 is bound by its arithmetic
    if any(tokens.entry_step(spec) != 1 and 1 in map(abs, spec.strides[:-1]) for spec in call.logits):
        return None  # neighbouring tokens share sectors
    token_bytes = entries * sum(spec.dtype.itemsize for spec in call.logits)
    joined, most = 1, tuning.blocks_per_multiprocessor
    while joined < most and (token_bytes > joined * tuning.token_bytes or count * joined < card.multiprocessors * most):
        joined *= 2
    threads, blocks = tuning.threads * joined, most // joined
    if entries > (tokens.MOST_MARKED_ENTRIES * threads if is_top_k else tokens.MOST_STRIPE_ENTRIES):
        return None
    shared_bytes = min(tuning.shared_bytes * joined, card.shared_bytes // blocks - _RESERVED_BYTES)
    return replace(tuning, threads=threads, blocks_per_multiprocessor=blocks, shared_bytes=shared_bytes)


def _visit(
    call: CheckedCall,
    tuning: StepTuning,
    inputs: LossInputs,
    terms: Terms,
    arrays: GradientArrays,
    reduction: str,
    wanted: Wanted,
) -> None:
    assert isinstance(arrays.x, Argument)
    p, loss, gradient = call.p, call.loss, arrays.x.spec
    layout, _, spelled = call._share(gradient, gradient.shape[-1], None, None, is_forward=False)
    if loss.is_top_k and (loss.has_labels or loss.reports):  # the student's own terms need a second operand's registers
        spelled = spelled.replace(any_length(call.run_entries, 1), any_length(call.run_entries, 2))
    first, second, last = (
        losses.policy(loss, call.real, stage, call.is_fine) for stage in ("first", "second", "backward")
    )
    short_kl = losses.policy(Loss(), call.real, "first", fine=False)
    if short_kl in last and not wanted.temperature and not wanted.overwrites:  # it may read the logits a third time
        first, last = first.replace(short_kl, "KlNormalisers"), last.replace(short_kl, "KlAtOnce")
    keeps = all(call._access(spec, gradient) == "aligned" for spec in call.logits)
    policies = first, second if loss.exchanges == 2 else first, last
    kernel = STEP.variant(tuning, *policies, spelled, C_NAMES[gradient.dtype], keeps, wanted.temperature)
    blocks = min(layout.tokens, p.card.multiprocessors * tuning.blocks_per_multiprocessor)
    outputs = loss_outputs(p, blocks, terms, reduction, None)
    p.launch(kernel, blocks, inputs=inputs, options=call.options, layout=layout, outputs=outputs, arrays=arrays)
