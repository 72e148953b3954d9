"""What the two whole losses share: their options, checked in one place, and the terms that they report."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any, NamedTuple

import torch

from ..._core.checks import check_choice
from ..._core.torch.operands import fixed
from ..._core.torch.registry import check_tensor
from ..checks import check_beta, check_ignore_index, check_vocab_size
from ..eager import TAILS, Loss, TokenTerms
from ..teachers import TopK

__all__ = ["Options", "TokenTerms", "check_options"]


class Options(NamedTuple):
    loss: Loss  # its numbers are constants of a compiled graph
    reduction: str
    labels: Any
    mask: Any
    temperature: Any  # as given, for `accept_temperature`
    factors: tuple[float, float]  # of the divergence and the cross-entropy; they may be inputs of a compiled graph
    group: Any
    return_terms: bool


def check_options(
    teacher: Any,
    labels: Any,
    reduction: str,
    *,
    beta: float,
    temperature: Any,
    mask: Any,
    ignore_index: int,
    divergence_weight: float,
    label_weight: float,
    scale: float,
    target_scale: float,
    softcap: float | None,
    target_softcap: float | None,
    vocab_size: int | None,
    group: Any,
    return_terms: bool,
) -> Options:
    """Checks all but the shapes. Of the `teacher`, it looks only at a `TopK`."""
    check_choice("reduction", reduction, ("none", "mean", "sum"))
    factors = _number("divergence_weight", divergence_weight), _number("label_weight", label_weight)
    if labels is None and label_weight != 0:
        raise ValueError("labels must be given when label_weight is not 0")
    if labels is not None:
        _check_integers("labels", labels)
    if mask is not None:
        check_tensor("mask", mask)
        if mask.is_complex():
            raise TypeError(f"mask must hold booleans, integers or real weights, but holds {mask.dtype}")
        mask = mask.detach() if mask.is_floating_point() else mask
    if not isinstance(return_terms, bool):
        raise TypeError(f"return_terms must be True or False, but is a {type(return_terms).__name__}")
    ignored = check_ignore_index(ignore_index)
    loss = Loss(
        beta=fixed(check_beta(beta)),
        tail=_check_top_k(teacher) if isinstance(teacher, TopK) else None,
        ignore_index=None if labels is None else ignored,
        vocab_size=check_vocab_size(vocab_size),
        softcap=None if softcap is None else _positive("softcap", softcap, ", or None"),
        target_softcap=None if target_softcap is None else _positive("target_softcap", target_softcap, ", or None"),
        scale=_positive("scale", scale),
        target_scale=_positive("target_scale", target_scale),
    )
    if loss.tail and (loss.target_scale != 1 or loss.target_softcap is not None):
        raise ValueError(
            "target_scale and target_softcap act on a teacher's logits, and a TopK has log-probabilities; leave them "
            "out, and apply them before taking the top k"
        )
    return Options(loss, reduction, labels, mask, temperature, factors, group, return_terms)


def _check_top_k(teacher: TopK) -> str:
    check_choice("a TopK's tail", teacher.tail, TAILS)
    check_tensor("a TopK's logprobs", teacher.logprobs)
    _check_integers("a TopK's indices", teacher.indices)
    if teacher.indices.shape != teacher.logprobs.shape:
        raise ValueError(
            f"a TopK's indices must have the shape of its logprobs, {(*teacher.logprobs.shape,)}, but have shape "
            f"{(*teacher.indices.shape,)}"
        )
    return teacher.tail


def _check_integers(name: str, tensor: Any) -> None:
    check_tensor(name, tensor)
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool:
        raise TypeError(f"{name} must hold integers, but holds {tensor.dtype}")


def _number(name: str, value: float) -> float:
    if not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a real number, but is a {type(value).__name__}")
    return value if isinstance(value, (float, int)) else float(value)


def _positive(name: str, value: float, otherwise: str = "") -> float:
    if not 0 < _number(name, value) < math.inf:
        raise ValueError(f"{name} must be positive and finite{otherwise}, but is {value}")
    return fixed(float(value))
