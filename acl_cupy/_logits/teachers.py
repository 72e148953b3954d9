"""A teacher of which only the largest log-probabilities are known."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple


class TopK(NamedTuple):
    """A top-k teacher for `acl_cupy.torch.distillation_loss` and `linear_distillation_loss`.

    The fields are `kl_div_topk`'s `target_logprobs`, `target_indices` and `tail`.
    """

    logprobs: Any
    indices: Any
    tail: Literal["drop", "bucket", "renormalize", "both"]
