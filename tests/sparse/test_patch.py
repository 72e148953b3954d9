import numpy as np
import pytest
import scipy.sparse as sp

import acl_cupy
from tests.sparse.libraries import assert_same_matrix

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
