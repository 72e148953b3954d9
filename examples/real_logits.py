"""This library's error and PyTorch's, against fp64, on the logits of distilgpt2 and gpt2.

It needs PyTorch and transformers, and downloads both models from Hugging Face (about 900 MB).
"""

from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import acl_cupy

STUDENT, TEACHER = "distilbert/distilgpt2", "openai-community/gpt2"
TEXT = (
    "The ferry left the harbour a little after six, while the fog still lay on the water. Most of the passengers "
    "stayed below with their coffee, but an old surveyor stood at the rail and counted the buoys as they passed. He "
    "had mapped this channel forty years earlier, with a lead line and a notebook, and he wanted to know how far the "
    "sandbanks had moved. According to the new chart, the deepest water now ran two hundred metres to the east. When "
    "the captain turned the wheel at exactly that point, he nodded, put away his pencil, and went down for breakfast."
)

Divergences = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def ours(student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
    return acl_cupy.kl_div_from_logits(student, teacher, "none")


def pytorch_in(dtype: torch.dtype) -> Divergences:
    def divergences(student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
        log_q, log_p = student.log_softmax(-1, dtype=dtype), teacher.log_softmax(-1, dtype=dtype)
        return torch.nn.functional.kl_div(log_q, log_p, reduction="none", log_target=True).sum(-1)

    return divergences


def evaluate(function: Divergences, student: torch.Tensor, teacher: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's divergence, and its gradient by the student's logits."""
    student = student.detach().requires_grad_()
    values = function(student, teacher)
    return values.detach().double(), torch.autograd.grad(values.sum(), student)[0].double()


def report(title: str, student: torch.Tensor, teacher: torch.Tensor) -> None:
    """The reference starts from the same rounded logits, so the errors are those of the loss alone."""
    exact, exact_gradient = evaluate(pytorch_in(torch.float64), student.double(), teacher.double())
    print(f"\n{title}, {student.dtype} logits: mean divergence {exact.mean():.3g}")
    print(f"  {'relative error':26}{'median token':>14}{'worst token':>14}{'gradient':>10}{'negative':>10}")
    contenders = {f"PyTorch in {dtype}": pytorch_in(dtype) for dtype in (student.dtype, torch.float32)}
    for name, function in {"acl_cupy": ours, **contenders}.items():
        values, gradient = evaluate(function, student, teacher)
        errors = (values / exact - 1).abs()
        gradient_error = (gradient - exact_gradient).norm() / exact_gradient.norm()
        print(f"  {name:26}{errors.median():14.1e}{errors.max():14.1e}{gradient_error:10.1e}{(values < 0).sum():10}")


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokens = AutoTokenizer.from_pretrained(TEACHER)(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        student, teacher = (
            AutoModelForCausalLM.from_pretrained(name)(tokens).logits[0].to(device) for name in (STUDENT, TEACHER)
        )
    print(f"{len(student)} tokens of {student.shape[-1]} words; PyTorch {torch.__version__} on {device}")
    for dtype in (torch.float32, torch.bfloat16):
        report("distilgpt2 against gpt2", student.to(dtype), teacher.to(dtype))
    # A student late in training. Centring first leaves bfloat16 enough digits to tell it from the teacher.
    student, teacher = (logits - logits.amax(-1, keepdim=True) for logits in (student, teacher))
    for dtype in (torch.float32, torch.bfloat16):
        report("99% of the way to gpt2", student.lerp(teacher, 0.99).to(dtype), teacher.to(dtype))


if __name__ == "__main__":
    main()
