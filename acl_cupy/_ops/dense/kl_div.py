"""Pointwise KL divergence and its gradients, over any strides, broadcasting and reduced axes.

`forward` and `backward` only plan, so that the caller can find the workspace:

    job = forward(stream.card.multiprocessors, input, target, out, axes=None, divisor=batch_size)
    job.run(stream, workspace_of(job.workspace_bytes))

Both raise `ValueError` for shapes that do not fit together, or that leave more than 8 axes after merging.
"""

from __future__ import annotations

from functools import lru_cache
from math import nan, prod
from typing import NamedTuple

from ..._device import Kernel, Source, Stream, Variant
from ..plan import Array, Shape, Spec
from ..types import FLOAT64
from . import walk
from .axes import broadcast_shape, padded_shape
from .packing import spell_operands
from .reduce import THREADS, ready_scratch

_SOURCE = Source("dense/kl_div.cu", None, **walk.CONSTANTS)
_FLOAT, _HALF, _BFLOAT, _DOUBLE = ((name, "aligned") for name in ("float", "Half", "BFloat16", "double"))
_MAP = Kernel(
    _SOURCE,
    "kl_map_kernel",
    f"P P P P P d {walk.WALK}",
    THREADS,
    samples=[
        ("Loss<float, false, false>", spell_operands(4, 4, _FLOAT, ("float", "shifted"), None, _FLOAT)),
        ("Gradients<float, true, false>", spell_operands(8, 4, _BFLOAT, _HALF, ("float", "uniform"), _BFLOAT, _HALF)),
    ],
)
_SUM = Kernel(
    _SOURCE,
    "kl_sum_kernel",
    f"P P P P d {walk.WALK} P P",
    THREADS,
    samples=[
        ("Loss<float, false, true>", spell_operands(8, 4, _HALF, _HALF, None), 1, 0),
        ("Gradients<double, false, false>", spell_operands(2, 4, _DOUBLE, _DOUBLE, ("float", "fixed")), 2, 1),
    ],
)


class _Launch(NamedTuple):
    kernel: Variant
    plan: walk.Plan
    outputs: tuple[int, int]  # which of the job's addresses go in the two output slots


class Job(NamedTuple):
    """Planned launches, bound to their operands. `workspace_bytes` is bounded by the card, and 0 for small inputs."""

    launches: tuple[_Launch, ...]
    workspace_bytes: int
    addresses: tuple[int, int, int, int, int]
    ignored: float

    def run(self, stream: Stream, workspace: int) -> None:
        """Queues the work. The workspace may hold junk and have any alignment; it may be 0 if `workspace_bytes` is."""
        at = self.addresses
        for kernel, plan, (first, second) in self.launches:
            x, y, z, first_origin, second_origin = plan.origins
            operands = at[0] + x, at[1] + y, at[2] + z, at[first] + first_origin
            if plan.sums:
                tickets = ready_scratch(stream, workspace, False, plan.tickets) if plan.tickets else 0
                stream.launch(
                    kernel, plan.blocks, *operands, self.ignored, plan.walk, tickets, tickets + plan.partials_offset
                )
            else:
                stream.launch(kernel, plan.blocks, *operands, at[second] + second_origin, self.ignored, plan.walk)


def forward(
    multiprocessors: int,
    input: Array,
    target: Array,
    out: Array,
    axes: Shape | None,
    divisor: float = 1,
    log_target: bool = False,
    zero_target_is_nan: bool = False,
) -> Job:
    """Plans `out = sum(loss(input, target), axes) / divisor`, in one launch.

    `axes` index the broadcast shape, from 0: `()` reduces nothing, and None everything. `out` has the broadcast shape
    without those axes, or with them as 1; any one-element `out` serves a full reduction. An empty sum is 0, and its
    mean (a `divisor` of 0) NaN. The loss is computed in float64 if any of the three tensors is, otherwise in float32.
    """
    layouts = input.spec, target.spec, out.spec
    launches, workspace_bytes = _plan_forward(multiprocessors, *layouts, axes, divisor, log_target)
    addresses = input.address, target.address, 0, out.address, 0
    return Job(launches, workspace_bytes, addresses, nan if zero_target_is_nan else 0.0)


def backward(
    multiprocessors: int,
    grad_output: Array,
    input: Array,
    target: Array,
    grad_input: Array | None,
    grad_target: Array | None,
    axes: Shape | None,
    divisor: float = 1,
    log_target: bool = False,
    zero_target_is_nan: bool = False,
) -> Job:
    """Plans the gradients of `forward` with the same last four arguments. A gradient that is None is not computed.

    `grad_output` has a shape that `out` could have, or one element. Each gradient has its own argument's shape, and
    any type. That of a broadcast argument is summed by a launch of its own; otherwise one launch gives both.
    """
    layouts = grad_output.spec, input.spec, target.spec
    gradients = grad_input and grad_input.spec, grad_target and grad_target.spec
    launches, workspace_bytes = _plan_backward(multiprocessors, *layouts, *gradients, axes, divisor, log_target)
    outputs = grad_input.address if grad_input else 0, grad_target.address if grad_target else 0
    addresses = input.address, target.address, grad_output.address, *outputs
    return Job(launches, workspace_bytes, addresses, nan if zero_target_is_nan else 0.0)


_Planned = tuple[tuple[_Launch, ...], int]


@lru_cache(1024)
def _plan_forward(
    multiprocessors: int,
    input: Spec,
    target: Spec,
    out: Spec,
    axes: Shape | None,
    divisor: float,
    log_target: bool,
) -> _Planned:
    x, t = input, target
    shape = broadcast_shape(x.shape, t.shape)
    summed = _summed_axes(shape, axes)
    result = _with_reduced_axes("out", out, shape, summed)
    if 0 in result.shape:
        return (), 0
    launch = _plan_launch(multiprocessors, "Loss", shape, summed, [x, t, None], [result, None], divisor, log_target)
    return (launch,), launch.plan.workspace_bytes


@lru_cache(1024)
def _plan_backward(
    multiprocessors: int,
    grad_output: Spec,
    input: Spec,
    target: Spec,
    grad_input: Spec | None,
    grad_target: Spec | None,
    axes: Shape | None,
    divisor: float,
    log_target: bool,
) -> _Planned:
    x, t, weights = input, target, grad_output
    shape = broadcast_shape(x.shape, t.shape)
    if prod(weights.shape) == 1:
        weights = weights._replace(shape=(), strides=())
    else:
        weights = _with_reduced_axes("grad_output", weights, shape, _summed_axes(shape, axes))

    # Gradients that sum nothing share a launch.
    passes: dict[int | None, tuple[list[bool], list[Spec | None]]] = {}
    for which, (key, argument) in enumerate([(grad_input, x), (grad_target, t)]):
        if key is None:
            continue
        gradient = key
        if gradient.shape != argument.shape:
            raise ValueError(f"a gradient must have its argument's shape {argument.shape}, not {gradient.shape}")
        if 0 not in gradient.shape:
            summed = [own != size for own, size in zip(padded_shape(gradient.shape, len(shape)), shape, strict=True)]
            passes.setdefault(which if any(summed) else None, (summed, [None, None]))[1][which] = gradient

    divisor = 1 if 0 in shape else divisor  # nothing was averaged, so the gradient is 0 and not NaN
    launches = tuple(
        _plan_launch(multiprocessors, "Gradients", shape, summed, [x, t, weights], outputs, divisor, log_target)
        for summed, outputs in passes.values()
    )
    return launches, max((launch.plan.workspace_bytes for launch in launches), default=0)


def _summed_axes(shape: Shape, axes: Shape | None) -> list[bool]:
    if axes and not all(0 <= axis < len(shape) for axis in axes):
        raise ValueError(f"axes {axes} are not all axes of shape {shape}")
    return [axes is None or axis in axes for axis in range(len(shape))]


def _with_reduced_axes(name: str, layout: Spec, shape: Shape, summed: list[bool]) -> Spec:
    """`layout` at the rank of `shape`, with a size of 1 along each summed axis."""
    full = tuple(1 if is_summed else size for size, is_summed in zip(shape, summed, strict=True))
    squeezed = tuple(size for size, is_summed in zip(shape, summed, strict=True) if not is_summed)
    if layout.shape == full:
        return layout
    if layout.shape != squeezed and (squeezed or prod(layout.shape) != 1):
        raise ValueError(f"{name} must have shape {squeezed}, not {layout.shape}")
    strides = iter(layout.strides)
    return layout._replace(shape=full, strides=tuple(0 if is_summed else next(strides) for is_summed in summed))


def _plan_launch(
    multiprocessors: int,
    term: str,
    shape: Shape,
    summed: list[bool],
    inputs: list[Spec | None],
    outputs: list[Spec | None],
    divisor: float,
    log_target: bool,
) -> _Launch:
    is_float64 = any(layout.dtype == FLOAT64 for layout in inputs + outputs if layout)
    takes_log = not log_target and (term == "Loss" or outputs[1] is not None)
    # A wider operand could bring the logarithm and the input closer than the rough logarithm's error.
    is_rough = takes_log and all(layout.dtype.itemsize == 2 for layout in inputs[:2] + outputs if layout)
    if term == "Gradients" and outputs[1] is None:
        inputs = [None, *inputs[1:]]
    result = int(outputs[0] is None)
    is_sum = walk.sums_anything(shape, summed)
    slots = [*inputs, outputs[result], None] if is_sum else inputs + outputs
    plan = walk.plan(multiprocessors, shape, summed, slots, divisor, is_float64)
    spelled = f"{term}<{'double' if is_float64 else 'float'}, {str(bool(log_target)).lower()}, {str(is_rough).lower()}>"
    if is_sum:
        return _Launch(_SUM[spelled, plan.operands, plan.sums, result], plan, (3 + result, 4))
    return _Launch(_MAP[spelled, plan.operands], plan, (3, 4))
