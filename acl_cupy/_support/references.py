"""What a result should be, from SciPy and fp64 NumPy, and how far from that it is."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import scipy.sparse


def widened(values: Any) -> np.ndarray:
    values = np.asarray(values)
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64, copy=False)


def expected_sum(a: Any, b: Any, alpha: float = 1, beta: float = 1) -> scipy.sparse.csr_array:
    """Through triplets, because SciPy's `a + b` drops the zeros that csrgeam2 keeps."""
    a, b = a.tocoo(), b.tocoo()
    # Multiplying a complex infinity by 1 would make a NaN of its other part.
    values = [widened(m.data) if scale == 1 else scale * widened(m.data) for m, scale in ((a, alpha), (b, beta))]
    coordinates = np.concatenate([a.row, b.row]), np.concatenate([a.col, b.col])
    return scipy.sparse.coo_array((np.concatenate(values), coordinates), shape=a.shape).tocsr()


def relative_error(actual: Any, expected: Any) -> float:
    """The largest difference over the largest expected magnitude. Shapes, infinities and NaNs must agree."""
    actual, expected = widened(actual), widened(expected)
    if actual.shape != expected.shape:
        return math.inf
    finite = np.isfinite(expected)
    if not finite.all():
        if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
            return math.inf
        actual, expected = actual[finite], expected[finite]
    difference, scale = (float(np.abs(values).max(initial=0)) for values in (actual - expected, expected))
    if not difference:
        return 0.0
    return difference / scale if scale and math.isfinite(difference) else math.inf


def sparse_error(actual: Any, expected: Any) -> float:
    """The error of the values, or infinity if an index array differs."""
    if not (np.array_equal(actual.indptr, expected.indptr) and np.array_equal(actual.indices, expected.indices)):
        return math.inf
    return relative_error(actual.data, expected.data)
