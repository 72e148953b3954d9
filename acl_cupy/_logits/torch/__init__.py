"""The losses as PyTorch operators."""
