"""Sparse addition, sparse transposes, dot products and KL divergence on NVIDIA GPUs."""

from ._version import __version__
from .arrays.sparse import Csr2cscPlan, Csrgeam2Plan, csr2csc, csrgeam2, plan_csr2csc, plan_csrgeam2, transpose

__all__ = [
    "Csr2cscPlan",
    "Csrgeam2Plan",
    "__version__",
    "csr2csc",
    "csrgeam2",
    "plan_csr2csc",
    "plan_csrgeam2",
    "transpose",
]
