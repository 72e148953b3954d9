"""What an `Operator` record gets, shown on an operator that needs no kernel."""

from typing import NamedTuple

import pytest

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.portable, pytest.mark.filterwarnings("ignore:`torch.jit.script:DeprecationWarning")]

from acl_cupy._core.torch.records import Operator, signature_of  # noqa: E402
from acl_cupy._core.torch.registry import register  # noqa: E402


class Powers(NamedTuple):
    values: list[torch.Tensor]
    factor: torch.Tensor
    power: int


def _compute(arguments):
    factor = arguments.factor.detach().numpy()
    return [torch.from_numpy(each.detach().numpy() ** arguments.power * factor) for each in arguments.values]


def _derivatives(arguments):
    values, factor, power = arguments.values, arguments.factor, arguments.power
    return powers(values, power * factor, power - 1), powers(values, factor**0, power)


def _backward(arguments, needs, *gradients):
    assert len(needs.values) == len(arguments.values)
    slopes, plain = _derivatives(arguments)
    return {
        "factor": sum((grad * each).sum() for grad, each in zip(gradients, plain, strict=True) if grad is not None),
        "values": [None if grad is None else grad * slope for grad, slope in zip(gradients, slopes, strict=True)],
    }


def _tangent(arguments, tangents):
    return [
        slope * (0 if change is None else change) + each * (0 if tangents.factor is None else tangents.factor)
        for slope, each, change in zip(*_derivatives(arguments), tangents.values, strict=True)
    ]


POWERS = Operator(
    "tested_powers",
    Powers,
    _compute,
    lambda arguments: [torch.empty_like(each) for each in arguments.values],
    results=list[torch.Tensor],
    backward=_backward,
    tangent=_tangent,
)
_powers = register(POWERS)


def powers(values, factor, power):
    return _powers(Powers(values, factor, power))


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


def test_the_annotations_give_the_schema():
    assert signature_of(POWERS).schema == "tested_powers(Tensor[] values, Tensor factor, int power) -> Tensor[]"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ([("power", int), ("values", torch.Tensor)], "the tensors must come first"),
        ([("values", torch.Tensor), ("power", int | str)], "schema has no type for"),
    ],
)
def test_arguments_that_make_no_schema_are_refused(fields, message):
    with pytest.raises(TypeError, match=message):
        register(POWERS._replace(arguments=NamedTuple("Refused", fields)))


def test_a_gradient_under_a_wrong_name_is_not_taken_for_zero():
    misspelt = register(POWERS._replace(name="tested_misspelling", backward=lambda saved, needs, grad: {"facto": grad}))
    (result,) = misspelt(Powers([X], X[0].clone().requires_grad_(), 2))
    with pytest.raises(ValueError, match="no argument named facto"):
        result.sum().backward()
