"""`distillation_loss` in PyTorch's operations, and seeded calls that meet every pair of options."""

import itertools
import random

import torch

from acl_cupy import TopK
from acl_cupy.torch import distillation_loss

IGNORED = -100


def _logits(z, scale, cap):
    return cap * torch.tanh(z * scale / cap) if cap else z * scale


def _kl(p, q):
    return torch.where(p > 0, p * (p.where(p > 0, 1).log() - q.where(p > 0, 1).log()), 0).sum(-1)


def _top_k_vectors(teacher, q):
    p, q = teacher.logprobs.detach().double().exp(), q.gather(-1, teacher.indices)
    mass_p, mass_q = p.sum(-1, keepdim=True), q.sum(-1, keepdim=True)
    return {
        "drop": (p, q),
        "bucket": (torch.cat([p, 1 - mass_p], -1), torch.cat([q, 1 - mass_q], -1)),
        "renormalize": (torch.cat([p / mass_p, 0 * mass_p], -1), torch.cat([q, 1 - mass_q], -1)),
        "both": (p / mass_p, q / mass_q),
    }[teacher.tail]


def reference(input, target, labels=None, reduction="mean", *, beta=0, temperature=1, mask=None, **options):
    """The loss and the three terms, in float64."""
    size, get = options.get("vocab_size"), options.get
    x = _logits(input.double()[..., :size], get("scale", 1), get("softcap"))
    student = (x / temperature).softmax(-1)
    if isinstance(target, TopK):
        p, q = _top_k_vectors(target, student)
    else:
        t = _logits(target.detach().double()[..., :size], get("target_scale", 1), get("target_softcap"))
        p, q = (t / temperature).softmax(-1), student
    m = beta * p + (1 - beta) * q
    divergence = _kl(p, q) if beta == 0 else _kl(q, p) if beta == 1 else beta * _kl(p, m) + (1 - beta) * _kl(q, m)
    weights = torch.ones_like(divergence)
    if mask is not None:
        weights = weights * (mask.detach() if mask.is_floating_point() else mask != 0)
    values, cross_entropy = get("divergence_weight", 1) * divergence, None
    if labels is not None:
        weights = weights * (labels != get("ignore_index", IGNORED))
        cross_entropy = -x.log_softmax(-1).gather(-1, labels.clamp(min=0).unsqueeze(-1)).squeeze(-1)
        values = values + get("label_weight", 0) * cross_entropy
    values, entropy = values * weights, -(student * student.log()).sum(-1)
    terms = [None if of is None else of.detach() * (weights != 0) for of in (divergence, cross_entropy, entropy)]
    return values if reduction == "none" else values.sum() / (weights.sum() if reduction == "mean" else 1), terms


CHOICES = {
    "teacher": ["logits", "drop", "bucket", "renormalize", "both"],
    "beta": [0, 0.25, 1],
    "reduction": ["mean", "sum", "none"],
    "mask": [None, "integers", "weights"],
    "labels": [False, True],
    "scale": [1, 0.6],
    "softcap": [None, 2.0],
    "vocab_size": [None, 7],
    "temperature": ["number", "tensor"],
    "return_terms": [False, True],
}
EVERYTHING = {name: values[-1] for name, values in CHOICES.items()} | {"beta": 0.25, "reduction": "mean"}


def pairwise():
    """Few choices, in which each two values meet. The reverse KL from a renormalized teacher is infinite."""
    rng, chosen = random.Random(22), []
    pool = [{name: rng.choice(values) for name, values in CHOICES.items()} for _ in range(600)]
    pool = [each for each in pool if (each["teacher"], each["beta"]) != ("renormalize", 1)]
    pairs = [{*itertools.combinations(each.items(), 2)} for each in pool]
    unmet = set().union(*pairs)
    while unmet:
        best = max(range(len(pool)), key=lambda place: len(pairs[place] & unmet))
        chosen.append(pool[best])
        unmet -= pairs[best]
    return chosen


def name_of(choice):
    return "-".join(f"{value}" if isinstance(value, str) else f"{name}={value}" for name, value in choice.items())


def call_of(choice, shape=(2, 5, 9), dtype=torch.float64, device="cpu"):
    """The arguments of `distillation_loss`, by name. Every floating-point tensor requires a gradient."""
    generator, size, tokens = torch.Generator().manual_seed(3), choice["vocab_size"], shape[:-1]
    x, t = torch.randn(2, *shape, dtype=torch.float64, generator=generator)
    labels, places = torch.randint(7, tokens, generator=generator), torch.arange(x[..., 0].numel()).view(tokens)

    def leaf(tensor, dtype=dtype):
        return tensor.to(device, dtype, copy=True).requires_grad_()

    call = {name: choice[name] for name in ("beta", "reduction", "scale", "softcap", "vocab_size", "return_terms")}
    call |= {"input": leaf(x), "divergence_weight": 0.7, "temperature": 1.5}
    if choice["teacher"] == "logits":
        call |= {"target": leaf(t), "target_scale": 1 / choice["scale"], "target_softcap": choice["softcap"] and 3.0}
    else:
        logprobs, indices = t[..., :size].log_softmax(-1).topk(3)
        real = torch.promote_types(dtype, torch.float32)
        call["target"] = TopK(leaf(logprobs, real), indices.to(device), choice["teacher"])
    if choice["labels"]:
        call |= {"labels": labels.masked_fill(places == 2, IGNORED).to(device), "label_weight": 0.3}
    if choice["mask"]:  # the weights sum to less than 1, and the integers are not all 0 or 1
        call["mask"] = leaf(places % 4 / 64, torch.float32) if choice["mask"] == "weights" else (places % 4).to(device)
    if choice["temperature"] == "tensor":
        call["temperature"] = leaf(torch.tensor(1.5), torch.float64)
    return call


def leaves_of(call):
    return [each for each in (call["input"], call["temperature"]) if torch.is_tensor(each)]


def _outcome(call, loss, terms, is_final):
    final = loss if is_final and not loss.ndim else loss.sin().sum()
    return [loss, *[each for each in terms if each is not None], *torch.autograd.grad(final, leaves_of(call))]


def found(call, function=distillation_loss, is_final=True):
    """The loss, the terms and the gradients. Only a sum or a mean that `is_final` has an upstream gradient of 1."""
    result = function(**call)
    return _outcome(call, *(result if call["return_terms"] else (result, [])), is_final)


def expected(call, is_final=True):
    loss, terms = reference(**call)
    return _outcome(call, loss, terms if call["return_terms"] else [], is_final)
