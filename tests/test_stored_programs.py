"""Exported programs name the `acl_cupy::` operators, so a released operator keeps its schema and its meaning."""

import importlib
import pickle
import pydoc
from functools import partial
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
importlib.import_module("acl_cupy.torch")

STORED = Path(__file__).with_name("stored")
SCHEMAS = (STORED / "schemas.txt").read_text(encoding="utf-8").splitlines()
# What version 0.1.0, which exported the program, computes with it, but for the saved numbers, which are private.
RESULTS = [
    -3.0,
    [15.024878, -14.873127],
    [[-0.92363203, -0.33978522, -0.125, -0.04598493], [-0.125, -0.33978522, -0.125, -0.33978522]],
    [[2.770896, 0.67957044, 0.0, -0.1379548], [0.0, 0.0, -0.25, -0.67957044]],
    0.614554,
    [[-0.1660296, -0.07650466, 0.017689703, 0.22484455], [0.0] * 4],
    [[0.15783983, 0.026733615, -0.06748779, -0.11708566], [0.0] * 4],
]
# KL, Jensen-Shannon, top-k, both terms with labels, the loss from hidden states, and a row of each gradient.
LOSSES = [
    [0.106184296, 0.0, 0.047531702],
    0.017935077,
    0.039468586,
    0.017900091,
    0.80956441,
    0.54988045,
    [0.44956923, -0.064060085, -0.51879287],
    [0.008991113, -0.58364534, -0.63968104],
]


@pytest.mark.parametrize("schema", SCHEMAS, ids=lambda schema: schema.partition("(")[0])
def test_a_released_schema_stays(schema):
    assert (
        str(getattr(torch.ops.acl_cupy, schema.partition("(")[0].removeprefix("acl_cupy::")).default._schema) == schema
    )


def test_every_operator_is_pinned():
    ours = {str(each) for each in torch._C._jit_get_all_schemas() if each.name.startswith("acl_cupy::")}
    assert {each for each in ours if not each.startswith("acl_cupy::tested_")} == {*SCHEMAS}  # the registry's tests'


def test_a_program_exported_with_the_losses_still_runs_and_trains():
    parts = torch.arange(42.0).sin().split([9, 12, 9, 12])
    hidden, weight, target_hidden, target_weight = (part.reshape(-1, 3).clone() for part in parts)
    models = hidden.requires_grad_(), weight.requires_grad_(), 2 * target_hidden.flip(0), target_weight
    labels, mask, indices = map(torch.tensor, ([3, 0, -100], [True, False, True], [[0, 1], [3, 1], [2, 0]]))
    results = torch.export.load(STORED / "losses.pt2").module()(*models, labels, mask, indices)
    sum(each.sum() for each in results).backward()
    found = [*results, hidden.grad[0], weight.grad[3]]
    torch.testing.assert_close(found, [torch.tensor(each) for each in LOSSES], rtol=1e-5, atol=1e-7)


def test_a_program_exported_with_all_five_operators_still_runs():
    program = torch.export.load(STORED / "five_operators.pt2")
    student, teacher = torch.tensor([[0.0, 0, 1, 3], [1, 2, 3, 4]]), torch.tensor([[2.0, 1, 0, -1], [0, 1, 0, 1]])
    results = [*program.module()(student, teacher, torch.tensor([True, False]))]
    saved = results.pop(5)
    assert (saved.shape, saved.dtype) == ((11,), torch.float32)
    torch.testing.assert_close(results, [torch.tensor(each) for each in RESULTS], rtol=2e-6, atol=1e-7)


@pytest.mark.parametrize("tokens", [0, 1, 3, 7])
def test_the_released_loss_from_logits_keeps_its_gradients(tokens):
    student, teacher = torch.randn(2, tokens, 6, generator=torch.Generator().manual_seed(tokens), dtype=torch.float64)
    expected = (student.div(2).softmax(-1) - teacher.div(2).softmax(-1)) / 2
    loss, saved = torch.ops.acl_cupy.kl_div_from_logits(student.requires_grad_(), teacher, None, "sum", 2.0)
    torch.testing.assert_close(torch.autograd.grad(loss, student)[0], expected)
    backward = partial(torch.ops.acl_cupy.kl_div_from_logits_backward, torch.ones_like(loss), student.detach(), teacher)
    torch.testing.assert_close(backward(saved, 2.0, True, False)[0], expected)
    with pytest.raises(ValueError, match="saved must come from a forward pass"):
        backward(saved.repeat(2), 2.0, True, False)


def test_the_released_loss_from_logits_can_be_traced():
    student, teacher = torch.randn(2, 3, 6, generator=torch.Generator().manual_seed(0))
    arguments = student.requires_grad_(), teacher, None, "mean", 2.0
    assert {*torch.library.opcheck(torch.ops.acl_cupy.kl_div_from_logits, arguments).values()} == {"SUCCESS"}


def test_the_public_names_show_the_public_module():
    public = importlib.import_module("acl_cupy.torch")
    assert {getattr(public, name).__module__ for name in public.__all__} == {"acl_cupy.torch"}
    assert "class KLDivLoss in module acl_cupy.torch" in pydoc.render_doc(public.KLDivLoss)
    pickled = pickle.dumps(public.KLDivLoss(reduction="sum"), protocol=0)
    assert b"acl_cupy.torch\nKLDivLoss" in pickled
    assert pickle.loads(pickled).reduction == "sum"
