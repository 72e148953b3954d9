import numpy as np
import pytest

from acl_cupy._core.program import Program
from acl_cupy._core.specs import Spec
from acl_cupy._sparse.kernels import permute
from acl_cupy._sparse.kernels.csr import INT32, INT64, vector
from tests.memory import DeviceArray, assert_same_bits, junk

around_a_tile = pytest.mark.parametrize("count", [1, permute.TILE, permute.TILE + 1])


def moving(stream, source, out, order, scatter=False):
    p = Program(stream.card)
    permute.move_values(p, p.input(source), p.input(vector(0, order)), p.output(out), scatter)
    return p


@around_a_tile
@pytest.mark.parametrize(("size", "misalign", "scatter", "offsets"), [(16, 0, False, INT32), (6, 1, True, INT64)])
def test_values_move_between_strided_arrays(stream, size, misalign, scatter, offsets, count):
    rng, dtype = np.random.default_rng(0), np.dtype(f"V{size}")
    values, order = rng.integers(0, 256, (2 * count - 1, size), np.uint8), rng.permutation(count).astype(offsets)
    source, route = DeviceArray(stream, values, misalign), DeviceArray(stream, order)
    out = junk(stream, (3 * count - 2, size), "u1")
    expected = out.get().copy()
    expected[::3] = values[::-2][np.argsort(order) if scatter else order]
    last = source.address + source.nbytes - size
    specs = Spec(dtype, (count,), (-2,), last % 16), Spec(dtype, (count,), (3,))
    moving(stream, *specs, offsets, scatter).run(stream, last, route.address, out.address, 0)
    assert_same_bits(out.get(), expected)


@pytest.mark.parametrize("by_columns", [False, True])
@pytest.mark.parametrize("width", [0, 3, 8, 2 * permute.THREADS + 1])
def test_features_move_with_their_entry(stream, width, by_columns):
    rng, count = np.random.default_rng(1), 70
    values, order = rng.standard_normal((count, width), "f4"), rng.permutation(count).astype("i4")
    source, route = DeviceArray(stream, values.T if by_columns else values), DeviceArray(stream, order)
    out, packed = junk(stream, values.shape, "f4"), Spec(values.dtype, values.shape, (width, 1))
    stored = packed._replace(strides=(1, count)) if by_columns else packed
    moving(stream, stored, packed, INT32).run(stream, source.address, route.address, out.address, 0)
    assert_same_bits(out.get(), values[order])


@around_a_tile
def test_bits_of_indices_are_gathered(stream, count):
    rng = np.random.default_rng(1)
    indices, order = rng.integers(0, 2**31, count, np.int32), rng.permutation(count).astype("i4")
    source, route, out = DeviceArray(stream, indices), DeviceArray(stream, order), junk(stream, count, "i4")
    spec, gathering, numbering = vector(count, INT32), Program(stream.card), Program(stream.card)
    arrays = gathering.input(spec), gathering.input(spec), gathering.output(spec)
    permute.move_indices(gathering, *arrays, shift=9, mask=0xFFFF)
    gathering.run(stream, source.address, route.address, out.address, 0)
    assert_same_bits(out.get(), indices[order] >> 9 & 0xFFFF)
    permute.move_indices(numbering, None, None, numbering.output(spec))
    numbering.run(stream, out.address, 0)
    assert_same_bits(out.get(), np.arange(count, dtype="i4"))
    permute.inverse(stream.card, vector(count, INT32)).run(stream, route.address, out.address, 0)
    assert_same_bits(out.get(), np.argsort(order).astype("i4"))


@pytest.mark.parametrize("scatter", [False, True])
def test_places_past_32_bits_are_not_cut(stream, scatter):
    """The far array starts 2^33 bytes before the only ones of it that exist."""
    far, byte, order = 2**33, np.dtype("u1"), np.array([2, 0, 1])
    source, out, route = (
        DeviceArray(stream, np.uint8([7, 8, 9])),
        junk(stream, 3, byte),
        DeviceArray(stream, far + order),
    )
    specs = vector(3, byte), vector(far + 3, byte)
    program = moving(stream, *(specs if scatter else specs[::-1]), INT64, scatter)
    program.run(stream, source.address - far * (not scatter), route.address, out.address - far * scatter, 0)
    assert out.get().tolist() == ([8, 9, 7] if scatter else [9, 7, 8])
