"""Registers a function as a PyTorch operator, and calls it by the cheapest route that PyTorch's state allows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .._interop.tensors import needs_derivative

Function = Callable[..., Any]

_LIBRARY = torch.library.Library("acl_cupy", "DEF")
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def _is_watched() -> bool:
    """Whether a mode, a tracer or a `torch.func` transform has to see each operator."""
    state = torch._C
    return bool(
        state._len_torch_dispatch_stack()
        or state._is_torch_function_mode_enabled()
        or state._are_functorch_transforms_active()
        or state._is_tracing()
    )


def _is_plain(tensor: Any) -> bool:
    return tensor is None or (type(tensor) in _PLAIN_TYPES and torch._C._has_storage(tensor) and not tensor.is_meta)


def _no_derivative(ctx: Any, *gradients: Any) -> Any:
    raise NotImplementedError("acl_cupy's KL divergences have first derivatives only")


def _no_tangent(ctx: Any, *tangents: Any) -> Any:
    raise NotImplementedError("acl_cupy's operators have reverse-mode derivatives only")


def _save_nothing(ctx: Any, inputs: Any, output: Any) -> None:
    pass


def _with_all_tensors(function: Function) -> Function:
    def kernel(*arguments: Any) -> Any:
        result = function(*arguments)
        if not isinstance(result, tuple):
            return result
        return tuple(arguments[0].new_empty(0) if part is None else part for part in result)

    return kernel


def register(
    schema: str, compute: Function, fake: Function, save: Function = _save_nothing, backward: Function = _no_derivative
) -> Function:
    """Defines `acl_cupy::<schema>`, whose tensor arguments come first, and returns a function that calls it.

    `save` and `backward` are those of an `autograd.Function`. `torch.library.register_autograd` would take them too,
    but it drops a forward-mode tangent without a word. Where `compute` returns None in a tuple, the operator may give
    an empty tensor.
    """
    name = _LIBRARY.define(schema, tags=_TAGS)
    operator = getattr(torch.ops.acl_cupy, name).default
    tensors = schema.partition("->")[0].count("Tensor")

    def is_direct(arguments: tuple[Any, ...]) -> bool:
        return all(map(_is_plain, arguments[:tensors])) and not _is_watched()

    def is_differentiated(arguments: tuple[Any, ...]) -> bool:
        return any(map(needs_derivative, arguments[:tensors]))

    def below_autograd(*arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*arguments)

    def node(forward: Function) -> Any:
        methods = {"forward": forward, "setup_context": save, "backward": backward, "jvp": _no_tangent}
        attributes = {key: staticmethod(method) for key, method in methods.items()}
        return type(f"acl_cupy_{name}", (torch.autograd.Function,), {**attributes, "generate_vmap_rule": True})

    dispatched = node(below_autograd)
    # `Function.apply` binds default arguments by reflection, which costs more than the rest of a call.
    apply_directly = super(torch.autograd.Function, node(compute)).apply

    def with_autograd(*arguments: Any) -> Any:
        return dispatched.apply(*arguments) if is_differentiated(arguments) else below_autograd(*arguments)

    def checked_fake(*arguments: Any) -> Any:
        # One meta tensor is enough to come here, and the result must not pass for a real one.
        devices = [str(tensor.device) for tensor in arguments[:tensors] if tensor is not None]
        if len(set(devices)) > 1:
            raise ValueError(f"the operands of {name} must be on one device, but are on {', '.join(devices)}")
        return fake(*arguments)

    # After a graph break, torch.compile would otherwise trace its way into the launch code.
    _LIBRARY.impl(name, torch._disable_dynamo(_with_all_tensors(compute)), "CompositeExplicitAutograd")
    _LIBRARY.impl(name, with_autograd, "Autograd")
    torch.library.register_fake(operator, _with_all_tensors(checked_fake), lib=_LIBRARY)

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return operator(*arguments)
        if is_direct(arguments):
            return apply_directly(*arguments) if is_differentiated(arguments) else compute(*arguments)
        return dispatched.apply(*arguments) if torch._C._are_functorch_transforms_active() else operator(*arguments)

    return call
