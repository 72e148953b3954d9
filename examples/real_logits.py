"""Each loss's error, and PyTorch's, against fp64, on the logits of distilgpt2 and gpt2.

It needs PyTorch and transformers, and downloads both models from Hugging Face (about 900 MB).
"""

import math
import os
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import acl_cupy

STUDENT, TEACHER, K = "distilbert/distilgpt2", "openai-community/gpt2", 32
TEXT = (
    "The ferry left the harbour a little after six, while the fog still lay on the water. Most of the passengers "
    "stayed below with their coffee, but an old surveyor stood at the rail and counted the buoys as they passed. He "
    "had mapped this channel forty years earlier, with a lead line and a notebook, and he wanted to know how far the "
    "sandbanks had moved. According to the new chart, the deepest water now ran two hundred metres to the east. When "
    "the captain turned the wheel at exactly that point, he nodded, put away his pencil, and went down for breakfast."
)

PerToken = Callable[[Tensor], Tensor]  # from the student's logits, or their log-softmax, to a loss per token


def kl(log_q: Tensor, log_p: Tensor) -> Tensor:
    return torch.nn.functional.kl_div(log_q, log_p, reduction="none", log_target=True).sum(-1)


def jensen_shannon(log_q: Tensor, log_p: Tensor) -> Tensor:
    log_m = torch.logaddexp(log_q, log_p) - math.log(2)
    return (kl(log_m, log_p) + kl(log_m, log_q)) / 2


def top_k(log_q: Tensor, log_p: Tensor, indices: Tensor, tail: str) -> Tensor:
    log_q, log_p = log_q.gather(-1, indices), log_p.to(log_q.dtype)
    if tail == "bucket":
        log_q, log_p = (torch.cat([of, (-of.exp().sum(-1, keepdim=True)).log1p()], -1) for of in (log_q, log_p))
    return kl(log_q, log_p.log_softmax(-1) if tail == "renormalize" else log_p)


def losses(teacher: Tensor, labels: Tensor) -> dict[str, tuple[PerToken, PerToken]]:
    """This library's loss of the logits, and PyTorch's of their log-softmax."""
    logprobs, indices = teacher.log_softmax(-1, dtype=torch.float32).topk(K)
    return {
        "KL": (
            lambda x: acl_cupy.kl_div_from_logits(x, teacher, "none"),
            lambda log_q: kl(log_q, teacher.log_softmax(-1, dtype=log_q.dtype)),
        ),
        "Jensen-Shannon": (
            lambda x: acl_cupy.js_div_from_logits(x, teacher, "none"),
            lambda log_q: jensen_shannon(log_q, teacher.log_softmax(-1, dtype=log_q.dtype)),
        ),
        **{
            f"top-{K}, {tail}": (
                partial(
                    acl_cupy.kl_div_topk, target_logprobs=logprobs, target_indices=indices, reduction="none", tail=tail
                ),
                partial(top_k, log_p=logprobs, indices=indices, tail=tail),
            )
            for tail in ("drop", "bucket", "renormalize")
        },
        "cross-entropy": (
            lambda x: acl_cupy.distillation_terms(x, teacher, labels, "none").cross_entropy,
            lambda log_q: torch.nn.functional.nll_loss(log_q, labels, reduction="none"),
        ),
    }


def evaluate(function: PerToken, student: Tensor, softmax_type: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    """Each token's loss, and its gradient by the student's logits."""
    student = student.detach().requires_grad_()
    values = function(student if softmax_type is None else student.log_softmax(-1, dtype=softmax_type))
    return values.detach().double(), torch.autograd.grad(values.sum(), student)[0].double()


def report(title: str, student: Tensor, teacher: Tensor, labels: Tensor) -> None:
    """The reference starts from the same rounded logits, so the errors are those of the loss alone."""
    print(f"\n{title}, {student.dtype} logits")
    print(f"  {'relative error':52}{'median token':>14}{'worst token':>14}{'gradient':>10}{'negative':>10}")
    for loss, (ours, theirs) in losses(teacher, labels).items():
        exact, exact_gradient = evaluate(theirs, student.double(), torch.float64)
        results = {"acl_cupy": evaluate(ours, student)}
        results |= {
            f"PyTorch in {dtype}": evaluate(theirs, student, dtype)
            for dtype in dict.fromkeys([student.dtype, torch.float32])
        }
        for name, (values, gradient) in results.items():
            errors, negative = (values / exact - 1).abs(), ((values < 0) & (exact >= 0)).sum()
            gradient_error = (gradient - exact_gradient).norm() / exact_gradient.norm()
            row = f"{loss} ({exact.mean():.1e}), {name}"
            print(f"  {row:52}{errors.median():14.1e}{errors.max():14.1e}{gradient_error:10.1e}{negative:10}")


def main() -> None:
    on_gpu = torch.cuda.is_available() and os.environ.get("ACL_CUPY_DEVICE") != "emulator"
    device = "cuda" if on_gpu else "cpu"
    tokens = AutoTokenizer.from_pretrained(TEACHER)(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        student, teacher = (
            AutoModelForCausalLM.from_pretrained(name)(tokens).logits[0].to(device) for name in (STUDENT, TEACHER)
        )
    labels = tokens[0].roll(-1).to(device)
    print(f"{len(student)} tokens of {student.shape[-1]} entries; PyTorch {torch.__version__} on {device}")
    for dtype in (torch.float32, torch.bfloat16):
        report("distilgpt2 against gpt2", student.to(dtype), teacher.to(dtype), labels)
    # A student late in training. Centring first leaves bfloat16 enough digits to tell it from the teacher.
    student, teacher = (logits - logits.amax(-1, keepdim=True) for logits in (student, teacher))
    for dtype in (torch.float32, torch.bfloat16):
        report("99% of the way to gpt2", student.lerp(teacher, 0.99).to(dtype), teacher.to(dtype), labels)


if __name__ == "__main__":
    main()
