import numpy as np
import pytest
import scipy.sparse as sp

import acl_cupy
from acl_cupy._core.sizes import INT32_MAX
from tests.memory import assert_same_bits
from tests.sparse.libraries import D, M, arrays_of, assert_same_matrix, messy, sparse_fixture, stored

library = sparse_fixture()
flagged = sparse_fixture("scipy", "cupy")
tensors = sparse_fixture("torch-cpu", "torch-cuda")


def by_columns(a):
    """The CSC matrix with its duplicates kept."""
    if a.format == "csc":
        return a
    entries = a if a.format == "coo" else stored("csr", a.shape, a.indptr, a.indices, np.ones(len(a.data))).tocoo()
    order = np.lexsort((entries.row, entries.col))
    pointers = np.searchsorted(entries.col[order], np.arange(a.shape[1] + 1))
    return stored("csc", a.shape, pointers, entries.row[order], a.data[order])


def test_duplicates_keep_their_order(flagged):
    expected = stored("csc", (2, 3), [0, 1, 1, 4], [0, 0, 0, 1], np.float32([2, 1, 4, 8]))
    assert_same_matrix(flagged.get(acl_cupy.csr2csc(flagged.put(D))), expected)
    assert_same_matrix(flagged.get(acl_cupy.transpose(flagged.put(D))), expected.T)


def test_a_transpose_for_pytorch_sums_duplicates(tensors):
    a = tensors.put(stored("coo", (1, 2), [0, 0], [1, 1], np.float32([9, 16])))
    assert acl_cupy.transpose(a).sqrt().to_dense().tolist() == [[0], [5]]
    assert acl_cupy.csr2csc(a).values().tolist() == [25]
    assert acl_cupy.csr2csc(a.coalesce()).values().tolist() == [25]


def test_values_move_as_bits(library):
    a = stored("csr", M.shape, M.indptr, M.indices, np.uint16([0x8000, 0x7D01, 0x0001]).view("f2"))
    assert library.get(acl_cupy.csr2csc(library.put(a))).data.view("u2").tolist() == [0x8000, 0x0001, 0x7D01]


@pytest.mark.parametrize("dtype", ["?", "i2", "f4", "i8", "c16"])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_each_layout_and_size_of_value(library, layout, dtype):
    a = messy(0, layout, (23, 31), 400, dtype)
    if not library.allows_duplicates:
        a.sum_duplicates()
    assert_same_matrix(library.get(acl_cupy.csr2csc(library.put(a))), by_columns(a))


@pytest.mark.parametrize("dtype", ["V3", "S12", "M8[s]", "i1,f4", np.longdouble])
def test_any_plain_type_of_up_to_16_bytes(dtype):
    a = messy(1, "csr", (9, 9), 1100)
    a.data = np.random.default_rng(0).integers(0, 256, 1100 * np.dtype(dtype).itemsize, np.uint8).view(dtype)
    assert_same_bits(acl_cupy.csr2csc(a).data, by_columns(a).data)


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (3, 0), (2, 3)])
def test_no_entries(library, shape, layout):
    result = acl_cupy.transpose(library.put(sp.csr_array(shape, dtype="f4").asformat(layout)))
    assert_same_matrix(library.get(result), sp.csr_array(shape[::-1], dtype="f4"))


def test_coordinates_of_the_tallest_matrix():
    a = messy(2, "coo", (INT32_MAX, 4), 200)
    assert_same_matrix(acl_cupy.csr2csc(a), by_columns(a))


@pytest.mark.parametrize(
    ("a", "is_sorted", "is_canonical"),
    [
        (M, True, True),
        (D, True, False),
        (stored("csr", (1, 3), [0, 2], [2, 0], np.float32([1, 2])), True, True),
        (D.T, False, False),
    ],
)
def test_flags_are_right(flagged, a, is_sorted, is_canonical):
    result = acl_cupy.csr2csc(flagged.put(a))
    assert (result.has_sorted_indices, result.has_canonical_format) == (is_sorted, is_canonical)


def test_a_copy_shares_nothing_and_wide_indices_stay_wide(library):
    a = library.put(stored("csc", (3, 2), *arrays_of(M), index_type="i8"))
    result = acl_cupy.csr2csc(a)
    assert library.get(result).indptr.dtype == np.int64
    for array in library.arrays(result):
        array[...] = 0
    assert_same_matrix(library.get(a), M.T)
