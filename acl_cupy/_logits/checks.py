"""Checks of the options that several losses take."""

from __future__ import annotations

import operator
from numbers import Integral, Real


def check_beta(beta: float) -> float:
    if isinstance(beta, bool) or not isinstance(beta, (float, int, Real)):
        raise TypeError(f"beta must be a real number, but is a {type(beta).__name__}")
    if not 0 <= beta <= 1:
        raise ValueError(f"beta must be from 0 to 1, but is {beta}")
    return float(beta)


def check_vocab_size(vocab_size: int | None) -> int | None:
    return None if vocab_size is None else check_integer("vocab_size", vocab_size, 1)


def check_ignore_index(ignore_index: int) -> int:
    return check_integer("ignore_index", ignore_index, -(2**63))


def check_integer(name: str, value: int, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise TypeError(f"{name} must be an integer, but is a {type(value).__name__}")
    number = value if isinstance(value, int) else operator.index(value)
    if not least <= number < 2**63:
        raise ValueError(f"{name} must be at least {least} and below 2**63, but is {number}")
    return number
