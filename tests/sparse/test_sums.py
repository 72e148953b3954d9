import itertools

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

import acl_cupy
from acl_cupy._core.sizes import INT32_MAX
from acl_cupy._sparse.kernels import duplicates
from tests.libraries import BFLOAT16
from tests.memory import assert_same_bits
from tests.sparse.libraries import D, M, arrays_of, assert_same_matrix, messy, sparse_fixture, stored
from tests.sparse.patterns import SHARED_MATRICES, exactly, triplet_sum

library = sparse_fixture()
LAYOUTS = ("csr", "csc", "coo")


def add(library, a, b, *factors):
    operands = library.put(a), library.put(b)
    result = library.get(acl_cupy.csrgeam2(*operands, *factors))
    for operand, original in zip(operands, (a, b), strict=True):
        for after, before in zip(library.arrays(operand), arrays_of(original), strict=True):
            assert_same_bits(library.dense.get(after).astype(before.dtype), before)
    return result


def csr(pointers, columns, values, shape=(2, 3)):
    return stored("csr", shape, pointers, columns, np.float32(values))


def test_the_pattern_does_not_depend_on_the_values(library):
    b = csr([0, 1, 2], [0, 2], [-1, 4])
    assert_same_matrix(add(library, M, b), csr([0, 2, 4], [0, 2, 1, 2], [0, 2, 3, 4]))
    assert_same_matrix(add(library, M, b, 1, 0), csr([0, 2, 4], [0, 2, 1, 2], [1, 2, 3, 0]))


def test_duplicates_and_unsorted_rows(library):
    assert_same_matrix(add(library, D, M), csr([0, 2, 4], [0, 2, 1, 2], [3, 7, 3, 8]))


def test_a_matrix_plus_its_own_transposed_view(library):
    s = library.put(sp.csr_array(np.float32([[1, 2], [0, 3]])))
    result = acl_cupy.csrgeam2(s, s.t() if hasattr(s, "t") else s.T)
    assert_same_matrix(library.get(result), csr([0, 2, 4], [0, 1, 0, 1], [2, 2, 2, 6], (2, 2)))
    assert getattr(result, "has_canonical_format", True)
    assert getattr(result, "has_sorted_indices", True)


@pytest.mark.parametrize("layouts", list(itertools.product(LAYOUTS, repeat=2)), ids="+".join)
def test_every_pairing_of_layouts(library, layouts):
    canonical = exactly(np.random.default_rng(0), 30, 41, 300).asformat(layouts[0])
    canonical.data = canonical.data.round()
    untidy = messy(1, layouts[1], (30, 41), 500)
    assert_same_matrix(add(library, canonical, untidy, 2, 3), triplet_sum(canonical, untidy, 2, 3))
    assert_same_matrix(add(library, untidy, canonical, 2, 3), triplet_sum(untidy, canonical, 2, 3))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (3, 0), (2, 3)])
def test_no_entries(library, shape, layout):
    empty = sp.csr_array(shape, dtype="f4")
    assert_same_matrix(add(library, empty.asformat(layout), empty), empty)


@pytest.mark.parametrize("entries", [duplicates.TILE - 1, duplicates.TILE + 1, 17 * duplicates.TILE])
def test_short_and_long_runs_of_duplicates(entries):
    a, b = messy(2, "csr", (3, 20), entries), messy(3, "coo", (3, 20), 0)
    assert_same_matrix(acl_cupy.csrgeam2(a, b), triplet_sum(a, b))
    a = messy(4, "csr", (200, 30), entries)
    assert_same_matrix(acl_cupy.csrgeam2(a, a), triplet_sum(a, a))


def test_a_run_of_each_length_around_a_warp():
    columns = np.repeat(np.arange(5), [31, 32, 33, 34, 66])
    a = stored("csr", (1, 5), [0, len(columns)], columns, np.ones(len(columns), "f4"))
    assert acl_cupy.csrgeam2(a, a, 1, 0).data.tolist() == [31, 32, 33, 34, 66]


@pytest.mark.parametrize("layout", ["csr", "coo"])
def test_sorting_the_widest_matrix_needs_no_pointer_a_column(layout):
    a = messy(5, layout, (3, INT32_MAX), 300)
    arrays_of(a)[1][::3] = [7, 2**16 + 7, INT32_MAX - 1, 7] * 25
    assert_same_matrix(acl_cupy.csrgeam2(a, a), triplet_sum(a, a))


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16, np.float64, np.complex64, np.complex128])
def test_each_value_type_is_computed_wide_and_rounded_once(library, dtype):
    rng, wide = np.random.default_rng(6), np.result_type("f4", "f4" if np.dtype(dtype).itemsize == 2 else dtype)
    a, b = exactly(rng, 9, 9, 60), exactly(rng, 9, 9, 60).tocsc()
    for matrix in (a, b):
        matrix.data = (matrix.data * (1 + 0.3j) if wide.kind == "c" else matrix.data).astype(dtype)
    widened = [stored(m.format, m.shape, m.indptr, m.indices, m.data.astype(wide)) for m in (a, b)]
    expected = triplet_sum(*widened, 0.3, 1.7)
    expected.data = expected.data.astype(dtype)
    assert_same_matrix(add(library, a, b, 0.3, 1.7), expected)


@pytest.mark.parametrize(("first", "second"), [("f4", "f8"), ("i8", "i8"), ("?", "?"), ("i1", "f4"), ("f4", "c8")])
def test_mixed_types_promote_as_the_library_does(library, first, second):
    a, b = messy(7, "csr", (5, 5), 30, first), messy(8, "coo", (5, 5), 30, second)
    result = add(library, a, b)
    promoted = (library.dense.get(library.dense.put(a.data) + library.dense.put(b.data)) * 1.0).dtype  # by NumPy's `*`
    widened = (m.tocoo().tocsr().astype(promoted) for m in (a, b))  # duplicates are summed in their own type
    assert_same_matrix(result, triplet_sum(*widened))


def test_factors(library):
    assert add(library, M, M, 2j, np.float64(1)).data.tolist() == [1 + 2j, 2 + 4j, 3 + 6j]
    assert_same_bits(add(library, M, M, np.float64(2), library.dense.put(np.float64(0.5))).data, 2.5 * M.data)
    infinite = stored("csr", (1, 1), [0, 1], [0], np.complex64([complex(np.inf, 1)]))
    assert add(library, infinite, infinite).data.tolist() == [complex(np.inf, 2)]


def test_wide_indices_stay_wide(library):
    wide = stored("csr", M.shape, *arrays_of(M), index_type="i8")
    assert add(library, M, M).indices.dtype == np.int32
    result = add(library, M, wide)
    assert result.indptr.dtype == result.indices.dtype == np.int64
    assert_same_matrix(result, 2 * M)


@pytest.mark.parametrize("module", ["scipy.sparse", pytest.param("cupyx.scipy.sparse", marks=pytest.mark.cuda)])
def test_arrays_with_strides(module):
    dense = pytest.importorskip("numpy" if module == "scipy.sparse" else "cupy")

    def backwards_with_gaps(array):
        return dense.asarray(np.repeat(array[::-1], 2))[::-2]

    a = stored("csr", D.shape, *arrays_of(D), module=pytest.importorskip(module), put=backwards_with_gaps)
    assert acl_cupy.csrgeam2(a, a).data.tolist() == [4, 10, 16]
    assert acl_cupy.csr2csc(a).data.tolist() == [2, 1, 4, 8]


def test_a_scipy_matrix_gives_a_matrix_and_spare_room_is_ignored():
    a = sp.csr_matrix(M)
    a.indices, a.data = np.append(a.indices, 99), np.append(a.data, np.float32(99))
    result = acl_cupy.csrgeam2(a, M)
    assert type(result) is sp.csr_matrix
    result.check_format()
    assert result.toarray().tolist() == [[2, 0, 4], [0, 6, 0]]


def test_a_stale_flag_on_the_host_is_not_believed():
    a = D.copy()
    a.has_canonical_format = True
    assert acl_cupy.csrgeam2(a, M).data.tolist() == [3, 7, 3, 8]


@pytest.mark.parametrize("path", SHARED_MATRICES, ids=lambda path: path.stem)
def test_real_matrices(library, path):
    a = sp.csr_array(scipy.io.mmread(path, spmatrix=False))
    a.data = a.data.astype(np.result_type(a.data, 1.0))
    numbered = stored("csr", a.shape, a.indptr, a.indices, np.arange(a.nnz, dtype="f8"))
    assert_same_matrix(library.get(acl_cupy.transpose(library.put(numbered))), numbered.T.tocsr())
    if a.shape[0] == a.shape[1]:
        result, expected = library.get(acl_cupy.csrgeam2(library.put(a), library.put(a.T))), triplet_sum(a, a.T)
        for actual, wanted in zip(arrays_of(result), arrays_of(expected), strict=True):
            np.testing.assert_array_equal(actual, wanted)
