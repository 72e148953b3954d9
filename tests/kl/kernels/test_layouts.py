"""Every way of walking the operands gives the sums and gradients that NumPy does."""

import numpy as np
import pytest

from acl_cupy._core.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from acl_cupy._core.walk.packing import WalkTuning
from tests.cards import card
from tests.kl.kernels.kl import (
    View,
    assert_close,
    backward,
    expected_gradients,
    expected_loss,
    forward,
    reduced_shape,
    sample,
)
from tests.memory import assert_same_bits
from tests.properties import for_all

TUNING = WalkTuning()
TURN = TUNING.most_waves * TUNING.float32_blocks * TUNING.threads  # the largest grid's threads, per multiprocessor


def check_forward(stream, x, t, axes, dtype=None, out_layout=None, **options):
    hosts = [operand.values if isinstance(operand, View) else operand for operand in (x, t)]
    assert_close(forward(stream, x, t, axes, dtype, out_layout, **options), expected_loss(*hosts, axes, **options))


def check_backward(stream, x, t, axes, wanted=(True, True), out_layouts=({}, {}), **options):
    hosts = [operand.values if isinstance(operand, View) else operand for operand in (x, t)]
    grad = np.random.default_rng(1).uniform(1, 2, reduced_shape(*hosts, axes)).astype(FLOAT32)
    actual = backward(stream, grad, x, t, axes, wanted, out_layouts, **options)
    for is_wanted, gradient, expected in zip(
        wanted, actual, expected_gradients(grad, *hosts, axes, **options), strict=True
    ):
        if is_wanted:
            assert_close(gradient, expected)


# In float32: a pack, the shortest peeled row, a warp's visits, a block's, the most for one block, and a grid's.
@pytest.mark.parametrize("edge", [4, 64, 512, 4096, 4 * 4096, 2 * TUNING.float32_blocks * 4096])
@pytest.mark.parametrize("axes", [(), None])
def test_lengths_around_each_boundary(stream, edge, axes):
    stream.card = card(2)
    for n in (edge - 1, edge, edge + 1, edge + 4):
        check_forward(stream, *sample(n), axes)


@pytest.mark.parametrize("axes", [(), None, (1,)])
@pytest.mark.parametrize("entries", [67, 68, 69])
def test_every_alignment(stream, entries, axes):
    x, t = sample((5, entries))
    for x_offset in range(4):
        for t_offset in (x_offset, 3 - x_offset):
            views = View(stream, x, offset=x_offset), View(stream, t, offset=t_offset)
            check_forward(stream, *views, axes, out_layout={"offset": x_offset})


@pytest.mark.parametrize("axes", [(0,), (1,)])
@pytest.mark.parametrize(
    "shape",
    [(1031, 2), (257, 10), (65, 33), (33, 128), (9, 513), (3, 2052), (2, 20011), (9001, 3), (700, 68), (2, 1028)],
    ids=str,
)
def test_rows_and_columns_of_every_proportion(stream, shape, axes):
    check_forward(stream, *sample(shape), axes, divisor=3)


def test_more_splits_than_a_team_has_members(stream):
    stream.card = card(132)
    check_forward(stream, *sample((1500, 33)), (0,))


def test_split_groups_finish_apart(stream):
    """Several warps of a block write partial sums, and each group of blocks has its own ticket."""
    stream.card = card(32)
    x, t = sample((128, 1500))
    check_forward(stream, x, View(stream, t, order=[1, 0]), (1,))


def test_blocks_take_several_turns(stream):
    stream.card = card(1)
    check_forward(stream, *sample((TURN + 300, 2)), (1,))
    check_forward(stream, *sample((65, TURN // 2 + 301)), (0,))  # teams that span warps
    x, t = sample(TURN * 8 + 300)
    check_forward(stream, View(stream, x, steps=[-1]), t, ())


@pytest.mark.parametrize("entries", [8400, 8401])
@pytest.mark.parametrize("axes", [(), None, (2,)])
def test_a_target_broadcast_over_long_rows(stream, entries, axes):
    check_forward(stream, *sample((2, 3, entries), target_shape=(entries,)), axes)


@pytest.mark.parametrize("axes", [(), None, (0,), (1,)])
def test_operands_transposed_to_each_other(stream, axes):
    x, t = sample((37, 300))
    check_forward(stream, x, View(stream, t, order=[1, 0]), axes)


def test_eight_axes_that_do_not_merge(stream):
    x, t = sample((2, 2, 2, 2, 2, 2, 2, 150), target_shape=(2, 1, 2, 1, 2, 1, 2, 150))
    for axes in [(), None, (0, 3, 7), (1, 2)]:
        check_forward(stream, View(stream, x), View(stream, t, order=[7, 0, 1, 2, 3, 4, 5, 6]), axes)


def test_more_axes_that_do(stream):
    check_forward(stream, *sample((2,) * 12), (0, 1, 2, 3))


@pytest.mark.parametrize(
    ("x_type", "t_type", "out_type", "log_target"),
    [
        (FLOAT16, FLOAT16, FLOAT16, False),
        (BFLOAT16, BFLOAT16, FLOAT32, True),
        (BFLOAT16, FLOAT32, BFLOAT16, False),
        (FLOAT64, FLOAT16, FLOAT64, True),
    ],
    ids=str,
)
def test_mixed_types(stream, x_type, t_type, out_type, log_target):
    x, t = sample((9, 131), x_type, target_type=t_type, log_target=log_target)
    for axes in [(), (1,)]:
        check_forward(stream, x, t, axes, out_type, log_target=log_target)


@pytest.mark.parametrize("wanted", [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("axes", [None, (1,)])
def test_gradients_of_odd_rows(stream, wanted, axes):
    check_backward(stream, *sample((7, 1031)), axes, wanted, divisor=7)


@pytest.mark.parametrize(("dtype", "log_target"), [(BFLOAT16, False), (FLOAT64, True)], ids=str)
def test_gradients_in_other_types(stream, dtype, log_target):
    x, t = sample((5, 131), dtype, log_target=log_target)
    check_backward(stream, x, t, (1,), out_layouts=({}, {"offset": 1}), log_target=log_target)


@pytest.mark.parametrize(
    ("x_shape", "t_shape"), [((300, 132), (132,)), ((3000, 3), (3,)), ((3, 1), (3, 20001)), ((70, 1), (1, 3))], ids=str
)
def test_the_gradient_of_a_broadcast_argument_is_summed(stream, x_shape, t_shape):
    check_backward(stream, *sample(x_shape, target_shape=t_shape), None, divisor=5)


def test_both_gradients_share_one_workspace(stream):
    check_backward(stream, *sample((2, 1, 3000), target_shape=(1, 40, 1)), None)


@pytest.mark.parametrize(("shape", "axes"), [((40003,), None), ((3, 20011), (1,)), ((9001, 5), (0,))])
def test_the_bits_repeat(stream, shape, axes):
    x, t = (View(stream, operand) for operand in sample(shape, FLOAT64))
    assert_same_bits(forward(stream, x, t, axes), forward(stream, x, t, axes))


def problems(draw, st):
    shape = draw(st.lists(st.integers(1, 5), max_size=4))
    if shape:
        shape[draw(st.integers(0, len(shape) - 1))] = draw(st.sampled_from([1, 7, 33, 130]))
    shapes = [tuple(draw(st.sampled_from([n, n, n, 1])) for n in shape) for _ in "xt"]
    axes = tuple(axis for axis in range(len(shape)) if draw(st.booleans()))
    return *sample(shapes[0], target_shape=shapes[1]), axes


def layouts(rank):
    st = pytest.importorskip("hypothesis.strategies")
    # Steps other than 1 are never packed, so that all examples share a few kernels.
    steps = st.lists(st.sampled_from([-3, -2, 2, 3]), min_size=rank, max_size=rank)
    return st.fixed_dictionaries({"order": st.permutations(range(rank)), "steps": steps, "offset": st.integers(0, 3)})


@for_all(lambda st: (st.composite(problems)(st), st.data()), examples=60)
def test_any_strides_give_the_same_loss(stream, problem, data):
    x, t, axes = problem
    views = [View(stream, operand, **data.draw(layouts(operand.ndim))) for operand in (x, t)]
    check_forward(stream, *views, axes, out_layout=data.draw(layouts(x.ndim - len(axes))))


@for_all(lambda st: (st.composite(problems)(st), st.data()), examples=60)
def test_any_strides_give_the_same_gradients(stream, problem, data):
    x, t, axes = problem
    views = [View(stream, operand, **data.draw(layouts(operand.ndim))) for operand in (x, t)]
    check_backward(stream, *views, axes, out_layouts=[data.draw(layouts(x.ndim)) for _ in "xt"])


@pytest.mark.parametrize("axes", [(), None, (0,), (1,)])
def test_views_give_the_bits_of_contiguous_copies(stream, axes):
    """A log target of 0 makes each term `-x`, so that whole numbers sum exactly in any order."""
    x = -np.random.default_rng(0).integers(1, 99, (36, 68)).astype(FLOAT32)
    t = np.zeros_like(x)
    expected = forward(stream, x, t, axes, log_target=True)
    assert_same_bits(expected, -x.sum(axes))
    for layout in [{"steps": [-1, -1]}, {"order": [1, 0]}, {"steps": [2, 1]}]:
        views = View(stream, x, **layout), View(stream, t, **layout)
        assert_same_bits(forward(stream, *views, axes, log_target=True), expected)
