"""Pointwise KL divergence."""
