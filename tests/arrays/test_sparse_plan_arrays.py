"""A plan's index arrays are copies, yet serve wherever a plain attribute would."""

import numpy as np
import pytest

import acl_cupy
from tests.arrays.sparse_libraries import M, sparse_fixture, stored

library = sparse_fixture()
tensors = sparse_fixture("torch-cpu", "torch-cuda")
on_cupy = sparse_fixture("cupy")
EXPECTED = {"indptr": [0, 1, 2, 3], "indices": [0, 1, 0], "permutation": [0, 2, 1]}


def address(array):
    if isinstance(array, np.ndarray):
        return array.ctypes.data
    return array.data_ptr() if hasattr(array, "data_ptr") else array.data.ptr


@pytest.mark.parametrize("name", EXPECTED)
def test_a_change_shows_in_no_other_copy(library, name):
    plan = acl_cupy.plan_csr2csc(library.put(M))
    getattr(plan, name)[:] = 7
    views = [getattr(plan, name)[1:] for _ in range(6)]
    views[0][:] = 9
    assert getattr(plan, name).tolist() == EXPECTED[name]
    assert views[0].tolist() == [9] * len(views[0])
    assert all(view.tolist() == EXPECTED[name][1:] for view in views[1:])


def test_an_address_outlives_its_copy(library):
    plan = acl_cupy.plan_csr2csc(library.put(M))
    addresses = [address(getattr(plan, name)) for name in EXPECTED]
    others = [library.dense.put(np.int32([7, 7, 7])) for _ in range(4)]
    assert len({*addresses, *map(address, others)}) == 7
    assert [address(getattr(plan, name)) for name in EXPECTED] == addresses


def test_an_array_may_be_empty_or_replaced(library):
    plan = acl_cupy.plan_csr2csc(library.put(stored("csr", (2, 3), [0, 0, 0], [], np.float32([]))))
    assert plan.indices.tolist() == plan.indices.tolist() == []
    plan.indices = own = np.arange(3)
    assert plan.indices is own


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
