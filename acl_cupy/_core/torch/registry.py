"""Registers an operator with PyTorch, and calls it by the cheapest route that PyTorch's state allows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..interop import torch_compat, untraced
from .derivatives import Function, autograd_node
from .records import Arguments, Operator, signature_of

_LIBRARY = torch.library.Library("acl_cupy", "DEF")
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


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


def register(record: Operator[Arguments]) -> Callable[[Arguments], Any]:
    """Defines the operator, and returns a function that calls it with a record of its arguments."""
    signature = signature_of(record)
    name, kind, shard, saves_operands = record.name, record.arguments, record.shard, record.saves_operands
    tensors, has_lists = signature.tensors, signature.has_lists
    _LIBRARY.define(signature.schema, tags=_TAGS)
    operator = getattr(torch.ops.acl_cupy, name).default

    def tensors_of(arguments: Arguments) -> Any:
        groups = [each if isinstance(each, (list, tuple)) else [each] for each in arguments[:tensors]]
        return [tensor for group in groups for tensor in group if tensor is not None]

    def checked_fake(arguments: Arguments) -> Any:
        # One meta tensor is enough to come here, and the result must not pass for a real one.
        devices = [str(tensor.device) for tensor in tensors_of(arguments)]
        if len(set(devices)) > 1:
            raise ValueError(f"the operands of {name} must be on one device, but are on {', '.join(devices)}")
        return record.fake(arguments)

    def as_kernel(rule: Function) -> Function:
        """The dispatcher passes the arguments by position, and takes no None for a result."""

        def kernel(*values: Any) -> Any:
            arguments = kind(*values)
            result = rule(arguments)
            if not isinstance(result, (tuple, list)):
                return result
            return type(result)([tensors_of(arguments)[0].new_empty(0) if part is None else part for part in result])

        return kernel

    def batch(info: Any, axes: Any, *values: Any) -> tuple[Any, int]:
        if record.batch:
            return record.batch(kind(*values), kind(*axes)), 0
        return _stacked([operator(*_sample(values, axes, index)) for index in range(info.batch_size)]), 0

    autograd = autograd_node(lambda arguments: operator(*arguments), record, signature, is_dispatched=True)
    _LIBRARY.impl(name, lambda *values: autograd(kind(*values)), "Autograd")
    _LIBRARY.impl(name, untraced(torch.no_grad()(as_kernel(record.compute))), "CompositeExplicitAutograd")
    torch.library.register_fake(operator, as_kernel(checked_fake), lib=_LIBRARY)
    torch.library.register_vmap(operator, batch, lib=_LIBRARY)
    differentiate = autograd_node(record.compute, record, signature, is_dispatched=False)
    alone = record.without_derivative or record.compute

    def dispatch(arguments: Arguments) -> Any:
        if not any([is_sharded(tensor) for tensor in tensors_of(arguments)]):  # noqa: C419
            return operator(*(savable(arguments) if saves_operands else arguments))
        if shard is None:
            raise TypeError(f"{name} takes no DTensor; pass its full_tensor()")
        return shard(arguments)

    def call(arguments: Arguments) -> Any:
        if torch.compiler.is_compiling() or torch_compat.is_watched():
            return dispatch(arguments)
        requires_grad = False
        for tensor in tensors_of(arguments) if has_lists else arguments[:tensors]:
            if tensor is not None:
                if type(tensor) not in _PLAIN_TYPES or tensor.is_meta or not torch_compat.has_storage(tensor):
                    return dispatch(arguments)
                requires_grad = requires_grad or tensor.requires_grad
        return differentiate(arguments) if requires_grad and torch.is_grad_enabled() else alone(arguments)

    return call


def may_write_out(*arguments: Any) -> bool:
    """Whether a kernel may fill `out` itself. No tracer would see that, so it gets an operator and a copy instead."""
    if torch.compiler.is_compiling() or torch_compat.is_recorded():
        return False
    for each in arguments:
        if isinstance(each, torch.Tensor) and (type(each) not in _PLAIN_TYPES or each.is_meta):
            return False
    return True


def _sample(value: Any, axis: Any, index: int) -> Any:
    if isinstance(axis, (list, tuple)):
        return [_sample(*each, index) for each in zip(value, axis, strict=True)]
    return value if axis is None else value.select(axis, index)


def _stacked(samples: list[Any]) -> Any:
    if isinstance(samples[0], (tuple, list)):
        return type(samples[0])(map(torch.stack, zip(*samples, strict=True)))
    return torch.stack(samples)


class _CopyArguments(NamedTuple):
    operand: torch.Tensor


# A compiler would drop a `clone`, and save its source.
_COPY = register(
    Operator(
        "copy_operand",
        _CopyArguments,
        compute=lambda arguments: arguments.operand.clone(),
        fake=lambda arguments: torch.empty_like(arguments.operand),
    )
)


def savable(arguments: Arguments) -> Arguments:
    """Where a compiled graph may save these plain tensors, copies stand for those from inference mode."""
    if not (torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled()):
        return arguments
    if not any([isinstance(each, torch.Tensor) and each.requires_grad for each in arguments]):  # noqa: C419
        return arguments
    return type(arguments)(*[_savable(each) for each in arguments])


def _savable(value: Any) -> Any:
    is_inference = isinstance(value, torch.Tensor) and torch_compat.is_traced_from_inference(value)
    return _COPY(_CopyArguments(value)) if is_inference else value
