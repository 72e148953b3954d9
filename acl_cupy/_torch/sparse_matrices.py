"""Gradients of the functions that take or return sparse tensors.

Each is linear: a sum of scaled matrices, a change of layout, or a transpose. So an operand's gradient is the result's,
read at the operand's own entries, and every step of that is differentiable in turn. PyTorch's own steps will not do:
the backward pass of its compressed constructors makes the matrix dense, and that of `values()` has no derivative.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._compute.sparse import conversions
from .._compute.sparse.operands import describe
from .._compute.sparse.summation import Summation
from .._compute.sparse.terms import as_python_number
from .._interop.sparse import Order
from .._interop.sparse_tensors import TENSORS
from .._interop.torch_compat import coo_indices, coo_values, needs_derivative
from .sparse_plans import as_real_as, conjugate, factor_gradient, from_first_to_second, planned_sum


def linear(compute: Callable[..., Any], matrices: Sequence[Any], factors: Sequence[Any], transposes: bool) -> Any:
    """`compute(*matrices, *factors)`, which is the sum of the matrices, times their factors if they have any."""
    for each in (*matrices, *factors):
        if isinstance(each, torch.Tensor) and needs_derivative(each):
            return _Linear.apply(compute, len(matrices), transposes, *map(_without_blocks, matrices), *factors)
    return compute(*matrices, *factors)


def planned_matrix(structure: Any, values: Any) -> Any:
    if structure.order != Order.CANONICAL:  # a transpose's, which is no valid tensor as it stands
        summation = structure.without_duplicates
        return planned_matrix(summation, planned_sum(summation, [values], None, None)).transpose(0, 1)
    matrix = structure.matrix(_plain(values))
    return _WithValues.apply(matrix, values) if needs_derivative(values) else matrix


def _without_blocks(matrix: Any) -> Any:
    return matrix.to_sparse_coo() if getattr(matrix, "layout", None) in (torch.sparse_bsr, torch.sparse_bsc) else matrix


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Callable[..., Any], terms: int, transposes: bool, *operands: Any) -> Any:
        ctx.terms, ctx.transposes = terms, transposes
        ctx.numbers = [None if torch.is_tensor(each) else each for each in operands]
        ctx.save_for_backward(*[each if torch.is_tensor(each) else None for each in operands])
        return compute(*operands)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        operands = [n if each is None else each for each, n in zip(ctx.saved_tensors, ctx.numbers, strict=True)]
        matrices, factors, wanted = operands[: ctx.terms], operands[ctx.terms :], ctx.needs_input_grad[3:]
        gradients: list[Any] = [None] * len(operands)
        for term, stored in enumerate(matrices):
            wants_factor = bool(factors) and wanted[ctx.terms + term]
            if not (wanted[term] or wants_factor):
                continue
            matrix = _without_duplicates(stored)
            entries = _read_at(grad, matrix.detach().transpose(0, 1) if ctx.transposes else matrix.detach())
            if wants_factor:
                gradients[ctx.terms + term] = factor_gradient(_Values.apply(matrix), entries, factors[term])
            if wanted[term]:
                scaled = entries * conjugate(_operand(factors[term])) if factors else entries
                pattern = matrix.detach() if matrix.layout is stored.layout else _as_coo(matrix.detach())
                gradients[term] = _WithValues.apply(pattern, as_real_as(scaled, stored.dtype).to(stored.dtype))
        return None, None, None, *gradients


class _Values(torch.autograd.Function):
    """The values of a tensor that has no duplicates."""

    @staticmethod
    def forward(ctx: Any, matrix: Any) -> Any:
        ctx.pattern = matrix.detach()
        return (coo_values(ctx.pattern) if matrix.is_sparse else ctx.pattern.values()).detach()

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return _WithValues.apply(ctx.pattern, grad)


class _WithValues(torch.autograd.Function):
    """A tensor with the layout and the very index arrays of `pattern`, which has no duplicates."""

    @staticmethod
    def forward(ctx: Any, pattern: Any, values: Any) -> Any:
        ctx.pattern = pattern
        return _rebuilt(pattern, _plain(values))

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[None, Any]:
        return None, _read_at(grad, ctx.pattern)


def _plain(values: Any) -> Any:
    """As PyTorch's sparse kernels expect values to be."""
    return values.detach().resolve_conj().resolve_neg().contiguous()


def _rebuilt(pattern: Any, values: Any) -> Any:
    shape, (layout, first, second) = (*pattern.shape[:2], *values.shape[1:]), _indices(pattern)
    if layout == "coo":
        flags = {"check_invariants": False, "is_coalesced": pattern.is_coalesced()}
        return torch.sparse_coo_tensor(coo_indices(pattern), values, shape, **flags)
    return TENSORS.build(layout, shape, (first, second, values), Order.CANONICAL)


def _operand(factor: Any) -> Any:
    return factor if isinstance(factor, torch.Tensor) else as_python_number("factor", factor)


def _without_duplicates(matrix: Any) -> Any:
    """Each of several entries at one place would get the whole gradient, and PyTorch would then add them up."""
    return matrix if TENSORS.must_be_canonical(matrix) else linear(conversions.tocsr, [matrix], (), False)


def _indices(matrix: Any) -> tuple[str, Any, Any]:
    if matrix.is_sparse:
        rows, columns = coo_indices(matrix)
        return "coo", rows, columns
    if matrix.layout is torch.sparse_csr:
        return "csr", matrix.crow_indices(), matrix.col_indices()
    return "csc", matrix.ccol_indices(), matrix.row_indices()


def _coordinates(matrix: Any) -> tuple[Any, Any]:
    layout, first, second = _indices(matrix)
    if layout != "coo":
        first = torch.repeat_interleave(first.diff(), output_size=len(second))
    return (second, first) if layout == "csc" else (first, second)


def _as_coo(matrix: Any) -> Any:
    """A canonical CSR tensor's pattern."""
    indices = torch.stack(_coordinates(matrix)).long()
    return torch.sparse_coo_tensor(indices, matrix.values(), matrix.shape, check_invariants=False, is_coalesced=True)


def _read_at(grad: Any, pattern: Any) -> Any:
    """The elements of a dense or sparse matrix at the stored entries of `pattern`."""
    if grad.layout is torch.strided:
        return grad[_coordinates(pattern)]
    grad = _without_duplicates(_without_blocks(grad))
    values, (layout, *own), (wanted_layout, *wanted) = _Values.apply(grad), _indices(grad), _indices(pattern)
    if layout == wanted_layout and all(map(torch.Tensor.is_set_to, own, wanted)):
        return values
    # Neither pattern may have features.
    pairs = (grad.detach(), own[1]), (pattern, wanted[1])
    both = describe(("grad", "a"), [_rebuilt(matrix, indices) for matrix, indices in pairs], reads_values=False)
    return from_first_to_second(Summation(both, both.names, ("alpha", "beta"), None), values)
