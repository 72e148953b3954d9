"""Sparse addition, sparse transposes, dot products and KL divergence on NVIDIA GPUs."""

from ._version import __version__

__all__ = ["__version__"]
