"""The distillation loss from hidden states, on plain tensors: a chunk of logits at a time, with its gradient."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ..._core.interop import context_for
from ..._core.torch.collectives import Group, gather
from ..._core.torch.operands import real_type, scalar_on
from ..._core.torch.records import SymInt
from .. import eager as logits
from ..eager import Loss, TokenTerms
from ..step import Step, step
from .rules import LossCall, divisor, kept_tokens, total_weight
from .shards import merged, states_of

LOGITS_BYTES = 2**30  # the student's chunk and the teacher's together
# A chunk's product reads and writes the weight's gradient: 8 bytes for 2 operations a token. Tensor cores do up to 300
# operations in a byte's time, so memory bounds a chunk of under 1,200 tokens.
LONG_CHUNK = 2048
_LONG_CHUNK_BYTES = 2**32  # the most that such a chunk's logits may take
_TOKEN_TILE = 128  # matrix products are fastest on multiples of their tile
_FLOAT16_GAIN = 128  # lifts a gradient out of float16's subnormal range, and leaves room for slopes of 500


def default_chunk_tokens(width: int, real: torch.dtype) -> int:
    per_token = 2 * real.itemsize * max(width, 1)
    most = max(1, LOGITS_BYTES // per_token, min(LONG_CHUNK, _LONG_CHUNK_BYTES // per_token))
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


class _Head:
    """Makes logits of type `real` in one buffer. Its operands are rounded to `dtype`, and the logits are not."""

    def __init__(self, weight: Any, bias: Any, dtype: torch.dtype, real: torch.dtype, tokens: int) -> None:
        is_native = dtype.itemsize == 2 and real is torch.float32 and _has_wide_products(weight.device, dtype)
        self._bias, self._dtype, self.operand_type = bias, dtype, dtype if is_native else real
        self.weight = self.operand(weight)
        self._buffer = weight.new_empty((tokens, len(weight)), dtype=real)

    def operand(self, tensor: Any) -> Any:
        return tensor.to(self._dtype).to(self.operand_type)

    def logits(self, hidden: Any) -> Any:
        product = _multiply(hidden, self.weight.T, self._buffer[: len(hidden)])
        return product if self._bias is None else product.add_(self._bias)


class Trained(NamedTuple):
    """Something of each argument that can get a gradient."""

    hidden: Any
    weight: Any
    bias: Any
    temperature: Any

    @property
    def by_logits(self) -> Any:
        """Of wants: whether one takes the logits' gradient."""
        return self.hidden or self.weight or self.bias


class Results(NamedTuple):
    """None for what is not wanted. All are in the logits' type."""

    loss: Any
    hidden: Any  # the gradients of a sum or a mean
    weight: Any
    bias: Any
    temperature: Any
    divergence: Any  # each token's
    cross_entropy: Any
    entropy: Any


class ChunkedArguments(NamedTuple):
    hidden: torch.Tensor  # a matrix of tokens
    weight: torch.Tensor
    bias: torch.Tensor | None
    temperature: torch.Tensor | None  # of rank 0; or else `number`
    target: torch.Tensor  # hidden states, logits or log-probabilities. Its token axes stay, as merging them may copy.
    target_weight: torch.Tensor | None
    target_bias: torch.Tensor | None
    target_indices: torch.Tensor | None
    factors: torch.Tensor | None  # in the logits' type; or else `divergence_weight` and `label_weight`
    labels: torch.Tensor | None  # a vector, as is the mask
    mask: torch.Tensor | None
    bounds: torch.Tensor | None  # on a shard of the vocabulary
    number: float
    divergence_weight: float
    label_weight: float
    reduction: str
    group_names: str  # with spaces between them
    group_sizes: list[int]
    beta: float
    tail: str | None
    ignore_index: int | None
    vocab_size: int | None
    softcap: float | None
    target_softcap: float | None
    scale: float
    target_scale: float
    reports: bool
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

    @property
    def loss(self) -> Loss:
        return Loss(**{name: getattr(self, name) for name in Loss._fields})

    @property
    def groups(self) -> list[Group]:
        return [Group(*each) for each in zip(self.group_names.split(), self.group_sizes, strict=True)]

    @property
    def real(self) -> torch.dtype:
        operands = self.hidden, self.weight, self.target, self.target_weight
        return real_type(*[each for each in operands if each is not None])


def result_shapes(arguments: ChunkedArguments) -> Results:
    tokens = arguments.hidden.shape[:1]
    gradients = [of.shape if wanted else None for of, wanted in zip(arguments.trained, arguments.wants, strict=True)]
    term = tokens if arguments.reports else None
    of_labels = None if arguments.labels is None else term
    return Results._make([tokens if arguments.reduction == "none" else (), *gradients, term, of_labels, term])


class _Tokens:
    """The tokens that enter the products. A chunk is a slice of all tokens, or a vector of the kept ones' places."""

    def __init__(self, arguments: ChunkedArguments) -> None:
        hidden, self._chunk_tokens = arguments.hidden, arguments.chunk_tokens
        labels = arguments.labels
        self.kept: Any = arguments.mask  # booleans, or None for all
        if labels is not None or (self.kept is not None and self.kept.dtype is not torch.bool):
            self.kept = kept_tokens(hidden, labels, arguments.mask, arguments.loss, len(hidden))
        if self.kept is not None and (groups := arguments.groups):
            # Ranks that exchange states must cut the same chunks, even if their upstream gradients differ.
            self.kept = gather(self.kept.to(torch.uint8), groups).amax(0) != 0
        self.count, self._places = len(hidden), None
        self.has_masked = self.kept is not None  # among those that are multiplied
        if self.has_masked and not (hidden.is_cuda and context_for("hidden", hidden).stream.is_capturing()):
            places = self.kept.nonzero().view(-1)  # the one wait
            self.count, self._places, self.has_masked = len(places), places if len(places) < self.count else None, False
        self.are_all = self._places is None
        self.longest = min(self.count, self._chunk_tokens)

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, self.count, self._chunk_tokens):
            chunk = slice(start, min(start + self._chunk_tokens, self.count))
            yield chunk if self._places is None else self._places[chunk]


def _rows(tensor: Any, chunk: Any) -> Any:
    """A chunk of a vector, or of a tensor whose last axis is no token's. Nothing larger is copied."""
    if tensor is None:
        return None
    if tensor.ndim > 2:
        with contextlib.suppress(RuntimeError):  # the axes of a slice such as `logits[:, :-1]` cannot be merged
            tensor = tensor.view(tensor.shape[:-1].numel(), tensor.shape[-1])
    if tensor.ndim <= 2:
        return tensor[chunk] if isinstance(chunk, slice) else tensor.index_select(0, chunk)
    places = torch.arange(chunk.start, chunk.stop, device=tensor.device) if isinstance(chunk, slice) else chunk
    # All tokens lie among the rows of one matrix, whose stride divides each of theirs.
    sizes, strides = tensor.shape[:-1], tensor.stride()
    axes = [axis for axis, size in enumerate(sizes) if size > 1]
    pitch = math.gcd(*[strides[axis] for axis in axes])
    rows = sum(places // sizes[axis + 1 :].numel() % sizes[axis] * (strides[axis] // pitch) for axis in axes)
    last = sum((sizes[axis] - 1) * (strides[axis] // pitch) for axis in axes)
    return tensor.as_strided((last + 1, tensor.shape[-1]), (pitch, strides[-1])).index_select(0, rows)


def _put(tensor: Any, chunk: Any, rows: Any) -> None:
    if isinstance(chunk, slice):
        tensor[chunk] = rows
    else:
        tensor.index_copy_(0, chunk, rows)


def chunked_loss(arguments: ChunkedArguments) -> Results:
    tokens = _Tokens(arguments)
    totals = _new_results(arguments, tokens)
    if not tokens.count:
        return totals
    visitor = _Visitor(arguments, tokens, totals)
    sums = [visitor.visit(chunk, is_first=not place) for place, chunk in enumerate(tokens)]
    if visitor.gain is not None:
        for name in itertools.compress(Trained._fields, arguments.wants):
            getattr(totals, name).div_(visitor.gain)
    if arguments.reduction == "none":
        return totals
    return totals._replace(loss=sums[0] if len(sums) == 1 else torch.stack(sums).sum())


def _new_results(arguments: ChunkedArguments, tokens: _Tokens) -> Results:
    """Zeros, except where the chunks write all of a result."""
    has_any, options = tokens.count > 0, {"dtype": arguments.real, "device": arguments.hidden.device}
    is_written = {"hidden": tokens.are_all, "weight": has_any, "loss": has_any and arguments.reduction != "none"}
    return Results._make(
        None if shape is None else (torch.empty if is_written.get(name) else torch.zeros)(shape, **options)
        for name, shape in result_shapes(arguments)._asdict().items()
    )


class _Visitor:
    """Holds what all chunks share. A chunk's own arrays die with its `visit`."""

    def __init__(self, arguments: ChunkedArguments, tokens: _Tokens, totals: Results) -> None:
        self._arguments, self._tokens, self._totals = arguments, tokens, totals
        real, longest, weight = arguments.real, tokens.longest, arguments.target_weight
        self._student = student = _Head(arguments.weight, arguments.bias, arguments.dtype, real, longest)
        self._teacher = (
            None if weight is None else _Head(weight, arguments.target_bias, arguments.target_dtype, real, longest)
        )
        is_narrow = arguments.wants.by_logits and student.operand_type is not real
        self._narrow = student.weight.new_empty((longest, len(student.weight))) if is_narrow else None
        self._factors, needs_gain = _factors(arguments, tokens), is_narrow and student.operand_type is torch.float16
        self.gain = _gain(arguments, self._factors, tokens) if needs_gain else None

    def visit(self, chunk: Any, is_first: bool) -> Any:
        """Writes or adds the chunk's part of each result, except that it returns its part of a sum."""
        arguments, totals, wants = self._arguments, self._totals, self._arguments.wants
        hidden = self._student.operand(_rows(arguments.hidden, chunk))
        found = self._step(chunk, self._student.logits(hidden))
        for name in TokenTerms._fields:
            if getattr(totals, name) is not None:
                _put(getattr(totals, name), chunk, getattr(found, name))
        if arguments.reduction == "none":
            _put(totals.loss, chunk, found.loss)
            return None
        if wants.temperature:
            totals.temperature.add_(found.temperature_gradient)
        if wants.bias:
            totals.bias.add_(found.gradient.sum(0, dtype=totals.bias.dtype))
        if wants.hidden and self._tokens.are_all:
            _multiply(found.gradient, self._student.weight, totals.hidden[chunk])
        elif wants.hidden:
            rows = _multiply(found.gradient, self._student.weight, totals.hidden.new_empty(hidden.shape))
            _put(totals.hidden, chunk, rows)
        if wants.weight:
            if self._tokens.has_masked:  # a masked token's hidden state may be NaN
                hidden = hidden.where(self._tokens.kept[chunk].unsqueeze(-1), 0)
            _multiply(found.gradient.T, hidden, totals.weight, accumulate=not is_first)
        return found.loss

    def _step(self, chunk: Any, input: Any) -> Step:
        arguments, teacher, wants = self._arguments, self._teacher, self._arguments.wants
        target, *others = (
            _rows(of, chunk) for of in (arguments.target, arguments.target_indices, arguments.labels, arguments.mask)
        )
        operands = _Chunk(input, target if teacher is None else teacher.logits(teacher.operand(target)), *others)
        out = input if self._narrow is None else self._narrow[: len(input)]
        if arguments.reduction == "none" or arguments.group_sizes:
            return _in_two_passes(arguments, operands, _rows(self._tokens.kept, chunk), self._factors, self.gain, out)
        return step(
            *operands, _temperature(arguments), "sum", arguments.loss, self._factors, gain=self.gain,
            wants_gradient=wants.by_logits, out=out if wants.by_logits else None,
            wants_temperature=wants.temperature, wants_terms=arguments.reports,
        )  # fmt: skip


def _factors(arguments: ChunkedArguments, tokens: _Tokens) -> Any:
    """Two numbers or a tensor of two, with a mean's divisor in them."""
    factors, numbers, mask = arguments.factors, (arguments.divergence_weight, arguments.label_weight), arguments.mask
    if arguments.reduction != "mean":
        return numbers if factors is None else factors
    if not tokens.has_masked and (mask is None or not mask.is_floating_point()):
        return (*[each / tokens.count for each in numbers],) if factors is None else factors / tokens.count
    total = total_weight(tokens.kept, mask)
    factors = stacked_factors(total.device, numbers, torch.float64) if factors is None else factors
    return (factors / divisor(total)).to(arguments.real)


def stacked_factors(device: torch.device, numbers: Any, real: torch.dtype) -> Any:
    return torch.stack([scalar_on(device, each, real) for each in numbers])


def _temperature(arguments: ChunkedArguments) -> Any:
    return arguments.number if arguments.temperature is None else arguments.temperature


def _gain(arguments: ChunkedArguments, factors: Any, tokens: _Tokens) -> Any:
    """What the logits' gradient is multiplied by while it is in float16."""
    (of_divergence, of_labels), mask = factors, arguments.mask
    slope = (abs(of_divergence) / _temperature(arguments) + abs(of_labels)) * arguments.scale
    slope = scalar_on(arguments.hidden.device, slope)
    if mask is not None and mask.is_floating_point():
        slope = slope * mask.where(tokens.kept, 0).abs().max()
    return (_FLOAT16_GAIN / slope.clamp(min=1e-30)).to(arguments.real)


class _Chunk(NamedTuple):
    input: Any
    target: Any
    indices: Any
    labels: Any
    mask: Any


def _in_two_passes(arguments: ChunkedArguments, chunk: _Chunk, kept: Any, factors: Any, gain: Any, out: Any) -> Step:
    """`step` on a shard of the vocabulary, or for "none" the tokens' values. Factors and weights are upstreams here."""
    wants, loss, temperature = arguments.wants, arguments.loss, _temperature(arguments)
    wants_gradient, weights = wants.by_logits, None
    if chunk.mask is not None and chunk.mask.is_floating_point():
        weights = chunk.mask.where(kept, 0).to(arguments.real)
    call = LossCall(chunk.input, chunk.target, chunk.indices, kept, temperature, "none", loss, chunk.labels)
    divergence, cross_entropy, saved, *report = _forward(call, arguments.bounds, arguments.groups)
    if not torch.is_tensor(factors):
        factors = stacked_factors(divergence.device, factors, arguments.real)
    slopes = factors.unsqueeze(-1).expand(2, len(divergence)) if weights is None else factors.outer(weights)
    terms = torch.stack([divergence] if cross_entropy is None else [divergence, cross_entropy])
    values = (slopes[: len(terms)] * terms).where(slopes[: len(terms)] != 0, 0).sum(0)
    gradient = by_temperature = None
    if any(wants):
        of_divergence, of_labels = slopes if gain is None else slopes * gain
        gradient, _, by_temperature = logits.backward(
            of_divergence, None if chunk.labels is None else of_labels, chunk.input, chunk.target, chunk.indices,
            temperature, saved, None, loss, (wants_gradient, False, wants.temperature), arguments.bounds,
            overwrite=wants_gradient and not loss.is_top_k, labels=chunk.labels,
        )  # fmt: skip
        gradient = out.copy_(gradient) if wants_gradient and gradient.dtype is not out.dtype else gradient
    total = values if arguments.reduction == "none" else values.sum()
    return Step(total, gradient, by_temperature, None, None, *(report[0] if report else (None, None, None)))


def _forward(call: LossCall, bounds: Any, groups: list[Group]) -> tuple[Any, ...]:
    """The divergence, the cross-entropy, the saved numbers and any report."""
    if not groups:
        divergence, cross_entropy, saved, _, *report = call.forward()
        return divergence, cross_entropy, saved, *report
    passes: list[Any] = []
    for _ in range(call.loss.exchanges):
        states, witness = states_of(call, bounds, *passes)
        passes.append(gather(states, groups))
    return merged(call, witness, *passes)
