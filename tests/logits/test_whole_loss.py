import io
import math
from functools import partial

import pytest

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

import acl_cupy  # noqa: E402
from acl_cupy import TopK  # noqa: E402
from acl_cupy._logits.torch import whole  # noqa: E402
from acl_cupy.torch import distillation_loss  # noqa: E402
from tests.logits.whole_losses import (  # noqa: E402
    EVERYTHING,
    call_of,
    expected,
    found,
    leaves_of,
    name_of,
    pairwise,
    reference,
)

assert_close = torch.testing.assert_close
DENSE = EVERYTHING | {"teacher": "logits"}
each_teacher = pytest.mark.parametrize("choice", [DENSE, EVERYTHING], ids=["logits", "top-k"])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda_tensors)])
def place(request):
    return request.param


def loss_of(function, call, **changes):
    return function(**call | changes)[0]


@pytest.mark.parametrize("choice", pairwise(), ids=name_of)
def test_every_pair_of_options(choice):
    call = call_of(choice)
    for is_final in (True, False):
        assert_close(found(call, is_final=is_final), expected(call, is_final))


@each_teacher
def test_only_the_student_and_the_temperature_get_gradients(choice, place):
    call = call_of(choice, device=place)
    teacher = call["target"] if choice is DENSE else call["target"].logprobs
    for reduction in ("mean", "none"):
        assert_close(found(call | {"reduction": reduction}), expected(call | {"reduction": reduction}))
        loss, terms = distillation_loss(**call | {"reduction": reduction})
        loss.sum().backward()
        assert (teacher.grad, call["mask"].grad) == (None, None)
        assert terms._fields == ("divergence", "cross_entropy", "entropy")
        assert not any(each.requires_grad for each in terms)
    frozen = call | {"input": call["input"].detach()}
    assert_close(
        *[torch.autograd.grad(loss_of(f, frozen), call["temperature"]) for f in (distillation_loss, reference)]
    )


@each_teacher
def test_any_number_of_backward_passes(choice, place):
    """The caller, or autograd, may add to a gradient in place."""
    call = call_of(choice, device=place)
    leaves, (*_, by_input, by_temperature) = leaves_of(call), expected(call)
    for upstreams in ([1, 1, 3, 1], [2, 1, 0]):
        loss = loss_of(distillation_loss, call)
        kept = []
        for upstream in upstreams:
            gradients = torch.autograd.grad(loss, leaves, loss.new_full((), upstream), retain_graph=True)
            kept.append([each.add_(1) for each in gradients])
        assert_close(kept, [[each * by_input + 1, each * by_temperature + 1] for each in upstreams])
    loss = loss_of(distillation_loss, call) + call["input"].sum()
    for _ in range(3):
        loss.backward(retain_graph=True)
    assert_close(call["input"].grad, 3 * (by_input + 1))


@each_teacher
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_second_derivatives(choice, reduction):
    call = call_of(choice | {"reduction": reduction})

    def derivatives(function):
        first = torch.autograd.grad(loss_of(function, call).sin().sum(), leaves_of(call), create_graph=True)
        return first, torch.autograd.grad(sum(each.square().sum() for each in first), leaves_of(call))

    assert_close(derivatives(distillation_loss), derivatives(reference))


@each_teacher
def test_transforms(choice):
    call = call_of(choice)
    x, upstreams = call["input"].detach(), torch.tensor([1.0, 2.0], dtype=torch.float64)

    def results(function):
        def loss(x):
            return loss_of(function, call, input=x, temperature=1.5)

        batched = torch.autograd.grad(loss(call["input"]), call["input"], upstreams, is_grads_batched=True)
        return batched, torch.func.vmap(torch.func.grad(loss))(torch.stack([x, -x])), torch.func.jvp(loss, (x,), (x,))

    assert_close(results(distillation_loss), results(reference))


@each_teacher
def test_the_gradient_is_made_once_and_only_if_needed(choice, place, monkeypatch):
    call, made, step = call_of(choice, device=place), [], whole.step

    def watched(*arguments, **options):
        result = step(*arguments, **options)
        made.append(None if result.gradient is None else result.gradient.data_ptr())
        return result

    monkeypatch.setattr(whole, "step", watched)
    loss = loss_of(distillation_loss, call)
    (2 * loss).backward()
    with torch.no_grad():
        assert_close(loss_of(distillation_loss, call), loss)
    assert [each is not None for each in made] == [True, False]
    assert place == "cpu" or made[0] == call["input"].grad.data_ptr()  # a CPU tensor is uploaded and fetched


@each_teacher
@pytest.mark.cuda_tensors
def test_the_peak_is_the_gradient(choice):
    call = call_of(choice | {"vocab_size": None}, (4, 8, 8192), device="cuda")

    def peak(action):
        action()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        action()
        return (torch.cuda.max_memory_allocated() - before) / call["input"].nbytes

    for is_final in (True, False):
        assert 1 <= peak(partial(found, call, is_final=is_final)) < 1.2
    with torch.no_grad():
        assert peak(partial(distillation_loss, **call)) < 0.2


def test_checkpoints_and_hooks_see_the_gradient():
    call = call_of(DENSE)

    def checkpointed(**call):
        return checkpoint(distillation_loss, use_reentrant=False, **call)

    assert_close(found(call, checkpointed, is_final=False), expected(call, is_final=False))
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        assert_close(found(call), expected(call))


def test_operands_that_change_or_come_from_inference_mode():
    call = call_of(DENSE)
    with torch.inference_mode():
        teacher = call["target"].clone()
    assert_close(found(call | {"target": teacher}, is_final=False), expected(call, is_final=False))
    logits = call["input"].clone()
    loss = loss_of(distillation_loss, call, input=logits)
    logits.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_small_gradient_is_scaled_before_it_is_rounded():
    call = call_of(DENSE, dtype=torch.float16) | {"divergence_weight": 1e-7, "label_weight": 0}
    ours, theirs = (
        torch.autograd.grad(2**16 * loss_of(f, call), call["input"]) for f in (distillation_loss, reference)
    )
    assert_close(ours, theirs, rtol=2e-3, atol=1e-7)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_what_has_no_weight_adds_nothing(reduction):
    call = call_of(DENSE | {"reduction": reduction, "return_terms": False})
    spoilt = call["input"].detach().masked_fill((call["mask"] == 0).unsqueeze(-1), math.nan).requires_grad_()
    assert_close(found(call | {"input": spoilt}), expected(call))
    assert not any(each.any() for each in found(call | {"mask": torch.zeros(())}))
    call["label_weight"] = 0
    outside = call["labels"].where(call["labels"] < 0, 99)
    assert_close(found(call | {"labels": outside}), expected(call))
    assert distillation_loss(**call | {"labels": outside, "label_weight": 1}).isnan().any()
    call = call_of(EVERYTHING | {"reduction": reduction, "return_terms": False}) | {"divergence_weight": 0}
    infinite = {"target": call["target"]._replace(tail="renormalize"), "beta": 1}
    assert_close(found(call | infinite), expected(call))


def test_no_tokens_one_token_and_a_broadcast_student():
    call = call_of(DENSE)
    for cut in ((slice(0),), (0, 1)):
        part = call | {name: call[name][cut] for name in ("input", "target", "labels", "mask")} | {"reduction": "sum"}
        assert_close(found(part), expected(part))
    shared = call | {"input": call["input"][:1]}
    wide = shared | {"input": shared["input"].expand(2, -1, -1)}
    assert_close(
        *[
            torch.autograd.grad(loss_of(*each), call["input"])
            for each in ((distillation_loss, shared), (reference, wide))
        ]
    )


@each_teacher
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_schedule_compiles_whole_and_then_stays(choice, reduction):
    torch.compiler.reset()
    call = call_of(choice | {"reduction": reduction})
    compiled = torch.compile(distillation_loss, fullgraph=True, backend="aot_eager")
    for index, number in enumerate([0.3, 0.4, 0.5, 0.0, 0.6]):
        call |= {"temperature": 1.5 + number, "divergence_weight": 0.9 - number, "label_weight": number}
        with torch.compiler.set_stance("fail_on_recompile" if index > 1 else "default"):
            assert_close(found(call, compiled), expected(call))


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_an_exported_program_trains():
    call = call_of(EVERYTHING | {"return_terms": False})
    for constant in (call["mask"], call["target"].logprobs):
        constant.requires_grad_(False)

    class Loss(torch.nn.Module):
        def forward(self, x, temperature):
            return distillation_loss(**call | {"input": x, "temperature": temperature})

    stored = io.BytesIO()
    torch.export.save(torch.export.export(Loss(), (*leaves_of(call),)), stored)
    loaded = torch.export.load(stored).module()
    assert_close(found(call, lambda **call: loaded(*leaves_of(call))), expected(call))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_parts_weigh_tokens_in_every_derivative(reduction):
    call = call_of(DENSE)
    x, t, labels, mask = (call[name] for name in ("input", "target", "labels", "mask"))

    def derivatives(loss):
        (first,) = torch.autograd.grad(loss(x).sum(), x, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), x), torch.func.jvp(loss, (x,), (x,))

    ours = derivatives(lambda x: sum(acl_cupy.distillation_terms(x, t, labels, reduction, mask=mask)))
    assert_close(ours, derivatives(lambda x: reference(x, t, labels, reduction, mask=mask, label_weight=1)[0]))
    assert not acl_cupy.kl_div_from_logits(x.detach(), t.detach(), reduction, mask=mask).requires_grad


X, LABELS = torch.zeros(2, 4), torch.zeros(2, dtype=torch.int64)
TOP = TopK(X[:, :1], LABELS[:, None], "drop")


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(
    ("wrong", "error", "words"),
    [
        ({"input": X.numpy()}, TypeError, "input must be a PyTorch tensor"),
        ({"input": X.long()}, TypeError, "input must hold"),
        ({"target": (*TOP,)}, TypeError, "target must be .* or an acl_cupy.TopK"),
        ({"target": X[:, :3]}, ValueError, "input and target must have one last axis"),
        ({"target": TOP._replace(tail="all")}, ValueError, "TopK's tail must be"),
        ({"target": TOP._replace(indices=X[:, :1])}, TypeError, "TopK's indices must hold integers"),
        ({"target": TOP._replace(indices=LABELS)}, ValueError, "TopK's indices must have the shape"),
        ({"target": TOP, "target_scale": 2}, ValueError, "target_scale and target_softcap"),
        ({"reduction": "batchmean"}, ValueError, "reduction must be"),
        ({"label_weight": 1}, ValueError, "labels must be given"),
        ({"labels": X[:, 0]}, TypeError, "labels must hold integers"),
        ({"labels": LABELS.repeat(2)}, ValueError, "labels must have one value per token"),
        ({"mask": X}, ValueError, "mask must have one value per token"),
        ({"mask": [1, 1]}, TypeError, "mask must be a PyTorch tensor"),
        ({"beta": 2}, ValueError, "beta must be from 0 to 1"),
        ({"temperature": 0}, ValueError, "temperature must be positive"),
        ({"scale": 0}, ValueError, "scale must be positive"),
        ({"softcap": -1}, ValueError, "softcap must be positive"),
        ({"divergence_weight": X[0, 0]}, TypeError, "divergence_weight must be a real number"),
        ({"vocab_size": 5}, ValueError, "vocab_size is 5"),
        ({"group": "world"}, TypeError, "group must be a ProcessGroup"),
        ({"return_terms": "yes"}, TypeError, "return_terms must be True or False"),
    ],
)
def test_errors(reduction, wrong, error, words):
    with pytest.raises(error, match=words):
        distillation_loss(**{"input": X, "target": X, "reduction": reduction, **wrong})
