"""`vecdot`, and `out` for all three dot products."""

import numpy as np
import pytest

import acl_cupy
from tests.libraries import library_fixture
from tests.memory import assert_same_bits

library = library_fixture()
each_function = pytest.mark.parametrize("function", [acl_cupy.dot, acl_cupy.vdot, acl_cupy.vecdot])


def counting(shape, dtype="f4"):
    return (np.arange(np.prod(shape, dtype=int)) % 7 - 2).reshape(shape).astype(dtype)


@pytest.mark.parametrize(
    ("x_shape", "y_shape", "axis"),
    [((5, 3), (3,), -1), ((5, 3), (5,), 0), ((3, 1, 5), (3, 3, 1), 0), ((2, 5, 1), (5, 3), -2), ((3,), (3,), 0),
     ((3, 1), (1,), -1), ((3, 0), (0,), -1), ((0, 3), (3,), np.int64(-1))],
    ids=str,
)  # fmt: skip
def test_shapes_broadcast_as_in_numpy(library, x_shape, y_shape, axis):
    x, y = counting(x_shape), counting(y_shape) + 3
    result = acl_cupy.vecdot(library.put(x), library.put(y), axis=axis)
    assert_same_bits(library.get(result), np.vecdot(x, y, axis=axis))


@pytest.mark.parametrize("types", [("i1", "i1"), ("u1", "i1"), ("?", "?"), ("?", "i8"), ("i4", "f4"), ("c8", "f8")])
def test_the_result_has_the_librarys_type(library, types):
    hosts = [(50 * counting((3, 3)) + shift).astype(dtype) for shift, dtype in zip((100, 0), types, strict=True)]
    hosts[0][1] = 0
    x, y = map(library.put, hosts)
    assert_same_bits(library.get(acl_cupy.vecdot(x, y)), np.vecdot(*hosts).astype(library.get(x * y).dtype))


@each_function
def test_out_may_be_one_element_of_a_matrix(library, function):
    h, x = library.put(np.zeros((2, 3))), library.put(np.float32([1, 2**-20]))
    place = h[1, 2, ...]
    assert function(x, x, out=place) is place
    assert library.get(h).tolist() == [[0, 0, 0], [0, 0, 1 + 2**-40]]


def test_out_may_be_a_column_beside_the_operands(library):
    host = counting((5, 4))
    matrix = library.put(host)
    acl_cupy.vecdot(matrix[:, :3], matrix[0, :3], out=matrix[:, 3])
    host[:, 3] = host[:, :3] @ host[0, :3]
    assert_same_bits(library.get(matrix), host)


@each_function
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda a, put: {"y": a[1, :2]}, ValueError, r"x and y must .* but have shapes \(3,\) and \(2,\)"),
        (lambda a, put: {"y": [1, 2, 3]}, TypeError, "y must be a .* list"),
        (lambda a, put: {"out": a[2]}, ValueError, r"out must have shape \(\)"),
        (lambda a, put: {"out": 0.0}, TypeError, "out must be a .* float"),
        (lambda a, put: {"out": a[1, 1, ...]}, ValueError, "out must not share memory with y"),
        (lambda a, put: {"dtype": put(np.ones(1)).dtype}, TypeError, "out must have the result's type float64"),
        (lambda a, put: {"dtype": put(np.int32([1])).dtype}, TypeError, "floating-point result, but dtype is int32"),
        (lambda a, put: {"dtype": "no such type"}, TypeError, "dtype must be"),
        (lambda a, put: {"x": put(np.ones(3, "c8"))}, TypeError, "complex result, but out's type is float32"),
    ],
)
def test_bad_input_is_named_and_leaves_out_unwritten(library, function, arguments, error, message):
    a = library.put(counting((3, 3)))
    with pytest.raises(error, match=message):
        function(**{"x": a[0], "y": a[1], "out": a[2, 0, ...]} | arguments(a, library.put))
    assert_same_bits(library.get(a), counting((3, 3)))


@pytest.mark.parametrize(
    ("y_shape", "axis", "error", "message"),
    [
        ((3,), 1, ValueError, r"axis must be an axis of y, whose shape is \(3,\), but is 1"),
        ((), -1, ValueError, "axis must be an axis of y"),
        ((2, 1), -1, ValueError, "x and y must have one length along axis -1"),
        ((4, 3), -1, ValueError, r"x and y must broadcast apart from axis -1, but have shapes \(2, 3\) and \(4, 3\)"),
        ((3,), None, TypeError, "axis must be an integer, but is None"),
    ],
)
def test_a_bad_axis_is_named(library, y_shape, axis, error, message):
    with pytest.raises(error, match=message):
        acl_cupy.vecdot(library.put(counting((2, 3))), library.put(counting(y_shape)), axis=axis)
