"""The types, values and factors of a sparse sum, for the planned call and the unplanned one."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from ..._interop import Context
from ..._interop.context import type_name
from ..._ops.plan import Array
from ..._ops.sparse.csrgeam2 import Scalar, scalar, scalar_at
from ..._ops.sparse.planned_sum import OPERAND_TYPES
from ..._ops.types import BFLOAT16, COMPLEX64, COMPLEX128, FLOAT32, FLOAT64

_NUMBERS = (int, float, complex, np.number, np.bool_, BFLOAT16.type, numbers.Number)


class Terms:
    """alpha a + beta b. The factors do not widen the result, except to make it complex."""

    def __init__(self, context: Context, values: dict[str, Any], alpha: Any, beta: Any) -> None:
        """`values` are A's and B's by name, already accepted."""
        self._context, self._views = context, list[Array]()
        self.inputs = dict(values)  # every array that the sum reads, as a vector
        for name, array in values.items():
            self._check_type(name, array)
        factors = self._accept("alpha", alpha), self._accept("beta", beta)
        self.dtype = context.promote(*values.values())
        if factors[0][1] or factors[1][1]:
            self.dtype = COMPLEX128 if self.dtype in (FLOAT64, COMPLEX128) else COMPLEX64
        self.alpha, self.beta = self._scalar(factors[0][0]), self._scalar(factors[1][0])

    def _check_type(self, name: str, array: Any) -> None:
        if self._context.dtype(array) not in OPERAND_TYPES:
            raise TypeError(
                f"{name} must hold integers, or real or complex floats of 16 to 64 bits, but its type is {array.dtype}"
            )

    def _accept(self, name: str, factor: Any) -> tuple[Any, bool]:
        """The factor as a Python complex or an accepted array, and whether its type is complex."""
        if isinstance(factor, np.ndarray) and not factor.ndim:
            factor = factor[()]
        if isinstance(factor, _NUMBERS):
            try:
                return complex(factor), isinstance(factor, complex | np.complexfloating)  # type: ignore[arg-type]
            except OverflowError:
                raise ValueError(f"{name} must fit a float64, but is larger") from None
        if not hasattr(factor, "shape"):
            raise TypeError(f"{name} must be a number or an array of rank 0, but its type is {type_name(factor)}")
        if len(factor.shape):
            raise ValueError(f"{name} must be a number or an array of rank 0, but has shape {tuple(factor.shape)}")
        factor = self._context.accept(name, factor)
        self._check_type(name, factor)
        self.inputs[name] = factor[None]
        return factor, self._context.dtype(factor).kind == "c"

    def _scalar(self, factor: Any) -> Scalar:
        if isinstance(factor, complex):
            return scalar(factor)
        self._views.append(self._context.view(factor, FLOAT32 if self.dtype.itemsize == 2 else self.dtype))
        return scalar_at(self._views[-1].address, self._views[-1].dtype)
