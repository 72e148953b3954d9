"""The gradient of `coalesce`. Every reduction is a weighted sum of its run, so its adjoint spreads and then weighs."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from ..._core.interop import context_for
from ..._core.interop.torch_compat import needs_derivative, refuse_tracing
from .. import edges
from ..kernels.edges import reduced as reduced_runs


def coalesce(indices: Any, values: Any, shape: Any, reduce: str) -> tuple[Any, Any]:
    refuse_tracing("coalesce")
    if isinstance(values, torch.Tensor) and needs_derivative(values):
        return _Coalesce.apply(indices, values, shape, reduce)
    return edges.coalesce(indices, values, shape, reduce)[:2]


class _Runs(NamedTuple):
    """`edges.Runs` as tensors."""

    order: Any
    starts: Any
    numbers: Any


class _Coalesce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, indices: Any, values: Any, shape: Any, reduce: str) -> tuple[Any, Any]:
        joined, reduced, context, runs = edges.coalesce(indices, values.detach(), shape, reduce, keeps_order=True)
        kept = map(context.deliver, (runs.joined.payload, runs.starts, runs.numbers(context)))
        ctx.reduce = reduce
        ctx.save_for_backward(*kept, *((values, reduced) if reduce in ("max", "min") else ()))
        return joined, reduced

    @staticmethod
    def backward(ctx: Any, _: Any, grad: Any) -> tuple[Any, ...]:
        order, starts, numbers, *compared = ctx.saved_tensors
        runs, per_entry = _Runs(order, starts, numbers), (-1, *[1] * (grad.ndim - 1))
        grad = grad.to_dense()  # as an embedding's or a gather's may be sparse
        if ctx.reduce == "sum":
            spread = _Spread.apply(grad, runs)
        elif ctx.reduce == "mean":
            spread = _Spread.apply(_divided(grad, starts.diff().view(per_entry)), runs)
        elif compared:
            values, extremes = (each.detach() for each in compared)
            wins = (values == extremes.index_select(0, numbers)) | values.isnan()
            spread = _Spread.apply(_divided(grad, _Sum.apply(wins.to(starts.dtype), runs)), runs).where(wins, 0)
        else:
            chosen = order[starts[:-1] if ctx.reduce == "first" else starts[1:] - 1]
            spread = grad.new_zeros((len(order), *grad.shape[1:])).index_copy(0, chosen.long(), grad)
        return None, spread, None, None


def _divided(grad: Any, counts: Any) -> Any:
    """A 16-bit float cannot hold a count."""
    return (grad.to(torch.promote_types(grad.dtype, torch.float32)) / counts).to(grad.dtype)


class _Spread(torch.autograd.Function):
    """Each entry gets its run's value. PyTorch's own adjoint of this adds in an order that changes."""

    @staticmethod
    def forward(ctx: Any, values: Any, runs: _Runs) -> Any:
        ctx.runs = runs
        return values.index_select(0, runs.numbers)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, None]:
        return _Sum.apply(grad, ctx.runs), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Any, runs: _Runs) -> Any:
        ctx.runs, context, features = runs, context_for("values", values), values.shape[1:]
        table = values.detach().reshape(len(values), math.prod(features))
        arrays = [context.view(each) for each in (table, runs.order, runs.starts)]
        program = reduced_runs(context.stream.card, arrays[0].spec, tuple(features), len(runs.starts) - 1, "sum")
        return context.deliver(context.execute(program, *(each.address for each in arrays))[0])

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, None]:
        return _Spread.apply(grad, ctx.runs), None
