"""Jensen-Shannon, labels and top-k teachers. test_kl.py tests the traversal that they share."""

import dataclasses

import numpy as np
import pytest

from acl_cupy._core.specs import array_at
from acl_cupy._core.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from acl_cupy._logits.kernels.losses import TAILS, Loss
from acl_cupy._logits.kernels.tokens import MOST_MARKED_ENTRIES, LogitsTuning
from tests.cards import card
from tests.logits import reference
from tests.logits.kernels.logits import check, logits, run, upload
from tests.memory import assert_same_bits

INF = np.inf
ALL = True, True, True
JS, LABELLED, BUCKET = Loss(beta=0.3), Loss(ignore_index=-100), Loss(tail="bucket")
MAIN_LOSSES = [JS, LABELLED, BUCKET]
OTHER_LOSSES = [Loss(), Loss(beta=1), Loss(beta=1, ignore_index=-100), Loss(beta=0.5, ignore_index=-100)]


def name(value):
    if not isinstance(value, Loss):
        return str(value)
    return value.tail or f"beta {value.beta}{' with labels' * value.has_labels}"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def teacher_for(loss, t, temperature=1.0, k=5):
    """The second operand, and the options of `run` and `check`."""
    counted = t[..., : loss.vocab_size]
    if loss.tail:
        t, indices = reference.best(counted, min(k, counted.shape[-1] - 1), temperature, np.result_type(t, "f4"))
        return t, {"loss": loss, "indices": indices}
    labels = np.random.default_rng(1).integers(0, counted.shape[-1], t.shape[:-1])
    return t, {"loss": loss, "indices": labels if loss.has_labels else None}


@pytest.mark.parametrize("loss", [*MAIN_LOSSES, *map(slow, OTHER_LOSSES)], ids=name)
def test_values_and_all_three_gradients_at_every_split(stream, loss):
    stream.card = card(132)
    for tokens, entries, reduction in [(3, 3, "none"), (300, 9, "mean"), (5, 131, "sum"), (3, 17001, "none")]:
        x, t = logits((tokens, entries))
        mask = (np.arange(tokens) % 3 != 1) * np.int16(256)
        x[mask == 0] = np.nan
        t, options = teacher_for(loss, t, 1.7)
        check(stream, x, t, reduction, 1.7, mask, ALL, 1e-4 if entries < 10 else None, **options)


@pytest.mark.slow
@pytest.mark.parametrize("loss", [Loss(beta=0.5, ignore_index=-100), BUCKET], ids=name)
@pytest.mark.parametrize(("x_type", "t_type"), [(FLOAT64, FLOAT64), (BFLOAT16, FLOAT16), (FLOAT16, FLOAT64)], ids=str)
def test_other_types(stream, loss, x_type, t_type):
    x, t = logits((3, 1001), x_type, t_type)
    t, options = teacher_for(loss, t, 0.7)
    check(stream, x, t, "mean", 0.7, wanted=ALL, **options)


@pytest.mark.slow
@pytest.mark.parametrize("loss", MAIN_LOSSES, ids=name)
def test_transposed_logits_and_teachers(stream, loss):
    x, t = logits((1500, 20))
    t, options = teacher_for(loss, t.T)
    check(
        stream,
        x.T,
        np.asfortranarray(t),
        **options | {"indices": options["indices"] if loss is JS else np.asfortranarray(options["indices"])},
    )


@pytest.mark.slow
@pytest.mark.parametrize("loss", [LABELLED, Loss(beta=0.5, ignore_index=-100)], ids=name)
def test_many_tokens_of_a_short_vocabulary(stream, loss):
    stream.card = card(1)
    x, t = logits((800, 21), BFLOAT16)
    check(stream, x, t, "mean", 2.0, wanted=ALL, **teacher_for(loss, t)[1])


@pytest.mark.parametrize("loss", [Loss(), BUCKET, slow(JS), slow(LABELLED)], ids=name)
@pytest.mark.parametrize(("size", "widths"), [(37, (40, 44)), (100, (20000, 20000))])
def test_padding_is_not_read_and_has_no_gradient(stream, loss, size, widths):
    stream.card, loss = card(132), loss._replace(vocab_size=size)
    x, t = (logits((3, width))[side] for side, width in enumerate(widths))
    x[:, size:] = t[:, size:] = np.nan
    t, options = teacher_for(loss, t)
    check(stream, x, t, "mean", wanted=ALL, **options)


@pytest.mark.parametrize("loss", [Loss(), *MAIN_LOSSES], ids=name)
def test_a_token_with_no_upstream_gradient_gives_zero_and_is_not_read(stream, loss):
    x, t = logits((3, 40))
    t, options = teacher_for(loss, t)
    x[1] = np.nan
    upstream = [[1, 0, 2]] * 2 if loss.has_labels else [1, 0, 2]
    result, *gradients = run(stream, x, t, upstream=upstream, wanted=ALL, **options)
    assert np.isnan(result[..., 1]).all()
    assert all(np.isfinite(gradient).all() and gradient.any() for gradient in gradients)
    assert not gradients[0][1].any()
    assert not gradients[1][1].any()


@pytest.mark.parametrize("loss", MAIN_LOSSES, ids=name)
def test_masked_tokens_are_not_read(stream, loss):
    """The second token lies far outside the allocation."""
    x, t = logits((1, 40))
    t, options = teacher_for(loss, t)
    alone, far = run(stream, x, t, "mean", **options), [upload(stream, x), upload(stream, t)]
    for operand in far:
        operand.tensor = array_at(operand.tensor.address, FLOAT32, (2, operand.tensor.shape[1]), (2**44, 1))
    options["indices"] = None if loss is JS else options["indices"].repeat(2, 0)
    upstream = [1, 1] if loss.has_labels else 1
    assert_same_bits(run(stream, *far, "mean", 1, np.array([True, False]), upstream, ALL, **options)[0], alone)


@pytest.mark.parametrize("loss", MAIN_LOSSES, ids=name)
def test_no_tokens_give_zero(stream, loss):
    x, t = logits((0, 8))
    t, options = teacher_for(loss, t)
    for part in run(stream, x, t, "mean", upstream=[1, 1] if loss.has_labels else 1, wanted=ALL, **options):
        assert not part.any()


@pytest.mark.parametrize("cap", [1e-300, 1e-25, 1e25, 1e300])
def test_a_soft_cap_of_any_size(stream, cap):
    x, t = logits((3, 40))
    result, gradient, _ = run(stream, x, t, upstream=1, wanted=(True, False), loss=Loss(softcap=cap))
    squashed = np.tanh(x.astype("f8") / cap)
    expected = reference.from_logits(cap * squashed, t)
    np.testing.assert_allclose(result, expected.tokens, 1e-5)
    np.testing.assert_allclose(gradient, expected.d_input * (1 - squashed**2), atol=1e-6)


# Jensen-Shannon


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
def test_identical_logits_have_a_divergence_of_exactly_zero(stream, dtype):
    x, _ = logits((2, 17001), dtype, spread=9)
    x[0, ::3] = -INF
    for part in run(stream, x, x.copy(), temperature=1.7, upstream=1, wanted=ALL, loss=JS):
        assert not part.astype("f8").any()


@pytest.mark.parametrize("beta", [1e-3, 0.1, 0.5, 0.999])
def test_small_and_large_divergences_keep_their_digits_at_any_beta(stream, beta):
    t, offsets = logits((2, 3001), spread=1)
    for noise in (10, 1, 1e-1, 1e-3, 1e-5):
        check(stream, t + noise * offsets, t, rtol=2e-5, loss=Loss(beta))


@pytest.mark.parametrize("beta", [0.1, 0.5, 0.9])
def test_half_precision_logits_that_differ_in_a_few_places(stream, beta):
    t, offsets = logits((4, 3001))
    x = t + offsets * np.array([[2], [0.3], [1e-2], [1e-4]], "f4")
    check(stream, x.astype(BFLOAT16), t.astype(BFLOAT16), rtol=2e-5, loss=Loss(beta))


@pytest.mark.parametrize(("dtype", "rtol"), [(FLOAT32, 5e-6), slow(FLOAT64, 1e-13)], ids=str)
def test_gaps_on_both_sides_of_the_series_limit(stream, dtype, rtol):
    gaps = np.array([0.1, 0.3, 0.34, 0.35, 0.5, 0.9, 0.95, 1.0, 1.05, 1.5, 3])
    t = np.tile([0.0, -1.0], (22, 1))
    for beta in (0.01, 0.3, 0.5, 0.8):
        x = t + np.outer([*gaps, *-gaps], [0, 1])
        check(stream, x.astype(dtype), t.astype(dtype), rtol=rtol, loss=Loss(beta))


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
def test_minus_infinity_on_either_side_is_finite_and_nan_is_not_hidden(stream, dtype):
    x, t = logits((8, 40), dtype)
    x[0, :30] = t[1, 5:] = x[2, :20] = t[2, 20:] = x[3, ::2] = t[3, ::3] = -INF
    check(stream, x[:4], t[:4], loss=JS)
    x[4, 3], t[5, 0], x[6], t[7] = np.nan, INF, -INF, -INF
    assert np.isnan(run(stream, x[4:], t[4:], loss=JS)).all()


# Labels


def test_a_label_at_every_place_and_an_ignored_one(stream):
    x, t = logits((71, 69))
    check(stream, x, t, "mean", 2.0, wanted=ALL, loss=LABELLED, indices=np.array([-100, *range(69), -100], "i1"))
    check(stream, x, t, "mean", wanted=ALL, loss=Loss(ignore_index=3), indices=np.arange(71, dtype="u2") % 69)


def test_a_confident_student_keeps_its_digits(stream):
    x, t = logits((3, 500))
    x[:, 7] = 20, 40, 60
    check(stream, x, t, loss=LABELLED, indices=np.full(3, 7))
    _, gradient, _ = run(stream, x, t, upstream=[0, 1], loss=LABELLED, indices=np.full(3, 7))
    np.testing.assert_allclose(gradient, reference.cross_entropy(x, np.full(3, 7)).d_input, 2e-5)


@pytest.mark.parametrize(
    "labels",
    [np.array([2, -1, 9, 2**63 - 1, -(2**63), 2**32 + 1]), np.array([2, 2**64 - 100, 9, 10, 2**63, 2**32], "u8")],
)
def test_a_bad_label_gives_nan_for_its_token_alone(stream, labels):
    x, t = logits((6, 12))
    loss = LABELLED._replace(vocab_size=9)
    (divergence, cross_entropy), gradient, _ = run(stream, x, t, upstream=[1, 1], loss=loss, indices=labels)
    np.testing.assert_array_equal(np.isnan(cross_entropy), [False] + [True] * 5)
    np.testing.assert_array_equal(np.isnan(gradient[:, :9]).all(-1), np.isnan(cross_entropy))
    assert_same_bits(divergence, run(stream, x, t, loss=Loss(vocab_size=9)))


def test_a_term_with_no_upstream_gradient_adds_no_nan(stream):
    x, t = logits((2, 12))
    t[0] = -INF
    labels = np.array([3, 99])
    _, d_input, d_target = run(stream, x, t, upstream=[[0, 1], [1, 0]], loss=LABELLED, indices=labels)
    expected = reference.cross_entropy(x[0], labels[0]).d_input, reference.from_logits(x[1], t[1]).d_input
    np.testing.assert_allclose(d_input, expected, atol=1e-6)
    assert not d_target[0].any()


# Top-k teachers


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize(("k", "index_type"), [(1, "i8"), (33, "u2"), (600, "i4")])
def test_each_tail(stream, tail, k, index_type):
    x, t = logits((3, 701))
    logprobs, indices = reference.best(t, k, 2)
    wanted = ALL if k > 1 or tail in ("drop", "bucket") else (True, False)  # the gradient of one log-probability is 0
    check(stream, x, logprobs, "none", 2.0, wanted=wanted, loss=Loss(tail=tail), indices=indices.astype(index_type))


@pytest.mark.parametrize("tail", TAILS)
def test_both_kinds_of_padding(stream, tail):
    x, t = logits((3, 50))
    logprobs, indices = reference.best(t, 8)
    indices[0, 5:], logprobs[1, ::2], indices[1, 0], logprobs[0, 7] = -1, -INF, 10**12, np.nan
    check(stream, x, logprobs, wanted=ALL, loss=Loss(tail=tail), indices=indices)
    for part in run(stream, x, logprobs, upstream=1, wanted=ALL, loss=Loss(tail=tail), indices=np.full((3, 8), -1)):
        assert not part.any()


@pytest.mark.parametrize("tail", TAILS)
def test_a_bad_index_gives_nan_for_its_token_alone(stream, tail):
    x, t = logits((6, 52))
    logprobs, indices = reference.best(t[:, :50], 4)
    indices[1:, 2] = -2, 50, 2**32 + 1, 2**63 - 1, -(2**63)
    loss = Loss(tail=tail, vocab_size=50)
    result, gradient, _, _ = run(stream, x, logprobs, upstream=1, wanted=ALL, loss=loss, indices=indices)
    np.testing.assert_array_equal(np.isnan(result), [False] + [True] * 5)
    np.testing.assert_array_equal(np.isnan(gradient[:, :50]).all(-1), np.isnan(result))


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize(
    ("shape", "k", "step"),
    [((300, 9), 12, 1), ((5, 700), 40, 1), ((2, 2100), 600, 7), ((2, 20000), 30, 256)],
    ids=["one thread", "a warp", "long lists", "one contest in stripes"],
)
def test_a_repeated_index_counts_by_its_first_largest_log_probability(stream, tail, shape, k, step):
    rng, (x, _) = np.random.default_rng(k), logits(shape)
    indices = step * rng.integers(0, k // 2, (shape[0], k))
    logprobs = np.log(rng.integers(1, 4, indices.shape) / (4 * k)).astype("f4")
    indices[0, :3], indices[0, 3:] = [0, 1, 2], -1  # a token with no repeat, beside those that take several rounds
    check(stream, x, logprobs, wanted=ALL, loss=Loss(tail=tail), indices=indices)


def test_a_repeat_hides_no_nan_and_is_ranked_across_zero(stream):
    logprobs = np.array([[-1, np.nan, -2], [-np.nan, -1, -2], [-1, 0.5, 0.25], [-0.0, 0, -1]], "f4")
    x, options = logits((4, 9))[0], {"loss": Loss(tail="drop"), "indices": np.full((4, 3), 2)}
    result, _, by_teacher, _ = run(stream, x, logprobs, upstream=1, wanted=ALL, **options)
    assert np.isnan(result).tolist() == [True, True, False, False]
    assert (by_teacher[2:] != 0).tolist() == [[False, True, False], [True, False, False]]


def test_the_students_tail_is_summed_and_not_subtracted(stream):
    x, t = logits((3, 300))
    logprobs, indices = reference.best(t, 4)
    np.put_along_axis(x, indices, np.array([[25], [60], [300]], "f4"), -1)
    check(stream, x, logprobs, wanted=ALL, loss=BUCKET, indices=indices)


@pytest.mark.parametrize("noise", [1e-1, 1e-2, 1e-3])
def test_a_close_students_bucket_loss_keeps_its_digits(stream, noise):
    t, offsets = logits((4, 3001), spread=3)
    logprobs, indices = reference.best(t, 32)
    x = t + noise / 3 * offsets
    expected = reference.top_k(x, logprobs, indices, "bucket").tokens
    np.testing.assert_allclose(run(stream, x, logprobs, loss=BUCKET, indices=indices), expected, 1e-7 / noise)


@pytest.mark.parametrize("tail", TAILS)
def test_the_whole_vocabulary_gives_the_dense_divergence(stream, tail):
    x, t = logits((20, 30))
    logprobs, indices = reference.best(t, 30)
    result = run(stream, x, logprobs, loss=Loss(tail=tail), indices=indices)
    np.testing.assert_allclose(result, reference.from_logits(x, t).tokens, 1e-5)


def test_a_teacher_with_more_than_all_the_mass_has_no_bucket(stream):
    x, _ = logits((2, 30))
    check(stream, x, np.log(np.full((2, 2), 0.6, "f4")), wanted=ALL, loss=BUCKET, indices=np.array([[1, 2], [9, 0]]))


@pytest.mark.parametrize("tail", TAILS)
def test_infinite_and_undefined_top_k_divergences_are_not_hidden(stream, tail):
    x, _ = logits((6, 9))
    logprobs, indices = np.log(np.full((6, 2), 0.3, "f4")), np.tile([1, 2], (6, 1))
    x[0, 1] = x[1, 1:3] = x[2] = -INF
    x[3, 1] = x[4, 5] = logprobs[5, 0] = np.nan
    expected = [INF, np.nan if tail == "both" else INF] + [np.nan] * 4
    np.testing.assert_array_equal(run(stream, x, logprobs, loss=Loss(tail=tail), indices=indices), expected)


@pytest.mark.slow
@pytest.mark.parametrize("end", [min, max], ids=["least", "most"])
def test_the_ends_of_the_sweep_give_right_results(stream, end):
    tuning = LogitsTuning(**{field.name: end(field.metadata["sweep"]) for field in dataclasses.fields(LogitsTuning)})
    stream.card = card(1, tuning)
    for shape in (300, 9), (2, 17001):
        x, t = logits(shape)
        check(stream, x, t, "mean", rtol=1e-4)
        t, options = teacher_for(BUCKET, t)
        check(stream, x, t, "mean", rtol=1e-4, **options)
    x, t = logits((1301, 70))
    check(stream, x.T, t.T, "mean")


def test_stripes_as_long_as_the_bitmap(stream):
    tuning = LogitsTuning(top_k_entries=2**20, waves=1, blocks_per_multiprocessor=3)
    stream.card = card(1, tuning)
    entries = 2 * MOST_MARKED_ENTRIES
    x, _ = logits((800, entries))
    indices = np.tile([0, 31, 32, entries // 2 - 1, entries // 2, entries - 1], (800, 1))
    check(stream, x, np.log(np.full((800, 6), 0.1, "f4")), "mean", wanted=ALL, loss=BUCKET, indices=indices)
