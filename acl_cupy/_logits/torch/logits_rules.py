"""What every operator for a loss from logits shares: its arguments, its results' shapes, and its derivatives."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import torch

from ..._core.interop import torch_compat
from ..._core.torch.derivatives import formula_gradients, formula_tangent, save_tensors
from ..._core.torch.operands import real_type
from ..._core.torch.registry import Operator, register
from ..._core.torch.saving import lies_in, memory_of
from .. import eager as logits
from ..eager import Loss
from .logits_formulas import kept_tokens, terms

TENSORS = "Tensor input, Tensor target, Tensor? temperature, Tensor? indices, Tensor? mask"
OPTIONS = "float number, str reduction, float beta, str? tail, int? ignore_index, int? vocab_size"


class LossCall(NamedTuple):
    """An operator's arguments begin with `TENSORS` and end with `OPTIONS`. `number` stands in for no temperature."""

    input: Any
    target: Any
    temperature: Any
    indices: Any
    mask: Any
    number: float
    reduction: str
    loss: Loss

    @staticmethod
    def of(arguments: Any) -> LossCall:
        input, target, temperature, indices, mask, *_, number, reduction, beta, tail, ignored, vocab_size = arguments
        loss = Loss(beta, tail, ignored, vocab_size)
        return LossCall(input, target, temperature, indices, mask, number, reduction, loss)

    def arguments(self, *between: Any) -> tuple[Any, ...]:
        return *self[:5], *between, self.number, self.reduction, *self.loss[:4]

    def any_temperature(self) -> Any:
        return self.number if self.temperature is None else self.temperature

    def tokens(self, is_shard: bool = False) -> tuple[int, ...]:
        """Checks the shapes."""
        indices, mask = [None if of is None else (*of.shape,) for of in (self.indices, self.mask)]
        return logits.token_shape(self.loss, (*self.input.shape,), (*self.target.shape,), indices, mask, is_shard)

    def new_numbers(self, *shape: int) -> Any:
        """Saved numbers or states, for a fake."""
        return self.input.new_empty(shape, dtype=torch.float64 if self.loss.tail else real_type(*self[:2]))


def fake_results(call: LossCall, is_shard: bool = False) -> tuple[Any, ...]:
    """The divergence, the cross-entropy, the saved numbers and the witness."""
    tokens, new = call.tokens(is_shard), partial(call.input.new_empty, dtype=real_type(call.input, call.target))
    shape = tokens if call.reduction == "none" else ()
    saved = call.new_numbers(logits.saved_size(call.loss, math.prod(tokens)))
    return new(shape), new(shape) if call.loss.has_labels else None, saved, new((*tokens, 2))


def save(ctx: Any, call: LossCall, saved: Any, witness: Any, bounds: Any = None, is_shard: bool = False) -> None:
    save_tensors(ctx, *call[:5], saved, witness, bounds)
    ctx.memory = memory_of(call.input), memory_of(call.target), memory_of(witness)
    ctx.options = is_shard, call.number, call.reduction, *call.loss[:4]


def backward(ctx: Any, of_divergence: Any, of_cross_entropy: Any = None, *_: Any) -> Any:
    """Autograd itself sums the gradient of a broadcast argument."""
    tensors, (is_shard, *options) = ctx.saved_tensors, ctx.options
    wants = [*ctx.needs_input_grad[:2], tensors[2] is not None and ctx.needs_input_grad[2]]
    call = LossCall.of((*tensors, *options))
    of_cross_entropy = of_cross_entropy if call.loss.has_labels else None
    if torch_compat.may_have_tangents() and not is_shard:  # the kernel's gradients would have no tangents
        return _gradient_formula(call, wants, *call[:3], of_divergence, of_cross_entropy)
    witness = tensors[6]
    if witness is not None and not all(map(lies_in, (call.input, call.target, witness), ctx.memory)):
        tensors = *tensors[:6], witness.unsqueeze(-1), tensors[7]
    return _GRADIENTS(*tensors, of_divergence, of_cross_entropy, *wants, is_shard, *options)


def tangent(call: LossCall, tangents: Any) -> tuple[Any, Any]:
    kept = kept_tokens(call.input, call.indices, call.mask, call.loss, call.tokens())
    formula = partial(terms, call.loss, call.reduction, call.indices, kept, kept.sum().clamp(min=1))
    changes = formula_tangent(formula, (call.input, call.target, call.any_temperature()), tangents)
    return changes[0], changes[1] if call.loss.has_labels else changes[0].new_zeros(0)


def _gradient_formula(call: LossCall, wants: Any, input: Any, target: Any, temperature: Any, *upstream: Any) -> Any:
    """What `_GRADIENTS` computes. Like the kernel, it keeps a NaN out where the upstream gradient is 0."""
    tokens, heat = call.tokens(), call.number if temperature is None else temperature.to(real_type(input, target))
    input, target = (each.expand(*tokens, -1) for each in (input, target))
    upstream = upstream[: 1 + call.loss.has_labels]
    kept = kept_tokens(input, call.indices, call.mask, call.loss, tokens)
    count, values = kept.sum().clamp(min=1), terms(call.loss, "none", call.indices, kept, 1, input, target, heat)
    is_unused = torch.stack([each.expand(tokens) == 0 for each in upstream if each is not None]).all(0)
    kept = kept & ~(is_unused & ~torch.stack(values).isfinite().all(0) | is_unused & target.isneginf().all(-1))
    formula = partial(terms, call.loss, call.reduction, call.indices, kept, count)
    return formula_gradients(formula, (input, target, heat), wants, upstream)


def _compute_gradients(*arguments: Any) -> tuple[Any, ...]:
    """A witness with a further axis of 1 says that a hook or a compiler may have rounded the logits anew."""
    input, target, temperature, indices, _, saved, witness, bounds, of_divergence, of_cross_entropy = arguments[:10]
    heat, loss = arguments[-6] if temperature is None else temperature, Loss(*arguments[-4:])
    may_be_rounded = witness is not None and witness.shape[-2:] == (2, 1)
    witness = witness.squeeze(-1) if may_be_rounded else witness
    return logits.backward(
        of_divergence, of_cross_entropy, input, target, indices, heat, saved, witness, loss, arguments[10:13], bounds,
        may_be_rounded=may_be_rounded,
    )  # fmt: skip


def _fake_gradients(*arguments: Any) -> tuple[Any, ...]:
    call = LossCall.of(arguments)
    tokens = call.tokens(is_shard=True)
    by_input, by_target = (of.new_empty((*tokens, of.shape[-1])) for of in call[:2])
    gradients = by_input, by_target, call.input.new_empty((), dtype=real_type(call.input, call.target))
    return (*[gradient if wants else None for gradient, wants in zip(gradients, arguments[10:13], strict=True)],)


def _save_gradients(ctx: Any, arguments: Any, output: Any) -> None:
    save_tensors(ctx, *arguments[:5], *arguments[8:10])
    ctx.wants, ctx.is_shard, ctx.options = arguments[10:13], arguments[13], arguments[14:]


def _second_backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
    if ctx.is_shard:
        raise NotImplementedError("a loss on shards of the vocabulary has first derivatives only")
    tensors, needs = ctx.saved_tensors, ctx.needs_input_grad
    call = LossCall.of((*tensors, *ctx.options))
    upstream = [gradient if wants else None for gradient, wants in zip(gradients, ctx.wants, strict=True)]
    formula = partial(_gradient_formula, call, ctx.wants)
    found = formula_gradients(formula, (*call[:3], *tensors[5:]), (*needs[:3], *needs[8:10]), upstream)
    return *found[:3], *[None] * 5, *found[3:]


_GRADIENTS = register(
    Operator(
        f"logits_loss_backward({TENSORS}, Tensor saved, Tensor? witness, Tensor? bounds, Tensor? grad_divergence, "
        "Tensor? grad_cross_entropy, bool wants_input, bool wants_target, bool wants_temperature, bool is_shard, "
        f"{OPTIONS}) -> (Tensor, Tensor, Tensor)",
        _compute_gradients,
        _fake_gradients,
        _save_gradients,
        _second_backward,
    )
)
