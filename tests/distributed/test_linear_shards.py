"""The options of `linear_distillation_loss` on four ranks, beside one process's result in float64."""

import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.portable

import torch.distributed as dist  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402

from acl_cupy.torch import linear_distillation_loss  # noqa: E402
from tests.logits.linear_losses import from_whole_logits, linear_call, outcome  # noqa: E402

from .test_shards import assert_agree, mesh_of, own_entries, spread  # noqa: E402

HEADS = "weight", "bias", "target_weight", "target_bias"


def padded_alike(teacher, reduction):
    call = linear_call(teacher, reduction=reduction)
    return call | {name: torch.cat([call[name], call[name][:1]]).detach() for name in HEADS[2:] if name in call}


def prepared(is_compiled):
    torch.compiler.reset()
    function = linear_distillation_loss
    return torch.compile(function, fullgraph=True, backend="aot_eager") if is_compiled else function


def check_dtensors(teacher, reduction, is_compiled=False):
    """One dimension of the mesh splits the tokens, and the other the vocabulary."""
    call = padded_alike(teacher, reduction)
    own = call | {name: spread(call[name], [None, 0]) for name in HEADS if name in call}
    own |= {name: spread(call[name], [1, None]) for name in ("hidden", "mask")}
    if teacher != "bucket":
        own["target_hidden"] = spread(call["target_hidden"], [1, 2 if teacher == "logits" else None])
    assert_agree(outcome(own, prepared(is_compiled)), outcome(call, from_whole_logits))


def own_rows(tensor):
    return own_entries(tensor.detach().movedim(0, -1)).movedim(-1, 0).requires_grad_()


def check_group(teacher, reduction, is_compiled=False):
    call = padded_alike(teacher, reduction)
    own = call | {name: own_rows(call[name]) for name in HEADS if name in call} | {"group": dist.group.WORLD}
    if teacher == "logits":
        own |= {"target_hidden": own_entries(call["target_hidden"]), "chunk_tokens": None}
    *whole, by_weight, by_bias, by_temperature = outcome(call, from_whole_logits)
    assert_agree(outcome(own, prepared(is_compiled)), [*whole, own_rows(by_weight), own_rows(by_bias), by_temperature])


@pytest.mark.parametrize("check", [check_dtensors, check_group])
@pytest.mark.parametrize(("teacher", "reduction"), [("hidden", "none"), ("logits", "sum"), ("bucket", "mean")])
def test_every_option_on_shards(ranks, check, teacher, reduction):
    ranks.run(check, teacher, reduction)


@pytest.mark.slow
@pytest.mark.parametrize("check", [check_dtensors, check_group])
def test_compiled(ranks, check):
    ranks.run(check, "hidden", "none", True)


def check_upstreams_that_differ():
    """Each rank would leave out other tokens, and so cut other chunks."""
    call = padded_alike("hidden", "none") | {"return_terms": False}
    own = call | {name: own_rows(call[name]) for name in HEADS} | {"group": dist.group.WORLD}
    upstream = (torch.arange(5.0) > dist.get_rank()).double().expand(2, 5)
    (found,) = torch.autograd.grad(linear_distillation_loss(**own), own["weight"], upstream)
    (expected,) = torch.autograd.grad(from_whole_logits(**call), call["weight"], upstream)
    assert_agree([found], [own_rows(expected)])


def check_refusals():
    call = linear_call()
    with pytest.raises(ValueError, match="group must be None with DTensors"):
        linear_distillation_loss(**call | {"weight": spread(call["weight"], [0]), "group": dist.group.WORLD})
    for changes in (
        {"group": dist.group.WORLD},
        {"hidden": spread(call["hidden"], [None]), "weight": spread(call["weight"], [0])},
    ):
        with pytest.raises(ValueError, match="on shards of the vocabulary, pad them alike"):
            linear_distillation_loss(**call | changes)


def check_fsdp_reshards_before_the_second_product():
    call = linear_call(reduction="none", return_terms=False, temperature="number")
    layer = {name: call.pop(name) for name in HEADS[:2]}

    class Head(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.bias = (torch.nn.Parameter(each.detach().clone()) for each in layer.values())

        def forward(self, hidden):
            return linear_distillation_loss(**call | {"hidden": hidden}, weight=self.weight, bias=self.bias)

    head = fully_shard(Head(), mesh=mesh_of(1), reshard_after_forward=True)
    head(call["hidden"] * dist.get_rank()).sin().sum().backward()
    losses = [from_whole_logits(**call | {"hidden": call["hidden"] * rank}, **layer).sin().sum() for rank in range(4)]
    assert_agree([head.weight.grad, head.bias.grad], torch.autograd.grad(sum(losses) / 4, [*layer.values()]))


@pytest.mark.parametrize(
    "check", [check_upstreams_that_differ, check_refusals, check_fsdp_reshards_before_the_second_product]
)
def test_ranks(ranks, check):
    ranks.run(check)
