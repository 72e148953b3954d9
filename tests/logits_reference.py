"""KL divergence from logits, and its gradients, in extended precision."""

from typing import NamedTuple

import numpy as np


class Expected(NamedTuple):
    tokens: np.ndarray
    d_input: np.ndarray  # of each token's own divergence
    d_target: np.ndarray


def _log_softmax(logits, temperature):
    logits = np.asarray(logits).astype("f8").astype(np.longdouble)
    shifted = (logits - logits.max(-1, keepdims=True)) / temperature
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def from_logits(x, t, temperature=1, mask=None):
    with np.errstate(all="ignore"):
        log_q, log_p = np.broadcast_arrays(_log_softmax(x, temperature), _log_softmax(t, temperature))
        p, q = np.exp(log_p), np.exp(log_q)
        tokens = np.where(p == 0, 0, p * (log_p - log_q)).sum(-1)
        d_target = np.where(p == 0, 0, p * (log_p - log_q - tokens[..., None]))
    live = np.broadcast_to(True if mask is None else mask, tokens.shape)
    gradients = (np.where(live[..., None], slopes / temperature, 0).astype("f8") for slopes in (q - p, d_target))
    return Expected(np.where(live, tokens, 0).astype("f8"), *gradients)
