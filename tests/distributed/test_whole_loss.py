"""`distillation_loss` on four ranks, beside one process's result in float64."""

import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.portable

import torch.distributed as dist  # noqa: E402

import acl_cupy  # noqa: E402
from acl_cupy.torch import distillation_loss  # noqa: E402
from tests.logits.whole_losses import EVERYTHING, call_of, expected, found, name_of, pairwise, reference  # noqa: E402

from .test_shards import assert_agree, own_entries, spread  # noqa: E402

DENSE = EVERYTHING | {"teacher": "logits"}
LAYOUTS = [(None,), (0,), (1,), (2,), (1, 2)]


def prepared(is_compiled):
    torch.compiler.reset()
    return torch.compile(distillation_loss, fullgraph=True, backend="aot_eager") if is_compiled else distillation_loss


def check_dtensors(choice, layouts, is_compiled=False):
    call = call_of(choice)
    for axes in layouts:
        own = call | {"input": spread(call["input"], axes)}
        if choice["teacher"] == "logits":
            own["target"] = spread(call["target"], axes)
        if "mask" in call:
            own["mask"] = spread(call["mask"], [None if axis == 2 else axis for axis in axes])
        assert_agree(found(own, prepared(is_compiled)), expected(call))


def check_group(choice, is_compiled=False):
    call = call_of(choice)
    own = call | {"input": own_entries(call["input"]).detach().requires_grad_(), "group": dist.group.WORLD}
    if choice["teacher"] == "logits":
        own["target"] = own_entries(call["target"])
    whole = [own_entries(each) if each.ndim == 3 else each for each in expected(call)]
    assert_agree(found(own, prepared(is_compiled)), whole)


@pytest.mark.parametrize("choice", pairwise()[::3], ids=name_of)
def test_options(ranks, choice):
    ranks.run(check_dtensors, choice, [(1,), (2,)])
    ranks.run(check_group, choice)


@pytest.mark.parametrize("choice", [DENSE, EVERYTHING], ids=["logits", "top-k"])
def test_every_layout(ranks, choice):
    ranks.run(check_dtensors, choice, LAYOUTS)
    ranks.run(check_group, choice)


def test_compiled(ranks):
    ranks.run(check_dtensors, DENSE, [(1,)], True)
    ranks.run(check_group, EVERYTHING, True)


def check_weights():
    call = call_of(DENSE)
    x, t, mask = call["input"].detach(), call["target"].detach(), call["mask"]
    for axes in LAYOUTS[2:]:
        ours = acl_cupy.kl_div_from_logits(spread(x, axes), t, mask=mask)
        assert_agree([ours], [reference(x, t, mask=mask)[0]])
    with pytest.raises(ValueError, match="group must be None with DTensors"):
        distillation_loss(spread(x, [2]), t, group=dist.group.WORLD)


def test_the_parts_divide_by_the_weights_of_all_ranks(ranks):
    ranks.run(check_weights)
