"""The cases of a finite-element solver's set-up: summing element triplets, and a planned sum of three matrices."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
import scipy.sparse

import acl_cupy

from ..method.buffers import Compressed
from ..method.machine import Machine
from ..method.measuring import Case, Contenders, Job
from ..results import OURS
from . import vendor
from .expected import Expected
from .matrices import values_in_one_to_two
from .operands import coo_matrix, coo_tensor, matrix
from .sparse import SUM_TOLERANCE, SparseInput

_TRIPLETS_PER_SQUARE = 18


def element_triplets(size: int) -> Any:
    """About `size` triplets: nine for each triangle of a square grid, a triangle at a time."""
    side = math.isqrt(size // _TRIPLETS_PER_SQUARE) + 1
    corners = np.arange(side * side, dtype=np.int32).reshape(side, side)[:-1, :-1].reshape(-1, 1, 1)
    triangles = (corners + np.array([[0, 1, side], [1, side, side + 1]], np.int32)).reshape(-1, 3)
    places = triangles.repeat(3, axis=1).ravel(), np.tile(triangles, 3).ravel()
    values = values_in_one_to_two(places[0].size, np.random.default_rng(1))
    return scipy.sparse.coo_array((values, places), shape=(side * side, side * side))


class Triplets(SparseInput):
    def __init__(self, machine: Machine, a: Any) -> None:
        self.machine, self.a, self.expected = machine, a, Expected(machine, a.tocsr())

    def _coalesce(self) -> Job:
        """It leaves the rows uncompressed, which only the check does for it."""
        return Job(
            coo_tensor(self.machine, self.a).coalesce, lambda result: self.expected.error(result.to_sparse_csr())
        )

    def _case(self, index: int, contenders: Contenders, variant: str = "") -> Case:
        result = (index + 4) * self.expected.nnz + index * (self.a.shape[0] + 1)
        floor = (2 * index + 4) * self.a.nnz + result
        return Case("tocsr", "call", self.a.nnz, floor, result, SUM_TOLERANCE, contenders, variant, self.a.shape[0])

    def cases(self) -> Iterator[Case]:
        on_matrices: Contenders = {
            OURS: lambda: self.whole_call(acl_cupy.tocsr, coo_matrix(self.machine, self.a)),
            "CuPy": lambda: self.in_cupy(coo_matrix(self.machine, self.a).tocsr),
            "SciPy": lambda: self.whole_call(self.a.tocsr, on_host=True),
        }
        yield self._case(4, on_matrices)
        on_tensors: Contenders = {
            OURS: lambda: self.whole_call(acl_cupy.tocsr, coo_tensor(self.machine, self.a)),
            "PyTorch": self._coalesce,
        }
        yield self._case(8, on_tensors, "PyTorch")


class ThreeTerms(SparseInput):
    def __init__(self, machine: Machine, a: Any, b: Any, c: Any) -> None:
        self.machine, self.terms, self._first_two = machine, (a, b, c), a + b
        self.expected = Expected(machine, self._first_two + c)

    @cached_property
    def matrices(self) -> list[Any]:
        return [matrix(self.machine, term) for term in self.terms]

    def planned(self) -> Job:
        return self.into_values(acl_cupy.plan_add(*self.matrices), *(term.data for term in self.matrices))

    def cusparse(self, result: Compressed, captured: bool) -> vendor.Prepared:
        """Two sums of values alone, on structures that were counted before."""
        a, b, c = (Compressed.holding(self.machine, term) for term in self.terms)
        first_two, ones = Compressed.holding(self.machine, self._first_two), np.ones(2, np.float32)
        first, second = (
            vendor.csrgeam2(self.machine, self._first_two.shape, operands, ones, True, captured)
            for operands in ((a, b, first_two), (first_two, c, result))
        )
        first_two.buffers[0].spoil()
        return second._replace(run=lambda: (first.run(), second.run()))

    def cases(self) -> Iterator[Case]:
        entries, add = sum(term.nnz for term in self.terms), partial(functools.reduce, operator.add)
        contenders: Contenders = {
            OURS: self.planned,
            "cuSPARSE": partial(self.on_buffers, self.cusparse),
            "CuPy": lambda: self.in_cupy(add, self.matrices),
            "SciPy": lambda: self.whole_call(add, self.terms, on_host=True),
        }
        floor, rows = 4 * (entries + self.expected.nnz), self.terms[0].shape[0]
        yield Case("plan_add", "plan", entries, floor, 0, SUM_TOLERANCE, contenders, matrix_rows=rows)
