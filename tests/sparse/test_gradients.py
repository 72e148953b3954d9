import gc
import importlib
import runpy
import weakref

import numpy as np
import pytest

import acl_cupy
from tests.sparse.libraries import D, M, messy, sparse_fixture
from tests.sparse.patterns import exactly

torch = pytest.importorskip("torch")
make_fx = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx
library = sparse_fixture("torch-cpu", "torch-cuda")
A, B = messy(0, "coo", (3, 4), 9, "f8"), exactly(np.random.default_rng(1), 3, 4, 5).astype("f8")


def leaf(library, shape, dtype="f8", seed=0):
    parts = np.random.default_rng(seed).standard_normal((2, *shape))
    return library.dense.put((parts[0] + 1j * parts[1] if dtype == "c16" else parts[0]).astype(dtype)).requires_grad_()


def assert_derivatives(function, *arguments):
    assert torch.autograd.gradcheck(function, arguments, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, arguments, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize(("features", "factor_type"), [((), "f8"), ((2, 2), "f8"), ((), "c16")])
def test_a_sum_plan_by_its_values_and_factors(library, features, factor_type):
    plan = acl_cupy.plan_add(A, B, A)
    a, b, factor = leaf(library, (9, *features)), leaf(library, (5, *features)), leaf(library, (), factor_type, 1)
    assert_derivatives(lambda a, b, f: plan(a, b, a * a, factors=(f, 0.5, f * f)), a, b, factor)


def test_the_released_plans(library):
    add, move = acl_cupy.plan_csrgeam2(A, B), acl_cupy.plan_csr2csc(A)
    assert_derivatives(lambda a, b, f: add(move(a) ** 2, b, 3, f), *(leaf(library, s) for s in [(9,), (5,), ()]))


def test_a_backward_pass_is_a_launch_for_each_operand_with_no_wait(library, monkeypatch, stream):
    plan, move, events = acl_cupy.plan_add(A, B), acl_cupy.plan_csr2csc(A), []
    a, b = leaf(library, (9,), "f4"), leaf(library, (5,))
    result = plan(move(a), b, factors=(2, 3))
    for name in ("launch", "fill", "synchronize"):
        method = getattr(type(stream), name)
        monkeypatch.setattr(type(stream), name, lambda *e, m=method, n=name, **k: events.append(n) or m(*e, **k))
    result.backward(torch.ones_like(result))
    assert [each for each in events if a.is_cuda or each != "synchronize"] == ["launch"] * 3
    assert (a.grad.tolist(), b.grad.tolist()) == ([2] * 9, [3] * 5)


def test_out_is_refused_beside_a_gradient(library):
    plan, move = acl_cupy.plan_add(B), acl_cupy.plan_csr2csc(B)
    wanted, plain, out = leaf(library, (5,)), leaf(library, (5,)).detach(), library.dense.put(np.full(5, 7.0))
    for call in (
        lambda: plan(wanted, out=out),
        lambda: plan(plain, factors=[wanted[0]], out=out),
        lambda: move(wanted, out=out),
        lambda: move(plain, out=wanted),
    ):
        with pytest.raises(ValueError, match="out cannot be given where it or an operand requires a gradient"):
            call()
    assert out.tolist() == [7] * 5
    with torch.no_grad():
        assert plan(wanted, out=out).tolist() == wanted.tolist()


FUNCTIONS = {
    "add": (lambda a, b, f: acl_cupy.add(a, b, b, factors=(f, 2, -0.5)), lambda a, b, f: f * a + 1.5 * b),
    "csrgeam2": (lambda a, b, f: acl_cupy.csrgeam2(a, b, 3, f), lambda a, b, f: 3 * a + f * b),
    "transpose": (lambda a, b, f: acl_cupy.transpose(a), lambda a, b, f: a.T),
    **{
        name: (lambda a, b, f, n=name: getattr(acl_cupy, n)(a), lambda a, b, f: a)
        for name in ("csr2csc", "tocsr", "tocsc")
    },
}


@pytest.mark.parametrize("layout", ["coo", "csr", "csc"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_operands_gradient_is_the_dense_one_on_its_pattern(library, name, layout):
    first = A if layout == "coo" else A.asformat(layout)
    operands = library.put(first).requires_grad_(), library.put(B).requires_grad_(), leaf(library, ())
    dense = [each.detach().to_dense().requires_grad_() for each in operands]
    results = FUNCTIONS[name][0](*operands), FUNCTIONS[name][1](*dense)
    weights = leaf(library, results[1].shape, seed=2).detach()
    ours, theirs = (
        torch.autograd.grad((result.to_dense() * weights).sum(), inputs, allow_unused=True)
        for result, inputs in zip(results, (operands, dense), strict=True)
    )
    for gradient, expected, operand, pattern in zip(ours, theirs, operands, (first, B, None), strict=True):
        assert (gradient is None) == (expected is None)
        if gradient is not None and pattern is not None:
            places = library.get(gradient.detach()).tocoo().coords
            assert gradient.layout is (torch.sparse_csr if operand.layout is torch.sparse_csr else torch.sparse_coo)
            assert sorted(zip(*places, strict=True)) == sorted(set(zip(*pattern.tocoo().coords, strict=True)))
            torch.testing.assert_close(gradient.to_dense()[places], expected[places])
        elif gradient is not None:
            torch.testing.assert_close(gradient, expected)


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr"])
def test_a_leaf_of_any_layout_accumulates_its_gradient(library, layout):
    dense = library.dense.put(B.toarray())
    a = dense.to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=(1, 1) if layout == "bsr" else None)
    acl_cupy.add(a.requires_grad_(), a, factors=(2, 3)).values().sum().backward()
    assert a.grad.to_dense().equal(5.0 * (dense != 0).double())


INVALID = {
    "repeated CSR": lambda t, v: t.sparse_csr_tensor([0, 2, 3], [1, 1, 0], v, (2, 2), **unchecked(v)),
    "unsorted CSC": lambda t, v: t.sparse_csc_tensor([0, 2, 3], [1, 0, 0], v, (2, 2), **unchecked(v)),
    "repeated COO": lambda t, v: t.sparse_coo_tensor([[0, 0, 1], [1, 1, 0]], v, is_coalesced=True, **unchecked(v)),
    "unsorted COO": lambda t, v: t.sparse_coo_tensor([[0, 0, 1], [1, 0, 0]], v, is_coalesced=True, **unchecked(v)),
}


def unchecked(values):
    return {"device": values.device, "check_invariants": False}


@pytest.mark.parametrize("function", [acl_cupy.transpose, acl_cupy.tocsr, lambda a: acl_cupy.add(a, a)])
@pytest.mark.parametrize("kind", INVALID)
def test_no_layout_or_flag_is_believed_for_a_gradient(library, kind, function):
    values = library.dense.put(np.float64([1, 2, 3]))
    assert function(INVALID[kind](torch, values)).values().sum().item() in (6, 12)
    for a in (INVALID[kind](torch, values).requires_grad_(), INVALID[kind](torch, values.clone().requires_grad_())):
        with pytest.raises(ValueError, match=r"needs a gradient and .* must have sorted indices and no duplicates"):
            function(a)


@pytest.mark.parametrize("kind", ["repeated CSR", "repeated COO"])
def test_a_factors_gradient_believes_no_layout_or_flag(library, kind):
    a, factor = INVALID[kind](torch, library.dense.put(np.ones(3, bool))), leaf(library, ())
    acl_cupy.add(a, factors=[factor]).values().sum().backward()
    assert factor.grad.item() == 2


def test_a_csc_result_may_be_used_twice(library):
    weights, places = leaf(library, (2,)), library.dense.put(np.array([[0, 1], [1, 1]]))
    c = acl_cupy.tocsc(torch.sparse_coo_tensor(places, weights, (2, 2), check_invariants=True))
    acl_cupy.add(c, acl_cupy.transpose(c)).values().sum().backward()
    assert weights.grad.tolist() == [2, 2]


@pytest.mark.parametrize("layout", ["csr", "csc"])
@pytest.mark.parametrize(
    "terms",
    [
        lambda a: (a, a.t()),
        lambda a: (a.t(),),
        lambda a: (a, *[a.mT] * 2, a.t().t()),
    ],
)
def test_a_tensor_may_be_used_beside_its_transposes(library, layout, terms):
    host = messy(3, "coo", (3, 3), 5).asformat(layout)
    a, dense = library.put(host).requires_grad_(), library.dense.put(host.toarray()).requires_grad_()
    weights = library.dense.put(np.arange(9, dtype="f4").reshape(3, 3))
    (acl_cupy.add(*terms(a)).to_dense() * weights).sum().backward()
    (sum(terms(dense)) * weights).sum().backward()
    assert a.grad.layout is (torch.sparse_csr if layout == "csr" else torch.sparse_coo)
    assert a.grad.to_dense()[host.tocoo().coords].equal(dense.grad[host.tocoo().coords])


def test_a_csc_tensor_of_pytorchs_making_may_be_used_again(library):
    a = library.put(M).requires_grad_()
    flipped = a.t()
    for step in (1, 2):
        wide = flipped.double()
        (acl_cupy.add(wide, wide).values().sum() + acl_cupy.tocsr(wide).values().sum()).backward()
        acl_cupy.add(flipped, flipped).values().sum().backward()
        assert a.grad.values().tolist() == [5 * step] * 3
    used = weakref.ref(wide)
    del wide
    assert used() is None

    dense = library.dense.put(np.float32([[1, 2], [0, 3]])).requires_grad_()
    for c in (dense.to_sparse_csc(), dense.to_sparse(layout=torch.sparse_csc)):
        assert torch.autograd.grad(acl_cupy.add(c, c.t()).values().sum(), dense)[0].tolist() == [[2, 2], [0, 2]]


def test_second_derivatives_through_a_csc_tensor_and_its_transposes(library):
    move = acl_cupy.plan_csr2csc(messy(3, "coo", (3, 3), 5).tocsr())

    def loss(values):
        c = move.matrix(values * values)
        return acl_cupy.add(c, c.t(), c.t().t()).to_dense().square().sum()

    assert torch.autograd.gradgradcheck(loss, leaf(library, (move.nnz,)), fast_mode=True)


def test_a_constant_made_for_inference_beside_a_factor_on_the_host(library):
    with torch.inference_mode():
        a, values = library.put(B), library.dense.put(B.data)
    factor = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    (acl_cupy.add(a, factors=[factor]).values().sum() + acl_cupy.plan_add(a)(values, factors=[factor]).sum()).backward()
    assert factor.grad.item() == pytest.approx(2 * B.sum())


def test_triplets_that_repeat_each_get_their_places_gradient(library):
    values, places = leaf(library, (9,)), library.dense.put(np.stack(A.coords))
    weights = leaf(library, (3, 4)).detach()
    matrix = acl_cupy.tocsr(torch.sparse_coo_tensor(places, values, (3, 4), check_invariants=True))
    (matrix.to_dense() * weights).sum().backward()
    assert values.grad.equal(weights[A.coords])


@pytest.mark.parametrize("upstream_layout", ["csr", "csc", "coo"])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_an_upstream_gradient_of_another_pattern_and_its_own_derivative(library, layout, upstream_layout):
    rng = np.random.default_rng(3)
    a, upstream = (exactly(rng, 6, 7, size).astype("f8") for size in (20, 25))
    x, weights = library.put(a.asformat(layout)), leaf(library, (25,))
    x = (x.coalesce() if x.is_sparse else x).requires_grad_()
    g = acl_cupy.plan_add(upstream).matrix(weights)
    g = {"csr": g, "csc": acl_cupy.tocsc(g), "coo": g.to_sparse_coo()}[upstream_layout]
    result = acl_cupy.tocsc(x) if upstream_layout == "csc" else acl_cupy.add(x)
    (gradient,) = torch.autograd.grad(result, x, g, create_graph=True)
    places, dense = upstream.tocoo().coords, np.zeros(a.shape)
    dense[places] = weights.tolist()
    assert gradient.detach().to_dense().tolist() == (dense * (a.toarray() != 0)).tolist()
    (second,) = torch.autograd.grad(acl_cupy.tocsr(gradient).values().sum(), weights)
    assert second.tolist() == (a.toarray() != 0)[places].tolist()


def test_no_upstream_gradients_layout_is_believed(library):
    a = library.dense.put(np.float64([[0, 1], [1, 1]])).to_sparse_csr().requires_grad_()
    values = library.dense.put(np.float64([1, 2, 4]))
    (gradient,) = torch.autograd.grad(acl_cupy.tocsr(a), a, INVALID["repeated CSR"](torch, values))
    assert gradient.values().tolist() == [3, 4, 0]
    outside = torch.sparse_csr_tensor([0, 2, 3], [0, 2, 0], values, (2, 2), **unchecked(values))
    with pytest.raises(ValueError, match=r"grad.col_indices\(\)\[1\] is 2"):
        torch.autograd.grad(acl_cupy.tocsr(a), a, outside)


def test_third_derivatives_through_matrices(library):
    plan, move, ones = acl_cupy.plan_add(A), acl_cupy.plan_csr2csc(A), library.dense.put(np.ones(9))

    def sparse(x):
        a, b = plan.matrix(plan(x * x * ones)), move.matrix(move(x * ones))
        return acl_cupy.transpose(acl_cupy.add(a, b, factors=(x, 2))) @ ones.new_ones(3, 1)

    def dense(x):
        counts = ones.new_zeros(3, 4).index_put(tuple(library.dense.put(np.stack(A.coords))), ones, accumulate=True)
        return (x**3 + 2 * x) * counts.sum(0)

    found = []
    for function in (sparse, dense):
        x = leaf(library, ())
        derivative = function(x).square().sum()
        for _ in range(3):
            (derivative,) = torch.autograd.grad(derivative, x, create_graph=True)
            found.append(derivative.item())
    assert found[:3] == pytest.approx(found[3:])


def test_a_matrix_of_a_plan_is_never_made_dense(library):
    plan = acl_cupy.plan_add(messy(0, "coo", (2**16, 2**30), 5))
    values = leaf(library, (5,))
    plan.matrix(plan(values)).values().square().sum().backward()
    assert values.grad.equal(2 * values)


@pytest.mark.parametrize(("dtype", "value", "total"), [("?", 1, 1), ("i1", 100, 200), ("f2", 2**15, 2**16)])
def test_a_factors_gradient_counts_duplicates_as_the_sum_does(library, dtype, value, total):
    values, places = library.dense.put(np.full(2, value, dtype)), library.dense.put(np.zeros((2, 2), "i8"))
    twice, factor = torch.sparse_coo_tensor(places, values, (1, 1), check_invariants=True), leaf(library, ())
    results = [acl_cupy.add(twice, factors=[factor], dtype=torch.float64).values()]
    results += [] if dtype == "f2" else [acl_cupy.plan_add(twice)(values, factors=[factor])]
    assert [torch.autograd.grad(each.sum(), factor)[0].item() for each in results] == [total] * len(results)


def test_a_change_before_the_backward_pass_gives_no_wrong_gradient(library):
    a, factor = library.put(B).requires_grad_(), np.array(2.0)
    total = acl_cupy.add(a, factors=[factor])
    factor[...] = 5
    total.values().sum().backward()
    assert a.grad.values().tolist() == [2] * 5

    values = leaf(library, (5,)) * 1
    loss = acl_cupy.plan_add(B).matrix(values).values().square().sum()
    values.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_transposes_matrix_with_features_and_duplicates(library):
    move, values = acl_cupy.plan_csr2csc(D), leaf(library, (4, 2))
    matrix, places = move.matrix(move(values)), tuple(library.dense.put(np.stack(D.tocoo().coords).astype("i8")))
    expected = values.new_zeros(*D.shape, 2).index_put(places, values, accumulate=True)
    assert matrix.layout is torch.sparse_csc
    assert matrix.to_dense().equal(expected)
    matrix.values().square().sum().backward()
    assert values.grad.equal(2 * expected[places])


def test_a_tracer_sees_out_being_filled(library):
    add, move = acl_cupy.plan_add(B), acl_cupy.plan_csr2csc(B)

    def step(values):
        return move(add(values, factors=[2], out=torch.zeros_like(values)), out=torch.zeros_like(values))

    batch = leaf(library, (2, 5)).detach()
    expected = torch.stack([step(each) for each in batch])
    assert make_fx(step)(batch[0])(batch[1]).equal(expected[1])
    assert torch.vmap(step)(batch).equal(expected)
    with torch.device("meta"), pytest.raises(ValueError, match="out must not share memory"):  # no tracer, so no copy
        move(batch[0], out=batch[0])


def test_a_plans_first_use_may_be_under_a_tracer():
    path = importlib.import_module("acl_cupy._sparse.libraries.tensors").__file__

    def first_use(values):
        runpy.run_path(path, run_name="acl_cupy._sparse.libraries.imported_again")
        return -values

    assert make_fx(first_use)(torch.ones(1))(torch.ones(1)).item() == -1


def test_a_matrix_with_features(library):
    plan, values = acl_cupy.plan_add(B), leaf(library, (5, 2))
    dense = plan.matrix(values).to_dense()
    assert dense[B.tocoo().coords].equal(values)
    dense.square().sum().backward()
    assert values.grad.equal(2 * values)


def test_transforms(library):
    plan, batch = acl_cupy.plan_add(D), leaf(library, (2, 4)).detach()
    assert torch.func.vmap(plan)(batch).equal(plan(batch.T).T)
    assert torch.func.jacrev(plan)(batch[0]).tolist() == [[0, 1, 0, 0], [1, 0, 1, 0], [0, 0, 0, 1]]


def test_applying_a_plan_breaks_no_graph_and_a_new_plan_or_factor_makes_few(library):
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def step(add, move, values, dt):
        return add(move(values), values, factors=(1, dt)).square().sum()

    compiled = torch.compile(step, backend=backend, fullgraph=True)
    for seed, dt in enumerate([0.1, 0.2, 0.3, 0.9]):
        a, values = messy(seed, "coo", (5, 5), 10 + seed), leaf(library, (10 + seed,))
        plans = acl_cupy.plan_add(a, a), acl_cupy.plan_csr2csc(a)
        loss, expected = compiled(*plans, values, dt), step(*plans, values, dt)
        (wanted,) = torch.autograd.grad(expected, values)
        del plans, expected
        gc.collect()  # the compiled backward pass must keep the plans alive by itself
        assert torch.autograd.grad(loss, values)[0].equal(wanted)
    assert len(graphs) <= 2


def test_out_breaks_no_graph(library):
    add, move, values = acl_cupy.plan_csrgeam2(M, M), acl_cupy.plan_csr2csc(M), library.dense.put(M.data)
    first, second, half = torch.zeros_like(values), torch.zeros_like(values), np.float32(0.5)
    torch.compile(
        lambda: move(add(values, values, half, 1.5, out=first), out=second), backend="aot_eager", fullgraph=True
    )()
    assert (first.tolist(), second.tolist()) == ([2, 4, 6], [2, 6, 4])
