"""Gradients of the functions that take or return sparse tensors.

Each is linear: a sum of scaled matrices, a change of layout, or a transpose. So an operand's gradient is the result's,
read at the operand's own entries, and every step of that is differentiable in turn. PyTorch's own steps will not do:
the backward pass of its compressed constructors makes the matrix dense, and that of `values()` has no derivative.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._compute.sparse import conversions, sums
from .._compute.sparse.operands import describe
from .._compute.sparse.summation import Summation
from .._compute.sparse.terms import as_python_number
from .._interop.sparse import Order
from .._interop.sparse_tensors import TENSORS
from .._interop.torch_compat import coo_indices, coo_values, needs_derivative
from .derivatives import save_tensors
from .operands import beside
from .sparse_plans import as_real_as, conjugate, factor_gradient, from_first_to_second, planned_sum


def linear(compute: Callable[..., Any], matrices: Sequence[Any], factors: Sequence[Any], transposes: bool) -> Any:
    """`compute(*matrices, *factors)`, which is the sum of the matrices, times their factors if they have any."""
    factors = [beside(matrices[0], each) if isinstance(each, torch.Tensor) else each for each in factors]
    for each in (*matrices, *factors):
        if isinstance(each, torch.Tensor) and needs_derivative(each):
            return _Linear.apply(compute, len(matrices), transposes, *matrices, *factors)
    return compute(*matrices, *factors)


def planned_matrix(structure: Any, values: Any) -> Any:
    if structure.order != Order.CANONICAL:  # a transpose's, which is no valid tensor as it stands
        values = planned_sum(structure.without_duplicates, [values], None, None)
        flipped = structure.without_duplicates.matrix(_plain(values))  # PyTorch cannot transpose one with features
        arrays = flipped.crow_indices(), flipped.col_indices(), flipped.values()
        matrix = TENSORS.build("csc", (*structure.shape, *values.shape[1:]), arrays, Order.CANONICAL)
    else:
        matrix = structure.matrix(_plain(values))
    return _WithValues.apply(matrix, values) if needs_derivative(values) else matrix


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Callable[..., Any], terms: int, transposes: bool, *operands: Any) -> Any:
        ctx.terms, ctx.transposes = terms, transposes
        result = compute(*operands)
        are_saved = [torch.is_tensor(each) and not each.is_inference() for each in operands]
        ctx.others = [None if is_saved else _operand(each) for each, is_saved in zip(operands, are_saved, strict=True)]
        ctx.save_for_backward(*[each if is_saved else None for each, is_saved in zip(operands, are_saved, strict=True)])
        return result

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        operands = [n if each is None else each for each, n in zip(ctx.saved_tensors, ctx.others, strict=True)]
        matrices, factors, wanted = operands[: ctx.terms], operands[ctx.terms :], ctx.needs_input_grad[3:]
        gradients: list[Any] = [None] * len(operands)
        for term, stored in enumerate(matrices):
            wants_factor = bool(factors) and wanted[ctx.terms + term]
            if not (wanted[term] or wants_factor):
                continue
            is_kept = _lends_its_indices(stored)
            matrix = stored if is_kept else _widened(stored, grad.dtype) if wants_factor else _canonical(stored)
            entries = _read_at(grad, matrix.detach().transpose(0, 1) if ctx.transposes else matrix.detach())
            if wants_factor:
                gradients[ctx.terms + term] = factor_gradient(_Values.apply(matrix), entries, factors[term])
            if wanted[term]:
                scaled = entries * conjugate(factors[term]) if factors else entries
                pattern = matrix.detach() if is_kept else _as_coo(matrix.detach())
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
        save_tensors(ctx, values)
        return _rebuilt(pattern, _plain(values))

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[None, Any]:
        _ = ctx.saved_tensors  # raises if the values have changed, which the result's own version does not show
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
    """A tensor, or a number, which unlike NumPy's array of rank 0 cannot change before the backward pass."""
    return factor if isinstance(factor, torch.Tensor) else as_python_number("factor", factor)


def _is_entrywise(matrix: Any) -> bool:
    """Whether it stores single entries, and each place at most once."""
    return matrix.layout not in (torch.sparse_bsr, torch.sparse_bsc) and TENSORS.must_be_canonical(matrix)


def _lends_its_indices(matrix: Any) -> bool:
    """Whether its gradient has its very index arrays. Any other gets a coalesced COO tensor.

    Duplicates would each get the whole gradient, to be added up later; and PyTorch cannot keep a CSC `.grad`.
    """
    return _is_entrywise(matrix) and not (matrix.layout is torch.sparse_csc and matrix.is_leaf)


def _canonical(matrix: Any) -> Any:
    return linear(conversions.tocsr, [matrix], (), False)


def _widened(matrix: Any, scaled: torch.dtype) -> Any:
    """Canonical, with duplicates summed as in a term of type `scaled`. In its own type they might wrap or overflow."""
    dtype = functools.reduce(torch.promote_types, (matrix.dtype, scaled, torch.float32))
    return linear(lambda each: sums.add((each,), None, dtype), [matrix], (), False)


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
    grad = grad if _is_entrywise(grad) else _canonical(grad)
    values, (layout, *own), (wanted_layout, *wanted) = _Values.apply(grad), _indices(grad), _indices(pattern)
    if layout == wanted_layout and all(map(torch.Tensor.is_set_to, own, wanted)):
        return values
    # Neither pattern may have features.
    pairs = (grad.detach(), torch.empty_like(own[1])), (pattern, torch.empty_like(wanted[1]))
    both = describe(("grad", "a"), [_rebuilt(*pair) for pair in pairs], reads_values=False)
    return from_first_to_second(Summation(both, both.names, ("alpha", "beta"), None), values)
