"""Gradients of the functions that take or return sparse tensors.

Each is linear: a sum of scaled matrices, a change of layout, or a transpose. So an operand's gradient is the result's,
read at the operand's own entries, and every step of that is differentiable in turn. PyTorch's own steps will not do:
the backward pass of its compressed constructors makes the matrix dense, and that of `values()` has no derivative.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..._core.interop import context_for, untraced
from ..._core.interop.torch_compat import coo_indices, coo_values, needs_derivative, refuse_tracing
from ..._core.torch.operands import beside
from ..._core.torch.saving import save_tensors
from .. import sorting
from ..kernels.read_at import read_at
from ..libraries.family import Order
from ..libraries.tensors import TENSORS
from ..operands import describe
from ..structures.summation import Summation
from ..terms import as_python_number
from .features import Addition, require_its_features, suited_to
from .plans import as_real_as, conjugate, factor_gradient, from_first_to_second, note_sharing, planned_sum

_UNWAITING = sorting.transpose, sorting.csr2csc
# PyTorch's nodes, by name
_TRANSPOSITIONS = "TBackward0", "TransposeBackward0"
_TAKERS_OF_COO = "torch::autograd::AccumulateGrad", "ToSparseBackward1", "ToSparseCscBackward0"
_shared_values = WeakIdKeyDictionary()  # see `_for_one_use`


def linear(compute: Callable[..., Any], matrices: Sequence[Any], factors: Sequence[Any], transposes: bool) -> Any:
    """`compute(*matrices, *factors)`, which is the sum of the matrices, times their factors if they have any."""
    refuse_tracing("a sum or conversion of sparse tensors")
    factors = [beside(matrices[0], each) if isinstance(each, torch.Tensor) else each for each in factors]
    compute = suited_to(compute, matrices)
    if compute in _UNWAITING:
        _refuse_captured_duplicates(matrices[0])
    for each in (*matrices, *factors):
        if isinstance(each, torch.Tensor) and needs_derivative(each):
            lend = tuple(map(_lends_its_indices, matrices))
            result = _Linear.apply(_Map(compute, lend, transposes), *map(_for_one_use, matrices, lend), *factors)
            for matrix in filter(needs_derivative, matrices):  # only now, as `compute` names any other fault better
                _require_valid(matrix)
            return result
    return compute(*matrices, *factors)


def planned_matrix(structure: Any, values: Any) -> Any:
    refuse_tracing("plan.matrix")
    is_shared = structure.order == Order.CANONICAL
    if is_shared:
        matrix = structure.matrix(_plain(values))
        if values.numel() and matrix.values().data_ptr() != values.data_ptr():
            raise ValueError(
                "values must be contiguous, and not lazily conjugated or negated, for a sparse tensor to share them; "
                "pass values.clone(memory_format=torch.contiguous_format), and write any new values to that"
            )
    else:  # a transpose's, which is no valid tensor as it stands
        values = planned_sum(structure.without_duplicates, [values], None, None)
        flipped = structure.without_duplicates.matrix(_plain(values))  # PyTorch cannot transpose one with features
        arrays = flipped.crow_indices(), flipped.col_indices(), flipped.values()
        matrix = TENSORS.build("csc", (*structure.shape, *values.shape[1:]), arrays, Order.CANONICAL)
    matrix = _WithValues.apply(matrix, values) if needs_derivative(values) else matrix
    if is_shared:
        note_sharing(matrix, values)
    return matrix


def _refuse_captured_duplicates(a: Any) -> None:
    if a.is_sparse and a.is_cuda and not a.is_coalesced() and context_for("a", a).stream.is_capturing():
        raise ValueError(
            "a is not coalesced, and summing its duplicates waits for the device, which a capturing stream cannot do: "
            "coalesce it before the capture, or make a plan and apply that"
        )


def _require_valid(matrix: Any) -> None:
    """PyTorch's own backward passes rely on what a layout or a flag claims, so no gradient could be right otherwise."""
    if _claims_canonical(matrix) and not _is_canonical(matrix):
        claim = "is flagged as coalesced" if matrix.is_sparse else f"has the layout {matrix.layout}"
        raise ValueError(
            f"a tensor that needs a gradient and {claim} must have sorted indices and no duplicates, but has not; "
            "make it with torch.sparse_coo_tensor, and without is_coalesced=True"
        )


def _is_canonical(matrix: Any) -> bool:
    """Reads the indices, which waits."""
    operands = describe(("a",), [_rebuilt_bare(matrix.detach())], reads_values=False)
    operands.require_waiting()
    if not matrix.is_sparse:
        return operands.check_contents()[0]
    rows, columns = coo_indices(matrix.detach()).diff()
    return bool(((rows > 0) | ((rows == 0) & (columns > 0))).all())


class _Map(NamedTuple):
    compute: Callable[..., Any]
    lend: tuple[bool, ...]  # `_lends_its_indices`, of each matrix
    transposes: bool


class _Linear(torch.autograd.Function):
    """The operands are the matrices, and then their factors if they have any."""

    @staticmethod
    def forward(ctx: Any, linear_map: _Map, *operands: Any) -> Any:
        ctx.lend, ctx.transposes, ctx.takes_coo = linear_map.lend, linear_map.transposes, True
        result = linear_map.compute(*operands)
        are_saved = [torch.is_tensor(each) and not each.is_inference() for each in operands]
        ctx.others = [None if is_saved else _operand(each) for each, is_saved in zip(operands, are_saved, strict=True)]
        ctx.save_for_backward(*[each if is_saved else None for each, is_saved in zip(operands, are_saved, strict=True)])
        return result

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        operands = [n if each is None else each for each, n in zip(ctx.saved_tensors, ctx.others, strict=True)]
        (_, *needs), terms = ctx.needs_input_grad, len(ctx.lend)
        matrices, factors = operands[:terms], operands[terms:]
        matrix_needs, factor_needs = needs[:terms], needs[terms:]
        by_matrices, by_factors = list[Any]([None] * terms), list[Any]([None] * len(factors))
        for term, stored in enumerate(matrices):
            wants_matrix, wants_factor = matrix_needs[term], bool(factors) and factor_needs[term]
            if not (wants_matrix or wants_factor):
                continue
            is_kept = ctx.lend[term] and (wants_matrix or _is_canonical(stored))
            matrix = stored if is_kept else _widened(stored, grad.dtype) if wants_factor else _canonical(stored)
            entries = _read_at(grad, _rebuilt_bare(matrix.detach()).t() if ctx.transposes else matrix.detach())
            if wants_factor:
                by_factors[term] = factor_gradient(_Values.apply(matrix), entries, factors[term])
            if wants_matrix:
                scaled = entries * conjugate(factors[term]) if factors else entries
                pattern = matrix.detach() if is_kept else _as_coo(matrix.detach())
                by_matrices[term] = _WithValues.apply(pattern, as_real_as(scaled, stored.dtype).to(stored.dtype))
        return None, *by_matrices, *by_factors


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
        ctx.pattern, ctx.takes_coo = pattern, True
        save_tensors(ctx, values)
        return _rebuilt(pattern, _plain(values))

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[None, Any]:
        _ = ctx.saved_tensors  # raises if the values have changed, which the result's own version does not show
        return None, _read_at(grad, ctx.pattern)


class _Merged(torch.autograd.Function):
    """The values of one compressed pattern at the entries of another, or None unless both are valid and canonical."""

    @staticmethod
    def forward(ctx: Any, values: Any, source: Any, target: Any) -> Any:
        ctx.source, ctx.target = source, target
        return _merge(values.detach(), source, target)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, None, None]:
        values = _Merged.apply(grad, ctx.target, ctx.source)
        if values is None:
            raise ValueError("a gradient's indices must not change before it is differentiated, but did")
        return values, None, None


@untraced
def _merge(values: Any, source: Any, target: Any) -> Any:
    operands = describe(("grad", "a"), [source, target], reads_values=False)
    operands.require_waiting()
    context, (a, b) = operands.context, operands.matrices
    given = context.view(context.accept("grad", values), packed=True)
    program = read_at(context.stream.card, a.spec, b.spec, given.spec)
    indices = a.first.address, a.second.address, b.first.address, b.second.address
    found, is_refused = context.execute(program, *indices, given.address)
    if context.stream.read(is_refused.address, is_refused.shape, is_refused.dtype).any():
        return None
    return context.deliver(found)


def _plain(values: Any) -> Any:
    """As PyTorch's sparse kernels expect values to be."""
    return values.detach().resolve_conj().resolve_neg().contiguous()


def _rebuilt(pattern: Any, values: Any) -> Any:
    shape, (layout, first, second) = (*pattern.shape[:2], *values.shape[1:]), _indices(pattern)
    if layout == "coo":
        flags = {"check_invariants": False, "is_coalesced": pattern.is_coalesced()}
        return torch.sparse_coo_tensor(coo_indices(pattern), values, shape, **flags)
    return TENSORS.build(layout, shape, (first, second, values), Order.CANONICAL)


def _rebuilt_bare(pattern: Any) -> Any:
    """With no features, and values that nothing reads."""
    return _rebuilt(pattern, torch.empty_like(_indices(pattern)[2]))


def _operand(factor: Any) -> Any:
    """A tensor, or a number, which unlike NumPy's array of rank 0 cannot change before the backward pass."""
    if not isinstance(factor, torch.Tensor):
        return as_python_number("factor", factor)
    return factor.clone() if factor.is_inference() else factor  # which has no version that autograd could check


def _claims_canonical(matrix: Any) -> bool:
    """Whether its layout or its flag says that it stores single entries, in order, and each place at most once."""
    return matrix.layout not in (torch.sparse_bsr, torch.sparse_bsc) and TENSORS.must_be_canonical(matrix)


def _lends_its_indices(matrix: Any) -> bool:
    """Whether its gradient has its very index arrays. Any other gets a coalesced COO tensor.

    Duplicates would each get the whole gradient, to be added up later. And PyTorch can neither keep a CSC gradient nor
    add one to another, so a CSC tensor and its transposes get COO, provided that what made the tensor takes that.
    It adds CSR gradients that have features wrongly, so those go the same way.
    """
    if not (isinstance(matrix, torch.Tensor) and _claims_canonical(matrix)):
        return False
    if matrix.is_sparse or not matrix.requires_grad:
        return True
    node, is_csc = matrix.grad_fn, matrix.layout is torch.sparse_csc
    while node is not None and node.name() in _TRANSPOSITIONS:
        node, is_csc = node.next_functions[0][0], not is_csc
    takes_coo = node is None or hasattr(node, "takes_coo") or node.name() in _TAKERS_OF_COO
    return not (takes_coo and (is_csc or matrix.ndim > 2))


def _for_one_use(matrix: Any, lends: bool) -> Any:
    """A stand-in for a tensor whose gradient PyTorch cannot add. Those of all its uses add up in one dense tensor."""
    is_unaddable = lends and (matrix.layout is torch.sparse_csc or (matrix.ndim > 2 and not matrix.is_sparse))
    if not (is_unaddable and needs_derivative(matrix) and matrix.ndim - matrix.dense_dim() == 2):
        return matrix
    values: Any = _shared_values.get(matrix)
    is_current = values is not None and values.grad_fn.next_functions[0][0] is matrix.grad_fn
    if not (is_current and values.is_set_to(matrix.detach().values())):
        values = _shared_values[matrix] = _Values.apply(matrix)
    return _WithValues.apply(matrix.detach(), values)


def _canonical(matrix: Any) -> Any:
    return linear(sorting.tocsr, [matrix], (), False)


def _widened(matrix: Any, scaled: torch.dtype) -> Any:
    """Canonical, with duplicates summed as in a term of type `scaled`. In its own type they might wrap or overflow."""
    dtype = functools.reduce(torch.promote_types, (matrix.dtype, scaled, torch.float32))
    return linear(Addition(1, dtype), [matrix], (), False)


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


def _compressed(pattern: Any) -> Any:
    """A bare CSR or CSC tensor with a valid pattern's entries in the same order, or None if they are in no order."""
    if not pattern.is_sparse:
        return _rebuilt_bare(pattern)
    if not pattern.is_coalesced():
        return None
    rows, columns = coo_indices(pattern).contiguous()
    pointers = torch.searchsorted(rows, torch.arange(pattern.shape[0] + 1, device=rows.device))
    return TENSORS.build("csr", pattern.shape[:2], (pointers, columns, torch.empty_like(columns)), Order.CANONICAL)


def _read_at(grad: Any, pattern: Any) -> Any:
    """The elements of a dense or sparse matrix at the stored entries of `pattern`."""
    if grad.layout is torch.strided:
        return grad[_coordinates(pattern)]
    require_its_features(grad)
    grad = grad if _claims_canonical(grad) else _canonical(grad)
    (layout, *own), (wanted_layout, *wanted) = _indices(grad), _indices(pattern)
    if layout == wanted_layout and all(map(torch.Tensor.is_set_to, own, wanted)):
        return _Values.apply(grad)
    target = _compressed(pattern)
    if target is not None and target.layout is not grad.layout and not grad.dense_dim():
        by = _indices(target)[0]
        grad = linear(lambda each: sorting.canonical(describe(("grad",), [each]), by), [grad], (), False)
    values, source = _Values.apply(grad), _rebuilt_bare(grad.detach())
    is_mergeable = target is not None and target.layout is grad.layout
    if is_mergeable and (found := _Merged.apply(values, source, target)) is not None:
        return found
    if needs_derivative(grad):  # a plan takes any order and duplicates, but `_Values` has no derivative for them
        _require_valid(grad)
    both = describe(("grad", "a"), [source, _rebuilt_bare(pattern)], reads_values=False)
    return from_first_to_second(Summation(both, both.names, ("alpha", "beta"), None), values)
