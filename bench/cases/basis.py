"""The cases of many dots against one vector, as a Krylov solver takes them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np

import acl_cupy
from acl_cupy._support.references import relative_error, widened

from ..method.machine import Machine
from ..method.measuring import Case, Contenders, Job
from ..results import OURS
from .operands import tensor, to_host

VECTORS = 30
LAYOUTS = ("rows", "columns")
_TOLERANCE = 1e-5


class Basis:
    """Zero-mean vectors, `nbytes` together, stored as the rows or as the columns of a row-major array."""

    def __init__(self, machine: Machine, layout: str, nbytes: int) -> None:
        random, length = np.random.default_rng(1), nbytes // 4 // VECTORS
        self.machine, self._is_in_rows = machine, layout == "rows"
        self.stored = random.standard_normal((VECTORS, length) if self._is_in_rows else (length, VECTORS), np.float32)
        self.x = random.standard_normal(length, np.float32)
        self.expected = np.einsum("ij,j", self._operands(np.asarray)[0], widened(self.x), dtype=np.float64)

    def _operands(self, hold: Callable[[np.ndarray], Any]) -> tuple[Any, Any]:
        stored = hold(self.stored)
        return stored if self._is_in_rows else stored.T, hold(self.x)

    @cached_property
    def arrays(self) -> tuple[Any, Any]:
        return self._operands(self.machine.arrays.asarray)

    @cached_property
    def tensors(self) -> tuple[Any, Any]:
        return self._operands(partial(tensor, self.machine))

    def whole_call(self, function: Callable[..., Any], *operands: Any, on_host: bool = False) -> Job:
        run = partial(function, *operands)
        return Job(run, lambda result: relative_error(to_host(result), self.expected), on_host=on_host)

    def _gemv(self) -> Job:
        gemv = self.machine.require_cuda("cupy.cublas").gemv

        def product(basis: Any, x: Any) -> Any:
            gemv("N", 1, basis, x, 0, result := self.machine.arrays.empty(VECTORS, np.float32))
            return result

        return self.whole_call(product, *self.arrays)

    def cases(self) -> Iterator[Case]:
        sizes = self.stored.size, self.stored.nbytes + self.x.nbytes, 4 * VECTORS
        on_arrays: Contenders = {
            OURS: lambda: self.whole_call(acl_cupy.vecdot, *self.arrays),
            "cuBLAS": self._gemv,
            "NumPy": lambda: self.whole_call(np.matmul, *self._operands(np.asarray), on_host=True),
        }
        yield Case("vecdot", "call", *sizes, _TOLERANCE, on_arrays)
        on_tensors: Contenders = {
            OURS: lambda: self.whole_call(acl_cupy.vecdot, *self.tensors),
            "PyTorch": lambda: self.whole_call(self.machine.require_torch().linalg.vecdot, *self.tensors),
        }
        yield Case("vecdot", "call", *sizes, _TOLERANCE, on_tensors, "PyTorch")
