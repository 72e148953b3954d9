"""The losses from logits in PyTorch's operations. Only second and forward-mode derivatives are taken from these."""

from __future__ import annotations

import math
from typing import Any

import torch

from ..._core.torch.operands import real_type
from ..eager import Loss

_ABSENT = -1e30  # for -inf: its probability is 0 too, and no derivative becomes 0 times infinity


def kept_tokens(like: Any, indices: Any, mask: Any, loss: Loss, tokens: Any) -> Any:
    """Which tokens count, as booleans of that shape."""
    kept = like.new_ones(tokens, dtype=torch.bool)
    kept = kept if mask is None else kept & (mask != 0)
    return kept & (indices.long() != loss.ignore_index) if loss.ignore_index is not None else kept


def terms(
    loss: Loss, reduction: str, indices: Any, kept: Any, count: Any, input: Any, target: Any, temperature: Any
) -> list[Any]:
    """The divergence and, with labels, the cross-entropy. A mean is divided by `count`."""
    real, hidden = real_type(input, target), ~kept.unsqueeze(-1)
    x, t = (torch.where(hidden, 0, each.to(real)) for each in (input, target))
    log_q = _log_softmax(x[..., : loss.vocab_size], temperature)
    if loss.tail:
        results = [_from_top_k(log_q, t, indices.long().expand(t.shape), loss.tail)]
    else:
        results = [_divergence(_log_softmax(t[..., : loss.vocab_size], temperature), log_q, loss.beta)]
    if loss.has_labels:
        labels = indices.long().expand(kept.shape).clamp(0, log_q.shape[-1] - 1).unsqueeze(-1)
        results.append(-_log_softmax(x[..., : loss.vocab_size], 1).gather(-1, labels).squeeze(-1))
    results = [torch.where(kept, each, 0) for each in results]
    return results if reduction == "none" else [each.sum() / (count if reduction == "mean" else 1) for each in results]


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


def _from_top_k(log_q: Any, logprobs: Any, indices: Any, tail: str) -> Any:
    is_padding, width = (indices == -1) | (logprobs <= _ABSENT) | _is_outranked(logprobs, indices), log_q.shape[-1]
    places, log_p = indices.clamp(0, width - 1), logprobs.masked_fill(is_padding, _ABSENT)
    if tail == "renormalize":
        log_p = log_p.log_softmax(-1).masked_fill(is_padding, _ABSENT)
    head = _kl(log_p, log_q.gather(-1, places))
    if tail != "bucket":
        return head
    is_head = torch.zeros_like(log_q).scatter_add(-1, places, (~is_padding).to(log_q.dtype)) > 0
    log_rest, rest = log_q.masked_fill(is_head, _ABSENT).logsumexp(-1), 1 - log_p.exp().sum(-1)
    has_rest = (rest > 0) & (log_rest > _ABSENT)
    rest = torch.where(has_rest, rest, 1)
    return head + torch.where(has_rest, rest * (rest.log() - log_rest), 0)
