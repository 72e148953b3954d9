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
def top_k(x, logprobs, indices, tail, temperature=1, mask=None, beta=0):
    log_q = log_softmax(x, temperature)
    log_p = np.where(indices == -1, -np.inf, _wide(logprobs))
    earlier = np.tri(indices.shape[-1], k=-1, dtype=bool)
    own, other = log_p[..., :, None], log_p[..., None, :]
    beats = (indices[..., :, None] == indices[..., None, :]) & ((other > own) | ((other == own) & earlier))
    log_p = np.where(beats.any(-1), -np.inf, log_p)
    spread = (indices[..., None] == np.arange(x.shape[-1])) & (log_p[..., None] != -np.inf)  # from pairs to entries
    in_set, is_normalised = spread.any(-2), tail in ("renormalize", "both")
    if tail == "both":
        log_q = np.where(in_set, log_q - np.log(_total(np.where(in_set, np.exp(log_q), 0))), -np.inf)
    q, mass = np.exp(log_q), _total(np.exp(log_p))
    log_head = np.where(spread.any(-1), np.where(spread, log_q[..., None, :], 0).sum(-1), -np.inf)
    log_w, student_tail = log_p - np.log(mass) if is_normalised else log_p, _total(np.where(in_set, 0, q))
    bucket = np.maximum(1 - mass, 0) * (tail == "bucket")
    tokens, of_q, of_w = _pair_terms(log_w, log_head, beta)
    of_tail = (
        _pair_terms(np.log(bucket), np.log(student_tail), beta) if tail in ("bucket", "renormalize") else (0, 0, 0)
    )
    by_log_q = np.where(in_set, (spread * of_q[..., None]).sum(-2), _weighted(q, of_tail[1] / student_tail))
    offset = _total(of_w) if is_normalised else np.where(bucket > 0, of_tail[2] / bucket, 0)
    d_input = (by_log_q - q * _total(by_log_q)) / temperature
    return _masked(mask, _total(tokens) + of_tail[0], d_input, of_w - _weighted(np.exp(log_w), offset))


def _pair_terms(log_p, log_q, beta):
    """Each entry's term of the divergence between two vectors, and its derivatives by log q and by log p."""
    p, q, beta = np.exp(log_p), np.exp(log_q), np.longdouble(beta)
    if beta == 0:
        return _weighted(p, log_p - log_q), -p, _weighted(p, log_p - log_q + 1)
    if beta == 1:
        return _weighted(q, log_q - log_p), _weighted(q, log_q - log_p + 1), -q
    log_m = np.log(beta * p + (1 - beta) * q)
    of_q, of_p = (1 - beta) * _weighted(q, log_q - log_m), beta * _weighted(p, log_p - log_m)
    return of_q + of_p, of_q, of_p


def best(t, k, temperature=1, dtype="f4"):
    """A top-k teacher."""
    log_p = log_softmax(t, temperature)
    indices = np.argsort(-log_p)[..., :k].copy()
    return np.take_along_axis(log_p, indices, -1).astype("f8").astype(dtype), indices
