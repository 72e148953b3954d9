"""Dot products along an axis, and of integers, against Python's exact arithmetic."""

import dataclasses

import numpy as np
import pytest

from acl_cupy._core.types import BFLOAT16, COMPLEX64, FLOAT16, FLOAT32, FLOAT64
from acl_cupy._dots import kernels as dots
from tests.cards import card
from tests.dots.kernels import test_dot
from tests.kl.kernels.kl import Output, View, as_view, run
from tests.kl.kernels.test_layouts import layouts
from tests.memory import assert_same_bits
from tests.properties import for_all

CONJUGATED = True, False, False
INT8, INT64, UINT64 = np.dtype("i1"), np.dtype("i8"), np.dtype("u8")


def whole(shape, dtype=FLOAT32, seed=0):
    return test_dot.integers(int(np.prod(shape)), dtype, seed).reshape(shape)


def along(stream, x, y, axis=-1, dtype=FLOAT64, **out_layout):
    views = as_view(stream, x), as_view(stream, y)  # they own the memory
    x, y = (view.tensor for view in views)
    out = Output(stream, dots.vecdot_shape(x.shape, y.shape, axis), dtype, **out_layout)
    run(stream, dots.along_axis(stream.card, x.spec, y.spec, out.tensor.spec, axis, CONJUGATED), x, y, out.tensor)
    return out.get()


def check(stream, x, y, axis=-1, dtype=FLOAT64, **out_layout):
    hosts = [(each.values if isinstance(each, View) else each).astype("c16") for each in (x, y)]
    np.testing.assert_array_equal(along(stream, x, y, axis, dtype, **out_layout), np.vecdot(*hosts, axis=axis))


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("shape", [(1028, 4), (32, 128), (3, 20012), (9000, 68), (1, 4), (4, 1), (0, 4)], ids=str)
def test_rows_and_columns_against_one_vector(stream, shape, axis):
    check(stream, whole(shape), whole(shape[axis], seed=1), axis)


@pytest.mark.parametrize("length", [4095, 4096, 4097])
def test_ragged_rows_either_side_of_a_block(stream, length):
    check(stream, View(stream, whole((3, length)), offset=1), whole(length, seed=1))


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize(
    ("x_type", "y_type", "dtype"),
    [(COMPLEX64, COMPLEX64, "c16"), (INT64, COMPLEX64, "c16"), (INT8, INT8, "i4"), (FLOAT16, BFLOAT16, "f8")],
    ids=str,
)
def test_other_types(stream, x_type, y_type, dtype, axis):
    stream.card = dataclasses.replace(card(), capability=75)
    shape = (8, 10_000) if axis else (10_000, 8)
    check(stream, whole(shape, x_type), whole(shape, y_type, 1), axis, dtype)


@for_all(lambda st: (st.lists(st.sampled_from([1, 2, 5, 33]), min_size=1, max_size=3), st.data()), examples=40)
def test_any_strides_and_broadcasting(stream, shape, data):
    st = pytest.importorskip("hypothesis.strategies")
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    other = [n if k == axis % len(shape) else data.draw(st.sampled_from([n, 1])) for k, n in enumerate(shape)]
    views = [View(stream, whole(own, seed=k), **data.draw(layouts(len(shape)))) for k, own in enumerate((shape, other))]
    check(stream, *views, axis, **data.draw(layouts(len(shape) - 1)))


def both_kernels(stream, x, y, dtype):
    """The same sum from `dot_kernel` and from `vecdot_kernel`."""
    first, second = test_dot.run(stream, x, y, np.dtype(dtype)), along(stream, x, y, dtype=dtype)
    assert_same_bits(first, second)
    return first


@pytest.mark.parametrize(("x_type", "y_type"), [(INT64, UINT64), (INT8, INT64)], ids=str)
def test_integers_are_exact_and_wrap(stream, x_type, y_type):
    rng = np.random.default_rng(0)
    x, y = (rng.integers(np.iinfo(of).min, np.iinfo(of).max, 9001, of, endpoint=True) for of in (x_type, y_type))
    exact = np.uint64(sum(a * b for a, b in zip(x.tolist(), y.tolist(), strict=True)) % 2**64)
    for dtype in ("i1", "u2", "i4", "i8", "u8"):
        assert_same_bits(both_kernels(stream, x, y, dtype), exact.astype(dtype))


@pytest.mark.parametrize(
    ("x", "y", "expected"),
    [
        ([2**53 + 1, 1], [1, -(2**53)], 1),
        ([-(2**63), 2**63 - 1], [1, 1], -1),
        ([3, -3], [2**62 + 1, 2**62], 3),
        ([2**60 + 1, 2**60], [2**60 + 1, -(2**60)], 2.0**61),
        ([2**53 + 1, 2**53], [0.5, -0.5], 0.5),
        ([2**53 + 1, 2**53], [np.inf, 1], np.inf),
        ([-(2**53) - 1, -5], [np.inf, np.inf], -np.inf),
    ],
)
def test_a_long_integer_is_not_rounded_before_it_is_multiplied(stream, x, y, expected):
    assert both_kernels(stream, np.array(x), np.array(y), FLOAT64) == expected


def test_an_unsigned_long_integer_keeps_its_top_bit(stream):
    assert test_dot.run(stream, np.uint64([2**64 - 1, 2**63]), np.int8([1, -2])) == -1
