"""The array API's sum of two matrices: in one launch, and in two."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp

from acl_cupy._core.program import Program
from acl_cupy._core.sizes import INT32_MAX
from acl_cupy._core.specs import Array, packed_spec
from acl_cupy._core.types import FLOAT32
from acl_cupy._sparse.kernels import pair_sum
from acl_cupy._sparse.kernels.csr import INT32, INT64, SparseSpec
from acl_cupy._sparse.kernels.factors import ONE, factor
from acl_cupy._sparse.kernels.merge_path import MOST_STRIPES, SumTuning
from acl_cupy._sparse.sums import sum_pair
from tests.cards import card
from tests.memory import assert_same_bits
from tests.properties import for_all
from tests.sparse.kernels.sums import SKEWS, DeviceMatrix, counted, impose, sparse
from tests.sparse.patterns import exactly, from_pairs, junk_indices, triplet_sum

__all__ = ["impose"]

TUNING = SumTuning()
TILE, SMALL_TILE = TUNING.threads * TUNING.steps, TUNING.small_threads * TUNING.small_steps
SHORTEST_TILE = TUNING.threads * TUNING.fewest_steps
TWO_LAUNCHES = SumTuning(small_sum_steps=-1)
ROUTES = {"one launch": SumTuning(small_sum_steps=10**9), "two launches": TWO_LAUNCHES}
LONG = ("i8", "i8")


def add(stream, a, b, alpha=1.5, beta=-0.7, index_dtype=INT32, **options):
    pair = pair_sum.Pair(stream.card, a.spec, b.spec, index_dtype)
    steps = a.spec.shape[0] + a.spec.second.shape[0] + b.spec.second.shape[0]
    assert pair.is_small == (steps <= SumTuning.on(stream.card).small_sum_steps)
    return counted(stream, sum_pair, pair, sparse(a), sparse(b), factor(alpha), factor(beta), **options)


def check(stream, a, b, types_a=("i4", "i4"), types_b=("i4", "i4"), index_dtype=INT32):
    expected, operands = (
        triplet_sum(a, b, 1.5, -0.7),
        [DeviceMatrix.of(stream, *m) for m in ((a, types_a), (b, types_b))],
    )
    pointers, indices, values = add(stream, *operands, index_dtype=index_dtype)
    assert_same_bits(pointers, expected.indptr.astype(index_dtype))
    assert_same_bits(indices, expected.indices.astype(index_dtype))
    assert_same_bits(values, expected.data)


@pytest.mark.parametrize("rows", [1, 500])
@pytest.mark.parametrize("steps", [SHORTEST_TILE, SMALL_TILE, TUNING.small_sum_steps, TUNING.resident * TILE])
def test_paths_that_end_at_a_boundary(stream, impose, steps, rows):
    impose(1, *[TWO_LAUNCHES] * (steps == SHORTEST_TILE))
    for entries in range(steps - rows - 1, steps - rows + 2):
        rng, n = np.random.default_rng(entries), entries // rows + 3
        check(stream, exactly(rng, rows, n, entries // 2), exactly(rng, rows, n, entries - entries // 2))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("lead", [0, 1])
def test_a_pair_of_equal_columns_lies_across_every_cut(stream, impose, route, lead):
    impose(1, ROUTES[route])
    rng, shape = np.random.default_rng(0), (1, SMALL_TILE + 1)
    a, b = (from_pairs(rng, np.zeros(SMALL_TILE + n, int), np.arange(1 - n, shape[1]), shape) for n in (lead, 0))
    check(stream, a, b)
    check(stream, b, a)


@pytest.mark.parametrize("kind", SKEWS)
def test_skewed_operands(stream, impose, kind):
    impose(2)
    check(stream, *SKEWS[kind](np.random.default_rng(1), 20_000))


def test_stripes_of_more_tiles_than_one_search_finds(stream, impose):
    impose(1, SumTuning(resident=1))
    rng = np.random.default_rng(2)
    assert SumTuning.on(stream.card).split(stream.card, 16 * TILE + 3).stripe_steps > 16 * TILE
    check(stream, exactly(rng, 3, 40_000, 8 * TILE), exactly(rng, 3, 40_000, 8 * TILE))


def test_more_stripes_than_a_block_has_threads(stream, impose):
    impose(132, SumTuning(fewest_steps=1))
    rng = np.random.default_rng(3)
    assert SumTuning.on(stream.card).split(stream.card, 18_001).stripes > TUNING.threads + 1
    check(stream, exactly(rng, 1, 40_000, 9000), exactly(rng, 1, 40_000, 9000))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("rows", [0, 1, TILE + 1])
def test_no_entries(stream, impose, route, rows):
    impose(None, ROUTES[route])
    check(stream, sp.csr_array((rows, 5), dtype="f4"), sp.csr_array((rows, 5), dtype="f4"))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("types_a", "types_b"), [(LONG, LONG), (("i8", "i4"), ("i4", "i8"))])
def test_indices_of_either_width(stream, route, types_a, types_b):
    rng, stream.card = np.random.default_rng(4), card(None, ROUTES[route])
    check(stream, exactly(rng, 700, 30, 4100), exactly(rng, 700, 30, 4100), types_a, types_b, INT64)
    last = from_pairs(rng, [0, 1], [INT32_MAX - 1] * 2, (2, INT32_MAX))
    check(stream, last, from_pairs(rng, [0, 0], [0, INT32_MAX - 1], last.shape), types_a, types_b, INT64)


def test_sums_match_triplets(stream):
    @for_all(lambda st: (st.integers(1, 200), st.integers(1, 60), *[st.floats(0, 1)] * 2, st.booleans()), examples=30)
    def holds(m, n, density_a, density_b, in_two):
        rng, stream.card = np.random.default_rng(m), card(None, *[TWO_LAUNCHES] * in_two)
        check(stream, exactly(rng, m, n, int(density_a * m * n)), exactly(rng, m, n, int(density_b * m * n)))

    holds()


@pytest.mark.parametrize(
    ("a", "b", "factors", "expected"),
    [
        (np.int8([100, 100]), np.int8([100, -128]), (3, -1), [44, -56, -128]),
        (
            np.int64([2**62 + 1, 2**53 + 1]),
            np.int64([2**53, 3]),
            (2**60 + 1, 1),
            [2**62 + 2**60 + 1, 2**60 + 2**54 + 1, 3],
        ),
        (np.bool_([False, True]), np.bool_([True, True]), (True, True), [False, True, True]),
    ],
)
def test_integers_wrap_and_booleans_combine_by_or(stream, a, b, factors, expected):
    operands = DeviceMatrix(stream, (1, 3), [0, 2], [0, 1], a), DeviceMatrix(stream, (1, 3), [0, 2], [1, 2], b)
    assert_same_bits(add(stream, *operands, *factors)[2], np.array(expected, a.dtype))


def test_the_sign_of_a_zero_factor_counts(stream):
    a, b = (
        DeviceMatrix(stream, (1, 2), [0, 1], [0], np.float32([1])),
        DeviceMatrix(stream, (1, 2), [0, 1], [1], np.float32([1])),
    )
    for factors in ([0.0, -0.0], [-0.0, 0.0]):
        assert_same_bits(add(stream, a, b, *factors)[2], np.float32(factors))


def is_canonical(pointers, indices, columns):
    if pointers[0] != 0 or pointers[-1] != len(indices) or np.any(pointers[1:] < pointers[:-1]):
        return False
    rows = np.repeat(np.arange(len(pointers) - 1), np.diff(pointers))
    rises = (indices[1:] > indices[:-1]) | (rows[1:] > rows[:-1])
    return bool(rises.all() and np.all((indices >= 0) & (indices < columns)))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("rows", [1, 700])
def test_one_repeat_is_noticed_wherever_the_tiles_are_cut(stream, impose, route, rows):
    impose(None, ROUTES[route])
    cut = SHORTEST_TILE if route == "two launches" else SMALL_TILE
    entries, shape = 2 * cut - rows, (rows, 2 * cut)
    pointers, empty = np.minimum(np.arange(rows + 1), 1) * entries, np.zeros(rows + 1)
    other = DeviceMatrix(stream, shape, empty, [], np.float32([]))
    for position, order in itertools.product([1, cut - 1, cut, cut + 1, entries - 1], [1, -1]):
        indices = np.arange(entries) - (np.arange(entries) >= position)
        flawed = DeviceMatrix(stream, shape, pointers, indices, np.ones(entries, "f4"))
        assert add(stream, *[flawed, other][::order]) is None


@pytest.mark.parametrize("types", [("i4", "i4"), LONG])
def test_the_count_refuses_exactly_what_is_not_canonical(stream, types):
    """One element of a sound matrix changes, often to a value that leaves it sound."""
    rng, stream.card = np.random.default_rng(5), card(None, SumTuning(small_sum_steps=-1, fewest_steps=1))
    verdicts = []
    for trial in range(120):
        shape = [(150, 9), (3, 500), (400, 2)][trial % 3]
        good, other = exactly(rng, *shape, 200), DeviceMatrix.of(stream, exactly(rng, *shape, 150), types)
        arrays = [good.indptr.astype("i8"), good.indices.astype("i8")]
        array = arrays[trial % 2]
        position = rng.choice([0, len(array) - 1, *rng.integers(0, len(array), 6)])
        array[position] += rng.choice([-1, 1, -2, 2, shape[1], -500] + [2**32, -(2**32)] * (types == LONG))
        changed = DeviceMatrix(stream, shape, *arrays, good.data, types)
        result = add(stream, *[changed, other][:: rng.choice([1, -1])], index_dtype=np.dtype(types[0]))
        verdicts.append(result is not None)
        assert verdicts[-1] == is_canonical(*arrays, shape[1])
    assert 10 < sum(verdicts) < 110


@pytest.mark.parametrize("route", ROUTES)
def test_junk_is_refused_and_stays_within_the_buffers(stream, impose, route):
    impose(None, ROUTES[route])
    rng, entries = np.random.default_rng(6), 5000
    good = exactly(rng, 1000, 50, entries)
    pointers, indices = junk_indices(rng, good.indptr, entries), junk_indices(rng, good.indices, 50)
    kinds = zip([good.indptr, *pointers], [*indices, good.indices], strict=True)
    operands = [DeviceMatrix(stream, good.shape, *kind, good.data) for kind in kinds]
    for a, b in itertools.pairwise([*operands, DeviceMatrix.of(stream, good)]):
        assert add(stream, a, b) is None


def test_an_operand_that_turns_to_junk_after_the_count_stays_within_the_buffers(stream, impose):
    impose(None, TWO_LAUNCHES)
    rng, entries = np.random.default_rng(7), 5000
    good = exactly(rng, 1000, 50, entries)
    for kind in zip(junk_indices(rng, good.indptr, entries), junk_indices(rng, good.indices, 50), strict=True):
        a, b = DeviceMatrix.of(stream, good), DeviceMatrix.of(stream, good)

        def spoil(a=a, kind=kind):
            stream.write(a.addresses[0], kind[0])
            stream.write(a.addresses[1], kind[1])

        assert len(add(stream, a, b, between=spoil)[1]) == entries


def matrix_spec(rows, entries, dtype):
    vectors = (rows + 1, dtype), (entries, dtype), (entries, FLOAT32)
    return SparseSpec("csr", (rows, INT32_MAX), *(packed_spec((length,), kind) for length, kind in vectors))


@pytest.mark.portable
@pytest.mark.parametrize(("entries", "dtype"), [(INT32_MAX, INT32), (INT32_MAX + 1, INT64)])
def test_a_sum_that_grows_past_int32_is_widened(entries, dtype, monkeypatch):
    launched, spec = [], matrix_spec(9, 3 * 2**29, INT32)
    monkeypatch.setattr(Program, "run", lambda program, *_: launched.append(str(*program.kernels)))
    stream = SimpleNamespace(read=lambda *_: np.int64([entries]))
    context = SimpleNamespace(stream=stream, scratch=lambda _: 0, empty=lambda spec: Array(0, spec))
    a = sparse(SimpleNamespace(spec=spec, addresses=(0, 0, 0)))
    result = sum_pair(context, pair_sum.Pair(card(), spec, spec, INT32), a, a, ONE, ONE)
    assert [(s.dtype, s.shape) for s in result[1:]] == [(dtype, (10,)), (dtype, (entries,)), (FLOAT32, (entries,))]
    stored, term = "i64" if dtype == INT64 else "int", "Scaled<float, float>"
    assert launched[1:] == [f"pair_fill<int, int, int, {stored}, float, {term}, {term}>"]


@pytest.mark.portable
@pytest.mark.parametrize("multiprocessors", [1, 132, 1000])
@pytest.mark.parametrize("steps", [1, 10**5, 3 * INT32_MAX, 2**38])
def test_stripes_cover_the_path_and_their_counts_fit_a_word(multiprocessors, steps):
    stripes, stripe_steps, thread_steps = TUNING.split(card(multiprocessors), steps)
    assert (stripes - 1) * stripe_steps < steps <= stripes * stripe_steps
    assert stripe_steps < 2**31
    assert stripes <= MOST_STRIPES
    assert thread_steps % 2 == 1
    assert stripe_steps % (TUNING.threads * thread_steps) == 0


@pytest.mark.portable
def test_tiles_shrink_when_the_grid_is_underfilled():
    assert [TUNING.split(card(132), steps).thread_steps for steps in (10**5, 2 * 10**6, 10**8)] == [7, 15, 31]
