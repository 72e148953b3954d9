"""The teachers, reductions, masks and terms of `linear_distillation_loss`."""

import math

import pytest

torch = pytest.importorskip("torch")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from acl_cupy._logits.torch import chunks  # noqa: E402
from acl_cupy.torch import linear_distillation_loss  # noqa: E402
from tests.logits.linear_losses import from_whole_logits, linear_call, outcome  # noqa: E402

assert_close = torch.testing.assert_close
PLAIN = {"beta": 0, "labels": False, "scale": 1, "softcap": None, "vocab_size": None, "return_terms": False}


def check(call, function=linear_distillation_loss):
    assert_close(outcome(call, function), outcome(call, from_whole_logits))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("teacher", ["hidden", "logits", "bucket"])
def test_every_option_with_every_teacher(teacher, reduction):
    check(linear_call(teacher, reduction=reduction))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("mask", [None, "integers"])
def test_no_option_but_a_mask(mask, reduction):
    check(linear_call(**PLAIN, mask=mask, reduction=reduction, temperature="number"))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_one_token_needs_no_axis(reduction):
    call = linear_call("logits", **PLAIN, mask=None, reduction=reduction)
    check(call | {name: call[name][0, 0] for name in ("hidden", "target_hidden")})


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_with_no_token_left_everything_is_zero(reduction):
    call = linear_call(reduction=reduction)
    assert not any(each.any() for each in outcome(call | {"mask": torch.tensor(0.0)}))


@pytest.mark.parametrize(("reduction", "products"), [("mean", 4), ("none", 6)])
def test_masked_tokens_enter_no_product(monkeypatch, reduction, products):
    call, multiply, work = linear_call(reduction=reduction), chunks._multiply, []
    expected, kept = outcome(call, from_whole_logits), (call["mask"] != 0) & (call["labels"] >= 0)

    def counting(a, b, out, **options):
        work.append(a.shape[-1] if out.shape == call["weight"].shape else len(a))
        return multiply(a, b, out, **options)

    monkeypatch.setattr(chunks, "_multiply", counting)
    for name in ("hidden", "target_hidden"):
        call[name].detach()[~kept] = math.nan
    assert_close(outcome(call), expected)
    assert sum(work) == products * kept.sum()


def test_a_token_without_an_upstream_gradient_may_hold_nan():
    call = linear_call(reduction="none", return_terms=False)
    leaves, is_used = [call["hidden"], call["weight"]], torch.arange(5) != 3
    expected = torch.autograd.grad(from_whole_logits(**call)[:, is_used].sum(), leaves)
    call["hidden"].detach()[:, 3] = math.nan
    assert_close(torch.autograd.grad(linear_distillation_loss(**call)[:, is_used].sum(), leaves), expected)


class Largest(TorchDispatchMode):
    """Notes the most bytes that one of PyTorch's operators has allocated."""

    bytes = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if torch.is_tensor(result) and not function.is_view:
            self.bytes = max(self.bytes, result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("mask", [None, "integers"])
def test_a_slice_of_the_teachers_logits_is_not_copied_whole(monkeypatch, mask):
    call, largest, compute = linear_call("logits", **PLAIN, mask=mask), Largest(), chunks._rows
    call["target_hidden"] = torch.cat([call["target_hidden"]] * 2, 1)[:, :5]

    def watched(tensor, chunk):
        assert tensor is None or tensor.ndim != 3 or tensor.data_ptr() == call["target_hidden"].data_ptr()
        with largest:
            return compute(tensor, chunk)

    monkeypatch.setattr(chunks, "_rows", watched)
    check(call)
    assert largest.bytes == 4 * 9 * 8


@pytest.mark.parametrize(
    "arrange",
    [
        lambda of: of.transpose(0, 1).contiguous().transpose(0, 1),
        lambda of: of.mT.contiguous().mT,
        lambda of: torch.nn.functional.pad(of, (1, 2, 1, 0))[:, 1:, 1:-2],
        lambda of: of[:1].expand_as(of),
    ],
    ids=["time first", "tokens last", "cropped", "expanded"],
)
def test_a_teacher_may_have_any_strides(arrange):
    logits = arrange(torch.randn(2, 5, 9))
    for chunk in (slice(3, 8), torch.tensor([0, 4, 5, 9])):
        assert torch.equal(chunks._rows(logits, chunk), logits.flatten(0, 1)[chunk])


def test_float16_keeps_small_upstream_gradients(monkeypatch):
    multiply = chunks._multiply
    monkeypatch.setattr(chunks, "_has_wide_products", lambda device, dtype: True)
    monkeypatch.setattr(chunks, "_multiply", lambda a, b, out, **rest: multiply(a.float(), b.float(), out, **rest))
    call = linear_call("logits", **PLAIN, mask=None, reduction="none", temperature="number")
    call |= {name: call[name].detach().half().float().requires_grad_() for name in ("hidden", "weight", "bias")}
    call["target_hidden"] = call["target_hidden"].float()
    with torch.autocast("cpu", torch.float16):
        values = linear_distillation_loss(**call)
    found, expected = (
        torch.autograd.grad(1e-9 * of.sum(), call["weight"])[0] for of in (values, from_whole_logits(**call))
    )
    assert (found - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.portable
@pytest.mark.parametrize(("teacher", "reduction"), [("hidden", "none"), ("bucket", "mean")])
def test_every_option_compiles_whole(teacher, reduction):
    torch.compiler.reset()
    compiled = torch.compile(linear_distillation_loss, fullgraph=True, backend="aot_eager")
    check(linear_call(teacher, reduction=reduction), compiled)


def test_tokens_values_have_first_derivatives_alone():
    call = linear_call(reduction="none", return_terms=False)
    hidden, upstream = call.pop("hidden"), torch.ones(2, 5, dtype=torch.float64, requires_grad=True)
    ours, theirs = (
        torch.func.grad(lambda of, loss=loss: loss(hidden=of, **call).sin().sum())(hidden)
        for loss in (linear_distillation_loss, from_whole_logits)
    )
    assert_close(ours, theirs)
    (slope,) = torch.autograd.grad(linear_distillation_loss(hidden, **call), hidden, upstream, create_graph=True)
    for leaf in (hidden, upstream):
        with pytest.raises(NotImplementedError, match="has no derivative"):
            torch.autograd.grad(slope.sum(), leaf)


@pytest.mark.cuda_tensors
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_replay_follows_the_mask(reduction):
    call, graph, side = linear_call(device="cuda", reduction=reduction), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        outcome(call)
    with torch.cuda.graph(graph, stream=side):
        captured = outcome(call)
    call["mask"].detach().copy_(call["mask"].detach().flip(1))
    fresh = {
        name: of.detach().requires_grad_(of.requires_grad) if torch.is_tensor(of) else of for name, of in call.items()
    }
    expected = outcome(fresh, from_whole_logits)
    call["hidden"].detach().masked_fill_((call["mask"] == 0).unsqueeze(-1), math.nan)
    graph.replay()
    assert_close(captured, expected)


@pytest.mark.portable
def test_a_compiled_graph_saves_a_teacher_from_inference_mode():
    call = linear_call(reduction="none")
    with torch.inference_mode():
        teacher = {name: call[name].clone() for name in ("target_hidden", "target_weight", "labels")}
    torch.compiler.reset()
    compiled = torch.compile(linear_distillation_loss, fullgraph=True, backend="aot_eager")
    for function in (linear_distillation_loss, compiled):
        assert_close(outcome(call | teacher, function), outcome(call, from_whole_logits))


@pytest.mark.cuda_tensors
@pytest.mark.parametrize(("teacher", "reduction"), [("hidden", "mean"), ("logits", "none")])
def test_more_tokens_take_no_more_memory_for_logits(teacher, reduction):
    def peak(tokens, width=1024):
        hidden, weight = (torch.ones(*rows, 2, device="cuda", requires_grad=True) for rows in ((2, tokens), (width,)))
        logits = torch.ones(2, tokens + 1, width, device="cuda")[:, 1:]
        target, mask = (hidden, weight) if teacher == "hidden" else (logits,), torch.arange(tokens, device="cuda") > 0
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        loss = linear_distillation_loss(hidden, weight, *target, reduction=reduction, mask=mask, chunk_tokens=8)
        loss.sum().backward()
        return torch.cuda.max_memory_allocated() - before

    assert peak(33) < peak(5) + 2 * 1024 * 4  # one chunk against eight, to within two tokens' logits
