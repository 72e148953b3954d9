"""Strided views on the device, and KL divergence in fp64 NumPy to hold the kernels to."""

import ml_dtypes
import numpy as np

from acl_cupy._core.specs import array_at
from acl_cupy._core.types import FLOAT32, FLOAT64
from acl_cupy._kl import kernels as kl_div
from tests.memory import DeviceArray, junk


class View:
    """Host values laid out on the device with gaps, reversed or permuted axes, and an offset.

    `order` lists the axes from outermost to innermost in memory; `steps` gives each axis's step, and its sign.
    """

    def __init__(self, stream, values, order=None, steps=None, offset=0):
        self.values = values = np.asarray(values)
        order, steps = list(order or range(values.ndim)), steps or [1] * values.ndim
        stored_shape = [values.shape[axis] * abs(steps[axis]) for axis in order]
        self._select = lambda flat: (
            flat[offset:]
            .reshape(stored_shape)
            .transpose(np.argsort(order))[(*(slice(None, None, s) for s in steps), ...)]
        )
        self._stored = np.full(
            offset + int(np.prod(stored_shape)), 99 if values.dtype.kind in "iu" else np.nan, values.dtype
        )
        view = self._select(self._stored)
        view[...] = values
        self._array = DeviceArray(stream, self._stored, guarded=self.is_output)
        address = self._array.address + (view.ctypes.data - self._stored.ctypes.data if view.size else 0)
        self.tensor = array_at(address, view.dtype, view.shape, tuple(s // view.itemsize for s in view.strides))

    is_output = False


class Output(View):
    is_output = True

    def __init__(self, stream, shape, dtype, **layout):
        super().__init__(stream, np.full(shape, 12345).astype(dtype), **layout)

    def get(self):
        stored = self._array.get().copy()
        result = self._select(stored).copy()
        self._select(stored)[...] = self.values
        assert stored.tobytes() == self._stored.tobytes(), "a kernel wrote between the elements of its output"
        return result


def sample(shape, dtype=FLOAT32, target_shape=None, target_type=None, log_target=False):
    """Every term is at least 0.7, so that one lost or repeated shows."""
    rng = np.random.default_rng(0)
    target = rng.uniform(0.25, 1, shape if target_shape is None else target_shape)
    target = np.log(target) if log_target else target
    return rng.uniform(-9, -5, shape).astype(dtype), np.asarray(target).astype(target_type or dtype)


def run(stream, plan, *arrays):
    workspace = junk(stream, plan.workspace_bytes, np.uint8)
    plan.run(stream, *(array.address if array else 0 for array in arrays), plan.workspace_bytes and workspace.address)
    workspace.get()


def run_loss(stream, x, t, out, axes, **options):
    run(stream, kl_div.loss_program(stream.card, x.spec, t.spec, out.spec, kl_div.Formula(axes, **options)), x, t, out)


def as_view(stream, operand):
    return operand if isinstance(operand, View) else View(stream, operand)


def reduced_shape(x, t, axes):
    shape = np.broadcast_shapes(x.shape, t.shape)
    return tuple(size for axis, size in enumerate(shape) if axes is not None and axis not in axes)


def forward(stream, x, t, axes, dtype=None, out_layout=None, **options):
    x, t = as_view(stream, x), as_view(stream, t)
    out = Output(stream, reduced_shape(x.values, t.values, axes), dtype or x.values.dtype, **out_layout or {})
    run_loss(stream, x.tensor, t.tensor, out.tensor, axes, **options)
    return out.get()


def backward(stream, grad, x, t, axes, wanted=(True, True), out_layouts=({}, {}), **options):
    views = [as_view(stream, operand) for operand in (x, t, grad)]
    outputs = [
        Output(stream, view.values.shape, view.values.dtype, **layout) if is_wanted else None
        for view, is_wanted, layout in zip(views[:2], wanted, out_layouts, strict=True)
    ]
    tensors = [view and view.tensor for view in views + outputs]
    specs = tuple(tensor and tensor.spec for tensor in tensors)
    run(stream, kl_div.gradients_program(stream.card, *specs[:3], specs[3:], kl_div.Formula(axes, **options)), *tensors)
    return [output and output.get() for output in outputs]


def _probability_and_log_ratio(x, t, log_target):
    x, t = np.broadcast_arrays(x.astype(FLOAT64), t.astype(FLOAT64))
    return (np.exp(t), t - x) if log_target else (t, np.log(t) - x)


def expected_loss(x, t, axes, divisor=1, log_target=False):
    p, log_ratio = _probability_and_log_ratio(x, t, log_target)
    return np.sum(p * log_ratio, axes) / divisor


def expected_gradients(grad, x, t, axes, divisor=1, log_target=False):
    p, log_ratio = _probability_and_log_ratio(x, t, log_target)
    weight = np.expand_dims(grad.astype(FLOAT64), axes or ()) / divisor
    gradients = []
    for full, argument in ((-p * weight, x), ((log_ratio + 1) * weight * (p if log_target else 1), t)):
        padded = (1,) * (p.ndim - argument.ndim) + argument.shape
        gradients.append(np.sum(full, tuple(a for a, size in enumerate(padded) if size == 1)).reshape(argument.shape))
    return gradients


def assert_close(actual, expected):
    """A 16-bit result is off by its own rounding and little more; a wider one, by a few roundings."""
    roundings = 0.51 if actual.itemsize == 2 else 4 if actual.itemsize == 4 else 64
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual.astype(FLOAT64), expected, roundings * float(ml_dtypes.finfo(actual.dtype).eps))
