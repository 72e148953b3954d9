"""Calls of `linear_distillation_loss` that are made from those of `whole_losses`, and what they should give."""

import torch

from acl_cupy.torch import linear_distillation_loss
from tests.logits.whole_losses import EVERYTHING, call_of, reference

TRAINED = "hidden", "weight", "bias", "temperature"


def linear_call(teacher="hidden", device="cpu", **choice):
    """Every option is on unless `choice` says otherwise. With a `vocab_size`, the teacher's head is the narrower."""
    choice = {**EVERYTHING, **choice, "teacher": "logits" if teacher == "hidden" else teacher}
    call, generator = call_of(choice, device=device), torch.Generator().manual_seed(4)
    *tokens, width = call.pop("input").shape

    def leaf(*shape):
        return torch.randn(shape, dtype=torch.float64, generator=generator).to(device).requires_grad_()

    call |= {"hidden": leaf(*tokens, 3), "weight": leaf(width, 3), "bias": leaf(width), "chunk_tokens": 4}
    call["target_hidden"] = call.pop("target")
    if teacher == "hidden":
        width -= choice["vocab_size"] is not None
        call |= {"target_hidden": leaf(*tokens, 4), "target_weight": leaf(width, 4), "target_bias": leaf(width)}
    return call


def from_whole_logits(hidden, weight, bias, target_hidden, target_weight=None, target_bias=0, **options):
    target = target_hidden if target_weight is None else target_hidden @ target_weight.T + target_bias
    loss, terms = reference(hidden @ weight.T + bias, target, **options)
    return (loss, terms) if options["return_terms"] else loss


def outcome(call, function=linear_distillation_loss):
    """The loss, the terms, and the gradients for upstreams of either sign."""
    result = function(**call)
    loss, terms = result if call["return_terms"] else (result, [])
    leaves = [call[name] for name in TRAINED if torch.is_tensor(call[name])]
    return [loss, *[each for each in terms if each is not None], *torch.autograd.grad((99 * loss).sin().sum(), leaves)]
