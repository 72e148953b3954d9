"""`distillation_loss`: one visit to the logits where plain autograd runs, and otherwise the operators' two passes.

The visit's backward pass hands on memory that the forward pass filled. No operator may do that, so a compiler would
copy the gradient, which takes as long as the second pass and twice the memory.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ..._core.interop import torch_compat
from ..._core.torch.derivatives import autograd_node
from ..._core.torch.operands import real_type, scalar_on
from ..._core.torch.records import Gradients, Operator, Signature
from ..._core.torch.registry import check_tensor, is_sharded, may_write_out
from ..eager import TokenTerms
from ..step import Step, step, step_backward
from ..teachers import TopK
from . import rules
from .losses import VOCABULARY, accept_temperature, join_tokens, line_up, terms_of, terms_on_shards, weight_of
from .options import Options
from .rules import LossCall, divisor


def whole_loss(input: Any, target: Any, options: Options) -> Any:
    check_tensor("input", input)
    if not isinstance(target, (torch.Tensor, TopK)):
        raise TypeError(f"target must be a tensor of logits or an acl_cupy.TopK, but is a {type(target).__name__}")
    target, indices = (target.logprobs, target.indices) if isinstance(target, TopK) else (target, None)
    check_tensor("target", target)
    call = LossCall(
        input=input,
        target=target.detach(),
        indices=indices,
        mask=options.mask,
        temperature=accept_temperature(input, options.temperature),
        reduction=options.reduction,
        loss=options.loss._replace(reports=True) if options.return_terms else options.loss,
        labels=options.labels,
    )
    if options.group is None and _takes_one_visit(call):
        total, terms = _in_one_visit(call, options.factors)
    elif options.group is None and any([is_sharded(each) for each in call]):  # noqa: C419
        total, terms = _on_shards(call, options.factors)
    else:
        total, terms = _weighed(options.factors, *terms_of(call, options.group))
    return (total, terms) if options.return_terms else total


def _weighed(factors: tuple[float, float], divergence: Any, cross_entropy: Any, terms: TokenTerms) -> tuple[Any, Any]:
    total = _times(factors[0], divergence)
    return total if cross_entropy is None else total + _times(factors[1], cross_entropy), terms


def _times(factor: Any, term: Any) -> Any:
    """0 times anything is 0, and stays in the graph."""
    if not torch.compiler.is_compiling():
        return term * factor if factor else term.masked_fill(torch.ones_like(term, dtype=torch.bool), 0)
    factor = scalar_on(term.device, factor, term.dtype)
    if is_sharded(term):
        from torch.distributed.tensor import DTensor

        factor = DTensor.from_local(factor, term.device_mesh, run_check=False)
    return term.masked_fill(factor == 0, 0) * factor


def _on_shards(call: LossCall, factors: Any) -> tuple[Any, Any]:
    shards, local = line_up(call)
    if shards.groups(VOCABULARY) or not _takes_one_visit(local):
        return _weighed(factors, *terms_on_shards(call, shards, local))
    if call.reduction == "mean":  # dividing afterwards would make the upstream gradient other than 1
        weight = divisor(shards.join(weight_of(local), [None], [2]).to_local())
        factors = torch.stack([each / weight for each in factors]).to(real_type(call.input, call.target))
    total, terms = _in_one_visit(local, factors)
    tokens = call.tokens()
    return shards.join(total, [], []), TokenTerms(*[join_tokens(shards, each, tokens) for each in terms])


# One visit


class _StepArguments(NamedTuple):
    input: torch.Tensor
    temperature: torch.Tensor | None
    call: LossCall
    factors: Any  # as `step` takes them
    wants_input: bool
    wants_temperature: bool


class _Claim:
    """The first backward pass takes the gradient, and its receiver may change it. Any later one computes another."""

    __slots__ = ("is_taken",)

    def __init__(self) -> None:
        self.is_taken = False


class _Saved(NamedTuple):
    passes: rules.Saved
    factors: Any
    gradient: Any
    temperature_gradient: Any
    claim: _Claim


def _takes_one_visit(call: LossCall) -> bool:
    return call.reduction != "none" and may_write_out(*call)


def _in_one_visit(call: LossCall, factors: Any) -> tuple[Any, TokenTerms]:
    temperature = call.temperature if isinstance(call.temperature, torch.Tensor) else None
    wants = [each is not None and each.requires_grad and torch.is_grad_enabled() for each in (call.input, temperature)]
    arguments = _StepArguments(call.input, temperature, call, factors, *wants)
    found = Step(*(_STEP if any(wants) else _step)(arguments))
    return found.loss, TokenTerms(found.divergence, found.cross_entropy, found.entropy)


def _step(arguments: _StepArguments) -> tuple[Any, ...]:
    call = arguments.call
    found = step(
        call.input, call.target, call.indices, call.labels, call.mask, call.temperature, call.reduction, call.loss,
        arguments.factors, wants_gradient=arguments.wants_input, wants_temperature=arguments.wants_temperature,
        wants_terms=call.loss.reports,
    )  # fmt: skip
    return (*found,)


def _save(arguments: _StepArguments, results: Any) -> _Saved:
    found = Step(*results)
    passes = rules.save(arguments.call, found.saved, found.witness)
    return _Saved(passes, arguments.factors, found.gradient, found.temperature_gradient, _Claim())


def _backward(saved: _Saved, needs: Any, upstream: Any) -> Gradients:
    passes, call = saved.passes, saved.passes.call
    if torch.is_grad_enabled() or not (may_write_out(upstream, *call) and torch_compat.has_storage(upstream)):
        wants = rules.Wants(input=needs.input, target=False, temperature=needs.temperature)
        found = rules.backward(passes, wants, *[upstream * factor for factor in saved.factors])
        return {"input": found["input"], "temperature": found["temperature"]}
    by_input = by_temperature = None
    if needs.input:
        # With a version of its own, a change to it does not make autograd refuse the saved tensors next time.
        gradient, saved.claim.is_taken = None if saved.claim.is_taken else saved.gradient.data, True
        by_input = step_backward(
            upstream, gradient, call.input, call.target, call.indices, call.labels, call.temperature, passes.numbers,
            passes.witness, call.loss, saved.factors, may_be_rounded=passes.may_be_rounded(), mask=call.mask,
        )  # fmt: skip
    if needs.temperature:
        by_temperature = (saved.temperature_gradient * upstream).masked_fill_(upstream == 0, 0)
    return {"input": by_input, "temperature": by_temperature}


_STEP = autograd_node(
    _step,
    Operator(
        "distillation_loss", _StepArguments, _step, _step, differentiable_results=1, save=_save, backward=_backward
    ),
    Signature(schema="", tensors=2, has_lists=False),
    is_dispatched=False,
)
