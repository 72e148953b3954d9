import numpy as np
import pytest

import acl_cupy
from tests.libraries import BFLOAT16, library_fixture
from tests.logits.reference import from_logits

library = library_fixture()


def test_half_precision_logits_are_normalised_wide(library):
    x, t = np.array([0, 1], BFLOAT16), np.array([0, 1.03125], BFLOAT16)
    result = library.get(acl_cupy.kl_div_from_logits(library.put(x), library.put(t)))
    assert (result.shape, result.dtype) == ((), np.float32)
    assert result == pytest.approx(9.5e-5, abs=1e-6)
    assert result == pytest.approx(from_logits(x, t).tokens, rel=1e-5)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_shifted_and_masked_tokens(library, dtype):
    rng = np.random.default_rng(4)
    x, t = rng.standard_normal((2, 3, 8, 101)).astype(dtype)
    t[..., 20:] = -np.inf
    mask = rng.random((3, 8)) < 0.6
    expected = from_logits(x[:, :-1], t[:, 1:], 2.5, mask[:, 1:]).tokens
    x, t, live = library.put(x)[:, :-1], library.put(t)[:, 1:], library.put(mask)[:, 1:]
    for reduction, value in (("none", expected), ("sum", expected.sum()), ("mean", expected.sum() / mask[:, 1:].sum())):
        result = library.get(acl_cupy.kl_div_from_logits(x, t, reduction, temperature=np.float32(2.5), mask=live))
        assert (result.shape, result.dtype) == (value.shape, dtype)
        np.testing.assert_allclose(result, value, 100 * np.finfo(dtype).eps)


def test_the_mean_of_no_tokens_is_zero(library):
    x = library.put(np.full((4, 5), np.nan, "f4"))
    assert library.get(acl_cupy.kl_div_from_logits(x, x, mask=library.put([False] * 4))) == 0
    assert library.get(acl_cupy.kl_div_from_logits(x[:0], x[0])) == 0
    assert library.get(acl_cupy.kl_div_from_logits(x[:0], x[0], "none")).shape == (0,)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"reduction": "batchmean"}, ValueError, "reduction must be one of 'none', 'mean', 'sum', but is 'batchmean'"),
        *(({"temperature": bad}, ValueError, "temperature must be positive") for bad in (0, -1, np.nan, np.inf)),
        *(({"temperature": np.float16(bad)}, ValueError, "temperature must be positive") for bad in (0, "inf")),
        ({"temperature": 10**400}, ValueError, "temperature must be positive"),
        ({"temperature": "2"}, TypeError, "temperature must be a"),
        ({"temperature": np.ones((), "c8")}, TypeError, "temperature must be a real number"),
        ({"temperature": np.ones(1)}, ValueError, r"temperature must be a number or an array of rank 0.*\(1,\)"),
        ({"vocab_size": 4}, ValueError, "vocab_size is 4, but the last axis of input has 3 entries"),
        ({"vocab_size": 3, "target": np.ones((2, 2))}, ValueError, "the last axis of target has 2 entries"),
        ({"vocab_size": 0}, ValueError, "vocab_size must be at least 1"),
        ({"vocab_size": 2.0}, TypeError, "vocab_size must be an integer"),
        ({"mask": np.ones(2, "c8")}, TypeError, "mask must hold booleans, integers or real weights.*complex64"),
        ({"mask": [True, True]}, TypeError, "mask must be a .* list"),
        ({"mask": np.ones(3, "?")}, ValueError, r"mask must have one value per token, in the shape \(2,\), .* \(3,\)"),
        ({"mask": np.ones((2, 3), "?")}, ValueError, "mask must have one value per token"),
        ({"target": np.ones((2, 1))}, ValueError, r"must have one last axis.* \(2, 3\) and \(2, 1\)"),
        ({"target": np.ones(())}, ValueError, "must have one last axis"),
        ({"input": np.ones(0), "target": np.ones(0)}, ValueError, "not an empty one"),
        ({"target": np.ones((3, 3))}, ValueError, "input and target must broadcast"),
        ({"input": np.ones(3, "i4")}, TypeError, "input must hold .*int32"),
    ],
)
def test_bad_arguments_are_named(library, options, error, message):
    arguments = {"input": np.ones((2, 3)), "target": np.ones((2, 3))} | options
    arguments = {k: library.put(v) if isinstance(v, np.ndarray) else v for k, v in arguments.items()}
    with pytest.raises(error, match=message):
        acl_cupy.kl_div_from_logits(**arguments)
