from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import acl_cupy
from tests.libraries import BFLOAT16, library_fixture, only
from tests.memory import assert_same_bits

library = library_fixture()


def test_the_accumulator_does_not_saturate(library):
    x = library.put(np.float32([4096] + [1] * 4096))
    assert_same_bits(library.get(acl_cupy.dot(x, x)), np.float32(16781312))


def test_views_are_read_by_their_strides(library):
    a = library.put(np.arange(12, dtype="f4"))
    assert library.get(acl_cupy.dot(a[::2], a[::2])) == 220
    assert library.get(acl_cupy.dot(a[1:5], a[1:5])) == 30
    assert library.get(acl_cupy.dot(a[:0], a[:0])) == 0
    assert_same_bits(library.get(a), np.arange(12, dtype="f4"))


@only("numpy", "cupy")  # PyTorch has none
def test_negative_strides(library):
    x, y = library.put(np.float32([1, 2, 3])), library.put(np.float32([1, 10, 100]))
    assert library.get(acl_cupy.dot(x[::-1], y)) == 123
    assert library.get(acl_cupy.dot(x[::-1], y[::-1])) == 321
    assert library.get(acl_cupy.dot(x[::-2], y[:2])) == 13


@pytest.mark.parametrize("dtype", ["f2", BFLOAT16, "f4", "f8", "c8", "c16"], ids=str)
def test_every_type_is_summed_wide_and_rounded_once(library, dtype):
    parts = np.random.default_rng(1).standard_normal((2, 2, 40_000))
    x, y = (parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]).astype(dtype)
    wide_x, wide_y = x.astype("c16"), y.astype("c16")
    for function, exact in ((acl_cupy.dot, np.dot(wide_x, wide_y)), (acl_cupy.vdot, np.vdot(wide_x, wide_y))):
        result = library.get(function(library.put(x), library.put(y)))
        assert (result.shape, result.dtype) == ((), x.dtype)
        assert result.astype("c16") == pytest.approx(exact, rel=max(float(ml_dtypes.finfo(dtype).eps) / 2, 1e-12))


@pytest.mark.parametrize(
    ("x", "y", "expected"),
    [
        (np.int64([4097]), np.int64([4097]), np.int64(16785409)),
        (np.int64([2**53 + 1]), np.int64([1]), np.int64(2**53 + 1)),
        (np.int8([100, 0, 100]), np.int8([100, 7, 3]), np.int64(10300)),
        (np.ones(3, "?"), np.ones(3, "?"), np.int64(3)),
        (np.uint8([255]), np.uint64([2**56 + 1]), np.uint64(255 * (2**56 + 1))),
        (np.uint64([2**53 + 1]), np.int8([-1]), np.int64(-(2**53) - 1)),
    ],
)
def test_integers_give_an_exact_integer(library, x, y, expected):
    for function in (acl_cupy.dot, acl_cupy.vdot):
        assert_same_bits(library.get(function(library.put(x), library.put(y))), expected)


@pytest.mark.parametrize(("x_type", "y_type"), [("f2", "f4"), ("f8", "c8"), ("i8", "f4")])
def test_mixed_types_promote(library, x_type, y_type):
    hosts = np.array([100, 0, 100], x_type), np.array([100, 7, 3], y_type)
    x, y = map(library.put, hosts)
    result = library.get(acl_cupy.dot(x, y))
    assert result.dtype == library.get((x + y) * 1.0).dtype
    assert result == hosts[0].astype("c16") @ hosts[1].astype("c16")


@pytest.mark.parametrize(
    ("x", "y", "expected"),
    [
        (np.int64([2**24 + 1, 1]), np.int64([1, -(2**24)]), 1),
        (np.int64([2**53 + 1, 1]), np.int64([1, -(2**53)]), 1),
        (np.int64([70000, 1]), np.float16([2**-10, 0.5]), 68.859375),
    ],
)
def test_no_operand_is_rounded_before_it_is_multiplied(library, x, y, expected):
    x, y = library.put(x), library.put(y)
    floating = ((x + y) * 1.0).dtype
    assert library.get(acl_cupy.dot(x, y)) == expected
    assert_same_bits(
        library.get(acl_cupy.dot(x, y, dtype=floating)), np.array(expected, library.get((x + y) * 1.0).dtype)
    )


def test_dtype_chooses_the_results_type(library):
    x, y = library.put(np.float32([1, 2**-40])), library.put(np.float32([1, 1]))
    long, wide, imaginary = (library.put(np.ones(2, dtype)) for dtype in ("i8", "f8", "c8"))
    for function in (acl_cupy.dot, acl_cupy.vdot, acl_cupy.vecdot):
        assert_same_bits(library.get(function(x, y, dtype=wide.dtype)), np.float64(1 + 2**-40))
        assert_same_bits(library.get(function(x, y, dtype=imaginary.dtype)), np.complex64(1))
        assert_same_bits(library.get(function(long * (2**62 + 1), long * 3, dtype=long.dtype)), np.int64(6 - 2**63))


def test_vdot_flattens(library):
    x, y = library.put(np.float32([[1, 2], [3, 4]])), library.put(np.float32([[1, 10], [100, 1000]]))
    assert library.get(acl_cupy.vdot(x, y)) == 4321
    assert library.get(acl_cupy.vdot(x[0, 1], y[1:, 0])) == 200
    host = np.arange(48, dtype="f4").reshape(2, 4, 6)
    views = (
        lambda a: a[0, :, :3],
        lambda a: a[1, :, 1::2],
        lambda a: a[1, :3, :4].T,
        lambda a: a[:, 0],
        lambda a: a[0, :2],
    )
    for first in views:
        for second in views:
            result = acl_cupy.vdot(first(library.put(host)), second(library.put(host)))
            assert library.get(result) == np.vdot(first(host), second(host))
    assert library.get(acl_cupy.vdot(x[:0], y.T[:, :0])) == 0
    with pytest.raises(ValueError, match=r"x and y must have the same number of elements, but have shapes \(2, 2\)"):
        acl_cupy.vdot(x, y[0])
    for length in (1, 4):
        with pytest.raises(ValueError, match=rf"x and y must .* shapes \(3,\) and \({length},\)"):
            acl_cupy.vdot(library.put(np.ones(3, "f4")), library.put(np.ones(length, "f4")))


def test_lazy_flags_are_kept(library):
    x, y = library.put(np.complex64([1 + 2j, 3 - 1j])), library.put(np.complex64([2j, 1 + 1j]))
    assert library.get(acl_cupy.dot(x.conj(), y)) == 6 + 6j
    assert library.get(acl_cupy.vdot(x.conj(), y)) == 4j
    assert library.get(acl_cupy.vdot(x, y.conj())) == -4j
    assert library.get(acl_cupy.vecdot(x.conj(), y.conj())) == 6 - 6j
    assert library.get(acl_cupy.dot(x.conj().imag, y.imag)) == -3
    assert library.get(acl_cupy.dot(x.conj().imag, y.conj().imag)) == 3


@pytest.mark.parametrize("shapes", [((3,), (4,)), ((2, 2), (2, 2)), ((), ()), ((3,), (1,))])
def test_other_shapes_are_refused(library, shapes):
    with pytest.raises(ValueError, match=r"x and y must be vectors of one length, but have shapes \("):
        acl_cupy.dot(*(library.put(np.ones(shape, "f4")) for shape in shapes))


@pytest.mark.parametrize("dtype", ["U1", "O", "m8[s]", "g"])
def test_other_types_are_refused(dtype):
    with pytest.raises(TypeError, match="y must hold"):
        acl_cupy.dot(np.ones(2), np.ones(2, dtype))


def test_foreign_byte_order_gives_a_native_result():
    x = np.arange(4, dtype=">f4")
    for y in (x, x.astype(">i2")):
        assert_same_bits(acl_cupy.dot(x, y), np.float32(14))


class ThroughDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class ThroughCudaInterface:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


def test_dlpack_operands(library):
    x = ThroughDlpack(library.put(np.arange(12, dtype="f4"))[::2])
    assert float(acl_cupy.dot(x, x)) == 220


@pytest.mark.cuda
def test_cuda_array_interface_operands_wait_for_their_producer():
    cupy = pytest.importorskip("cupy")
    producer = cupy.cuda.Stream(non_blocking=True)
    with producer:
        a = cupy.arange(12, dtype="f4")
        x, empty = ThroughCudaInterface(a[::2]), ThroughCudaInterface(a[:0])
    assert acl_cupy.dot(x, x).get() == 220
    assert acl_cupy.dot(a[::2], x).get() == 220
    assert acl_cupy.dot(empty, empty).get() == 0
    with pytest.raises(TypeError, match="y must be a NumPy array"):
        acl_cupy.dot(np.ones(6), x)


def test_an_array_api_library_gets_its_own_kind_back():
    class Standard(ThroughDlpack):
        def __array_namespace__(self):
            return SimpleNamespace(asarray=lambda result: ("converted", result))

    assert acl_cupy.dot(Standard(np.ones(3)), np.ones(3)) == ("converted", 3)
