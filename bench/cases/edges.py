"""The cases of operands that are not canonical CSR: sums of COO and of unsorted rows, A + Aᵀ, and `coalesce`."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

import acl_cupy

from ..method.machine import Machine, require
from ..method.measuring import Case, Contenders, Job
from ..results import OURS
from .expected import Expected
from .matrices import generate
from .operands import coo_matrix, coo_tensor, edge_tensors, matrix
from .sparse import SUM_TOLERANCE, SparseInput

# Estimates of what all the contenders and the reference hold at once, for an entry of one operand.
DEVICE_BYTES, HOST_BYTES = 340, 160
GEOMETRIC = "PyTorch Geometric"
_ENTRIES_PER_REPEAT = 8


class Operand(NamedTuple):
    stored: Any  # as the caller holds it
    canonical: Any  # the same matrix, from which the reference is quick to make


def sorted_coo(a: Any, _seed: int) -> Operand:
    stored = a.tocoo(copy=False)
    stored.has_canonical_format = True
    return Operand(stored, a)


def shuffled_coo(a: Any, seed: int) -> Operand:
    """Some entries are stored twice, as two halves."""
    order = np.random.default_rng(seed).permutation(a.nnz + a.nnz // _ENTRIES_PER_REPEAT)
    order = np.where(order < a.nnz, order, (order - a.nnz) * _ENTRIES_PER_REPEAT)
    coo = a.tocoo(copy=True)
    coo.data[: (order.size - a.nnz) * _ENTRIES_PER_REPEAT : _ENTRIES_PER_REPEAT] /= 2
    return Operand(scipy.sparse.coo_array((coo.data[order], (coo.row[order], coo.col[order])), shape=a.shape), a)


def unsorted_csr(a: Any, seed: int) -> Operand:
    """As picking a matrix's columns in another order leaves it."""
    labels = np.random.default_rng(seed).permutation(a.shape[1]).astype(a.indices.dtype)
    stored = scipy.sparse.csr_array((a.data, labels[a.indices], a.indptr), shape=a.shape)
    return Operand(stored, stored.sorted_indices())


class _Unsorted(SparseInput):
    """Every contender's result is sorted, with each place once."""

    def __init__(self, machine: Machine, operands: list[Operand], expected: Any) -> None:
        self.machine, self.expected = machine, Expected(machine, expected)
        self.stored, self.shape = [operand.stored for operand in operands], expected.shape

    def on_matrices(self, function: Callable[..., Any], error: Callable[[Any], float]) -> Job:
        """CuPy rebinds an operand to sorted arrays, which would leave the next call nothing to sort."""
        held = [(coo_matrix if a.format == "coo" else matrix)(self.machine, a) for a in self.stored]
        return Job(lambda: function(*map(copy.copy, held)), error)

    def tensors(self) -> list[Any]:
        """All are COO, since PyTorch's CSR must be sorted."""
        return [coo_tensor(self.machine, a.tocoo(copy=False)) for a in self.stored]

    def in_torch(self, function: Callable[..., Any]) -> Job:
        tensors, error = self.tensors(), self.expected.edges_error
        return Job(lambda: function(*tensors).coalesce(), lambda result: error((result.indices(), result.values())))

    def on_edges(self, function: Callable[..., Any]) -> Job:
        """The function takes each operand's indices and values, and returns such a pair."""
        parts = [part for a in self.stored for part in edge_tensors(self.machine, a.tocoo(copy=False))]
        return Job(partial(function, *parts), self.expected.edges_error)

    def geometric(self, name: str) -> Callable[..., Any]:
        self.machine.require_torch()
        return partial(getattr(require("torch_geometric.utils"), name), num_nodes=self.shape[0])

    def case(self, name: str, entries: int, contenders: Contenders, variant: str = "") -> Case:
        index, rows, nnz = 8 if variant else 4, self.shape[0], self.expected.nnz

        def nbytes(count: int, is_compressed: bool) -> int:
            return (index + 4) * count + index * (rows + 1 if is_compressed else count)

        result = nbytes(nnz, name == "add")
        floor = sum(nbytes(a.nnz, a.format == "csr" and not variant) for a in self.stored) + result
        return Case(name, "call", entries, floor, result, SUM_TOLERANCE, contenders, variant, rows)


class Sum(_Unsorted):
    """Of two operands, or of one and its transpose."""

    def __init__(self, machine: Machine, operands: list[Operand]) -> None:
        a, *others = (operand.canonical for operand in operands)
        super().__init__(machine, operands, a + (others[0] if others else a.T))

    def _cupy(self) -> Job:
        self.machine.require_cuda("cupyx.cusparse")
        return self.on_matrices(partial(_of_matrices, operator.add), self.expected.error)

    def _geometric(self) -> Job:
        if len(self.stored) == 1:
            return self.on_edges(self.geometric("to_undirected"))
        coalesce, cat = self.geometric("coalesce"), require("torch").cat
        return self.on_edges(lambda a, a_values, b, b_values: coalesce(cat([a, b], 1), cat([a_values, b_values])))

    def cases(self) -> Iterator[Case]:
        entries = self.stored[0].nnz + self.stored[-1].nnz
        on_matrices: Contenders = {
            OURS: lambda: self.on_matrices(partial(_of_matrices, acl_cupy.add), self.expected.error),
            "CuPy": self._cupy,
        }
        yield self.case("add", entries, on_matrices)
        on_tensors: Contenders = {
            OURS: lambda: self.whole_call(partial(_of_tensors, acl_cupy.add), *self.tensors()),
            "PyTorch": lambda: self.in_torch(partial(_of_tensors, operator.add)),
            GEOMETRIC: self._geometric,
        }
        yield self.case("add", entries, on_tensors, "PyTorch")


def _of_matrices(add: Callable[..., Any], a: Any, b: Any = None) -> Any:
    return add(a, a.T if b is None else b)


def _of_tensors(add: Callable[..., Any], a: Any, b: Any = None) -> Any:
    return add(a, a.t() if b is None else b)


class Coalesce(_Unsorted):
    def __init__(self, machine: Machine, operands: list[Operand]) -> None:
        super().__init__(machine, operands, operands[0].canonical)

    def _ours(self) -> Job:
        (a,) = self.stored
        parts = map(self.machine.arrays.asarray, (np.stack(a.coords), a.data))
        return Job(partial(acl_cupy.coalesce, *parts, self.shape), self.expected.edges_error)

    def _cupy(self) -> Job:
        def summed(a: Any) -> Any:
            a.sum_duplicates()
            return (a.row, a.col), a.data

        self.machine.require_cuda("cupyx.scipy.sparse")
        return self.on_matrices(summed, self.expected.edges_error)

    def cases(self) -> Iterator[Case]:
        yield self.case("coalesce", self.stored[0].nnz, {OURS: self._ours, "CuPy": self._cupy})
        on_tensors: Contenders = {
            OURS: lambda: self.on_edges(partial(acl_cupy.coalesce, shape=self.shape)),
            "PyTorch": lambda: self.in_torch(lambda a: a),
            GEOMETRIC: lambda: self.on_edges(self.geometric("coalesce")),
        }
        yield self.case("coalesce", self.stored[0].nnz, on_tensors, "PyTorch")


class Input(NamedTuple):
    operator: str
    name: str
    family: str
    store: Callable[[Any, int], Operand]
    operands: int

    def cases(self, machine: Machine, size: int) -> Iterator[Case]:
        machine.require_memory(DEVICE_BYTES * size, HOST_BYTES * size)
        operands = [self.store(generate(self.family, size, seed=seed), seed) for seed in (1, 2)[: self.operands]]
        return (Sum if self.operator == "add" else Coalesce)(machine, operands).cases()


INPUTS = (
    Input("add", "sorted COO", "uniform", sorted_coo, 2),
    Input("add", "shuffled COO", "uniform", shuffled_coo, 2),
    Input("add", "unsorted CSR", "uniform", unsorted_csr, 2),
    Input("add", "power-law edges + transpose", "power-law rows", shuffled_coo, 1),
    Input("coalesce", "power-law edges", "power-law rows", shuffled_coo, 1),
    Input("coalesce", "uniform edges", "uniform", shuffled_coo, 1),
)
OPERATORS = ("add", "coalesce")
