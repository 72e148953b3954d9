"""The losses from logits on tensors: their derivatives, and their place in compiled and captured graphs."""

import math

import pytest

import acl_cupy

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script:DeprecationWarning")

from tests.logits.torch_losses import Case, top_k, with_gradients  # noqa: E402

func, assert_close = torch.func, torch.testing.assert_close
TOP_K_AT_BETAS = ["drop js", "bucket js", "renormalize js", "both js", "drop reverse", "bucket reverse", "both reverse"]
each_loss = pytest.mark.parametrize(
    "name", ["kl", "js", "js_terms", "drop", "bucket", "renormalize", "both", *TOP_K_AT_BETAS]
)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda_tensors)])
def place(request):
    return request.param


def pair(place="cpu"):
    return [torch.tensor(each, dtype=torch.float64, device=place) for each in ([0, 1], [1, 0])]


@each_loss
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_values_and_gradients(name, reduction, place):
    case = Case(name, device=place, vocab_size=6)
    leaves = case.leaves()
    assert_close(*[with_gradients(loss(*leaves, reduction), leaves) for loss in (case.ours, case.theirs)])


@pytest.mark.portable
@each_loss
def test_second_and_forward_derivatives(name):
    case = Case(name, (3, 4), vocab_size=3)
    leaves = case.leaves()

    def derivatives(loss):
        directions = tuple(each.detach().cos() for each in leaves)
        slopes = torch.autograd.grad(loss(*leaves) ** 2, leaves, create_graph=True)
        gradient = func.grad(lambda *operands: loss(*operands) ** 2, (0, 1, 2))
        return (
            torch.autograd.grad(slopes, leaves, directions),
            func.jvp(lambda *operands: loss(*operands, "none"), tuple(leaves), directions),
            func.jvp(gradient, tuple(leaves), directions),
        )

    assert_close(derivatives(case.ours), derivatives(case.theirs))


@pytest.mark.parametrize(
    ("tail", "beta"),
    [("drop", 0), ("bucket", 0), ("renormalize", 0), ("both", 0), ("renormalize", 0.3), ("both", 0.3), ("bucket", 1)],
)
def test_a_repeated_index_counts_once_in_every_derivative(tail, beta):
    x, indices = torch.tensor([0, 0.5, 1, 3], dtype=torch.float64), torch.tensor([2, 0, 1, 0, 1, 2])
    logprobs, counted = torch.tensor([0.1, 0.2, 0.25, 0.3, 0.25, 0], dtype=torch.float64).log(), [0, 2, 3]

    def derivatives(loss):
        both = func.grad(loss, (0, 1))
        return both(x, logprobs), func.jacfwd(loss, (0, 1))(x, logprobs), func.jacrev(both, (0, 1))(x, logprobs)

    assert_close(
        derivatives(lambda x, t: acl_cupy.kl_div_topk(x, t, indices, tail=tail, beta=beta)),
        derivatives(lambda x, t: top_k(x, t[counted], indices[counted], tail, beta=beta)),
    )


@pytest.mark.parametrize("beta", [0, 0.3, 1])
@pytest.mark.parametrize("tail", ["drop", "bucket", "renormalize", "both"])
def test_top_k_tangents_agree_with_the_kernels_where_no_entry_or_every_entry_is_listed(tail, beta):
    x, t = torch.tensor([[[0, 0.5, 3]] * 2, [[1, 0, 2]] * 2], dtype=torch.float64)
    indices, operands = torch.tensor([[-1, -1, -1], [0, 1, 2]]), (x, t.log_softmax(-1) - 1e-8)

    def loss(x, logprobs):
        return acl_cupy.kl_div_topk(x, logprobs, indices, tail=tail, beta=beta)

    assert_close(func.jacfwd(loss, (0, 1))(*operands), func.grad(loss, (0, 1))(*operands))


def test_the_hessian_where_the_student_is_the_teacher(place):
    zeros, direction = torch.zeros(2, dtype=torch.float64, device=place), pair(place)[1]

    def loss(x):
        return acl_cupy.kl_div_from_logits(x, zeros)

    for product in (torch.autograd.functional.hvp(loss, zeros, direction)[1], func.hessian(loss)(zeros) @ direction):
        assert product.tolist() == pytest.approx([0.25, -0.25])


@pytest.mark.portable
def test_second_derivatives_pass_over_absent_entries_and_dropped_tokens():
    x = torch.tensor([[0, 1, -math.inf], [0, 1, 2], [math.nan] * 3], dtype=torch.float64)
    t = torch.tensor([[1, 0, -math.inf], [-math.inf] * 3, [0, 0, 0]], dtype=torch.float64)

    def loss(x):
        values = acl_cupy.kl_div_from_logits(x, t, "none", mask=torch.tensor([1, 1, 0]))
        return torch.where(torch.tensor([True, False, True]), values, 0).sum()

    expected = torch.zeros(3, 3, 3, 3, dtype=torch.float64)
    expected[0, :2, 0, :2] = math.e / (1 + math.e) ** 2 * torch.tensor([[1, -1], [-1, 1]])
    assert_close(torch.autograd.functional.hessian(loss, x), expected)


def test_a_dropped_token_of_nan_has_a_gradient_of_zero(place):
    x, t = pair(place)
    x, t = torch.stack([x, x]).requires_grad_(), torch.stack([t, t - math.inf])
    values = acl_cupy.kl_div_from_logits(x, t, "none")
    torch.where(values.isnan(), 0, values).sum().backward()
    assert x.grad.flatten().tolist() == pytest.approx([-0.462117, 0.462117, 0, 0], abs=1e-6)


def test_logits_overwritten_unseen_give_nan():
    x, t = pair()
    loss = acl_cupy.kl_div_from_logits(x.requires_grad_(), t)
    x.detach().numpy()[:] = [-0.731, 0.731]
    loss.backward()
    assert x.grad.isnan().all()


def test_autocast_reads_the_logits_as_they_are(place):
    case = Case("kl", device=place)
    x, t = case.student.bfloat16().requires_grad_(), case.teacher.bfloat16()
    with torch.autocast(place, torch.bfloat16):
        result, gradient = with_gradients(case.ours(x, t, 2), [x])
    assert (result.dtype, gradient.dtype) == (torch.float32, torch.bfloat16)
    assert_close(result, case.theirs(x.double(), t.double(), 2).float())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"temperature": torch.ones(1)}, ValueError, "temperature must be a number or an array of rank 0"),
        ({"temperature": "1"}, TypeError, "temperature must be a real number"),
        ({"temperature": 0}, ValueError, "temperature must be positive"),
        ({"mask": [1]}, TypeError, "mask must be a PyTorch tensor"),
        ({"group": "world"}, TypeError, "group must be a ProcessGroup"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        acl_cupy.kl_div_from_logits(*pair(), **options)


@pytest.mark.portable
@pytest.mark.parametrize("function", [acl_cupy.kl_div_from_logits, acl_cupy.kl_div, acl_cupy.vecdot])
def test_a_jagged_tensor_is_refused_with_what_to_pass(function):
    jagged = torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(3, 4)], layout=torch.jagged)
    for operands in ((jagged, jagged), (jagged, torch.ones(4)), (torch.ones(4), jagged)):
        with pytest.raises(TypeError, match=r"must be a dense tensor, but is nested; pass the values\(\)"):
            function(*operands)


def compile_counting(function):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    return torch.compile(function, fullgraph=True, backend=counter), counter


@pytest.mark.portable
@pytest.mark.parametrize("is_passed_in", [False, True])
def test_a_temperature_schedule_is_not_compiled_in(is_passed_in):
    x, t = torch.tensor([[0, 1, 3], [2, 0, -1]], dtype=torch.float64)

    def loss(given):
        temperature = given if is_passed_in else 4 - 3 * given
        return temperature**2 * acl_cupy.kl_div_from_logits(x, t, temperature=temperature)

    compiled, counter = compile_counting(loss)
    found = [compiled(4 - 3 * p if is_passed_in else p).item() for p in (0.1, 0.2, 0.3, 0.9)]
    assert found == pytest.approx([3.042, 3.036, 3.028, 2.672], abs=1e-3)
    if is_passed_in or torch.__version__ >= "2.13":  # 2.11 recompiles any use of a number derived from an argument
        assert counter.frame_count <= 2


@pytest.mark.portable
def test_a_changing_beta_is_never_stale():
    def loss(progress):
        return progress * acl_cupy.js_div_from_logits(x, 2 * t, beta=progress / 2)

    x, t = pair()
    compiled, _ = compile_counting(loss)
    for progress in (0.2, 0.4, 0.6):
        assert_close(compiled(progress), loss(progress))


@pytest.mark.portable
def test_every_loss_compiles_whole():
    cases = [Case(name) for name in ("js_terms", "bucket")]
    leaves = [leaf for case in cases for leaf in case.leaves()]

    def loss(*leaves):
        return cases[0].ours(*leaves[:3]) + cases[1].ours(*leaves[3:], "none")

    assert_close(*[with_gradients(each(*leaves), leaves) for each in (compile_counting(loss)[0], loss)])


@pytest.mark.portable
def test_a_transform_compiles_whole():
    def loss(x, t):
        return acl_cupy.kl_div_from_logits(x, t) + acl_cupy.kl_div(x, t, "sum", True) + acl_cupy.dot(x, t)

    step = func.grad_and_value(loss)
    assert_close(compile_counting(step)[0](*pair()), step(*pair()))


@pytest.mark.cuda_tensors
def test_rank_zero_cpu_tensors_go_with_cuda_tensors():
    (x, t), half = pair("cuda"), torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    for loss in (
        lambda x, t: acl_cupy.kl_div(x, half, "sum") + acl_cupy.kl_div(half, t, "sum"),
        lambda x, t: acl_cupy.kl_div_from_logits(x, t, temperature=half),
    ):
        on_cuda, on_cpu = (with_gradients(loss(*operands), [half]) for operands in ((x, t), pair()))
        assert on_cuda[0].is_cuda
        assert_close(on_cuda, on_cpu, check_device=False)


@pytest.mark.cuda_tensors
@pytest.mark.parametrize("name", ["js_terms", "bucket"])
def test_a_captured_step_follows_its_temperature(name):
    case, graph, side = Case(name, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    leaves = case.leaves()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        with_gradients(case.ours(*leaves), leaves)
    with torch.cuda.graph(graph, stream=side):
        captured = with_gradients(case.ours(*leaves), leaves)
    leaves[2].detach().fill_(3)
    graph.replay()
    leaves = [each.detach().requires_grad_() for each in leaves]
    assert_close(captured, with_gradients(case.theirs(*leaves), leaves))
