"""A plan's index arrays are ordinary copies, and its matrices share their values."""

import numpy as np
import pytest
import scipy.sparse as sp

import acl_cupy
from tests.sparse.libraries import M, sparse_fixture, stored

library = sparse_fixture()
tensors = sparse_fixture("torch-cpu", "torch-cuda")
on_cupy = sparse_fixture("cupy")
on_gpu = sparse_fixture("cupy", "torch-cuda")
with_diagonals = sparse_fixture("scipy", "cupy")
EXPECTED = {"indptr": [0, 1, 2, 3], "indices": [0, 1, 0], "permutation": [0, 2, 1]}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_change_shows_in_no_other_copy(library, name):
    plan = acl_cupy.plan_csr2csc(library.put(M))
    getattr(plan, name)[:] = 7
    views = [getattr(plan, name)[1:] for _ in range(6)]
    views[0][:] = 9
    assert getattr(plan, name).tolist() == EXPECTED[name]
    assert views[0].tolist() == [9] * len(views[0])
    assert all(view.tolist() == EXPECTED[name][1:] for view in views[1:])


@pytest.mark.parametrize("name", EXPECTED)
def test_work_on_a_dropped_copy_does_not_reach_one_on_another_stream(on_gpu, name):
    plan, cuda = acl_cupy.plan_csr2csc(on_gpu.put(M)), on_gpu.dense.module.cuda
    first, second = cuda.Stream(), cuda.Stream()
    on = (lambda stream: stream) if on_gpu.allows_duplicates else cuda.stream
    with on(first):
        changed = getattr(plan, name)
        changed += 100
        del changed
    with on(second):
        copy = getattr(plan, name)
    second.synchronize()
    first.synchronize()
    assert copy.tolist() == EXPECTED[name]


@pytest.mark.parametrize("name", EXPECTED)
def test_an_array_may_be_empty_and_cannot_be_replaced(library, name):
    plan = acl_cupy.plan_csr2csc(library.put(stored("csr", (2, 3), [0, 0, 0], [], np.float32([]))))
    assert getattr(plan, name).tolist() == ([0] * 4 if name == "indptr" else [])
    with pytest.raises(AttributeError):
        setattr(plan, name, np.arange(3))


def test_reading_does_not_wait(library, stream, monkeypatch):
    plan = acl_cupy.plan_csr2csc(library.put(M))
    monkeypatch.setattr(type(stream), "synchronize", lambda self: pytest.fail("it waited"))
    assert [plan.indptr.shape, plan.indices.shape] == [(4,), (3,)]


@pytest.mark.parametrize("name", EXPECTED)
def test_a_replay_writes_to_no_other_array(on_cupy, name):
    cupy, plan = on_cupy.dense.module, acl_cupy.plan_csr2csc(on_cupy.put(M))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        out = cupy.empty(len(EXPECTED[name]), "i4")
        stream.begin_capture()
        cupy.copyto(out, getattr(plan, name))
        graph, other = stream.end_capture(), cupy.asarray(np.int32([7, 7, 7]))
        graph.launch()
        assert (out.tolist(), other.tolist()) == (EXPECTED[name], [7, 7, 7])


@pytest.mark.cuda
def test_a_host_array_may_be_read_during_a_capture():
    cupy, plan = pytest.importorskip("cupy"), acl_cupy.plan_csr2csc(M)
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        pointers = plan.indptr
        stream.end_capture()
    assert pointers.tolist() == EXPECTED["indptr"]


def test_reading_breaks_no_graph_and_no_transform(tensors):
    torch, plan = tensors.module, acl_cupy.plan_csr2csc(tensors.put(M))
    x = tensors.dense.put(np.float32([1, 10]))
    assert torch.compile(lambda x: x[plan.indices], fullgraph=True, backend="aot_eager")(x).tolist() == [1, 10, 1]
    assert torch.func.grad(lambda x: x[plan.indices].sum())(x).tolist() == [2, 1]


def test_a_matrix_shares_its_values_or_refuses_them(library):
    put, plan = library.dense.put, acl_cupy.plan_add(M)
    for values in (put(np.zeros(3, "f4")), put(np.zeros((3, 2), "f4"))[:, 0]):
        if not getattr(values, "is_contiguous", lambda: True)():
            with pytest.raises(ValueError, match=r"values must be contiguous.*pass values\.clone"):
                plan.matrix(values)
            continue
        matrix = plan.matrix(values)
        plan(put(M.data), out=values)
        assert library.arrays(matrix)[2].tolist() == [1, 2, 3]


def test_a_matrix_refuses_a_lazy_conjugate(tensors):
    with pytest.raises(ValueError, match="not lazily conjugated"):
        acl_cupy.plan_add(M).matrix(tensors.dense.put(np.complex64([1j, 2, 3])).conj())


@pytest.mark.parametrize("make", [acl_cupy.plan_add, acl_cupy.plan_csr2csc])
def test_autograd_notices_that_out_has_changed_a_matrix(tensors, make):
    torch, plan, values = tensors.module, make(M), tensors.dense.put(M.data)
    both, x = [values.new_ones(3), values.new_ones(3)], values.new_ones(3, 1).requires_grad_()
    kept, changed = (torch.sparse.mm(plan.matrix(each), x).sum() for each in both)
    plan(values, out=both[1])
    assert torch.autograd.grad(kept, x)[0].tolist() == [[1], [1], [1]]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        changed.backward()


@pytest.mark.parametrize("make", [acl_cupy.plan_add, acl_cupy.plan_csr2csc, lambda a: acl_cupy.plan_csrgeam2(a, a)])
def test_a_zero_on_a_diagonal_has_a_place(with_diagonals, make):
    a = with_diagonals.module.eye(3, dtype="f4")
    a.data = with_diagonals.dense.put(np.float32([[1, 0, 3]]))
    plan = make(a)
    assert (plan.indptr.tolist(), plan.indices.tolist()) == ([0, 1, 2, 3], [0, 1, 2])
    assert a.data.tolist() == [[1, 0, 3]]


def test_the_padding_of_a_diagonal_has_no_place():
    plan = acl_cupy.plan_add(sp.dia_array((np.zeros((2, 4)), [1, -1]), shape=(3, 3)))
    assert plan.matrix(plan(np.arange(1, 5))).toarray().tolist() == [[0, 1, 0], [2, 0, 3], [0, 4, 0]]


@pytest.mark.parametrize("make", [acl_cupy.plan_add, acl_cupy.plan_csr2csc])
def test_values_with_their_entries_last_are_told_so(library, make):
    plan, values = make(sp.eye_array(5, format="csr")), library.dense.put(np.ones((3, 5)))
    advice = r"but has shape \(3, 5\); the entries come first, so pass moveaxis\(values, 1, 0\)"
    with pytest.raises(ValueError, match=rf"must have shape \(5,\) or \(5, \*features\), .*{advice}"):
        plan(values)


def test_a_list_of_edges_is_told_how_to_become_a_matrix(library):
    maker = "coo_array" if library.allows_duplicates else r"torch\.sparse_coo_tensor"
    with pytest.raises(TypeError, match=rf"call acl_cupy\.coalesce\(a, values\) or pass {maker}"):
        acl_cupy.tocsr(library.dense.put(np.array([[0, 1, 2], [1, 2, 0]])))
