import pytest

import acl_cupy
from tests.processes import run_python

torch = pytest.importorskip("torch")

from examples.distillation import TEMPERATURE, distil, distillation_loss, usable_device  # noqa: E402


def from_log_probabilities(kl_div):
    def loss(student, teacher):
        log_q, p = (student / TEMPERATURE).log_softmax(-1), (teacher / TEMPERATURE).softmax(-1)
        return TEMPERATURE**2 * kl_div(log_q, p, reduction="batchmean")

    return loss


@pytest.mark.parametrize("loss", [distillation_loss, from_log_probabilities(acl_cupy.kl_div)], ids=["logits", "kl_div"])
def test_the_loss_curve_is_that_of_pytorchs_loss(loss):
    curve, agreement = distil(loss, steps=40)
    expected, expected_agreement = distil(from_log_probabilities(torch.nn.functional.kl_div), steps=40)
    assert curve == pytest.approx(expected, rel=1e-4)
    assert agreement == pytest.approx(expected_agreement, abs=0.002)
    assert curve[-1] < curve[0] / 10


@pytest.mark.cuda_tensors
def test_the_example_trains_where_the_library_can_read():
    assert usable_device() == "cuda"
    script = "from examples.distillation import *; assert usable_device() == 'cpu'; distil(distillation_loss, 2)"
    run_python(script, ACL_CUPY_DEVICE="emulator")
