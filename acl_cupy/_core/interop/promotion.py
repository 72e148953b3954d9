"""The types that each library gives to sums and scaled arrays."""

from __future__ import annotations

import numpy as np

from ..types import BFLOAT16, FLOAT32

FactorKind = type | np.dtype  # the class of a number, or the type of an array of rank 0


class Promotion:
    """NumPy's rules, which SciPy and CuPy follow. Equal rules are one object, so they may be part of a key."""

    def sum_type(self, first: np.dtype, second: np.dtype) -> np.dtype:
        try:
            return np.result_type(first, second)
        except np.exceptions.DTypePromotionError:  # such as bfloat16 with float16, which NumPy's `+` does in float32
            return np.result_type(*(FLOAT32 if dtype == BFLOAT16 else dtype for dtype in (first, second)))

    def product_type(self, values: np.dtype, factor: FactorKind) -> np.dtype:
        return (np.ones(1, values) * (np.ones((), factor) if isinstance(factor, np.dtype) else factor(1))).dtype


NUMPY_PROMOTION = Promotion()
