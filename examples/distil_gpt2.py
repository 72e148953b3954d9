"""Distils gpt2 into distilgpt2 for three steps, with a Hugging Face Trainer that accumulates gradients.

It needs PyTorch, transformers and accelerate, and downloads both models from Hugging Face (about 900 MB).
"""

import tempfile
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from acl_cupy.torch import linear_distillation_loss

TEXTS = [  # a prompt, and the completion to learn
    ("The ferry left the harbour", " a little after six."),
    ("While the fog lay on the water,", " most of the passengers stayed below with their coffee."),
    ("By noon", " the island was in sight."),
    ("Nobody on the quay", " had expected them so early in the day."),
]
IGNORED = -100


def head_of(model: Any, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The last hidden states, and the weight that makes logits of them."""
    # The whole model is called, for the sake of its wrappers, but it makes only the last token's logits.
    hidden = model(tokens, output_hidden_states=True, logits_to_keep=1, use_cache=False).hidden_states[-1]
    return hidden, getattr(model, "module", model).get_output_embeddings().weight


class Distiller(Trainer):
    def __init__(self, teacher: Any, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.teacher = teacher.to(self.args.device).eval().requires_grad_(False)
        # The Trainer then counts the labels of all of a step's batches, and leaves the division to compute_loss.
        self.model_accepts_loss_kwargs = True

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        tokens, labels = inputs["input_ids"], torch.nn.functional.pad(inputs["labels"][:, 1:], (0, 1), value=IGNORED)
        layers = *head_of(model, tokens), *head_of(self.teacher, tokens)
        loss = linear_distillation_loss(*layers, labels, "sum", beta=0.5, temperature=2, label_weight=0.1)
        # The count covers every process, and their gradients will be averaged.
        loss = loss * self.accelerator.num_processes / num_items_in_batch
        return (loss, None) if return_outputs else loss


def main() -> None:
    names = "distilbert/distilgpt2", "openai-community/gpt2"
    student, teacher = map(AutoModelForCausalLM.from_pretrained, names)
    encode = AutoTokenizer.from_pretrained(names[1]).encode
    pairs = [(encode(prompt), encode(completion)) for prompt, completion in TEXTS]
    data = [{"input_ids": prompt + rest, "labels": [IGNORED] * len(prompt) + rest} for prompt, rest in pairs]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=3,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=len(data),
            average_tokens_across_devices=True,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        Distiller(teacher, model=student, args=arguments, train_dataset=data).train()


if __name__ == "__main__":
    main()
