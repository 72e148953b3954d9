"""One `coalesce` gives what each of PyTorch Geometric's functions on edge lists gives."""

import pytest

import acl_cupy

torch = pytest.importorskip("torch")
geometric = pytest.importorskip("torch_geometric.utils")

NODES = 60
REDUCTIONS = ["sum", "mean", "max", "min"]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda_tensors)])
def edges(request):
    """Shuffled, with repeats, loops, edges in both directions and a node that has none."""
    random = torch.Generator().manual_seed(0)
    distinct = torch.randint(NODES - 1, (2, 400), generator=random)
    return distinct[:, torch.randint(400, (700,), generator=random)].to(request.param)


def weights_for(edges, features=()):
    """Of few values, so that maxima tie."""
    weights = torch.randint(1, 5, (edges.shape[1], *features), generator=torch.Generator().manual_seed(1))
    return weights.float().to(edges.device).requires_grad_()


def assert_same(ours, theirs, weights):
    """Up to the order of their edges, and in the gradient too."""
    theirs = geometric.sort_edge_index(*theirs)
    torch.testing.assert_close(tuple(ours), theirs)
    upstream = torch.randn(theirs[1].shape, generator=torch.Generator().manual_seed(2)).to(weights.device)
    torch.testing.assert_close(*(torch.autograd.grad(values, weights, upstream) for _, values in (ours, theirs)))


@pytest.mark.parametrize("features", [(), (3,)], ids=["weights", "features"])
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_coalesce(edges, reduce, features):
    weights = weights_for(edges, features)
    ours = acl_cupy.coalesce(edges, weights, reduce=reduce)
    assert ours[0].shape[1] < edges.shape[1]
    assert_same(ours, geometric.coalesce(edges, weights, reduce=reduce), weights)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_to_undirected(edges, reduce):
    weights = weights_for(edges)
    ours = acl_cupy.coalesce(torch.cat([edges, edges.flip(0)], 1), weights.repeat(2), reduce=reduce)
    assert_same(ours, geometric.to_undirected(edges, weights, reduce=reduce), weights)


def test_add_remaining_self_loops(edges):
    """Theirs passes repeated edges through, so it gets only the first of each."""
    weights, nodes = weights_for(edges), int(edges.max()) + 2
    loops = torch.arange(nodes, device=edges.device).repeat(2, 1)
    fill = weights.new_full((nodes,), 0.5)
    ours = acl_cupy.coalesce(torch.cat([edges, loops], 1), torch.cat([weights, fill]), reduce="first")
    _, firsts = geometric.coalesce(edges, torch.arange(len(weights), device=edges.device), reduce="min")
    assert_same(ours, geometric.add_remaining_self_loops(edges[:, firsts], weights[firsts], 0.5, nodes), weights)
