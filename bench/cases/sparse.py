"""The cases of csrgeam2 and csr2csc."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np

import acl_cupy
from acl_cupy import acl

from ..method.buffers import Buffer, Compressed, Scalars, bound, ok, query
from ..method.graphs import preallocated_levels, replayed, sparse_handle
from ..method.machine import Machine, MissingError
from ..method.measuring import Case, Contenders, Job
from ..results import OURS
from . import vendor
from .expected import Expected
from .operands import csr_tensor, matrix

# Estimates of what all the contenders and the reference hold at once, for an entry or a row of A.
DEVICE_BYTES, HOST_BYTES = 170, 120
SUM_TOLERANCE = 2 * float(np.finfo(np.float32).eps)


class SparseInput:
    """What the sparse cases share: an expected matrix, and ways to wrap a contender that makes it."""

    machine: Machine
    expected: Expected

    def on_buffers(self, prepare: Callable[..., vendor.Prepared], captured: bool = False) -> Job:
        result = Compressed.with_room_for(self.machine, self.expected.matrix)
        run, workspace = prepare(result, captured=captured)
        job = Job(run, lambda _: self.expected.error(result), workspace.nbytes)
        return replayed(self.machine, job, *result.buffers) if captured else job

    def whole_call(self, function: Callable[..., Any], *operands: Any, on_host: bool = False) -> Job:
        return Job(partial(function, *operands), self.expected.error, on_host=on_host)

    def into_values(self, function: Callable[..., Any], *operands: Any) -> Job:
        out = self.machine.arrays.full(self.expected.nnz, np.nan, np.float32)
        return Job(partial(function, *operands, out=out), lambda _: self.expected.values_error(out))

    def in_cupy(self, function: Callable[..., Any], *operands: Any) -> Job:
        """A method or an operator of CuPy's matrices. On the emulator they would be SciPy's."""
        self.machine.require_cuda("cupyx.cusparse")
        return self.whole_call(function, *operands)

    def _cupyx(self, name: str) -> Callable[..., Any]:
        cusparse = self.machine.require_cuda("cupyx.cusparse")
        if not (hasattr(cusparse, name) and cusparse.check_availability(name)):
            raise MissingError(f"this build of CuPy has no {name}")
        return getattr(cusparse, name)


class Sum(SparseInput):
    """No entry of the sum may be 0, since SciPy would drop it."""

    def __init__(self, machine: Machine, a: Any, b: Any, alpha: float = 1, beta: float = 1) -> None:
        self.machine, self.a, self.b, self.scales = machine, a, b, (alpha, beta)
        self.expected = Expected(machine, (a if alpha == 1 else alpha * a) + (b if beta == 1 else beta * b))

    @cached_property
    def buffers(self) -> tuple[Compressed, Compressed]:
        return Compressed.holding(self.machine, self.a), Compressed.holding(self.machine, self.b)

    @cached_property
    def matrices(self) -> tuple[Any, Any]:
        return matrix(self.machine, self.a), matrix(self.machine, self.b)

    def ours(
        self, c: Compressed, captured: bool = False, counts: bool = True, computes: bool = True
    ) -> vendor.Prepared:
        (a, b), descr = self.buffers, query(acl.aclsparseCreateMatDescr)
        scalars = Scalars(self.machine, np.array(self.scales, np.float32), captured)
        alpha, beta, nnz = (*scalars.factors, scalars.count) if captured else (*map(float, self.scales), acl.Ref())
        start = (sparse_handle(self.machine, captured), *self.a.shape)
        arguments = (*start, alpha, descr, a.nnz, *a.addresses, beta, descr, b.nnz, *b.addresses, descr, *c.addresses)
        patterns = (*start, descr, a.nnz, a.pointers, a.indices, descr, b.nnz, b.pointers, b.indices, descr, c.pointers)
        workspace = Buffer(self.machine, query(acl.aclsparseScsrgeam2_bufferSizeExt, *arguments))
        count, compute = bound(acl.aclsparseXcsrgeam2Nnz, patterns), bound(acl.aclsparseScsrgeam2, arguments)
        if not counts:  # Compute alone needs C's row pointers
            ok(count(nnz, workspace.address))

        def run(_kept_alive: object = scalars) -> None:
            if counts:
                ok(count(nnz, workspace.address))
            if computes:
                ok(compute(workspace.address))

        return vendor.Prepared(run, workspace)

    def planned(self) -> Job:
        return self.into_values(acl_cupy.plan_csrgeam2(*self.matrices), *(m.data for m in self.matrices))

    def cusparse(self, prepare: Callable[..., vendor.Prepared], c: Compressed, **options: bool) -> vendor.Prepared:
        return prepare(self.machine, self.a.shape, (*self.buffers, c), np.array(self.scales, np.float32), **options)

    def _spgeam(self, c: Compressed, captured: bool) -> vendor.Prepared:
        assert not captured, "it reads the count on the host"
        return self.cusparse(vendor.spgeam, c)

    def _case(self, level: str, contenders: Contenders, variant: str = "") -> Case:
        entries, nnz, rows = self.a.nnz + self.b.nnz, self.expected.nnz, self.a.shape[0]
        index = 8 if variant else 4
        floor, result = (2 * index + 4) * entries + (index + 4) * nnz + 5 * index * rows, (index + 4) * nnz
        floor, result = (4 * (entries + nnz), 0) if level == "plan" else (floor, result + index * (rows + 1))
        return Case("csrgeam2", level, entries, floor, result, SUM_TOLERANCE, contenders, variant, rows)

    def cases(self) -> Iterator[Case]:
        for level, captured in preallocated_levels(self.machine):
            calls: dict[str, Any] = {OURS: self.ours, "cuSPARSE": partial(self.cusparse, vendor.csrgeam2)}
            if not captured:
                calls["cuSPARSE SpGEAM"] = self._spgeam
            yield self._case(level, {name: partial(self.on_buffers, call, captured) for name, call in calls.items()})
        yield self._case(
            "call",
            {
                OURS: lambda: self.whole_call(acl_cupy.csrgeam2, *self.matrices, *self.scales),
                "cuSPARSE": lambda: self.whole_call(self._cupyx("csrgeam2"), *self.matrices, *self.scales),
                "cuSPARSE SpGEAM": lambda: self.whole_call(self._cupyx("spgeam"), *self.matrices, *self.scales),
                "SciPy": lambda: self.whole_call(operator.add, self.a, self.b, on_host=True),
            },
        )
        compute_alone = partial(self.cusparse, vendor.csrgeam2, reuse_structure=True)
        yield self._case("plan", {OURS: self.planned, "cuSPARSE": partial(self.on_buffers, compute_alone)})
        for variant, contenders in _with_int64(self, acl_cupy.csrgeam2, operator.add, operator.add, self.a, self.b):
            yield self._case("call", contenders, variant)


class Transpose(SparseInput):
    def __init__(self, machine: Machine, a: Any) -> None:
        # One conversion gives both the reference and the permutation for `take`.
        places = type(a)((np.arange(a.nnz, dtype=np.int32), a.indices, a.indptr), a.shape).tocsc()
        self.machine, self.a, self._order = machine, a, places.data
        places.data = a.data[self._order]
        self.expected = Expected(machine, places)

    @cached_property
    def buffers(self) -> Compressed:
        return Compressed.holding(self.machine, self.a)

    @cached_property
    def matrix(self) -> Any:
        return matrix(self.machine, self.a)

    def ours(self, result: Compressed, captured: bool = False) -> vendor.Prepared:
        options = acl.ACL_SPARSE_ACTION_NUMERIC, acl.ACL_SPARSE_INDEX_BASE_ZERO, acl.ACL_SPARSE_CSR2CSC_ALG_DEFAULT
        start = (sparse_handle(self.machine, captured), *self.a.shape, self.a.nnz)
        arguments = (*start, *self.buffers.addresses, *result.addresses, acl.ACL_FLOAT, *options)
        workspace = Buffer(self.machine, query(acl.aclsparseCsr2cscEx2_bufferSize, *arguments))
        convert = bound(acl.aclsparseCsr2cscEx2, arguments)
        return vendor.Prepared(lambda: ok(convert(workspace.address)), workspace)

    def cusparse(self, result: Compressed, captured: bool = False) -> vendor.Prepared:
        return vendor.csr2csc(self.machine, self.a.shape, self.buffers, result, captured)

    def planned(self) -> Job:
        return self.into_values(acl_cupy.plan_csr2csc(self.matrix), self.matrix.data)

    def _take(self) -> Job:
        """What a user would write by hand to transpose new values."""
        arrays = self.machine.arrays
        return self.into_values(arrays.take, arrays.asarray(self.a.data), arrays.asarray(self._order))

    def _case(self, level: str, contenders: Contenders, variant: str = "") -> Case:
        nnz, (m, n), index = self.a.nnz, self.a.shape, 8 if variant else 4
        floor, result = 2 * (index + 4) * nnz + index * (m + n), (index + 4) * nnz + index * (n + 1)
        floor, result = (12 * nnz, 0) if level == "plan" else (floor, result)
        return Case("csr2csc", level, nnz, floor, result, 0, contenders, variant, m)

    def cases(self) -> Iterator[Case]:
        calls = {OURS: self.ours, "cuSPARSE": self.cusparse}
        for level, captured in preallocated_levels(self.machine):
            yield self._case(level, {name: partial(self.on_buffers, call, captured) for name, call in calls.items()})
        yield self._case(
            "call",
            {
                OURS: lambda: self.whole_call(acl_cupy.csr2csc, self.matrix),
                "cuSPARSE": lambda: self.whole_call(self._cupyx("csr2cscEx2"), self.matrix),
                "SciPy": lambda: self.whole_call(self.a.tocsc, on_host=True),
            },
        )
        take = "CuPy take" if self.machine.is_cuda else "NumPy take"
        yield self._case("plan", {OURS: self.planned, take: self._take})
        peers = operator.methodcaller("tocsc"), operator.methodcaller("to_sparse_csc")
        for variant, contenders in _with_int64(self, acl_cupy.csr2csc, *peers, self.a):
            yield self._case("call", contenders, variant)


def _with_int64(input: SparseInput, ours: Any, cupy: Any, torch: Any, *matrices: Any) -> list[tuple[str, Contenders]]:
    """Whole calls on int64 indices, in each library that has them, beside that library's own function."""

    def wide() -> list[Any]:
        return [matrix(input.machine, a, np.int64) for a in matrices]

    def tensors() -> list[Any]:
        return [csr_tensor(input.machine, a) for a in matrices]

    return [
        ("int64", {OURS: lambda: input.whole_call(ours, *wide()), "CuPy": lambda: input.in_cupy(cupy, *wide())}),
        (
            "PyTorch",
            {OURS: lambda: input.whole_call(ours, *tensors()), "PyTorch": lambda: input.whole_call(torch, *tensors())},
        ),
    ]
