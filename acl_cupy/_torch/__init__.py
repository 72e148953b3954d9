"""The registered PyTorch operators and their gradients."""
