"""The public losses beside `kl_div_from_logits`, and the options that all of them share."""

import numpy as np
import pytest

import acl_cupy
from acl_cupy._logits.eager import Loss, backward, forward
from tests.libraries import Cupy, library_fixture
from tests.logits import reference
from tests.memory import assert_same_bits

library = library_fixture()

STUDENT, TEACHER = np.array([[0, 0, 1, 3]], "f4"), np.array([[2, 1, 0, -1]], "f4")
LOGPROBS, INDICES = reference.best(TEACHER, 2)
CALLS = {
    "kl": (acl_cupy.kl_div_from_logits, {"target": TEACHER}, 2.080141),
    "js": (acl_cupy.js_div_from_logits, {"target": TEACHER, "beta": 0.25}, 0.325503),
    **{
        tail: (acl_cupy.kl_div_topk, {"target_logprobs": LOGPROBS, "target_indices": INDICES, "tail": tail}, value)
        for tail, value in [("drop", 2.203637), ("bucket", 1.960122), ("renormalize", 2.628795)]
    },
    "terms": (acl_cupy.distillation_terms, {"target": TEACHER, "labels": np.array([1])}, (2.080141, 3.210998)),
}


def call(library, name, **options):
    function, arguments, _ = CALLS[name]
    arguments = {"input": STUDENT} | arguments | options
    result = function(**{key: library.put(of) if isinstance(of, np.ndarray) else of for key, of in arguments.items()})
    return np.stack([library.get(term) for term in result]) if name == "terms" else library.get(result)


@pytest.mark.parametrize("name", CALLS)
def test_known_values_with_and_without_padding(library, name):
    result = call(library, name)
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, CALLS[name][2], 1e-6)
    padded = np.array([[0, 0, 1, 3, np.nan, 9, 9, 9]], "f4")
    assert_same_bits(call(library, name, input=padded, vocab_size=np.int32(4)), result)


def test_the_ends_of_beta_are_the_two_kl_divergences(library):
    assert_same_bits(call(library, "js", beta=0), call(library, "kl"))
    assert call(library, "js", beta=1) == pytest.approx(call(library, "kl", input=TEACHER, target=STUDENT), 1e-6)


def test_the_terms_have_names():
    terms = acl_cupy.distillation_terms(STUDENT, TEACHER, np.array([1]), "none", temperature=2)
    assert terms._fields == ("divergence", "cross_entropy")
    assert_same_bits(terms.divergence, acl_cupy.kl_div_from_logits(STUDENT, TEACHER, "none", temperature=2))
    assert terms.cross_entropy == pytest.approx([3.210998])


@pytest.mark.parametrize("name", ["kl", "js", "bucket", "terms"])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i8"])
def test_a_temperature_may_be_an_array(library, name, dtype):
    assert_same_bits(call(library, name, temperature=np.array(3, dtype)), call(library, name, temperature=3))


@pytest.mark.parametrize("name", ["kl", "js", "bucket"])
@pytest.mark.parametrize("bad", [0, -1, np.inf, np.nan])
def test_a_bad_temperature_is_refused_on_the_host_and_is_nan_on_the_device(library, name, bad):
    if isinstance(library.put(np.array(bad, "f4")), np.ndarray):
        with pytest.raises(ValueError, match="temperature must be positive"):
            call(library, name, temperature=np.array(bad, "f4"))
    else:
        assert np.isnan(call(library, name, temperature=np.array(bad, "f4")))


@pytest.mark.parametrize("dtype", ["u1", "i2", "i4", "i8"])
def test_any_bit_of_an_integer_mask_keeps_its_token(library, dtype):
    mask = np.array([0, 1, np.iinfo(dtype).max // 2 + 1, np.iinfo(dtype).min or 255], dtype)
    result = call(library, "kl", input=STUDENT.repeat(4, 0), mask=mask, reduction="none")
    np.testing.assert_allclose(result, [0] + [2.080141] * 3, 1e-6)


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        *(("js", {"beta": bad}, ValueError, "beta must be from 0 to 1") for bad in (-0.1, 1.5, np.nan)),
        ("js", {"beta": "half"}, TypeError, "beta must be a real number"),
        ("terms", {"labels": np.ones(1, "f4")}, TypeError, "labels must hold integers.*float32"),
        ("terms", {"labels": np.ones(1, "?")}, TypeError, "labels must hold integers.*bool"),
        ("terms", {"labels": None}, TypeError, "labels must be a"),
        ("terms", {"labels": np.ones(2, "i8")}, ValueError, r"labels must have one value per token.*\(1,\).*\(2,\)"),
        ("terms", {"ignore_index": 1.0}, TypeError, "ignore_index must be an integer"),
        ("terms", {"ignore_index": 2**63}, ValueError, "ignore_index must be at least"),
        ("drop", {"tail": "ignore"}, ValueError, "tail must be one of 'drop', 'bucket', 'renormalize'"),
        ("drop", {"target_indices": LOGPROBS}, TypeError, "target_indices must hold integers"),
        ("drop", {"target_logprobs": INDICES}, TypeError, "target_logprobs must hold float16"),
        (
            "drop",
            {"target_indices": INDICES[:, :1]},
            ValueError,
            "target_indices must have the shape of target_logprobs",
        ),
        ("drop", {"target_logprobs": LOGPROBS[:, :0]}, ValueError, "must each have a last axis with entries"),
        ("drop", {"vocab_size": 5}, ValueError, "vocab_size is 5, but the last axis of input has 4"),
        ("drop", {"mask": np.ones(3, "?")}, ValueError, "mask must have one value per token"),
    ],
)
def test_bad_arguments_are_named(library, name, options, error, message):
    with pytest.raises(error, match=message):
        call(library, name, **options)


def test_a_group_needs_tensors():
    with pytest.raises(TypeError, match="group needs PyTorch tensors, but input is a ndarray"):
        acl_cupy.kl_div_from_logits(STUDENT, TEACHER, group=object())


@pytest.mark.parametrize("checks", ["0", "1"])
def test_a_repeated_index_counts_once(library, checks, monkeypatch):
    monkeypatch.setenv("ACL_CUPY_CHECK", checks)
    sampled = {"target_logprobs": np.log([[0.6, 0.6, 0.3]]).astype("f4"), "target_indices": np.array([[0, 0, 1]])}
    assert call(library, "bucket", input=np.array([[1, 0, 0, 0]], "f4"), **sampled) == pytest.approx(0.1764, abs=1e-4)
    logprobs = np.array([[np.log(0.6), np.log(0.3), -1e4]], "f4")
    padded = {"target_logprobs": logprobs, "target_indices": np.array([[0, 1, 0]])}
    assert call(library, "drop", **padded) == pytest.approx(2.2222, abs=1e-4)


@pytest.mark.parametrize("loss", [Loss(), Loss(beta=0.5), Loss(ignore_index=-100), Loss(tail="drop")], ids=str)
@pytest.mark.parametrize("changed", [0, 1])
def test_overwritten_logits_give_nan_for_their_token(loss, changed):
    operands = [STUDENT.repeat(2, 0), (LOGPROBS if loss.tail else TEACHER).repeat(2, 0)]
    indices, labels = INDICES.repeat(2, 0) if loss.tail else None, np.array([1, 2]) if loss.has_labels else None
    _, _, saved, witness = forward(*operands, indices, None, 1, "sum", loss, labels=labels)
    operands[changed][1] -= 0.731
    one = np.ones((), "f4")
    gradient = backward(one, one, *operands, indices, 1, saved, witness, loss, (True, True, False), labels=labels)[0]
    np.testing.assert_array_equal(np.isnan(gradient), [[False] * 4, [True] * 4])


@pytest.mark.parametrize(
    ("before", "after", "is_rounding"),
    [(-np.inf, 0, False), (0, -np.inf, False), (1, np.nan, False), (-1e9, -np.inf, True), (1, 1.01, True)],
)
def test_only_a_huge_logit_can_round_to_infinity(before, after, is_rounding):
    student, one = STUDENT.copy(), np.ones((), "f4")
    student[0, 0] = before
    _, _, saved, witness = forward(student, TEACHER, None, None, 1, "sum", Loss())
    student[0, 0] = after
    wants = True, False, False
    gradient = backward(one, None, student, TEACHER, None, 1, saved, witness, Loss(), wants, may_be_rounded=True)[0]
    np.testing.assert_array_equal(np.isnan(gradient), not is_rounding)


def value_and_gradients(student, teacher, indices, loss):
    value, _, saved, witness = forward(student, teacher, indices, None, 3, "sum", loss)
    one, wants = np.ones((), "f4"), (True, True, True)
    gradients = backward(one, None, student, teacher, indices, 3, saved, witness, loss, wants)
    return np.concatenate([np.ravel(each) for each in (value, *gradients)])


@pytest.mark.parametrize("tail", ["drop", "bucket", "renormalize"])
@pytest.mark.parametrize("fill", [np.finfo("f4").min, 1e18])
def test_a_student_filled_with_a_huge_logit_is_uniform(tail, fill):
    filled, zeros = (np.full((1, 7), each, "f4") for each in (fill, 0))
    found, wanted = (value_and_gradients(x, LOGPROBS, INDICES, Loss(tail=tail)) for x in (filled, zeros))
    np.testing.assert_allclose(found, wanted, rtol=1e-6, equal_nan=False)


def test_a_beta_below_the_range_of_float32_gives_no_nan():
    np.testing.assert_allclose(value_and_gradients(STUDENT, TEACHER, None, Loss(beta=1e-50)), 0, atol=1e-38)


def test_capped_logits_become_their_own_gradient(library):
    rng = np.random.default_rng(0)
    (x, t), labels = 4 * rng.standard_normal((2, 5, 1003), "f4"), np.array([0, 500, -100, 1002, 7])
    loss = Loss(ignore_index=-100, softcap=5.0, target_softcap=7.0)
    capped, live = 5 * np.tanh(x.astype("f8") / 5), labels != -100
    terms = (
        reference.from_logits(capped, 7 * np.tanh(t.astype("f8") / 7), 2, live),
        reference.cross_entropy(capped, labels, live),
    )
    operands = library.put(x.copy()), library.put(t), None
    given = {"labels": library.put(labels)}
    *results, saved, witness = forward(*operands, None, 2, "sum", loss, **given)
    np.testing.assert_allclose([library.get(of) for of in results], [term.tokens.sum() for term in terms], 1e-5)
    weights = library.put(np.array(3, "f4")), library.put(np.array(0.5, "f4"))
    gradient = backward(*weights, *operands, 2, saved, witness, loss, (True, False, False), overwrite=True, **given)[0]
    expected = (3 * terms[0].d_input + 0.5 * terms[1].d_input) * (1 - (capped / 5) ** 2)
    np.testing.assert_allclose(library.get(gradient), expected, 1e-4, 2e-7)
    if not isinstance(operands[0], np.ndarray) and not getattr(operands[0], "is_cpu", False):
        assert_same_bits(library.get(operands[0]), library.get(gradient))
    with pytest.raises(ValueError, match="must be whole and C-contiguous"):
        backward(
            *weights,
            operands[0][:1],
            *operands[1:],
            2,
            saved,
            None,
            loss,
            (True, False, False),
            overwrite=True,
            **given,
        )


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["js", "bucket", "terms"])
def test_a_captured_loss_follows_its_temperature(name):
    library, (function, arguments, _) = Cupy(), CALLS[name]
    with library.module.cuda.Stream(non_blocking=True) as stream:
        arguments = {key: library.put(of) if isinstance(of, np.ndarray) else of for key, of in arguments.items()}
        student, temperature = library.put(STUDENT.repeat(600, 0)), library.put(np.array(1, "f4"))
        function(student, temperature=temperature, **arguments)
        stream.begin_capture()
        result = function(student, temperature=temperature, **arguments)
        graph = stream.end_capture()
        for value in (2, 3):
            temperature.fill(value)
            graph.launch(stream)
            replayed = library.get(result[0] if name == "terms" else result)
            assert replayed == pytest.approx(call(library, name, temperature=value).flat[0], 1e-6)
