"""Offsets and counts past 32 bits, in the dot products and KL divergence."""

import numpy as np
import pytest

from acl_cupy._core.specs import array_at
from acl_cupy._core.types import FLOAT16, FLOAT64
from acl_cupy._dots import kernels as dots
from tests.kl.kernels.kl import Output, View, assert_close, expected_loss, run, run_loss, sample
from tests.memory import DeviceArray

FAR = 2**32 + 8  # elements


@pytest.fixture(scope="module")
def vast(device):
    """The address of two rows of float16, FAR apart. The pages between them are never touched."""
    try:
        memory = device.allocate(2 * FAR + 4096, device.current())
    except MemoryError:
        pytest.skip("needs 8 GiB of device memory")
    yield memory.address  # noqa: PT022 (the memory must outlive the tests)


def place(stream, address, rows):
    for index, row in enumerate(rows):
        stream.write(address + 2 * FAR * index, row)


def run_dot(stream, n, x, x_stride, y, y_stride):
    result, vectors = (
        Output(stream, (), FLOAT64),
        (array_at(x, FLOAT16, (n,), (x_stride,)), array_at(y, FLOAT16, (n,), (y_stride,))),
    )
    run(
        stream,
        dots.of_vectors(stream.card, *(each.spec for each in vectors), FLOAT64, (False,) * 3),
        *vectors,
        result.tensor,
    )
    return result.get()


def test_dot_strides(stream, vast):
    place(stream, vast, np.float16([[2, 10], [3, 100]]))
    assert run_dot(stream, 2, vast, FAR, vast + 2 * FAR + 2, -FAR) == 2 * 100 + 3 * 10


@pytest.mark.parametrize("axes", [(), (0,), (1,)])
def test_kl_div_strides(stream, vast, axes):
    x, t = sample((2, 136), FLOAT16)
    place(stream, vast, x)
    place(stream, vast + 1024, t)
    expected = expected_loss(x, t, axes)
    inputs = (array_at(address, FLOAT16, x.shape, (FAR, 1)) for address in (vast, vast + 1024))
    out = Output(stream, expected.shape, FLOAT16)
    run_loss(stream, *inputs, out.tensor, axes)
    assert_close(out.get(), expected)


def test_kl_div_output_strides(stream, vast):
    x, t = sample((2, 136), FLOAT16)
    views, out = (View(stream, x), View(stream, t)), array_at(vast, FLOAT16, x.shape, (FAR, 1))
    run_loss(stream, *(view.tensor for view in views), out, ())
    rows = [stream.read(vast + 2 * FAR * row, 136, FLOAT16) for row in (0, 1)]
    assert_close(np.stack(rows), expected_loss(x, t, ()))


@pytest.mark.gpu
def test_dot_of_more_than_2_to_the_32_elements(stream):
    one = DeviceArray(stream, np.float16(1))
    assert run_dot(stream, FAR, one.address, 0, one.address, 0) == FAR


@pytest.mark.gpu
def test_kl_div_of_32768_tokens_by_151936_words(stream):
    x, t = sample((32768, 1), FLOAT16, target_shape=(151936,))
    views, out = (View(stream, x), View(stream, t)), Output(stream, (), np.float32)
    run_loss(stream, *(view.tensor for view in views), out.tensor, None)
    x, t = x.astype(FLOAT64), t.astype(FLOAT64)
    assert_close(out.get(), x.size * (t @ np.log(t)) - x.sum() * t.sum())
