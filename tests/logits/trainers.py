"""Checks docs/trainers.md: each trainer's own loss against the call that replaces it, in value and gradient.

    pip install trl peft liger-kernel
    pip install --no-deps torchtune verl    # and DistillKit and NeMo-RL, from their repositories
    TRITON_INTERPRET=1 python -m tests.logits.trainers [trl models fsdp peft ...]

The trainers import dozens of packages that their losses do not need, so their definitions are run straight from the
installed source files. A trainer that is not installed is reported as missing.
"""

from __future__ import annotations
import __future__

import ast
import collections
import copy
import enum
import importlib
import importlib.util
import math
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from acl_cupy import TopK
from acl_cupy.torch import distillation_loss, linear_distillation_loss

TOLERANCE = 1e-5  # relative; the trainers compute in float32
TEMPERATURE, BETA, IGNORED = 2.0, 0.3, -100
RANKS = 2

Pair = tuple[str, Any, Any]  # a name, the trainer's loss and ours
Row = tuple[str, float, float]  # a name, and the relative differences of the values and of the gradients


class Batch:
    def __init__(self) -> None:
        torch.manual_seed(0)
        self.hidden, self.weight = torch.randn(2, 6, 16, requires_grad=True), torch.randn(200, 16) / 2
        self.target_hidden, self.target_weight = torch.randn(2, 6, 24), torch.randn(200, 24) / 2
        self.student, self.teacher = self.hidden @ self.weight.T, self.target_hidden @ self.target_weight.T
        self.labels = torch.randint(200, (2, 6))
        self.labels[0, :1] = self.labels[1, :3] = IGNORED
        self.mask = self.labels != IGNORED
        self.top = self.teacher.log_softmax(-1).topk(8)
        self.layers = self.hidden, self.weight, self.target_hidden, self.target_weight
        self.leaves = [self.hidden]
        self.count = 2 * self.mask.sum()  # as if a step had two such batches


def definitions(package: str, files: dict[str, list[str]], **known: Any) -> Any:
    """The named functions, methods and classes of each file of an installed package."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(package)
    scope = {"torch": torch, "F": torch.nn.functional, "math": math, "Enum": enum.Enum, **known}
    for file, names in files.items():
        path = Path(spec.origin).parent / file
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        wanted = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name in names]
        exec(compile(ast.Module([*wanted], []), path, "exec", __future__.annotations.compiler_flag), scope)
    return SimpleNamespace(**scope)


def relative(theirs: list[Any], ours: list[Any]) -> float:
    other, mine = (torch.cat([each.flatten() for each in side]) for side in (theirs, ours))
    return ((mine - other).norm() / other.norm()).item()


def compared(pair: Pair, leaves: list[Any]) -> Row:
    name, theirs, ours = pair
    upstream = torch.rand_like(theirs) if theirs.ndim else None
    gradients = (list(torch.autograd.grad(loss, leaves, upstream, retain_graph=True)) for loss in (theirs, ours))
    return name, relative([theirs], [ours]), relative(*gradients)


def on_a_batch(trainer: Callable[[Batch], Iterator[Pair]]) -> Iterator[Row]:
    batch = Batch()
    return (compared(pair, batch.leaves) for pair in trainer(batch))


def trls_chunked_loss() -> Any:
    return importlib.import_module("trl.trainer.distillation_trainer")._chunked_divergence_loss


def trls_gkd_loss() -> Any:
    return definitions("trl", {"experimental/gkd/gkd_trainer.py": ["generalized_jsd_loss"]}).generalized_jsd_loss


def trl(batch: Batch) -> Iterator[Pair]:
    logits, gkd = (batch.student, batch.teacher), trls_gkd_loss()
    for beta in (0, BETA, 1):
        ours = distillation_loss(*logits, beta=beta, temperature=TEMPERATURE, mask=batch.mask)
        yield f"GKD, beta={beta}", gkd(*logits, batch.labels, beta, TEMPERATURE), ours
    ours = distillation_loss(*logits, reduction="sum", beta=BETA, mask=batch.mask / batch.count)
    yield "GKD, num_items_in_batch", gkd(*logits, batch.labels, BETA, num_items_in_batch=batch.count), ours

    bias, target_bias = torch.randn(2, 200)
    operands = batch.hidden, batch.target_hidden, batch.weight, batch.target_weight, batch.mask
    theirs, entropy, _ = trls_chunked_loss()(*operands, BETA, None, bias, target_bias, 0.7, 0.3, 5.0, 7.0, TEMPERATURE)
    heads = {
        "bias": bias,
        "target_bias": target_bias,
        "scale": 0.7,
        "target_scale": 0.3,
        "softcap": 5,
        "target_softcap": 7,
    }
    ours, terms = linear_distillation_loss(
        *batch.layers, beta=BETA, temperature=TEMPERATURE, mask=batch.mask, return_terms=True, **heads
    )
    yield "DistillationTrainer", theirs, ours
    yield "the same, plus its entropy", theirs + entropy.detach(), ours + terms.entropy.sum()


def trl_top_k(batch: Batch) -> Iterator[Pair]:
    names = ["_jsd_divergence", "_add_tail_bucket", "_reduce_divergence_loss", "_compute_server_forward_kl_loss"]
    server = definitions("trl", {"experimental/server_distillation/server_distillation_trainer.py": names})
    names = ["_jsd_divergence", "_add_tail_bucket", "_jsd_loss_chunk"]
    chunk = definitions("trl", {"experimental/async_distillation/async_distillation_trainer.py": names})._jsd_loss_chunk
    sent = {"topk_logprobs": batch.top.values, "topk_token_ids": batch.top.indices}
    hidden, logprobs, indices = (each[batch.mask] for each in (batch.hidden, *batch.top))
    for tail in ("bucket", "both"):
        server.loss_add_tail, teacher = tail == "bucket", TopK(*batch.top, tail)
        theirs = server._compute_server_forward_kl_loss(server, sent, batch.student.log_softmax(-1), batch.labels)
        yield f"from a server, {tail}", theirs, distillation_loss(batch.student, teacher, mask=batch.mask)
        for beta in (0, BETA, 1):
            student, listed = (hidden, batch.weight, None, 0.7, 5.0), (indices, logprobs, indices >= 0)
            theirs = chunk(*student, *listed, beta, TEMPERATURE, tail == "bucket", None, 1)[0]
            options = {"beta": beta, "temperature": TEMPERATURE, "scale": 0.7, "softcap": 5, "mask": batch.mask}
            ours = linear_distillation_loss(batch.hidden, batch.weight, teacher, reduction="sum", **options)
            yield f"asynchronous, {tail}, beta={beta}", theirs, ours


def trl_per_token(batch: Batch) -> Iterator[Pair]:
    x, t, keep, tokens = batch.student, batch.teacher, batch.mask, batch.labels.clamp(min=0)

    def of_tokens(logits: Any, tokens: Any) -> Any:
        return logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]

    old = of_tokens(x.detach() + torch.randn_like(x), tokens)
    ratio = (of_tokens(x.detach(), tokens) - old).exp().clamp(max=2)
    weights = ratio * keep / keep.sum(-1, keepdim=True).clamp(min=1) / len(x)
    ids = x.topk(8).indices
    teachers = {tail: TopK(t.log_softmax(-1).gather(-1, ids), ids, tail) for tail in ("bucket", "both")}
    parts = ["compute_divergence", "add_tail_bucket", "apply_importance_sampling_clipping"]
    parts += ["compute_topk_self_distillation_loss", "compute_full_logit_self_distillation_loss"]
    for name in ("sdpo", "sdft"):
        files = {
            f"experimental/{name}/loss_utils.py": parts,
            f"experimental/{name}/{name}_trainer.py": ["_compute_self_distillation_loss"],
        }
        trainer = definitions("trl", files, selective_log_softmax=of_tokens)
        trainer.accelerator = SimpleNamespace(reduce=lambda totals, reduction: totals)
        trainer._log_self_distillation_metric = lambda mode, value: None
        given = SimpleNamespace(student_logits=x, teacher_logits=t, completion_ids=tokens, loss_mask=keep.float())
        for kind, teacher in {"full": t, **teachers}.items():
            trainer.args = SimpleNamespace(
                distillation_mode="full_logits" if kind == "full" else "topk_logits",
                distillation_topk=8,
                distillation_alpha=BETA,
                distillation_add_tail=kind == "bucket",
                distillation_is_clip=2,
            )
            theirs = trainer._compute_self_distillation_loss(
                trainer, torch.nn.Module(), {"old_per_token_logps": old}, given
            )
            yield f"{name}, {kind}", theirs, distillation_loss(x, teacher, reduction="sum", beta=BETA, mask=weights)
        theirs = trainer.compute_full_logit_self_distillation_loss(x, t, distillation_alpha=BETA)
        yield f"{name}, each token", theirs, distillation_loss(x, t, reduction="none", beta=BETA)
        yield (
            f"{name}, from hidden states",
            theirs,
            linear_distillation_loss(*batch.layers, reduction="none", beta=BETA),
        )

    trainer = definitions("trl", {"experimental/iw_opd/iw_opd_trainer.py": ["_compute_iw_opd_loss"]})
    trainer.temperature, trainer.iw_opd_gamma, trainer.iw_opd_epsilon = TEMPERATURE, 0, 1e-8
    trainer.model, trainer._metrics = torch.nn.Module(), {"train": collections.defaultdict(list)}
    taught = of_tokens(t, tokens)
    theirs = trainer._compute_iw_opd_loss(trainer, x, tokens, batch.labels, taught, old, batch.count)
    teacher, advantages = TopK(taught[..., None], tokens[..., None], "drop"), taught - old
    options = {"divergence_weight": 0, "label_weight": 1, "scale": 1 / TEMPERATURE, "mask": advantages / batch.count}
    yield "IW-OPD", theirs, distillation_loss(x, teacher, batch.labels, "sum", **options)


def nemo_rl(batch: Batch) -> Iterator[Pair]:
    files = {"algorithms/utils.py": ["masked_mean"], "algorithms/loss_functions.py": ["DistillationLossFn"]}
    known = {"LossFunction": object, "LossType": SimpleNamespace(TOKEN_LEVEL=None)}
    loss = definitions("nemo_rl", files, **known).DistillationLossFn
    logits, ids = batch.teacher.topk(8)
    data = {"input_ids": batch.labels, "token_mask": batch.mask.float(), "sample_mask": torch.ones(2)}
    data |= {"teacher_topk_logits": logits, "teacher_topk_indices": ids}
    weights = torch.nn.functional.pad(batch.mask[:, 1:], (0, 1)) / batch.count

    def theirs(kind: str, zero_outside_topk: bool = False) -> Any:
        config = {"kl_type": kind, "mixed_kl_weight": BETA, "zero_outside_topk": zero_outside_topk}
        return loss(config)(batch.student, data, None, batch.count)[0]

    def ours(tail: str, **options: Any) -> Any:
        teacher = TopK(logits.log_softmax(-1), ids, tail)
        return distillation_loss(batch.student, teacher, reduction="sum", mask=weights, **options)

    yield "forward", theirs("forward"), ours("both")
    yield "reverse", theirs("reverse"), ours("both", beta=1)
    mixed = ours("both", divergence_weight=BETA) + ours("both", beta=1, divergence_weight=1 - BETA)
    yield "mixed", theirs("mixed"), mixed
    yield "forward, zero_outside_topk", theirs("forward", True), ours("renormalize")
    floored = torch.full_like(batch.student, -100).scatter(-1, ids, logits.log_softmax(-1))
    reverse = distillation_loss(batch.student, floored, reduction="sum", beta=1, mask=weights)
    yield "reverse, zero_outside_topk", theirs("reverse", True), reverse
    yield "mixed, zero_outside_topk", theirs("mixed", True), BETA * ours("renormalize") + (1 - BETA) * reverse


def peft(batch: Batch) -> Iterator[Pair]:
    library, model = importlib.import_module("peft"), torch.nn.ModuleDict({"head": torch.nn.Linear(16, 200, False)})
    config = library.LoraConfig(r=4, target_modules=["head"], init_lora_weights=False)
    head = library.inject_adapter_in_model(config, model)["head"]
    lora_a, lora_b, dropout, scaling = (
        of["default"] for of in (head.lora_A, head.lora_B, head.lora_dropout, head.scaling)
    )
    hidden = torch.cat([batch.hidden, scaling * lora_a(dropout(batch.hidden))], -1)
    weight = torch.cat([head.weight, lora_b.weight], 1)
    ours = linear_distillation_loss(hidden, weight, batch.target_hidden, batch.target_weight)
    logprobs = head(batch.hidden).flatten(0, 1).log_softmax(-1), batch.teacher.flatten(0, 1).log_softmax(-1)
    batch.leaves += [lora_a.weight, lora_b.weight]
    yield "a head with LoRA", torch.nn.functional.kl_div(*logprobs, reduction="batchmean", log_target=True), ours


def torchtune(batch: Batch) -> Iterator[Pair]:
    losses = definitions("torchtune", {"modules/loss/kd_losses.py": ["ForwardKLLoss", "ReverseKLLoss"]})
    student, teacher, labels = operands = [each.flatten(0, 1) for each in (batch.student, batch.teacher, batch.labels)]
    entropy = torch.special.entr(teacher.softmax(-1)).sum(-1)[labels != IGNORED].mean()
    theirs = 0.75 * losses.ForwardKLLoss()(*operands) + 0.25 * torch.nn.functional.cross_entropy(student, labels)
    ours = distillation_loss(*operands, divergence_weight=0.75, label_weight=0.25)
    yield "ForwardKLLoss, and labels", theirs, ours + 0.75 * entropy
    yield "ReverseKLLoss", losses.ReverseKLLoss()(*operands), distillation_loss(*operands, beta=1)


def verl(batch: Batch) -> Iterator[Pair]:
    files = {"trainer/distillation/fsdp/losses.py": ["kl_divergence", "compute_forward_kl_topk"]}
    losses = definitions("verl", files, get_ulysses_sequence_parallel_world_size=lambda: 1)
    student, *top = (each.flatten(0, 1)[None] for each in (batch.student, *batch.top))  # it packs the sequences
    nested = [torch.nested.as_nested_tensor(list(each), layout=torch.jagged) for each in batch.top]
    config = SimpleNamespace(distillation_loss=SimpleNamespace(log_prob_min_clamp=None))
    theirs = losses.compute_forward_kl_topk(student, *nested, config, "thd")["distillation_losses"]
    yield "forward_kl_topk", theirs, distillation_loss(student, TopK(*top, "drop"), reduction="none")


def distillkit(batch: Batch) -> Iterator[Pair]:
    files = {
        "missing_probability.py": ["MissingProbabilityHandling"],
        "lossfuncs/common.py": ["get_target_logprobs", "get_logprobs"],
        "lossfuncs/kl.py": ["log1mexp", "log_missing_prob", "sparse_kl_div_inner", "dense_kl_div"],
    }
    kit, (logprobs, indices) = definitions("distillkit", files), batch.top
    ours = partial(distillation_loss, batch.student, mask=batch.mask)
    sparse = partial(kit.sparse_kl_div_inner, batch.student, indices, logprobs, batch.mask)
    heated, kept = {"temperature": TEMPERATURE, "divergence_weight": TEMPERATURE**2}, batch.mask.sum()
    factor = TEMPERATURE**2 / kept  # which its KLDLoss applies to these functions' sums
    theirs = kit.dense_kl_div(batch.student, batch.teacher, batch.mask, TEMPERATURE)
    yield "dense", factor * theirs, ours(batch.teacher, **heated)
    teacher = TopK(logprobs / TEMPERATURE, indices, "renormalize")
    yield "sparse, zero", factor * sparse(temperature=TEMPERATURE), ours(teacher, **heated)
    theirs = sparse(missing=kit.MissingProbabilityHandling.SYMMETRIC_UNIFORM) / kept
    yield "sparse, symmetric_uniform", theirs, ours(TopK(*batch.top, "bucket"))


def liger(batch: Batch) -> Iterator[Pair]:
    importlib.import_module("tests.bench.interpreted_liger").mend_interpreter()
    kernels, chunked = (importlib.import_module(f"liger_kernel.{name}") for name in ("transformers", "chunked_loss"))
    student, teacher, labels = batch.student[0], batch.teacher[0], batch.labels[0]
    theirs = kernels.LigerJSD(BETA)(student.log_softmax(-1), teacher.log_softmax(-1), labels)
    yield "LigerJSD", theirs, distillation_loss(student, teacher, labels, beta=BETA)
    theirs = kernels.LigerKLDIVLoss(reduction="batchmean")(student.log_softmax(-1), teacher.softmax(-1))
    yield "LigerKLDIVLoss", theirs, distillation_loss(student, teacher)
    operands = batch.hidden[0], batch.weight, batch.target_hidden[0], batch.target_weight, labels
    ours = partial(linear_distillation_loss, *operands, beta=BETA, temperature=TEMPERATURE)
    yield "LigerFusedLinearJSD", kernels.LigerFusedLinearJSD(BETA, temperature=TEMPERATURE)(*operands), ours()
    theirs = chunked.LigerFusedLinearJSDLoss(0.25, 0.75, BETA, temperature=TEMPERATURE, compiled=False)(*operands)
    yield "LigerFusedLinearJSDLoss", theirs, ours(label_weight=0.25, divergence_weight=0.75)


class Family(NamedTuple):
    """What a family's student and teacher have in their configurations, and the options which that asks for."""

    student: dict[str, Any]
    teacher: dict[str, Any]
    options: dict[str, Any]


VOCABULARY = 200
FAMILIES = {
    "llama": Family({}, {}, {}),
    "gemma2": Family(
        {"final_logit_softcapping": 2.0}, {"final_logit_softcapping": 3.0}, {"softcap": 2.0, "target_softcap": 3.0}
    ),
    "cohere": Family({"logit_scale": 0.5}, {"logit_scale": 0.75}, {"scale": 0.5, "target_scale": 0.75}),
    "qwen2": Family({"vocab_size": 208}, {"vocab_size": 224}, {"vocab_size": VOCABULARY}),
}


class Models(torch.nn.Module):
    """A tiny random student and a wider teacher, with a batch for each rank. The ranks keep unequally many tokens."""

    def __init__(self, name: str) -> None:
        super().__init__()
        library, family = importlib.import_module("transformers"), FAMILIES[name]
        sizes = {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "intermediate_size": 64, "initializer_range": 0.2}
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
        torch.manual_seed(0)
        self.student, self.teacher = (
            library.AutoModelForCausalLM.from_config(
                library.AutoConfig.for_model(name, hidden_size=width, head_dim=width // 4, **sizes | own)
            )
            for width, own in ((32, family.student), (48, family.teacher))
        )
        self.teacher.requires_grad_(False)
        self.options, self.tokens = family.options, torch.randint(VOCABULARY, (RANKS, 2, 7))
        self.masks = torch.arange(7) >= torch.arange(1, 2 * RANKS + 1).view(RANKS, 2, 1)

    def forward(self, rank: int = 0) -> Any:
        return linear_distillation_loss(*self.layers(rank), **self.options_for(rank))

    def options_for(self, rank: int) -> dict[str, Any]:
        return {"beta": BETA, "temperature": TEMPERATURE, "mask": self.masks[rank], **self.options}

    def layers(self, rank: int) -> list[Any]:
        both = self.student, self.teacher
        return [x for model in both for x in (model.model(self.tokens[rank]).last_hidden_state, model.lm_head.weight)]

    def by_trl(self, rank: int = 0) -> Any:
        """TRL needs heads of one width, so it gets them without their padding."""
        hidden, weight, target_hidden, target_weight = self.layers(rank)
        operands = hidden, target_hidden, weight[:VOCABULARY], target_weight[:VOCABULARY], self.masks[rank]
        heads = {}
        for role, model in (("student", self.student), ("teacher", self.teacher)):
            heads[f"{role}_logit_scale"] = getattr(model.config, "logit_scale", 1.0)
            heads[f"{role}_final_logit_softcapping"] = getattr(model.config, "final_logit_softcapping", None)
        return trls_chunked_loss()(*operands, BETA, temperature=TEMPERATURE, **heads)[0]


def models() -> Iterator[Row]:
    for name in FAMILIES:
        pair = Models(name)
        leaves, labels = list(pair.student.parameters()), torch.where(pair.masks[0], 0, IGNORED)
        yield compared((f"{name}, from hidden states", pair.by_trl(), pair()), leaves)
        # Here the models apply their own scales and caps.
        logits = [model(pair.tokens[0]).logits for model in (pair.student, pair.teacher)]
        theirs = trls_gkd_loss()(*(each[..., :VOCABULARY] for each in logits), labels, BETA, TEMPERATURE)
        ours = distillation_loss(*logits, labels, beta=BETA, temperature=TEMPERATURE, vocab_size=VOCABULARY)
        yield compared((f"{name}, from logits", theirs, ours), leaves)
        hidden, weight, target_hidden, target_weight = pair.layers(0)
        ours = distillation_loss(hidden @ weight.T, target_hidden @ target_weight.T, **pair.options_for(0))
        yield compared((f"{name}, from raw logits", theirs, ours), leaves)


def sharded_rows(rank: int) -> Iterator[Row]:
    """Ours under FSDP2, against TRL's on whole models, with each rank's batch in turn."""
    fully_shard = importlib.import_module("torch.distributed.fsdp").fully_shard
    mesh = importlib.import_module("torch.distributed.device_mesh").init_device_mesh("cpu", (RANKS,))
    for name in FAMILIES:
        whole = Models(name)
        losses = [whole.by_trl(each) for each in range(RANKS)]
        expected = list(torch.autograd.grad(sum(losses) / RANKS, list(whole.student.parameters())))
        # A head that shares the embedding's weight cannot be sharded apart from it.
        for is_head_apart in (False,) if whole.student.config.tie_word_embeddings else (False, True):
            pair = copy.deepcopy(whole)
            for model in (pair.student, pair.teacher):
                for module in [*model.model.layers, *([model.lm_head] if is_head_apart else [])]:
                    fully_shard(module, mesh=mesh)
            loss = fully_shard(pair, mesh=mesh)(rank)
            loss.backward()
            gradients = [parameter.grad.full_tensor() for parameter in pair.student.parameters()]
            label = f"{name}, head {'apart' if is_head_apart else 'in the root'}, rank {rank}"
            yield label, relative([losses[rank]], [loss]), relative(expected, gradients)


def on_rank(rank: int, folder: str) -> None:
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    torch.save(list(sharded_rows(rank)), f"{folder}/{rank}")
    torch.distributed.destroy_process_group()


def fsdp() -> Iterator[Row]:
    trls_chunked_loss()  # if it is missing, no rank starts
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(on_rank, (folder,), RANKS)
        for rank in range(RANKS):
            yield from torch.load(f"{folder}/{rank}")


def main(names: list[str]) -> int:
    trainers = [trl, trl_top_k, trl_per_token, nemo_rl, peft, torchtune, verl, distillkit, liger]
    checks: dict[str, Callable[[], Iterator[Row]]] = {each.__name__: partial(on_a_batch, each) for each in trainers}
    checks |= {"models": models, "fsdp": fsdp}
    if not checks.keys() >= set(names):
        sys.exit(f"the checks are {', '.join(checks)}")
    is_sound = True
    print(f"{'relative difference':50}{'value':>9}{'gradient':>10}")
    for check in names or checks:
        try:
            for name, value, gradient in checks[check]():
                agrees = value <= TOLERANCE and gradient <= TOLERANCE
                print(f"{check:15}{name:35}{value:9.1e}{gradient:10.1e}{'' if agrees else '  MISMATCH'}", flush=True)
                is_sound &= agrees
        except ModuleNotFoundError as missing:
            print(f"{check:15}missing: {missing}")
            is_sound = False
    return int(not is_sound)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
