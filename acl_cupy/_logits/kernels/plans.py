"""Plans for the losses from logits: a forward pass, its two halves for shards of a vocabulary, and a backward pass.

The inputs of each are the fields of `LossInputs`, in order, as far as the plan has them.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from ..._core.device import Card, Stream
from ..._core.specs import Plan, Shape, Spec, Workspace, cached, packed_spec
from . import losses
from .kernels import LossInputs
from .launches import LossSpecs, Traversal, merge_launch, packed_options
from .losses import Loss

_inputs = functools.partial(tuple.__new__, LossInputs)  # skips the constructor that `NamedTuple` writes in Python


def _results(loss: Loss, tokens: Shape, real: np.dtype, reduction: str) -> tuple[Spec, Spec | None, Spec]:
    """The divergence, the cross-entropy and the saved numbers."""
    result = packed_spec(tokens if reduction == "none" else (), real)
    saved = packed_spec((losses.saved_size(loss, math.prod(tokens)),), losses.number_type(loss, real))
    return result, result if loss.has_labels else None, saved


@cached
def plan_forward(card: Card, loss: Loss, specs: LossSpecs, reduction: str, saves: bool) -> Plan:
    """The outputs are the divergence and the cross-entropy and, if it `saves`, the saved numbers and the witness."""
    call, workspace = Traversal(card, loss, LossSpecs(*specs)), Workspace()
    result, label_result, saved_spec = _results(loss, call.tokens, call.real, reduction)
    outputs = result, label_result, saved_spec if saves else None, call.witness() if saves else None
    if loss.exchanges == 1:
        tally = call.tally("first", reduction, workspace, results_only=not saves)

        def run(
            stream: Stream, x: int, t: int, indices: int, mask: int, heat: int, inverse: float, shard: int,
            divergence: int, cross_entropy: int, saved: int, witness: int, work: int,
        ) -> None:  # fmt: skip
            inputs = _inputs((x, t, indices, mask, heat, inverse, shard, saved, witness))
            tally(stream, inputs, divergence, cross_entropy, 0, work)

        return Plan(outputs, workspace.nbytes, run)

    normalisers = workspace.reserve(0 if saves else saved_spec.shape[0] * saved_spec.dtype.itemsize)
    first = call.tally("first", reduction if loss.has_labels else "none", workspace)
    second = call.tally("second", reduction, workspace)

    def run_twice(stream: Stream, *places: Any) -> None:
        *inputs, divergence, cross_entropy, saved, witness, work = places
        saved = saved or work + normalisers
        first(stream, _inputs((*inputs, saved, witness)), 0, cross_entropy, 0, work)
        second(stream, _inputs((*inputs, saved, 0)), divergence, 0, 0, work)

    return Plan(outputs, workspace.nbytes, run_twice)


@cached
def plan_states(card: Card, loss: Loss, specs: LossSpecs, second: bool) -> Plan:
    """A pass over one shard. The outputs are its tokens' states and their witness.

    The last input is 0, or for the `second` pass the numbers that the first merge saved.
    """
    call, workspace = Traversal(card, loss, LossSpecs(*specs)), Workspace()
    tally = call.tally("second" if second else "first", "none", workspace)

    def run(stream: Stream, *places: Any) -> None:
        *inputs, states, witness, work = places
        if math.prod(call.tokens):
            tally(stream, _inputs((*inputs, witness)), 0, 0, states, work)

    states = packed_spec((*call.tokens, losses.state_size(loss, second)), losses.number_type(loss, call.real))
    return Plan((states, call.witness()), workspace.nbytes, run)


@cached
def plan_merge(
    card: Card, loss: Loss, states: Spec, real: np.dtype, temperature: np.dtype | None, reduction: str, second: bool
) -> Plan:
    """From the C-contiguous states of all shards to the divergence, the cross-entropy and the saved numbers.

    The inputs are the states, the temperature, its inverse, and 0 or the numbers that the first merge saved.
    """
    size, number, tokens = losses.state_size(loss, second), losses.number_type(loss, real), states.shape[1:-1]
    if len(states.shape) < 2 or not states.shape[0] or states.shape[-1] != size or states.dtype != number:
        raise ValueError(
            f"states must be {size} numbers of {number} per shard and token, but have shape {states.shape}"
        )
    workspace, options = Workspace(), packed_options(loss, temperature)
    policy = losses.policy(loss, real, "second" if second else "first")
    merge = merge_launch(card, policy, options, math.prod(tokens), states.shape[0], reduction, workspace)
    result, label_result, saved_spec = _results(loss, tokens, real, reduction)

    def run(stream: Stream, states: int, temperature: int, inverse: float, earlier: int, *places: int) -> None:
        divergence, cross_entropy, saved, work = places
        if second:
            stream.copy(saved, earlier, saved_spec.shape[0] * number.itemsize)
        inputs = LossInputs(0, 0, 0, 0, temperature, inverse, 0, saved, 0)
        merge(stream, inputs, states, divergence, cross_entropy, 0, work)

    is_last = second or loss.exchanges == 1
    return Plan((result if is_last else None, None if second else label_result, saved_spec), workspace.nbytes, run)


@cached
def plan_backward(
    card: Card,
    loss: Loss,
    specs: LossSpecs,
    upstreams: tuple[Spec | None, Spec | None],
    wants: tuple[bool, bool, bool],
    may_be_rounded: bool = False,
) -> Plan:
    """The outputs are the wanted gradients of `x`, `t` and the temperature. The saved numbers tell the mask.

    The inputs end with the two upstream gradients. Without a witness, `x` may be the memory of its own gradient, except
    for a top-k teacher.
    """
    call, workspace = Traversal(card, loss, LossSpecs(*specs)), Workspace()
    x, t = call.specs[:2]
    if any(upstream and upstream.shape not in ((), call.tokens) for upstream in upstreams):
        raise ValueError(f"grad_output must come from a forward pass over tokens of shape {call.tokens}")
    of_x, of_t = (packed_spec((*call.tokens, spec.shape[-1]), spec.dtype) for spec in (x, t))
    wants_x, wants_t, wants_temperature = wants
    tiled_x, tiled_t = of_x if wants_x else None, of_t if wants_t and not loss.tail else None
    parts = [(tiled_x, tiled_t, wants_temperature)]
    if not any(wants) or not (math.prod(call.tokens) or wants_temperature):
        parts = []
    elif tiled_x and tiled_t and x.shape[-1] != t.shape[-1]:  # their runs are not aligned alike
        parts = [(tiled_x, None, wants_temperature), (None, tiled_t, False)]
    launches = [call.differentiate(upstreams, *part, workspace, may_be_rounded) for part in parts]

    def run(stream: Stream, *places: Any) -> None:
        inputs, (*arrays, work) = _inputs(places[: len(LossInputs._fields)]), places[len(LossInputs._fields) :]
        if loss.tail and wants_t:
            stream.fill(arrays[-2], 0, math.prod(of_t.shape) * t.dtype.itemsize)
        for launch in launches:
            launch(stream, inputs, arrays, work)

    outputs = of_x, of_t, packed_spec((), call.real)
    return Plan(
        tuple(spec if wanted else None for spec, wanted in zip(outputs, wants, strict=True)), workspace.nbytes, run
    )
