"""The dot products' derivatives, batching and tracing in PyTorch."""

from functools import partial

import pytest

import acl_cupy

torch = pytest.importorskip("torch")

CASES = [
    (acl_cupy.dot, (3,), (3,)),
    (acl_cupy.vdot, (3, 2), (2, 3)),
    (acl_cupy.vecdot, (2, 3), (2, 3)),
    (partial(acl_cupy.vecdot, axis=0), (3, 2), (3,)),
    (acl_cupy.vecdot, (2, 2, 3), (1, 3)),
]
each_case = pytest.mark.parametrize(("function", "x_shape", "y_shape"), CASES)


def sample(shape, dtype=torch.float64, seed=0):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


@each_case
@pytest.mark.parametrize("y_type", [torch.float64, torch.complex128], ids=str)
def test_first_and_second_derivatives(function, x_shape, y_shape, y_type):
    operands = sample(x_shape, torch.complex128).requires_grad_(), sample(y_shape, y_type, 1).requires_grad_()
    assert torch.autograd.gradcheck(function, operands, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, operands, fast_mode=True)


def test_a_narrow_result_does_not_round_the_gradient():
    x, y = sample(3).requires_grad_(), sample(3, seed=1)
    acl_cupy.dot(x, y, dtype=torch.float16).backward()
    assert torch.equal(x.grad, y)
    half = torch.ones(1, dtype=torch.float16, requires_grad=True)
    (acl_cupy.dot(half, torch.tensor([2**17])) / 2**7).backward()
    assert half.grad.item() == 2**10


@each_case
@pytest.mark.parametrize("dims", [(0, 0), (None, 0), (-1, None)])
def test_vmap(function, x_shape, y_shape, dims):
    samples = [[sample(shape, seed=k) for k in range(2)] for shape in (x_shape, y_shape)]
    samples = [each[:1] * 2 if dim is None else each for each, dim in zip(samples, dims, strict=True)]
    batches = [each[0] if dim is None else torch.stack(each, dim) for each, dim in zip(samples, dims, strict=True)]
    torch.testing.assert_close(torch.vmap(function, dims)(*batches), torch.stack(list(map(function, *samples))))


def test_the_operator_passes_pytorchs_checks():
    import acl_cupy.torch  # noqa: F401

    x, y = sample((2, 3)).requires_grad_(), sample(3, seed=1).requires_grad_()
    torch.library.opcheck(torch.ops.acl_cupy.vecdot, (x, y, True, -1, torch.float32))
    whole = torch.ones(3, dtype=torch.int8)
    torch.library.opcheck(torch.ops.acl_cupy.vecdot, (whole, whole, True, 0, None), test_utils="test_faketensor")


def test_out_causes_no_graph_break():
    def step(h, basis, x):
        acl_cupy.vecdot(basis, x, out=h[:2, 1])
        acl_cupy.dot(x, x, out=h[2, 1])

    h, basis, x = torch.zeros(3, 2, dtype=torch.float64), sample((2, 3)), sample(3, seed=1)
    torch.compile(step, fullgraph=True, backend="aot_eager")(h, basis, x)
    torch.testing.assert_close(h[:, 1], torch.cat([basis @ x, (x @ x)[None]]))
    assert not h[:, 0].any()


def test_out_and_gradients_do_not_mix():
    x, out = sample(3).requires_grad_(), torch.ones((), dtype=torch.float64)
    with pytest.raises(ValueError, match="out cannot be given while x requires a gradient"):
        acl_cupy.dot(x, x, out=out)
    assert out == 1
    loss = (x * out).sum()
    with torch.no_grad():
        acl_cupy.dot(x, x, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
