"""A training step: the whole loss of a sum or a mean, and the student's gradient, in one call.

The operands are as in `eager`. `factors` are those of the divergence and of the cross-entropy: two Python numbers, or
an array of two on the device. A term whose factor is 0 adds nothing, even if it is not finite.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .._core.checks import accept_real
from .._core.interop import Context, context_for
from .._core.specs import Array
from .eager import address_of, delivered, describe, tokens_and_real, view_saved, view_witness, weights_in
from .kernels import step as programs
from .kernels.losses import Loss, real_type
from .kernels.step import Wanted


class Step(NamedTuple):
    """None stands for what was not asked for."""

    loss: Any  # of rank 0
    gradient: Any  # the student's, C-contiguous, at the broadcast token shape
    temperature_gradient: Any
    saved: Any  # as `eager.forward` gives them
    witness: Any
    divergence: Any = None  # each token's: unweighted, and 0 where it is masked
    cross_entropy: Any = None  # None without labels
    entropy: Any = None


def step(
    input: Any,
    target: Any,
    indices: Any,
    labels: Any,
    mask: Any,
    temperature: Any,
    reduction: str,
    loss: Loss,
    factors: Any,
    *,
    wants_gradient: bool = True,
    wants_temperature: bool = False,
    wants_terms: bool = False,
    gain: Any = None,
    out: Any = None,
) -> Step:
    """The gradients are for an upstream of 1, or of `gain`, an array of rank 0 that leaves the loss as it is.

    `out` takes the student's gradient. It is C-contiguous, aligned to 16 bytes, and has the logits' type or, beside
    float32 logits, a 16-bit one. It may be `input` itself, and otherwise shares no memory with an operand.
    A top-k teacher reads the logits to the end, so there `input` is passed over, and the gradient is in new memory.
    A host array is copied to the device, so read the gradient from the result.
    """
    context = context_for("input", input)
    if loss.reports != wants_terms:
        loss = loss._replace(reports=wants_terms)
    specs, inputs, x, _held = describe(context, input, target, indices, mask, temperature, loss, None, labels)
    real = real_type(x.dtype, specs.t.dtype)
    given, _factors = _view_factors(context, factors, real)
    gain = _view_scalar(context, "gain", gain, real)
    place = None if out is None or not wants_gradient else context.view(accept_real(context, "out", out))
    overwrites = bool(place and place.address == x.address)
    if overwrites and loss.is_top_k:
        place, overwrites = None, False
    wanted = Wanted(wants_gradient, wants_temperature, place and place.spec, overwrites)
    program = programs.step(context.stream.card, loss, specs, reduction, wanted)
    results = context.execute(program, *inputs, *given, address_of(gain), address_of(place))
    total, new, *others = delivered(context, results)
    return Step(total, context.deliver(place) if place else new, *others)


def step_backward(
    upstream: Any,
    gradient: Any,
    input: Any,
    target: Any,
    indices: Any,
    labels: Any,
    temperature: Any,
    saved: Any,
    witness: Any,
    loss: Loss,
    factors: Any,
    may_be_rounded: bool = False,
    *,
    mask: Any = None,
) -> Any:
    """The student's gradient for an `upstream` of rank 0. The temperature's is `upstream` times that of `step`.

    `gradient` is the one that `step` gave. It is left alone if the device finds that `upstream` is 1, and is otherwise
    computed again in place. For None, it is computed into new memory. A floating-point `mask` must be given again.
    """
    context = context_for("input", input)
    weights = weights_in(context, mask)
    specs, inputs, _x, _held = describe(context, input, target, indices, weights, temperature, loss, None, labels)
    tokens, real = tokens_and_real(specs.x, specs.t)
    given, _factors = _view_factors(context, factors, real)
    upstream = _view_scalar(context, "grad_output", upstream, real)
    numbers, seen = view_saved(context, saved, loss, tokens, real), view_witness(context, witness, tokens, real)
    written = None if gradient is None else context.view(accept_real(context, "gradient", gradient))
    program = programs.step_backward(context.stream.card, loss, specs, written and written.spec, may_be_rounded)
    (new,) = context.execute(
        program, *inputs, *given, numbers.address, address_of(seen), address_of(upstream), address_of(written)
    )
    return context.deliver(written or new)


def _view_factors(context: Context, factors: Any, real: np.dtype) -> tuple[tuple[int, float, float], Array | None]:
    """A program's arguments, and the array that the caller holds."""
    if isinstance(factors, tuple | list):
        divergence, cross_entropy = factors
        return (0, divergence, cross_entropy), None
    both = context.view(accept_real(context, "factors", factors), real, packed=True)
    if both.shape != (2,):
        raise ValueError(f"factors must be two numbers, but have shape {both.shape}")
    return (both.address, 0.0, 0.0), both


def _view_scalar(context: Context, name: str, array: Any, real: np.dtype) -> Array | None:
    scalar = None if array is None else context.view(accept_real(context, name, array), real)
    if scalar and scalar.shape:
        raise ValueError(f"{name} must have rank 0, but has shape {scalar.shape}")
    return scalar
