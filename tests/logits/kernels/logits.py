"""Runs the programs of the losses from logits on guarded memory, and compares them with their definitions."""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from acl_cupy._core.specs import Array, array_at
from acl_cupy._core.types import FLOAT32, FLOAT64
from acl_cupy._logits.kernels import programs
from acl_cupy._logits.kernels.losses import Loss
from acl_cupy._logits.kernels.programs import LossSpecs
from tests.logits import reference
from tests.memory import DeviceArray, junk

KL = Loss()


@dataclass
class Uploaded:
    """`view` on the device, with its own strides and its own offset into the array that it was cut from."""

    memory: DeviceArray
    tensor: Array


def upload(stream, view):
    whole = view if view.base is None else view.base
    memory = DeviceArray(stream, whole.ravel("K"))
    strides = tuple(stride // view.itemsize for stride in view.strides)
    address = memory.address + view.ctypes.data - whole.ctypes.data
    return Uploaded(memory, array_at(address, view.dtype, view.shape, strides))


def logits(shape, x_type=FLOAT32, t_type=None, spread=2):
    rng = np.random.default_rng(math.prod(shape))
    return [(spread * rng.standard_normal(shape)).astype(dtype) for dtype in (x_type, t_type or x_type)]


def run_program(stream, program, *inputs):
    outputs = [spec and junk(stream, spec.shape, spec.dtype) for spec in program.outputs]
    workspace = junk(stream, program.workspace_bytes, "u1")
    program.run(stream, *inputs, *(output.address if output else 0 for output in outputs), workspace.address)
    workspace.get()
    return outputs


def run(stream, x, t, reduction="none", temperature=1.0, mask=None, upstream=None, wanted=(True, True), **options):
    """The result and, given `upstream`, the gradients: one for each of `wanted`, of which the temperature's is third.

    With labels, the result and `upstream` have a first axis for the divergence and the cross-entropy.
    """
    loss, indices = options.get("loss", KL), options.get("indices")
    operands = [upload(stream, of) if isinstance(of, np.ndarray) else of for of in (x, t, indices, mask)]
    labels = None
    if loss.has_labels:
        operands[2], labels = None, operands[2]
    specs = LossSpecs(*(of and of.tensor.spec for of in operands), None, None, labels and labels.tensor.spec)
    inputs = (
        *(of.tensor.address if of else 0 for of in operands),
        0,
        1 / temperature,
        0,
        labels and labels.tensor.address,
    )
    program = programs.forward(stream.card, loss, specs, reduction, upstream is not None)
    divergence, cross_entropy, saved, witness = run_program(stream, program, *inputs)
    result = np.stack([divergence.get(), cross_entropy.get()]) if cross_entropy else divergence.get()
    if upstream is None:
        return result
    saved.get(), witness.get()
    first, second = upstream if cross_entropy else (upstream, 0)
    first, second = (upload(stream, np.array(of, result.dtype)) for of in (first, second))
    upstreams = first.tensor.spec, second.tensor.spec
    program = programs.backward(stream.card, loss, specs._replace(mask=None), *upstreams, (*wanted, False)[:3])
    gradients = run_program(
        stream, program, *inputs, saved.address, witness.address, first.tensor.address, second.tensor.address
    )
    return result, *(gradient and gradient.get() for gradient in gradients[: len(wanted)])


def expect(x, t, temperature, mask, loss, indices):
    """Each term's `Expected`, and the tokens that count."""
    x, t = x[..., : loss.vocab_size], t if loss.tail else t[..., : loss.vocab_size]
    if loss.tail:
        return [reference.top_k(x, t, indices, loss.tail, temperature, mask, loss.beta)], mask
    if not loss.has_labels:
        return [reference.from_logits(x, t, temperature, mask, loss.beta)], mask
    mask = (indices != loss.ignore_index) & (True if mask is None else mask != 0)
    return [reference.from_logits(x, t, temperature, mask, loss.beta), reference.cross_entropy(x, indices, mask)], mask


def check(stream, x, t, reduction="none", temperature=1.0, mask=None, wanted=(True, True), rtol=None, **options):
    loss, indices = options.get("loss", KL), options.get("indices")
    terms, live = expect(x, t, temperature, mask, loss, indices)
    rtol, shape = rtol or (1e-12 if FLOAT64 in (x.dtype, t.dtype) else 1e-5), terms[0].tokens.shape
    divisor = max(np.broadcast_to(live is None or live != 0, shape).sum(), 1) if reduction == "mean" else 1
    upstream = np.random.default_rng(0).integers(1, 9, (len(terms), *(shape if reduction == "none" else ())))
    given = upstream if loss.has_labels else upstream[0]
    result, *gradients = run(stream, x, t, reduction, temperature, mask, given, wanted, **options)
    exact = np.array([term.tokens if reduction == "none" else term.tokens.sum() / divisor for term in terms])
    np.testing.assert_allclose(result, exact if loss.has_labels else exact[0], rtol)

    scaled = [
        [slopes * weight[..., None] / divisor for slopes in term[1:]]
        for term, weight in zip(terms, upstream, strict=True)
    ]
    # A gradient of the form p (log ratio - divergence) cancels where one entry has nearly all the mass.
    noise = np.finfo(result.dtype).eps * (abs(terms[0].tokens) * upstream[0] / divisor / temperature)[..., None]
    noises = (8 * noise, 8 * noise) if loss.exchanges == 2 else (noise, 0) if loss.beta else (0, 0)
    for gradient, allowed, *parts in zip(gradients[:2], noises, *scaled, strict=True):
        if gradient is not None:
            limits, exact, counted = ml_dtypes.finfo(gradient.dtype), sum(parts), parts[0].shape[-1]
            bound = float(limits.eps) * abs(exact) + rtol * sum(map(abs, parts)).max(-1, keepdims=True) + allowed
            assert (abs(gradient[..., :counted].astype("f8") - exact) <= bound + float(limits.smallest_subnormal)).all()
            assert not gradient[..., counted:].astype("f8").any()
    if len(wanted) > 2:

        def divergence(factor):
            return (expect(x, t, temperature * factor, mask, loss, indices)[0][0].tokens * upstream[0]).sum() / divisor

        difference = (divergence(1 + 1e-5) - divergence(1 - 1e-5)) / (2e-5 * temperature)
        np.testing.assert_allclose(gradients[2], difference, max(10 * rtol, 1e-8))
