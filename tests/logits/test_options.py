"""Labels beside any teacher, weights, scales, caps and each token's terms, together, whole and on shards."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import acl_cupy
from acl_cupy._logits.eager import Loss, backward, forward, merge_states, shard_states
from tests.cards import card
from tests.logits import reference
from tests.logits.kernels.logits import logits

T, UPSTREAM, WANTS = 2, (3, 0.5), (True, True, True)
WEIGHTS = np.array([0.5, -0.0, 2, -0.25], "f2")
DENSE = Loss(ignore_index=-100, softcap=5.0, scale=0.7, target_scale=1.5, reports=True)
TOP_K = DENSE._replace(tail="bucket", target_scale=1.0)


def operands(loss, width, dtype="f4"):
    """Two rows of four tokens. One label is listed by the teacher, one is ignored, and a masked token holds NaN."""
    (x, t), indices = logits((2, 4, width), dtype), None
    labels = np.random.default_rng(0).integers(0, width, (2, 4)).astype("i4")
    if loss.tail:
        t, indices = reference.best(t, 5)
        t, labels[0, 0] = t.astype(dtype), indices[0, 0, 2]
    labels[1, 2], x[:, 1] = -100, np.nan
    return x, t, indices, labels if loss.has_labels else None


def adjusted(raw, scale, cap):
    """The logits, and their derivatives."""
    scaled = np.nan_to_num(raw.astype("f8")) * scale
    return (cap * np.tanh(scaled / cap), scale / np.cosh(scaled / cap) ** 2) if cap else (scaled, scale)


def exact(loss, x, t, indices, labels, reduction, temperature=T):
    """The two results, each token's three terms, and the gradients of the two arguments."""
    x, by_x = adjusted(x, loss.scale, loss.softcap)
    t, by_t = adjusted(t, loss.target_scale, loss.target_softcap)
    weights = WEIGHTS.astype("f8") * (np.ones((2, 4)) if labels is None else labels != -100)
    kept = weights != 0
    if loss.tail:
        terms = [reference.top_k(x, t, indices, loss.tail, temperature, kept, beta=loss.beta)]
    else:
        terms = [reference.from_logits(x, t, temperature, kept, loss.beta)]
    if loss.has_labels:
        terms.append(reference.cross_entropy(x, labels, kept))
    weights /= weights.sum() if reduction == "mean" else 1
    results = [(term.tokens * weights).sum(() if reduction == "none" else None) for term in terms]
    q = np.exp(x / temperature) / np.exp(x / temperature).sum(-1, keepdims=True)
    each = [term.tokens for term in terms] + [-(q * np.log(q)).sum(-1) * kept]
    of_x = sum(factor * term.d_input for factor, term in zip(UPSTREAM, terms, strict=False)) * by_x
    return [*results, *each, of_x * weights[..., None], UPSTREAM[0] * terms[0][2] * by_t * weights[..., None]]


def gradients(loss, x, t, indices, labels, saved, witness, shard=None, upstream=UPSTREAM):
    first, second = (np.array(each, witness.dtype) for each in upstream)
    return backward(first, second, x, t, indices, T, saved, witness, loss, WANTS, shard, labels=labels, mask=WEIGHTS)


def whole(loss, x, t, indices, labels, reduction):
    *results, saved, witness, terms = forward(x, t, indices, WEIGHTS, T, reduction, loss, labels=labels)
    return *results, *terms, *gradients(loss, x, t, indices, labels, saved, witness)


def in_shards(loss, x, t, indices, labels, reduction):
    width = x.shape[-1]
    shards = [
        (x[..., first:end].copy(), t if loss.tail else t[..., first:end].copy(), (first, width))
        for first, end in itertools.pairwise([0, 0, 40, width])
    ]
    saved, passes = None, []
    for _ in range(loss.exchanges):
        found = [shard_states(a, b, indices, WEIGHTS, T, loss, place, saved, labels=labels) for a, b, place in shards]
        states, witnesses = zip(*found, strict=True)
        *results, saved, terms = merge_states(np.stack(states), witnesses[0], T, reduction, loss, saved, mask=WEIGHTS)
        passes.append([*results, *terms])
    values = [next((one for one in both if one is not None), None) for both in zip(*passes, strict=True)]
    parts = [
        gradients(loss, a, b, indices, labels, saved, witness, place)
        for (a, b, place), witness in zip(shards, witnesses, strict=True)
    ]
    of_x, of_t, of_temperature = zip(*parts, strict=True)
    return *values, np.concatenate(of_x, -1), sum(of_t) if loss.tail else np.concatenate(of_t, -1), sum(of_temperature)


@pytest.mark.parametrize(
    ("route", "width", "reduction"), [(whole, 203, "none"), (whole, 9000, "mean"), (in_shards, 203, "mean")]
)
@pytest.mark.parametrize(
    ("loss", "dtype"),
    [
        (DENSE._replace(beta=0.3), "f4"),
        (TOP_K._replace(beta=0.3), "f4"),
        pytest.param(DENSE._replace(softcap=None, target_softcap=4.0), "f8", marks=pytest.mark.slow),
        pytest.param(TOP_K._replace(tail="both"), "f8", marks=pytest.mark.slow),
        pytest.param(TOP_K._replace(ignore_index=None, softcap=None), "f4", marks=pytest.mark.slow),
    ],
)
def test_all_options_together(device, loss, dtype, route, width, reduction):
    given = operands(loss, width, dtype)
    with device.tuned_as(card(132)):
        *found, of_temperature = (each for each in route(loss, *given, reduction) if each is not None)
    rtol = 1e-5 if dtype == "f4" else 1e-11
    for one, wanted in zip(found, exact(loss, *given, reduction), strict=True):
        np.testing.assert_allclose(one, wanted, rtol, rtol * abs(wanted).max() / 10, equal_nan=False)
    hotter, colder = (exact(loss, *given, reduction, T + step)[0].sum() for step in (1e-5, -1e-5))
    np.testing.assert_allclose(of_temperature, UPSTREAM[0] * (hotter - colder) / 2e-5, 1e-4)


def test_a_bad_top_k_index_leaves_the_cross_entropy_its_gradient():
    x, t, indices, labels = operands(TOP_K, 203)
    found = []
    for index in (indices[0, 0, 0], 203):
        indices[0, 0, 0] = index
        divergence, _, saved, witness, _ = forward(x, t, indices, WEIGHTS, T, "sum", TOP_K, labels=labels)
        assert np.isnan(divergence) == (index == 203)
        found.append(gradients(TOP_K, x, t, indices, labels, saved, witness, upstream=(0, 1)))
    for good, bad in zip(*found, strict=True):
        np.testing.assert_allclose(bad, good, 1e-6, equal_nan=False)


def test_the_entropy_passes_over_absent_entries():
    x = np.array([[0, -np.inf, 0, -3e38], [7, -np.inf, -np.inf, -np.inf], [1e30] * 4], "f4")
    loss = DENSE._replace(beta=0.3, softcap=None)
    terms = forward(x, np.zeros_like(x), None, None, T, "sum", loss, labels=np.zeros(3, int))[-1]
    np.testing.assert_allclose(terms.entropy, np.log([2, 1, 4]), 1e-6)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, "f2", "f4", "f8"])
def test_a_floating_point_mask_weighs_its_tokens(dtype):
    x, t = logits((3, 50))
    each, x[1] = acl_cupy.kl_div_from_logits(x, t, "none"), np.nan

    def mean(*weights):
        return acl_cupy.kl_div_from_logits(x, t, mask=np.array(weights, dtype))

    np.testing.assert_allclose(mean(0.125, -0.0, 0.25), (each[0] + 2 * each[2]) / 3, 1e-6)
    assert mean(0, 0, -0.0) == 0
    assert np.isinf(mean(1, 0, -1))


@pytest.mark.parametrize("option", ["target_scale", "target_softcap"])
def test_a_top_k_teacher_cannot_be_adjusted(option):
    x, t, indices, labels = operands(TOP_K, 203)
    with pytest.raises(ValueError, match=f"{option} must be .* with a top-k teacher"):
        forward(x, t, indices, None, T, "sum", TOP_K._replace(**{option: 2.0}), labels=labels)


def test_weights_reach_pytorch_s_gradients_and_its_formulas():
    torch = pytest.importorskip("torch")
    x, t = (torch.tensor(each) for each in logits((4, 50)))
    x, weights = x.requires_grad_(), torch.tensor(WEIGHTS, dtype=torch.float32, requires_grad=True)
    each = (t.softmax(-1) * (t.log_softmax(-1) - x.log_softmax(-1))).sum(-1)
    found = []
    for loss in (acl_cupy.kl_div_from_logits(x, t, mask=weights), (each * weights).sum() / weights.sum()):
        (first,) = torch.autograd.grad(loss, x, create_graph=True)
        found.append([loss, first, *torch.autograd.grad(first.square().sum(), x)])
    torch.testing.assert_close(*found)
    acl_cupy.kl_div_from_logits(x, t, mask=weights).backward()
    assert weights.grad is None

    def cancelled(student):
        return acl_cupy.kl_div_from_logits(student, t, mask=torch.tensor([1.0, 0, -1, 0]))

    assert not torch.stack(torch.func.jvp(cancelled, (x.detach(),), (t,))).isfinite().any()
