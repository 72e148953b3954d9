"""What planning promises, at sizes that no test could allocate."""

from math import prod

import pytest

from acl_cupy._ops.dense import kl_div, walk
from acl_cupy._ops.plan import array_at
from acl_cupy._ops.types import BFLOAT16, FLOAT32
from tests.properties import for_all

pytestmark = pytest.mark.portable


def tensor(*shape, dtype=FLOAT32, address=256):
    return array_at(address, dtype, shape, tuple(prod(shape[axis + 1 :]) for axis in range(len(shape))))


def summing(multiprocessors, shape, axes):
    kept = [size for axis, size in enumerate(shape) if axes is not None and axis not in axes]
    return kl_div.forward(multiprocessors, tensor(*shape), tensor(*shape), tensor(*kept), axes)


@for_all(lambda st: (st.integers(1, 2**62), st.integers(0, 2**63 - 1)))
def test_division_by_multiplying_is_exact(size, index):
    reciprocal, shift = walk.division_by(size)
    assert reciprocal < 2**64
    for near in (index, max(index // size * size - 1, 0), 2**63 - 1):
        assert 2 * near * reciprocal >> 64 >> shift == near // size


@pytest.mark.parametrize("axes", [None, (0,), (1,)])
@pytest.mark.parametrize("words", [3, 32, 50257, 151936])
def test_the_workspace_is_bounded_by_the_card(axes, words):
    for tokens in (1, 7, 4096, 32768, 2**40):
        for multiprocessors in (4, 132):
            job = summing(multiprocessors, (tokens, words), axes)
            assert job.workspace_bytes <= multiprocessors * 2**15
            assert 0 < job.launches[0].plan.blocks < 2**31


def test_a_full_sum_needs_the_same_workspace_at_any_large_size():
    assert len({summing(132, (tokens, 50257), None).workspace_bytes for tokens in (1, 100, 2**30)}) == 1


@pytest.mark.parametrize("axes", [(), None, (0,), (1,)])
def test_a_small_input_is_one_launch_with_no_workspace(axes):
    job = summing(132, (8, 1000), axes)
    assert (len(job.launches), job.workspace_bytes) == (1, 0)


@pytest.mark.parametrize(
    ("shape", "axes"), [((2, 2**24), (1,)), ((2**24, 2), (1,)), ((2**24, 2), (0,)), ((2, 2**24), (0,))]
)
def test_any_large_sum_fills_the_card(shape, axes):
    assert summing(132, shape, axes).launches[0].plan.blocks >= 132 * walk.FLOAT32_BLOCKS


def test_odd_rows_still_move_in_whole_packs():
    x, row = tensor(64, 50257, dtype=BFLOAT16), tensor(50257, dtype=BFLOAT16)
    for target in (x, row):
        (launch,) = kl_div.forward(132, x, target, tensor(64), (1,)).launches
        assert launch.plan.operands.startswith("Operands<8,")


def test_a_broadcast_target_is_read_once_for_all_the_rows_of_a_visit():
    x, row = tensor(64, 50257, dtype=BFLOAT16), tensor(50257, dtype=BFLOAT16)
    (launch,) = kl_div.backward(132, tensor(), x, row, None, row, None).launches
    assert launch.plan.operands.endswith("Operand<BFloat16, Access::fixed>, Operand<float, Access::fixed>>")


def test_only_a_16_bit_result_takes_the_rough_logarithm():
    half = tensor(64, dtype=BFLOAT16)
    terms = [str(kl_div.forward(4, half, half, out, ()).launches[0].kernel) for out in (half, tensor(64))]
    assert ["Loss<float, false, true>" in term for term in terms] == [True, False]


def test_gradients_share_a_launch_unless_one_is_summed():
    x, row, one = tensor(64, 100), tensor(100), tensor()
    assert len(kl_div.backward(4, one, x, x, x, x, None).launches) == 1
    assert len(kl_div.backward(4, one, x, row, x, row, None).launches) == 2
    assert not kl_div.backward(4, one, x, x, None, None, None).launches


@pytest.mark.parametrize(
    ("x", "t", "out", "axes", "message"),
    [
        ((2, 3), (4,), (), None, r"shapes \(2, 3\) and \(4,\) do not broadcast"),
        ((2, 3), (3,), (3,), (1,), r"out must have shape \(2,\), not \(3,\)"),
        ((2, 3), (3,), (2,), None, r"out must have shape \(\), not \(2,\)"),
        ((2, 3), (3,), (2,), (2,), r"axes \(2,\) are not all axes of shape \(2, 3\)"),
        ((2,) * 9, (2, 1) * 4 + (2,), (), None, "9 axes that cannot be merged"),
        ((2**40, 1), (2**40,), (), None, r"more than 2\*\*60 elements"),
    ],
)
def test_refusals_name_the_cause(x, t, out, axes, message):
    with pytest.raises(ValueError, match=message):
        kl_div.forward(4, tensor(*x), tensor(*t), tensor(*out), axes)


def test_backward_refuses_shapes_that_do_not_fit():
    x = tensor(2, 3)
    with pytest.raises(ValueError, match=r"grad_output must have shape \(2,\)"):
        kl_div.backward(4, tensor(3), x, x, x, None, (1,))
    with pytest.raises(ValueError, match=r"its argument's shape \(2, 3\), not \(3,\)"):
        kl_div.backward(4, tensor(), x, x, tensor(3), None, None)
