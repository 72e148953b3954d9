"""The checks that the KL functions share."""

from __future__ import annotations

from typing import Any

from .interop import Context
from .specs import Shape
from .types import REAL_TYPES
from .walk import axes

REAL_NAMES = "float16, bfloat16, float32 or float64"


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join([repr(choice) for choice in choices])}, but is {value!r}")


def accept_real(context: Context, name: str, array: Any) -> Any:
    array = context.accept(name, array)
    if context.dtype(array) not in REAL_TYPES:
        raise TypeError(f"{name} must hold {REAL_NAMES}, but holds {array.dtype}")
    return array


def broadcast_shape(input: Shape, target: Shape) -> Shape:
    try:
        return axes.broadcast_shape(input, target)
    except ValueError:
        raise ValueError(f"input and target must broadcast, but have shapes {(*input,)} and {(*target,)}") from None
