"""The losses from logits, as eager calls on any library's arrays.

`target` is the teacher's logits, or its top-k log-probabilities. `indices` is None, or the top-k indices.
`labels` go with a loss that has an `ignore_index`. A floating-point `mask` weighs its token, so `merge_states` and
`backward` must be given it too; they pass over any other mask.
`temperature` is a number, or an array of rank 0. `shard` says that the logits are part of a vocabulary: it is this
part's first entry and the width of all parts together, as two integers or as an int64 array of two.
"""

from __future__ import annotations

import functools
import math
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from .._core.checks import accept_real
from .._core.interop import Context, context_for
from .._core.specs import Array, Shape, Spec, cached
from .._core.types import FLOAT64, REAL_TYPES
from .._core.walk.axes import broadcast_shape
from .kernels import losses, programs
from .kernels.losses import COLDEST, HOTTEST, TAILS, Loss, saved_size, state_size, token_shape
from .kernels.programs import LossSpecs

__all__ = [
    "TAILS",
    "Loss",
    "TokenTerms",
    "backward",
    "check_temperature",
    "forward",
    "merge_states",
    "saved_size",
    "shard_states",
    "state_size",
    "token_shape",
]

_INT64 = np.dtype(np.int64)
_new_specs = functools.partial(tuple.__new__, LossSpecs)  # skips the constructor that `NamedTuple` writes in Python


class TokenTerms(NamedTuple):
    """Each token's values, unweighted, and 0 where it is masked. The entropy is the student's, at the temperature.

    The cross-entropy is None without labels. Of two merges, the second gives the divergence and the first the others.
    """

    divergence: Any
    cross_entropy: Any
    entropy: Any


def forward(
    input: Any,
    target: Any,
    indices: Any,
    mask: Any,
    temperature: Any,
    reduction: str,
    loss: Loss,
    saves: bool = True,
    *,
    labels: Any = None,
) -> tuple[Any, ...]:
    """The divergence, the cross-entropy and, if it `saves`, the numbers and the witness that `backward` needs.

    If the loss `reports`, a fifth result is the `TokenTerms`.
    """
    context = context_for("input", input)
    specs, inputs, _x, _held = describe(context, input, target, indices, mask, temperature, loss, None, labels)
    program = programs.forward(context.stream.card, loss, specs, reduction, saves)
    results = delivered(context, context.execute(program, *inputs))
    return _with_terms(results) if loss.reports else results


def shard_states(
    input: Any,
    target: Any,
    indices: Any,
    mask: Any,
    temperature: Any,
    loss: Loss,
    shard: Any,
    earlier: Any = None,
    *,
    labels: Any = None,
) -> tuple[Any, ...]:
    """Each token's state over one shard, and the witness. A second pass takes what the first merge saved."""
    context = context_for("input", input)
    shard = "unplaced" if shard is None else shard
    specs, inputs, _x, _held = describe(context, input, target, indices, mask, temperature, loss, shard, labels)
    program = programs.shard_states(context.stream.card, loss, specs, earlier is not None)
    saved = None if earlier is None else view_saved(context, earlier, loss, *tokens_and_real(specs.x, specs.t))
    return delivered(context, context.execute(program, *inputs, address_of(saved)))


def merge_states(
    states: Any, witness: Any, temperature: Any, reduction: str, loss: Loss, earlier: Any = None, *, mask: Any = None
) -> tuple[Any, ...]:
    """The divergence, the cross-entropy and the saved numbers, from all shards' states stacked in order.

    If the loss `reports`, a fourth result is the `TokenTerms`.
    """
    context = context_for("states", states)
    real = context.dtype(accept_real(context, "witness", witness))
    gathered = context.view(accept_real(context, "states", states), packed=True)
    temperature, inverse = _view_temperature(context, temperature)
    weights = None if weights_in(context, mask) is None else _view_mask(context, mask)
    card, is_second = context.stream.card, earlier is not None
    program = programs.merge_states(
        card,
        loss,
        gathered.spec,
        real,
        temperature and temperature.dtype,
        reduction,
        is_second,
        weights and weights.spec,
    )
    saved = view_saved(context, earlier, loss, gathered.shape[1:-1], real) if is_second else None
    outputs = context.execute(
        program, gathered.address, address_of(temperature), inverse, address_of(weights), address_of(saved)
    )
    results = delivered(context, outputs)
    return _with_terms(results) if loss.reports else results


def backward(
    grad_divergence: Any,
    grad_cross_entropy: Any,
    input: Any,
    target: Any,
    indices: Any,
    temperature: Any,
    saved: Any,
    witness: Any,
    loss: Loss,
    wants: tuple[bool, bool, bool],
    shard: Any = None,
    overwrite: bool = False,
    may_be_rounded: bool = False,
    *,
    labels: Any = None,
    mask: Any = None,
) -> tuple[Any, ...]:
    """The gradients of `input`, `target` and `temperature`, at the broadcast token shape; None for one not wanted.

    An upstream gradient of None is 0. Where `witness` shows that a token's logits have changed, its gradients are NaN.
    If they `may_be_rounded` since the forward pass, or recomputed, only a change far beyond a rounding counts.
    With `overwrite`, the first gradient takes the place of `input`.
    """
    context = context_for("input", input)
    if shard is None and input.shape[-1:] == (0,):
        shard = "unplaced"
    weights = weights_in(context, mask)
    specs, inputs, x, _held = describe(context, input, target, indices, weights, temperature, loss, shard, labels)
    tokens, real = tokens_and_real(specs.x, specs.t)
    of_divergence = _view_upstream(context, grad_divergence, real)
    of_cross_entropy = _view_upstream(context, grad_cross_entropy, real)
    upstreams = of_divergence and of_divergence.spec, of_cross_entropy and of_cross_entropy.spec
    program = programs.backward(context.stream.card, loss, specs, *upstreams, (*wants,), overwrite, may_be_rounded)
    numbers = view_saved(context, saved, loss, tokens, real)
    seen = view_witness(context, None if overwrite else witness, tokens, real)
    inputs += numbers.address, address_of(seen), address_of(of_divergence), address_of(of_cross_entropy)
    of_x, of_t, of_temperature = context.execute(program, *inputs)
    return delivered(context, [x if overwrite else of_x, of_t, of_temperature])


def check_temperature(temperature: Any) -> float:
    """A number as a float, in which it is checked."""
    try:
        number = float(temperature)
    except OverflowError:
        number = math.inf
    if not COLDEST <= number <= HOTTEST:
        raise ValueError(f"temperature must be positive, from {COLDEST} to {HOTTEST}, but is {temperature}")
    return number


def describe(
    context: Context,
    input: Any,
    target: Any,
    indices: Any,
    mask: Any,
    temperature: Any,
    loss: Loss,
    shard: Any,
    labels: Any = None,
) -> tuple[LossSpecs, tuple[Any, ...], Array, object]:
    """The operands' specs, a program's first arguments, the student, and the other arrays that the caller holds."""
    x = context.view(accept_real(context, "input", input))
    t = context.view(accept_real(context, "target_logprobs" if loss.tail else "target", target))
    indices = _view_integers(context, "target_indices", indices) if loss.tail else None
    labels = None if loss.ignore_index is None else _view_integers(context, "labels", labels)
    if mask is not None:
        mask = _view_mask(context, mask)
    temperature, inverse = _view_temperature(context, temperature)
    bounds = None
    if shard is not None:
        shard, bounds = _view_shard(context, shard)
    specs = (
        x.spec, t.spec, indices and indices.spec, mask and mask.spec, temperature and temperature.dtype, shard,
        labels and labels.spec,
    )  # fmt: skip
    inputs = (
        x.address, t.address, indices and indices.address, mask and mask.address,
        temperature and temperature.address, inverse, bounds and bounds.address, labels and labels.address,
    )  # fmt: skip
    return _new_specs(specs), inputs, x, (t, indices, mask, temperature, bounds, labels)


def _view_shard(context: Context, shard: Any) -> tuple[Any, Array | None]:
    """As `LossSpecs` has it, and its bounds if they are on the device."""
    if isinstance(shard, str):
        return shard, None
    if isinstance(shard, list | tuple):
        return (*shard,), None
    bounds = context.view(context.accept("shard", shard), _INT64, packed=True)
    if bounds.shape != (2,):
        raise ValueError(f"shard must be a first entry and a total width, but has shape {bounds.shape}")
    return "on device", bounds


def address_of(array: Array | None) -> int:
    return array.address if array else 0


def delivered(context: Context, outputs: list[Any]) -> tuple[Any, ...]:
    for index, output in enumerate(outputs):
        if output:
            outputs[index] = context.deliver(output)
    return tuple(outputs)


def _with_terms(results: tuple[Any, ...]) -> tuple[Any, ...]:
    count = len(TokenTerms._fields)
    return *results[:-count], TokenTerms(*results[-count:])


def _view_integers(context: Context, name: str, array: Any) -> Array:
    array = context.accept(name, array)
    if context.dtype(array).kind not in "iu":
        raise TypeError(f"{name} must hold integers, but holds {array.dtype}")
    return context.view(array)


def _view_mask(context: Context, mask: Any) -> Array:
    mask = context.accept("mask", mask)
    dtype = context.dtype(mask)
    if dtype.kind not in "biu" and dtype not in REAL_TYPES:
        raise TypeError(f"mask must hold booleans, integers or real weights, but holds {mask.dtype}")
    return context.view(mask)


def weights_in(context: Context, mask: Any) -> Any:
    """The mask if it holds weights, and else None."""
    return mask if mask is not None and context.dtype(context.accept("mask", mask)) in REAL_TYPES else None


def _view_temperature(context: Context, temperature: Any) -> tuple[Array | None, float]:
    """The temperature on the device, or else its inverse."""
    if type(temperature) in (float, int) and COLDEST <= temperature <= HOTTEST:
        return None, 1 / temperature
    if isinstance(temperature, Real):
        return None, 1 / check_temperature(temperature)
    is_numpy = isinstance(temperature, np.ndarray | np.generic)
    if not (is_numpy or hasattr(temperature, "__dlpack__") or hasattr(temperature, "__cuda_array_interface__")):
        raise TypeError(
            f"temperature must be a real number or an array of rank 0, but is a {type(temperature).__name__}"
        )
    array = temperature if is_numpy else context.accept("temperature", temperature)
    dtype = array.dtype.newbyteorder("=") if is_numpy else context.dtype(array)
    if dtype not in REAL_TYPES and dtype.kind not in "iu":
        raise TypeError(f"temperature must be a real number, but holds {array.dtype}")
    if array.ndim:
        raise ValueError(f"temperature must be a number or an array of rank 0, but has shape {(*array.shape,)}")
    if is_numpy:
        return None, 1 / check_temperature(array)
    return context.view(array, None if dtype in REAL_TYPES else FLOAT64), 0.0


def _view_upstream(context: Context, gradient: Any, real: np.dtype) -> Array | None:
    return None if gradient is None else context.view(accept_real(context, "grad_output", gradient), real)


def view_saved(context: Context, saved: Any, loss: Loss, tokens: Shape, real: np.dtype) -> Array:
    expected = losses.saved_spec(loss, tokens, real)
    numbers = context.view(accept_real(context, "saved", saved), expected.dtype, packed=True)
    if numbers.shape != expected.shape:
        raise ValueError(f"saved must come from a forward pass over tokens of shape {tokens}")
    return numbers


def view_witness(context: Context, witness: Any, tokens: Shape, real: np.dtype) -> Array | None:
    seen = None if witness is None else context.view(accept_real(context, "witness", witness), real, packed=True)
    if seen and seen.shape != (*tokens, losses.WITNESS_NUMBERS):
        raise ValueError(f"witness must come from a forward pass over tokens of shape {tokens}")
    return seen


@cached
def tokens_and_real(x: Spec, t: Spec) -> tuple[Shape, np.dtype]:
    return broadcast_shape(x.shape[:-1], t.shape[:-1]), losses.real_type(x.dtype, t.dtype)
