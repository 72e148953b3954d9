"""The host's side of `products.cuh`: how a dot product of given types is multiplied, summed and stored."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._device import Card
from ..._device.declarations import Int, pack, struct
from ..plan import planner
from ..types import BFLOAT16, C_NAMES, FLOAT16, INTEGER_C_NAMES
from .reduce import REAL_TYPES

_FAST_FP64 = (80, 90, 100)  # the capabilities with fp64 at half of the fp32 rate; the others have 1/32 or 1/64

DOT_TYPES = C_NAMES | INTEGER_C_NAMES | {np.dtype(np.bool_): "u8"}

Signs = tuple[bool, bool, bool]  # whether to conjugate x, to conjugate y, and to negate the sum


@struct
class DotResult(NamedTuple):
    conjugates_x: Int
    conjugates_y: Int
    negates: Int
    is_complex: Int
    part_type: Int  # a value of REAL_TYPES
    integer_bytes: Int  # of an integer or boolean result
    is_boolean: Int


class Products(NamedTuple):
    spelled: str  # the kernel's template argument
    sum_bytes: int
    result: bytes  # a `DotResult`


@planner
def choose_products(card: Card, x_type: np.dtype, y_type: np.dtype, result_type: np.dtype, signs: Signs) -> Products:
    """All three types are keys of DOT_TYPES."""
    check_result_type(x_type, y_type, result_type)
    if result_type.kind in "biu":
        result = pack(DotResult(*signs, 0, 0, result_type.itemsize, result_type.kind == "b"))
        return Products("IntegerProducts", 8, result)
    result = pack(DotResult(*signs, result_type.kind == "c", REAL_TYPES[np.empty(0, result_type).real.dtype], 0, 0))
    types, sum_bytes = f"<{DOT_TYPES[x_type]}, {DOT_TYPES[y_type]}>", 16 if "c" in (x_type.kind, y_type.kind) else 8
    if any(dtype.kind in "iu" and dtype.itemsize == 8 for dtype in (x_type, y_type)):
        return Products(f"SplitProducts{types}", 2 * sum_bytes, result)
    if {x_type, y_type} <= {FLOAT16, BFLOAT16} and card.capability not in _FAST_FP64:
        return Products("SparingProducts", sum_bytes, result)
    return Products(f"FloatProducts{types}", sum_bytes, result)


def check_result_type(x_type: np.dtype, y_type: np.dtype, result_type: np.dtype, name: str = "dtype") -> None:
    """A result may be narrower than the operands, but not of a lower kind."""
    kinds = ["a boolean", "an integer", "a floating-point", "a complex"]
    *operands, result = ({"b": 0, "i": 1, "u": 1, "c": 3}.get(of.kind, 2) for of in (x_type, y_type, result_type))
    if result < max(operands):
        raise TypeError(
            f"the dot product of {x_type} and {y_type} needs {kinds[max(operands)]} result, but {name} is {result_type}"
        )
