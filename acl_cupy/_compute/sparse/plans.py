"""Plans: the structural work done once, for matrices in which only the values change."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from ..._device import Buffer, get_device
from ..._interop import Context, context_for, untraced
from ..._ops.plan import Array
from ..._ops.sparse import csrgeam2 as merge
from ..._ops.sparse import permute, planned_sum
from ..._ops.sparse.csr2csc import MOST_BITS
from .call import Call, copy_indices
from .destination import Destination
from .operand import accept_vector
from .ordering import PLACES
from .sums import Union
from .terms import Terms
from .transposes import Columns, check_movable


class _Plan:
    """A plan's own memory is unpooled, so that any stream may use it and freeing it waits for queued work."""

    shape: tuple[int, int]
    nnz: int
    indptr: Any
    indices: Any

    def __init__(self, call: Call) -> None:
        self._ordinal = call.stream.ordinal
        self._buffers: list[Buffer] = []
        self._captured: list[Context] = []

    def _finish(self, call: Call, shape: tuple[int, int], pointers: Array, indices: Array, is_wide: bool) -> None:
        self.shape, self.nnz = shape, indices.shape[0]
        self.indptr, self.indices = (call.deliver_indices(array, is_wide) for array in (pointers, indices))
        call.stream.synchronize()

    def _allocate(self, call: Call, nbytes: int) -> int:
        try:
            buffer = get_device().allocate(nbytes, self._ordinal)
        except MemoryError:
            call.context.release_cache()
            buffer = get_device().allocate(nbytes, self._ordinal)
        self._buffers.append(buffer)
        return buffer.address

    def _deliver(self, context: Context, destination: Destination, out: Any) -> Any:
        if out is not None and context.stream.is_capturing():
            self._captured.append(context)  # each replay writes its temporaries, and no new result holds them
        return destination.deliver()

    def _context_for(self, name: str, values: Any) -> Context:
        context = context_for(name, values)
        if context.stream.ordinal == self._ordinal:
            return context
        if context.on_host:
            return type(context)(self._ordinal)
        raise ValueError(f"{name} must be on GPU {self._ordinal} like the plan, not GPU {context.stream.ordinal}")

    def __reduce__(self) -> Any:
        raise TypeError("a plan holds device memory, and cannot be pickled or copied; make another from the matrices")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} for a {self.shape[0]} x {self.shape[1]} result with {self.nnz} entries>"


class Csrgeam2Plan(_Plan):
    """Made by `plan_csrgeam2`. `indptr`, `indices`, `shape` and `nnz` describe the sum, which is canonical CSR."""

    def __init__(self, a: Any, b: Any) -> None:
        union = Union(a, b)
        union.count()
        super().__init__(union.call)
        stream, self._stored = union.call.stream, (union.a.entries, union.b.entries)
        self._sources = self._allocate(union.call, merge.sources_bytes(union.c.entries))
        merge.record(stream, *union.patterns, union.c, self._sources, union.scratch)

        def keep(address: int, count: int) -> int:
            if not (address and count):
                return 0
            kept = self._allocate(union.call, 4 * count)
            stream.copy(kept, address, 4 * count)
            return kept

        self._ways = [
            (keep(rows.runs, rows.pattern.entries + 1), keep(rows.payload.address, stored), rows.pattern.entries)
            for rows, stored in zip(union.rows, self._stored, strict=True)
        ]
        self._finish(union.call, union.shape, union.pointers, union.indices, union.is_wide)

    @untraced
    def __call__(self, a_values: Any, b_values: Any, alpha: Any = 1, beta: Any = 1, out: Any = None) -> Any:
        """The values of `alpha * a + beta * b`, given each operand's values in its stored order."""
        context = self._context_for("a_values", a_values)
        a = accept_vector(context, "a_values", a_values, self._stored[0], "one value for each stored entry of a")
        b = accept_vector(context, "b_values", b_values, self._stored[1], "one value for each stored entry of b")
        terms = Terms(context, {"a_values": a, "b_values": b}, alpha, beta)
        destination = Destination(context, out, self.nnz, terms.dtype, terms.inputs)
        a, b, c = context.view(a), context.view(b), destination.view
        planned_sum.add(
            context.stream,
            self._sources,
            self.nnz,
            (a.dtype, b.dtype, c.dtype),
            planned_sum.Operand(a.address, a.strides[0], *self._ways[0]),
            planned_sum.Operand(b.address, b.strides[0], *self._ways[1]),
            c.address,
            c.strides[0],
            terms.alpha,
            terms.beta,
        )
        return self._deliver(context, destination, out)


class Csr2cscPlan(_Plan):
    """Made by `plan_csr2csc`. `indptr`, `indices`, `shape` and `nnz` describe the CSC matrix."""

    def __init__(self, a: Any) -> None:
        columns = Columns(a)
        columns.load(check=True)
        call, operand = columns.call, columns.operand
        super().__init__(call)
        self._context_type, self._is_wide, entries = type(call.context), operand.is_wide, operand.entries
        self._route = self._order = self._allocate(call, 4 * entries)
        columns.arrange(PLACES, self._order)
        # With few columns, reading in order and writing at each column's end keeps both sides within the cache.
        self._scatters = operand.layout != "csc" and operand.shape[1] <= 1 << MOST_BITS
        if self._scatters:
            self._route, numbers = self._allocate(call, 4 * entries), call.indices(entries)
            permute.gather_indices(call.stream, entries, 0, 0, numbers)
            permute.move(call.stream, entries, 4, numbers, 1, self._order, self._route, 1, scatter=True)
        self._finish(call, operand.shape, columns.pointers, columns.indices, operand.is_wide)

    @cached_property
    @untraced
    def permutation(self) -> Any:
        """For each entry of the result, its place among the operand's: `plan(values)` is `values[permutation]`."""
        context = self._context_type(self._ordinal)
        if context.stream.is_capturing():
            raise ValueError("the first use of permutation waits for the device, so it must come before a capture")
        permutation = context.deliver(copy_indices(context, self._order, self.nnz, self._is_wide))
        context.stream.synchronize()  # it is kept, and may next be read on another stream
        return permutation

    @untraced
    def __call__(self, values: Any, out: Any = None) -> Any:
        """The values in the CSC matrix's order, given them in the operand's stored order."""
        context = self._context_for("values", values)
        values = accept_vector(context, "values", values, self.nnz, "one value for each stored entry of a")
        dtype = context.dtype(values)
        check_movable("values", dtype)
        destination = Destination(context, out, self.nnz, dtype, {"values": values})
        source, target = context.view(values), destination.view
        route = source.address, source.strides[0], self._route, target.address, target.strides[0]
        permute.move(context.stream, self.nnz, dtype.itemsize, *route, scatter=self._scatters)
        return self._deliver(context, destination, out)


@untraced
def plan_csrgeam2(a: Any, b: Any) -> Csrgeam2Plan:
    """Works out the structure of `a + b` once. Applying the plan is one launch with no wait.

    It takes what `csrgeam2` takes, and reads only the patterns.

    >>> import scipy.sparse, acl_cupy
    >>> mass, stiffness = scipy.sparse.eye_array(2, format="csr"), scipy.sparse.csr_array([[2.0, -1.0], [0.0, 2.0]])
    >>> plan = acl_cupy.plan_csrgeam2(mass, stiffness)
    >>> plan(mass.data, stiffness.data, beta=0.5).tolist(), plan.indices.tolist()
    ([2.0, -0.5, 2.0], [0, 1, 1])
    """
    return Csrgeam2Plan(a, b)


@untraced
def plan_csr2csc(a: Any) -> Csr2cscPlan:
    """Works out the structure of `csr2csc(a)`, and so of `transpose(a)`, once. Applying it is one launch with no wait.

    >>> import numpy, scipy.sparse, acl_cupy
    >>> plan = acl_cupy.plan_csr2csc(scipy.sparse.csr_array([[1, 0, 2], [0, 3, 0]]))
    >>> plan(numpy.array([10, 20, 30])).tolist(), plan.permutation.tolist()
    ([10, 30, 20], [0, 2, 1])
    """
    return Csr2cscPlan(a)
