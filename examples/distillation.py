"""Distils a small network into a smaller one, with `acl_cupy.kl_div_from_logits` as the loss. It needs PyTorch."""

from collections.abc import Callable

import torch

import acl_cupy

FEATURES, CLASSES, BATCH, TEMPERATURE = 16, 10, 128, 2.0

Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def distillation_loss(student_logits: torch.Tensor, teacher_logits: torch.Tensor) -> torch.Tensor:
    # The factor keeps the gradient's size independent of the temperature.
    return TEMPERATURE**2 * acl_cupy.kl_div_from_logits(student_logits, teacher_logits, temperature=TEMPERATURE)


def network(hidden: int) -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(FEATURES, hidden), torch.nn.Tanh(), torch.nn.Linear(hidden, CLASSES))


def usable_device() -> str:
    if not torch.cuda.is_available():
        return "cpu"
    try:
        acl_cupy.dot(*torch.ones(2, 1, device="cuda"))
    except TypeError:  # acl_cupy is on its emulator, which cannot read a GPU's memory
        return "cpu"
    return "cuda"


def distil(loss_of: Loss, steps: int) -> tuple[list[float], float]:
    """The loss at each step, and the share of new inputs on which the two networks then choose the same class."""
    torch.manual_seed(0)
    device = usable_device()
    teacher, student = network(128).to(device).requires_grad_(False), network(24).to(device)
    teacher[-1].weight *= 10  # an untrained teacher would favour no class
    optimizer = torch.optim.Adam(student.parameters(), lr=0.02)
    curve = []
    for _ in range(steps):
        inputs = torch.randn(BATCH, FEATURES, device=device)
        loss = loss_of(student(inputs), teacher(inputs))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        curve.append(loss.detach())
    inputs = torch.randn(2000, FEATURES, device=device)
    agreement = (student(inputs).argmax(-1) == teacher(inputs).argmax(-1)).float().mean()
    return torch.stack(curve).tolist(), agreement.item()


def main() -> None:
    curve, agreement = distil(distillation_loss, steps=201)
    for step in range(0, len(curve), 50):
        print(f"step {step:3}: loss {curve[step]:.4f}")
    print(f"the student agrees with its teacher on {agreement:.0%} of new inputs")


if __name__ == "__main__":
    main()
