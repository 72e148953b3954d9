"""What an `Operator` record gets, shown on an operator that needs no kernel."""

import pytest

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.portable, pytest.mark.filterwarnings("ignore:`torch.jit.script:DeprecationWarning")]

from acl_cupy._core.torch.derivatives import save_tensors  # noqa: E402
from acl_cupy._core.torch.registry import Operator, register  # noqa: E402


def _compute(values, factor, power):
    return [torch.from_numpy(each.detach().numpy() ** power * factor.detach().numpy()) for each in values]


def _save(ctx, arguments, output):
    values, factor, ctx.power = arguments
    save_tensors(ctx, factor, *values)


def _backward(ctx, *gradients):
    factor, *values = ctx.saved_tensors
    assert len(ctx.needs_input_grad[0]) == len(values)
    slopes, plain = powers(values, ctx.power * factor, ctx.power - 1), powers(values, factor**0, ctx.power)
    by_values = [None if grad is None else grad * slope for grad, slope in zip(gradients, slopes, strict=True)]
    return by_values, sum((grad * each).sum() for grad, each in zip(gradients, plain, strict=True) if grad is not None)


def _tangent(arguments, tangents):
    (values, factor, power), (by_values, by_factor, _) = arguments, tangents
    slopes, plain = powers(values, power * factor, power - 1), powers(values, factor**0, power)
    return [
        slope * (0 if change is None else change) + each * (0 if by_factor is None else by_factor)
        for slope, each, change in zip(slopes, plain, by_values, strict=True)
    ]


powers = register(
    Operator(
        "tested_powers(Tensor[] values, Tensor factor, int power) -> Tensor[]",
        _compute,
        lambda values, factor, power: [torch.empty_like(each) for each in values],
        _save,
        _backward,
        _tangent,
    )
)


def ours(x):
    first, second = powers([x[:2], x[1:]], x[0], 4)
    return (first * second).sum()


def theirs(x):
    return (x[:2] ** 4 * x[1:] ** 4 * x[0] ** 2).sum()


X = torch.tensor([0.5, 1.5, 0.75], dtype=torch.float64)
func = torch.func
TRANSFORMS = {
    "grad": func.grad,
    "jvp": lambda f: lambda x: func.jvp(f, (x,), (x.cos(),)),
    "reverse-reverse": lambda f: func.jacrev(func.jacrev(f)),
    "forward-reverse": func.hessian,
    "reverse-forward": lambda f: func.jacrev(func.jacfwd(f)),
    "forward-forward": lambda f: func.jacfwd(func.jacfwd(f)),
    "vmap": lambda f: lambda x: func.vmap(func.grad(f))(torch.stack([x, 2 * x])),
}


def test_lists_have_derivatives_of_any_order_in_both_modes():
    def function(a, b, factor):
        return (*powers([a, b], factor, 3),)

    operands = [each.clone().requires_grad_() for each in (X, X[:2], X[0])]
    assert torch.autograd.gradcheck(function, operands, check_forward_ad=True, check_batched_grad=False)
    assert torch.autograd.gradgradcheck(function, operands, check_fwd_over_rev=True)


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms_nest(transform):
    torch.testing.assert_close(transform(ours)(X), transform(theirs)(X))


@pytest.mark.parametrize("name", ["grad", "jvp", "vmap"])
def test_transforms_compile_whole(name):
    torch.compiler.reset()
    compiled = torch.compile(TRANSFORMS[name](ours), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(X), TRANSFORMS[name](theirs)(X))


def test_a_small_inference_tensor_is_saved_as_it_was():
    with torch.inference_mode():
        values = X.clone()
    factor = X[0].clone().requires_grad_()
    (result,) = powers([values], factor, 2)
    with torch.inference_mode():
        values.zero_()
    torch.testing.assert_close(torch.autograd.grad(result.sum(), factor)[0], (X**2).sum())
