import dataclasses
import itertools

import numpy as np
import pytest

from acl_cupy._core.products import choose_products
from acl_cupy._core.specs import Spec
from acl_cupy._core.types import BFLOAT16, COMPLEX64, COMPLEX128, FLOAT16, FLOAT32, FLOAT64
from acl_cupy._dots import kernels as op
from tests.cards import card
from tests.memory import DeviceArray, assert_same_bits, junk
from tests.properties import for_all

TUNING, PLAIN = op.DotTuning(), (False, False, False)
THREADS, TILE = TUNING.threads, TUNING.tile(FLOAT32, FLOAT32)
PAIRS = [
    (FLOAT32, FLOAT32),
    (FLOAT16, FLOAT16),
    (BFLOAT16, FLOAT64),
    (COMPLEX64, COMPLEX64),
    (COMPLEX128, FLOAT32),
    (np.dtype("i1"), np.dtype("i1")),
]


def integers(n, dtype, seed=0):
    """Never 0, and exact in every type and sum, so that one element lost or repeated shows."""
    parts = np.random.default_rng(seed).choice([-7, -5, -3, -1, 2, 4, 6], (2, n))
    return (parts[0] + 1j * parts[1] if dtype.kind == "c" else parts[0]).astype(dtype)


def run(stream, x, y, result_type=None, *, n=None, strides=(1, 1), misalign=(0, 0), signs=PLAIN):
    """A negative stride starts from the far end of what `n` elements span."""
    n = len(x) if n is None else n
    result_type = result_type or (COMPLEX128 if "c" in x.dtype.kind + y.dtype.kind else FLOAT64)
    arrays = [DeviceArray(stream, host, shift) for host, shift in zip((x, y), misalign, strict=True)]
    specs = [Spec(array.dtype, (n,), (stride,)) for array, stride in zip(arrays, strides, strict=True)]
    firsts = [a.address + max(0, (1 - n) * s) * a.dtype.itemsize for a, s in zip(arrays, strides, strict=True)]
    plan = op.of_vectors(stream.card, *specs, result_type, signs)
    result, workspace = junk(stream, (), result_type), junk(stream, plan.workspace_bytes, np.uint8)
    plan.run(stream, *firsts, result.address, plan.workspace_bytes and workspace.address)
    workspace.get()
    return result.get()[()]


def exact(x, y):
    return (x.astype(COMPLEX128) * y.astype(COMPLEX128)).sum()


@pytest.mark.parametrize(
    "edge", [1, 4, 4 * THREADS, TILE, TUNING.one_block_tiles * TILE, 2 * TUNING.blocks_per_multiprocessor * TILE]
)
def test_sizes_around_each_boundary(stream, edge):
    stream.card = card(2)
    for n in (edge - 1, edge, edge + 1, edge + 4):
        x, y = integers(n, FLOAT32), integers(n, FLOAT32, 1)
        assert run(stream, x, y) == exact(x, y)


@pytest.mark.parametrize(("x_type", "y_type"), PAIRS, ids=str)
def test_every_alignment(stream, x_type, y_type):
    x_step, y_step = (dtype.itemsize // (2 if dtype.kind == "c" else 1) for dtype in (x_type, y_type))
    for n in (2, TUNING.tile(x_type, y_type) + 13):
        x, y = integers(n, x_type), integers(n, y_type, 1)
        for x_shift in range(0, 16, x_step):
            for y_shift in {0, y_step, x_shift // y_step * y_step}:
                assert run(stream, x, y, misalign=(x_shift, y_shift)) == exact(x, y)


@pytest.mark.parametrize(("x_type", "y_type"), [*PAIRS[3:5], (FLOAT32, COMPLEX64)], ids=str)
def test_conjugation_and_negation(stream, x_type, y_type):
    n = 5 * TUNING.tile(x_type, y_type)
    x, y = integers(n, x_type), integers(n, y_type, 1)
    for signs in itertools.product((False, True), repeat=3):
        expected = exact(x.conj() if signs[0] else x, y.conj() if signs[1] else y)
        assert run(stream, x, y, signs=signs) == (-expected if signs[2] else expected)


@for_all(
    lambda st: (st.sampled_from(PAIRS), st.integers(1, 5 * TILE), st.integers(-3, 3), st.integers(-3, 3)), examples=40
)
def test_strides_agree_with_contiguous_copies(stream, types, n, x_stride, y_stride):
    strides = x_stride, y_stride
    stored = [
        integers((n - 1) * abs(s) + 1, dtype, seed) for seed, (s, dtype) in enumerate(zip(strides, types, strict=True))
    ]
    copies = [a[::s].copy() if s else a.repeat(n) for a, s in zip(stored, strides, strict=True)]
    assert run(stream, *stored, n=n, strides=strides) == run(stream, *copies) == exact(*copies)


def test_an_imposed_tuning_takes_effect(stream):
    x, y, spec = integers(TILE, FLOAT32), integers(TILE, FLOAT32, 1), Spec(FLOAT32, (TILE,), (1,))
    assert not op.of_vectors(stream.card, spec, spec, FLOAT64, PLAIN).workspace_bytes
    stream.card = card(None, op.DotTuning(loads=2, one_block_tiles=1))
    assert op.of_vectors(stream.card, spec, spec, FLOAT64, PLAIN).workspace_bytes
    assert run(stream, x, y) == exact(x, y)


def test_more_blocks_than_a_block_has_threads(stream):
    stream.card = card(132)
    x, y = integers((THREADS + 2) * TILE // 4, COMPLEX128), integers((THREADS + 2) * TILE // 4, FLOAT32, 1)
    assert run(stream, x, y) == exact(x, y)


def test_the_ticket_is_reused_and_the_bits_repeat(stream):
    x, y = np.random.default_rng(0).standard_normal((2, 9 * TILE), np.float32)
    first, shorter, again = (run(stream, x, y, n=n) for n in (len(x), 5 * TILE, len(x)))
    assert_same_bits(again, first)
    np.testing.assert_allclose([first, shorter], [exact(x, y), exact(x[: 5 * TILE], y[: 5 * TILE])], rtol=1e-12)


@pytest.mark.parametrize(
    ("dtype", "half_step"),
    [(FLOAT16, 2.0**-11), (BFLOAT16, 2.0**-8), (FLOAT32, 2.0**-24), (COMPLEX64, 2.0**-24)],
    ids=str,
)
def test_the_result_is_rounded_once(stream, dtype, half_step):
    just_past_a_tie = np.float32([1, half_step, 2.0**-40])
    assert_same_bits(run(stream, just_past_a_tie, np.ones(3, FLOAT32), dtype), np.array(1 + 2 * half_step, dtype))


def test_the_accumulator_does_not_saturate(stream):
    x = np.float32([4096] + [1] * 4096)
    assert run(stream, x, x, FLOAT32) == 16781312


def test_products_are_formed_wide(stream):
    extremes = np.float16([65504, 2.0**-24])
    assert [run(stream, extremes[i:][:1], extremes[i:][:1]) for i in (0, 1)] == [65504.0**2, 2.0**-48]
    assert run(stream, np.float32([2.0**100]), np.float32([2.0**100])) == 2.0**200


def test_the_alignment_of_y_changes_no_bit(stream):
    rng, shape = np.random.default_rng(0), (2, 3 * TUNING.tile(BFLOAT16, BFLOAT16) + 5)
    x, y = (rng.standard_normal(shape) * 2.0 ** rng.integers(-26, 12, shape)).astype(BFLOAT16)
    x, y = np.concatenate([x, -x]), np.concatenate([y, y])  # so that only the rounding is left
    stream.card = card(1)
    assert_same_bits(run(stream, x, y, misalign=(0, 2)), run(stream, x, y))


def on_each_kind_of_card(stream, x, y, **layout):
    """The result where fp64 is fast, and where it is slow."""
    results = []
    for capability, products in ((90, "FloatProducts"), (75, "SparingProducts")):
        stream.card = dataclasses.replace(card(), capability=capability)
        assert choose_products(stream.card, x.dtype, y.dtype, FLOAT64, PLAIN).spelled.startswith(products)
        results.append(run(stream, x, y, **layout))
    return results


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_slow_fp64_changes_no_bit(stream, dtype):
    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal((2, 9 * TILE + 5)) * 2.0 ** rng.integers(-26, 12, (2, 9 * TILE + 5))).astype(dtype)
    for layout in ({}, {"misalign": (2, 4)}, {"n": TILE, "strides": (3, -2)}):
        assert_same_bits(*on_each_kind_of_card(stream, x, y, **layout))


@pytest.mark.parametrize(
    ("a", "b"),
    [(2.0**127, -(2.0**127)), (2.0**64, 2.0**64), (2.0**-133, 2.0**-133), (255 * 2.0**-77, 255 * 2.0**-77),
     (2.0**-63, -(2.0**-63)), (2.0**-133, 2.0**100), (np.inf, -1), (np.inf, 0), (0, np.nan)],
)  # fmt: skip
def test_slow_fp64_keeps_the_range_of_bfloat16(stream, a, b):
    x, y = np.zeros((2, 64), BFLOAT16)
    x[13], y[13] = a, b
    np.testing.assert_array_equal(on_each_kind_of_card(stream, x, y), [a * b] * 2)


@pytest.mark.parametrize(("n", "strides", "expected"), [(3, (-1, 1), 123), (3, (-1, -1), 321), (2, (-2, 1), 13)])
def test_negative_increments(stream, n, strides, expected):
    assert run(stream, np.float32([1, 2, 3]), np.float32([1, 10, 100]), n=n, strides=strides) == expected


def test_nothing_sums_to_zero_without_a_read(stream):
    result = junk(stream, (), COMPLEX64)
    empty = Spec(COMPLEX64, (0,), (-1,))
    op.of_vectors(stream.card, empty, empty, COMPLEX64, (False, False, True)).run(stream, 0, 0, result.address, 0)
    assert_same_bits(result.get(), np.complex64(0))


@pytest.mark.portable
def test_a_complex_product_refuses_a_real_result(stream):
    with pytest.raises(TypeError, match="needs a complex result"):
        op.of_vectors(stream.card, Spec(COMPLEX64, (0,), (1,)), Spec(FLOAT32, (0,), (1,)), FLOAT32, PLAIN)
