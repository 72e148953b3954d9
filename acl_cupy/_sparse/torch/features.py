"""Sums and conversions of sparse tensors whose values have features. Each makes a plan, and applies it once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .. import sorting, sums
from ..libraries.family import Order
from ..libraries.tensors import TENSORS
from ..operands import Operands, array_names, describe, numbered, pattern_from
from ..structures.summation import Summation
from ..terms import Wanted

_FLIPPED = {"csr": "csc", "csc": "csr", "coo": "coo"}


@dataclass(frozen=True)
class Addition:
    """`sums.add`, of the matrices and then their factors if they have any."""

    terms: int
    dtype: Any

    def __call__(self, *operands: Any) -> Any:
        return sums.add(operands[: self.terms], operands[self.terms :] or None, self.dtype)

    def planned(self, *operands: Any) -> Any:
        matrices, factors = operands[: self.terms], operands[self.terms :] or None
        patterns = describe(numbered("matrices", self.terms), matrices, reads_values=False)
        return _sum(
            patterns, matrices, numbered("factors", self.terms), factors, sums.wanted_type(patterns, self.dtype)
        )


def suited_to(compute: Callable[..., Any], matrices: Sequence[Any]) -> Callable[..., Any]:
    """`compute`, or its counterpart if a matrix has features."""
    for matrix in matrices:
        if isinstance(matrix, torch.Tensor) and matrix.ndim > 2:
            return compute.planned if isinstance(compute, Addition) else _COUNTERPARTS[compute]
    return compute


def require_its_features(grad: Any) -> None:
    if grad.ndim > 2 and grad.layout is torch.sparse_csr and grad.detach().values().ndim == 1:
        raise RuntimeError(
            "PyTorch has added two gradients of a CSR tensor with features, and lost the features; "
            "call its values() or to_dense() once, and use what that gives as often as needed"
        )


def _csrgeam2(a: Any, b: Any, alpha: Any, beta: Any) -> Any:
    return _sum(describe(("a", "b"), (a, b), reads_values=False), (a, b), ("alpha", "beta"), (alpha, beta), "floating")


def _tocsr(a: Any) -> Any:
    return _sum(describe(("a",), (a,), reads_values=False), (a,))


def _transpose(a: Any) -> Any:
    operands = describe(("a",), (a,), reads_values=False)
    operands.require_waiting()
    operands.check_contents()  # while an error can name the arrays as the caller does
    spec, first, second, _ = operands.matrices[0]
    arrays = (second, first) if spec.layout == "coo" else (first, second)
    return _sum(operands._replace(matrices=[pattern_from(_FLIPPED[spec.layout], spec.shape[::-1], *arrays)]), (a,))


def _tocsc(a: Any) -> Any:
    flipped = _transpose(a)
    arrays = flipped.crow_indices(), flipped.col_indices(), flipped.values()
    return TENSORS.build("csc", a.shape, arrays, Order.CANONICAL)


def _sum(
    patterns: Operands,
    matrices: Sequence[Any],
    factor_names: tuple[str, ...] = ("factor",),
    factors: Sequence[Any] | None = None,
    wanted: Wanted = None,
) -> Any:
    names, values = [], []
    for name, matrix in zip(patterns.names, matrices, strict=True):
        if matrix.shape != matrices[0].shape:
            expected = f"{patterns.names[0]}'s shape {(*matrices[0].shape,)}"
            raise ValueError(f"{name} must have {expected}, but has shape {(*matrix.shape,)}")
        layout, *_, stored = TENSORS.take_apart(name, matrix)
        names.append(array_names(TENSORS, name, layout).values)
        values.append(stored)
    plan = Summation(patterns, tuple(names), factor_names, wanted)
    return plan.matrix(plan.apply(values, factors))


_COUNTERPARTS: dict[Callable[..., Any], Callable[..., Any]] = {
    sums.csrgeam2: _csrgeam2,
    sorting.tocsr: _tocsr,
    sorting.transpose: _transpose,
    sorting.tocsc: _tocsc,
    sorting.csr2csc: _tocsc,
}
