"""The losses from logits, and their gradients, from their definitions and in extended precision."""

from typing import NamedTuple

import numpy as np


class Expected(NamedTuple):
    tokens: np.ndarray
    d_input: np.ndarray  # of each token's own term
    d_target: np.ndarray


def _wide(array):
    return np.asarray(array).astype("f8").astype(np.longdouble)


def log_softmax(logits, temperature=1):
    logits = _wide(logits)
    shifted = (logits - logits.max(-1, keepdims=True)) / temperature
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _weighted(weights, values):
    return np.where(weights == 0, 0, weights * values)


def _total(terms):
    return terms.sum(-1, keepdims=True)


def _masked(mask, tokens, *gradients):
    live = np.broadcast_to(True if mask is None else mask != 0, tokens.shape[:-1])
    gradients = (np.where(live[..., None], slopes, 0).astype("f8") for slopes in gradients)
    return Expected(np.where(live, tokens[..., 0], 0).astype("f8"), *gradients)


@np.errstate(all="ignore")
def from_logits(x, t, temperature=1, mask=None, beta=0):
    if beta == 1:
        tokens, d_target, d_input = from_logits(t, x, temperature, mask)
        return Expected(tokens, d_input, d_target)
    log_q, log_p = np.broadcast_arrays(log_softmax(x, temperature), log_softmax(t, temperature))
    p, q = np.exp(log_p), np.exp(log_q)
    if beta == 0:
        tokens = _total(_weighted(p, log_p - log_q))
        return _masked(mask, tokens, (q - p) / temperature, _weighted(p, log_p - log_q - tokens) / temperature)
    beta = np.longdouble(beta)
    log_m = np.log(beta * p + (1 - beta) * q)
    of_p, of_q = _total(_weighted(p, log_p - log_m)), _total(_weighted(q, log_q - log_m))
    d_input, d_target = (1 - beta) * _weighted(q, log_q - log_m - of_q), beta * _weighted(p, log_p - log_m - of_p)
    return _masked(mask, beta * of_p + (1 - beta) * of_q, d_input / temperature, d_target / temperature)


@np.errstate(all="ignore")
def cross_entropy(x, labels, mask=None):
    log_q = log_softmax(x)
    is_label = np.arange(x.shape[-1]) == np.asarray(labels)[..., None]
    q = np.exp(log_q)
    missed = _total(np.where(is_label, 0, q))
    tokens = np.where(missed < 0.5, -np.log1p(-missed), -_total(np.where(is_label, log_q, 0)))
    return _masked(mask, tokens, np.where(is_label, -missed, q), np.zeros_like(q))


@np.errstate(all="ignore")
def top_k(x, logprobs, indices, tail, temperature=1, mask=None):
    log_q = log_softmax(x, temperature)
    log_p = np.where(indices == -1, -np.inf, _wide(logprobs))
    earlier = np.tri(indices.shape[-1], k=-1, dtype=bool)
    own, other = log_p[..., :, None], log_p[..., None, :]
    beats = (indices[..., :, None] == indices[..., None, :]) & ((other > own) | ((other == own) & earlier))
    log_p = np.where(beats.any(-1), -np.inf, log_p)
    spread = (indices[..., None] == np.arange(x.shape[-1])) & (log_p[..., None] != -np.inf)  # from pairs to entries
    in_set, q, mass = spread.any(-2), np.exp(log_q), _total(np.exp(log_p))
    log_w = log_p - np.log(mass) if tail == "renormalize" else log_p
    w, log_ratio = np.exp(log_w), log_w - np.where(spread, log_q[..., None, :], 0).sum(-1)
    bucket = np.maximum(1 - mass, 0) * (tail == "bucket")
    student_tail = _total(np.where(in_set, 0, q))
    tokens = _total(_weighted(w, log_ratio)) + _weighted(bucket, np.log(bucket / student_tail))
    targets = np.where(in_set, (spread * w[..., None]).sum(-2), _weighted(bucket, q / student_tail))
    offset = tokens if tail == "renormalize" else np.where(bucket > 0, np.log(bucket / student_tail), -1)
    return _masked(mask, tokens, ((_total(w) + bucket) * q - targets) / temperature, _weighted(w, log_ratio - offset))


def best(t, k, temperature=1, dtype="f4"):
    """A top-k teacher."""
    log_p = log_softmax(t, temperature)
    indices = np.argsort(-log_p)[..., :k].copy()
    return np.take_along_axis(log_p, indices, -1).astype("f8").astype(dtype), indices
