"""Every way of merging a sum gives the bits of the general route, and takes no more turns than it needs."""

import itertools

import numpy as np
import pytest

import acl_cupy
from acl_cupy._core.types import BFLOAT16
from acl_cupy._sparse import sorting, sums
from tests.sparse.libraries import assert_same_matrix, stored

ORDERS = ["canonical", "unsorted", "repeated", "shuffled"]
FORMS = list(itertools.product(["csr", "csc", "coo"], ORDERS))


def matrix(rng, layout, order, dtype="f4", entries=60, shape=(13, 11)):
    """Its values are far apart in size, so that another order of additions gives other bits."""
    lines, length = shape[::-1] if layout == "csc" else shape
    places = np.sort(rng.choice(lines * length, entries, replace=order in ("repeated", "shuffled")))
    if order in ("unsorted", "shuffled"):
        places = rng.permutation(places)
        if (layout, order) != ("coo", "shuffled"):
            places = places[np.argsort(places // length, kind="stable")]
    major, minor = np.divmod(places, length)
    parts = rng.standard_normal((2, entries)) * 10.0 ** rng.integers(-2, 3, entries) * rng.integers(0, 9, entries)
    values = parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]
    values = (values.astype("i8") if np.dtype(dtype).kind in "biu" else values).astype(dtype)
    first = major if layout == "coo" else np.searchsorted(major, np.arange(lines + 1))
    return stored(layout, shape, first, minor, values)


@pytest.fixture
def compare(monkeypatch):
    """Gives how many counts the sum took, or None if it ended on the general route."""

    def compare(*matrices, **options):
        with monkeypatch.context() as patch:
            patch.setattr(sums, "_merge_terms", lambda *_: None)
            expected = acl_cupy.add(*matrices, **options)
        counts, gathers, sum_pair, gather = [], [], sums.sum_pair, sums._gather_terms
        with monkeypatch.context() as patch:
            patch.setattr(sums, "sum_pair", lambda *each: counts.append(1) or sum_pair(*each))
            patch.setattr(sums, "_gather_terms", lambda *each: gathers.append(1) or gather(*each))
            assert_same_matrix(acl_cupy.add(*matrices, **options), expected)
        return None if gathers else len(counts)

    return compare


def turns(layout, order):
    if order == "canonical" or (layout, order) == ("csc", "unsorted"):
        return 1
    return 2 if order == "unsorted" or layout == "csc" or (layout, order) == ("coo", "shuffled") else 3


@pytest.mark.parametrize(("layout", "order"), FORMS)
@pytest.mark.parametrize(("entries", "shape"), [(60, (13, 11)), (8000, (300, 70))], ids=["one block", "stripes"])
def test_an_operand_is_sorted_only_as_far_as_it_must_be(compare, layout, order, entries, shape, monkeypatch):
    rng, seen, with_sorted_rows = np.random.default_rng(0), [], sums._with_sorted_rows
    monkeypatch.setattr(sums, "_with_sorted_rows", lambda *each: seen.append(1) or with_sorted_rows(*each))
    a, b = matrix(rng, layout, order, "f4", entries, shape), matrix(rng, "csr", "canonical", "f4", entries, shape)
    assert compare(a, b, factors=(0.3, -1.7)) == turns(layout, order)
    assert compare(b, b, a, factors=(0.1, 0.3, -1.7)) == 1 + turns(layout, order)
    assert len(seen) <= 2  # so never the canonical one


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_orders(compare, seed):
    rng = np.random.default_rng(seed)
    forms = [FORMS[each] for each in rng.integers(0, len(FORMS), 2 + seed % 4)]
    matrices = [matrix(rng, *form, entries=rng.choice([2, 60, 140])) for form in forms]
    assert compare(*matrices, factors=rng.standard_normal(len(forms)).tolist())


@pytest.mark.parametrize("layout", ["csr", "coo"])
def test_rows_too_long_to_sort_in_a_block_and_long_runs(compare, layout):
    rng, shape = np.random.default_rng(0), (40, 3000)
    long, other = matrix(rng, "csr", "unsorted", "f4", 2900, (1, 3000)), matrix(rng, layout, "unsorted", shape=shape)
    first = np.zeros(2900) if layout == "coo" else [0] + 40 * [2900]
    for columns in long.indices, long.indices % 7:
        assert compare(stored(layout, shape, first, columns, long.data), other, factors=(0.3, 1))


@pytest.mark.parametrize(
    ("dtypes", "options"),
    [
        (["f4", "f8"], {"factors": (0.3, 1.7)}),
        (["f4", "f4", "f8", "f4"], {"factors": (0.3, 1.7, -0.1, 0.7)}),
        (["f8", "f4"], {"factors": (0.3, 1.7), "dtype": "f4"}),
        (["f2", "f2", "f2"], {"factors": (0.3, 1.7, -0.1)}),
        ([BFLOAT16, BFLOAT16, BFLOAT16], {}),
        (["c8", "f4"], {"factors": (0.3j, 1.7)}),
        (["i1", "i1", "i8"], {}),
        (["?", "?", "i4"], {}),
    ],
    ids=str,
)
def test_types(compare, dtypes, options):
    rng = np.random.default_rng(0)
    assert compare(*(matrix(rng, "csr", "unsorted", each) for each in dtypes), **options)
    compare(*(matrix(rng, "coo", "shuffled", each) for each in dtypes), **options)


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("dtype", "bad"), [("i4", -1), ("i4", 13), ("i8", 2**32 + 1)])
def test_no_step_makes_a_bad_index_good(layout, order, dtype, bad):
    rng = np.random.default_rng(0)
    good, a = matrix(rng, "coo", "unsorted"), matrix(rng, layout, order)
    names = ("row", "col") if layout == "coo" else ("indptr", "indices")
    for name in names:
        arrays = {each: getattr(a, each).astype(dtype) for each in names}
        arrays[name][5] = 99 if (name, bad) == ("indptr", 13) else bad
        with pytest.raises(ValueError, match=rf"matrices\[1\]\.{name}\[5\] is {arrays[name][5]}, but"):
            acl_cupy.add(good, stored(layout, a.shape, *arrays.values(), a.data, dtype), good)


@pytest.fixture
def joins(monkeypatch):
    """For each sort of several terms together, how many they were, or None if it gave up."""
    seen, joined_terms = [], sorting.joined_terms

    def spy(context, terms, *more):
        result = joined_terms(context, terms, *more)
        seen.append(result and len(terms))
        return result

    monkeypatch.setattr(sorting, "joined_terms", spy)
    return seen


SHUFFLED = ("coo", "shuffled")


@pytest.mark.parametrize(
    ("later", "joined", "counts"),
    [
        ([("csr", "canonical")], 3, 1),
        ([("coo", "repeated"), ("csr", "shuffled")], 4, 1),
        ([SHUFFLED, SHUFFLED, ("csr", "canonical")], 4, 2),
        ([SHUFFLED, ("csc", "canonical")], 3, 2),
    ],
    ids=str,
)
@pytest.mark.parametrize(("entries", "shape"), [(60, (13, 11)), (896, (500, 9)), (4000, (150, 30))])
def test_shuffled_triplets_are_sorted_together(compare, joins, later, joined, counts, entries, shape):
    rng = np.random.default_rng(0)
    matrices = [matrix(rng, *form, "f4", entries, shape) for form in [SHUFFLED, SHUFFLED, *later]]
    assert compare(*matrices, factors=rng.standard_normal(len(matrices)).tolist()) == counts
    assert joins == [joined]


@pytest.mark.parametrize(
    ("dtype", "factors"), [("f8", (0.3, -1.7, 1)), ("c8", (0.3j, 1.7, 1)), ("i1", (3, -7, 1)), ("?", None)]
)
def test_types_that_are_sorted_together(compare, joins, dtype, factors):
    rng = np.random.default_rng(0)
    assert compare(*(matrix(rng, *SHUFFLED, dtype, 300) for _ in range(3)), factors=factors) == 1
    assert joins == [3]


@pytest.mark.parametrize(("run", "row", "joined"), [(33, 33, 3), (34, 34, None), (1, 1022, 3), (1, 1023, None)])
def test_sorting_together_gives_up_on_long_runs_and_rows(compare, joins, run, row, joined):
    rng, shape, matrices = np.random.default_rng(0), (40, 3000), []
    for _ in range(2):
        rows, columns = np.r_[0, np.full(row, 5), 0], np.r_[7, rng.permutation(row) // run, 8]
        matrices.append(stored("coo", shape, rows, columns, rng.standard_normal(row + 2).astype("f4")))
    counts = compare(*matrices, stored("coo", shape, [], [], np.zeros(0, "f4")), factors=(0.3, -1.7, 2))
    assert joins == [joined]
    assert counts == (1 if joined else 3)  # no count is refused again, so no term tries a tile by itself


@pytest.mark.parametrize("hint", ["none", "a long row", "sorted by columns"])
def test_a_sample_decides_whether_to_sort_together(compare, joins, hint, monkeypatch):
    monkeypatch.setattr(sorting.first_look, "is_worth_a_look", lambda *_: True)
    rng, shape = np.random.default_rng(0), (301, 3001)  # no other test's, whose program is cached
    a, b = (matrix(rng, *SHUFFLED, "f4", 5000, shape) for _ in range(2))
    rows = np.where(np.arange(5000) % 5 < 1, 9, b.row) if hint == "a long row" else b.row
    assert compare(a, stored("coo", shape, rows, np.sort(b.col) if hint == "sorted by columns" else b.col, b.data), a)
    assert joins == ([3] if hint == "none" else [])


def test_a_term_with_a_long_row_tries_no_tile(compare, monkeypatch):
    rng, shape = np.random.default_rng(0), (302, 3001)  # no other test's, whose program is cached
    a = matrix(rng, *SHUFFLED, "f4", 5000, shape)
    a = stored("coo", shape, np.where(np.arange(5000) % 5 < 1, 9, a.row), a.col, a.data)
    monkeypatch.setattr(sorting.first_look, "is_worth_a_look", lambda *_: True)
    assert compare(a, a) == 2
    monkeypatch.setattr(sorting, "joined_in_short_rows", lambda *_: pytest.fail("it tried one"))
    acl_cupy.add(a, a)


@pytest.mark.parametrize(("term", "layout"), [(0, "coo"), (1, "coo"), (2, "coo"), (2, "csr")])
@pytest.mark.parametrize(("dtype", "bad"), [("i4", -1), ("i4", 99), ("i8", 2**32 + 1)])
def test_sorting_together_makes_no_bad_index_good(term, layout, dtype, bad):
    rng = np.random.default_rng(0)
    matrices, a = [matrix(rng, *SHUFFLED) for _ in range(3)], matrix(rng, layout, "shuffled")
    names = ("row", "col") if layout == "coo" else ("indptr", "indices")
    for name, place in itertools.product(names, (0, 5, 13)):
        arrays = {each: getattr(a, each).astype(dtype) for each in names}
        arrays[name][place] = bad
        matrices[term] = stored(layout, a.shape, *arrays.values(), a.data, dtype)
        with pytest.raises(ValueError, match=rf"matrices\[{term}\]\.{name}\[{place}\] is {bad}, but"):
            acl_cupy.add(*matrices)
