"""Pointwise KL divergence and its gradients, over any strides, broadcasting and reduced axes.

The builders raise `ValueError` for shapes that do not fit together, or that leave more than 8 axes after merging.
A workspace is bounded by the card, and 0 for small inputs.
"""

from __future__ import annotations

from math import inf, nan, prod
from typing import NamedTuple

from .._core.device import Card, Kernel
from .._core.device.declarations import I64, Address, Argument, Double
from .._core.program import Program
from .._core.specs import Shape, Spec, cached
from .._core.types import FLOAT64, REAL_TYPES
from .._core.walk.axes import broadcast_shape, padded_shape
from .._core.walk.packing import WalkTuning, spell_visitor
from .._core.walk.schedule import SUM_PARAMETERS, Walk, schedule, sums_anything, walk_source

_SOURCE, _INPUTS = walk_source("kl/kl_div.cu"), {"x": Address, "t": Address, "grad": Address}
_FLOAT, _HALF, _BFLOAT, _DOUBLE = ((name, "aligned") for name in ("float", "Half", "BFloat16", "double"))
_MAP = Kernel(
    _SOURCE,
    "kl_map_kernel",
    _INPUTS | {"first": Address, "second": Address, "walk": Walk, "ignored": Double, "scale": Double},
    "threads",
    samples=[
        ("Loss<float, false, false>", spell_visitor(4, 4, _FLOAT, ("float", "shifted"), None, _FLOAT)),
        ("Gradients<float, true, false>", spell_visitor(8, 4, _BFLOAT, _HALF, ("float", "uniform"), _BFLOAT, _HALF)),
    ],
)
_SUM = Kernel(
    _SOURCE,
    "kl_sum_kernel",
    _INPUTS | SUM_PARAMETERS | {"ignored": Double, "divisor": Double, "out_type": I64},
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


@cached
def loss_program(card: Card, input: Spec, target: Spec, out: Spec, formula: Formula) -> Program:
    """It takes `input, target, out`, and is one launch, in float64 if any of the three is, or else float32.

    `out` has the broadcast shape without the summed axes, or with them as 1; any one element serves a full reduction.
    """
    shape = broadcast_shape(input.shape, target.shape)
    summed = _summed_axes(shape, formula.axes)
    result = _with_reduced_axes("out", out, shape, summed)
    p = Program(card)
    x, t, loss = p.input(input), p.input(target), p.output(out).viewed_as(result)
    if 0 not in result.shape:
        _launch(p, "Loss", shape, summed, [x, t, None], [loss, None], formula)
    return p


@cached
def gradients_program(
    card: Card, input: Spec, target: Spec, grad_output: Spec, gradients: tuple[Spec | None, ...], formula: Formula
) -> Program:
    """It takes `input, target, grad_output, grad_input, grad_target`. A gradient may be None.

    `grad_output` has a shape that the loss could have, or one element. Each gradient has its own argument's shape, and
    any type. That of a broadcast argument is summed by a launch of its own; otherwise one launch gives both.
    """
    shape = broadcast_shape(input.shape, target.shape)
    if prod(grad_output.shape) == 1:
        weights = grad_output._replace(shape=(), strides=())
    else:
        weights = _with_reduced_axes("grad_output", grad_output, shape, _summed_axes(shape, formula.axes))

    p = Program(card)
    x, t, upstream = p.input(input), p.input(target), p.input(weights)
    passes: dict[int | None, tuple[list[bool], list[Argument | None]]] = {}
    for which, (gradient, argument) in enumerate(zip(gradients, (input, target), strict=True)):
        written = p.output(gradient)
        if gradient and gradient.shape != argument.shape:
            raise ValueError(f"a gradient must have its argument's shape {argument.shape}, not {gradient.shape}")
        if gradient and 0 not in gradient.shape:
            summed = [own != size for own, size in zip(padded_shape(gradient.shape, len(shape)), shape, strict=True)]
            passes.setdefault(which if any(summed) else None, (summed, [None, None]))[1][which] = written

    if 0 in shape:
        formula = formula._replace(divisor=1)  # nothing was averaged, so the gradient is 0 and not NaN
    for summed, outputs in passes.values():
        with p.scope():
            _launch(p, "Gradients", shape, summed, [x if outputs[1] else None, t, upstream], outputs, formula)
    return p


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
    p: Program,
    term: str,
    shape: Shape,
    summed: list[bool],
    inputs: list[Argument | None],
    outputs: list[Argument | None],
    formula: Formula,
) -> None:
    (x, t, grad), (first, second) = inputs, outputs
    is_float64 = any(array.spec.dtype == FLOAT64 for array in inputs + outputs if array)
    takes_log = not formula.log_target and (term == "Loss" or second is not None)
    # A wider operand could bring the logarithm and the input closer than the rough logarithm's error.
    is_rough = takes_log and all(array.spec.dtype.itemsize == 2 for array in (x, t, first, second) if array)
    term += f"<{'double' if is_float64 else 'float'}, {bool(formula.log_target)}, {is_rough}>".lower()
    shared = {"x": x, "t": t, "grad": grad, "ignored": nan if formula.zero_target_is_nan else 0.0}
    read, written = ([array.spec if array else None for array in arrays] for arrays in (inputs, outputs))
    divisor, tuning = formula.divisor, WalkTuning.on(p.card)

    if not sums_anything(shape, summed):
        walk = schedule(p.card, shape, summed, read + written, is_float64)
        kernel, scale = _MAP.variant(tuning, term, walk.visitor), 1 / divisor if divisor else inf
        p.launch(kernel, walk.blocks, first=first, second=second, walk=walk.walk, scale=scale, **shared)
        return
    result, out = next((place, array) for place, array in enumerate(outputs) if array)
    walk = schedule(p.card, shape, summed, [*read, out.spec, None], is_float64, FLOAT64.itemsize)
    kernel, out_type = _SUM.variant(tuning, term, walk.visitor, walk.sums, result), REAL_TYPES[out.spec.dtype]
    p.launch(kernel, walk.blocks, out=out, divisor=divisor, out_type=out_type, **shared, **walk.sum_parameters(p))
