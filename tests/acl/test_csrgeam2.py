import ctypes
import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp

from acl_cupy import acl
from acl_cupy._sparse.kernels import csrgeam2

from .operators import M, Sum, csr, csr_arrays, random_csr
from .session import got, is_junk, ok, read, refused, write

INVALID = acl.ACL_SPARSE_STATUS_INVALID_VALUE
OTHER = csr((2, 3), [0, 1, 2], [0, 2], [-1, 4])


def listed(total):
    return [array.tolist() for array in total.result()]


def test_defaults_and_settings(session):
    handle, descr = got(acl.aclsparseCreate), got(acl.aclsparseCreateMatDescr)
    assert got(acl.aclsparseGetStream, handle) is None
    for owner, name, default, other in [
        (handle, "PointerMode", acl.ACL_SPARSE_POINTER_MODE_HOST, acl.ACL_SPARSE_POINTER_MODE_DEVICE),
        (descr, "MatType", acl.ACL_SPARSE_MATRIX_TYPE_GENERAL, acl.ACL_SPARSE_MATRIX_TYPE_TRIANGULAR),
        (descr, "MatIndexBase", acl.ACL_SPARSE_INDEX_BASE_ZERO, acl.ACL_SPARSE_INDEX_BASE_ONE),
    ]:
        get, change = getattr(acl, f"aclsparseGet{name}"), getattr(acl, f"aclsparseSet{name}")
        assert got(get, owner) is default
        ok(change(owner, int(other)))
        assert got(get, owner) is other


@pytest.mark.parametrize("on_device", [False, True])
def test_each_matrix_has_its_own_base(session, on_device):
    a, b = random_csr(9, 7, 20, 0), random_csr(9, 7, 25, 1)
    for bases in itertools.product((0, 1), repeat=3):
        Sum(session, a, b, 0.5, -2.0, bases, on_device).run().verify()


@pytest.mark.parametrize(("beta", "values"), [(1.0, [0, 2, 3, 4]), (0.0, [1, 2, 3, 0])])
def test_the_pattern_does_not_depend_on_the_values(session, beta, values):
    assert listed(Sum(session, M, OTHER, beta=beta).run()) == [[0, 2, 4], [0, 2, 1, 2], values]


def test_a_fill_is_right_whatever_the_handle_counted_last(session, monkeypatch):
    spread, shape = random_csr(400, 20_000, 16_000, 0), (400, 20_000)
    crowded = sp.csr_array((spread.data, np.arange(16_000, dtype="i4"), np.r_[0, [16_000] * 400]), shape)
    guesses, fill = [], csrgeam2.fill
    monkeypatch.setattr(csrgeam2, "fill", lambda *each: guesses.append(each[-1]) or fill(*each))
    total, other = Sum(session, spread, spread).run(), Sum(session, crowded, crowded)
    total.verify()
    ok(other.count())
    for pointer, host in zip(total.A + total.B, 2 * csr_arrays(crowded), strict=True):
        write(pointer, host)
    total.a, total.b, total.C, total.total = crowded, crowded, other.C, other.total
    ok(total.fill())  # its handle still takes these arrays' rows to be short
    total.verify()
    total.run().verify()
    assert guesses == [False, False, True]


def test_an_entry_of_a_alone_does_not_meet_beta(session):
    assert listed(Sum(session, M, OTHER, beta=np.inf).run())[2] == [-np.inf, 2, 3, np.inf]


@pytest.mark.parametrize("shape", [(1, 100_000), (5000, 50)])
def test_scratch_comes_from_the_handle_or_from_the_workspace(session, shape):
    Sum(session, random_csr(*shape, 20_000, 0), random_csr(*shape, 15_000, 1)).run().verify()


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (2, 0), (2, 3)])
def test_empty_matrices(session, shape, on_device):
    empty = sp.csr_array(shape, dtype="f4")
    total = Sum(session, empty, empty, bases=(0, 1, 1), on_device=on_device)
    total.A = total.B = [None, None, None] if shape[0] == 0 else total.A
    total.A[0] = total.A[2] = None
    assert listed(total.run()) == [[1] * (shape[0] + 1), [], []]


def test_no_columns_give_no_entries_whatever_nnz_says(session):
    total = Sum(session, M, M)
    (d, _, _), (values, pointers, indices), (_, out, _), work = total.descriptors, total.A, total.C, total.workspaces[0]
    pattern, operand = (d, 3, pointers, indices), (1.0, d, 3, *total.A)
    ok(acl.aclsparseXcsrgeam2Nnz(total.handle, 2, 0, *pattern, *pattern, d, out, total.total, work))
    ok(acl.aclsparseScsrgeam2(total.handle, 2, 0, *operand, *operand, d, *total.C, work))
    assert listed(total) == [[0, 0, 0], [], []]
    assert is_junk(total.C[0], 24)
    size = got(acl.aclsparseScsrgeam2_bufferSizeExt, total.handle, 0, 0, *operand, *operand, d, values, None, None)
    assert size == 4


def test_every_form_of_host_scalar_is_read_during_the_call(session):
    total, pinned, array = Sum(session, M, M, alpha=2, beta=1), session.malloc_host(8), np.full(1, 2, "f4")
    ctypes.c_float.from_address(pinned + 4).value = 2
    forms = [2, np.float32(2), np.int64(2), acl.Ref(2.0), ctypes.c_float(2), ctypes.byref(ctypes.c_double(2))]
    for alpha in [*forms, pinned + 4, array]:
        total.scalars[0] = alpha
        ok(acl.aclrtMemset(total.C[0], 12, 0, 12))
        total.run()
        array[0] = 9 if alpha is array else 2
        total.verify()


def test_device_scalars_are_read_in_stream_order(session):
    total = Sum(session, M, OTHER, on_device=True)
    ok(acl.aclrtMemsetAsync(total.scalars[1], 4, 0, 4, session.stream))
    assert listed(total.run())[2] == [1, 2, 3, 0]


def test_nnz_goes_to_any_host_variable(session):
    total = Sum(session, M, OTHER)
    for total.total in (ctypes.c_int(), np.zeros(1, "i4")):
        ok(total.count())
        assert np.frombuffer(total.total, "i4")[0] == 4


def test_a_count_past_int32_is_an_error(session, monkeypatch):
    def overflow(stream, a, b, columns, pointers, total, has_long_row, workspace):
        stream.fill(total, 0xFF, 4)  # as the kernel reports it

    program = SimpleNamespace(workspace_bytes=0, run=overflow)
    monkeypatch.setattr("acl_cupy._sparse.kernels.csrgeam2.count", lambda *_: program)
    total = Sum(session, M, M)
    refused(total.count(), INVALID, "nnzC")
    assert total.total.value is None


@pytest.mark.parametrize("on_device", [False, True])
def test_unsorted_rows_are_refused_by_default(session, on_device):
    total = Sum(session, csr((1, 3), [0, 2], [2, 0], [1, 2]), csr((1, 3), [0, 1], [0], [4]), on_device=on_device)
    if on_device:
        assert read(total.run().total, (), "i4") == -1
    else:
        refused(total.count(), INVALID, "csrSortedColIndA[1] is 0, but columns must rise within a row")
        assert total.total.value is None
        ok(total.fill())
    assert is_junk(total.C[0], 12)


def test_a_short_c_is_never_written_past(session, monkeypatch):
    """C has four entries. Its columns have room for three, and its values end where A's begin."""
    total, arena = Sum(session, M, OTHER), session.junk(24)
    write(arena + 12, M.data)
    total.C[0], total.A[0], total.C[2] = arena, arena + 12, session.junk(12)
    ok(total.count())
    with monkeypatch.context() as patch:
        patch.setenv("ACL_CUPY_CHECK", "1")
        refused(total.fill(), INVALID, "csrSortedValC must hold the 4 entries of C, but has room for 3")
        assert is_junk(arena, 12)
    ok(total.fill())
    assert read(arena + 12, 3, "f4").tolist() == [1, 2, 3]


@pytest.mark.parametrize("letter", "AB")
@pytest.mark.parametrize(
    ("array", "contents", "position"),
    [
        (1, [1, 2, 3], 0),
        (1, [0, -2, 3], 1),
        (1, [0, 2, 2], 2),
        (2, [0, 3, 1], 1),
        (2, [-1, 2, 1], 0),
        (2, [2, 2, 1], 1),
    ],
)
def test_the_check_names_the_first_bad_element(session, monkeypatch, letter, array, contents, position):
    monkeypatch.setenv("ACL_CUPY_CHECK", "1")
    total = Sum(session, M, M)
    write(getattr(total, letter)[array], np.array(contents, "i4"))
    words = f"csrSorted{('RowPtr', 'ColInd')[array - 1]}{letter}[{position}] is {contents[position]}, but"
    refused(total.count(), INVALID, words)
    refused(total.fill(), INVALID, words)
    assert total.total.value is None
    assert all(is_junk(pointer, 12) for pointer in (*total.C, *total.workspaces))


def test_the_check_refuses_row_pointers_of_other_operands(session, monkeypatch):
    monkeypatch.setenv("ACL_CUPY_CHECK", "1")
    total = Sum(session, M, OTHER, bases=(1, 0, 1))
    write(total.C[1], np.array([1, 3, 4], "i4"))
    refused(total.fill(), INVALID, "csrSortedRowPtrC[2] is 4, but these operands give 5")
    assert all(is_junk(pointer, 12) for pointer in (total.C[0], total.C[2], total.workspaces[1]))
    total.run().verify()
