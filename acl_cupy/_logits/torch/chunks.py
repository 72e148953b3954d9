"""The distillation loss from hidden states, on plain tensors: a chunk of logits at a time, with its gradient."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..._core.torch.collectives import Group, gather
from ..._core.torch.records import SymInt
from .. import eager as logits
from ..eager import Loss
from .rules import LossCall, kept_tokens
from .shards import merged, states_of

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


class Trained(NamedTuple):
    """Something of each argument that can get a gradient."""

    hidden: Any
    weight: Any
    bias: Any
    temperature: Any


class LinearArguments(NamedTuple):
    hidden: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    temperature: torch.Tensor  # of rank 0
    target_hidden: torch.Tensor
    target_weight: torch.Tensor
    target_bias: torch.Tensor | None
    factors: torch.Tensor  # of the divergence and of the cross-entropy, in the logits' type
    labels: torch.Tensor | None
    mask: torch.Tensor | None
    bounds: torch.Tensor | None  # on a shard of the vocabulary
    group_names: str  # with spaces between them
    group_sizes: list[int]
    beta: float
    ignore_index: int | None
    softcap: float | None
    target_softcap: float | None
    dtype: torch.dtype  # in which the student is multiplied
    target_dtype: torch.dtype
    chunk_tokens: SymInt
    wants_hidden: bool
    wants_weight: bool
    wants_bias: bool
    wants_temperature: bool

    @property
    def trained(self) -> Trained:
        return Trained(self.hidden, self.weight, self.bias, self.temperature)

    @property
    def wants(self) -> Trained:
        return Trained(self.wants_hidden, self.wants_weight, self.wants_bias, self.wants_temperature)


def new_gradients(arguments: LinearArguments, make: Any) -> Trained:
    """None for one that is not wanted."""
    return Trained._make(
        make(of.shape, dtype=arguments.factors.dtype, device=of.device) if wanted else None
        for of, wanted in zip(arguments.trained, arguments.wants, strict=True)
    )


def summed_loss(arguments: LinearArguments) -> tuple[Any, ...]:
    """The sum over the tokens, and then its gradients."""
    real, tokens = arguments.factors.dtype, len(arguments.hidden)
    longest = min(tokens, arguments.chunk_tokens)
    loss = Loss(arguments.beta, None, arguments.ignore_index, None, arguments.softcap, arguments.target_softcap)
    groups = [Group(*each) for each in zip(arguments.group_names.split(), arguments.group_sizes, strict=True)]
    student = _Projector(Projection(arguments.hidden, arguments.weight, arguments.bias), arguments.dtype, real, longest)
    teacher_layer = Projection(arguments.target_hidden, arguments.target_weight, arguments.target_bias)
    teacher = _Projector(teacher_layer, arguments.target_dtype, real, longest)
    by_hidden, by_weight, by_bias, by_temperature = gradients = new_gradients(arguments, torch.zeros)
    sums, gain = arguments.factors.new_zeros(2, dtype=torch.float64), _gain(arguments, student.operand_type)
    of_divergence, of_cross_entropy = (arguments.factors if gain is None else arguments.factors * gain).unbind()
    for start in range(0, tokens, arguments.chunk_tokens):
        chunk = slice(start, start + arguments.chunk_tokens)
        hidden = student.hidden(chunk)
        labels, mask = (None if of is None else of[chunk] for of in (arguments.labels, arguments.mask))
        both = student.logits(hidden), teacher.logits(teacher.hidden(chunk))
        call = LossCall(*both, None, mask, arguments.temperature, "sum", loss, labels)
        *terms, saved = _forward(call, arguments.bounds, groups)
        for total, term in zip(sums, terms, strict=True):
            if term is not None:
                total.add_(term)
        if not any(arguments.wants):
            continue
        by_logits, _, chunk_by_temperature = logits.backward(
            of_divergence, None if labels is None else of_cross_entropy, *both, None, call.temperature, saved, None,
            loss, (True, False, arguments.wants_temperature), arguments.bounds, overwrite=True, labels=labels, mask=mask,
        )  # fmt: skip
        if by_temperature is not None:
            by_temperature += chunk_by_temperature
        if by_bias is not None:
            by_bias += by_logits.sum(0)
        if student.operand_type is not real:  # the teacher's logits are spent, and their memory takes the 16-bit copy
            spare = teacher.buffer.view(-1).view(student.operand_type)
            by_logits = spare[: by_logits.numel()].view_as(by_logits).copy_(by_logits)
        if by_hidden is not None:
            _multiply(by_logits, student.weight, by_hidden[chunk])
        if by_weight is not None:
            if labels is not None or mask is not None:  # a masked token's hidden state may be NaN
                hidden = hidden.where(kept_tokens(hidden, labels, mask, loss, len(hidden)).unsqueeze(-1), 0)
            _multiply(by_logits.T, hidden, by_weight, accumulate=True)
    for gradient in gradients:
        if gain is not None and gradient is not None:
            gradient /= gain
    return torch.where(arguments.factors == 0, 0, arguments.factors * sums).sum().to(real), *gradients


def _gain(arguments: LinearArguments, operand_type: torch.dtype) -> Any:
    """What the logits' gradient is multiplied by while it is in float16."""
    if operand_type is not torch.float16:
        return None
    slope = arguments.factors[0].abs() / arguments.temperature + arguments.factors[1].abs()
    return (_FLOAT16_GAIN / slope.clamp(min=1e-30)).to(arguments.factors.dtype)


def _forward(call: LossCall, bounds: Any, groups: Sequence[Group]) -> tuple[Any, ...]:
    """The divergence, the cross-entropy and the saved numbers."""
    if not groups:
        divergence, cross_entropy, saved, _ = call.forward()
        return divergence, cross_entropy, saved
    passes: list[Any] = []
    for _ in range(call.loss.exchanges):
        states, witness = states_of(call, bounds, *passes)
        passes.append(gather(states, groups))
    return merged(call, witness, *passes)
