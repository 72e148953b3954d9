"""The dot products as PyTorch operators."""

from __future__ import annotations

from typing import Any

import torch

from .._compute.dot import compute
from .derivatives import save_tensors
from .registry import Operator, check_tensor, register


def _fake(x: Any, y: Any, conjugate: bool) -> Any:
    common = torch.result_type(x, y)
    return x.new_empty((), dtype=common if common.is_floating_point or common.is_complex else torch.get_default_dtype())


def _save(ctx: Any, arguments: Any, output: Any) -> None:
    x, y, ctx.conjugate = arguments
    save_tensors(ctx, x, y)


def _backward(ctx: Any, grad: Any) -> tuple[Any, Any]:
    x, y = ctx.saved_tensors
    by_x = by_y = None
    if ctx.needs_input_grad[0]:
        by_x = grad.conj() * y.to(grad.dtype) if ctx.conjugate else grad * y.to(grad.dtype).conj()
        by_x = by_x if x.is_complex() else by_x.real
    if ctx.needs_input_grad[1]:
        by_y = grad * (x if ctx.conjugate else x.conj()).to(grad.dtype)
        by_y = by_y if y.is_complex() else by_y.real
    return by_x, by_y


def _tangent(arguments: Any, tangents: Any) -> Any:
    (x, y, conjugate), (dx, dy, _) = arguments, tangents
    return sum(_DOT(a, b, conjugate) for a, b in ((dx, y), (x, dy)) if a is not None and b is not None)


_DOT = register(
    Operator("dot(Tensor x, Tensor y, bool conjugate) -> Tensor", compute, _fake, _save, _backward, _tangent)
)


def dot(x: Any, y: Any, conjugate: bool) -> Any:
    check_tensor("y", y)
    return _DOT(x, y, conjugate)
