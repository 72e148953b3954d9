"""The distillation loss from hidden states as a PyTorch operator, so that no compiler unrolls its loop."""

from __future__ import annotations

from typing import Any

import torch

from ..._core.checks import REAL_NAMES
from ..._core.torch.collectives import Group
from ..._core.torch.derivatives import save_tensors
from ..._core.torch.operands import fixed, real_type, scalar_on
from ..._core.torch.registry import Operator, check_tensor, is_sharded, register
from ..eager import Loss
from . import linear_chunks, vocabulary_shards
from .linear_chunks import LinearJob, Projection
from .logits import VOCABULARY, accept_temperature, join_sums, token_axes
from .logits_formulas import kept_tokens

_REAL_TYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64
_FIRST_DERIVATIVE = "linear_distillation_loss makes its gradients in the forward pass"
_DATA_PARALLEL = "Under FSDP or DDP, pass this rank's hidden, target_hidden, labels and mask as plain tensors"


def _job(arguments: Any) -> LinearJob:
    temperature, teacher, (names, sizes), options = arguments[3], arguments[4:7], arguments[11:13], arguments[13:]
    beta, ignore_index, softcap, target_softcap, student_type, teacher_type, chunk_tokens = options[:7]
    groups = [Group(*each) for each in zip(names.split(), sizes, strict=True)]
    loss = Loss(beta, None, ignore_index, None, softcap, target_softcap)
    layers, types = (Projection(*arguments[:3]), Projection(*teacher)), (student_type, teacher_type)
    factors, labels, mask, bounds = arguments[7:11]
    return LinearJob(*layers, temperature, factors, labels, mask, bounds, groups, loss, types, chunk_tokens)


def _compute(*arguments: Any) -> tuple[Any, ...]:
    with torch.autocast(arguments[0].device.type, enabled=False):
        return (*linear_chunks.summed_loss(_job(arguments), arguments[-4:]),)


def _fake(*arguments: Any) -> tuple[Any, ...]:
    job = _job(arguments)
    return job.factors.new_empty(()), *linear_chunks.new_gradients(job, arguments[-4:], torch.empty)


def _save(ctx: Any, arguments: Any, output: Any) -> None:
    ctx.wants = arguments[-4:]
    gradients = [gradient for gradient, wanted in zip(output[1:], ctx.wants, strict=True) if wanted]
    save_tensors(ctx, *gradients, *[of for of, wanted in zip(arguments[:4], ctx.wants, strict=True) if wanted])
    ctx.mark_non_differentiable(*[each for each in output[1:] if each is not None])


def _backward(ctx: Any, upstream: Any, *_: Any) -> list[Any]:
    if any(needed and not wanted for needed, wanted in zip(ctx.needs_input_grad[:4], ctx.wants, strict=True)):
        raise NotImplementedError(f"{_FIRST_DERIVATIVE}, where it saw no need for this one")
    saved, count = ctx.saved_tensors, sum(ctx.wants)
    scaled = iter(_SCALED(upstream, [*saved[:count]], [*saved[count:]]))
    return [next(scaled) if wanted else None for wanted in ctx.wants]


def _fake_scaled(upstream: Any, gradients: list[Any], operands: list[Any]) -> list[Any]:
    return [of.new_empty(of.shape) for of in operands]


def _scale(upstream: Any, gradients: list[Any], operands: list[Any]) -> list[Any]:
    pairs, is_unused = zip(gradients, _fake_scaled(upstream, gradients, operands), strict=True), upstream == 0
    return [torch.mul(gradient, upstream, out=rounded).masked_fill_(is_unused, 0) for gradient, rounded in pairs]


# Each gradient is scaled and rounded with no temporary. Taking the operands makes a second derivative raise, not be 0.
_SCALED = register(
    Operator(
        "linear_distillation_loss_backward(Tensor grad_output, Tensor[] gradients, Tensor[] operands) -> Tensor[]",
        _scale,
        _fake_scaled,
    )
)
_SUMMED_LOSS = register(
    Operator(
        "linear_distillation_loss(Tensor hidden, Tensor weight, Tensor? bias, Tensor temperature, "
        "Tensor target_hidden, Tensor target_weight, Tensor? target_bias, Tensor factors, Tensor? labels, "
        "Tensor? mask, Tensor? bounds, str group_names, int[] group_sizes, float beta, int? ignore_index, "
        "float? softcap, float? target_softcap, ScalarType dtype, ScalarType target_dtype, SymInt chunk_tokens, "
        "bool wants_hidden, bool wants_weight, bool wants_bias, bool wants_temperature)"
        " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
        _compute,
        _fake,
        _save,
        _backward,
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
    heat, number = accept_temperature(student.hidden, temperature)
    heat = scalar_on(device, number) if heat is None else heat
    teacher = Projection(*[None if each is None else each.detach() for each in teacher])
    if not is_sharded(student.hidden):  # data parallelism, if a parameter is a DTensor: the loss is this rank's own
        for name, tensor in (("target_hidden", teacher.hidden), ("labels", labels), ("mask", mask)):
            if is_sharded(tensor):
                raise TypeError(f"{name} must be a plain tensor of this rank's tokens, as hidden is, but is a DTensor")
        student, teacher, heat = (
            _whole_layer("", student),
            _whole_layer("target_", teacher),
            _whole("temperature", heat),
        )
    types, real = (_product_type("", student), _product_type("target_", teacher)), real_type(*student[:2], *teacher[:2])

    tensors, shards, groups, bounds = [*student, heat, *teacher, labels, mask], None, [], None
    if is_sharded(student.hidden):
        shards = _line_up(student, teacher, heat, labels, mask)
        tensors, groups, (first, widest) = shards.local, shards.groups(VOCABULARY), shards.extent(VOCABULARY, width)
        bounds, width = vocabulary_shards.known_bounds(device, first, width) if groups else None, widest
    hidden, weight, bias, heat, target_hidden, target_weight, target_bias, labels, mask = tensors
    tokens = hidden.shape[:-1]
    labels, mask = [None if each is None else each.expand(tokens).flatten() for each in (labels, mask)]
    hidden, target_hidden = [each.unsqueeze(0).flatten(0, -2) for each in (hidden, target_hidden)]
    # Under `torch.compile`, only a view of `torch.func.grad`'s argument shows that it needs a gradient.
    students = hidden, weight, bias, heat
    wants = [of is not None and torch.is_grad_enabled() and of.view_as(of).requires_grad for of in students]

    total = _SUMMED_LOSS(
        hidden, weight, bias, heat, target_hidden, target_weight, target_bias,
        torch.stack([scalar_on(device, factor, real) for factor in factors]), labels, mask,
        bounds, " ".join([group.name for group in groups]), [group.size for group in groups],
        fixed(loss.beta), loss.ignore_index, fixed(loss.softcap), fixed(loss.target_softcap), *types,
        chunk_tokens or linear_chunks.default_chunk_tokens(width, real), *wants,
    )[0]  # fmt: skip
    count = kept_tokens(hidden, labels, mask, loss, hidden.shape[:1]).sum() if reduction == "mean" else None
    if shards is not None:
        return join_sums(shards, [total], count)[0]
    return total if count is None else total / count.clamp(min=1)
