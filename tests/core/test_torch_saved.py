"""An operand that changes before the backward pass gives the right gradient or an error. A rounding gives no alarm."""

import pytest

import acl_cupy

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script:DeprecationWarning")

from torch.utils.checkpoint import checkpoint  # noqa: E402

from acl_cupy._core.torch import saving  # noqa: E402
from tests.logits.torch_losses import Case  # noqa: E402

assert_close = torch.testing.assert_close
X, TEACHER = torch.randn(2, 3, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
LOGPROBS, INDICES = TEACHER.log_softmax(-1).topk(3)
# A loss of the student and one more operand, and that operand.
LOSSES = {
    "teacher": (acl_cupy.kl_div_from_logits, TEACHER),
    "view": (lambda x, t: acl_cupy.kl_div_from_logits(x, t[1:2].expand(3, 8)), TEACHER),
    "indices": (lambda x, at: acl_cupy.kl_div_topk(x, LOGPROBS.to(x.device), at, tail="drop"), INDICES),
    "labels": (lambda x, at: acl_cupy.distillation_terms(x, x.detach(), at).cross_entropy, torch.arange(3)),
    "kl_div": (lambda x, t: acl_cupy.kl_div(x, t, "sum"), TEACHER.exp()),
    "vdot": (acl_cupy.vdot, TEACHER),
}
each_loss = pytest.mark.parametrize(("loss", "operand"), LOSSES.values(), ids=LOSSES)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda_tensors)])
def place(request):
    return request.param


def gradient(loss, x, *others):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(loss(x, *others), x)[0]


def from_inference(tensor):
    with torch.inference_mode():
        return tensor.clone()


def swap_the_last_two(tensor):
    """Neither a token's first entry nor any plain sum shows this."""
    with torch.inference_mode(tensor.is_inference()):
        tensor[..., -2:] = tensor[..., -2:].flip(-1)


def gradient_after_a_change(loss, operand):
    x = X.to(operand.device, copy=True).requires_grad_()
    result = loss(x, operand)
    swap_the_last_two(operand)
    return torch.autograd.grad(result, x)[0]


@each_loss
def test_a_small_inference_tensor_may_be_refilled(loss, operand, place):
    found = gradient_after_a_change(loss, from_inference(operand.to(place)))
    assert_close(found.cpu(), gradient(loss, X, operand))


@pytest.mark.portable
@each_loss
def test_a_compiled_call_checks_an_ordinary_tensor_and_copies_an_inference_tensor(loss, operand):
    torch.compiler.reset()
    compiled = torch.compile(lambda x, other: loss(x, other), fullgraph=True, backend="aot_eager")
    assert_close(gradient_after_a_change(compiled, from_inference(operand)), gradient(loss, X, operand))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient_after_a_change(compiled, operand.clone())


@pytest.fixture
def large(monkeypatch):
    """Makes `TEACHER` count as large."""
    monkeypatch.setattr(saving, "MOST_COPIED_BYTES", 20)
    monkeypatch.setattr(saving, "_ROW", 5)


@pytest.mark.usefixtures("large")
@pytest.mark.parametrize("name", ["teacher", "kl_div", "vdot"])
@pytest.mark.parametrize("is_sliced", [False, True])
def test_a_large_inference_tensor_is_checked_and_not_copied(name, is_sliced, place):
    (loss, operand), x = LOSSES[name], X.to(place, copy=True).requires_grad_()
    shared = from_inference(operand.repeat(1, 1 + is_sliced).to(place))[:, :8]
    result = loss(x, shared)
    assert result.grad_fn.saved_tensors[1].data_ptr() == shared.data_ptr()
    assert_close(torch.autograd.grad(result, x)[0].cpu(), gradient(loss, X, operand))
    if place == "cuda":
        assert gradient_after_a_change(loss, shared).isnan().all()
    else:
        with pytest.raises(RuntimeError, match=r"made under torch.inference_mode\(\) has been modified"):
            gradient_after_a_change(loss, shared)


@pytest.mark.usefixtures("large")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex128, torch.bool], ids=str)
def test_a_change_of_any_one_number_alters_the_checksums(dtype):
    tensor = torch.zeros(4, 3, dtype=dtype).T
    found = {(*saving._checksums(tensor).tolist(),)}
    for place in range(12):
        changed = tensor.clone()
        changed[place // 4, place % 4] = 1
        found.add((*saving._checksums(changed).tolist(),))
    assert len(found) == 13


@pytest.mark.usefixtures("large")
def test_two_changed_signs_do_not_cancel_in_the_checksums():
    ones = torch.ones(12, dtype=torch.float64)
    assert not torch.equal(saving._checksums(ones), saving._checksums(torch.cat([-ones[:2], ones[2:]])))


@pytest.mark.usefixtures("large")
def test_a_second_derivative_does_not_read_a_refilled_tensor():
    x, y = X.clone().requires_grad_(), from_inference(TEACHER)
    (slope,) = torch.autograd.grad(acl_cupy.vdot(x, y) ** 2, x, create_graph=True)
    (own,) = torch.autograd.grad(acl_cupy.vdot(x, y), x, weight := X[0, 0].clone().requires_grad_(), create_graph=True)
    swap_the_last_two(y)
    assert_close(torch.autograd.grad((own * X).sum(), weight)[0], (X * TEACHER).sum())
    with pytest.raises(RuntimeError, match="has been modified"):
        torch.autograd.grad(slope.sum(), x)


@pytest.mark.parametrize("is_large", [False, True])
def test_a_sparse_plan_keeps_its_values_in_the_same_way(is_large, request):
    if is_large:
        request.getfixturevalue("large")
    plan = acl_cupy.plan_add(torch.ones(1, 8, dtype=torch.float64).to_sparse())
    values, factor = from_inference(TEACHER[0]), X[0, 0].clone().requires_grad_()
    result = (plan(values, factors=[factor]) * X[0]).sum()
    swap_the_last_two(values)
    if is_large:
        with pytest.raises(RuntimeError, match="has been modified"):
            result.backward()
    else:
        assert_close(torch.autograd.grad(result, factor)[0], TEACHER[0] @ X[0])


@pytest.mark.parametrize("name", ["kl", "js_terms", "bucket"])
@pytest.mark.parametrize("saved", ["all", "logits"])
def test_a_hook_may_round_what_is_saved(name, saved, place):
    case = Case(name, device=place)

    def pack(tensor):
        is_rounded = tensor.is_floating_point() if saved == "all" else tensor.shape == case.student.shape
        return tensor.dtype, tensor.half() if is_rounded else tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[1].to(packed[0])):
        found = gradient(case.ours, case.student, case.teacher, 2)
    assert_close(found, gradient(case.theirs, case.student, case.teacher, 2), rtol=0, atol=3e-4)


@pytest.mark.portable
def test_a_compiled_loss_still_notices_logits_that_are_overwritten_unseen():
    torch.compiler.reset()
    x = (X + 10).requires_grad_()
    result = torch.compile(acl_cupy.kl_div_from_logits, fullgraph=True, backend="aot_eager")(x, TEACHER)
    x.detach().numpy()[1] = 0.01
    assert torch.autograd.grad(result, x)[0].isnan().all(-1).tolist() == [False, True, False]


@pytest.mark.portable
def test_inductor_may_recompute_the_logits():
    generator = torch.Generator().manual_seed(0)
    h, r, weight, teacher = (torch.randn(64, 64, generator=generator).bfloat16() for _ in range(4))
    weight, shared = weight / 4, from_inference(teacher)

    def loss(h, teacher):
        logits = checkpoint(lambda z: torch.nn.functional.silu(z) @ weight.T, h + r, use_reentrant=False)
        return acl_cupy.kl_div_from_logits(logits, teacher)

    torch.compiler.reset()
    result = torch.compile(loss, fullgraph=True)(h.requires_grad_(), shared)
    swap_the_last_two(shared)
    found, expected = torch.autograd.grad(result, h)[0].float(), gradient(loss, h, teacher).float()
    assert (found - expected).norm() < 0.03 * expected.norm()


def test_a_sparse_inference_operand_may_be_scaled():
    with torch.inference_mode():
        a = torch.ones(2, 2).to_sparse_csr()
    factor = torch.tensor(3.0, requires_grad=True)
    total = acl_cupy.add(a, factors=[factor]).values().sum()
    with torch.inference_mode():
        a.values().mul_(5)
    total.backward()
    assert factor.grad == 4


@pytest.mark.portable
@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_compiled_autograd_takes_an_eager_loss():
    student, teacher = torch.randn(2, 3, 5, generator=torch.Generator().manual_seed(0))
    loss = acl_cupy.kl_div_from_logits(student.requires_grad_(), teacher, "sum")
    torch.compiler.reset()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    torch.testing.assert_close(student.grad, student.softmax(-1) - teacher.softmax(-1))
