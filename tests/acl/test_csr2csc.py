import ml_dtypes
import numpy as np
import pytest
import scipy.sparse as sp

from acl_cupy import acl
from tests.cards import card

from .operators import ALG1, DEFAULT, SYMBOLIC, M, Transpose, csr, random_csr
from .session import is_junk, ok, refused, write

INVALID = acl.ACL_SPARSE_STATUS_INVALID_VALUE
both_algorithms = pytest.mark.parametrize("alg", [DEFAULT, ALG1])


@both_algorithms
@pytest.mark.parametrize("dtype", ["i1", "f2", ml_dtypes.bfloat16, "f4"])
def test_every_type_in_both_bases(session, alg, dtype):
    values = np.frombuffer(np.random.default_rng(0).bytes(1200), dtype)[:300]
    for base in (0, 1):
        Transpose(session, random_csr(30, 20, 300, 0), values, alg, base).run().verify()


@both_algorithms
def test_duplicates_and_unsorted_rows_keep_their_order(session, monkeypatch, alg):
    monkeypatch.setenv("ACL_CUPY_CHECK", "1")
    result = Transpose(session, csr((2, 3), [0, 3, 4], [2, 0, 2, 2], [1, 2, 4, 8]), alg=alg).run().result()
    assert [array.tolist() for array in result] == [[0, 1, 1, 4], [0, 0, 0, 1], [2, 1, 4, 8]]


@both_algorithms
def test_a_buffer_need_only_be_aligned_to_a_word(session, alg):
    transpose = Transpose(session, random_csr(300, 2000, 40_000, 0), alg=alg)
    room = session.junk(transpose.size + 8)
    transpose.buffer = room + 4
    transpose.run().verify()
    assert is_junk(room, 4)
    assert is_junk(room + 4 + transpose.size, 4)


@both_algorithms
def test_values_move_as_bits(session, alg):
    values = np.array([0x8000, 0x7D01, 0x0001], "u2").view("f2")
    assert Transpose(session, M, values, alg).run().result()[2].view("u2").tolist() == [0x8000, 0x0001, 0x7D01]


@both_algorithms
def test_symbolic_leaves_the_values_alone_and_needs_none(session, alg):
    transpose = Transpose(session, M, alg=alg, action=SYMBOLIC).run()
    transpose.verify()
    assert is_junk(transpose.outputs[0], 12)
    transpose.source[0] = transpose.outputs[0] = None
    transpose.run().verify()


@both_algorithms
@pytest.mark.parametrize("base", [0, 1])
@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (2, 0), (2, 3)])
def test_no_entries(session, monkeypatch, alg, base, shape):
    monkeypatch.setenv("ACL_CUPY_CHECK", "1")
    transpose = Transpose(session, sp.csr_array(shape, dtype="f4"), alg=alg, base=base)
    transpose.source[::2] = transpose.outputs[::2] = None, None
    assert transpose.size == 0
    assert transpose.run().result()[0].tolist() == [base] * (shape[1] + 1)


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_entries_need_rows_and_columns(session, shape):
    handle, _, _, *rest = Transpose(session, M).arguments()
    refused(acl.aclsparseCsr2cscEx2(handle, *shape, *rest, None), INVALID, "nnz must be 0")
    refused(acl.aclsparseCsr2cscEx2_bufferSize(handle, *shape, *rest, acl.Ref()), INVALID, "nnz must be 0")


@pytest.mark.parametrize("nnz", [1, 256, 257, 5000])
def test_alg1_asks_for_the_specified_workspace(session, device, nnz):
    stripes = min(-(-nnz // 256), device.stream(0).card.multiprocessors)
    assert Transpose(session, random_csr(100, 70, nnz, 0), alg=ALG1).size == (2 + stripes) * 71 * 4


@both_algorithms
def test_a_null_buffer_uses_as_much_of_the_handles_workspace_as_there_is(session, alg):
    transpose = Transpose(session, random_csr(40, 1500, 40_000, 0), alg=alg, with_buffer=False)
    one_stripe = 3 * 1501 * 4
    assert transpose.size > one_stripe
    ok(acl.aclsparseSetWorkspace(transpose.handle, session.junk(one_stripe), one_stripe - 1))
    refused(transpose.convert(), acl.ACL_SPARSE_STATUS_INSUFFICIENT_RESOURCES, "buffer", str(one_stripe))
    assert all(is_junk(pointer, 6000) for pointer in transpose.outputs)
    for size in (one_stripe, one_stripe + 1501 * 4, transpose.size, 0):
        workspace = session.junk(size + 64) if size else None
        ok(acl.aclsparseSetWorkspace(transpose.handle, workspace, size))
        transpose.outputs = [session.junk(160_000) for _ in range(3)]
        transpose.run().verify()
        assert not size or (is_junk(workspace + size, 64) and not is_junk(workspace, size))


def test_the_handles_own_workspace_has_16_mib(session):
    columns = (16 << 20) // 12 - 1  # the most for which one stripe fits
    handle, m, _, nnz, *arrays = Transpose(session, M, alg=ALG1).arguments()
    arrays[4] = session.junk(4 * (columns + 2))
    status = acl.aclsparseCsr2cscEx2(handle, m, columns + 1, nnz, *arrays, None)
    refused(status, acl.ACL_SPARSE_STATUS_INSUFFICIENT_RESOURCES, f"has {16 << 20}")


def test_the_handles_workspace_is_checked_at_each_use(session):
    transpose, workspace = Transpose(session, M, alg=ALG1, with_buffer=False), session.junk(48)
    ok(acl.aclsparseSetWorkspace(transpose.handle, workspace, 48))
    transpose.outputs[1] = workspace + 32
    refused(transpose.convert(), INVALID, "the handle's workspace must not overlap cscColPtr")
    transpose.outputs[1] = session.junk(16)
    ok(acl.aclrtFree(workspace))
    refused(transpose.convert(), INVALID, "the handle's workspace", "freed")


@pytest.mark.parametrize(
    ("array", "contents", "words"), [(1, [0, 4, 3], "csrRowPtr[1]"), (2, [0, 2, 3], "csrColInd[2]")]
)
@both_algorithms
def test_bad_contents_are_refused_under_the_check_and_else_marked(session, monkeypatch, alg, array, contents, words):
    transpose = Transpose(session, M, alg=alg)
    write(transpose.source[array], np.array(contents, "i4"))
    with monkeypatch.context() as patch:
        patch.setenv("ACL_CUPY_CHECK", "1")
        refused(transpose.convert(), INVALID, words)
    assert all(is_junk(pointer, 12) for pointer in transpose.outputs)
    assert transpose.run().result()[0][0] == -1


def test_a_workspace_of_the_size_that_the_first_release_asked_for_still_serves(session, device):
    """With so many columns ALG1 does not fit, so DEFAULT must make do."""
    with device.tuned_as(card(132)):
        transpose = Transpose(session, random_csr(40, 200_000, 40_000, 0), with_buffer=False)
        lent = 949888
        assert lent < 12 * 200_000
        ok(acl.aclsparseSetWorkspace(transpose.handle, session.junk(lent), lent))
        transpose.run().verify()
