"""The distillation loss from hidden states as a PyTorch operator, so that no compiler unrolls its loop."""

from __future__ import annotations

from itertools import compress
from typing import Any, NamedTuple

import torch

from ..._core.checks import REAL_NAMES
from ..._core.torch.operands import fixed, real_type, scalar_on
from ..._core.torch.records import Gradients, Operator
from ..._core.torch.registry import check_tensor, is_sharded, register
from ..eager import Loss
from .chunks import LinearArguments, Projection, Trained, default_chunk_tokens, new_gradients, summed_loss
from .losses import VOCABULARY, accept_temperature, join_sums, token_axes
from .rules import kept_tokens
from .shards import known_bounds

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


def _compute(arguments: LinearArguments) -> tuple[Any, ...]:
    with torch.autocast(arguments.hidden.device.type, enabled=False):
        return summed_loss(arguments)


def _fake(arguments: LinearArguments) -> tuple[Any, ...]:
    return arguments.factors.new_empty(()), *new_gradients(arguments, torch.empty)


def _save(arguments: LinearArguments, results: Any) -> _Saved:
    _, *gradients = results
    return _Saved(*[[*compress(each, arguments.wants)] for each in (Trained._fields, gradients, arguments.trained)])


def _backward(saved: _Saved, needs: Any, upstream: Any) -> Gradients:
    if any(getattr(needs, name) and name not in saved.names for name in Trained._fields):
        raise NotImplementedError(f"{_FIRST_DERIVATIVE}, where it saw no need for this one")
    return dict(zip(saved.names, _SCALED(ScaleArguments(upstream, saved.gradients, saved.operands)), strict=True))


_SUMMED_LOSS = register(
    Operator(
        "linear_distillation_loss",
        LinearArguments,
        _compute,
        _fake,
        results=tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor],
        differentiable_results=1,
        save=_save,
        backward=_backward,
    )
)


def _check_layer(prefix: str, layer: Projection) -> None:
    hidden, weight, bias = layer
    for name, tensor in (("hidden", hidden), ("weight", weight), ("bias", weight if bias is None else bias)):
        check_tensor(prefix + name, tensor)
        if tensor.dtype not in _REAL_TYPES:
            raise TypeError(f"{prefix}{name} must hold {REAL_NAMES}, but holds {tensor.dtype}")
    if weight.ndim != 2 or not weight.shape[0] or hidden.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"{prefix}weight must have a row per vocabulary entry, as long as the last axis of {prefix}hidden, but "
            f"they have shapes {(*weight.shape,)} and {(*hidden.shape,)}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"{prefix}bias must have shape {(weight.shape[0],)}, but has shape {(*bias.shape,)}")


def _product_type(prefix: str, layer: Projection) -> torch.dtype:
    """The type in which `torch.nn.functional.linear` would multiply."""
    hidden, weight, _ = layer
    kind = "cuda" if hidden.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind) and real_type(hidden, weight) is torch.float32:
        return torch.get_autocast_dtype(kind)
    if hidden.dtype != weight.dtype:
        raise TypeError(f"{prefix}hidden and {prefix}weight must be of one type, not {hidden.dtype} and {weight.dtype}")
    return hidden.dtype


def _check_tokens(student: Projection, teacher: Projection, labels: Any, mask: Any) -> None:
    tokens, widths = (*student.hidden.shape[:-1],), (student.weight.shape[0], teacher.weight.shape[0])
    if (*teacher.hidden.shape[:-1],) != tokens:
        raise ValueError(f"target_hidden must have the tokens {tokens}, but has shape {(*teacher.hidden.shape,)}")
    if widths[0] != widths[1]:
        raise ValueError(f"weight and target_weight must have as many rows, but have {widths[0]} and {widths[1]}")
    for name, tensor in (("labels", labels), ("mask", mask)):
        if tensor is not None:
            check_tensor(name, tensor)
            if tensor.is_floating_point() or tensor.is_complex():
                raise TypeError(f"{name} must hold integers, but holds {tensor.dtype}")
            pairs = zip(tensor.shape[::-1], tokens[::-1], strict=False)
            if tensor.ndim > len(tokens) or any([own != size and own != 1 for own, size in pairs]):  # noqa: C419
                raise ValueError(f"{name} must have one value per token, in the shape {tokens}, not {(*tensor.shape,)}")


def _whole(name: str, parameter: Any, dtype: torch.dtype | None = None) -> Any:
    if not is_sharded(parameter):
        return parameter
    from ..._core.torch.sharding import gathered

    return gathered(name, parameter, dtype or parameter.dtype)


def _whole_layer(prefix: str, layer: Projection) -> Projection:
    """Under mixed precision, FSDP's sharded weight is the master copy, and the hidden states have the working type."""
    hidden, weight, bias = layer
    return Projection(hidden, _whole(f"{prefix}weight", weight, hidden.dtype), _whole(f"{prefix}bias", bias))


def _line_up(student: Projection, teacher: Projection, temperature: Any, labels: Any, mask: Any) -> Any:
    from ..._core.torch.sharding import Shards, splits_alike

    # FSDP and DDP would average the body's gradients, which the global loss has divided already, and not the head's.
    hidden, weight, _ = student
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
    tokens = (*student.hidden.shape[:-1],)
    return Shards(
        {
            "hidden": token_axes(student.hidden, tokens, None),
            "weight": (student.weight, [VOCABULARY, None]),
            "bias": (student.bias, [VOCABULARY]),
            "temperature": (temperature, []),
            "target_hidden": token_axes(teacher.hidden, tokens, None),
            "target_weight": (teacher.weight, [VOCABULARY, None]),
            "target_bias": (teacher.bias, [VOCABULARY]),
            "labels": token_axes(labels, tokens),
            "mask": token_axes(mask, tokens),
        },
        are_saved=False,
    )


def _needs_gradient(tensor: Any) -> bool:
    """Under `torch.compile`, only a view of `torch.func.grad`'s argument shows that it needs a gradient."""
    return tensor is not None and torch.is_grad_enabled() and tensor.view_as(tensor).requires_grad


def linear_loss(
    student: Projection,
    teacher: Projection,
    labels: Any,
    mask: Any,
    temperature: Any,
    factors: tuple[float, float],
    reduction: str,
    loss: Loss,
    chunk_tokens: int | None,
) -> Any:
    _check_layer("", student)
    _check_layer("target_", teacher)
    _check_tokens(student, teacher, labels, mask)
    device, width = student.hidden.device, student.weight.shape[0]
    temperature = accept_temperature(student.hidden, temperature)
    temperature = scalar_on(device, temperature) if isinstance(temperature, float) else temperature
    teacher = Projection(*[None if each is None else each.detach() for each in teacher])
    if not is_sharded(student.hidden):  # data parallelism, if a parameter is a DTensor: the loss is this rank's own
        for name, tensor in (("target_hidden", teacher.hidden), ("labels", labels), ("mask", mask)):
            if is_sharded(tensor):
                raise TypeError(f"{name} must be a plain tensor of this rank's tokens, as hidden is, but is a DTensor")
        student, teacher = _whole_layer("", student), _whole_layer("target_", teacher)
        temperature = _whole("temperature", temperature)
    dtype, target_dtype = _product_type("", student), _product_type("target_", teacher)
    real = real_type(student.hidden, student.weight, teacher.hidden, teacher.weight)

    shards, groups, bounds = None, [], None
    if is_sharded(student.hidden):
        shards = _line_up(student, teacher, temperature, labels, mask)
        local, groups, (first, widest) = shards.local, shards.groups(VOCABULARY), shards.extent(VOCABULARY, width)
        student = Projection(local["hidden"], local["weight"], local["bias"])
        teacher = Projection(local["target_hidden"], local["target_weight"], local["target_bias"])
        temperature, labels, mask = local["temperature"], local["labels"], local["mask"]
        bounds, width = known_bounds(device, first, width) if groups else None, widest
    tokens = student.hidden.shape[:-1]
    labels, mask = [None if each is None else each.expand(tokens).flatten() for each in (labels, mask)]
    hidden, target_hidden = [each.hidden.unsqueeze(0).flatten(0, -2) for each in (student, teacher)]
    arguments = LinearArguments(
        hidden=hidden,
        weight=student.weight,
        bias=student.bias,
        temperature=temperature,
        target_hidden=target_hidden,
        target_weight=teacher.weight,
        target_bias=teacher.bias,
        factors=torch.stack([scalar_on(device, factor, real) for factor in factors]),
        labels=labels,
        mask=mask,
        bounds=bounds,
        group_names=" ".join([group.name for group in groups]),
        group_sizes=[group.size for group in groups],
        beta=fixed(loss.beta),
        ignore_index=loss.ignore_index,
        softcap=fixed(loss.softcap),
        target_softcap=fixed(loss.target_softcap),
        dtype=dtype,
        target_dtype=target_dtype,
        chunk_tokens=chunk_tokens or default_chunk_tokens(width, real),
        wants_hidden=_needs_gradient(hidden),
        wants_weight=_needs_gradient(student.weight),
        wants_bias=_needs_gradient(student.bias),
        wants_temperature=_needs_gradient(temperature),
    )
    total, *_ = _SUMMED_LOSS(arguments)
    count = kept_tokens(hidden, labels, mask, loss, hidden.shape[:1]).sum() if reduction == "mean" else None
    if shards is not None:
        return join_sums(shards, [total], count)[0]
    return total if count is None else total / count.clamp(min=1)
