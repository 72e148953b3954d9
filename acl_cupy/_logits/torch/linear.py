"""The distillation loss from hidden states as a PyTorch operator, so that no compiler unrolls its loop."""

from __future__ import annotations

from itertools import compress
from typing import Any, NamedTuple

import torch

from ..._core.checks import REAL_NAMES
from ..._core.torch.collectives import replicated
from ..._core.torch.operands import real_type
from ..._core.torch.records import Gradients, Operator, SymInt
from ..._core.torch.registry import check_tensor, is_sharded, register, savable
from ..eager import Loss, TokenTerms
from . import chunks
from .chunks import ChunkedArguments, Results, Trained
from .losses import VOCABULARY, accept_temperature, join_sums, token_axes
from .options import Options
from .rules import kept_tokens, tensors, total_weight
from .shards import group_and_bounds, known_bounds

_REAL_TYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64
_FIRST_DERIVATIVE = "linear_distillation_loss makes its gradients in the forward pass"
_DATA_PARALLEL = "Under FSDP or DDP, pass this rank's hidden, target_hidden, labels and mask as plain tensors"


class ScaleArguments(NamedTuple):
    grad_output: torch.Tensor
    gradients: list[torch.Tensor]
    operands: list[torch.Tensor]  # taking them makes a second derivative raise, and not be 0


def _fake_scaled(arguments: ScaleArguments) -> list[Any]:
    return [of.new_empty(of.shape) for of in arguments.operands]


def _scale(arguments: ScaleArguments) -> list[Any]:
    """Each gradient is scaled and rounded with no temporary."""
    upstream, pairs = arguments.grad_output, zip(arguments.gradients, _fake_scaled(arguments), strict=True)
    is_unused = upstream == 0
    return [torch.mul(gradient, upstream, out=rounded).masked_fill_(is_unused, 0) for gradient, rounded in pairs]


_SCALED = register(
    Operator("linear_distillation_loss_backward", ScaleArguments, _scale, _fake_scaled, results=list[torch.Tensor])
)


class _Saved(NamedTuple):
    """Of the arguments whose gradients were wanted."""

    names: list[str]
    gradients: list[Any]
    operands: list[Any]


def _compute(arguments: ChunkedArguments) -> tuple[Any, ...]:
    with torch.autocast(arguments.hidden.device.type, enabled=False):
        return (*chunks.chunked_loss(arguments),)


def _fake(arguments: ChunkedArguments) -> tuple[Any, ...]:
    shapes, real = chunks.result_shapes(arguments), arguments.real
    return (*[None if shape is None else arguments.hidden.new_empty(shape, dtype=real) for shape in shapes],)


def _wanted(arguments: ChunkedArguments, results: Any) -> _Saved:
    by_name = dict(zip(Results._fields, results, strict=False))
    names = [*compress(Trained._fields, arguments.wants)]
    return _Saved(names, [by_name[name] for name in names], [getattr(arguments, name) for name in names])


def _save(arguments: ChunkedArguments, results: Any) -> _Saved | ChunkedArguments:
    return arguments if arguments.reduction == "none" else _wanted(arguments, results)


def _multiplied_again(arguments: ChunkedArguments, needs: Any, upstream: Any) -> _Saved:
    """The gradients of the tokens' values are those of one sum, in which `upstream` weighs the tokens."""
    mask, weights = arguments.mask, upstream.detach()
    if mask is not None:
        weights = (weights * mask if mask.is_floating_point() else weights).where(mask != 0, 0)
    wants: dict[str, Any] = {f"wants_{name}": bool(getattr(needs, name)) for name in Trained._fields}
    arguments = arguments._replace(mask=weights, reduction="sum", reports=False, **wants)
    constants = {name: of.detach() for name, of in arguments.trained._asdict().items() if of is not None}
    return _wanted(arguments, _CHUNKED(arguments._replace(**constants)))


def _backward(saved: _Saved | ChunkedArguments, needs: Any, upstream: Any) -> Gradients:
    if isinstance(saved, ChunkedArguments):  # this 1 depends on `upstream`, so that a derivative by that raises too
        saved, upstream = _multiplied_again(saved, needs, upstream), upstream[:0].sum() + 1
    if any(getattr(needs, name) and name not in saved.names for name in Trained._fields):
        raise NotImplementedError(f"{_FIRST_DERIVATIVE}, where it saw no need for this one")
    return dict(zip(saved.names, _SCALED(ScaleArguments(upstream, saved.gradients, saved.operands)), strict=True))


_CHUNKED = register(
    Operator(
        "chunked_distillation_loss",
        ChunkedArguments,
        _compute,
        _fake,
        results=tensors(len(Results._fields)),
        differentiable_results=1,
        save=_save,
        backward=_backward,
    )
)


class _Operands(NamedTuple):
    """`target_hidden` is the teacher's logits or log-probabilities if there is no `target_weight`."""

    hidden: Any
    weight: Any
    bias: Any
    temperature: Any
    target_hidden: Any
    target_weight: Any
    target_bias: Any
    target_indices: Any
    labels: Any
    mask: Any


class Projection(NamedTuple):
    """A model's last layer, and its input."""

    hidden: Any
    weight: Any
    bias: Any


def _check_reals(name: str, tensor: Any) -> None:
    check_tensor(name, tensor)
    if tensor.dtype not in _REAL_TYPES:
        raise TypeError(f"{name} must hold {REAL_NAMES}, but holds {tensor.dtype}")


def _check_layer(prefix: str, layer: Projection, is_shard: bool) -> None:
    hidden, weight, bias = layer
    for name, tensor in (("hidden", hidden), ("weight", weight), ("bias", weight if bias is None else bias)):
        _check_reals(prefix + name, tensor)
    if weight.ndim != 2 or not (is_shard or weight.shape[0]) or hidden.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"{prefix}weight must have a row per vocabulary entry, as long as the last axis of {prefix}hidden, but "
            f"they have shapes {(*weight.shape,)} and {(*hidden.shape,)}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"{prefix}bias must have shape {(weight.shape[0],)}, but has shape {(*bias.shape,)}")


def _product_type(prefix: str, hidden: Any, weight: Any) -> torch.dtype:
    """The type in which `torch.nn.functional.linear` would multiply."""
    if weight is None:
        return hidden.dtype
    kind = "cuda" if hidden.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind) and real_type(hidden, weight) is torch.float32:
        return torch.get_autocast_dtype(kind)
    if hidden.dtype != weight.dtype:
        raise TypeError(f"{prefix}hidden and {prefix}weight must be of one type, not {hidden.dtype} and {weight.dtype}")
    return hidden.dtype


def _check_teacher(teacher: Projection, loss: Loss, is_shard: bool) -> None:
    if loss.tail and teacher.weight is not None:
        raise ValueError("target_weight must be None when the teacher is a TopK; pass labels by name")
    if teacher.weight is not None:
        _check_layer("target_", teacher, is_shard)
    elif teacher.bias is not None:
        raise ValueError("target_bias must be None without target_weight, as the teacher is then not hidden states")
    else:
        _check_reals("a TopK's logprobs" if loss.tail else "target_hidden", teacher.hidden)


def _check_tokens(operands: _Operands, loss: Loss) -> None:
    tokens, shape = (*operands.hidden.shape[:-1],), (*operands.target_hidden.shape,)
    if not shape or shape[:-1] != tokens or (loss.tail and not shape[-1]):
        name = "a TopK's logprobs" if loss.tail else "target_hidden"
        raise ValueError(f"{name} must have the tokens {tokens} and one more axis, but has shape {shape}")
    for name, tensor in (("labels", operands.labels), ("mask", operands.mask)):
        if tensor is not None:
            pairs = zip(tensor.shape[::-1], tokens[::-1], strict=False)
            if tensor.ndim > len(tokens) or any([own != size and own != 1 for own, size in pairs]):  # noqa: C419
                raise ValueError(f"{name} must have one value per token, in the shape {tokens}, not {(*tensor.shape,)}")


def _check_widths(operands: _Operands, loss: Loss, is_shard: bool) -> None:
    """`is_shard` says that ranks hold shards of the vocabulary, which `vocab_size` spans."""
    width, weight = operands.weight.shape[0], operands.target_weight
    other = operands.target_hidden.shape[-1] if weight is None else weight.shape[0]
    if not loss.tail and other != width and (is_shard or loss.vocab_size is None):
        advice = "on shards of the vocabulary, pad them alike" if is_shard else "pass vocab_size if that is padding"
        if weight is not None:
            raise ValueError(f"weight and target_weight must have as many rows, but have {width} and {other}; {advice}")
        raise ValueError(
            f"without target_weight, target_hidden must be logits with an entry for each of weight's {width} rows, but "
            f"has {other}; pass target_weight with hidden states, or {advice}"
        )
    if loss.vocab_size is not None and not is_shard:
        teacher = "target_hidden" if weight is None else "target_weight"
        for name, own in (("weight", width), (teacher, width if loss.tail else other)):
            if own < loss.vocab_size:
                raise ValueError(f"vocab_size is {loss.vocab_size}, but {name} has {own} vocabulary entries")


def _whole(name: str, parameter: Any, dtype: torch.dtype | None = None) -> Any:
    if not is_sharded(parameter):
        return parameter
    from ..._core.torch.sharding import gathered

    return gathered(name, parameter, dtype or parameter.dtype)


def _data_parallel(operands: _Operands) -> _Operands:
    """Plain `hidden`: the loss is this rank's own, and a parameter that is a DTensor is gathered."""
    for name in ("target_hidden", "target_indices", "labels", "mask"):
        if is_sharded(getattr(operands, name)):
            raise TypeError(f"{name} must be a plain tensor of this rank's tokens, as hidden is, but is a DTensor")
    # Under mixed precision, FSDP's sharded weight is the master copy, and the hidden states have the working type.
    return operands._replace(
        weight=_whole("weight", operands.weight, operands.hidden.dtype),
        bias=_whole("bias", operands.bias),
        target_weight=_whole("target_weight", operands.target_weight, operands.target_hidden.dtype),
        target_bias=_whole("target_bias", operands.target_bias),
        temperature=_whole("temperature", operands.temperature),
    )


def _line_up(operands: _Operands, options: Options) -> Any:
    from ..._core.torch.sharding import Shards, splits_alike

    # FSDP and DDP would average the body's gradients, which the global loss has divided already, and not the head's.
    hidden, weight = operands.hidden, operands.weight
    if is_sharded(weight) and splits_alike(hidden, weight):
        raise ValueError(
            f"hidden and weight must not be sharded over one dimension of the mesh. {_DATA_PARALLEL}; under tensor "
            "parallelism, redistribute hidden to Replicate() there"
        )
    is_trained = weight.requires_grad and torch.is_grad_enabled()
    if is_trained and not is_sharded(weight) and not all([each.is_replicate() for each in hidden.placements]):  # noqa: C419
        raise ValueError(
            f"a plain weight that needs a gradient cannot go with a sharded hidden. {_DATA_PARALLEL}; otherwise make "
            "weight a DTensor with Replicate()"
        )
    tokens, is_logits = (*hidden.shape[:-1],), operands.target_weight is None and not options.loss.tail
    return Shards(
        {
            "hidden": token_axes(hidden, tokens, None),
            "weight": (weight, [VOCABULARY, None]),
            "bias": (operands.bias, [VOCABULARY]),
            "temperature": (operands.temperature, []),
            "target_hidden": token_axes(operands.target_hidden, tokens, VOCABULARY if is_logits else None),
            "target_weight": (operands.target_weight, [VOCABULARY, None]),
            "target_bias": (operands.target_bias, [VOCABULARY]),
            "target_indices": token_axes(operands.target_indices, tokens, None),
            "labels": token_axes(operands.labels, tokens),
            "mask": token_axes(operands.mask, tokens),
        },
        are_saved=options.reduction == "none",
    )


def _needs_gradient(tensor: Any) -> bool:
    """Under `torch.compile`, only a view of `torch.func.grad`'s argument shows that it needs a gradient."""
    return tensor is not None and torch.is_grad_enabled() and tensor.view_as(tensor).requires_grad


def _arguments(
    operands: _Operands, options: Options, number: float, chunk_tokens: int, groups: list[Any], bounds: Any
) -> ChunkedArguments:
    is_summed, loss = options.reduction != "none", options.loss
    operands = operands if is_summed else savable(operands)
    tokens, (divergence_weight, label_weight), factors = operands.hidden.shape[:-1], options.factors, None
    if torch.compiler.is_compiling():  # its graph must not hold a schedule's numbers
        factors = chunks.stacked_factors(operands.hidden.device, options.factors, _real(operands))
        divergence_weight, label_weight = 1, 0
    labels, mask = [None if of is None else of.expand(tokens).flatten() for of in (operands.labels, operands.mask)]
    hidden, target, indices = [
        of if of is None or of.ndim > 1 else of.unsqueeze(0)
        for of in (operands.hidden, operands.target_hidden, operands.target_indices)
    ]
    hidden = hidden.flatten(0, -2)
    return ChunkedArguments(
        hidden=hidden,
        weight=operands.weight,
        bias=operands.bias,
        temperature=operands.temperature,
        target=target.detach(),
        target_weight=None if operands.target_weight is None else operands.target_weight.detach(),
        target_bias=None if operands.target_bias is None else operands.target_bias.detach(),
        target_indices=indices,
        factors=factors,
        labels=labels,
        mask=mask,
        bounds=bounds,
        number=number,
        divergence_weight=float(divergence_weight),
        label_weight=float(label_weight),
        reduction=options.reduction,
        group_names=" ".join([group.name for group in groups]),
        group_sizes=[group.size for group in groups],
        dtype=_product_type("", hidden, operands.weight),
        target_dtype=_product_type("target_", target, operands.target_weight),
        chunk_tokens=chunk_tokens,
        wants_hidden=is_summed and _needs_gradient(hidden),
        wants_weight=is_summed and _needs_gradient(operands.weight),
        wants_bias=is_summed and _needs_gradient(operands.bias),
        wants_temperature=is_summed and _needs_gradient(operands.temperature),
        beta=loss.beta,
        tail=loss.tail,
        ignore_index=loss.ignore_index,
        vocab_size=loss.vocab_size,
        softcap=loss.softcap,
        target_softcap=loss.target_softcap,
        scale=loss.scale,
        target_scale=loss.target_scale,
        reports=options.return_terms,
    )


def _real(operands: _Operands) -> torch.dtype:
    models = operands.hidden, operands.weight, operands.target_hidden, operands.target_weight
    return real_type(*[each for each in models if each is not None])


def linear_loss(student: Projection, teacher: Projection, options: Options, chunk_tokens: int | None) -> Any:
    """`teacher.hidden` may also be logits or a `TopK`."""
    loss, reduction, has_group, indices = options.loss, options.reduction, options.group is not None, None
    if loss.tail:
        indices, teacher = teacher.hidden.indices, teacher._replace(hidden=teacher.hidden.logprobs)
    _check_layer("", student, has_group)
    _check_teacher(teacher, loss, has_group)
    temperature = accept_temperature(student.hidden, options.temperature)
    tensor, number = (None, temperature) if isinstance(temperature, float) else (temperature, 1.0)
    operands = _Operands(*student, tensor, *teacher, indices, options.labels, options.mask)
    _check_tokens(operands, loss)
    if has_group and any([is_sharded(each) for each in operands]):  # noqa: C419
        raise ValueError("group must be None with DTensors, whose placements say how they are sharded")
    _check_widths(operands, loss, has_group)

    tokens, width, shards, groups, bounds = (*student.hidden.shape[:-1],), student.weight.shape[0], None, [], None
    if has_group:
        group, bounds = group_and_bounds(options.group, student.hidden, width, loss)
        operands = operands._replace(hidden=replicated(student.hidden, group), temperature=replicated(tensor, group))
        groups, chunk_tokens = [group], chunk_tokens or chunks.LONG_CHUNK  # the ranks' widths may differ
    elif not is_sharded(student.hidden):
        operands = _data_parallel(operands)
    else:
        shards = _line_up(operands, options)
        groups, (first, widest) = shards.groups(VOCABULARY), shards.extent(VOCABULARY, width)
        if groups:
            _check_widths(operands, loss, True)
            bounds = known_bounds(student.hidden.device, first, width)
        operands, width = _Operands(**shards.local), widest
        options = options._replace(reduction="sum") if reduction == "mean" else options
    chunk_tokens = chunk_tokens or chunks.default_chunk_tokens(width, _real(operands))
    arguments = _arguments(operands, options, number, chunk_tokens, groups, bounds)
    results = Results(*_CHUNKED(arguments))

    def by_token(values: Any) -> Any:
        own = values.view(operands.hidden.shape[:-1])
        return own if shards is None else shards.join(own, range(len(tokens)), tokens, VOCABULARY)

    total = by_token(results.loss) if reduction == "none" else results.loss
    if shards is not None and reduction != "none":
        kept = kept_tokens(arguments.hidden, arguments.labels, arguments.mask, loss, arguments.hidden.shape[:1])
        (total,) = join_sums(shards, [total], total_weight(kept, arguments.mask) if reduction == "mean" else None)
    if not options.return_terms:
        return total
    of_labels = by_token(results.cross_entropy) if loss.has_labels else None
    return total, TokenTerms(by_token(results.divergence), of_labels, by_token(results.entropy))


# The operator that programs exported by earlier versions name. No new call uses it.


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
    def chunked(self) -> ChunkedArguments:
        fields = {**Loss()._asdict(), **self._asdict()}
        return ChunkedArguments(
            target=fields.pop("target_hidden"), target_indices=None, number=1.0, divergence_weight=1.0,
            label_weight=0.0, reduction="sum", **fields,
        )  # fmt: skip


_SUM_AND_GRADIENTS = 1 + len(Trained._fields)
register(
    Operator(
        "linear_distillation_loss",
        LinearArguments,
        compute=lambda arguments: _compute(arguments.chunked)[:_SUM_AND_GRADIENTS],
        fake=lambda arguments: _fake(arguments.chunked)[:_SUM_AND_GRADIENTS],
        results=tensors(_SUM_AND_GRADIENTS),
        differentiable_results=1,
        save=lambda arguments, results: _wanted(arguments.chunked, results),
        backward=_backward,
    )
)
