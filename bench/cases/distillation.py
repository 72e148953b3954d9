"""The cases of the distillation losses, each with the student's gradient, as a trainer runs them.

As for KL divergence, an input is a block of distinct tokens, repeated. The loss is the mean over the tokens, and its
reference is the eager formula on one block in fp64.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import acl_cupy

from ..method.machine import Machine, require
from ..method.measuring import Case, Contenders, Job
from ..results import OURS
from .kl import BLOCK_TOKENS, TYPES, compiled

LOSSES = ("distillation_loss", "linear_distillation_loss", "js_div_from_logits", "kl_div_topk", "distillation_terms")
WHOLE, LINEAR, JS, TOP_K, LABELS = LOSSES
HALF_MASKED, TRL = "half masked", "TRL"
# Each loss, and whether half of its tokens are masked. Those with a target of their own come first.
STEPS = (
    *((name, masked) for name in (WHOLE, LINEAR) for masked in (False, True)),
    *((name, False) for name in LOSSES[2:]),
)
_BETA, _TEACHER_ENTRIES, _IGNORED = 0.5, 32, -100
_LIGER, _TRL = "liger_kernel.transformers", "trl.trainer.distillation_trainer"
_FP32_TOLERANCE = 1e-4
_LOGITS_HELD, _BYTES_PER_WEIGHT = 14, 44
Function = Callable[..., Any]


def eager_losses(functional: Any) -> dict[str, Function]:
    """As trainers write them. They import nothing, so that they compile whole."""
    kl = partial(functional.kl_div, reduction="batchmean", log_target=True)

    def js(input: Any, target: Any) -> Any:
        log_q, log_p = input.log_softmax(-1), target.log_softmax(-1)
        log_m = (log_p + math.log(_BETA)).logaddexp(log_q + math.log1p(-_BETA))
        return _BETA * kl(log_m, log_p) + (1 - _BETA) * kl(log_m, log_q)

    def top_k(input: Any, logprobs: Any, indices: Any) -> Any:
        return kl(input.log_softmax(-1).gather(-1, indices), logprobs)

    def with_labels(input: Any, target: Any, labels: Any) -> Any:
        log_q = input.log_softmax(-1)
        return kl(log_q, target.log_softmax(-1)) + functional.nll_loss(log_q, labels)

    def whole(input: Any, target: Any, labels: Any = None) -> Any:
        log_q, log_p = input.log_softmax(-1), target.log_softmax(-1)
        if labels is None:
            return kl(log_q, log_p)
        keep = labels != _IGNORED
        return (kl(log_q, log_p, reduction="none").sum(-1) * keep).sum() / keep.sum()

    def linear(hidden: Any, weight: Any, target_hidden: Any, target_weight: Any, labels: Any = None) -> Any:
        return whole(hidden @ weight.T, target_hidden @ target_weight.T, labels)

    return {WHOLE: whole, LINEAR: linear, JS: js, TOP_K: top_k, LABELS: with_labels}


def our_loss(name: str, is_half_masked: bool = False) -> Function:
    if name == JS:
        return partial(acl_cupy.js_div_from_logits, beta=_BETA)
    if name == TOP_K:
        return partial(acl_cupy.kl_div_topk, tail="drop")
    if name == LABELS:
        return lambda *operands: operator.add(*acl_cupy.distillation_terms(*operands))
    loss = getattr(require("acl_cupy.torch"), name)
    return (lambda *operands: loss(*operands[:-1], mask=operands[-1] != _IGNORED)) if is_half_masked else loss


def trls_loss(trainer: Any) -> Function:
    """The chunked loss of its DistillationTrainer, which always takes a mask."""

    def linear(hidden: Any, weight: Any, target_hidden: Any, target_weight: Any, labels: Any = None) -> Any:
        keep = hidden.new_ones(len(hidden)) if labels is None else labels != _IGNORED
        return trainer._chunked_divergence_loss(hidden, target_hidden, weight, target_weight, keep, beta=0.0)[0]

    return linear


def ligers_losses(liger: Any) -> dict[str, Function]:
    """For top-k, its KL gets the gathered entries. Its cross-entropy overwrites the logits, so it gets a copy."""
    kl, js = liger.LigerKLDIVLoss(reduction="batchmean", log_target=True), liger.LigerJSD(_BETA)
    cross_entropy, linear = liger.LigerCrossEntropyLoss(), liger.LigerFusedLinearJSD(jsd_beta=0.0)
    masked_kl = liger.LigerJSD(0.0)  # its KL takes no mask

    def whole(input: Any, target: Any, labels: Any = None) -> Any:
        log_q, log_p = input.log_softmax(-1), target.log_softmax(-1)
        return kl(log_q, log_p) if labels is None else masked_kl(log_q, log_p, labels)

    def with_labels(input: Any, target: Any, labels: Any) -> Any:
        return kl(input.log_softmax(-1), target.log_softmax(-1)) + cross_entropy(input.clone(), labels)

    return {
        WHOLE: whole,
        LINEAR: lambda hidden, weight, target, target_weight, labels=None: linear(
            hidden, weight, target, target_weight, labels
        ),
        JS: lambda input, target: js(input.log_softmax(-1), target.log_softmax(-1)),
        TOP_K: lambda input, logprobs, indices: kl(input.log_softmax(-1).gather(-1, indices), logprobs),
        LABELS: with_labels,
    }


class Argument(NamedTuple):
    block: Any
    is_per_token: bool = True  # and so repeated
    is_learnt: bool = False


class Distillation:
    """A student near its teacher. `shape` is the tokens, the vocabulary and the hidden width."""

    def __init__(
        self, machine: Machine, name: str, shape: tuple[int, int, int], type_name: str, is_half_masked: bool = False
    ) -> None:
        self.machine, self.name, self.shape, self.torch = machine, name, shape, machine.require_torch()
        self.dtype, self.repeats = np.dtype(TYPES[type_name][0]), shape[0] // math.gcd(shape[0], BLOCK_TOKENS)
        self.eager, self.is_half_masked = eager_losses(self.torch.nn.functional)[name], is_half_masked
        self._random = self.torch.Generator(machine.torch_device).manual_seed(3)

    def most_bytes(self) -> int:
        """An estimate of what eager PyTorch and the reference hold at once."""
        tokens, vocabulary, width = self.shape
        return vocabulary * (
            _LOGITS_HELD * tokens * self.dtype.itemsize + _BYTES_PER_WEIGHT * width * (self.name == LINEAR)
        )

    def _near_pair(self, rows: int, columns: int, scale: float) -> list[Any]:
        """The student's and the teacher's."""
        teacher, noise = self.torch.randn(2, rows, columns, generator=self._random, device=self._random.device)
        return [(scale * each).to(getattr(self.torch, self.dtype.name)) for each in (teacher + noise / 2, teacher)]

    @cached_property
    def operands(self) -> list[Argument]:
        tokens, (_, vocabulary, width) = self.shape[0] // self.repeats, self.shape
        labels = self.torch.zeros(tokens, dtype=self.torch.int64, device=self._random.device)
        labels[: tokens // 2] = _IGNORED  # as a prompt is
        masking = [Argument(labels)] if self.is_half_masked else []
        if self.name == LINEAR:
            hidden, weights = self._near_pair(tokens, width, 1), self._near_pair(vocabulary, width, 2 / width**0.5)
            student = Argument(hidden[0], is_learnt=True), Argument(weights[0], is_per_token=False, is_learnt=True)
            return [*student, Argument(hidden[1]), Argument(weights[1], is_per_token=False), *masking]
        input, target = self._near_pair(tokens, vocabulary, 2)
        if self.name == TOP_K:
            others = list(target.float().log_softmax(-1).topk(_TEACHER_ENTRIES))
        else:
            others = [target, target.argmax(-1)] if self.name == LABELS else [target]
        return [Argument(input, is_learnt=True), *map(Argument, others), *masking]

    @cached_property
    def tensors(self) -> list[Any]:
        return [
            (self.torch.cat([block] * self.repeats) if is_per_token else block.detach()).requires_grad_(is_learnt)
            for block, is_per_token, is_learnt in self.operands
        ]

    @cached_property
    def expected(self) -> list[Any]:
        """The loss, and the gradients for one block."""
        blocks = [
            block.detach().double().requires_grad_(is_learnt) if block.is_floating_point() else block
            for block, _, is_learnt in self.operands
        ]
        return [result.detach().float() for result in self._with_gradients(self.eager, blocks)]

    def _with_gradients(self, function: Function, tensors: list[Any]) -> list[Any]:
        loss = function(*tensors)
        return [loss, *self.torch.autograd.grad(loss, [tensor for tensor in tensors if tensor.requires_grad])]

    def error(self, results: list[Any]) -> float:
        """The largest difference over the largest expected magnitude, in the worst of the results."""
        errors = []
        for actual, expected in zip(results, self.expected, strict=True):
            repeats = actual.detach().reshape(-1, *expected.shape)
            for extreme in (repeats.amin(0), repeats.amax(0)):  # which bound every element
                errors.append(((extreme.float() * len(repeats) - expected).abs().max() / expected.abs().max()).item())
        return max(errors) if all(map(math.isfinite, errors)) else math.inf

    def job(self, function: Function) -> Job:
        return Job(partial(self._with_gradients, function, self.tensors), self.error)

    def cases(self) -> Iterator[Case]:
        learnt, given = ([t for t in self.tensors if t.requires_grad is wanted] for wanted in (True, False))
        gradients, read = sum(tensor.nbytes for tensor in learnt), sum(tensor.nbytes for tensor in given)
        # The backward pass of a loss that is not whole reads the logits again. Masked logits need no reading.
        readings = {WHOLE: 0.5 if self.is_half_masked else 1, LINEAR: 1}.get(self.name, 2)
        floor = gradients + int((gradients + read) * readings)
        tolerance = max(float(ml_dtypes.finfo(self.dtype).eps) * (1 + (self.name == LINEAR)), _FP32_TOLERANCE)
        contenders: Contenders = {
            OURS: lambda: self.job(our_loss(self.name, self.is_half_masked)),
            "PyTorch": partial(self.job, self.eager),
            "torch.compile": lambda: self.job(compiled(self.machine, self.eager)),
            "Liger-Kernel": lambda: self.job(ligers_losses(self.machine.require_cuda(_LIGER))[self.name]),
        }
        if self.name == LINEAR:
            contenders[TRL] = lambda: self.job(trls_loss(self.machine.require_cuda(_TRL)))
        yield Case(self.name, "call", self.shape[0] * self.shape[1], floor, gradients, tolerance, contenders)
