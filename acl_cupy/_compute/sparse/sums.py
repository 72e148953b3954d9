"""Sparse addition."""

from __future__ import annotations

from typing import Any

from ..._interop import untraced
from ..._ops.plan import Array, packed_spec
from ..._ops.sizes import INT32_MAX
from ..._ops.sparse import csrgeam2 as merge
from ..._ops.sparse import planned_sum
from ..._ops.sparse.csr import Csr
from . import direct
from .call import INT32, Call
from .containers import take_apart
from .operand import Operand
from .ordering import PLACES, Payload, Rows, join_duplicates, sorted_rows
from .terms import Terms


class Union:
    """The pattern of a sum: the operands in canonical order, and C's arrays with its pointers filled in."""

    def __init__(self, a: Any, b: Any) -> None:
        containers = take_apart("a", a), take_apart("b", b)
        containers[0].check_matches(containers[1])
        self.call, self.shape = Call(containers[0]), containers[0].shape
        self.a, self.b = (Operand(self.call, container) for container in containers)
        self.is_wide = self.a.is_wide or self.b.is_wide
        self.call.require_waiting()

    def count(self, payloads: tuple[Payload, Payload] = (PLACES, PLACES)) -> None:
        """`payloads` go with the operands that prove canonical; any other carries its places."""
        call, operands, rows = self.call, (self.a, self.b), self.shape[0]
        for operand in operands:
            operand.load(check=True)
        if call.is_strict:
            call.settle()
        self.pointers = call.context.empty(packed_spec((rows + 1,), INT32))
        self.scratch = call.context.scratch(merge.most_scratch_bytes(call.stream.card.multiprocessors))
        # Most matrices are canonical, so the count starts before the check has answered, and one wait serves both.
        hopeful = [operand.canonical is None and operand.layout != "coo" for operand in operands]
        self.rows = [self._arrange(*each) for each in zip(operands, payloads, hopeful, strict=True)]
        entries = self._count()
        if mistaken := [side for side in range(2) if hopeful[side] and not operands[side].canonical]:
            for side in mistaken:
                self.rows[side] = self._arrange(operands[side], PLACES, hopeful=False)
            entries = self._count()
        if entries < 0:
            raise ValueError(f"a + b may have at most {INT32_MAX} entries (int32), but has more")
        self.indices = call.context.empty(packed_spec((entries,), INT32))
        self.c = Csr(self.pointers.address, self.indices.address, entries)

    def _arrange(self, operand: Operand, payload: Payload, hopeful: bool) -> Rows:
        if hopeful and operand.layout == "csr":
            return Rows(operand.stored, payload)
        if hopeful or operand.canonical:
            return sorted_rows(operand, payload)
        return join_duplicates(self.call, self.shape[0], sorted_rows(operand, PLACES))

    @property
    def patterns(self) -> tuple[int, Csr, Csr]:
        return self.shape[0], self.rows[0].pattern, self.rows[1].pattern

    def _count(self) -> int:
        merge.count(self.call.stream, *self.patterns, self.pointers.address, 0, self.call.total_address(), self.scratch)
        return self.call.settle(total=True)


def _payload(values: Array, terms: Terms) -> Payload:
    """Values travel with their entries if the fused kernel could read them afterwards."""
    travel = values.dtype == terms.dtype and values.strides == (1,) and values.dtype.itemsize <= 8
    return Payload(values.address, values.dtype.itemsize, holds_values=True) if travel else PLACES


def _term(values: Array, rows: Rows) -> planned_sum.Operand:
    if rows.payload.holds_values:
        return planned_sum.Operand(rows.payload.address, 1, 0, 0, rows.pattern.entries)
    return planned_sum.Operand(values.address, values.strides[0], rows.runs, rows.payload.address, rows.pattern.entries)


@untraced
def csrgeam2(a: Any, b: Any, alpha: Any = 1, beta: Any = 1) -> Any:
    """`alpha * a + beta * b`, as a canonical CSR matrix of the operands' library.

    `a` and `b` are SciPy, CuPy or PyTorch sparse matrices of one shape, each CSR, CSC or COO, and may have unsorted
    rows and duplicates. The result stores the union of their patterns, zeros included. The call waits for the size of
    the result; `plan_csrgeam2` does that once for many sums.

    >>> import scipy.sparse, acl_cupy
    >>> s = scipy.sparse.csr_array([[1.0, 2.0], [0.0, 3.0]])
    >>> acl_cupy.csrgeam2(s, s.T, beta=-1).data
    array([ 0.,  2., -2.,  0.])
    """
    if (result := direct.add(a, b, alpha, beta)) is not None:
        return result
    union = Union(a, b)
    call, context, stream = union.call, union.call.context, union.call.stream
    terms = Terms(context, {side.container.values.name: side.values for side in (union.a, union.b)}, alpha, beta)
    values_a, values_b = context.view(union.a.values), context.view(union.b.values)
    union.count((_payload(values_a, terms), _payload(values_b, terms)))

    c, term_a, term_b = union.c, _term(values_a, union.rows[0]), _term(values_b, union.rows[1])
    out, dtypes = context.empty(packed_spec((c.entries,), terms.dtype)), (values_a.dtype, values_b.dtype, terms.dtype)
    if len(set(dtypes)) == 1 and term_a[1:4] == term_b[1:4] == (1, 0, 0):
        addresses = term_a.values, term_b.values, out.address
        merge.fill(stream, *union.patterns, c, terms.dtype, *addresses, terms.alpha, terms.beta, union.scratch)
    else:
        sources = call.workspace(merge.sources_bytes(c.entries))
        merge.record(stream, *union.patterns, c, sources, union.scratch)
        planned_sum.add(stream, sources, c.entries, dtypes, term_a, term_b, out.address, 1, terms.alpha, terms.beta)
    pointers, indices = (call.deliver_indices(array, union.is_wide) for array in (union.pointers, union.indices))
    values = context.deliver(out)
    return union.a.container.build("csr", union.shape, pointers, indices, values, has_canonical_format=True)
