"""The losses from logits as PyTorch operators, on whole tensors and on DTensors."""

from __future__ import annotations

from numbers import Real
from typing import Any, NamedTuple

import torch

from ..._core.torch.operands import beside, fixed, scalar_on
from ..._core.torch.records import Operator
from ..._core.torch.registry import check_tensor, is_sharded, register, savable
from .. import eager as logits
from ..eager import Loss, TokenTerms
from ..kernels.losses import COLDEST, HOTTEST
from . import rules
from .rules import LossCall, divisor, kept_tokens, total_weight
from .shards import check_widths, known_bounds, loss_in_group, loss_on_shard, needs_bounds

VOCABULARY = -1  # among a call's axes, where the tokens' count from 0


class LossArguments(NamedTuple):
    input: torch.Tensor
    target: torch.Tensor
    temperature: torch.Tensor | None
    indices: torch.Tensor | None
    mask: torch.Tensor | None
    number: float
    reduction: str
    beta: float
    tail: str | None
    ignore_index: int | None
    vocab_size: int | None


TermsArguments = rules.with_every_option("TermsArguments", LossArguments)


def _save(arguments: Any, results: Any) -> rules.Saved:
    _, _, numbers, witness, *_ = results
    return rules.save(LossCall.of(arguments), numbers, witness)


def token_axes(tensor: Any, tokens: tuple[int, ...], *last: int | None) -> tuple[Any, list[int | None]]:
    """An operand of `Shards` whose axes are the last of the tokens', and then `last`."""
    rank = 0 if tensor is None else tensor.ndim - len(last)
    return tensor, [*range(len(tokens) - rank, len(tokens)), *last]


def join_sums(shards: Any, sums: list[Any], count: Any) -> list[Any]:
    """Token shards' sums as DTensors, from one exchange. With each shard's `total_weight`, they become means."""
    parts = [each.double() for each in (sums if count is None else [*sums, *count])]
    totals = shards.join(torch.stack(parts), [None], [len(parts)], VOCABULARY)
    means = totals if count is None else totals / divisor(totals[-2:])
    return [means[place].to(each.dtype) for place, each in enumerate(sums)]


def line_up(call: LossCall) -> tuple[Any, LossCall]:
    """A call on DTensors as `Shards`, and this rank's part of it, in which a mean is a sum."""
    from ..._core.torch.sharding import Shards

    tokens, has_tensor = call.tokens(), isinstance(call.temperature, torch.Tensor)
    shards = Shards(
        {
            "input": token_axes(call.input, tokens, VOCABULARY),
            "target": token_axes(call.target, tokens, None if call.loss.tail else VOCABULARY),
            **({"temperature": (call.temperature, [])} if has_tensor else {}),
            "indices": token_axes(call.indices, tokens, None),
            "labels": token_axes(call.labels, tokens),
            "mask": token_axes(call.mask, tokens),
        }
    )
    return shards, savable(call._replace(**shards.local, reduction="none" if call.reduction == "none" else "sum"))


def weight_of(local: LossCall) -> Any:
    """This rank's share of a mean's divisor."""
    kept = kept_tokens(local.input, local.labels, local.mask, local.loss, local.tokens(is_shard=True))
    return total_weight(kept, local.mask)


def join_tokens(shards: Any, values: Any, tokens: tuple[int, ...]) -> Any:
    return None if values is None else shards.join(values, range(len(tokens)), tokens, VOCABULARY)


def terms_on_shards(call: LossCall, shards: Any, local: LossCall) -> tuple[Any, Any, TokenTerms]:
    """`terms_of` what `line_up` gave."""
    tokens, loss, width = call.tokens(), call.loss, call.input.shape[-1]
    if groups := shards.groups(VOCABULARY):
        check_widths(call)
        first, bounds = shards.extent(VOCABULARY, width)[0], None
        if needs_bounds(loss):
            bounds = known_bounds(local.input.device, first, width)
        divergence, cross_entropy, report = _present(loss, *loss_on_shard(local, bounds, groups))
    else:
        divergence, cross_entropy, report = terms_of(local)
    terms = [divergence, cross_entropy] if loss.has_labels else [divergence]
    if call.reduction == "none":
        terms = [join_tokens(shards, each, tokens) for each in terms]
    else:
        terms = join_sums(shards, terms, weight_of(local) if call.reduction == "mean" else None)
    report = TokenTerms(*[join_tokens(shards, each, tokens) for each in report])
    return terms[0], terms[1] if loss.has_labels else None, report


def _on_shards(arguments: LossArguments) -> tuple[Any, ...]:
    call = LossCall.of(arguments)
    divergence, cross_entropy, _ = terms_on_shards(call, *line_up(call))
    return divergence, cross_entropy, None, None


def _terms(arguments: Any, saves: bool = True) -> tuple[Any, ...]:
    call = LossCall.of(arguments)
    return call.flat(call.forward(saves))


def _fake_terms(arguments: Any) -> tuple[Any, ...]:
    call = LossCall.of(arguments)
    return call.flat(call.fake())


_TERMS_RECORD = Operator(
    "logits_terms",
    TermsArguments,
    _terms,
    _fake_terms,
    results=rules.tensors(7),
    differentiable_results=2,
    save=_save,
    backward=rules.backward,
    tangent=lambda arguments, tangents: rules.tangent(LossCall.of(arguments), tangents),
    without_derivative=lambda arguments: _terms(arguments, saves=False),
    saves_operands=True,
)
_TERMS = register(_TERMS_RECORD)
_LOSS = register(  # the four losses that are parts need no more, and its shorter record is cheaper
    _TERMS_RECORD._replace(
        name="logits_loss",
        arguments=LossArguments,
        compute=lambda arguments: LossCall.of(arguments).forward(),
        fake=lambda arguments: LossCall.of(arguments).fake(),
        results=rules.tensors(4),
        shard=_on_shards,
        without_derivative=lambda arguments: LossCall.of(arguments).forward(False),
    )
)


def _present(loss: Loss, divergence: Any, cross_entropy: Any, *report: Any) -> tuple[Any, Any, TokenTerms]:
    """With None for the results that the loss lacks, where an operator may give empty tensors."""
    terms = TokenTerms(*report) if loss.reports else TokenTerms(None, None, None)
    if loss.has_labels:
        return divergence, cross_entropy, terms
    return divergence, None, terms._replace(cross_entropy=None)


def terms_of(call: LossCall, group: Any = None) -> tuple[Any, Any, TokenTerms]:
    """The divergence, the cross-entropy and the report, of plain tensors."""
    if group is None:
        divergence, cross_entropy, _, _, *report = _TERMS(call.as_arguments(TermsArguments))
        return _present(call.loss, divergence, cross_entropy, *report)
    if any([is_sharded(each) for each in call]):  # noqa: C419
        raise ValueError("group must be None with DTensors, whose placements say how they are sharded")
    return _present(call.loss, *loss_in_group(savable(call), group))


def accept_temperature(input: Any, temperature: Any) -> torch.Tensor | float:
    """A float, or a tensor beside `input`. A compiled graph must not hold a number, so it always gets a tensor."""
    if isinstance(temperature, (float, int)) and torch.compiler.is_compiling():
        if not COLDEST <= temperature <= HOTTEST:
            raise ValueError("temperature must be positive, from 1e-30 to 1e+30")
        return scalar_on(input.device, temperature)
    if isinstance(temperature, (float, int, Real)):
        return logits.check_temperature(temperature)
    if not isinstance(temperature, torch.Tensor):
        kind = type(temperature).__name__
        raise TypeError(f"temperature must be a real number or a tensor of rank 0, but is a {kind}")
    if temperature.ndim:
        raise ValueError(f"temperature must be a number or an array of rank 0, but has shape {(*temperature.shape,)}")
    return beside(input, temperature)


def from_logits(
    input: Any, target: Any, indices: Any, mask: Any, temperature: Any, reduction: str, loss: Loss, group: Any
) -> tuple[Any, Any]:
    """The divergence, and the cross-entropy if there are labels."""
    tail, ignore_index = loss.tail, loss.ignore_index
    check_tensor("input", input)
    check_tensor("target_logprobs" if tail else "target", target)
    if tail or ignore_index is not None:
        check_tensor("target_indices" if tail else "labels", indices)
    if mask is not None:
        check_tensor("mask", mask)
        mask = mask.detach() if mask.is_floating_point() else mask
    temperature = accept_temperature(input, temperature)
    tensor, number = (None, temperature) if isinstance(temperature, float) else (temperature, 1.0)
    arguments = LossArguments(
        input, target, tensor, indices, mask, number, reduction, fixed(loss.beta), tail, ignore_index, loss.vocab_size
    )
    if group is None:
        divergence, cross_entropy, _, _ = _LOSS(arguments)
    else:
        divergence, cross_entropy, _ = terms_of(LossCall.of(arguments), group)
    return divergence, None if ignore_index is None else cross_entropy


# The two operators that programs exported by version 0.1 name. No new call uses them.


class KlArguments(NamedTuple):
    input: torch.Tensor
    target: torch.Tensor
    mask: torch.Tensor | None
    reduction: str
    temperature: float

    @property
    def call(self) -> LossCall:
        return LossCall(self.input, self.target, None, self.mask, self.temperature, self.reduction, Loss())


class KlBackwardArguments(NamedTuple):
    grad_output: torch.Tensor
    input: torch.Tensor
    target: torch.Tensor
    saved: torch.Tensor
    temperature: float
    wants_input: bool
    wants_target: bool


def _kl_results(divergence: Any, cross_entropy: Any, numbers: Any, witness: Any) -> tuple[Any, Any]:
    return divergence, numbers


def _save_kl(arguments: KlArguments, results: Any) -> rules.Saved:
    _, numbers = results
    return rules.save(arguments.call, numbers, None)


def _compute_kl_backward(arguments: KlBackwardArguments) -> tuple[Any, Any]:
    by_input, by_target, _ = logits.backward(
        arguments.grad_output, None, arguments.input, arguments.target, None, arguments.temperature, arguments.saved,
        None, Loss(), (arguments.wants_input, arguments.wants_target, False),
    )  # fmt: skip
    return by_input, by_target


def _fake_kl_backward(arguments: KlBackwardArguments) -> tuple[Any, Any]:
    shape = torch.broadcast_shapes(arguments.input.shape, arguments.target.shape)
    by_input = arguments.input.new_empty(shape) if arguments.wants_input else None
    return by_input, arguments.target.new_empty(shape) if arguments.wants_target else None


register(
    Operator(
        "kl_div_from_logits",
        KlArguments,
        compute=lambda arguments: _kl_results(*arguments.call.forward()),
        fake=lambda arguments: _kl_results(*arguments.call.fake()),
        results=tuple[torch.Tensor, torch.Tensor],
        differentiable_results=1,
        save=_save_kl,
        backward=rules.backward,
    )
)
register(
    Operator(
        "kl_div_from_logits_backward",
        KlBackwardArguments,
        _compute_kl_backward,
        _fake_kl_backward,
        results=tuple[torch.Tensor, torch.Tensor],
    )
)
