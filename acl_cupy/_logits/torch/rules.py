"""What every operator for a loss from logits shares: its arguments, its results' shapes, and its derivatives."""

from __future__ import annotations

import math
from functools import partial
from types import GenericAlias
from typing import Any, NamedTuple, get_type_hints

import torch

from ..._core.interop import torch_compat
from ..._core.torch.derivatives import formula_gradients, formula_tangent
from ..._core.torch.operands import real_type
from ..._core.torch.records import Gradients, Operator
from ..._core.torch.registry import register
from ..._core.torch.saving import lies_in, memory_of
from .. import eager as logits
from ..eager import Loss, TokenTerms

_ABSENT = -1e30  # for -inf: its probability is 0 too, and no derivative becomes 0 times infinity


def tensors(count: int) -> Any:
    """The annotation of that many results."""
    return GenericAlias(tuple, (torch.Tensor,) * count)


def with_every_option(name: str, released: Any) -> Any:
    """The arguments of an operator that succeeds a released one, whose schema cannot take the later options."""
    hints = [*get_type_hints(released).items()]
    place = released._fields.index("mask")
    later = {"softcap": float | None, "target_softcap": float | None, "scale": float, "target_scale": float}
    fields = [*hints[:place], ("labels", torch.Tensor | None), *hints[place:], *later.items(), ("reports", bool)]
    return NamedTuple(name, fields)


class LossCall(NamedTuple):
    """The arguments that the operators have in common, as the eager functions take them."""

    input: Any
    target: Any
    indices: Any
    mask: Any
    temperature: Any  # a number, or a tensor of rank 0
    reduction: str
    loss: Loss
    labels: Any = None

    @staticmethod
    def of(arguments: Any) -> LossCall:
        """A schema has two arguments for the temperature: a tensor, or else the `number`."""
        temperature = arguments.number if arguments.temperature is None else arguments.temperature
        common = arguments.beta, arguments.tail, arguments.ignore_index, arguments.vocab_size
        if "labels" in arguments._fields:
            indices, labels = arguments.indices, arguments.labels
            loss = Loss(
                *common, softcap=arguments.softcap, target_softcap=arguments.target_softcap, scale=arguments.scale,
                target_scale=arguments.target_scale, reports=arguments.reports,
            )  # fmt: skip
        else:  # a released schema, whose `indices` may be the labels
            indices, labels = (arguments.indices, None) if arguments.tail else (None, arguments.indices)
            loss = Loss(*common)
        return LossCall(
            arguments.input, arguments.target, indices, arguments.mask, temperature, arguments.reduction, loss, labels
        )

    def as_arguments(self, kind: Any, **others: Any) -> Any:
        """The inverse of `of`, for an operator `with_every_option` that also takes these `others`."""
        is_tensor, loss = isinstance(self.temperature, torch.Tensor), self.loss
        return kind(
            input=self.input,
            target=self.target,
            temperature=self.temperature if is_tensor else None,
            indices=self.indices,
            labels=self.labels,
            mask=self.mask,
            number=1.0 if is_tensor else self.temperature,
            reduction=self.reduction,
            beta=loss.beta,
            tail=loss.tail,
            ignore_index=loss.ignore_index,
            vocab_size=loss.vocab_size,
            softcap=loss.softcap,
            target_softcap=loss.target_softcap,
            scale=loss.scale,
            target_scale=loss.target_scale,
            reports=loss.reports,
            **others,
        )

    def forward(self, saves: bool = True) -> tuple[Any, ...]:
        """The divergence, the cross-entropy, the saved numbers, the witness and any report of `TokenTerms`."""
        return logits.forward(
            self.input, self.target, self.indices, self.mask, self.temperature, self.reduction, self.loss, saves,
            labels=self.labels,
        )  # fmt: skip

    def fake(self, is_shard: bool = False) -> tuple[Any, ...]:
        """Tensors like the results of `forward`."""
        tokens, new = self.tokens(is_shard), partial(self.input.new_empty, dtype=real_type(self.input, self.target))
        shape = tokens if self.reduction == "none" else ()
        saved = self.new_numbers(logits.saved_size(self.loss, math.prod(tokens)))
        results = new(shape), new(shape) if self.loss.has_labels else None, saved, new((*tokens, 2))
        if not self.loss.reports:
            return results
        return *results, TokenTerms(new(tokens), new(tokens) if self.loss.has_labels else None, new(tokens))

    def flat(self, results: tuple[Any, ...]) -> tuple[Any, ...]:
        """As an operator gives them: the three `TokenTerms` come last, whether or not they are reported."""
        return (*results[:-1], *results[-1]) if self.loss.reports else (*results, None, None, None)

    def tokens(self, is_shard: bool = False) -> tuple[int, ...]:
        """Checks the shapes."""
        indices, mask, labels = [None if of is None else (*of.shape,) for of in (self.indices, self.mask, self.labels)]
        input, target = (*self.input.shape,), (*self.target.shape,)
        return logits.token_shape(self.loss, input, target, indices, mask, is_shard, labels)

    def new_numbers(self, *shape: int) -> Any:
        """Saved numbers or states, for a fake."""
        dtype = torch.float64 if self.loss.tail else real_type(self.input, self.target)
        return self.input.new_empty(shape, dtype=dtype)


# A loss's rules


class Saved(NamedTuple):
    call: LossCall
    numbers: Any
    witness: Any
    bounds: Any
    is_shard: bool
    memory: tuple[Any, ...]  # where the input, the target and the witness lay

    def may_be_rounded(self) -> bool:
        """Whether the logits come from a hook, a recomputation or a tracer."""
        return not all(map(lies_in, (self.call.input, self.call.target, self.witness), self.memory))


def save(call: LossCall, numbers: Any, witness: Any, bounds: Any = None, is_shard: bool = False) -> Saved:
    memory = memory_of(call.input), memory_of(call.target), memory_of(witness)
    return Saved(call, numbers, witness, bounds, is_shard, memory)


def backward(saved: Saved, needs: Any, grad_divergence: Any, grad_cross_entropy: Any = None) -> Gradients:
    """Autograd itself sums the gradient of a broadcast argument."""
    call, witness = saved.call, saved.witness
    if witness is not None and saved.may_be_rounded():
        witness = witness.unsqueeze(-1)
    arguments = call.as_arguments(
        GradientsArguments,
        saved=saved.numbers,
        witness=witness,
        bounds=saved.bounds,
        grad_divergence=grad_divergence,
        grad_cross_entropy=grad_cross_entropy if call.loss.has_labels else None,
        wants_input=needs.input,
        wants_target=needs.target,
        wants_temperature=bool(needs.temperature),
        is_shard=saved.is_shard,
    )
    needs_formula = torch_compat.may_have_tangents() and not saved.is_shard  # the kernel's would have no tangents
    by_input, by_target, by_temperature = (_gradient_formula if needs_formula else _GRADIENTS)(arguments)
    return {"input": by_input, "target": by_target, "temperature": by_temperature}


def tangent(call: LossCall, tangents: Any) -> tuple[Any, Any]:
    kept = kept_tokens(call.input, call.labels, call.mask, call.loss, call.tokens())
    changes = formula_tangent(partial(_terms, kept=kept, count=divisor(total_weight(kept, call.mask))), call, tangents)
    return changes[0], changes[1] if call.loss.has_labels else changes[0].new_zeros(0)


# The gradients, as an operator


class Wants(NamedTuple):
    input: bool
    target: bool
    temperature: bool


class ReleasedGradientsArguments(NamedTuple):
    input: torch.Tensor
    target: torch.Tensor
    temperature: torch.Tensor | None
    indices: torch.Tensor | None
    mask: torch.Tensor | None
    saved: torch.Tensor
    witness: torch.Tensor | None  # with a further axis of 1 if a hook or a compiler may have rounded the logits anew
    bounds: torch.Tensor | None
    grad_divergence: torch.Tensor | None
    grad_cross_entropy: torch.Tensor | None
    wants_input: bool
    wants_target: bool
    wants_temperature: bool
    is_shard: bool
    number: float
    reduction: str
    beta: float
    tail: str | None
    ignore_index: int | None
    vocab_size: int | None


GradientsArguments = with_every_option("GradientsArguments", ReleasedGradientsArguments)


def _wants(arguments: Any) -> Wants:
    return Wants(arguments.wants_input, arguments.wants_target, arguments.wants_temperature)


def _compute_gradients(arguments: Any) -> tuple[Any, ...]:
    call, witness, may_be_rounded = LossCall.of(arguments), arguments.witness, False
    if witness is not None and witness.shape[-2:] == (2, 1):
        witness, may_be_rounded = witness.squeeze(-1), True
    return logits.backward(
        arguments.grad_divergence, arguments.grad_cross_entropy, call.input, call.target, call.indices,
        call.temperature, arguments.saved, witness, call.loss, _wants(arguments), arguments.bounds,
        may_be_rounded=may_be_rounded, labels=call.labels, mask=call.mask,
    )  # fmt: skip


def _fake_gradients(arguments: Any) -> tuple[Any, ...]:
    input, target, tokens = arguments.input, arguments.target, LossCall.of(arguments).tokens(is_shard=True)
    return (
        input.new_empty((*tokens, input.shape[-1])) if arguments.wants_input else None,
        target.new_empty((*tokens, target.shape[-1])) if arguments.wants_target else None,
        input.new_empty((), dtype=real_type(input, target)) if arguments.wants_temperature else None,
    )


def _gradient_formula(arguments: Any) -> list[Any]:
    """What `_GRADIENTS` computes. Like the kernel, it keeps a NaN out where the upstream gradient is 0."""
    call = LossCall.of(arguments)
    tokens, real = call.tokens(), real_type(call.input, call.target)
    call = call._replace(input=call.input.expand(*tokens, -1), target=call.target.expand(*tokens, -1))
    if arguments.temperature is not None:
        call = call._replace(temperature=arguments.temperature.to(real))
    upstream = [arguments.grad_divergence, arguments.grad_cross_entropy if call.loss.has_labels else None]
    kept = kept_tokens(call.input, call.labels, call.mask, call.loss, tokens)
    count, values = divisor(total_weight(kept, call.mask)), _terms(call._replace(reduction="none"), kept, 1)
    is_unused = torch.stack([each.expand(tokens) == 0 for each in upstream if each is not None]).all(0)
    kept = kept & ~(is_unused & ~torch.stack(values).isfinite().all(0) | is_unused & call.target.isneginf().all(-1))
    found = formula_gradients(partial(_terms, kept=kept, count=count), call, _wants(arguments), upstream)
    return [found.get(name) for name in Wants._fields]


def _save_gradients(arguments: Any, results: Any) -> Any:
    return arguments._replace(saved=None, witness=None, bounds=None)  # the formula needs none of them


def _second_backward(arguments: Any, needs: Any, *gradients: Any) -> Gradients:
    if arguments.is_shard:
        raise NotImplementedError("a loss on shards of the vocabulary has first derivatives only")
    upstream = [gradient if wanted else None for gradient, wanted in zip(gradients, _wants(arguments), strict=True)]
    return formula_gradients(_gradient_formula, arguments, needs, upstream)


def _register_gradients(name: str, kind: Any) -> Any:
    return register(
        Operator(
            name, kind, _compute_gradients, _fake_gradients, tensors(3), save=_save_gradients, backward=_second_backward
        )
    )


_GRADIENTS = _register_gradients("logits_terms_backward", GradientsArguments)
_register_gradients("logits_loss_backward", ReleasedGradientsArguments)


# The losses in PyTorch's operations. Only second and forward-mode derivatives are taken from these.


def kept_tokens(like: Any, labels: Any, mask: Any, loss: Loss, tokens: Any) -> Any:
    """Which tokens count, as booleans of that shape."""
    kept = like.new_ones(tokens, dtype=torch.bool)
    kept = kept if mask is None else kept & (mask != 0)
    return kept & (labels.long() != loss.ignore_index) if loss.ignore_index is not None else kept


def total_weight(kept: Any, mask: Any) -> Any:
    """The sum of the weights of the tokens that are `kept`, and their number. Shards add both."""
    count = kept.sum().double()
    is_weighted = mask is not None and mask.is_floating_point()
    return torch.stack([mask.detach().double().where(kept, 0).sum() if is_weighted else count, count])


def divisor(weight: Any) -> Any:
    """Of a mean, from `total_weight`. As in the kernel, no tokens give 0, and weights that cancel divide by 0."""
    total, count = weight
    return total.where(count != 0, 1)


def _adjusted(logits: Any, scale: float, cap: float | None) -> Any:
    logits = logits if scale == 1 else logits * scale
    return cap * (logits / cap).tanh() if cap else logits


def _terms(call: LossCall, kept: Any, count: Any) -> list[Any]:
    """The divergence and, with labels, the cross-entropy. A mean is divided by `count`."""
    loss, reduction, indices, temperature = call.loss, call.reduction, call.indices, call.temperature
    real, hidden = real_type(call.input, call.target), ~kept.unsqueeze(-1)
    x, t = (torch.where(hidden, 0, each.to(real)) for each in (call.input, call.target))
    x, t = _adjusted(x, loss.scale, loss.softcap), _adjusted(t, loss.target_scale, loss.target_softcap)
    log_q = _log_softmax(x[..., : loss.vocab_size], temperature)
    if loss.tail:
        results = [_from_top_k(log_q, t, indices.long().expand(t.shape), loss)]
    else:
        results = [_divergence(_log_softmax(t[..., : loss.vocab_size], temperature), log_q, loss.beta)]
    if loss.has_labels:
        labels = call.labels.long().expand(kept.shape).clamp(0, log_q.shape[-1] - 1).unsqueeze(-1)
        results.append(-_log_softmax(x[..., : loss.vocab_size], 1).gather(-1, labels).squeeze(-1))
    if call.mask is not None and call.mask.is_floating_point():
        results = [each * call.mask.detach().to(real).where(kept, 0) for each in results]
    results = [torch.where(kept, each, 0) for each in results]
    if reduction == "none":
        return results
    return [(each.sum() / (count if reduction == "mean" else 1)).to(real) for each in results]


def _log_softmax(logits: Any, temperature: Any) -> Any:
    is_absent = logits <= _ABSENT
    shifted = logits - logits.detach().amax(-1, keepdim=True)
    return (shifted.masked_fill(is_absent, 0) / temperature).masked_fill(is_absent, _ABSENT).log_softmax(-1)


def _kl(log_p: Any, log_q: Any) -> Any:
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def _divergence(log_p: Any, log_q: Any, beta: float) -> Any:
    if beta in (0, 1):
        return _kl(log_q, log_p) if beta else _kl(log_p, log_q)
    log_m = torch.stack([log_p + math.log(beta), log_q + math.log1p(-beta)]).logsumexp(0)
    return beta * _kl(log_p, log_m) + (1 - beta) * _kl(log_q, log_m)


def _is_outranked(logprobs: Any, indices: Any) -> Any:
    """Of the pairs that share an index, all but the first with the largest log-probability."""
    by_value = logprobs.detach().argsort(dim=-1, descending=True, stable=True)
    in_order, by_index = indices.gather(-1, by_value).sort(dim=-1, stable=True)
    follows = torch.cat([torch.zeros_like(in_order[..., :1], dtype=torch.bool), in_order.diff() == 0], -1)
    return follows.gather(-1, by_value.gather(-1, by_index).argsort(dim=-1))


def _from_top_k(log_q: Any, logprobs: Any, indices: Any, loss: Loss) -> Any:
    """The divergence between the two vectors that the tail's rule makes."""
    is_padding = (indices == -1) | (logprobs <= _ABSENT) | _is_outranked(logprobs, indices)
    places = indices.clamp(0, log_q.shape[-1] - 1)
    teacher, student = logprobs.masked_fill(is_padding, _ABSENT), log_q.gather(-1, places)
    student = student.masked_fill(is_padding, _ABSENT)
    if loss.tail in ("renormalize", "both"):
        teacher = teacher.log_softmax(-1).masked_fill(is_padding, _ABSENT)
    if loss.tail == "both":
        student = student.log_softmax(-1).masked_fill(is_padding, _ABSENT)
    elif loss.tail != "drop":
        is_head = torch.zeros_like(log_q).scatter_add(-1, places, (~is_padding).to(log_q.dtype)) > 0
        log_rest = log_q.masked_fill(is_head, _ABSENT).logsumexp(-1, keepdim=True)
        rest = 1 - teacher.exp().sum(-1, keepdim=True)
        has_rest = rest > (log_rest <= _ABSENT) * 2.0**-20 if loss.tail == "bucket" else is_padding.all(-1, True)
        log_bucket = rest.masked_fill(~has_rest, 1).log().masked_fill(~has_rest, _ABSENT)
        teacher, student = torch.cat([teacher, log_bucket], -1), torch.cat([student, log_rest], -1)
    return _divergence(teacher, student, loss.beta)
