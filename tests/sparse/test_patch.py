import numpy as np
import pytest
import scipy.sparse as sp

import acl_cupy
from tests.sparse.libraries import arrays_of, assert_same_matrix, messy, stored

cupy, sparse = pytest.importorskip("cupy"), pytest.importorskip("cupyx.scipy.sparse")
pytestmark = pytest.mark.cuda
TRIPLETS = np.float32([1, 2, 4, 8]), np.int32([1, 0, 1, 0]), np.int32([0, 2, 0, 0])


@pytest.fixture
def launches(monkeypatch, stream):
    seen, launch = [], type(stream).launch
    monkeypatch.setattr(type(stream), "launch", lambda *each, **named: seen.append(each) or launch(*each, **named))
    return seen


def made(module, put, kind, dtype="f4"):
    values, rows, columns = TRIPLETS
    return getattr(module, kind)((put(values.astype(dtype)), (put(rows), put(columns))), shape=(3, 3))


@pytest.mark.parametrize("flavour", ["array", "matrix"])
@pytest.mark.parametrize(("layout", "result"), [("csr", "csr"), ("csc", "csc"), ("coo", "csr")])
def test_sums_and_conversions_have_cupys_formats_and_types(launches, layout, result, flavour):
    host, other = made(sp, np.array, f"{layout}_{flavour}"), made(sp, np.array, "coo_array", "f8").T
    with acl_cupy.patch_cupy():
        a, b = made(sparse, cupy.array, f"{layout}_{flavour}"), made(sparse, cupy.array, "coo_array", "f8").T
        for total, expected in ((a + b, host + other), (a - b, host - other), (a + a, host + host)):
            assert (type(total).__name__, total.dtype) == (f"{result}_{flavour}", expected.dtype)
            assert total.get().toarray().tolist() == expected.toarray().tolist()
        for target in ("csr", "csc"):
            assert type(a.asformat(target)).__name__ == f"{target}_{flavour}"
            assert_same_matrix(a.asformat(target).get(), host.asformat(target))
    assert launches


@pytest.mark.parametrize(("layout", "other"), [("csr", "csc"), ("csc", "csr")])
def test_a_conversion_hands_on_the_canonical_flag(layout, other):
    with acl_cupy.patch_cupy():
        a = made(sparse, cupy.array, f"{layout}_array")
        assert a.has_canonical_format
        assert a.asformat(other)._has_canonical_format is True
        a.has_canonical_format = False
        assert not hasattr(a.asformat(other), "_has_canonical_format")


@pytest.mark.parametrize("column", [3, -1])
def test_a_conversion_hides_no_bad_index(column):
    with acl_cupy.patch_cupy():
        a = made(sparse, cupy.array, "csr_array")
        a.indices[1] = column
        back = a.tocsc().tocsr()
        with pytest.raises(ValueError, match=r"indptr\[0\] is -1"):
            back + back


def on_device(matrix, index_type="i4"):
    """With no flag set."""
    a = stored(matrix.format, matrix.shape, *arrays_of(matrix), index_type, sparse, cupy.array)
    for flag in ("_has_canonical_format", "_has_sorted_indices"):
        vars(a).pop(flag, None)
    return a


def assert_same_arrays(actual, expected, index_type):
    assert [each.get().tolist() for each in arrays_of(actual)] == [each.tolist() for each in arrays_of(expected)]
    assert [each.dtype for each in arrays_of(actual)] == [index_type, index_type, expected.dtype]


@pytest.mark.parametrize("index_type", ["i4", "i8"])
@pytest.mark.parametrize("layout", ["coo", "csr", "csc"])
def test_sum_duplicates(launches, layout, index_type):
    host = messy(0, layout, (9, 7), 80)
    a, expected = on_device(host, index_type), host.tocsr().tocoo().tocsr().asformat(layout)
    with acl_cupy.patch_cupy():
        assert a.sum_duplicates() is None
        assert launches
        assert_same_arrays(a, expected, index_type)
        launches.clear()
        a.sum_duplicates()
        assert a.has_canonical_format
        assert not launches
        if layout != "coo":
            canonical = on_device(expected)
            values = canonical.data
            canonical.sum_duplicates()
            assert canonical.data is values
            assert canonical._has_canonical_format is canonical._has_sorted_indices is True


@pytest.mark.parametrize("index_type", ["i4", "i8"])
@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_sort_indices_keeps_duplicates_and_writes_in_place(layout, index_type):
    host = messy(1, layout, (9, 7), 80)
    a = on_device(host, index_type)
    indices, values = a.indices, a.data
    with acl_cupy.patch_cupy():
        assert a.sort_indices() is None
    order = np.lexsort((host.indices, np.repeat(np.arange(len(host.indptr) - 1), np.diff(host.indptr))))
    assert (indices.tolist(), values.tolist()) == (host.indices[order].tolist(), host.data[order].tolist())
    assert a.indices is indices
    assert a._has_sorted_indices is True
    assert not a.has_canonical_format


@pytest.mark.parametrize(("entries", "index_type"), [(0, "i4"), (80, "i8"), (2049, "i4")])
@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_tocoo_shares_or_copies_the_arrays(layout, entries, index_type):
    host = messy(2, layout, (300, 7), entries)
    a = on_device(host, index_type)
    with acl_cupy.patch_cupy():
        shared, copied = a.tocoo(), a.tocoo(copy=True)
        a.has_canonical_format = True
        assert a.tocoo().has_canonical_format is (layout == "csr")
    for result in (shared, copied):
        assert (type(result), result.has_canonical_format) == (sparse.coo_array, False)
        assert_same_arrays(result, host.tocoo(), index_type)
    assert shared.data is a.data
    assert copied.data is not a.data


def test_the_methods_that_sort_hide_no_bad_index():
    triplets = on_device(stored("coo", (2, 2), [0, 1], [1, 2], np.float32([1, 2])))
    rows = on_device(stored("csr", (3, 2), [0, 2, 1, 2], [1, 0], np.float32([1, 2])))
    with acl_cupy.patch_cupy():
        with pytest.raises(ValueError, match=r"a\.col\[1\] is 2, but must be at least 0 and below 2"):
            triplets.sum_duplicates()
        for method in (rows.sum_duplicates, rows.sort_indices):
            with pytest.raises(ValueError, match=r"a\.indptr\[2\] is 1, but pointers must not decrease"):
                method()
        with pytest.raises(ValueError, match=r"a\.row\[0\] is -1"):
            rows.tocoo().tocsr()


def test_what_cannot_be_done_is_left_to_cupy(monkeypatch):
    kind = sparse._csr._csr_base
    for name in ("_add_sparse", "tocsc"):
        monkeypatch.setattr(kind, name, lambda *_, **__: "CuPy's")
    with acl_cupy.patch_cupy():
        a, flags = made(sparse, cupy.array, "csr_array"), made(sparse, cupy.array, "csr_array", "?")
        assert (flags + flags).data.tolist() == [True] * 3
        assert flags - flags == a + sparse.csr_array((2, 2)) == "CuPy's"
        assert sparse.csr_array((1, 2**31)).tocsc() == sparse.csr_array((3,)).tocsc() == "CuPy's"


def test_cupy_is_restored_when_the_last_handle_is_undone():
    kind = sparse._coo._coo_base
    original = kind.tocsr
    first, second = acl_cupy.patch_cupy(), acl_cupy.patch_cupy()
    first.undo()
    first.undo()
    assert kind.tocsr.__wrapped__ is original
    second.undo()
    assert kind.tocsr is original
    with pytest.raises(KeyError), acl_cupy.patch_cupy():
        raise KeyError
    assert kind.tocsr is original


def test_a_missing_hook_changes_nothing(monkeypatch):
    original = sparse._csr._csr_base.tocsc
    monkeypatch.delattr(sparse._coo._coo_base, "tocsc")
    with pytest.raises(RuntimeError, match=r"patch_cupy needs CuPy 14.2 or 14.3, as \S+ lacks _coo_base.tocsc"):
        acl_cupy.patch_cupy()
    assert sparse._csr._csr_base.tocsc is original


def test_a_cupy_program_runs_unchanged():
    from examples import switch_cupy

    with acl_cupy.patch_cupy():
        matrix = switch_cupy.shifted_laplacian(cupy.array([2, 0, 2]), cupy.array([0, 1, 0]), 3, 0.5)
    assert type(matrix) is sparse.csc_matrix
    assert matrix.get().toarray().tolist() == [[2.5, -1, -2], [-1, 0.5, 0], [-2, 0, 1.5]]
