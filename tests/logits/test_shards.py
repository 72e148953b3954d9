"""A vocabulary in shards, all in this process: each token's states are stacked as an exchange would stack them."""

import itertools

import numpy as np
import pytest

from acl_cupy._logits.eager import Loss, backward, forward, merge_states, shard_states
from tests.cards import card
from tests.logits import reference
from tests.logits.kernels.logits import expect, logits
from tests.logits.kernels.test_losses import ALL, BUCKET, JS, LABELLED, OTHER_LOSSES, name, slow, teacher_for

LOSSES = [Loss(), JS, LABELLED, BUCKET]
TOP_K_AT_BETAS = [Loss(0, "both"), Loss(0.3, "both"), Loss(0.3, "renormalize"), Loss(1, "drop"), Loss(1, "bucket")]


def in_shards(x, t, indices, mask, reduction, loss, edges, place=tuple):
    """The two results, and the three gradients of the sum of all their values."""
    shards = [
        (x[..., first:end].copy(), t if loss.tail else t[..., first:end].copy(), place([first, edges[-1]]))
        for first, end in itertools.pairwise(edges)
    ]
    indices, labels = (indices, None) if loss.tail else (None, indices)
    saved, results, witnesses = None, [], None
    for _ in range(loss.exchanges):
        states, seen = zip(
            *(shard_states(*own[:2], indices, mask, 2, loss, own[2], saved, labels=labels) for own in shards),
            strict=True,
        )
        assert states[0][(0,) * (x.ndim - 1)].nbytes <= 64
        witnesses = witnesses or seen
        *terms, saved = merge_states(np.stack(states), seen[0], 2, reduction, loss, saved)
        results.append(terms)
    one = np.ones((), witnesses[0].dtype)
    pairs = zip(shards, witnesses, strict=True)
    of_x, of_t, of_temperature = zip(
        *(
            backward(one, one, *own[:2], indices, 2, saved, seen, loss, ALL, own[2], labels=labels)
            for own, seen in pairs
        ),
        strict=True,
    )
    of_t = sum(of_t) if loss.tail else np.concatenate(of_t, -1)
    return results[-1][0], results[0][1], np.concatenate(of_x, -1), of_t, sum(of_temperature)


def whole(x, t, indices, mask, reduction, loss):
    indices, labels = (indices, None) if loss.tail else (None, indices)
    *results, saved, witness = forward(x, t, indices, mask, 2, reduction, loss, labels=labels)
    one = np.ones((), witness.dtype)
    return *results, *backward(one, one, x, t, indices, 2, saved, witness, loss, ALL, labels=labels)


@pytest.mark.parametrize("loss", [*LOSSES, *TOP_K_AT_BETAS, *map(slow, OTHER_LOSSES[1:])], ids=name)
@pytest.mark.parametrize(("place", "reduction"), [(tuple, "none"), (np.array, "mean")], ids=["host", "device"])
def test_uneven_empty_infinite_and_padded_shards_agree_with_the_whole(loss, place, reduction):
    loss = loss._replace(vocab_size=150)
    (x, t), mask = logits((2, 3, 200)), np.array([1, 0, 1])
    x[..., 40:48] = t[..., 40:48] = -np.inf
    x[..., 150:] = np.nan
    t, options = teacher_for(loss, t, 2)
    operands = x, t, options["indices"], mask, reduction, loss
    sharded = in_shards(*operands, [0, 0, 40, 48, 48, 51, 160, 200], place)
    for part, expected in zip(sharded, whole(*operands), strict=True):
        if expected is None:
            assert part is None
        else:
            np.testing.assert_allclose(part, expected, 1e-5, 1e-6, equal_nan=False)


def test_a_repeated_index_counts_once_on_shards():
    (x, _), indices = logits((1, 200)), np.array([[3, 170, 3, 45, 170]])
    logprobs = np.log([[0.1, 0.2, 0.3, 0.1, 0.2]]).astype("f4")
    sharded = in_shards(x, logprobs, indices, None, "none", BUCKET, [0, 40, 160, 200])
    for found, expected in zip(
        sharded[:1] + sharded[2:4], reference.top_k(x, logprobs, indices, "bucket", 2), strict=True
    ):
        np.testing.assert_allclose(found, expected, 1e-5, 1e-7)


@pytest.mark.parametrize("loss", LOSSES[:2], ids=name)
@pytest.mark.parametrize("dtype", ["f4", slow("f8")])
def test_nearly_equal_logits_keep_their_digits_across_shards_of_several_stripes(device, loss, dtype):
    t, offsets = logits((3, 20000), dtype, spread=1)
    x = t + offsets * np.array([[1e-2], [1e-4], [0]], dtype)
    with device.tuned_as(card(132)):
        result = in_shards(x, t, None, None, "none", loss, [0, 17000, 17001, 20000])[0]
    assert result[2] == 0
    np.testing.assert_allclose(
        result[:2], expect(x, t, 2, None, loss, None)[0][0].tokens[:2], 1e-5 if dtype == "f4" else 1e-8
    )


@pytest.mark.parametrize("place", [tuple, np.array], ids=["host", "device"])
def test_a_label_or_an_index_in_no_shard_gives_nan(place):
    x, t = logits((2, 10))
    cross_entropy = in_shards(x, t, np.array([9, 10]), None, "none", LABELLED, [0, 4, 10], place)[1]
    np.testing.assert_array_equal(np.isnan(cross_entropy), [False, True])
    logprobs = reference.best(t, 2)[0]
    divergence = in_shards(x, logprobs, np.array([[9, 0], [0, 10]]), None, "none", BUCKET, [0, 4, 10], place)[0]
    np.testing.assert_array_equal(np.isnan(divergence), [False, True])


def test_shards_that_cannot_be_right_are_refused_or_give_nan():
    x, t = logits((2, 10))
    with pytest.raises(ValueError, match="need the shard's place"):
        shard_states(x, t, None, None, 1, LABELLED, None, labels=np.array([1, 2]))
    with pytest.raises(ValueError, match="vocab_size is 21, but the shards have 20 entries"):
        shard_states(x, t, None, None, 1, Loss(vocab_size=21), (0, 20))
    with pytest.raises(ValueError, match="must line up, but have 10 and 8 entries"):
        shard_states(x, t[:, :8], None, None, 1, Loss(vocab_size=15), (0, 20))
    assert np.isnan(in_shards(x, t, None, None, "sum", Loss(vocab_size=11), [0, 4, 10], np.array)[0])
    too_many = LABELLED._replace(vocab_size=11)
    assert np.isnan(in_shards(x, t, np.array([10, 10]), None, "none", too_many, [0, 4, 10], np.array)[1]).all()
