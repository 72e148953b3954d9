"""Sparse addition, sparse transposes, dot products and KL divergence on NVIDIA GPUs."""

from ._api.dots import dot, vdot, vecdot
from ._api.kl_div import kl_div, kl_div_backward
from ._api.logits import DistillationTerms, distillation_terms, js_div_from_logits, kl_div_from_logits, kl_div_topk
from ._compute.sparse import Csr2cscPlan, Csrgeam2Plan, csr2csc, csrgeam2, plan_csr2csc, plan_csrgeam2, transpose
from ._version import __version__

__all__ = [
    "Csr2cscPlan",
    "Csrgeam2Plan",
    "DistillationTerms",
    "__version__",
    "csr2csc",
    "csrgeam2",
    "distillation_terms",
    "dot",
    "js_div_from_logits",
    "kl_div",
    "kl_div_backward",
    "kl_div_from_logits",
    "kl_div_topk",
    "plan_csr2csc",
    "plan_csrgeam2",
    "transpose",
    "vdot",
    "vecdot",
]
