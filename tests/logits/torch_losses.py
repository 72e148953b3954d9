"""Each loss from logits beside its definition in PyTorch's operations, for logits that are finite."""

import math

import torch

import acl_cupy

IGNORED = -100


def divergence(x, t, beta=0, temperature=1):
    log_q, log_p = (x / temperature).log_softmax(-1), (t / temperature).log_softmax(-1)
    p, q = log_p.exp(), log_q.exp()
    if beta in (0, 1):
        return ((q if beta else -p) * (log_q - log_p)).sum(-1)
    log_m = (beta * p + (1 - beta) * q).log()
    return (beta * p * (log_p - log_m) + (1 - beta) * q * (log_q - log_m)).sum(-1)


def top_k(x, logprobs, indices, tail, temperature=1, beta=0):
    def terms(p, q):
        if beta in (0, 1):
            return ((q if beta else -p) * (q / p).log()).sum(-1)
        m = beta * p + (1 - beta) * q
        return (beta * p * (p / m).log() + (1 - beta) * q * (q / m).log()).sum(-1)

    q, p = (x / temperature).softmax(-1).gather(-1, indices), logprobs.exp()
    mass_q, mass_p = q.sum(-1, keepdim=True), p.sum(-1, keepdim=True)
    if tail == "both":
        return terms(p / mass_p, q / mass_q)
    if tail == "renormalize":
        return terms(p / mass_p, q) - (1 - beta) * math.log1p(-beta) * (1 - q.sum(-1))
    return terms(p, q) + (terms(1 - mass_p, 1 - mass_q) if tail == "bucket" else 0)


def cross_entropy(x, labels):
    return -x.log_softmax(-1).gather(-1, labels.clamp(min=0).unsqueeze(-1)).squeeze(-1)


def reduce(values, kept, reduction):
    values = values * kept
    return values if reduction == "none" else values.sum() / (kept.sum().clamp(min=1) if reduction == "mean" else 1)


class Case:
    """One loss on seeded float64 operands. `teacher` and `indices` are as that loss takes them."""

    def __init__(self, name, shape=(2, 3, 7), device="cpu", gap=1.0, vocab_size=None):
        generator = torch.Generator().manual_seed(1)
        student, noise = torch.randn(2, *shape, dtype=torch.float64, generator=generator)
        teacher, indices, width = student + gap * noise, None, vocab_size or shape[-1]
        name, _, divergence_name = name.partition(" ")  # a tail may be followed by "js" or "reverse"
        self.name, self.vocab_size, self.is_top_k = name, vocab_size, name in ("drop", "bucket", "renormalize", "both")
        self.beta = {"js": 0.25, "js_terms": 0.25, "reverse": 1}.get(divergence_name or name, 0)
        if self.is_top_k:
            teacher, indices = teacher[..., :width].log_softmax(-1).topk(2)
        elif "terms" in name:
            indices = torch.randint(width, shape[:-1], generator=generator)
            indices.view(-1)[-1] = IGNORED
        mask = (torch.arange(student[..., 0].numel()) % 4 != 1).view(shape[:-1]).int()
        self.student, self.teacher, self.mask = student.to(device), teacher.to(device), mask.to(device)
        self.indices = None if indices is None else indices.to(device)
        self.temperature = torch.tensor(1.5, dtype=torch.float64, device=device)

    def leaves(self):
        return [each.clone().requires_grad_() for each in (self.student, self.teacher, self.temperature)]

    def ours(self, x, t, temperature, reduction="mean", **given):
        indices = given.pop("indices", self.indices)
        options = {"temperature": temperature, "mask": self.mask, "vocab_size": self.vocab_size, **given}
        if self.is_top_k:
            return acl_cupy.kl_div_topk(x, t, indices, reduction, tail=self.name, beta=self.beta, **options)
        if self.name == "kl":
            return acl_cupy.kl_div_from_logits(x, t, reduction, **options)
        if indices is None:
            return acl_cupy.js_div_from_logits(x, t, reduction, beta=self.beta, **options)
        terms = acl_cupy.distillation_terms(x, t, indices, reduction, beta=self.beta, **options)
        return terms.divergence + 0.5 * terms.cross_entropy

    def theirs(self, x, t, temperature, reduction="mean"):
        x, kept = x[..., : self.vocab_size], self.mask != 0
        if self.is_top_k:
            return reduce(top_k(x, t, self.indices, self.name, temperature, self.beta), kept, reduction)
        values = divergence(x, t[..., : self.vocab_size], self.beta, temperature)
        if self.indices is None:
            return reduce(values, kept, reduction)
        return reduce(values + 0.5 * cross_entropy(x, self.indices), kept & (self.indices != IGNORED), reduction)


def linear_loss(hidden, weight, target_hidden, target_weight, labels=None, reduction="mean", **options):
    def logits(hidden, weight, prefix):
        z, cap = hidden @ weight.T + options.get(f"{prefix}bias", 0), options.get(f"{prefix}softcap")
        return cap * torch.tanh(z / cap) if cap else z

    x, t = logits(hidden, weight, ""), logits(target_hidden, target_weight, "target_").detach()
    values = options.get("divergence_weight", 1) * divergence(
        x, t, options.get("beta", 0), options.get("temperature", 1)
    )
    kept = options.get("mask", torch.ones_like(values)) != 0
    if labels is not None:
        values, kept = values + options.get("label_weight", 0) * cross_entropy(x, labels), kept & (labels != IGNORED)
    return reduce(values, kept, reduction)


def linear_operands(tokens=(2, 5), width=7, dtype=torch.float64, device="cpu"):
    """Hidden states and weight of the student and of the teacher, the student's bias, and labels."""
    generator = torch.Generator().manual_seed(2)
    shapes = (*tokens, 3), (width, 3), (*tokens, 4), (width, 4), (width,)
    labels = torch.randint(width, tokens, generator=generator)
    labels.view(-1)[1] = IGNORED
    reals = [torch.randn(shape, dtype=torch.float64, generator=generator).to(device, dtype) for shape in shapes]
    return *reals, labels.to(device)


def with_gradients(result, leaves):
    """The result, and the gradients of a weighted sum of it."""
    return result, *torch.autograd.grad(result.sin().sum(), leaves)
