"""The distillation loss from hidden states, on plain tensors: a chunk of logits at a time, with its gradient."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..._core.torch.collectives import Group, gather
from .. import eager as logits
from ..eager import Loss
from . import vocabulary_shards
from .logits_formulas import kept_tokens
from .logits_rules import LossCall

LOGITS_BYTES = 2**30  # the student's chunk and the teacher's together
_TOKEN_TILE = 128  # matrix products are fastest on multiples of their tile
_FLOAT16_GAIN = 128  # lifts a gradient out of float16's subnormal range, and leaves room for slopes of 500


def default_chunk_tokens(width: int, real: torch.dtype) -> int:
    most = max(1, LOGITS_BYTES // (2 * real.itemsize * max(width, 1)))
    return most if most < _TOKEN_TILE else most - most % _TOKEN_TILE


def _multiply(a: Any, b: Any, out: Any, *, accumulate: bool = False) -> Any:
    widening = {} if a.dtype is out.dtype else {"out_dtype": out.dtype}
    return torch.addmm(out, a, b, **widening, out=out) if accumulate else torch.mm(a, b, **widening, out=out)


@functools.cache
def _has_wide_products(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether PyTorch multiplies this 16-bit type into float32 results. Only a trial tells; a CPU cannot."""
    operand, out = torch.zeros(8, 8, dtype=dtype, device=device), torch.zeros(8, 8, dtype=torch.float32, device=device)
    try:
        _multiply(operand, operand, out, accumulate=True)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        if device.type == "cuda":
            message = f"linear_distillation_loss multiplies {dtype} in float32 on {device}, which is slower and copies"
            warnings.warn(f"{message} the weights. PyTorch's 16-bit product failed: {error}", RuntimeWarning, 1)
        return False
    return True


class Projection(NamedTuple):
    """A model's last layer, and its input as a matrix of tokens."""

    hidden: Any
    weight: Any
    bias: Any


class _Projector:
    """Makes logits of type `real` in one buffer. Its operands are rounded to `dtype`, and the logits are not."""

    def __init__(self, layer: Projection, dtype: torch.dtype, real: torch.dtype, tokens: int) -> None:
        is_native = dtype.itemsize == 2 and real is torch.float32 and _has_wide_products(layer.weight.device, dtype)
        self._layer, self._dtype, self.operand_type = layer, dtype, dtype if is_native else real
        self.weight = layer.weight.to(dtype).to(self.operand_type)
        self.buffer = self.weight.new_empty((tokens, len(self.weight)), dtype=real)

    def hidden(self, chunk: slice) -> Any:
        return self._layer.hidden[chunk].to(self._dtype).to(self.operand_type)

    def logits(self, hidden: Any) -> Any:
        product = _multiply(hidden, self.weight.T, self.buffer[: len(hidden)])
        return product if self._layer.bias is None else product.add_(self._layer.bias)


class LinearJob(NamedTuple):
    student: Projection
    teacher: Projection
    temperature: Any  # of rank 0
    factors: Any  # of the divergence and of the cross-entropy, in the logits' type
    labels: Any
    mask: Any
    bounds: Any  # on a shard of the vocabulary
    groups: Sequence[Group]
    loss: Loss
    types: Sequence[torch.dtype]  # in which the student and the teacher are multiplied
    chunk_tokens: int


def new_gradients(job: LinearJob, wants: Sequence[bool], make: Any) -> list[Any]:
    """Of the student's hidden states, weight and bias, and of the temperature; None for one not wanted."""
    return [
        make(of.shape, dtype=job.factors.dtype, device=of.device) if wanted else None
        for of, wanted in zip((*job.student, job.temperature), wants, strict=True)
    ]


def summed_loss(job: LinearJob, wants: Sequence[bool]) -> list[Any]:
    """The sum over the tokens, and then its gradients."""
    real, tokens = job.factors.dtype, len(job.student.hidden)
    student, teacher = (
        _Projector(layer, dtype, real, min(tokens, job.chunk_tokens))
        for layer, dtype in zip((job.student, job.teacher), job.types, strict=True)
    )
    by_hidden, by_weight, by_bias, by_temperature = gradients = new_gradients(job, wants, torch.zeros)
    sums, gain = job.factors.new_zeros(2, dtype=torch.float64), _gain(job, student.operand_type)
    upstream = (job.factors if gain is None else job.factors * gain).unbind()
    for start in range(0, tokens, job.chunk_tokens):
        chunk = slice(start, start + job.chunk_tokens)
        hidden, (labels, mask) = student.hidden(chunk), (None if of is None else of[chunk] for of in job[4:6])
        both = student.logits(hidden), teacher.logits(teacher.hidden(chunk))
        call = LossCall(*both, job.temperature, labels, mask, 1.0, "sum", job.loss)
        *terms, saved = _forward(call, job.bounds, job.groups)
        for total, term in zip(sums, terms, strict=True):
            if term is not None:
                total.add_(term)
        if not any(wants):
            continue
        by_logits, _, warming = logits.backward(
            upstream[0], None if labels is None else upstream[1], *both, labels, job.temperature, saved, None, job.loss,
            (True, False, wants[3]), job.bounds, overwrite=True,
        )  # fmt: skip
        if by_temperature is not None:
            by_temperature += warming
        if by_bias is not None:
            by_bias += by_logits.sum(0)
        if student.operand_type is not real:  # the teacher's logits are spent, and their memory takes the 16-bit copy
            spare = teacher.buffer.view(-1).view(student.operand_type)
            by_logits = spare[: by_logits.numel()].view_as(by_logits).copy_(by_logits)
        if by_hidden is not None:
            _multiply(by_logits, student.weight, by_hidden[chunk])
        if by_weight is not None:
            if labels is not None or mask is not None:  # a masked token's hidden state may be NaN
                hidden = hidden.where(kept_tokens(hidden, labels, mask, job.loss, len(hidden)).unsqueeze(-1), 0)
            _multiply(by_logits.T, hidden, by_weight, accumulate=True)
    for gradient in gradients:
        if gain is not None and gradient is not None:
            gradient /= gain
    return [torch.where(job.factors == 0, 0, job.factors * sums).sum().to(real), *gradients]


def _gain(job: LinearJob, operand_type: torch.dtype) -> Any:
    """What the logits' gradient is multiplied by while it is in float16."""
    if operand_type is not torch.float16:
        return None
    slope = job.factors[0].abs() / job.temperature + job.factors[1].abs()
    return (_FLOAT16_GAIN / slope.clamp(min=1e-30)).to(job.factors.dtype)


def _forward(call: LossCall, bounds: Any, groups: Sequence[Group]) -> tuple[Any, ...]:
    """The divergence, the cross-entropy and the saved numbers."""
    if not groups:
        return logits.forward(call.input, call.target, call.indices, call.mask, call.temperature, "sum", call.loss)[:3]
    passes: list[Any] = []
    for _ in range(call.loss.exchanges):
        states, witness = vocabulary_shards.states_of(call, bounds, *passes)
        passes.append(gather(states, groups))
    return vocabulary_shards.merged(call, witness, *passes)
