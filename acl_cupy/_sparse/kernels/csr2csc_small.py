from . import csr2csc


def plan(card, t):
    return csr2csc.is_small(card, t) or None
