"""Checks docs/trainers.md: each trainer's own loss against the call that replaces it, in value and gradient.

    pip install trl peft liger-kernel
    pip install --no-deps torchtune verl    # and DistillKit, from its repository
    TRITON_INTERPRET=1 python -m tests.logits.trainers

The trainers import dozens of packages that their losses do not need, so their definitions are run straight from the
installed source files. A trainer that is not installed is reported as missing.
"""

from __future__ import annotations
import __future__

import ast
import enum
import importlib
import importlib.util
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from acl_cupy import distillation_terms, js_div_from_logits, kl_div_from_logits, kl_div_topk
from acl_cupy.torch import linear_distillation_loss

TOLERANCE = 1e-5  # relative; the trainers compute in float32
TEMPERATURE, BETA, IGNORED = 2.0, 0.3, -100

Pair = tuple[str, Any, Any]  # a name, the trainer's loss and ours


class Batch:
    def __init__(self) -> None:
        torch.manual_seed(0)
        self.hidden, self.weight = torch.randn(1, 12, 16, requires_grad=True), torch.randn(200, 16) / 2
        self.target_hidden, self.target_weight = torch.randn(1, 12, 24), torch.randn(200, 24) / 2
        self.student, self.teacher = self.hidden @ self.weight.T, self.target_hidden @ self.target_weight.T
        self.labels = torch.randint(200, (1, 12)).index_fill(1, torch.tensor([0, 7]), IGNORED)
        self.mask = self.labels != IGNORED
        self.top = self.teacher.log_softmax(-1).topk(8)
        self.layers = self.hidden[0], self.weight, self.target_hidden[0], self.target_weight
        self.leaves = [self.hidden]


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


def trl(batch: Batch) -> Iterator[Pair]:
    logits = batch.student, batch.teacher
    gkd = definitions("trl", {"experimental/gkd/gkd_trainer.py": ["generalized_jsd_loss"]})
    for beta in (0, BETA, 1):
        theirs = gkd.generalized_jsd_loss(*logits, batch.labels, beta, TEMPERATURE)
        yield (
            f"GKD, beta={beta}",
            theirs,
            js_div_from_logits(*logits, beta=beta, temperature=TEMPERATURE, mask=batch.mask),
        )

    names = ["_jsd_divergence", "_add_tail_bucket", "_reduce_divergence_loss", "_compute_server_forward_kl_loss"]
    server = definitions("trl", {"experimental/server_distillation/server_distillation_trainer.py": names})
    server.loss_add_tail = True
    sent = {"topk_logprobs": batch.top.values, "topk_token_ids": batch.top.indices}
    theirs = server._compute_server_forward_kl_loss(server, sent, batch.student.log_softmax(-1), batch.labels)
    yield "top-k from a server", theirs, kl_div_topk(batch.student, *batch.top, tail="bucket", mask=batch.mask)

    importlib.import_module("torch.distributed.tensor")
    main = definitions(
        "trl",
        {"trainer/distillation_trainer.py": ["_chunked_divergence_loss"]},
        ChunkedDivergenceFunction=importlib.import_module("trl.kernels.chunked_divergence").ChunkedDivergenceFunction,
        _use_triton=lambda device: False,
    )
    operands = batch.hidden, batch.target_hidden, batch.weight, batch.target_weight, batch.mask
    caps = {"student_final_logit_softcapping": 5.0, "teacher_final_logit_softcapping": 7.0}
    theirs = main._chunked_divergence_loss(*operands, BETA, **caps, temperature=TEMPERATURE)[0]
    ours = linear_distillation_loss(
        *batch.layers, softcap=5, target_softcap=7, beta=BETA, temperature=TEMPERATURE, mask=batch.mask[0]
    )
    yield "DistillationTrainer", theirs, ours

    bias, target_bias = torch.randn(2, 200)
    heads = {"student_lm_head_bias": bias, "teacher_lm_head_bias": target_bias}
    scales = {"student_logit_scale": 1 / 16, "teacher_logit_scale": 0.3}
    theirs = main._chunked_divergence_loss(*operands, BETA, **caps, **heads, **scales)[0]
    scaled = batch.hidden / 16, batch.weight, batch.target_hidden * 0.3, batch.target_weight
    ours = linear_distillation_loss(
        *scaled, bias=bias / 16, target_bias=target_bias * 0.3, softcap=5, target_softcap=7, beta=BETA, mask=batch.mask
    )
    yield "the same, with logit scales", theirs, ours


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
    logprobs = head(batch.hidden[0]).log_softmax(-1), batch.teacher[0].log_softmax(-1)
    batch.leaves += [lora_a.weight, lora_b.weight]
    yield "a head with LoRA", torch.nn.functional.kl_div(*logprobs, reduction="batchmean", log_target=True), ours


def torchtune(batch: Batch) -> Iterator[Pair]:
    losses = definitions("torchtune", {"modules/loss/kd_losses.py": ["ForwardKLLoss", "ReverseKLLoss"]})
    student, teacher, labels = batch.student[0], batch.teacher[0], batch.labels[0]
    terms = distillation_terms(student, teacher, labels)
    entropy = torch.special.entr(teacher.softmax(-1)).sum(-1)[batch.mask[0]].mean()
    yield "ForwardKLLoss", losses.ForwardKLLoss()(student, teacher, labels), terms.divergence + entropy
    yield "the recipe's cross-entropy", torch.nn.functional.cross_entropy(student, labels), terms.cross_entropy
    ours = distillation_terms(student, teacher, labels, beta=1).divergence
    yield "ReverseKLLoss", losses.ReverseKLLoss()(student, teacher, labels), ours


def verl(batch: Batch) -> Iterator[Pair]:
    files = {"trainer/distillation/fsdp/losses.py": ["kl_divergence", "compute_forward_kl_topk"]}
    losses = definitions("verl", files, get_ulysses_sequence_parallel_world_size=lambda: 1)
    nested = [torch.nested.as_nested_tensor(list(each), layout=torch.jagged) for each in batch.top]
    config = SimpleNamespace(distillation_loss=SimpleNamespace(log_prob_min_clamp=None))
    theirs = losses.compute_forward_kl_topk(batch.student, *nested, config, "thd")["distillation_losses"]
    yield "forward_kl_topk", theirs, kl_div_topk(batch.student, *batch.top, "none", tail="drop")


def distillkit(batch: Batch) -> Iterator[Pair]:
    files = {
        "missing_probability.py": ["MissingProbabilityHandling"],
        "lossfuncs/common.py": ["get_target_logprobs", "get_logprobs"],
        "lossfuncs/kl.py": ["log1mexp", "log_missing_prob", "sparse_kl_div_inner", "dense_kl_div"],
    }
    kit, (logprobs, indices) = definitions("distillkit", files), batch.top
    ours = kl_div_from_logits(batch.student, batch.teacher, "sum", temperature=TEMPERATURE, mask=batch.mask)
    yield "dense", kit.dense_kl_div(batch.student, batch.teacher, batch.mask, TEMPERATURE), ours
    theirs = kit.sparse_kl_div_inner(batch.student, indices, logprobs, batch.mask, temperature=TEMPERATURE)
    cooled = (logprobs / TEMPERATURE).log_softmax(-1)
    ours = kl_div_topk(
        batch.student, cooled, indices, "sum", tail="renormalize", temperature=TEMPERATURE, mask=batch.mask
    )
    yield "sparse, zero", theirs, ours
    uniform = kit.MissingProbabilityHandling.SYMMETRIC_UNIFORM
    theirs = kit.sparse_kl_div_inner(batch.student, indices, logprobs, batch.mask, missing=uniform)
    yield (
        "sparse, symmetric_uniform",
        theirs,
        kl_div_topk(batch.student, *batch.top, "sum", tail="bucket", mask=batch.mask),
    )


def liger(batch: Batch) -> Iterator[Pair]:
    importlib.import_module("tests.bench.interpreted_liger").mend_interpreter()
    kernels, chunked = (importlib.import_module(f"liger_kernel.{name}") for name in ("transformers", "chunked_loss"))
    student, teacher, labels, mask = batch.student[0], batch.teacher[0], batch.labels[0], batch.mask[0]
    theirs = kernels.LigerJSD(BETA)(student.log_softmax(-1), teacher.log_softmax(-1), labels)
    yield "LigerJSD", theirs, js_div_from_logits(student, teacher, beta=BETA, mask=mask)
    theirs = kernels.LigerKLDIVLoss(reduction="batchmean")(student.log_softmax(-1), teacher.softmax(-1))
    yield "LigerKLDIVLoss", theirs, kl_div_from_logits(student, teacher)
    theirs = kernels.LigerFusedLinearJSD(BETA, temperature=TEMPERATURE)(*batch.layers, labels)
    yield (
        "LigerFusedLinearJSD",
        theirs,
        linear_distillation_loss(*batch.layers, labels, beta=BETA, temperature=TEMPERATURE),
    )
    theirs = chunked.LigerFusedLinearJSDLoss(0.25, 0.75, BETA, temperature=TEMPERATURE, compiled=False)(
        *batch.layers, labels
    )
    ours = linear_distillation_loss(
        *batch.layers, labels, beta=BETA, temperature=TEMPERATURE, label_weight=0.25, divergence_weight=0.75
    )
    yield "LigerFusedLinearJSDLoss", theirs, ours


def differences(batch: Batch, theirs: Any, ours: Any) -> list[float]:
    """Relative, of the value and of its gradient by the batch's leaves."""
    by_leaves = [torch.autograd.grad(loss.sum(), batch.leaves, retain_graph=True) for loss in (theirs, ours)]
    gradients = [torch.cat([each.flatten() for each in found]) for found in by_leaves]
    return [((mine - other).norm() / other.norm()).item() for other, mine in ((theirs, ours), gradients)]


def main() -> int:
    trainers: list[Callable[[Batch], Iterator[Pair]]] = [trl, peft, torchtune, verl, distillkit, liger]
    is_sound = True
    print(f"{'relative difference':44}{'value':>9}{'gradient':>10}")
    for trainer in trainers:
        batch = Batch()
        try:
            for name, theirs, ours in trainer(batch):
                value, gradient = differences(batch, theirs, ours)
                agrees = value <= TOLERANCE and gradient <= TOLERANCE
                print(f"{trainer.__name__:12}{name:32}{value:9.1e}{gradient:10.1e}{'' if agrees else '  MISMATCH'}")
                is_sound &= agrees
        except ModuleNotFoundError as missing:
            print(f"{trainer.__name__:12}missing: {missing}")
            is_sound = False
    return int(not is_sound)


if __name__ == "__main__":
    sys.exit(main())
