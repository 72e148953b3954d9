"""The functions on sparse tensors whose values have features, against the same expression on dense tensors."""

import pytest

import acl_cupy

torch = pytest.importorskip("torch")

PLACES = [[2, 0, 2, 1, 0], [1, 3, 1, 0, 0]]  # unsorted, with a duplicate
FUNCTIONS = {
    "tocsr": (acl_cupy.tocsr, lambda a: a, torch.sparse_csr),
    "tocsc": (acl_cupy.tocsc, lambda a: a, torch.sparse_csc),
    "csr2csc": (acl_cupy.csr2csc, lambda a: a, torch.sparse_csc),
    "transpose": (acl_cupy.transpose, lambda a: a.transpose(0, 1), torch.sparse_csr),
    "add": (lambda a: acl_cupy.add(a, acl_cupy.tocsc(a), a, factors=(2, -3, 5)), lambda a: 4 * a, torch.sparse_csr),
    "csrgeam2": (lambda a: acl_cupy.csrgeam2(a, a, 2, 3), lambda a: 5 * a, torch.sparse_csr),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda_tensors)])
def device(request):
    return request.param


def integers(*shape, device="cpu"):
    return torch.randint(1, 9, shape, generator=torch.Generator().manual_seed(0)).float().to(device)


def triplets(device="cpu", features=(2, 3)):
    values = integers(5, *features)
    return torch.sparse_coo_tensor(torch.tensor(PLACES), values, (3, 4, *features), check_invariants=True).to(device)


def stored_as(layout, a):
    """By PyTorch's own conversions."""
    if layout == "coo":
        return a
    dense = a.cpu().to_dense()
    return dense.to_sparse(layout=getattr(torch, f"sparse_{layout}"), dense_dim=a.dense_dim()).to(a.device)


def dense(matrix):
    return matrix.detach().cpu().to_dense()


@pytest.mark.parametrize("layout", ["coo", "csr", "csc"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_and_gradients(device, name, layout):
    (function, on_dense, result_layout), a = FUNCTIONS[name], stored_as(layout, triplets(device)).requires_grad_()
    reference = dense(a).requires_grad_()
    result, expected = function(a), on_dense(reference)
    assert result.layout is result_layout
    assert len(result.values()) == 4
    assert torch.equal(dense(result), expected)
    upstream = integers(*expected.shape)
    expected.backward(upstream)
    for passes in (1, 2):  # the second adds to the first
        result.backward(stored_as(str(result_layout)[-3:], upstream.to_sparse(2)).to(device), retain_graph=True)
        assert torch.equal(dense(a.grad), passes * reference.grad * (reference != 0))


def test_a_plans_matrix_may_be_used_twice_and_scaled_by_a_tensor():
    plan = acl_cupy.plan_add(triplets())
    assert plan.shape == (3, 4)

    def function(values, factor):
        a = plan.matrix(values)
        total = acl_cupy.add(a, acl_cupy.transpose(acl_cupy.transpose(a)), factors=(factor, 2))
        return total.values()

    values, factor = integers(4, 2).requires_grad_(), torch.tensor(3.0, requires_grad=True)
    by_values, by_factor = torch.autograd.grad(function(values, factor).sum(), (values, factor))
    assert torch.equal(by_values, torch.full((4, 2), 5.0))
    assert by_factor == values.sum()


def test_a_tensor_that_pytorch_made_may_be_used_twice():
    source = dense(triplets()).requires_grad_()
    a = source.to_sparse_csr(dense_dim=2)
    acl_cupy.add(a, a).values().sum().backward()
    assert torch.equal(source.grad, 2.0 * (source != 0))


def test_a_gradient_that_pytorch_has_spoiled_is_refused():
    a = acl_cupy.tocsr(triplets(features=(4,)).requires_grad_())
    with pytest.raises(RuntimeError, match="lost the features"):
        (a.values() + a.values()).sum().backward()


def test_add_takes_a_type():
    assert acl_cupy.add(triplets(), triplets(), dtype=torch.float64).dtype is torch.float64


def test_tensors_that_are_refused():
    with pytest.raises(ValueError, match=r"matrices\[1\] must have matrices\[0\]'s shape \(3, 4\), .* \(3, 4, 2, 3\)"):
        acl_cupy.add(triplets(features=()), triplets())
    for batched in (torch.ones(2, 3, 4).to_sparse_csr(), torch.ones(2, 3, 4).to_sparse()):
        for function in (acl_cupy.tocsr, acl_cupy.transpose, acl_cupy.add, acl_cupy.plan_add):
            with pytest.raises(ValueError, match=r"has 3 in its shape \(2, 3, 4\): batched tensors are not taken"):
                function(batched)
    bad = torch.sparse_csr_tensor([0, 1], [4], torch.ones(1, 2), (1, 4, 2), check_invariants=False)
    for function in (acl_cupy.tocsr, acl_cupy.tocsc):
        with pytest.raises(ValueError, match=r"a\.col_indices\(\)\[0\] is 4, but must be at least 0"):
            function(bad)
