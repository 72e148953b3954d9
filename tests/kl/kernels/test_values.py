"""Zeros, infinities, subnormals, cancellation and rounding."""

import numpy as np
import pytest

from acl_cupy._core.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from tests.kl.kernels.kl import assert_close, backward, expected_loss, forward
from tests.memory import assert_same_bits

INF, NAN, ONE = np.inf, np.nan, np.float32(1)


def logs(*probabilities):
    with np.errstate(divide="ignore"):
        return np.log(np.float32(probabilities))


@pytest.mark.parametrize("log_target", [False, True])
def test_a_target_of_zero_contributes_nothing(stream, log_target):
    x, t = logs(0.25, 0.75, 0), logs(0.5, 0.5, 0) if log_target else np.float32([0.5, 0.5, 0])
    assert forward(stream, x, t, None, log_target=log_target) == pytest.approx(0.143841, abs=1e-6)
    assert np.isnan(forward(stream, x, t, None, log_target=log_target, zero_target_is_nan=True))
    of_input, of_target = backward(stream, ONE, x, t, None, log_target=log_target)
    np.testing.assert_allclose(of_input, [-0.5, -0.5, 0], 1e-6)
    np.testing.assert_allclose(of_target, np.multiply([0.846574, 0.297267, 0], 1 if log_target else 2), 2e-6)


def test_a_log_target_too_small_for_any_probability_is_a_target_of_zero(stream):
    x, t = np.float32([-INF, -1, -1]), np.float32([-1e9, np.finfo(FLOAT32).min, -200])
    np.testing.assert_array_equal(forward(stream, x, t, (), log_target=True), [0, 0, 0])
    np.testing.assert_array_equal(backward(stream, ONE, x, t, None, log_target=True), np.zeros((2, 3)))
    np.testing.assert_array_equal(forward(stream, x, t, (), log_target=True, zero_target_is_nan=True), [NAN, 0, 0])


def test_a_target_of_zero_has_no_gradient_even_if_the_loss_was_scaled_to_infinity(stream):
    gradients = backward(stream, np.float32(INF), np.float32([-1] * 3), np.zeros(3, FLOAT32), None)
    assert_same_bits(gradients, np.zeros((2, 3), FLOAT32))


def test_an_impossible_input_costs_infinity(stream):
    assert forward(stream, logs(0, 0.5, 0.5), np.float32([0.5, 0.25, 0.25]), None) == INF


@pytest.mark.parametrize(("is_nan", "at_zero"), [(True, NAN), (False, 0)])
def test_bad_targets_are_not_hidden(stream, is_nan, at_zero):
    x, t = np.float32([-1] * 5), np.float32([-0.25, 0, -0.0, NAN, 0.5])
    loss = forward(stream, x, t, (), zero_target_is_nan=is_nan)
    np.testing.assert_allclose(loss, [NAN, at_zero, at_zero, NAN, 0.153426], 1e-5)
    _, of_target = backward(stream, ONE, x, t, None, zero_target_is_nan=is_nan)
    np.testing.assert_allclose(of_target, [NAN, at_zero, at_zero, NAN, 1.306853], 1e-5)


@pytest.mark.parametrize(("dtype", "tiny"), [(FLOAT32, 1e-40), (BFLOAT16, 1e-39), (FLOAT16, 1e-6)], ids=str)
def test_subnormal_targets_are_kept(stream, dtype, tiny):
    x, t = np.full(3, -100, dtype), np.full(3, tiny, dtype)
    np.testing.assert_allclose(forward(stream, x, t, ()).astype(FLOAT64), expected_loss(x, t, ()), 1e-2)


def test_subnormal_probabilities_of_log_targets_are_kept(stream):
    x, t = np.float32([-100] * 3), np.float32([-92] * 3)
    np.testing.assert_allclose(forward(stream, x, t, (), log_target=True), 8 * np.exp(-92.0), 1e-4)


def test_identical_log_inputs_give_exactly_zero(stream):
    x = np.random.default_rng(0).uniform(-30, 0, (9, 131)).astype(BFLOAT16)
    x[0, :5] = -INF
    for axes in [(), (1,)]:
        assert not forward(stream, x, x, axes, FLOAT32, log_target=True).any()


def test_the_sum_is_divided_before_it_is_rounded(stream):
    x, t = np.full((512, 512), -1, FLOAT16), np.ones((512, 512), FLOAT16)
    assert_same_bits(forward(stream, x, t, None, divisor=512), np.float16(512))


def test_small_terms_survive_beside_a_large_one(stream):
    x = np.full(40000, -1, FLOAT32)
    x[:4] = -(2.0**26)
    total = forward(stream, x, np.zeros_like(x), None, log_target=True)
    assert_same_bits(total, np.float32(2.0**28 + 39996))


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32], ids=str)
def test_an_input_close_to_the_target_loses_only_the_error_of_the_logarithm(stream, dtype):
    t = np.random.default_rng(0).uniform(0.001, 0.4, (9, 131)).astype(dtype)
    x = np.log(t.astype(FLOAT64)).astype(dtype)
    error = abs(forward(stream, x, t, ()).astype(FLOAT64) - expected_loss(x, t, ()))
    own_rounding = abs(expected_loss(x, t, ())) * np.finfo(dtype).eps + np.finfo(dtype).smallest_subnormal
    ulps = 1 if dtype == FLOAT32 else 3
    assert (error <= own_rounding + ulps * 2.0**-23 * abs(t.astype(FLOAT64) * x)).all()


def test_a_float64_result_is_computed_in_float64(stream):
    x, t = np.float32([-1] * 3), np.float32([0.3] * 3)
    assert_close(forward(stream, x, t, None, FLOAT64), expected_loss(x, t, None))


def test_rank_zero(stream):
    assert forward(stream, np.float32(-1), np.float32(0.5), None) == pytest.approx(0.153426, abs=1e-6)


def test_empty_inputs(stream):
    empty, row = np.empty((0, 3), FLOAT32), np.float32([0.5, 0.25, 0.25])
    assert_same_bits(forward(stream, empty, row, None), np.float32(0))
    assert np.isnan(forward(stream, empty, row, None, divisor=0))
    assert_same_bits(forward(stream, empty, row, (0,)), np.zeros(3, FLOAT32))
    assert forward(stream, empty, row, (1,)).shape == (0,)
    assert forward(stream, empty, row, ()).shape == (0, 3)
    of_input, of_target = backward(stream, ONE, empty, row, None, divisor=0)
    assert of_input.shape == (0, 3)
    assert_same_bits(of_target, np.zeros(3, FLOAT32))
