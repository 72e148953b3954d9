"""One record per PyTorch operator, and the cheapest route to it that PyTorch's state allows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..interop import torch_compat, untraced
from .derivatives import autograd_node

Function = Callable[..., Any]

_LIBRARY = torch.library.Library("acl_cupy", "DEF")
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


class Operator(NamedTuple):
    """All that PyTorch needs to know of `acl_cupy::<schema>`.

    The tensor arguments come first, and may be optional or lists. Whatever a rule has per argument (gradients,
    tangents, `ctx.needs_input_grad`) is a list where the argument is. A rule that is written in PyTorch's operations
    and registered operators has derivatives of its own. Without a rule, that derivative raises.
    """

    schema: str
    compute: Function  # (*arguments), on plain tensors; a None among its results may become an empty tensor
    fake: Function  # (*arguments): results of the right shapes, which may be symbolic, and types
    save: Function | None = None  # (ctx, arguments, output), which keeps tensors with `save_tensors`
    backward: Function | None = None  # (ctx, *gradients) -> the leading arguments' gradients; None stands for zeros
    tangent: Function | None = None  # (arguments, tangents) -> the results' tangents; None stands for zeros
    batch: Function | None = None  # as for `torch.library.register_vmap`; by default, a loop over the samples
    shard: Function | None = None  # (*arguments), in place of the operator when one of them is a DTensor
    without_derivative: Function | None = None  # a cheaper `compute`, for an eager call that nothing differentiates
    saves_operands: bool = False  # whether to pass them through `savable`; none may then be a list


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a PyTorch tensor like the other operands, but is a {type(value).__name__}")
    if value.is_nested:
        raise TypeError(
            f"{name} must be a dense tensor, but is nested; pass the values() of a jagged tensor, which are its "
            "sequences end to end, or pad it with torch.nested.to_padded_tensor"
        )


def is_sharded(value: object) -> bool:
    """Whether it is a DTensor, without importing `torch.distributed.tensor`."""
    return isinstance(value, torch.Tensor) and hasattr(value, "placements")


def register(record: Operator) -> Function:
    """Defines the operator, and returns a function that calls it with all its arguments, by position."""
    name = _LIBRARY.define(record.schema, tags=_TAGS)
    operator, compute, shard = getattr(torch.ops.acl_cupy, name).default, record.compute, record.shard
    alone = record.without_derivative or compute
    parameters = record.schema.partition("->")[0]
    leading, has_lists = parameters.count("Tensor"), "Tensor[]" in parameters.replace("?", "")

    def tensors_of(arguments: tuple[Any, ...]) -> Any:
        groups = [each if isinstance(each, (list, tuple)) else [each] for each in arguments[:leading]]
        return [tensor for group in groups for tensor in group if tensor is not None]

    def checked_fake(*arguments: Any) -> Any:
        # One meta tensor is enough to come here, and the result must not pass for a real one.
        devices = [str(tensor.device) for tensor in tensors_of(arguments)]
        if len(set(devices)) > 1:
            raise ValueError(f"the operands of {name} must be on one device, but are on {', '.join(devices)}")
        return record.fake(*arguments)

    def with_all_tensors(function: Function) -> Function:
        def kernel(*arguments: Any) -> Any:
            result = function(*arguments)
            if not isinstance(result, (tuple, list)):
                return result
            return type(result)([tensors_of(arguments)[0].new_empty(0) if part is None else part for part in result])

        return kernel

    rules = name, leading if has_lists else 0, record.save, record.backward, record.tangent
    differentiate = autograd_node(compute, *rules, is_dispatched=False)
    _LIBRARY.impl(name, autograd_node(operator, *rules, is_dispatched=True), "Autograd")
    _LIBRARY.impl(name, untraced(torch.no_grad()(with_all_tensors(compute))), "CompositeExplicitAutograd")
    torch.library.register_fake(operator, with_all_tensors(checked_fake), lib=_LIBRARY)
    torch.library.register_vmap(operator, record.batch or _sample_by_sample(operator), lib=_LIBRARY)

    def dispatch(*arguments: Any) -> Any:
        if not any([is_sharded(tensor) for tensor in tensors_of(arguments)]):  # noqa: C419
            tensors = savable(arguments[:leading]) if record.saves_operands else arguments[:leading]
            return operator(*tensors, *arguments[leading:])
        if shard is None:
            raise TypeError(f"{name} takes no DTensor; pass its full_tensor()")
        return shard(*arguments)

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling() or torch_compat.is_watched():
            return dispatch(*arguments)
        requires_grad = False
        for tensor in tensors_of(arguments) if has_lists else arguments[:leading]:
            if tensor is not None:
                if type(tensor) not in _PLAIN_TYPES or tensor.is_meta or not torch_compat.has_storage(tensor):
                    return dispatch(*arguments)
                requires_grad = requires_grad or tensor.requires_grad
        return differentiate(*arguments) if requires_grad and torch.is_grad_enabled() else alone(*arguments)

    return call


def may_write_out(*arguments: Any) -> bool:
    """Whether a kernel may fill `out` itself. No tracer would see that, so it gets an operator and a copy instead."""
    if torch.compiler.is_compiling() or torch_compat.is_recorded():
        return False
    for each in arguments:
        if isinstance(each, torch.Tensor) and (type(each) not in _PLAIN_TYPES or each.is_meta):
            return False
    return True


def _sample_by_sample(operator: Function) -> Function:
    def sample(argument: Any, axis: Any, index: int) -> Any:
        if isinstance(axis, (list, tuple)):
            return [sample(*each, index) for each in zip(argument, axis, strict=True)]
        return argument if axis is None else argument.select(axis, index)

    def batch(info: Any, axes: Any, *arguments: Any) -> tuple[Any, int]:
        results = [operator(*sample(arguments, axes, index)) for index in range(info.batch_size)]
        if isinstance(results[0], (tuple, list)):
            return type(results[0])(map(torch.stack, zip(*results, strict=True))), 0
        return torch.stack(results), 0

    return batch


# A compiler would drop a `clone`, and save its source.
_COPY = register(
    Operator("copy_operand(Tensor operand) -> Tensor", torch.Tensor.clone, lambda operand: torch.empty_like(operand))
)


def savable(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """Plain tensors or None. Where a compiled graph may save them, copies stand for those from inference mode."""
    if not (torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled()):
        return operands
    if not any([each is not None and each.requires_grad for each in operands]):  # noqa: C419
        return operands
    is_inference = torch_compat.is_traced_from_inference
    return (*[_COPY(each) if each is not None and is_inference(each) else each for each in operands],)
