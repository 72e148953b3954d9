"""A captured graph keeps the plans that it uses, and a capture refuses what it could get wrong."""

import gc
import weakref

import pytest

import acl_cupy
from tests.sparse.libraries import D, M, sparse_fixture

cupy = pytest.importorskip("cupy")
pytestmark = pytest.mark.cuda
either = sparse_fixture("cupy", "torch-cuda")
tensors = sparse_fixture("torch-cuda")


def captured(library, call):
    """The call's result, and what replays it."""
    call()  # a capture cannot load a kernel
    cupy.cuda.Device().synchronize()
    if library.dense.module is cupy:
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            result = call()
            return result, stream.end_capture().launch
    graph = library.module.cuda.CUDAGraph()
    with library.module.cuda.graph(graph):
        result = call()
    return result, graph.replay


USES = {
    "sum": (acl_cupy.plan_add, lambda library, plan, values: plan(values), [2, 5, 8]),
    "transpose": (acl_cupy.plan_csr2csc, lambda library, plan, values: plan(values), [2, 1, 4, 8]),
    "indptr": (acl_cupy.plan_add, lambda library, plan, values: plan.indptr, [0, 2, 3]),
    "indices": (acl_cupy.plan_add, lambda library, plan, values: plan.indices, [0, 2, 2]),
    "permutation": (acl_cupy.plan_csr2csc, lambda library, plan, values: plan.permutation, [1, 0, 2, 3]),
    "matrix": (acl_cupy.plan_add, lambda library, plan, values: library.arrays(plan.matrix(values[:3]))[1], [0, 2, 2]),
}


@pytest.mark.parametrize("use", USES)
def test_a_graph_outlives_its_plan(either, use):
    make, apply, expected = USES[use]
    plans, values = [make(either.put(D))], either.dense.put(D.data)
    result, replay = captured(either, lambda: apply(either, plans[0], values))
    structure = weakref.ref(plans.pop()._structure)
    assert structure() is not None  # a copy from freed memory may well look right
    result[...] = 0
    replay()
    assert result.tolist() == expected


def test_a_plan_that_no_graph_uses_is_freed_at_once(either):
    plan = acl_cupy.plan_add(either.put(D))
    structure, results = weakref.ref(plan._structure), (plan(either.dense.put(D.data)), plan.indices)
    del plan
    assert structure() is None
    assert [each.tolist() for each in results] == [[2, 5, 8], [0, 2, 2]]


def test_a_captured_backward_pass_outlives_its_plans(tensors):
    torch, plans = tensors.module, [acl_cupy.plan_add(D), acl_cupy.plan_csr2csc(M)]
    values = tensors.dense.put(D.data)

    def gradient():
        leaf = values.detach().requires_grad_()
        return torch.autograd.grad(plans[1](plans[0](leaf)).square().sum(), leaf)[0]

    result, replay = captured(tensors, gradient)
    plans.clear()
    gc.collect()
    replay()
    assert result.tolist() == [10, 4, 10, 16]


@pytest.mark.parametrize("steps", [1, 2, 3])  # PyTorch warms up, records and replays
def test_a_plan_may_be_dropped_between_the_passes_of_cudagraphs(tensors, steps):
    torch, values = tensors.module, tensors.dense.put(D.data).requires_grad_()
    torch.compiler.reset()
    plan = acl_cupy.plan_add(tensors.put(D))
    compiled = torch.compile(lambda plan, values: plan(values).square().sum(), backend="cudagraphs", fullgraph=True)
    for step in range(steps):
        loss, values.grad = compiled(plan, values), None
        if step == steps - 1:
            del plan
            gc.collect()
        loss.backward()
        assert values.grad.tolist() == [10, 4, 10, 16]
        del loss
    torch.compiler.reset()


@pytest.mark.parametrize("function", [acl_cupy.transpose, acl_cupy.csr2csc])
def test_a_capture_refuses_a_tensor_that_it_would_have_to_read(tensors, function):
    torch, triplets = tensors.module, tensors.put(D.tocoo())
    coalesced, leaf = triplets.coalesce(), tensors.put(M).requires_grad_()
    expected, graph = function(coalesced).values().tolist(), torch.cuda.CUDAGraph()
    function(leaf)
    with torch.cuda.graph(graph):
        with pytest.raises(ValueError, match=r"a is not coalesced.*coalesce it before the capture"):
            function(triplets)
        with pytest.raises(ValueError, match="make a plan before the capture"):
            function(leaf)
        result = function(coalesced)
    graph.replay()
    assert result.values().tolist() == expected == [2, 5, 8]
