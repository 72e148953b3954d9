"""A top-k teacher with Jensen-Shannon and the reverse KL. test_losses.py tests the forward KL."""

import numpy as np
import pytest

from acl_cupy._core.types import BFLOAT16, FLOAT64
from acl_cupy._logits.kernels.losses import TAILS, Loss
from tests.cards import card
from tests.logits import reference
from tests.logits.kernels.logits import check, logits, run

INF = np.inf
ALL = True, True, True
LOSSES = [Loss(beta, tail) for tail in TAILS for beta in (0.3, 1)]
FINITE = [loss for loss in LOSSES if loss != Loss(1, "renormalize")]
DEFINED = {
    "drop": (2.203637, 0.199095, -0.183101),
    "bucket": (1.960122, 0.373970, 1.695036),
    "renormalize": (2.628795, 0.554176, INF),
    "both": (0.110944, 0.028535, 0.120115),
}


def name(loss):
    return f"{loss.tail} at {loss.beta}"


@pytest.mark.parametrize("tail", TAILS)
def test_the_values_that_define_each_tail(stream, tail):
    x, (logprobs, indices) = np.array([[0, 0, 1, 3]], "f4"), reference.best(np.array([[2, 1, 0, -1]]), 2)
    found = [run(stream, x, logprobs, loss=Loss(beta, tail), indices=indices)[0] for beta in (0, 0.5, 1)]
    np.testing.assert_allclose(found, DEFINED[tail], atol=1e-6)


@pytest.mark.parametrize("loss", FINITE, ids=name)
def test_values_and_all_three_gradients_at_every_split(stream, loss):
    stream.card = card(132)
    for tokens, entries, k, reduction in [(300, 9, 4, "mean"), (3, 701, 300, "sum"), (3, 17001, 33, "none")]:
        x, t = logits((tokens, entries))
        mask = np.arange(tokens) % 3 != 1
        x[~mask] = np.nan
        logprobs, indices = reference.best(t, k, 1.7)
        check(stream, x, logprobs, reduction, 1.7, mask, ALL, 1e-4 if k < 10 else None, loss=loss, indices=indices)


@pytest.mark.parametrize("loss", FINITE, ids=name)
@pytest.mark.parametrize(("shape", "k", "step"), [((5, 700), 40, 1), ((2, 20000), 30, 256)], ids=["a warp", "stripes"])
def test_repeats_and_both_kinds_of_padding(stream, loss, shape, k, step):
    rng, (x, _) = np.random.default_rng(k), logits(shape)
    indices = step * rng.integers(0, k // 2, (shape[0], k))
    logprobs = np.log(rng.integers(1, 4, indices.shape) / (4 * k)).astype("f4")
    indices[0, :3], indices[0, 3:], logprobs[1, ::4], indices[1, 0] = [0, 1, 2], -1, -INF, 10**12
    check(stream, x, logprobs, wanted=ALL, loss=loss, indices=indices)


@pytest.mark.parametrize("loss", LOSSES, ids=name)
def test_a_token_that_is_all_padding_gives_zero_and_counts_in_the_mean(stream, loss):
    x, t = logits((2, 50))
    logprobs, indices = reference.best(t, 8)
    indices[1] = -1
    values, *gradients = run(stream, x, logprobs, upstream=1, wanted=ALL, loss=loss, indices=indices)
    assert not any(part[1].any() for part in (values, *gradients[:2]))
    assert run(stream, x, logprobs, "mean", loss=loss, indices=indices) == values[0] / 2


@pytest.mark.parametrize("loss", LOSSES, ids=name)
def test_nan_and_bad_indices_give_nan_for_their_token_alone(stream, loss):
    x, _ = logits((7, 9))
    logprobs, indices = np.log(np.full((7, 2), 0.3, "f4")), np.tile([1, 2], (7, 1))
    x[1], x[2, 1], x[3, 5], x[4, 5], logprobs[5, 0], indices[6, 1] = -INF, np.nan, np.nan, INF, np.nan, 9
    values, gradient, _, _ = run(stream, x, logprobs, upstream=1, wanted=ALL, loss=loss, indices=indices)
    assert np.isnan(values).tolist() == [False] + [True] * 6
    assert np.isnan(gradient[1:]).all()


@pytest.mark.parametrize("loss", FINITE, ids=name)
def test_entries_of_no_probability(stream, loss):
    x, _ = logits((3, 9))
    logprobs, indices = np.log(np.full((3, 3), 0.2, "f4")), np.tile([1, 2, 3], (3, 1))
    x[0, 1] = x[1, [0, 4, 5, 6, 7, 8]] = -INF
    logprobs[2, 0] = -1e4
    check(stream, x, logprobs, wanted=ALL, loss=loss, indices=indices)


def test_a_teacher_with_all_the_mass_has_no_bucket(stream):
    x, logprobs, indices = logits((2, 30))[0], np.log(np.full((2, 2), 0.6, "f4")), np.array([[1, 2], [9, 0]])
    check(stream, x, logprobs, wanted=ALL, loss=Loss(0.3, "bucket"), indices=indices)
    assert (run(stream, x, logprobs, loss=Loss(1, "bucket"), indices=indices) == INF).all()


@pytest.mark.parametrize("loss", LOSSES, ids=name)
def test_the_whole_vocabulary_gives_the_dense_divergence(stream, loss):
    x, t = logits((20, 30))
    logprobs, indices = reference.best(t, 30)
    values, gradient, _, _ = run(stream, x, logprobs, upstream=1, wanted=ALL, loss=loss, indices=indices)
    expected = reference.from_logits(x, t, beta=loss.beta)
    np.testing.assert_allclose(values, expected.tokens, 1e-5)
    np.testing.assert_allclose(gradient, expected.d_input, atol=1e-6)


@pytest.mark.parametrize("beta", [0, 1e-3, 0.5, 0.999, 1])
@pytest.mark.parametrize("tail", ["bucket", "both"])
def test_a_close_student_keeps_its_digits(stream, tail, beta):
    t, offsets = logits((4, 3001), spread=3)
    logprobs, indices = reference.best(t, 32)
    for noise in (1e-1, 1e-3):
        rtol = 1e-7 / noise if tail == "bucket" else 2e-7  # only the student's tail is summed in float32
        x = t + noise / 3 * offsets
        expected = reference.top_k(x, logprobs, indices, tail, beta=beta)
        values, gradient, _, _ = run(
            stream, x, logprobs, upstream=1, wanted=ALL, loss=Loss(beta, tail), indices=indices
        )
        np.testing.assert_allclose(values, expected.tokens, rtol)
        assert np.linalg.norm(gradient - expected.d_input) < rtol * np.linalg.norm(expected.d_input)


@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_both_ignores_the_other_entries_however_large(stream, beta):
    x, t = logits((3, 40))
    (logprobs, indices), loss = reference.best(t[:, 1:], 4), Loss(beta, "both")
    before = run(stream, x, logprobs, upstream=1, wanted=ALL, loss=loss, indices=indices + 1)
    x[:, 0] = 1e30
    after = run(stream, x, logprobs, upstream=1, wanted=ALL, loss=loss, indices=indices + 1)
    for one, other in zip(before, after, strict=True):
        np.testing.assert_array_equal(one, other)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [FLOAT64, BFLOAT16], ids=str)
def test_other_types_and_transposed_logits(stream, dtype):
    x, t = logits((2500, 6), dtype)
    logprobs, indices = reference.best(t.T, 7, 0.7, np.result_type(t, "f4"))
    for loss in (Loss(0.3, "renormalize"), Loss(1, "bucket"), Loss(0.9, "both")):
        check(stream, x.T, logprobs, "mean", 0.7, wanted=ALL, loss=loss, indices=indices)
