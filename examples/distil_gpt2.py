"""Distils gpt2 into distilgpt2 for a few steps with each loss, beside the same loss in float64 PyTorch.

It needs PyTorch and transformers, and downloads both models from Hugging Face (about 900 MB).
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import acl_cupy
import acl_cupy.torch

TEXT = (
    "The ferry left the harbour a little after six, while the fog still lay on the water. Most of the passengers "
    "stayed below with their coffee."
)
STEPS, TEMPERATURE, BETA, TOP, IGNORED = 4, 2.0, 0.5, 32, -100


class Head(NamedTuple):
    """A model's last hidden states, and the layer that makes logits of them."""

    hidden: torch.Tensor
    weight: torch.Tensor

    def logits(self) -> torch.Tensor:
        return self.hidden @ self.weight.T


Loss = Callable[[Head, Head, torch.Tensor], torch.Tensor]


def ours(kind: str, student: Head, teacher: Head, labels: torch.Tensor) -> torch.Tensor:
    options: dict[str, Any] = {"temperature": TEMPERATURE, "mask": labels != IGNORED}
    if kind == "hidden states":
        return acl_cupy.torch.linear_distillation_loss(*student, *teacher, labels, beta=BETA, label_weight=1, **options)
    x, t = student.logits(), teacher.logits()
    if kind == "KL":
        return acl_cupy.kl_div_from_logits(x, t, **options)
    if kind == "Jensen-Shannon":
        return acl_cupy.js_div_from_logits(x, t, beta=BETA, **options)
    if kind == "labels":
        divergence, cross_entropy = acl_cupy.distillation_terms(x, t, labels, **options)
        return divergence + cross_entropy
    options["tail"] = kind
    return acl_cupy.kl_div_topk(x, *top_of(t), **options)


def top_of(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """What a teacher on a server would send."""
    return (logits / TEMPERATURE).log_softmax(-1).topk(TOP)


def kl(p: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    return (p * (p / q).log()).sum(-1).mean()


def exact(kind: str, student: Head, teacher: Head, labels: torch.Tensor) -> torch.Tensor:
    kept = labels != IGNORED
    x, t = student.logits()[kept].double(), teacher.logits()[kept]
    q, p = (x / TEMPERATURE).softmax(-1), (t.double() / TEMPERATURE).softmax(-1)
    if kind in ("drop", "bucket", "renormalize"):
        logprobs, indices = top_of(t)
        p, q = logprobs.double().exp(), q.gather(-1, indices)
        p_mass, q_mass = p.sum(-1, keepdim=True), q.sum(-1, keepdim=True)
        return (
            kl(p / p_mass, q) if kind == "renormalize" else kl(p, q) + (kind == "bucket") * kl(1 - p_mass, 1 - q_mass)
        )
    mixture = BETA * p + (1 - BETA) * q
    divergence = kl(p, q) if kind in ("KL", "labels") else BETA * kl(p, mixture) + (1 - BETA) * kl(q, mixture)
    return divergence + (kind in ("labels", "hidden states")) * torch.nn.functional.cross_entropy(x, labels[kept])


def head_of(model: Any, tokens: torch.Tensor) -> Head:
    return Head(model.transformer(tokens).last_hidden_state, model.lm_head.weight)


def distil(loss_of: Loss, student: Any, teacher: Head, tokens: torch.Tensor) -> list[float]:
    # The labels are shifted, and not the logits: the gradient of a slice is a second copy of them.
    labels = torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=IGNORED)
    optimizer, curve = torch.optim.SGD(student.parameters(), lr=1e-3), []
    for _ in range(STEPS):
        loss = loss_of(head_of(student, tokens), teacher, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        curve.append(loss.item())
    return curve


def main() -> None:
    names = "distilbert/distilgpt2", "openai-community/gpt2"
    student, teacher = (AutoModelForCausalLM.from_pretrained(name).eval() for name in names)
    tokens = AutoTokenizer.from_pretrained(names[1])(TEXT, return_tensors="pt").input_ids
    taught = head_of(teacher.requires_grad_(False), tokens)
    print(f"{'':16}{'first step':>12}{'last step':>12}   largest relative difference from float64")
    for kind in ("KL", "Jensen-Shannon", "drop", "bucket", "renormalize", "labels", "hidden states"):
        mine, theirs = (distil(partial(loss, kind), copy.deepcopy(student), taught, tokens) for loss in (ours, exact))
        difference = max(abs(a / b - 1) for a, b in zip(mine, theirs, strict=True))
        print(f"{kind:16}{mine[0]:12.5f}{mine[-1]:12.5f}   {difference:.1e}", flush=True)


if __name__ == "__main__":
    main()
