"""Sparse sums and transposes."""
