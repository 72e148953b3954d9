"""What the released PyTorch operators save."""

from .logits import losses


def saved_size(tokens: int) -> int:
    return losses.saved_size(losses.Loss(), tokens)
