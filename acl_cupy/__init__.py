"""Sparse addition, sparse transposes, dot products and KL divergence on NVIDIA GPUs."""

from ._version import __version__
from .arrays.dot import dot, vdot
from .arrays.kl_div import kl_div, kl_div_backward
from .arrays.kl_logits import kl_div_from_logits
from .arrays.sparse import Csr2cscPlan, Csrgeam2Plan, csr2csc, csrgeam2, plan_csr2csc, plan_csrgeam2, transpose

__all__ = [
    "Csr2cscPlan",
    "Csrgeam2Plan",
    "__version__",
    "csr2csc",
    "csrgeam2",
    "dot",
    "kl_div",
    "kl_div_backward",
    "kl_div_from_logits",
    "plan_csr2csc",
    "plan_csrgeam2",
    "transpose",
    "vdot",
]
