"""The cases of csrgeam2 and csr2csc."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np

import acl_cupy
from acl_cupy import acl
from acl_cupy._support.references import expected_sum, relative_error, sparse_error

from . import vendor
from .buffers import Buffer, Compressed, bound, handle, ok, query
from .machine import Machine, MissingError
from .method import Case, Contenders, Job
from .operands import matrix, to_host
from .results import OURS

# Estimates of what all the contenders and the reference hold at once, for an entry or a row of A.
DEVICE_BYTES, HOST_BYTES = 150, 220
_SUM_TOLERANCE = 2 * float(np.finfo(np.float32).eps)


class _Operator:
    """What the sum and the transpose share: an expected matrix, and ways to wrap a contender that makes it."""

    machine: Machine
    expected: Any

    def on_buffers(self, prepare: Callable[[Compressed], vendor.Prepared]) -> Job:
        result = Compressed.with_room_for(self.machine, self.expected)
        run, workspace = prepare(result)
        return Job(run, lambda _: sparse_error(result.get(), self.expected), workspace.nbytes)

    def whole_call(self, function: Callable[..., Any], *operands: Any, on_host: bool = False) -> Job:
        return Job(partial(function, *operands), lambda c: sparse_error(to_host(c), self.expected), on_host=on_host)

    def _into_values(self, function: Callable[..., Any], *operands: Any) -> Job:
        out = self.machine.arrays.full(self.expected.nnz, np.nan, np.float32)
        return Job(partial(function, *operands, out=out), lambda _: relative_error(to_host(out), self.expected.data))

    def _cupyx(self, name: str) -> Callable[..., Any]:
        cusparse = self.machine.require_cuda("cupyx.cusparse")
        if not (hasattr(cusparse, name) and cusparse.check_availability(name)):
            raise MissingError(f"this build of CuPy has no {name}")
        return getattr(cusparse, name)


class Sum(_Operator):
    def __init__(self, machine: Machine, a: Any, b: Any, alpha: float = 1, beta: float = 1) -> None:
        self.machine, self.a, self.b, self.scales = machine, a, b, (alpha, beta)

    @cached_property
    def expected(self) -> Any:
        return expected_sum(self.a, self.b, *self.scales)

    @cached_property
    def buffers(self) -> tuple[Compressed, Compressed]:
        return Compressed.holding(self.machine, self.a), Compressed.holding(self.machine, self.b)

    @cached_property
    def matrices(self) -> tuple[Any, Any]:
        return matrix(self.machine, self.a), matrix(self.machine, self.b)

    def ours(self, c: Compressed, counts: bool = True, computes: bool = True) -> vendor.Prepared:
        (a, b), (alpha, beta), nnz = self.buffers, map(float, self.scales), acl.Ref()
        start, descr = (
            (handle(self.machine, acl.aclsparseCreate), *self.a.shape),
            handle(self.machine, acl.aclsparseCreateMatDescr),
        )
        arguments = (*start, alpha, descr, a.nnz, *a.addresses, beta, descr, b.nnz, *b.addresses, descr, *c.addresses)
        patterns = (*start, descr, a.nnz, a.pointers, a.indices, descr, b.nnz, b.pointers, b.indices, descr, c.pointers)
        workspace = Buffer(self.machine, query(acl.aclsparseScsrgeam2_bufferSizeExt, *arguments))
        count, compute = bound(acl.aclsparseXcsrgeam2Nnz, patterns), bound(acl.aclsparseScsrgeam2, arguments)
        ok(count(nnz, workspace.address))  # Compute alone needs C's row pointers

        def run() -> None:
            if counts:
                ok(count(nnz, workspace.address))
            if computes:
                ok(compute(workspace.address))

        return vendor.Prepared(run, workspace)

    def planned(self) -> Job:
        return self._into_values(acl_cupy.plan_csrgeam2(*self.matrices), *(m.data for m in self.matrices))

    def cusparse(self, prepare: Callable[..., vendor.Prepared], c: Compressed) -> vendor.Prepared:
        return prepare(self.machine, self.a.shape, (*self.buffers, c), np.array(self.scales, np.float32))

    def cases(self) -> Iterator[Case]:
        entries, nnz, rows = self.a.nnz + self.b.nnz, self.expected.nnz, self.a.shape[0]
        floor, result = 12 * entries + 8 * nnz + 20 * rows, 8 * nnz + 4 * (rows + 1)

        def low_level(prepare: Callable[..., vendor.Prepared]) -> Callable[[], Job]:
            return partial(self.on_buffers, partial(self.cusparse, prepare))

        buffers: Contenders = {
            OURS: partial(self.on_buffers, self.ours),
            "cuSPARSE": low_level(vendor.csrgeam2),
            "cuSPARSE SpGEAM": low_level(vendor.spgeam),
        }
        calls: Contenders = {
            OURS: lambda: self.whole_call(acl_cupy.csrgeam2, *self.matrices, *self.scales),
            "cuSPARSE": lambda: self.whole_call(self._cupyx("csrgeam2"), *self.matrices, *self.scales),
            "cuSPARSE SpGEAM": lambda: self.whole_call(self._cupyx("spgeam"), *self.matrices, *self.scales),
            "SciPy": lambda: self.whole_call(operator.add, self.a, self.b, on_host=True),
        }
        plans: Contenders = {
            OURS: self.planned,
            "cuSPARSE": low_level(partial(vendor.csrgeam2, reuse_structure=True)),
        }
        yield Case("csrgeam2", "buffers", entries, floor, result, _SUM_TOLERANCE, buffers)
        yield Case("csrgeam2", "call", entries, floor, result, _SUM_TOLERANCE, calls)
        yield Case("csrgeam2", "plan", entries, 4 * (entries + nnz), 0, _SUM_TOLERANCE, plans)


class Transpose(_Operator):
    def __init__(self, machine: Machine, a: Any) -> None:
        self.machine, self.a, self.expected = machine, a, a.tocsc()

    @cached_property
    def buffers(self) -> Compressed:
        return Compressed.holding(self.machine, self.a)

    @cached_property
    def matrix(self) -> Any:
        return matrix(self.machine, self.a)

    def ours(self, result: Compressed) -> vendor.Prepared:
        options = acl.ACL_SPARSE_ACTION_NUMERIC, acl.ACL_SPARSE_INDEX_BASE_ZERO, acl.ACL_SPARSE_CSR2CSC_ALG_DEFAULT
        start = (handle(self.machine, acl.aclsparseCreate), *self.a.shape, self.a.nnz)
        arguments = (*start, *self.buffers.addresses, *result.addresses, acl.ACL_FLOAT, *options)
        workspace = Buffer(self.machine, query(acl.aclsparseCsr2cscEx2_bufferSize, *arguments))
        convert = bound(acl.aclsparseCsr2cscEx2, arguments)
        return vendor.Prepared(lambda: ok(convert(workspace.address)), workspace)

    def cusparse(self, result: Compressed) -> vendor.Prepared:
        return vendor.csr2csc(self.machine, self.a.shape, self.buffers, result)

    def planned(self) -> Job:
        return self._into_values(acl_cupy.plan_csr2csc(self.matrix), self.matrix.data)

    def _take(self) -> Job:
        """What a user would write by hand to transpose new values."""
        order = type(self.a)((np.arange(self.a.nnz, dtype=np.int32), self.a.indices, self.a.indptr), self.a.shape)
        arrays = self.machine.arrays
        return self._into_values(arrays.take, arrays.asarray(self.a.data), arrays.asarray(order.tocsc().data))

    def cases(self) -> Iterator[Case]:
        nnz, (m, n) = self.a.nnz, self.a.shape
        floor, result = 16 * nnz + 4 * (m + n), 8 * nnz + 4 * (n + 1)
        buffers: Contenders = {
            OURS: partial(self.on_buffers, self.ours),
            "cuSPARSE": partial(self.on_buffers, self.cusparse),
        }
        calls: Contenders = {
            OURS: lambda: self.whole_call(acl_cupy.csr2csc, self.matrix),
            "cuSPARSE": lambda: self.whole_call(self._cupyx("csr2cscEx2"), self.matrix),
            "SciPy": lambda: self.whole_call(self.a.tocsc, on_host=True),
        }
        plans: Contenders = {
            OURS: self.planned,
            "CuPy take" if self.machine.is_cuda else "NumPy take": self._take,
        }
        yield Case("csr2csc", "buffers", nnz, floor, result, 0, buffers)
        yield Case("csr2csc", "call", nnz, floor, result, 0, calls)
        yield Case("csr2csc", "plan", nnz, 12 * nnz, 0, 0, plans)
