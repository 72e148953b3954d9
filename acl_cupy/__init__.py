"""Sparse addition, sparse transposes, dot products and KL divergence on NVIDIA GPUs."""

from ._api.dots import dot, vdot, vecdot
from ._api.kl_div import kl_div, kl_div_backward
from ._api.logits import kl_div_from_logits
from ._compute.sparse import Csr2cscPlan, Csrgeam2Plan, csr2csc, csrgeam2, plan_csr2csc, plan_csrgeam2, transpose
from ._version import __version__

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
    "vecdot",
]
