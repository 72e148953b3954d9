"""Dot products of arrays: along one axis of each, or of all their elements. Each is one launch."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from ..._device import Card, Kernel, Stream
from ..._device.declarations import Address
from ..._device.tickets import zeroed_tickets
from ..plan import Plan, Shape, Spec, packed_spec, planner, row_major_strides
from . import dot, walk
from .axes import axes_of, broadcast_shape, merged
from .packing import WalkTuning, spell_visitor
from .products import DotResult, Signs, choose_products


def _sample(products: str, x: str, y: str, size: int, is_float64: bool) -> tuple[str, str, int, bool]:
    """A sum down columns, where a thread holds several sums."""
    return products, spell_visitor(size, 4, (x, "aligned"), (y, "shifted"), None), size, is_float64


_VECDOT = Kernel(
    walk.source("dense/vecdot.cu"),
    "vecdot_kernel",
    {"x": Address, "y": Address, "result": DotResult} | walk.SUM_PARAMETERS,
    "threads",
    samples=[
        _sample("SparingProducts", "BFloat16", "BFloat16", 4, False),
        _sample("FloatProducts<Complex<float>, Complex<float>>", "Complex<float>", "Complex<float>", 2, True),
        _sample("SplitProducts<u8, i64>", "u8", "i64", 2, True),
        _sample("IntegerProducts", "int", "int", 4, False),
    ],
)


def vecdot_shape(x: Shape, y: Shape, axis: int) -> Shape:
    """As in NumPy, `axis` counts in each operand by itself, and the other axes broadcast. Sizes may be symbolic."""
    for name, shape in (("x", x), ("y", y)):
        if not -len(shape) <= axis < len(shape):
            raise ValueError(f"axis must be an axis of {name}, whose shape is {shape}, but is {axis}")
    if x[axis] != y[axis]:
        raise ValueError(f"x and y must have one length along axis {axis}, but have shapes {x} and {y}")
    try:
        return broadcast_shape(_moved_last(x, axis)[:-1], _moved_last(y, axis)[:-1])
    except ValueError:
        raise ValueError(f"x and y must broadcast apart from axis {axis}, but have shapes {x} and {y}") from None


@planner
def plan_along(card: Card, x: Spec, y: Spec, out: Spec, axis: int, signs: Signs) -> Plan:
    """`run(stream, x, y, out, workspace)`, where `out` has the `vecdot_shape` and any strides."""
    x, y = (of._replace(shape=_moved_last(of.shape, axis), strides=_moved_last(of.strides, axis)) for of in (x, y))
    return _plan_walk(card, (*out.shape, x.shape[-1]), x, y, out, signs)


@planner
def flat_stride(spec: Spec) -> int | None:
    """The step between the elements in row-major order, if it is always the same."""
    axes = merged(reversed(axes_of(spec.shape, [spec])), keeps_order=True)
    return 1 if not axes or 0 in spec.shape else axes[0].strides[0] if len(axes) == 1 else None


def check_sizes(x: Shape, y: Shape) -> None:
    if prod(x) != prod(y):
        raise ValueError(f"x and y must have the same number of elements, but have shapes {x} and {y}")


@planner
def plan_flattened(card: Card, x: Spec, y: Spec, result_type: np.dtype, signs: Signs) -> Plan:
    """As `dot.plan`, of the elements in row-major order. If the shapes differ, one must have a `flat_stride`."""
    check_sizes(x.shape, y.shape)
    shape = x.shape if flat_stride(x) is None else y.shape if flat_stride(y) is None else (prod(x.shape),)
    x, y = _reshaped(x, shape), _reshaped(y, shape)
    if len(shape) == 1:
        return dot.plan(card, x, y, result_type, signs)
    return _plan_walk(card, shape, x, y, packed_spec((), result_type), signs)


def _moved_last(values: Sequence[int], axis: int) -> Shape:
    return *values[:axis], *values[axis % len(values) + 1 :], values[axis]


def _reshaped(spec: Spec, shape: Shape) -> Spec:
    if spec.shape == shape:
        return spec
    step = flat_stride(spec)
    assert step is not None
    return spec._replace(shape=shape, strides=tuple(step * stride for stride in row_major_strides(shape)))


def _plan_walk(card: Card, shape: Shape, x: Spec, y: Spec, out: Spec, signs: Signs) -> Plan:
    """Sums over the last axes of `shape`, those that `out` lacks."""
    spelled, sum_bytes, result = choose_products(card, x.dtype, y.dtype, out.dtype, signs)
    if 0 in out.shape:
        return Plan((out,), 0, lambda *_: None)
    lacking = len(shape) - len(out.shape)
    padded = out._replace(shape=out.shape + (1,) * lacking, strides=out.strides + (0,) * lacking)
    summed, is_float64 = [False] * len(out.shape) + [True] * lacking, max(x.dtype.itemsize, y.dtype.itemsize) >= 8
    visitor, sums, blocks, path, tickets, partials, workspace_bytes = walk.schedule(
        card, shape, summed, [x, y, None, padded, None], is_float64, sum_bytes
    )
    kernel = _VECDOT.variant(WalkTuning.on(card), spelled, visitor, sums, is_float64)

    def run(stream: Stream, x: int, y: int, out: int, workspace: int) -> None:
        cleared = tickets and zeroed_tickets(stream, workspace, tickets)
        stream.launch(
            kernel, blocks, x=x, y=y, result=result, out=out, walk=path, tickets=cleared, partials=workspace + partials
        )

    return Plan((out,), workspace_bytes, run)
