"""Checks sparse results where they lie, because bringing each one to the host would take longer than timing it."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from acl_cupy._support.references import relative_error

from ..method.machine import Machine
from .operands import in_place, to_host


class Expected:
    """SciPy's matrix. The inputs' sums are exact in fp32, so it is the fp64 result too."""

    def __init__(self, machine: Machine, matrix: Any) -> None:
        self.machine, self.matrix, self.nnz = machine, matrix, matrix.nnz
        self._on_host = matrix.data, matrix.indptr, matrix.indices

    @cached_property
    def _on_device(self) -> list[Any]:
        return [self.machine.arrays.asarray(part) for part in self._on_host]

    @cached_property
    def _rows(self) -> Any:
        return self.machine.arrays.asarray(self.matrix.tocoo(copy=False).row)

    def _has(self, part: int, actual: Any) -> bool:
        expected = (self._on_host if isinstance(actual, np.ndarray) else self._on_device)[part]
        return actual.shape == expected.shape and bool((actual == expected).all())

    def values_error(self, values: Any) -> float:
        return 0.0 if self._has(0, values) else relative_error(to_host(values), self.matrix.data)

    def error(self, result: Any) -> float:
        """The error of the values, or infinity if an index array differs."""
        values, pointers, indices = in_place(self.machine, result)
        return self.values_error(values) if self._has(1, pointers) and self._has(2, indices) else np.inf

    def edges_error(self, result: Any) -> float:
        """The same for a pair of indices and values, which lie on the device."""
        rows, columns, values = map(self.machine.arrays.from_dlpack, (*result[0], result[1]))
        has_places = self._has(2, columns) and bool((rows == self._rows).all())
        return self.values_error(values) if has_places else np.inf
