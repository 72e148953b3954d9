from ..._core.program import Program
from . import csr2csc


def after(card, t, route):
    p = Program(card)
    source, out = csr2csc.declared(p)
    csr2csc.mark_faults(p, t, source, out.first)
    return csr2csc.as_plan(p)
