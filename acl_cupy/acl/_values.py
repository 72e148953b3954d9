"""Arguments that C passes by value: integers, flags and constants."""

from __future__ import annotations

import ctypes
from enum import Enum, IntEnum
from typing import Any, TypeVar

import numpy as np

from ._calls import Refusal, describe

INT64_MIN, INT64_MAX, SIZE_MAX = -(2**63), 2**63 - 1, 2**64 - 1

_Constant = TypeVar("_Constant", bound=IntEnum)


class Ref:
    """What C passes as `&variable`: a call that succeeds leaves its output in `value`."""

    __slots__ = ("value",)
    description = "a Ref, not its .value"

    def __init__(self, value: Any = None) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"Ref({self.value!r})"


def plain(value: Any) -> Any:
    """The Python number in a NumPy or ctypes scalar, None for a null pointer, and anything else as it is."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, ctypes._Pointer) and not value:
        return None
    return value.value if isinstance(value, ctypes._SimpleCData) else value


def integer(name: str, value: Any, low: int, high: int) -> int:
    if type(value) is int and low <= value <= high:
        return value
    number = plain(value.value if isinstance(value, Ref) else value)
    if isinstance(number, bool) or not isinstance(number, int) or not low <= number <= high:
        raise Refusal(name, f"be an integer from {low} to {high}", f"is {describe(number)}")
    return int(number)


def flag(name: str, value: Any) -> bool:
    number = value if type(value) is bool else plain(value)
    if not isinstance(number, int) or number not in (0, 1):
        raise Refusal(name, "be True or False", f"is {describe(number)}")
    return bool(number)


def listed(*constants: IntEnum) -> str:
    *others, last = (constant.name for constant in constants)
    return f"{', '.join(others)} or {last}" if others else last


def constant(name: str, value: Any, kind: type[_Constant]) -> _Constant:
    """A member of `kind`, or its number. A constant of another kind is refused whatever its number."""
    if type(value) is kind:
        return value
    number = plain(value)
    if isinstance(number, int) and not isinstance(number, bool | Enum) and number in tuple(kind):
        return kind(number)
    raise Refusal(name, f"be {listed(*kind)}", f"is {describe(number)}")
