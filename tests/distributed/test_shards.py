"""Each `check_` function runs on four ranks, and compares their results with one process's in float64."""

import copy
import functools
import math
import re

import pytest

import acl_cupy
from tests.processes import ROOT

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.portable

import torch.distributed as dist  # noqa: E402
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from acl_cupy._core.interop import torch_compat  # noqa: E402
from acl_cupy.torch import linear_distillation_loss  # noqa: E402
from tests.logits.torch_losses import IGNORED, Case, divergence, linear_loss, linear_operands, with_gradients  # noqa: E402

each_loss = pytest.mark.parametrize("name", ["kl", "js_terms", "bucket"])
SHAPE = 2, 5, 9  # four ranks get 1, 1, 0 and 0 sequences; 2, 2, 1 and 0 tokens; 3, 3, 3 and 0 entries


@functools.cache
def mesh_of(dimensions):
    return init_device_mesh("cpu", (4,) if dimensions == 1 else (2, 2))


def spread(tensor, axes):
    """A leaf that each dimension of the mesh shards along that axis, or replicates for None."""
    placements = [Replicate() if axis is None else Shard(axis) for axis in axes]
    sharded = distribute_tensor(tensor.detach(), mesh_of(len(axes)), placements, src_data_rank=None)
    return sharded.requires_grad_(tensor.requires_grad)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_agree(found, expected, **tolerances):
    torch.testing.assert_close([whole(each) for each in found], list(expected), **tolerances)


class Collectives(TorchDispatchMode):
    """Lists the bytes that this rank gives to each collective."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in operator.namespace and not any(word in operator.name() for word in ("wait", "wrap")):
            self.sizes.append(arguments[0].nbytes)
        return operator(*arguments, **options or {})


def sharded_leaves(case, axes):
    student, teacher, temperature = case.leaves()
    teacher_axes = [None if case.is_top_k and axis == 2 else axis for axis in axes]
    return [spread(student, axes), spread(teacher, teacher_axes), temperature]


def check_dtensors(name, axes):
    case = Case(name, SHAPE, vocab_size=8)
    ours, theirs = sharded_leaves(case, axes), case.leaves()
    for reduction in ("none", "mean"):
        found = with_gradients(case.ours(*ours, reduction), ours)
        assert_agree(found, with_gradients(case.theirs(*theirs, reduction), theirs))
        assert found[1].placements == ours[0].placements
    assert all(placement.is_replicate() for placement in found[0].placements)


@each_loss
@pytest.mark.parametrize("axes", [(None,), (0,), (1,), (2,), (1, 2), (2, 2)], ids=str)
def test_dtensors(ranks, name, axes):
    ranks.run(check_dtensors, name, axes)


def own_entries(tensor, widths=(4, 0, 2, 3)):
    return tensor.split(widths, -1)[dist.get_rank()]


def group_leaves(case):
    student, teacher, temperature = (each.detach() for each in case.leaves())
    own = own_entries(student), teacher if case.is_top_k else own_entries(teacher), temperature
    return [each.clone().requires_grad_() for each in own]


def check_group(name, vocab_size, prepare=lambda loss: loss):
    case = Case(name, SHAPE, vocab_size=vocab_size)
    ours, theirs, group = group_leaves(case), case.leaves(), dist.group.WORLD
    loss, by_student, by_teacher, by_temperature = with_gradients(case.theirs(*theirs), theirs)
    expected = loss, own_entries(by_student), by_teacher if case.is_top_k else own_entries(by_teacher), by_temperature
    assert_agree(with_gradients(prepare(lambda *leaves: case.ours(*leaves, group=group))(*ours), ours), expected)


@pytest.mark.parametrize("name", ["kl", "js", "js_terms", "drop", "bucket", "renormalize", "bucket js", "both reverse"])
@pytest.mark.parametrize("vocab_size", [None, 5])
def test_a_group_of_uneven_shards(ranks, name, vocab_size):
    ranks.run(check_group, name, vocab_size)


def check_accuracy(name):
    case = Case(name, SHAPE, gap=1e-3)
    x, t = (30 + each.float() for each in (case.student, case.teacher))
    expected = case.theirs(x[..., 3:].double(), t[..., 3:].double(), 1, "none")
    x[..., :3] = t[..., :3] = -math.inf  # all of the first shard
    found = case.ours(spread(x, [2]), spread(t, [2]), 1, "none")
    assert_agree([found], [expected.float()], rtol=1e-4, atol=0)
    assert case.ours(spread(x, [2]), spread(x, [2]), 1).item() == 0


@pytest.mark.parametrize("name", ["kl", "js"])
def test_nearly_equal_logits_keep_their_accuracy(ranks, name):
    ranks.run(check_accuracy, name)


def count_collectives(loss, student):
    with Collectives() as forward:
        result = loss(student.requires_grad_())
    with Collectives() as backward:
        result.backward()
    assert backward.sizes == []
    return forward.sizes


def check_collectives(name):
    case = Case(name, SHAPE)
    exchanges, most = 2 if case.beta else 1, 64 * math.prod(SHAPE[:2])
    x, t, _ = sharded_leaves(case, [2])
    check, *sizes = count_collectives(lambda x: case.ours(x, t.detach(), 2), x)
    assert check == 8
    assert len(sizes) == exchanges
    assert max(sizes) <= most

    x, t, _ = group_leaves(case)
    widths = [] if case.indices is None else [8]
    assert count_collectives(lambda x: case.ours(x, t.detach(), 2, group=dist.group.WORLD), x) == widths + sizes

    x, t, _ = sharded_leaves(case, [1])
    assert count_collectives(lambda x: case.ours(x, t.detach(), 2), x) == [8, 32 if "terms" in name else 24]


@pytest.mark.parametrize("name", ["kl", "js", "js_terms", "bucket"])
def test_collectives_are_few_and_small(ranks, name):
    ranks.run(check_collectives, name)


def check_placements():
    case = Case("js_terms", SHAPE)
    theirs = case.leaves()
    expected = with_gradients(case.theirs(*theirs), theirs[:2])
    x, t = spread(theirs[0], [2]), spread(theirs[1], [1])
    per_token = {"indices": spread(case.indices, [0]), "mask": spread(case.mask, [1])}
    assert_agree(with_gradients(case.ours(x, t, 1.5, **per_token), [x, t]), expected)
    assert_agree(with_gradients(case.ours(theirs[0], t, 1.5), [theirs[0], t]), expected)
    quarters = DTensor.from_local(case.student / 4, mesh_of(1), [Partial()])
    assert_agree([case.ours(quarters, t, 1.5)], expected[:1])
    averaged = spread(case.temperature.expand(4), [0]).mean().requires_grad_()  # Partial("avg")
    slopes = with_gradients(case.ours(x, t, averaged), [averaged]), with_gradients(case.theirs(*theirs), theirs[2:])
    assert_agree(*slopes)

    shared = case.teacher[0, :1].clone().requires_grad_()
    x, t = spread(theirs[0], [1, 2]), spread(shared, [0, None])
    assert_agree(with_gradients(case.ours(x, t, 2), [t]), with_gradients(case.theirs(theirs[0], shared, 2), [shared]))

    with pytest.raises(ValueError, match="target must be on the device mesh of input"):
        case.ours(x, spread(theirs[1], [2]), 1)
    with pytest.raises(ValueError, match="group must be None with DTensors"):
        case.ours(x, t, 1, group=dist.group.WORLD)
    with pytest.raises(ValueError, match="must be padded alike"):
        case.ours(x, spread(case.teacher[..., :8], [1, 2]), 1, vocab_size=8)
    own = group_leaves(case)
    (slope,) = torch.autograd.grad(case.ours(*own, group=dist.group.WORLD), own[0], create_graph=True)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        slope.sum().backward()


def test_other_placements_are_redistributed_or_refused(ranks):
    ranks.run(check_placements)


def dense_losses(case):
    return lambda x, t: case.ours(x, t, 2), lambda x, t: acl_cupy.kl_div(x, t, "mean", True), acl_cupy.vecdot


def check_second_derivatives(axes):
    """The square makes the upstream gradient depend on every shard, and the plain row's gradient is a sum of shares."""
    case = Case("kl", SHAPE)
    student, row = case.student.requires_grad_(), case.teacher[0, 0].clone().requires_grad_()

    def second(loss, *leaves):
        slopes = torch.autograd.grad(loss(*leaves).square().sum(), leaves, create_graph=True)
        return torch.autograd.grad([each.square().sum() for each in slopes], leaves)

    for loss in dense_losses(case):
        assert_agree(second(loss, spread(student, axes), row), second(loss, student, row))


def test_second_derivatives_on_token_shards(ranks):
    ranks.run(check_second_derivatives, (0, 1))


def check_changes_in_place():
    case = Case("kl", SHAPE)
    x, t = spread(case.student.requires_grad_(), [2]), spread(case.teacher, [2])
    for loss in dense_losses(case):
        result = loss(x, t).sum()
        t.neg_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.backward()


def test_a_dtensor_that_is_changed_before_the_backward_pass_raises(ranks):
    ranks.run(check_changes_in_place)


def check_batches():
    case, group = Case("kl", SHAPE), dist.group.WORLD
    x, t, heat = group_leaves(case)
    heats = torch.tensor([1.5, 3], dtype=torch.float64)

    def ours(x, t, temperature):
        return acl_cupy.kl_div_from_logits(x, t, "sum", temperature=temperature, group=group)

    def theirs(x, t, temperature):
        return divergence(x, t, 0, temperature).sum()

    def batched(loss, x, t):
        by_sample = torch.vmap(torch.func.grad_and_value(loss, 2))(x, t, heats)
        return *by_sample, *torch.autograd.grad(loss(x, t, heat), heat, heats, is_grads_batched=True)

    assert_agree(batched(ours, x, t), batched(theirs, case.student, case.teacher))


def test_a_group_under_vmap(ranks):
    ranks.run(check_batches)


def check_dense(axes):
    case = Case("kl", SHAPE)
    theirs = [case.student.requires_grad_(), case.teacher.exp().requires_grad_()]
    ours = [spread(each, axes) for each in theirs]
    for function in (
        lambda x, t: acl_cupy.kl_div(x, t, "none"),
        lambda x, t: acl_cupy.kl_div(x, t, "batchmean"),
        lambda x, t: acl_cupy.kl_div(x, t, "mean", axis=-1),
        lambda x, t: acl_cupy.kl_div_backward(2, x, t, "mean")[1],
        acl_cupy.vdot,
        acl_cupy.vecdot,
        lambda x, t: acl_cupy.vecdot(x, t, axis=1),
    ):
        assert_agree(with_gradients(function(*ours), ours), with_gradients(function(*theirs), theirs))
    row = theirs[1][0, 0].detach().requires_grad_()
    for function in (acl_cupy.kl_div, acl_cupy.vecdot):
        assert_agree(*[with_gradients(function(x, row), [x, row]) for x in (ours[0], theirs[0])])
    assert_agree(*[acl_cupy.kl_div_backward(1, x.detach(), row.detach()) for x in (ours[0], theirs[0])])


@pytest.mark.parametrize("axes", [(None,), (1,), (2,), (0, 2)], ids=str)
def test_kl_div_and_dots(ranks, axes):
    ranks.run(check_dense, axes)


def check_dots_round_once():
    large = spread(torch.tensor([2.0**30, 1, 1, -(2.0**30), 1]), [0])
    assert acl_cupy.dot(large, torch.ones(5)).item() == 3
    waves = torch.polar(torch.ones(5), torch.arange(5.0)).to(torch.complex128).requires_grad_()
    assert_agree(
        *[
            with_gradients(whole(acl_cupy.vdot(x, waves**2)).real, [waves])
            for x in (spread(waves.detach(), [0]), waves.detach())
        ]
    )
    counts = torch.arange(6).view(2, 3) + 2**30
    assert (
        acl_cupy.vdot(spread(counts, [1]), spread(counts.view(3, 2), [0]), dtype=torch.int64).item()
        == (counts**2).sum()
    )


def test_dots_round_once(ranks):
    ranks.run(check_dots_round_once)


def linear_step(loss, token_axes=None, weight_axes=None):
    hidden, weight, target_hidden, target_weight, bias, labels = linear_operands(SHAPE[:2], SHAPE[2])
    temperature = torch.tensor(1.5, dtype=torch.float64, requires_grad=True)
    hidden, weight, bias = (each.requires_grad_() for each in (hidden, weight, bias))
    if token_axes:
        hidden, target_hidden, labels = (spread(each, token_axes) for each in (hidden, target_hidden, labels))
        weight, target_weight, bias = (spread(each, weight_axes) for each in (weight, target_weight, bias))
    options = {"bias": bias, "temperature": temperature, "beta": 0.25, "label_weight": 0.5, "chunk_tokens": 4}
    result = loss(hidden, weight, target_hidden, target_weight, labels, **options)
    return with_gradients(result, [hidden, weight, bias, temperature])


def check_linear(*axes):
    assert_agree(linear_step(linear_distillation_loss, *axes), linear_step(linear_loss))


@pytest.mark.parametrize("axes", [([1], [None]), ([None], [0]), ([1, None], [None, 0])], ids=str)
def test_from_hidden_states(ranks, axes):
    ranks.run(check_linear, *axes)


def check_linear_collectives():
    hidden, weight, target_hidden, target_weight, _, labels = linear_operands(SHAPE[:2], SHAPE[2])
    weight, target_weight, sizes = spread(weight, [0]), spread(target_weight, [0]), []
    hidden = spread(hidden, [None])
    with pytest.MonkeyPatch.context() as patch:
        gather = torch_compat.all_gather
        patch.setattr(torch_compat, "all_gather", lambda of, *group: sizes.append(of.nbytes) or gather(of, *group))
        others = count_collectives(
            lambda of: linear_distillation_loss(hidden, of, target_hidden, target_weight, labels), weight
        )
    check, kept, states = sizes
    assert others == [check] == [8]
    assert kept == labels.numel()
    assert states <= 64 * (labels != IGNORED).sum()


def test_a_chunk_of_hidden_states_makes_one_collective(ranks):
    ranks.run(check_linear_collectives)


def recipe():
    (code,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/scale.md").read_text(encoding="utf-8"), re.DOTALL)
    exec(code, scope := {"__name__": "recipe"})
    return scope


def check_data_parallelism(engine, dtype):
    """The ranks keep different numbers of tokens, and the head's nine rows split unevenly."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
    mesh, group = (mesh, dist.group.WORLD) if engine == "hsdp" else (mesh["shards"], mesh.get_group("shards"))
    inputs, _, target_hidden, target_weight, _, labels = linear_operands((4, 5), 9, dtype or torch.float64)
    labels[0, 2:] = IGNORED
    torch.manual_seed(0)
    page, layers = recipe(), (torch.nn.Linear(3, 6), torch.nn.Linear(6, 9))
    model = page["Student"](*layers).to(torch.float32 if dtype else torch.float64)
    alone = copy.deepcopy(model).to(inputs.dtype).double()
    hidden, teacher = alone.body(inputs.double()), (target_hidden.double(), target_weight.double())
    linear_loss(hidden, alone.head.weight, *teacher, labels, bias=alone.head.bias, label_weight=0.5).backward()

    if engine == "ddp":
        model = page["with_ddp"](model, group)
    elif engine == "root":
        for module in (model.body, model):
            fully_shard(module, mesh=mesh)
    else:
        model = page["with_fsdp"](model, mesh, dtype)
        master = target_weight.to(model.head.weight.dtype)
        target_weight = distribute_tensor(master, mesh, model.head.weight.placements, src_data_rank=None)
    inputs, target_hidden, labels = (of.chunk(group.size())[group.rank()] for of in (inputs, target_hidden, labels))
    for steps in (1, 2):  # the second adds to the first
        page["backward"](model, inputs, target_hidden, target_weight, labels, group)
        for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
            assert getattr(ours.grad, "placements", None) == getattr(ours, "placements", None)
            assert (whole(ours.grad) / steps - theirs.grad).norm() < (2e-2 if dtype else 1e-12) * theirs.grad.norm()


@pytest.mark.parametrize(
    ("engine", "dtype"), [("fsdp", None), ("fsdp", torch.bfloat16), ("root", None), ("hsdp", None), ("ddp", None)]
)
def test_the_recipes_for_data_parallelism_give_one_process_its_gradients(ranks, engine, dtype):
    ranks.run(check_data_parallelism, engine, dtype)


def check_plain_hidden(axes, prepare=lambda loss: loss):
    hidden, weight, target_hidden, target_weight, bias, _ = linear_operands((4, 5), 9)
    theirs = [each.requires_grad_() for each in (weight, bias, torch.tensor(1.5, dtype=torch.float64))]
    ours = spread(weight, axes), spread(bias, axes), spread(theirs[2], [None] * len(axes))

    def of_rank(loss, rank, weight, bias, temperature):
        return loss(hidden[rank], weight, target_hidden[rank], target_weight, bias=bias, temperature=temperature)

    losses = torch.stack([of_rank(linear_loss, rank, *theirs) for rank in range(4)])
    found = of_rank(prepare(linear_distillation_loss), dist.get_rank(), *ours)
    assert type(found) is torch.Tensor
    expected = losses[dist.get_rank()], *torch.autograd.grad(losses.mean(), theirs)
    assert_agree([found, *torch.autograd.grad(found, ours)], expected)


@pytest.mark.parametrize("axes", [(None,), (0,), (0, 0)], ids=str)
def test_plain_hidden_states_average_the_gradients_of_dtensors(ranks, axes):
    ranks.run(check_plain_hidden, axes)


def check_linear_refusals():
    hidden, weight, *teacher, _, labels = linear_operands(SHAPE[:2], SHAPE[2])
    with pytest.raises(ValueError, match=r"sharded over one dimension of the mesh.*as plain tensors"):
        linear_distillation_loss(spread(hidden, [0]), spread(weight, [0]), *teacher)
    with pytest.raises(ValueError, match=r"a plain weight that needs a gradient.*as plain tensors"):
        linear_distillation_loss(spread(hidden, [0]), weight.requires_grad_(), *teacher)
    with pytest.raises(TypeError, match="labels must be a plain tensor"):
        linear_distillation_loss(hidden, weight, *teacher, spread(labels, [0]))


def test_hidden_states_whose_gradient_would_be_scaled_twice_are_refused(ranks):
    ranks.run(check_linear_refusals)


def misplaced(fault, tensor, axis):
    """Nine entries along the axis. Some ranks see nothing wrong in their own shard."""
    if fault == "mesh":
        return distribute_tensor(tensor, DeviceMesh("cpu", [0, 2, 1, 3]), [Shard(axis)], src_data_rank=None)
    own = tensor.split((3, 2, 2, 2) if fault == "shape" else (3, 3, 2, 1), axis)[dist.get_rank()]
    known = {} if fault == "shape" else {"shape": tensor.shape, "stride": tensor.stride()}
    return DTensor.from_local(own, mesh_of(1), [Shard(axis)], **known)


def check_misplaced(fault):
    square, labels = torch.arange(81.0).view(9, 9).sin(), torch.full((9,), 3)
    rows, columns = (misplaced(fault, square, axis) for axis in (0, 1))
    replicated = DTensor.from_local(square, rows.device_mesh, [Replicate()])
    for call in (
        lambda: acl_cupy.distillation_terms(columns, columns, labels),
        lambda: acl_cupy.kl_div_topk(columns, -square[:, :1].abs(), labels[:, None], tail="drop"),
        lambda: acl_cupy.js_div_from_logits(rows, rows),
        lambda: acl_cupy.kl_div(rows, rows, "batchmean"),
        lambda: acl_cupy.kl_div_backward(1, rows, rows, "mean"),
        lambda: acl_cupy.vdot(rows, rows),
        lambda: acl_cupy.vecdot(columns, columns),
        lambda: linear_distillation_loss(replicated, rows, replicated, rows, labels),
        lambda: linear_distillation_loss(square, rows, square, rows, labels),
    ):
        with pytest.raises(ValueError, match=r"one shape on all ranks, shards as torch\.chunk cuts them"):
            call()


@pytest.mark.parametrize("fault", ["shape", "cuts", "mesh"])
def test_misplaced_shards_are_refused_on_every_rank(ranks, fault):
    ranks.run(check_misplaced, fault)


def check_flattened_mesh():
    """PyTorch merges the collectives of a mesh that has been flattened. Five rows lie there as 2, 1, 1 and 1."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    mesh._flatten()
    hidden, weight, target_hidden, target_weight, _, _ = linear_operands(width=5)
    nested = distribute_tensor(weight, mesh, [Shard(0), Shard(0)], src_data_rank=None).requires_grad_()
    for loss in (
        lambda of: whole(acl_cupy.vdot(of, target_weight[:, :3].flatten())),
        lambda of: linear_distillation_loss(hidden, of, target_hidden, target_weight),
    ):
        found, slope = with_gradients(loss(nested), [nested])
        expected, slopes = with_gradients(loss(weight.requires_grad_()), [weight])
        own = slopes.split((2, 1, 1, 1))[dist.get_rank()]
        assert_agree([found, slope.to_local()], [expected, own])


def test_an_uneven_axis_of_a_flattened_mesh_is_gathered_in_order(ranks):
    ranks.run(check_flattened_mesh)


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def check_compiled_dtensors():
    case = Case("js_terms", SHAPE)

    def loss(x, t, temperature):
        return case.ours(x, t, temperature) + acl_cupy.kl_div(x, t, "mean", True) + acl_cupy.vdot(x, t)

    ours, theirs = sharded_leaves(case, [1, 2]), case.leaves()
    assert_agree(with_gradients(compiled(loss)(*ours), ours), with_gradients(loss(*theirs), theirs))


def check_compiled_group():
    check_group("bucket", 5, compiled)


def check_compiled_linear():
    assert_agree(linear_step(compiled(linear_distillation_loss), [1, None], [None, 0]), linear_step(linear_loss))


def check_compiled_plain_hidden():
    check_plain_hidden((0,), compiled)


def check_compiled_misplaced():
    rows = misplaced("shape", torch.ones(9, 2), 0)
    with pytest.raises(RuntimeError, match="one shape on all ranks"):
        compiled(acl_cupy.kl_div)(rows, rows, "batchmean")


@pytest.mark.parametrize(
    "check",
    [
        check_compiled_dtensors,
        check_compiled_misplaced,
        *[
            pytest.param(each, marks=pytest.mark.slow)
            for each in (check_compiled_group, check_compiled_linear, check_compiled_plain_hidden)
        ],
    ],
)
def test_shards_compile_whole(ranks, check):
    ranks.run(check)
