"""Sparse addition, sparse transposes, dot products and KL divergence on NVIDIA GPUs."""

from ._dots.api import dot, vdot, vecdot
from ._kl.api import kl_div, kl_div_backward
from ._logits.api import DistillationTerms, distillation_terms, js_div_from_logits, kl_div_from_logits, kl_div_topk
from ._logits.teachers import TopK
from ._sparse.api import add, coalesce, csr2csc, csrgeam2, tocsc, tocsr, transpose
from ._sparse.patch import patch_cupy
from ._sparse.plans import AddPlan, Csr2cscPlan, Csrgeam2Plan, plan_add, plan_csr2csc, plan_csrgeam2
from ._version import __version__

__all__ = [
    "AddPlan",
    "Csr2cscPlan",
    "Csrgeam2Plan",
    "DistillationTerms",
    "TopK",
    "__version__",
    "add",
    "coalesce",
    "csr2csc",
    "csrgeam2",
    "distillation_terms",
    "dot",
    "js_div_from_logits",
    "kl_div",
    "kl_div_backward",
    "kl_div_from_logits",
    "kl_div_topk",
    "patch_cupy",
    "plan_add",
    "plan_csr2csc",
    "plan_csrgeam2",
    "tocsc",
    "tocsr",
    "transpose",
    "vdot",
    "vecdot",
]
