import numpy as np
import pytest

import acl_cupy
from tests.libraries import BFLOAT16, library_fixture
from tests.memory import assert_same_bits, require_free_memory

library = library_fixture()

NAN, INF = np.nan, np.inf


@pytest.fixture
def kl_div(library):
    def call(x, t, *arguments, dtype="f4", **options):
        x, t = library.put(np.asarray(x, dtype)), library.put(np.asarray(t, dtype))
        return library.get(acl_cupy.kl_div(x, t, *arguments, **options))

    return call


@pytest.fixture
def gradients(library):
    def call(grad, x, t, *arguments, **options):
        grad = library.put(np.float32(grad)) if np.ndim(grad) else grad
        x, t = library.put(np.float32(x)), library.put(np.float32(t))
        return [library.get(part) for part in acl_cupy.kl_div_backward(grad, x, t, *arguments, **options)]

    return call


def log(values):
    with np.errstate(divide="ignore"):
        return np.log(values)


def test_subnormal_targets_are_not_flushed(kl_div):
    t = float(np.float32(1e-40))
    assert kl_div(-100, t) == pytest.approx(t * (np.log(t) + 100), rel=1e-4, abs=0)


def test_zero_times_infinity_is_zero(kl_div, gradients):
    x, t = log([0.25, 0.75, 0]), [0.5, 0.5, 0]
    for target, log_target in ((t, False), (log(t), True)):
        assert kl_div(x, target, "sum", log_target) == pytest.approx(0.143841, abs=1e-6)
        assert [part[2] for part in gradients(1, x, target, "sum", log_target)] == [0, 0]
    assert kl_div(x, [0.5, 0.25, 0.25], "sum") == INF


def test_bad_targets_are_not_hidden(kl_div):
    t = [-0.25, 0, 0.5]
    np.testing.assert_allclose(kl_div(-1, t, "none"), [NAN, 0, 0.153426], atol=1e-6)
    np.testing.assert_allclose(kl_div(-1, t, "none", zero_target="nan"), [NAN, NAN, 0.153426], atol=1e-6)


@pytest.mark.parametrize("log_target", [False, True])
@pytest.mark.parametrize("zero_target", ["zero", "nan"])
def test_a_term_that_the_caller_dropped_has_no_gradient(gradients, log_target, zero_target):
    x, t = [[-1, -1, -1], [NAN, -INF, -1]], [[1, 1, 1], [0.5, 0, NAN]]
    for grad, options in (([[1] * 3, [0] * 3], {"reduction": "none"}), ([1, 0], {"reduction": "sum", "axis": 1})):
        for gradient in gradients(grad, x, t, log_target=log_target, zero_target=zero_target, **options):
            assert gradient[0].all()
            assert gradient[1].tolist() == [0, 0, 0]
    by_input, _ = gradients([1, 0], x[0], t, "sum", log_target, axis=1, zero_target=zero_target)
    np.testing.assert_allclose(by_input, [-np.e if log_target else -1] * 3, 1e-6)


@pytest.mark.parametrize("log_target", [0, 1, np.int8(1)])
def test_log_target_may_be_an_integer(kl_div, log_target):
    assert kl_div(-1, 1, "sum", log_target) == pytest.approx(2 * np.e if log_target else 1)


def test_half_precision_is_divided_before_it_is_rounded(kl_div):
    ones = np.ones((512, 512))
    assert_same_bits(kl_div(-ones, ones, "batchmean", dtype="f2"), np.float16(512))


def test_a_log_target_has_a_gradient(gradients):
    by_input, by_target = gradients(1, log([0.25, 0.75]), log([0.5, 0.5]), "sum", True)
    np.testing.assert_allclose(by_input, [-0.5, -0.5], atol=1e-6)
    np.testing.assert_allclose(by_target, [0.846574, 0.297267], atol=1e-6)


def test_identical_log_inputs_give_exactly_zero(kl_div):
    x = -np.random.default_rng(0).exponential(4, 1000)
    assert kl_div(x, x, "sum", True) == 0


@pytest.mark.gpu
def test_billions_of_elements(request):
    cupy = pytest.importorskip("cupy")
    request.addfinalizer(cupy.get_default_memory_pool().free_all_blocks)
    shape = 32_768, 151_936
    require_free_memory(4.5 * shape[0] * shape[1])
    x, t = cupy.full(shape, -1, "f2"), cupy.ones(shape, "f2")
    x[-1, -1] = -4096
    assert float(acl_cupy.kl_div(x, t, "sum", dtype="f8")) == x.size + 4095
    x[-1, -1] = 0
    divergences = acl_cupy.kl_div_from_logits(x, t, "none").get()
    assert not divergences[:-1].any()
    assert divergences[-1] == pytest.approx(np.log1p((np.e - 1) / shape[1]) - 1 / shape[1], abs=1e-6)


@pytest.mark.parametrize(
    ("reduction", "axis", "divisor"),
    [
        ("none", None, 1),
        ("mean", None, 60),
        ("batchmean", None, 4),  # the input's own first axis, before broadcasting
        ("sum", -1, 1),
        ("mean", (0, 2), 15),
        ("batchmean", [np.int64(1)], 4),
        ("sum", (), 1),
    ],
)
def test_reductions_of_broadcast_operands(kl_div, gradients, reduction, axis, divisor):
    rng = np.random.default_rng(2)
    x, t = -rng.uniform(1, 3, (4, 5)), rng.uniform(0.5, 1, (3, 1, 5))
    axes = () if reduction == "none" else tuple(axis) if isinstance(axis, list) else axis
    expected = (t * (np.log(t) - x)).sum(axes) / divisor
    result = kl_div(x, t, reduction, axis=axis)
    assert (result.shape, result.dtype) == (expected.shape, np.float32)
    np.testing.assert_allclose(result, expected, 1e-5)

    grad = rng.uniform(1, 2, expected.shape)
    weights = np.broadcast_to(np.expand_dims(grad, () if axes is None else axes) / divisor, (3, 4, 5))
    by_input, by_target = gradients(grad if grad.ndim else float(grad), x, t, reduction, axis=axis)
    np.testing.assert_allclose(by_input, (-t * weights).sum(0), 1e-5)
    np.testing.assert_allclose(by_target, ((np.log(t) + 1 - x) * weights).sum(1, keepdims=True), 1e-5)


def test_empty_operands(kl_div, gradients):
    empty = np.ones((0, 3))
    assert kl_div(empty, empty, "sum") == 0
    assert np.isnan(kl_div(empty, empty))
    assert kl_div(empty, empty, "none").shape == (0, 3)
    assert_same_bits(gradients(1, empty, np.ones(3))[1], np.zeros(3, "f4"))


def test_the_results_type(library):
    half, single = library.put(np.ones(3, BFLOAT16)), library.put(np.ones(3, "f4"))
    assert library.get(acl_cupy.kl_div(half, half)).dtype == BFLOAT16
    assert library.get(acl_cupy.kl_div(half, single)).dtype == np.float32
    assert library.get(acl_cupy.kl_div(half, half, dtype=single.dtype)).dtype == np.float32
    assert [library.get(part).dtype for part in acl_cupy.kl_div_backward(2, half, single)] == [BFLOAT16, np.float32]


def test_inputs_are_not_modified(library):
    host = np.random.default_rng(3).uniform(0.1, 1, (2, 4, 6)).astype("f4")
    both = library.put(host)
    acl_cupy.kl_div(*both, "none")
    acl_cupy.kl_div_backward(both[0], *both, "none")
    acl_cupy.kl_div_from_logits(*both)
    assert_same_bits(library.get(both), host)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"reduction": "avg"}, ValueError, "reduction must be one of 'none', 'mean', 'sum', 'batchmean', but is 'avg'"),
        ({"reduction": 1}, ValueError, "reduction must be one of"),
        ({"zero_target": None}, ValueError, "zero_target must be one of"),
        ({"log_target": "no"}, TypeError, "log_target must be True or False"),
        ({"log_target": 2}, TypeError, "log_target must be True or False"),
        ({"axis": 2}, ValueError, r"axis must name distinct axes of the shape \(2, 3\), but is \(2,\)"),
        ({"axis": (1, -1)}, ValueError, "axis must name distinct axes"),
        ({"axis": 0.0}, TypeError, "axis must be an integer"),
        ({"axis": 0, "reduction": "none"}, ValueError, "axis must be None"),
        ({"dtype": "i4"}, TypeError, "dtype must be .*float64, but is 'i4'"),
        ({"dtype": "no such type"}, TypeError, "dtype must be"),
        ({"target": np.ones(2)}, ValueError, r"input and target must broadcast, but have shapes \(2, 3\) and \(2,\)"),
        ({"target": np.ones(3, "i4")}, TypeError, "target must hold .*int32"),
        ({"input": np.ones(3, "c8")}, TypeError, "input must hold .*complex64"),
        ({"target": [1, 1, 1]}, TypeError, "target must be a .* list"),
    ],
)
def test_bad_arguments_are_named(library, options, error, message):
    arguments = {"input": np.ones((2, 3)), "target": np.ones((2, 3))} | options
    with pytest.raises(error, match=message):
        acl_cupy.kl_div(**{k: library.put(v) if isinstance(v, np.ndarray) else v for k, v in arguments.items()})


def test_a_bad_grad_output_is_named(library, gradients):
    with pytest.raises(ValueError, match=r"grad_output must have shape \(2,\), not \(3,\)"):
        gradients(np.ones(3), np.ones((2, 3)), np.ones(3), "sum", axis=1)
    with pytest.raises(TypeError, match="grad_output must be"):
        gradients(None, np.ones(3), np.ones(3))


def test_a_smaller_call_works_after_memory_runs_out(library):
    one = library.put(np.ones(1, "f4"))
    spread = getattr(library, "module", np).broadcast_to
    for side in (2**22, 2**40):
        with pytest.raises(MemoryError):
            acl_cupy.kl_div(spread(one, (side, 1)), spread(one, (side,)), "none")
    with pytest.raises(MemoryError):
        acl_cupy.kl_div_from_logits(spread(one, (2**22, 1, 2)), spread(one, (2**22, 2)), "none")
    assert library.get(acl_cupy.kl_div(one, one)) == -1
