"""A training step gives the same results in one visit as in two passes, which other tests hold to the definitions."""

import dataclasses
import math

import pytest

from acl_cupy._core.device import get_device
from acl_cupy._logits import step as steps
from acl_cupy._logits.kernels import step as programs
from acl_cupy._logits.kernels.losses import Loss
from acl_cupy._logits.kernels.step import StepTuning

torch = pytest.importorskip("torch")

BF16, F32 = torch.bfloat16, torch.float32
# Small enough that a token of 2,501 entries has runs both in shared memory and beyond it.
ONE_VISIT = StepTuning(
    threads=64, blocks_per_multiprocessor=1, shared_bytes=9216, least_entries=0, least_busy_percent=0
)
TWO_PASSES = StepTuning(least_entries=2**40)
TOKENS, ENTRIES, FACTORS = 11, 2501, (0.7, 0.3)


@pytest.fixture
def place():
    return "cuda" if get_device().name == "cuda" else "cpu"


@pytest.fixture
def run(monkeypatch):
    """`step` on a card of two multiprocessors, by the route that a tuning chooses."""
    build = programs.step

    def run(tuning, call, **options):
        def on_card(card, *arguments):
            program = build(dataclasses.replace(card, multiprocessors=2, tunings=(tuning,)), *arguments)
            assert ("step_kernel" in str(program.kernels)) == (tuning is not TWO_PASSES)
            return program

        monkeypatch.setattr(programs, "step", on_card)
        return steps.step(**call, **options)

    return run


def call_of(place, loss, dtype=BF16, mask=None, entries=ENTRIES):
    generator = torch.Generator().manual_seed(5)
    x, t = 2 * torch.randn(2, TOKENS, entries, generator=generator)
    labels, indices = torch.randint(100, 2000, (TOKENS,), generator=generator), None
    x[:, 3] = t[:, 3] = t[0, 9:40] = x[0, 9:40] = -math.inf
    labels[4] = -100
    if loss.tail:
        t, indices = t[:, : loss.vocab_size].log_softmax(-1).topk(5)
        indices[1, 3] = indices[1, 0]
    if mask:
        mask = (torch.arange(1, TOKENS + 1) % 3).to(mask)
        x[2] = math.nan
    operands = {
        "input": x.to(dtype), "target": t if loss.tail else t.to(dtype), "indices": indices,
        "labels": labels if loss.has_labels else None, "mask": mask,
    }  # fmt: skip
    operands = {name: None if of is None else of.to(place) for name, of in operands.items()}
    return operands | {"temperature": 1.5, "reduction": "mean", "loss": loss, "factors": FACTORS}


def backward(call, found, upstream, gradient):
    operands = {name: of for name, of in call.items() if name != "reduction"}
    upstream = found.loss.new_tensor(upstream)
    return steps.step_backward(upstream, gradient, saved=found.saved, witness=found.witness, **operands)


def assert_near(found, expected):
    if expected is None:
        assert found is None
        return
    tolerance = 2e-3 if found.itemsize == 2 else 1e-5
    assert found.shape == expected.shape
    assert expected.isfinite().all()
    assert (found.double() - expected.to(found.dtype).double()).norm() <= tolerance * expected.double().norm()


CASES = {
    "kl": (Loss(), BF16, None, {}),
    "kl with all": (Loss(0, None, -100, 2400, 9.0, 7.0, 0.5, 1.5), BF16, F32, {"wants_terms": True}),
    "reverse": (Loss(1), F32, torch.bool, {"wants_temperature": True}),
    "mixture": (Loss(0.5, None, -100), BF16, F32, {"wants_terms": True}),
    "top-k": (Loss(0, "bucket"), BF16, torch.bool, {}),
    "top-k with all": (Loss(0.3, "both", -100, 2400, 9.0), F32, F32, {"wants_terms": True, "wants_temperature": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_one_visit_agrees_with_two_passes(run, place, case):
    loss, dtype, mask, options = CASES[case]
    call = call_of(place, loss, dtype, mask)
    if loss.softcap and not loss.tail:  # a cap makes -inf finite, and its gradient 0
        call["input"].clamp_(min=-50)
    found, expected = run(ONE_VISIT, call, **options), run(TWO_PASSES, call, **options)
    for name in {*steps.Step._fields} - {"saved"}:
        assert_near(getattr(found, name), getattr(expected, name))
    assert_near(backward(call, found, 4.0, None), 4 * expected.gradient)


def test_a_backward_pass_writes_only_for_an_upstream_other_than_one(run, place):
    call = call_of(place, Loss())
    found = run(ONE_VISIT, call)
    expected = found.gradient.clone()
    assert (backward(call, found, 1.0, found.gradient.fill_(7)) == 7).all()
    assert_near(backward(call, found, -2.0, found.gradient), -2 * expected)


@pytest.mark.parametrize("tuning", [ONE_VISIT, TWO_PASSES], ids=["one visit", "two passes"])
@pytest.mark.parametrize("out", ["input", "narrow"])
def test_the_gradient_goes_where_the_caller_says(run, place, tuning, out):
    call = call_of(place, Loss(), F32) | {"reduction": "sum", "factors": torch.tensor(FACTORS, device=place)}
    expected = run(TWO_PASSES, call)
    memory = call["input"] if out == "input" else torch.empty_like(call["input"], dtype=BF16)
    found = run(tuning, call, out=memory, gain=expected.loss.new_tensor(8))
    assert found.gradient.dtype is memory.dtype
    assert found.gradient.data_ptr() == memory.data_ptr() or place == "cpu"  # a host array is copied to the device
    assert_near(found.gradient, 8 * expected.gradient)
    assert_near(found.loss, expected.loss)


def test_strided_logits_are_gathered(run, place):
    call = call_of(place, Loss(), entries=2 * ENTRIES)
    call |= {"input": call["input"][:, ::2], "target": call["target"][0, 50 : 50 + ENTRIES]}
    call["input"].clamp_(min=-9)
    found, expected = run(ONE_VISIT, call), run(TWO_PASSES, call)
    assert_near(found.loss, expected.loss)
    assert_near(found.gradient, expected.gradient)


@pytest.mark.parametrize("temperature", [1, 1e6])
def test_close_softmaxes_keep_their_digits(run, place, temperature):
    call = call_of(place, Loss()) | {"temperature": temperature}
    call["input"] = call["target"].clone()
    call["input"][:, 100] += 0.125
    found, expected = run(ONE_VISIT, call), run(TWO_PASSES, call)
    assert_near(found.loss, expected.loss)
    assert_near(found.gradient, expected.gradient)


def test_each_confident_token_keeps_its_digits(run, place):
    call = call_of(place, Loss()) | {"temperature": 1}
    tops = torch.linspace(16, 36, TOKENS, device=place)
    call["input"][:, 100], call["target"][:, 100] = tops - 1, tops
    found, expected = run(ONE_VISIT, call), run(TWO_PASSES, call)
    for own, right in zip(found.gradient, expected.gradient, strict=True):
        assert (own.double() - right.double()).norm() <= 2**-7 * right.double().norm()  # one rounding apart


@pytest.mark.parametrize("change", ["all masked", "no factor"])
def test_what_does_not_count_gives_zeros(run, place, change):
    call = call_of(place, Loss(), mask=torch.bool)
    call["input"].fill_(math.nan)
    call |= {"mask": torch.zeros_like(call["mask"])} if change == "all masked" else {"factors": (0, 0)}
    found = run(ONE_VISIT, call)
    assert found.loss == 0
    assert (found.gradient == 0).all()


def test_a_wrong_out_is_refused(place):
    call = call_of(place, Loss())
    with pytest.raises(TypeError, match="out must have the type of input"):
        steps.step(**call, out=call["input"].float())
    with pytest.raises(ValueError, match="out must be aligned and C-contiguous"):
        steps.step(**call, out=call["input"].T.contiguous().T)
