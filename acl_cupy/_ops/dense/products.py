"""The host's side of `products.cuh`: how a dot product of given types is multiplied, summed and stored."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._device import Card
from ..._device.declarations import Int, struct
from ..plan import planner
from ..types import BFLOAT16, C_NAMES, COMPLEX128, FLOAT16
from .reduce import REAL_TYPES

_FAST_FP64 = (80, 90, 100)  # the capabilities with fp64 at half of the fp32 rate; the others have 1/32 or 1/64

# For the compilation test: each type with itself, which holds the most registers, the widest mix, and slow fp64.
SAMPLES = [*((dtype, dtype, True) for dtype in C_NAMES), (BFLOAT16, COMPLEX128, True), (FLOAT16, BFLOAT16, False)]

Signs = tuple[bool, bool, bool]  # whether to conjugate x, to conjugate y, and to negate the sum


@struct
class DotResult(NamedTuple):
    conjugates_x: Int
    conjugates_y: Int
    negates: Int
    is_complex: Int
    part_type: Int  # a value of REAL_TYPES


class Products(NamedTuple):
    spelled: str  # the kernel's template argument
    sum_bytes: int
    result: DotResult


def spell_products(x_type: np.dtype, y_type: np.dtype, has_fast_fp64: bool = True) -> str:
    if x_type.itemsize == y_type.itemsize == 2 and not has_fast_fp64:
        return "SparingProducts"
    return f"FloatProducts<{C_NAMES[x_type]}, {C_NAMES[y_type]}>"


@planner
def choose_products(card: Card, x_type: np.dtype, y_type: np.dtype, result_type: np.dtype, signs: Signs) -> Products:
    sum_is_complex, is_complex = "c" in (x_type.kind, y_type.kind), result_type.kind == "c"
    if sum_is_complex and not is_complex:
        raise TypeError(f"the dot product of {x_type} and {y_type} needs a complex result, not {result_type}")
    result = DotResult(*signs, is_complex, REAL_TYPES[np.empty(0, result_type).real.dtype])
    return Products(spell_products(x_type, y_type, card.capability in _FAST_FP64), 16 if sum_is_complex else 8, result)
