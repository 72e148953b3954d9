"""The sparse half of the array API."""

from .plans import Csr2cscPlan, Csrgeam2Plan, plan_csr2csc, plan_csrgeam2
from .sums import csrgeam2
from .transposes import csr2csc, transpose

__all__ = ["Csr2cscPlan", "Csrgeam2Plan", "csr2csc", "csrgeam2", "plan_csr2csc", "plan_csrgeam2", "transpose"]
