"""Gradients of the sparse functions, and plans as PyTorch operators."""
