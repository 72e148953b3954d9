"""The dot products as PyTorch operators.

`acl_cupy::vecdot` is all three functions, with the arguments of `compute`. `acl_cupy::dot` is its case with no axis
and no dtype, and shares its rules.
"""

from __future__ import annotations

from typing import Any

import torch

from .._core.torch.derivatives import save_tensors
from .._core.torch.operands import promoted_type
from .._core.torch.registry import Operator, check_tensor, may_write_out, register
from .eager import TYPE_NAMES, compute
from .kernels import check_sizes, check_vectors, vecdot_shape

_UNSIGNED = torch.uint8, torch.uint16, torch.uint32, torch.uint64


def result_type(x: Any, y: Any, axis: int | None, dtype: Any) -> torch.dtype:
    if dtype or axis is not None or any(of.is_floating_point() or of.is_complex() for of in (x, y)):
        return dtype or promoted_type(x, y)
    return torch.uint64 if x.dtype in _UNSIGNED and y.dtype in _UNSIGNED else torch.int64


def _fake(x: Any, y: Any, conjugate: bool, axis: int | None = None, dtype: Any = None) -> Any:
    shape = _result_shape((*x.shape,), (*y.shape,), conjugate, axis)
    return x.new_empty(shape, dtype=result_type(x, y, axis, dtype))


def _result_shape(x: tuple[int, ...], y: tuple[int, ...], conjugate: bool, axis: int | None) -> tuple[int, ...]:
    if axis is not None:
        return vecdot_shape(x, y, axis)
    (check_sizes if conjugate else check_vectors)(x, y)
    return ()


def _save(ctx: Any, arguments: Any, output: Any) -> None:
    x, y, ctx.conjugate, ctx.axis = (*arguments, None)[:4]
    save_tensors(ctx, x, y)


def _backward(ctx: Any, grad: Any) -> tuple[Any, Any]:
    x, y = ctx.saved_tensors
    by_x = by_y = None
    if ctx.needs_input_grad[0]:
        by_x = _gradient(x, grad.conj(), y, ctx.axis) if ctx.conjugate else _gradient(x, grad, y.conj(), ctx.axis)
    if ctx.needs_input_grad[1]:
        by_y = _gradient(y, grad, x if ctx.conjugate else x.conj(), ctx.axis)
    return by_x, by_y


def _gradient(own: Any, grad: Any, other: Any, axis: int | None) -> Any:
    """`grad * other` in `own`'s shape. Where `own` was broadcast, the sum is a dot product again."""
    is_integer = not (other.is_floating_point() or other.is_complex())
    wide = torch.promote_types(own.dtype, torch.float64 if is_integer else other.dtype)
    wide = torch.promote_types(wide, grad.dtype)
    if axis is None:
        gradient = (grad * other.to(wide)).reshape(own.shape)
    else:
        shape = own.movedim(axis, -1).shape
        grad, other = grad.unsqueeze(-1), other.movedim(axis, -1)
        full = (*grad.shape[:-1], shape[-1])
        padded = (1,) * (len(full) - len(shape)) + (*shape,)
        summed = [place for place, size in enumerate(full) if size != padded[place]]
        if summed:
            sums = _VECDOT(grad.expand(full), other.expand(full), False, summed[0], wide)
            gradient = sums.unsqueeze(summed[0]).sum_to_size(shape).movedim(-1, axis)
        else:
            gradient = (grad * other.to(wide)).reshape(shape).movedim(-1, axis)
    return gradient if own.is_complex() else gradient.real


def _tangent(arguments: Any, tangents: Any) -> Any:
    (x, y, *options), (dx, dy, *_) = arguments, tangents
    return sum(dot(a, b, *options) for a, b in ((dx, y), (x, dy)) if a is not None and b is not None)


def _batch(info: Any, dims: Any, x: Any, y: Any, conjugate: bool, axis: int | None = None, dtype: Any = None) -> Any:
    """All samples in one launch."""
    x, y = (of.unsqueeze(0) if dim is None else of.movedim(dim, 0) for of, dim in zip((x, y), dims, strict=False))
    rank = len(_result_shape((*x.shape[1:],), (*y.shape[1:],), conjugate, axis)) + 2
    dtype = result_type(x.new_empty([1] * (x.ndim - 1)), y.new_empty([1] * (y.ndim - 1)), axis, dtype)

    def rows(of: Any) -> Any:
        of = of.unsqueeze(-1).flatten(1) if axis is None else of.movedim(axis + (axis >= 0), -1)
        return of[(slice(None), *[None] * (rank - of.ndim))]

    return _VECDOT(rows(x), rows(y), conjugate, -1, dtype), 0


def _on_shards(x: Any, y: Any, conjugate: bool, axis: int | None = None, dtype: Any = None) -> Any:
    """Shards' sums are added in 64 bits, and rounded once."""
    from .._core.torch.sharding import Shards

    shape, dtype = _result_shape((*x.shape,), (*y.shape,), conjugate, axis), result_type(x, y, axis, dtype)

    def axes_of(of: Any) -> list[Any]:
        if axis is None:  # the shards of different shapes would not pair up
            return [*range(of.ndim)] if x.shape == y.shape else [None] * of.ndim
        others = [*range(len(shape) + 1 - of.ndim, len(shape))]
        return [*others[: axis % of.ndim], len(shape), *others[axis % of.ndim :]]

    shards = Shards({"x": (x, axes_of(x)), "y": (y, axes_of(y))})
    wide = torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else torch.int64
    return shards.join(_VECDOT(*shards.local, conjugate, axis, wide), range(len(shape)), shape).to(dtype)


_RULES = compute, _fake, _save, _backward, _tangent, _batch, _on_shards
_DOT = register(Operator("dot(Tensor x, Tensor y, bool conjugate) -> Tensor", *_RULES, saves_operands=True))
_VECDOT = register(
    Operator(
        "vecdot(Tensor x, Tensor y, bool conjugate, int? axis, ScalarType? dtype) -> Tensor",
        *_RULES,
        saves_operands=True,
    )
)


def dot(x: Any, y: Any, conjugate: bool, axis: int | None = None, dtype: Any = None, out: Any = None) -> Any:
    check_tensor("x", x)
    check_tensor("y", y)
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be one of PyTorch's types of {TYPE_NAMES}, but is {dtype!r}")
    if out is not None:
        return _into(out, x, y, conjugate, axis, dtype)
    return _DOT(x, y, conjugate) if axis is None and dtype is None else _VECDOT(x, y, conjugate, axis, dtype)


def _into(out: Any, x: Any, y: Any, conjugate: bool, axis: int | None, dtype: Any) -> Any:
    check_tensor("out", out)
    tensors = {"x": x, "y": y, "out": out}
    for name, tensor in tensors.items():
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"out cannot be given while {name} requires a gradient; leave it out, or detach {name}")
    if may_write_out(x, y, out):
        return compute(x, y, conjugate, axis, dtype, out)
    result = _VECDOT(x, y, conjugate, axis, dtype or out.dtype)
    if (out.shape, out.dtype) != (result.shape, result.dtype):
        raise ValueError("out must have the result's shape and type")
    return out.copy_(result)
