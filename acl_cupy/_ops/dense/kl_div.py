"""Pointwise KL divergence and its gradients, over any strides, broadcasting and reduced axes.

The planners raise `ValueError` for shapes that do not fit together, or that leave more than 8 axes after merging.
A workspace is bounded by the card, and 0 for small inputs.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf, nan, prod
from typing import NamedTuple

from ..._device import Card, Kernel, Stream
from ..._device.declarations import I64, Address, Double
from ..._device.tickets import zeroed_tickets
from ..plan import Plan, Shape, Spec, planner
from ..types import FLOAT64
from . import walk
from .axes import broadcast_shape, padded_shape
from .packing import WalkTuning, spell_visitor
from .reduce import REAL_TYPES

_SOURCE, _INPUTS = walk.source("dense/kl_div.cu"), {"x": Address, "t": Address, "grad": Address}
_FLOAT, _HALF, _BFLOAT, _DOUBLE = ((name, "aligned") for name in ("float", "Half", "BFloat16", "double"))
_MAP = Kernel(
    _SOURCE,
    "kl_map_kernel",
    _INPUTS | {"first": Address, "second": Address, "walk": walk.Walk, "ignored": Double, "scale": Double},
    "threads",
    samples=[
        ("Loss<float, false, false>", spell_visitor(4, 4, _FLOAT, ("float", "shifted"), None, _FLOAT)),
        ("Gradients<float, true, false>", spell_visitor(8, 4, _BFLOAT, _HALF, ("float", "uniform"), _BFLOAT, _HALF)),
    ],
)
_SUM = Kernel(
    _SOURCE,
    "kl_sum_kernel",
    _INPUTS | walk.SUM_PARAMETERS | {"ignored": Double, "divisor": Double, "out_type": I64},
    "threads",
    samples=[
        ("Loss<float, false, true>", spell_visitor(8, 4, _HALF, _HALF, None), 1, 0),
        ("Gradients<double, false, false>", spell_visitor(2, 4, _DOUBLE, _DOUBLE, ("float", "fixed")), 2, 1),
    ],
)


class Formula(NamedTuple):
    """`sum(loss(input, target), axes) / divisor`. An empty sum is 0, and its mean (a `divisor` of 0) NaN."""

    axes: Shape | None  # of the broadcast shape, from 0: `()` reduces nothing, and None everything
    divisor: float = 1
    log_target: bool = False
    zero_target_is_nan: bool = False


@planner
def plan_loss(card: Card, input: Spec, target: Spec, out: Spec, formula: Formula) -> Plan:
    """`run(stream, input, target, out, workspace)` is one launch, in float64 if any of the three is, or else float32.

    `out` has the broadcast shape without the summed axes, or with them as 1; any one element serves a full reduction.
    """
    shape = broadcast_shape(input.shape, target.shape)
    summed = _summed_axes(shape, formula.axes)
    result = _with_reduced_axes("out", out, shape, summed)
    if 0 in result.shape:
        return Plan((out,), 0, lambda *_: None)
    workspace_bytes, launch = _launch(card, "Loss", shape, summed, [input, target, None], [result, None], formula)
    return Plan(
        (out,), workspace_bytes, lambda stream, x, t, out, workspace: launch(stream, x, t, 0, out, 0, workspace)
    )


@planner
def plan_gradients(
    card: Card, input: Spec, target: Spec, grad_output: Spec, gradients: tuple[Spec | None, ...], formula: Formula
) -> Plan:
    """`run(stream, input, target, grad_output, grad_input, grad_target, workspace)`. A gradient may be None.

    `grad_output` has a shape that the loss could have, or one element. Each gradient has its own argument's shape, and
    any type. That of a broadcast argument is summed by a launch of its own; otherwise one launch gives both.
    """
    shape = broadcast_shape(input.shape, target.shape)
    if prod(grad_output.shape) == 1:
        weights = grad_output._replace(shape=(), strides=())
    else:
        weights = _with_reduced_axes("grad_output", grad_output, shape, _summed_axes(shape, formula.axes))

    passes: dict[int | None, tuple[list[bool], list[Spec | None]]] = {}
    for which, (gradient, argument) in enumerate(zip(gradients, (input, target), strict=True)):
        if gradient and gradient.shape != argument.shape:
            raise ValueError(f"a gradient must have its argument's shape {argument.shape}, not {gradient.shape}")
        if gradient and 0 not in gradient.shape:
            summed = [own != size for own, size in zip(padded_shape(gradient.shape, len(shape)), shape, strict=True)]
            passes.setdefault(which if any(summed) else None, (summed, [None, None]))[1][which] = gradient

    if 0 in shape:
        formula = formula._replace(divisor=1)  # nothing was averaged, so the gradient is 0 and not NaN
    launches = [
        _launch(card, "Gradients", shape, summed, [input if outputs[1] else None, target, weights], outputs, formula)
        for summed, outputs in passes.values()
    ]

    def run(stream: Stream, *addresses: int) -> None:
        for _, launch in launches:
            launch(stream, *addresses)

    return Plan(gradients, max((workspace_bytes for workspace_bytes, _ in launches), default=0), run)


def _summed_axes(shape: Shape, axes: Shape | None) -> list[bool]:
    if axes and not all(0 <= axis < len(shape) for axis in axes):
        raise ValueError(f"axes {axes} are not all axes of shape {shape}")
    return [axes is None or axis in axes for axis in range(len(shape))]


def _with_reduced_axes(name: str, spec: Spec, shape: Shape, summed: list[bool]) -> Spec:
    """`spec` at the rank of `shape`, with a size of 1 along each summed axis."""
    full = tuple(1 if is_summed else size for size, is_summed in zip(shape, summed, strict=True))
    squeezed = tuple(size for size, is_summed in zip(shape, summed, strict=True) if not is_summed)
    if spec.shape == full:
        return spec
    if spec.shape != squeezed and (squeezed or prod(spec.shape) != 1):
        raise ValueError(f"{name} must have shape {squeezed}, not {spec.shape}")
    strides = iter(spec.strides)
    return spec._replace(shape=full, strides=tuple(0 if is_summed else next(strides) for is_summed in summed))


def _launch(
    card: Card,
    term: str,
    shape: Shape,
    summed: list[bool],
    inputs: list[Spec | None],
    outputs: list[Spec | None],
    formula: Formula,
) -> tuple[int, Callable[..., None]]:
    """The workspace's size, and a function of the stream, the five slots' addresses and the workspace."""
    is_float64 = any(spec.dtype == FLOAT64 for spec in inputs + outputs if spec)
    takes_log = not formula.log_target and (term == "Loss" or outputs[1] is not None)
    # A wider operand could bring the logarithm and the input closer than the rough logarithm's error.
    is_rough = takes_log and all(spec.dtype.itemsize == 2 for spec in inputs[:2] + outputs if spec)
    term += f"<{'double' if is_float64 else 'float'}, {bool(formula.log_target)}, {is_rough}>".lower()
    ignored, divisor, tuning = nan if formula.zero_target_is_nan else 0.0, float(formula.divisor), WalkTuning.on(card)

    if not walk.sums_anything(shape, summed):
        visitor, _, blocks, path, *_ = walk.schedule(card, shape, summed, inputs + outputs, is_float64)
        kernel, scale = _MAP.variant(tuning, term, visitor), 1 / divisor if divisor else inf

        def run_map(stream: Stream, x: int, t: int, grad: int, first: int, second: int, _: int) -> None:
            stream.launch(
                kernel, blocks, x=x, t=t, grad=grad, first=first, second=second, walk=path, ignored=ignored, scale=scale
            )

        return 0, run_map

    result, out = next((place, spec) for place, spec in enumerate(outputs) if spec)
    visitor, sums, blocks, path, tickets, partials, workspace_bytes = walk.schedule(
        card, shape, summed, [*inputs, out, None], is_float64, FLOAT64.itemsize
    )
    kernel, out_type = _SUM.variant(tuning, term, visitor, sums, result), REAL_TYPES[out.dtype]

    def run_sum(stream: Stream, x: int, t: int, grad: int, first: int, second: int, workspace: int) -> None:
        stream.launch(
            kernel, blocks, x=x, t=t, grad=grad, out=second if result else first, walk=path,
            tickets=tickets and zeroed_tickets(stream, workspace, tickets), partials=workspace + partials,
            ignored=ignored, divisor=divisor, out_type=out_type,
        )  # fmt: skip

    return workspace_bytes, run_sum
