"""`add`, `tocsr` and `tocsc`: any number of terms, in their library's own types."""

import numpy as np
import pytest
import scipy.sparse as sp

import acl_cupy
from acl_cupy._core.program import Program
from tests.memory import assert_same_bits
from tests.sparse.libraries import D, M, arrays_of, assert_same_matrix, messy, sparse_fixture, stored
from tests.sparse.patterns import exactly

library = sparse_fixture()
scipy_like = sparse_fixture("scipy", "cupy")


def add(library, *matrices, **options):
    return library.get(acl_cupy.add(*map(library.put, matrices), **options))


def row(values, dtype):
    return stored("csr", (1, len(values)), [0, len(values)], np.arange(len(values)), np.array(values, dtype))


def summed(*matrices, layout="csr"):
    """SciPy's sum of the triplets, which keeps zeros."""
    rows, columns, values = map(np.concatenate, zip(*(arrays_of(each.tocoo()) for each in matrices), strict=True))
    return sp.coo_array((values, (rows, columns)), shape=matrices[0].shape).asformat(layout)


@pytest.mark.parametrize("terms", [1, 2, 3, 5])
def test_any_number_of_terms_in_any_layouts(library, terms):
    matrices = [messy(seed, ("coo", "csr", "csc")[seed % 3], (9, 11), 40) for seed in range(terms)]
    factors = range(2, 2 + terms)
    assert_same_matrix(add(library, *matrices), summed(*matrices))
    scaled = [factor * each.tocoo() for factor, each in zip(factors, matrices, strict=True)]
    assert_same_matrix(add(library, *matrices, factors=factors), summed(*scaled))


def test_the_sum_of_one_matrix_shares_nothing_with_it(library):
    a = library.put(M)
    for result in (acl_cupy.add(a), acl_cupy.tocsr(a)):
        assert_same_matrix(library.get(result), M)
        for array in library.arrays(result):
            array[...] = 0
    assert_same_matrix(library.get(a), M)


@pytest.mark.parametrize(
    ("dtypes", "factors"),
    [
        ("f4 f4", (0.3, 1.7)),
        ("f4 f4", (np.float64(0.3), 1)),
        ("f4 f4 f8", (0.3, 1.7, -0.1)),
        ("i1 f4", (100, 0.3)),
        ("i1 i1", None),
        ("? ?", None),
        ("? ?", (1, 2)),
        ("i8 i8", (0.3, 1)),
    ],
)
def test_the_type_and_bits_are_those_of_the_librarys_own_expression(library, dtypes, factors):
    rng, put = np.random.default_rng(0), library.dense.put
    values = [
        rng.uniform(-128, 128, 50).astype(each) if each != "?" else rng.random(50) < 0.5 for each in dtypes.split()
    ]
    terms = [put(each) if factors is None else put(each) * factors[index] for index, each in enumerate(values)]
    expected = library.dense.get(sum(terms[1:], terms[0]))
    matrices = [row(each, each.dtype) for each in values]
    assert_same_bits(add(library, *matrices, factors=factors).data, expected)
    plan = acl_cupy.plan_add(*matrices)
    assert_same_bits(library.dense.get(plan(*map(put, values), factors=factors)), expected)


def test_integers_are_exact_and_wrap(library):
    assert add(library, row([2**62 + 1], "i8"), row([2**62], "i8"), factors=(1, -1)).data.tolist() == [1]
    assert add(library, row([3], "i8"), row([0], "i8"), factors=(2**53 + 1, 1)).data.tolist() == [3 * 2**53 + 3]
    assert add(library, row([1], "u1"), row([2], "u1"), factors=(1, -1)).data.tolist() == [255]


def test_a_factor_that_would_wrap_sooner_than_the_sum_is_refused():
    a, b = row([1], "i8"), row([2], "u1")
    for call in (
        lambda **each: acl_cupy.add(a, b, **each),
        lambda **each: acl_cupy.plan_add(a, b)(a.data, b.data, **each),
    ):
        with pytest.raises(
            ValueError, match=r"factors\[1\] must fit its term's type uint8 in a sum of int64, but is -1"
        ):
            call(factors=(1, -1))


def test_a_factor_that_its_type_cannot_hold_is_refused(library):
    a, put = library.put(row([3], "i4")), library.dense.put
    plan, values = acl_cupy.plan_add(a), put(np.int32([3]))
    for call in (
        lambda: acl_cupy.add(a, factors=[2**32]),
        lambda: plan(values, factors=[2**32]),
        lambda: acl_cupy.add(a, factors=[np.int64(2**32)], dtype=values.dtype),
        lambda: acl_cupy.add(a, factors=put(np.int64([2**32])), dtype=values.dtype),
    ):
        with pytest.raises(ValueError, match=r"factors\[0\] must fit its term's type int32 .* but is 4294967296"):
            call()
    assert add(library, row([3], "i4"), factors=[2**32], dtype=put(np.int64([])).dtype).data.tolist() == [3 * 2**32]


def test_integer_duplicates_wrap_only_in_the_type_that_is_computed_in(library):
    a, put = stored("coo", (1, 1), [0, 0], [0, 0], np.uint8([200, 100])), library.dense.put
    assert_same_bits(add(library, a, dtype=put(np.int64([])).dtype).data, np.int64([300]))
    assert_same_bits(add(library, a, row([1], "i8")).data, np.int64([301]))
    if library.allows_duplicates:  # PyTorch lets no factor of rank 0 widen a type
        planned = acl_cupy.plan_add(a)(put(a.data), factors=[np.int64(1)])
        assert_same_bits(library.dense.get(planned), np.int64([300]))


def test_csrgeam2_of_integers_gives_float64(library):
    a, b = row([2**24 + 1], "i4"), row([0], "i4")
    assert_same_bits(library.get(acl_cupy.csrgeam2(library.put(a), library.put(b))).data, np.float64([2**24 + 1]))
    planned = acl_cupy.plan_csrgeam2(a, b)(library.dense.put(a.data), library.dense.put(b.data))
    assert_same_bits(library.dense.get(planned), np.float64([2**24 + 1]))


def test_csrgeam2_rounds_no_integer_before_it_is_used():
    assert_same_bits(acl_cupy.csrgeam2(row([2**53 + 1], "i8"), row([2**53], "i8"), beta=-1).data, np.float64([1]))


def test_a_boolean_listed_twice_is_one_true(library):
    twice = library.put(stored("coo", (1, 2), [0, 0], [1, 1], np.array([True, True])))
    assert library.get(acl_cupy.csrgeam2(twice, library.put(sp.csr_array((1, 2), dtype=bool)))).data.tolist() == [1]
    assert library.get(acl_cupy.tocsr(twice)).data.view("u1").tolist() == [1]


def test_zero_times_nan_is_nan_and_stays_stored(library):
    assert_same_bits(np.isnan(add(library, row([np.nan, 1], "f4"), factors=[0]).data), np.array([True, False]))


def test_dtype_is_the_type_that_is_computed_in(library):
    wide = library.dense.put(np.int64([])).dtype
    assert_same_bits(add(library, row([100], "i1"), row([100], "i1"), dtype=wide).data, np.int64([200]))
    with pytest.raises(TypeError, match="dtype must be able to hold the terms' float values, but is int64"):
        add(library, M, dtype=wide)
    with pytest.raises(TypeError, match=r"dtype must be a type of \w+'s, but is 'nothing'"):
        add(library, M, dtype="nothing")


def test_factors_may_be_an_array_of_the_library(library):
    assert_same_matrix(add(library, M, M, factors=library.dense.put(np.float32([2, 3]))), 5 * M)


@pytest.mark.parametrize(
    ("matrices", "factors", "error", "message"),
    [
        ((), None, TypeError, "add needs at least one matrix"),
        ((M, M), 2, TypeError, "factors must be a sequence .* but its type is int"),
        ((M, M), {2, 3}, TypeError, "factors must be a sequence .* but its type is set"),
        ((M, M), [2], ValueError, "factors must have one for each of the 2 terms, but has 1"),
        ((M, M), [2, None], TypeError, r"factors\[1\] must be a number"),
        ((M, M), [2, 10**400], ValueError, r"factors\[1\] must fit a float64"),
        ((M, M, M.T), None, ValueError, r"matrices\[2\] must have matrices\[0\]'s shape \(2, 3\)"),
        (([M, M],), None, TypeError, r"matrices\[0\] must be a .* sparse matrix, but its type is list"),
        ((M, M, stored("coo", (2, 3), [0], [3], np.float32([1]))), None, ValueError, r"matrices\[2\].col\[0\] is 3"),
    ],
)
def test_bad_arguments_are_named(matrices, factors, error, message):
    with pytest.raises(error, match=message):
        acl_cupy.add(*matrices, factors=factors)


@pytest.mark.parametrize("target", ["csr", "csc"])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_conversions_are_canonical(library, layout, target):
    convert = getattr(acl_cupy, f"to{target}")
    canonical = exactly(np.random.default_rng(1), 23, 31, 200).asformat(layout)
    for a in (messy(0, layout, (23, 31), 400), canonical, messy(0, layout, (23, 31), 0)):
        result = convert(library.put(a))
        assert_same_matrix(library.get(result), summed(a, layout=target))
        assert getattr(result, "has_canonical_format", True)


def test_a_conversion_keeps_integers(library):
    a = stored("coo", (1, 2), [0, 0, 0], [1, 0, 1], np.int8([100, 0, 100]))
    assert_same_bits(library.get(acl_cupy.tocsr(library.put(a))).data, np.int8([0, -56]))


def test_integer_duplicates_do_not_wrap_in_a_floating_point_sum(library):
    a = library.put(stored("coo", (1, 2), [0, 0, 0], [1, 0, 1], np.int8([100, 0, 100])))
    assert library.get(acl_cupy.csrgeam2(a, a, 1, 0)).data.tolist() == [0, 200]


def test_values_that_cannot_be_summed_convert_unless_they_repeat():
    words = np.array([b"one", b"two"])
    assert acl_cupy.tocsr(stored("coo", (2, 2), [1, 0], [0, 0], words)).data.tolist() == [b"two", b"one"]
    with pytest.raises(TypeError, match=r"a has duplicates, so a\.data must hold integers"):
        acl_cupy.tocsr(stored("coo", (2, 2), [1, 1], [0, 0], words))


def test_the_default_format_of_an_identity(scipy_like):
    a, identity = scipy_like.put(sp.csr_array(np.float32([[0, 2], [3, 0]]))), scipy_like.module.eye(2, dtype="f4")
    assert identity.format == "dia"
    for function in (acl_cupy.add, acl_cupy.csrgeam2):
        assert scipy_like.get(function(a, identity)).toarray().tolist() == [[1, 2], [3, 1]]


def test_a_plan_takes_a_diagonal_matrixs_values_by_rows(scipy_like):
    put, dense = scipy_like.dense.put, np.float32([[1, 2], [3, 4]])
    diagonals = sp.dia_array(dense)
    a = scipy_like.module.eye(2, dtype="f4")  # the constructor sorts with Thrust, which the simulator lacks
    a.data, a.offsets = put(diagonals.data), put(diagonals.offsets)
    assert acl_cupy.plan_add(a)(put(dense.ravel())).tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("layout", ["bsr", "dia", "dok", "lil"])
def test_scipys_other_formats(layout):
    a, expected = sp.csr_matrix(M).asformat(layout), M.toarray()
    for result in (
        acl_cupy.tocsr(a),
        acl_cupy.csr2csc(a),
        acl_cupy.transpose(a).T,
        acl_cupy.add(a, a, factors=(2, -1)),
    ):
        assert isinstance(result, sp.spmatrix)
        assert_same_bits(result.toarray(), expected)
    plan = acl_cupy.plan_add(a, D)
    assert_same_bits(plan.matrix(plan(a.tocoo().data, D.data)).toarray(), expected + D.toarray())


def test_pytorchs_blocks():
    dense = pytest.importorskip("torch").arange(8.0).reshape(2, 4)
    assert acl_cupy.add(dense.to_sparse_bsr((2, 2)), dense.to_sparse_bsc((1, 2))).to_dense().equal(2 * dense)


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_a_sum_of_one_matrix_launches_what_tocsr_does(layout, monkeypatch):
    a, programs, run = messy(0, layout, (9, 11), 70), [], Program.run
    monkeypatch.setattr(Program, "run", lambda program, *each: programs.append(program) or run(program, *each))
    expected, count = acl_cupy.tocsr(a), len(programs)
    assert_same_matrix(acl_cupy.add(a), expected)
    assert programs[count:] == programs[:count] != []
