"""What the programs promise, at sizes that no test could allocate."""

from types import SimpleNamespace

import pytest

from acl_cupy._core.device import Card
from acl_cupy._core.specs import Spec, row_major_strides
from acl_cupy._core.types import BFLOAT16, FLOAT32
from acl_cupy._core.walk import schedule as walk
from acl_cupy._core.walk.packing import WalkTuning
from acl_cupy._kl import kernels as kl_div
from tests.properties import for_all

pytestmark = pytest.mark.portable


def tensor(*shape, dtype=FLOAT32):
    return Spec(dtype, shape, row_major_strides(shape))


def recorded(program):
    launches = [SimpleNamespace(kernel=str(step.kernel), blocks=step.blocks) for step in program.steps]
    return SimpleNamespace(workspace_bytes=program.workspace_bytes, launches=launches)


def forward(multiprocessors, x, t, out, axes, *tunings):
    return recorded(kl_div.loss_program(Card(multiprocessors, 90, tunings), x, t, out, kl_div.Formula(axes)))


def backward(multiprocessors, grad, x, t, by_x, by_t, axes):
    return recorded(kl_div.gradients_program(Card(multiprocessors, 90), x, t, grad, (by_x, by_t), kl_div.Formula(axes)))


def summing(multiprocessors, shape, axes):
    kept = [size for axis, size in enumerate(shape) if axes is not None and axis not in axes]
    return forward(multiprocessors, tensor(*shape), tensor(*shape), tensor(*kept), axes)


@for_all(lambda st: (st.integers(1, 2**62), st.integers(0, 2**63 - 1)))
def test_division_by_multiplying_is_exact(size, index):
    reciprocal, shift = walk.division_by(size)
    assert reciprocal < 2**64
    for near in (index, max(index // size * size - 1, 0), 2**63 - 1):
        assert 2 * near * reciprocal >> 64 >> shift == near // size


@pytest.mark.parametrize("axes", [None, (0,), (1,)])
@pytest.mark.parametrize("entries", [3, 32, 50257, 151936])
def test_the_workspace_is_bounded_by_the_card(axes, entries):
    for tokens in (1, 7, 4096, 32768, 2**40):
        for multiprocessors in (4, 132):
            job = summing(multiprocessors, (tokens, entries), axes)
            assert job.workspace_bytes <= multiprocessors * 2**15
            assert 0 < job.launches[0].blocks < 2**31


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
    assert summing(132, shape, axes).launches[0].blocks >= 132 * WalkTuning().float32_blocks


def test_an_imposed_tuning_takes_effect():
    x = tensor(2**24)
    (launch,) = forward(132, x, x, tensor(), None, WalkTuning(float32_blocks=2, held_words=18)).launches
    assert (launch.blocks, "Visitor<4, 2," in launch.kernel) == (2 * 132, True)


def test_a_pack_is_loaded_even_if_it_outgrows_the_registers_allowed():
    x = tensor(2**20)
    (launch,) = forward(132, x, x, x, (), WalkTuning(held_words=4)).launches
    assert "Visitor<4, 1," in launch.kernel


def test_odd_rows_still_move_in_whole_packs():
    x, row = tensor(64, 50257, dtype=BFLOAT16), tensor(50257, dtype=BFLOAT16)
    for target in (x, row):
        (launch,) = forward(132, x, target, tensor(64), (1,)).launches
        assert "Visitor<8," in launch.kernel


def test_a_broadcast_target_is_read_once_for_all_the_rows_of_a_visit():
    x, row = tensor(64, 50257, dtype=BFLOAT16), tensor(50257, dtype=BFLOAT16)
    (launch,) = backward(132, tensor(), x, row, None, row, None).launches
    assert "Accessor<BFloat16, Access::fixed>, Accessor<float, Access::fixed>>" in launch.kernel


def test_only_a_16_bit_result_takes_the_rough_logarithm():
    half = tensor(64, dtype=BFLOAT16)
    terms = [str(forward(4, half, half, out, ()).launches[0].kernel) for out in (half, tensor(64))]
    assert ["Loss<float, false, true>" in term for term in terms] == [True, False]


def test_gradients_share_a_launch_unless_one_is_summed():
    x, row, one = tensor(64, 100), tensor(100), tensor()
    assert len(backward(4, one, x, x, x, x, None).launches) == 1
    assert len(backward(4, one, x, row, x, row, None).launches) == 2
    assert not backward(4, one, x, x, None, None, None).launches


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
        forward(4, tensor(*x), tensor(*t), tensor(*out), axes)


def test_backward_refuses_shapes_that_do_not_fit():
    x = tensor(2, 3)
    with pytest.raises(ValueError, match=r"grad_output must have shape \(2,\)"):
        backward(4, tensor(3), x, x, x, None, (1,))
    with pytest.raises(ValueError, match=r"its argument's shape \(2, 3\), not \(3,\)"):
        backward(4, tensor(), x, x, tensor(3), None, None)
