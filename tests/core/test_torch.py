import numpy as np
import pytest

import acl_cupy
from tests.logits.reference import from_logits
from tests.processes import run_python

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script:DeprecationWarning")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda_tensors)])
def pair(request):
    """Makes two positive leaf tensors that require gradients."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")

    def make(first=(3, 5), second=None, dtype=torch.float64):
        generator = torch.Generator().manual_seed(5)
        values = (0.1 + torch.rand(shape, dtype=dtype, generator=generator) for shape in (first, second or first))
        return [value.to(request.param).requires_grad_() for value in values]

    return make


def every_other_token(x):
    return torch.arange(x.shape[-2], device=x.device) % 2 == 0


LOSSES = {
    "kl_div": lambda x, t: acl_cupy.kl_div(x, t, "batchmean"),
    "from_logits": lambda x, t: acl_cupy.kl_div_from_logits(x, t, temperature=2, mask=every_other_token(x)),
}
each_loss = pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)


def with_gradients(function, x, t):
    result = function(x, t)
    return result, *torch.autograd.grad(result.sum(), (x, t))


@pytest.mark.parametrize("log_target", [False, True])
@pytest.mark.parametrize("reduction", ["none", "sum", "batchmean", "mean"])
@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
def test_the_loss_module_replaces_pytorchs(pair, reduction, log_target):
    from acl_cupy.torch import KLDivLoss

    ours, theirs = (kind(reduction=reduction, log_target=log_target) for kind in (KLDivLoss, torch.nn.KLDivLoss))
    operands = pair()
    torch.testing.assert_close(with_gradients(ours, *operands), with_gradients(theirs, *operands))


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (LOSSES["kl_div"], [(3, 4), (4,)]),
        (lambda x, t: acl_cupy.kl_div(x, t, "mean", True, axis=-1), [(2, 3), (2, 3)]),
        (LOSSES["from_logits"], [(3, 4), (3, 4)]),
        (lambda x, t: acl_cupy.kl_div_from_logits(x[:, :-1], t, "none"), [(2, 3, 3), (2, 3)]),
        (acl_cupy.dot, [(3,), (3,)]),
    ],
)
def test_gradcheck(pair, function, shapes):
    assert torch.autograd.gradcheck(function, pair(*shapes))


@pytest.mark.parametrize("function", [acl_cupy.dot, acl_cupy.vdot])
def test_complex_dots_have_two_derivatives(pair, function):
    x, y = pair((2,), dtype=torch.complex128)
    assert torch.autograd.gradcheck(function, (x, y))
    assert torch.autograd.gradgradcheck(function, (x, y))
    assert torch.autograd.gradcheck(lambda x, y: function(x.real, y.conj()), (x, y))


def test_half_precision_gradients_from_logits(pair):
    x, t = pair((4, 50), dtype=torch.bfloat16)
    result, *gradients = with_gradients(lambda x, t: acl_cupy.kl_div_from_logits(x, t, "sum"), x, t)
    expected = from_logits(x.detach().cpu().double().numpy(), t.detach().cpu().double().numpy())
    assert result.dtype is torch.float32
    for gradient, exact in zip(gradients, expected[1:], strict=True):
        assert gradient.dtype is torch.bfloat16
        np.testing.assert_allclose(gradient.cpu().double().numpy(), exact, rtol=2**-8, atol=1e-8)


@pytest.mark.cuda_tensors
def test_cuda_tensors_give_what_cpu_ones_do():
    on_cpu = [torch.rand(3, 9000, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    on_cuda = [each.detach().cuda().requires_grad_() for each in on_cpu]
    results = [with_gradients(lambda x, t: all_together(x, t, 2), *operands) for operands in (on_cuda, on_cpu)]
    torch.testing.assert_close(*results, check_device=False)
    assert acl_cupy.dot(torch.arange(6, device="cuda")[::2], torch.ones(3, dtype=torch.float64, device="cuda")) == 6


class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
    """Lists the calls of this library's operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        if operator.namespace == "acl_cupy":
            self.calls.append((operator, arguments, result))
        return result


@each_loss
@pytest.mark.parametrize("wanted", [0, 1])
def test_only_the_inputs_are_saved_and_only_wanted_gradients_made(pair, loss, wanted):
    operands, saved = pair((3, 50)), []
    both = with_gradients(loss, *operands)[1:]
    operands[1 - wanted].requires_grad_(False)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        result = loss(*operands)
    assert [tensor.data_ptr() for tensor in saved if tensor.numel() > 16] == [of.data_ptr() for of in operands]
    with Recorder() as recorder:
        result.backward()
    ((_, _, gradients),) = recorder.calls
    assert gradients[1 - wanted].numel() == 0
    torch.testing.assert_close(operands[wanted].grad, both[wanted])


@each_loss
def test_an_input_changed_before_the_backward_pass_is_noticed(pair, loss):
    x, t = pair()
    result = loss(x, t)
    t.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.backward()


@pytest.mark.portable
@pytest.mark.parametrize(
    "function",
    [
        *LOSSES.values(),
        lambda x, t: acl_cupy.kl_div(x, t[0], "mean", True, axis=-1),
        lambda x, t: acl_cupy.kl_div_backward(x[:, 0], x, t, "sum", axis=1),
    ],
)
def test_second_and_forward_derivatives(pair, function):
    operands = pair((2, 2))
    assert torch.autograd.gradcheck(function, operands, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, operands, check_fwd_over_rev=True, fast_mode=True)


@each_loss
def test_a_tangent_is_not_lost_under_a_mode(pair, loss):
    (x, t), forward_ad = pair(), torch.autograd.forward_ad
    with forward_ad.dual_level(), Recorder():
        tangent = forward_ad.unpack_dual(loss(forward_ad.make_dual(x.detach(), t.detach()), t.detach())).tangent
    torch.testing.assert_close(tangent, (with_gradients(loss, x, t)[1] * t).sum())


def test_a_zero_target_has_finite_second_derivatives():
    x, t = torch.tensor([[-torch.inf, -1], [0, 0.5]], dtype=torch.float64)
    hessian = torch.autograd.functional.hessian(lambda t: acl_cupy.kl_div(x, t, "sum"), t)
    assert hessian.tolist() == [[0, 0], [0, 2]]


def test_the_loss_module_can_be_traced_symbolically(pair):
    from acl_cupy.torch import KLDivLoss

    loss = KLDivLoss(reduction="batchmean", log_target=1)
    assert torch.fx.symbolic_trace(loss)(*pair()) == loss(*pair())


@each_loss
def test_function_transforms(pair, loss):
    x, t = pair((2, 3, 5))
    expected = torch.stack([with_gradients(loss, *sample)[1] for sample in zip(x, t, strict=True)])
    torch.testing.assert_close(torch.func.vmap(torch.func.grad(loss))(x, t), expected)


@each_loss
def test_no_grad_inference_and_meta_tensors(pair, loss):
    x, t = pair()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            result = loss(x, t)
        assert not result.requires_grad
        assert result == loss(x, t)
    assert loss(x.to("meta"), t.to("meta")).is_meta
    with pytest.raises(ValueError, match="must be on one device"):
        loss(x, t.to("meta"))


def test_autocast_gives_float32_and_reads_the_inputs_as_they_are(pair):
    x, t = pair(dtype=torch.bfloat16)
    with torch.autocast(x.device.type, torch.bfloat16):
        result, by_input, _ = with_gradients(acl_cupy.kl_div, x, t)
        assert acl_cupy.kl_div(x, t, dtype=torch.bfloat16).dtype is torch.bfloat16
        assert acl_cupy.kl_div(*pair()).dtype is torch.float64
    torch.testing.assert_close(result, acl_cupy.kl_div(x.double(), t.double()).float())
    assert by_input.dtype is torch.bfloat16


@pytest.mark.portable
def test_opcheck(pair):
    from acl_cupy.torch import linear_distillation_loss

    x, t = pair()
    with Recorder() as recorder:
        for loss in LOSSES.values():
            loss(x, t).backward()
        acl_cupy.dot(x[0], t[0])
        loss, saved = torch.ops.acl_cupy.kl_div_from_logits(x, t, None, "mean", 2.0)
        torch.ops.acl_cupy.kl_div_from_logits_backward(loss, x, t, saved, 2.0, True, False)
        linear_distillation_loss(x, t, x, t.flip(0)).backward()
    assert len({operator for operator, _, _ in recorder.calls}) == 9
    for operator, arguments, _ in recorder.calls:
        has_gradient = "backward" not in operator.name()
        arguments = torch.utils._pytree.tree_map_only(
            torch.Tensor,
            lambda of, wanted=has_gradient: of.detach().requires_grad_(wanted and of.requires_grad),
            arguments,
        )
        assert set(torch.library.opcheck(operator, tuple(arguments)).values()) == {"SUCCESS"}


def all_together(x, t, temperature):
    per_token = acl_cupy.kl_div(x[:, :-1], t[:, 1:], "sum", True, axis=-1)
    from_logits = acl_cupy.kl_div_from_logits(x, t, "none", temperature=temperature, mask=every_other_token(x))
    return per_token + from_logits + acl_cupy.vdot(x[0], t[0])


@pytest.mark.portable
def test_compiles_whole_with_changing_shapes_and_temperatures(pair):
    torch.compiler.reset()
    compiled = torch.compile(all_together, fullgraph=True, backend="aot_eager")
    for shape, temperature in [((3, 5), 1.0), ((4, 7), 2.0)]:
        results = [
            with_gradients(lambda x, t: function(x, t, temperature), *pair(shape))  # noqa: B023
            for function in (compiled, all_together)
        ]
        torch.testing.assert_close(*results)


@pytest.mark.portable
def test_compiles_whole_on_first_use():
    script = """
import acl_cupy, torch
@torch.compile(fullgraph=True, backend="eager")
def loss(x, t):
    return acl_cupy.kl_div(x, t) + acl_cupy.kl_div_from_logits(x, t)
assert loss(torch.ones(3, 5).double(), torch.ones(3, 5).double()) == -1
"""
    run_python(script)
