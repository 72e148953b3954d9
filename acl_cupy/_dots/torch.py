"""The dot products as PyTorch operators.

`acl_cupy::vecdot` is all three functions, with the arguments of `compute`. `acl_cupy::dot` is its case with no axis
and no dtype, and shares its rules.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from .._core.torch.operands import promoted_type
from .._core.torch.records import Gradients, Operator
from .._core.torch.registry import check_tensor, may_write_out, register
from .eager import TYPE_NAMES, compute
from .kernels import check_sizes, check_vectors, vecdot_shape

_UNSIGNED = torch.uint8, torch.uint16, torch.uint32, torch.uint64


class VecdotArguments(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor
    conjugate: bool
    axis: int | None
    dtype: torch.dtype | None


class DotArguments(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor
    conjugate: bool

    @property
    def axis(self) -> None:
        return None

    @property
    def dtype(self) -> None:
        return None


Arguments = VecdotArguments | DotArguments


def result_type(x: Any, y: Any, axis: int | None, dtype: Any) -> torch.dtype:
    if dtype or axis is not None or any(of.is_floating_point() or of.is_complex() for of in (x, y)):
        return dtype or promoted_type(x, y)
    return torch.uint64 if x.dtype in _UNSIGNED and y.dtype in _UNSIGNED else torch.int64


def _compute(arguments: Arguments) -> Any:
    return compute(arguments.x, arguments.y, arguments.conjugate, arguments.axis, arguments.dtype)


def _fake(arguments: Arguments) -> Any:
    x, y, axis = arguments.x, arguments.y, arguments.axis
    shape = _result_shape((*x.shape,), (*y.shape,), arguments.conjugate, axis)
    return x.new_empty(shape, dtype=result_type(x, y, axis, arguments.dtype))


def _result_shape(x: tuple[int, ...], y: tuple[int, ...], conjugate: bool, axis: int | None) -> tuple[int, ...]:
    if axis is not None:
        return vecdot_shape(x, y, axis)
    (check_sizes if conjugate else check_vectors)(x, y)
    return ()


def _backward(arguments: Arguments, needs: Any, grad: Any) -> Gradients:
    x, y, axis, gradients = arguments.x, arguments.y, arguments.axis, {}
    if needs.x and arguments.conjugate:
        gradients["x"] = _gradient(x, grad.conj(), y, axis)
    elif needs.x:
        gradients["x"] = _gradient(x, grad, y.conj(), axis)
    if needs.y:
        gradients["y"] = _gradient(y, grad, x if arguments.conjugate else x.conj(), axis)
    return gradients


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
            sums = _VECDOT(VecdotArguments(grad.expand(full), other.expand(full), False, summed[0], wide))
            gradient = sums.unsqueeze(summed[0]).sum_to_size(shape).movedim(-1, axis)
        else:
            gradient = (grad * other.to(wide)).reshape(shape).movedim(-1, axis)
    return gradient if own.is_complex() else gradient.real


def _tangent(arguments: Arguments, tangents: Any) -> Any:
    pairs = [
        (x, y) for x, y in ((tangents.x, arguments.y), (arguments.x, tangents.y)) if x is not None and y is not None
    ]
    return sum(dot(x, y, arguments.conjugate, arguments.axis, arguments.dtype) for x, y in pairs)


def _batch(arguments: Arguments, axes: Any) -> Any:
    """All samples in one launch."""
    conjugate, axis, dtype = arguments.conjugate, arguments.axis, arguments.dtype
    x = arguments.x.unsqueeze(0) if axes.x is None else arguments.x.movedim(axes.x, 0)
    y = arguments.y.unsqueeze(0) if axes.y is None else arguments.y.movedim(axes.y, 0)
    rank = len(_result_shape((*x.shape[1:],), (*y.shape[1:],), conjugate, axis)) + 2
    dtype = result_type(x.new_empty([1] * (x.ndim - 1)), y.new_empty([1] * (y.ndim - 1)), axis, dtype)

    def rows(of: Any) -> Any:
        of = of.unsqueeze(-1).flatten(1) if axis is None else of.movedim(axis + (axis >= 0), -1)
        return of[(slice(None), *[None] * (rank - of.ndim))]

    return _VECDOT(VecdotArguments(rows(x), rows(y), conjugate, -1, dtype))


def _on_shards(arguments: Arguments) -> Any:
    """Shards' sums are added in 64 bits, and rounded once."""
    from .._core.torch.sharding import Shards

    x, y, conjugate, axis = arguments.x, arguments.y, arguments.conjugate, arguments.axis
    shape, dtype = _result_shape((*x.shape,), (*y.shape,), conjugate, axis), result_type(x, y, axis, arguments.dtype)

    def axes_of(of: Any) -> list[Any]:
        if axis is None:  # the shards of different shapes would not pair up
            return [*range(of.ndim)] if x.shape == y.shape else [None] * of.ndim
        others = [*range(len(shape) + 1 - of.ndim, len(shape))]
        return [*others[: axis % of.ndim], len(shape), *others[axis % of.ndim :]]

    shards = Shards({"x": (x, axes_of(x)), "y": (y, axes_of(y))})
    wide = torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else torch.int64
    sums = _VECDOT(VecdotArguments(**shards.local, conjugate=conjugate, axis=axis, dtype=wide))
    return shards.join(sums, range(len(shape)), shape).to(dtype)


_OPERATOR: Operator[Any] = Operator(
    "vecdot",
    VecdotArguments,
    _compute,
    _fake,
    backward=_backward,
    tangent=_tangent,
    batch=_batch,
    shard=_on_shards,
    saves_operands=True,
)
_VECDOT = register(_OPERATOR)
_DOT = register(_OPERATOR._replace(name="dot", arguments=DotArguments))


def dot(x: Any, y: Any, conjugate: bool, axis: int | None = None, dtype: Any = None, out: Any = None) -> Any:
    check_tensor("x", x)
    check_tensor("y", y)
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be one of PyTorch's types of {TYPE_NAMES}, but is {dtype!r}")
    if out is not None:
        return _into(out, x, y, conjugate, axis, dtype)
    if axis is None and dtype is None:
        return _DOT(DotArguments(x, y, conjugate))
    return _VECDOT(VecdotArguments(x, y, conjugate, axis, dtype))


def _into(out: Any, x: Any, y: Any, conjugate: bool, axis: int | None, dtype: Any) -> Any:
    check_tensor("out", out)
    tensors = {"x": x, "y": y, "out": out}
    for name, tensor in tensors.items():
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"out cannot be given while {name} requires a gradient; leave it out, or detach {name}")
    if may_write_out(x, y, out):
        return compute(x, y, conjugate, axis, dtype, out)
    result = _VECDOT(VecdotArguments(x, y, conjugate, axis, dtype or out.dtype))
    if (out.shape, out.dtype) != (result.shape, result.dtype):
        raise ValueError("out must have the result's shape and type")
    return out.copy_(result)
