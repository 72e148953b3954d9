"""Sums of products over a walk: how operands of given types are multiplied, summed and stored. See `products.cuh`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .device import Card, Kernel
from .device.declarations import Address, Int, pack, struct
from .program import Program
from .specs import Shape, Spec, cached
from .types import BFLOAT16, FLOAT16, NUMBER_C_NAMES, REAL_TYPES
from .walk.packing import WalkTuning, spell_visitor
from .walk.schedule import SUM_PARAMETERS, schedule, walk_source

_FAST_FP64 = (80, 90, 100)  # the capabilities with fp64 at half of the fp32 rate; the others have 1/32 or 1/64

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


@cached
def choose_products(card: Card, x_type: np.dtype, y_type: np.dtype, result_type: np.dtype, signs: Signs) -> Products:
    """All three types are keys of NUMBER_C_NAMES."""
    check_result_type(x_type, y_type, result_type)
    if result_type.kind in "biu":
        result = pack(DotResult(*signs, 0, 0, result_type.itemsize, result_type.kind == "b"))
        return Products("IntegerProducts", 8, result)
    result = pack(DotResult(*signs, result_type.kind == "c", REAL_TYPES[np.empty(0, result_type).real.dtype], 0, 0))
    types, sum_bytes = (
        f"<{NUMBER_C_NAMES[x_type]}, {NUMBER_C_NAMES[y_type]}>",
        16 if "c" in (x_type.kind, y_type.kind) else 8,
    )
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


def _sample(products: str, x: str, y: str, size: int, is_float64: bool) -> tuple[str, str, int, bool]:
    """A sum down columns, where a thread holds several sums."""
    return products, spell_visitor(size, 4, (x, "aligned"), (y, "shifted"), None), size, is_float64


VECDOT = Kernel(
    walk_source("common/sum_products.cu"),
    "vecdot_kernel",
    {"x": Address, "y": Address, "result": DotResult} | SUM_PARAMETERS,
    "threads",
    samples=[
        _sample("SparingProducts", "BFloat16", "BFloat16", 4, False),
        _sample("FloatProducts<Complex<float>, Complex<float>>", "Complex<float>", "Complex<float>", 2, True),
        _sample("SplitProducts<u8, i64>", "u8", "i64", 2, True),
        _sample("IntegerProducts", "int", "int", 4, False),
    ],
)


@cached
def sum_products(card: Card, shape: Shape, x: Spec, y: Spec, out: Spec, signs: Signs) -> Program:
    """Sums `x * y`, broadcast to `shape`, over the last axes: those that `out` lacks."""
    p, products = Program(card), choose_products(card, x.dtype, y.dtype, out.dtype, signs)
    arrays = {"x": p.input(), "y": p.input(), "out": p.output(out)}
    if 0 in out.shape:
        return p
    lacking = len(shape) - len(out.shape)
    padded = out._replace(shape=out.shape + (1,) * lacking, strides=out.strides + (0,) * lacking)
    summed, is_float64 = [False] * len(out.shape) + [True] * lacking, max(x.dtype.itemsize, y.dtype.itemsize) >= 8
    walk = schedule(card, shape, summed, [x, y, None, padded, None], is_float64, products.sum_bytes)
    kernel = VECDOT.variant(WalkTuning.on(card), products.spelled, walk.visitor, walk.sums, is_float64)
    p.launch(kernel, walk.blocks, result=products.result, **arrays, **walk.sum_parameters(p))
    return p
