import functools
import math
import warnings

import pytest

torch = pytest.importorskip("torch")

from acl_cupy import TopK  # noqa: E402
from acl_cupy._logits.torch import chunks  # noqa: E402
from acl_cupy.torch import linear_distillation_loss  # noqa: E402
from tests.logits.torch_losses import IGNORED, linear_loss, linear_operands, with_gradients  # noqa: E402

assert_close = torch.testing.assert_close
TOP_K = TopK(torch.zeros(10, 1), torch.zeros(10, 1).long(), "drop")
EVERYTHING = {"beta": 0.25, "softcap": 3.0, "target_softcap": 2, "divergence_weight": 0.7, "label_weight": 0.3}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda_tensors)])
def place(request):
    return request.param


def with_everything(loss, operands, **options):
    *layers, bias, labels = operands
    temperature = labels.new_full((), 1.5, dtype=torch.float64)
    leaves = [each.requires_grad_() for each in (*layers[:2], bias, temperature)]
    given = {"bias": bias, "target_bias": bias.detach().cos(), "temperature": temperature, "mask": labels % 5}
    return with_gradients(loss(*layers, labels, **{**EVERYTHING, **given, **options}), leaves)


@pytest.mark.parametrize("reduction", ["sum", "mean"])
@pytest.mark.parametrize("chunk_tokens", [None, 4])
def test_every_option_together(place, reduction, chunk_tokens):
    operands = linear_operands(device=place)
    ours = with_everything(linear_distillation_loss, operands, reduction=reduction, chunk_tokens=chunk_tokens)
    assert_close(ours, with_everything(linear_loss, operands, reduction=reduction))


@pytest.mark.parametrize("wanted", [0, 1])
def test_only_the_student_gets_gradients(wanted):
    layers = linear_operands()[:4]
    leaves = [each.requires_grad_() for each in (layers[wanted], *layers[2:])]
    ours = linear_distillation_loss(*layers, temperature=2)
    ours.backward()
    assert [each.grad is None for each in leaves] == [False, True, True]
    assert_close(leaves[0].grad, torch.autograd.grad(linear_loss(*layers, temperature=2), leaves[0])[0])
    with torch.no_grad():
        assert linear_distillation_loss(*layers, temperature=2) == ours


def test_masked_tokens_may_hold_nan_or_be_all_there_is():
    hidden, weight, *teacher, _, labels = linear_operands()
    leaves = hidden.requires_grad_(), weight.requires_grad_()

    def step(hidden, **options):
        return with_gradients(linear_distillation_loss(hidden, weight, *teacher, labels, **options), leaves)

    assert_close(step(hidden.masked_fill((labels == IGNORED)[..., None], math.nan)), step(hidden))
    assert not any(each.any() for each in step(hidden, mask=torch.tensor(False)))
    assert linear_distillation_loss(hidden[:0], weight, teacher[0][:0], teacher[1]) == 0
    spoilt = linear_distillation_loss(hidden, weight, *teacher, labels + 7 * (labels >= 0), label_weight=1)
    assert spoilt.isnan()
    assert not any(each.any() for each in torch.autograd.grad(spoilt.nan_to_num(), leaves))


def test_a_term_of_weight_zero_may_be_nan():
    hidden, weight, *teacher, _, labels = linear_operands()
    leaves, outside = (hidden.requires_grad_(), weight.requires_grad_()), labels + 7 * (labels >= 0)
    ours = linear_distillation_loss(*leaves, *teacher, outside, label_weight=0)
    assert_close(with_gradients(ours, leaves), with_gradients(linear_loss(*leaves, *teacher, labels), leaves))


def test_a_gpu_without_the_sixteen_bit_product_warns_once(place, monkeypatch, recwarn):
    multiply = chunks._multiply

    def narrow_only(a, b, out, **options):
        if a.dtype is not out.dtype:
            raise RuntimeError("no such product")
        return multiply(a, b, out, **options)

    monkeypatch.setattr(chunks, "_multiply", narrow_only)
    trial = functools.cache(chunks._has_wide_products.__wrapped__)
    monkeypatch.setattr(chunks, "_has_wide_products", trial)
    warnings.simplefilter("always")
    for _ in range(2):
        linear_distillation_loss(*linear_operands(dtype=torch.bfloat16, device=place)[:4])
    said = [str(each.message) for each in recwarn if "in float32" in str(each.message)]
    assert ["no such product" in each for each in said] == ([True] if place == "cuda" else [])


@pytest.fixture
def wide_products(monkeypatch):
    """Takes a GPU's route on the CPU, where PyTorch has no 16-bit product with float32 results."""
    multiply, seen = chunks._multiply, set()

    def widened(a, b, out, **options):
        seen.add((a.dtype, b.dtype, out.dtype))
        return multiply(a.float(), b.float(), out, **options)

    monkeypatch.setattr(chunks, "_has_wide_products", lambda device, dtype: True)
    monkeypatch.setattr(chunks, "_multiply", widened)
    return seen


def check_sixteen_bits(dtype, place):
    """The models are close, so rounded logits would spoil the loss, and a 16-bit sum the weight's gradient."""
    hidden, weight = linear_operands((600,), dtype=dtype, device=place)[:2]
    layers = [hidden.requires_grad_(), weight.requires_grad_(), hidden.detach(), weight.detach() * (1 + 2**-7)]
    exact = [each.detach().double().requires_grad_() for each in layers]
    ours = linear_distillation_loss(*layers, reduction="sum", divergence_weight=1e-3, chunk_tokens=16)
    expected = linear_loss(*exact, reduction="sum", divergence_weight=1e-3)
    assert ours.dtype is torch.float32
    assert ours.item() == pytest.approx(expected.item(), rel=1e-4)
    gradients = torch.autograd.grad(1024 * ours, layers[:2]), torch.autograd.grad(1024 * expected, exact[:2])
    for found, wanted in zip(*gradients, strict=True):
        assert found.dtype is dtype
        assert (found - wanted).norm() < torch.finfo(dtype).eps * wanted.norm()


def test_sixteen_bits(place):
    check_sixteen_bits(torch.bfloat16, place)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_products_have_float32_results(dtype, wide_products):
    check_sixteen_bits(dtype, "cpu")
    assert wide_products == {(dtype, dtype, torch.float32)}


@pytest.mark.gpu
@pytest.mark.cuda_tensors
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits_on_a_gpu(dtype):
    check_sixteen_bits(dtype, "cuda")
    assert chunks._has_wide_products(torch.device("cuda", 0), dtype) or torch.cuda.get_device_capability()[0] < 8


def test_autocast_rounds_the_operands_alone():
    layers = linear_operands(dtype=torch.float32)[:4]
    rounded = [each.bfloat16().float().requires_grad_() for each in layers]
    with torch.autocast("cpu", torch.bfloat16):
        ours = linear_distillation_loss(layers[0].bfloat16(), layers[1].requires_grad_(), *layers[2:])
    assert_close(with_gradients(ours, layers[1:2]), with_gradients(linear_loss(*rounded), rounded[1:2]))


@pytest.mark.portable
def test_the_default_chunk_is_long_and_bounded():
    widths = 32_000, 50_257, 128_256, 262_144, 1_000_000, 5_000_000
    assert [chunks.default_chunk_tokens(each, torch.float32) for each in widths] == [4096, 2560, 2048, 2048, 512, 107]
    assert chunks.default_chunk_tokens(262_144, torch.float64) == 1024


def test_logits_live_in_two_buffers_of_one_chunk(monkeypatch):
    step, seen = chunks.step, []

    def noting(input, target, *others, **options):
        seen.append((len(input), *[each.untyped_storage().data_ptr() for each in (input, target)]))
        assert input.untyped_storage().nbytes() == 4 * 7 * 8
        assert options["out"] is input
        return step(input, target, *others, **options)

    monkeypatch.setattr(chunks, "step", noting)
    hidden, *others = linear_operands()[:4]
    linear_distillation_loss(hidden.requires_grad_(), *others, chunk_tokens=4)
    assert seen == [(tokens, *seen[0][1:]) for tokens in (4, 4, 2)]


@pytest.mark.portable
def test_it_compiles_whole_for_any_tokens_and_schedules():
    torch.compiler.reset()
    compiled = torch.compile(linear_distillation_loss, fullgraph=True, backend="aot_eager")
    for step, tokens in enumerate([5, 6, 9]):
        operands, schedule = linear_operands((tokens,)), {"label_weight": 0.1 + step, "chunk_tokens": 4}
        with torch.compiler.set_stance("fail_on_recompile" if step == 2 else "default"):
            assert_close(*[with_everything(loss, operands, **schedule) for loss in (compiled, linear_loss)])


@pytest.mark.portable
def test_it_compiles_inside_func_grad():
    layers = linear_operands()[:4]
    ours, theirs = (torch.func.grad(loss, (0, 1)) for loss in (linear_distillation_loss, linear_loss))
    assert_close(torch.compile(ours, fullgraph=True, backend="aot_eager")(*layers), theirs(*layers))


@pytest.mark.portable
def test_first_derivatives_are_all_that_it_has():
    hidden, *others = linear_operands()[:4]
    ours, theirs = (torch.func.grad(loss)(hidden, *others) for loss in (linear_distillation_loss, linear_loss))
    assert_close(ours, theirs)
    (slope,) = torch.autograd.grad(
        linear_distillation_loss(hidden.requires_grad_(), *others), hidden, create_graph=True
    )
    with pytest.raises(NotImplementedError, match="has no derivative"):
        slope.sum().backward()


@pytest.mark.cuda_tensors
def test_a_step_can_be_captured():
    operands, graph, side = linear_operands(device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        with_everything(linear_distillation_loss, operands, chunk_tokens=4)
    with torch.cuda.graph(graph, stream=side):
        captured = with_everything(linear_distillation_loss, operands, chunk_tokens=4)
    operands[0].detach().mul_(2)
    graph.replay()
    assert_close(captured, with_everything(linear_loss, [each.detach() for each in operands]))


@pytest.mark.portable
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"weight": torch.ones(7, 4).double()}, ValueError, "weight must have a row per vocabulary entry"),
        ({"weight": torch.ones(7, 3)}, TypeError, "hidden and weight must be of one type"),
        ({"target_weight": torch.ones(8, 4).double()}, ValueError, "must have as many rows"),
        ({"target_hidden": torch.ones(10, 4).double()}, ValueError, "target_hidden must have the tokens"),
        ({"target_hidden": torch.ones(2, 5, 4).long()}, TypeError, "target_hidden must hold float16"),
        ({"hidden": [1.0]}, TypeError, "hidden must be a PyTorch tensor"),
        ({"bias": torch.ones(1, 7)}, ValueError, "bias must have shape"),
        ({"labels": torch.ones(2, 5)}, TypeError, "labels must hold integers"),
        ({"mask": torch.ones(3).bool()}, ValueError, "mask must have one value per token"),
        ({"label_weight": 1}, ValueError, "labels must be given"),
        ({"divergence_weight": torch.ones(())}, TypeError, "divergence_weight must be a real number"),
        ({"reduction": "batchmean"}, ValueError, "reduction must be one of"),
        ({"target_weight": None}, ValueError, "without target_weight, target_hidden must be logits"),
        ({"target_weight": None, "target_bias": torch.ones(7)}, ValueError, "target_bias must be None"),
        ({"target_hidden": TOP_K}, ValueError, "target_weight must be None when the teacher is a TopK"),
        ({"target_hidden": TOP_K, "target_weight": None}, ValueError, "a TopK's logprobs must have the tokens"),
        ({"target_hidden": TOP_K[:2], "target_weight": None}, TypeError, "target_hidden must be a PyTorch tensor"),
        ({"vocab_size": 8}, ValueError, "vocab_size is 8, but weight has 7"),
        ({"vocab_size": 7, "target_weight": torch.ones(6, 4).double()}, ValueError, "but target_weight has 6"),
        ({"group": 0}, TypeError, "group must be a ProcessGroup"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"chunk_tokens": 0}, ValueError, "chunk_tokens must be at least 1"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    arguments = dict(zip(("hidden", "weight", "target_hidden", "target_weight"), linear_operands(), strict=False))
    with pytest.raises(error, match=message):
        linear_distillation_loss(**{**arguments, **changes})
