"""A training step: the whole loss of a sum or a mean, and the student's gradient, in one call.

The operands are as in `eager`. `factors` are those of the divergence and of the cross-entropy: two Python numbers, or
an array of two on the device. A term whose factor is 0 adds nothing, even if it is not finite.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from . import eager
from .eager import Loss


class Step(NamedTuple):
    """None stands for what was not asked for."""

    loss: Any  # of rank 0
    gradient: Any  # the student's, C-contiguous, at the broadcast token shape
    temperature_gradient: Any
    saved: Any  # as `eager.forward` gives them
    witness: Any
    divergence: Any  # each token's: unweighted, and 0 where it is masked
    cross_entropy: Any  # None without labels
    entropy: Any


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
    """
    saves = wants_gradient or wants_temperature
    divergence, cross_entropy, saved, witness, *terms = eager.forward(
        input, target, indices, mask, temperature, reduction, loss._replace(reports=wants_terms), labels=labels
    )
    first, second = (factor * divergence.new_ones(()) for factor in factors)
    total = (first * divergence).where(first != 0, 0)
    if cross_entropy is not None:
        total = total + (second * cross_entropy).where(second != 0, 0)
    gradient = of_temperature = None
    if saves:
        gain = 1 if gain is None else gain
        gradient, _, of_temperature = eager.backward(
            first * gain, None if labels is None else second * gain, input, target, indices, temperature, saved, None,
            loss, (wants_gradient, False, wants_temperature), labels=labels, mask=mask,
        )  # fmt: skip
    if out is not None and gradient is not None:
        gradient = out.copy_(gradient)
    return Step(total, gradient, of_temperature, saved, witness, *(terms[0] if terms else (None, None, None)))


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
    again, _, _ = eager.backward(
        upstream * factors[0], None if labels is None else upstream * factors[1], input, target, indices, temperature,
        saved, witness, loss, (True, False, False), None, False, may_be_rounded, labels=labels, mask=mask,
    )  # fmt: skip
    return again if gradient is None else gradient.copy_(gradient.where(upstream == 1, again))
