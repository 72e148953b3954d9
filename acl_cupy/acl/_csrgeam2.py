"""C = alpha * A + beta * B for CSR matrices: a size query, a pass that counts C's entries, and one that fills them."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple, cast

import numpy as np

from .._core.device import Stream
from .._core.program import Program
from .._core.sizes import INT32_MAX
from .._core.types import FLOAT32
from .._sparse.kernels import contents, csrgeam2
from .._sparse.kernels.csr import Csr, csr_at
from .._sparse.kernels.factors import Factor, factor, factor_at
from ._calls import SPARSE, Refusal, entry
from ._constants import MatrixType, PointerMode, SparseStatus
from ._contents import check_pattern
from ._handle import WORKSPACE
from ._memory import FLOAT, INT
from ._operands import Pointers
from ._scalars import host_float, output
from ._sparse import MatrixDescriptor, SparseHandle
from ._values import integer

_GENERAL = MatrixType.ACL_SPARSE_MATRIX_TYPE_GENERAL
_ON_DEVICE = PointerMode.ACL_SPARSE_POINTER_MODE_DEVICE


class _Names(NamedTuple):
    descr: str
    nnz: str
    pointers: str
    indices: str


_A, _B = (_Names(f"descr{x}", f"nnz{x}", f"csrSortedRowPtr{x}", f"csrSortedColInd{x}") for x in "AB")


def _index_base(name: str, descr: Any) -> int:
    descriptor = MatrixDescriptor.check(name, descr)
    if descriptor.matrix_type is not _GENERAL:
        status = SparseStatus.ACL_SPARSE_STATUS_MATRIX_TYPE_NOT_SUPPORTED
        raise Refusal(name, f"have the type {_GENERAL.name}", f"has {descriptor.matrix_type.name}", status)
    return int(descriptor.base)


class _Sum(Pointers):
    """What the three calls have in common."""

    __slots__ = ("context", "m", "n", "pointer_bytes", "scalars_on_device", "workspace_bytes")

    def __init__(self, handle: Any, m: Any, n: Any) -> None:
        self.context = SparseHandle.check("handle", handle)
        self.m = integer("m", m, 0, INT32_MAX)
        self.n = integer("n", n, 0, INT32_MAX)
        self.scalars_on_device = self.context.pointer_mode is _ON_DEVICE
        self.workspace_bytes = 4 * (self.m + 1)
        self.pointer_bytes = self.workspace_bytes if self.m else 0  # of row pointers that are only read
        Pointers.__init__(self, self.context.ordinal)

    def pattern(self, names: _Names, descr: Any, nnz: Any, pointers: Any, indices: Any) -> Csr:
        descr_name, nnz_name, pointers_name, indices_name = names
        base = _index_base(descr_name, descr)
        nnz = integer(nnz_name, nnz, 0, INT32_MAX - base)  # the last pointer is nnz + base
        pointers = self.reads(pointers_name, pointers, self.pointer_bytes, INT, None, not self.m)
        indices = self.reads(indices_name, indices, 4 * nnz, INT, None, not nnz)
        return csr_at(pointers, indices, nnz, base)

    def scalar(self, name: str, value: Any) -> Factor:
        if self.scalars_on_device:
            return factor_at(self.reads(name, value, 4, FLOAT), FLOAT32)
        return factor(host_float(name, value))

    def workspace_for(self, program: Program, given: int) -> int:
        own = self.context.merge_scratch  # allocated by the first call, whatever its size
        return given if program.workspace_bytes <= self.workspace_bytes else self.context.lend(own)

    def check_operands(self, stream: Stream, a: Csr, b: Csr) -> None:
        for names, pattern in ((_A, a), (_B, b)):
            check_pattern(stream, self.m, self.n, pattern, (names.pointers, names.indices), rising=True)

    def check_result(self, stream: Stream, a: Csr, b: Csr, c: Csr, capacities: dict[str, int]) -> None:
        """Counts again, into temporary memory, so that the caller's stays as it is."""
        pointers, total = stream.temporary(self.pointer_bytes), stream.temporary(4)
        program = csrgeam2.count(stream.card, self.m, a.entries + b.entries, c.base)
        scratch = stream.temporary(max(program.workspace_bytes, contents.SCRATCH_BYTES))
        program.run(stream, a, b, self.n, pointers.address, total.address, 0, scratch.address)
        nnz = _refuse_overflow(int(stream.read(total.address, (), np.int32)))
        given = cast(int, c.pointers)
        if fault := contents.find_difference(stream, given, pointers.address, self.m + 1, scratch.address):
            expected = "be what aclsparseXcsrgeam2Nnz gives for these operands"
            raise Refusal("csrSortedRowPtrC", expected, f"csrSortedRowPtrC[{fault.position}] {fault.rule}")
        for name, capacity in capacities.items():
            if capacity < nnz:
                raise Refusal(name, f"hold the {nnz} entries of C", f"has room for {capacity}")


def _refuse_overflow(nnz: int) -> int:
    if nnz < 0:
        raise Refusal(
            "nnzC", "fit an int, as must C's last row pointer", "nnzA and nnzB together give too many entries"
        )
    return nnz


@entry(SPARSE)
def aclsparseScsrgeam2_bufferSizeExt(
    handle: Any, m: int, n: int,
    alpha: Any, descrA: Any, nnzA: int, csrSortedValA: Any, csrSortedRowPtrA: Any, csrSortedColIndA: Any,
    beta: Any, descrB: Any, nnzB: int, csrSortedValB: Any, csrSortedRowPtrB: Any, csrSortedColIndB: Any,
    descrC: Any, csrSortedValC: Any, csrSortedRowPtrC: Any, csrSortedColIndC: Any,
    pBufferSizeInBytes: Any,
) -> None:  # fmt: skip
    """Gives the size of the workspace, which is `4 * (m + 1)` bytes. It reads no array.

    Args:
        handle: from `aclsparseCreate`. It gives the stream and the pointer mode.
        m, n: the rows and columns of all three matrices.
        descrA, descrB, descrC: from `aclsparseCreateMatDescr`, each with its own index base.
        nnzA, nnzB: the operands' numbers of entries.
        csrSortedRowPtrA, csrSortedRowPtrB: `m + 1` int32 row pointers in device memory.
        csrSortedColIndA, csrSortedColIndB: the int32 columns, which rise strictly within each row.
        alpha, beta: the factors: numbers in HOST pointer mode, and device pointers to float32 in DEVICE mode.
        csrSortedValA, csrSortedValB: the float32 values, or `None`.
        csrSortedValC, csrSortedRowPtrC, csrSortedColIndC: C's arrays, or `None`.
        pBufferSizeInBytes: an `acl.Ref`, which gets the size.

    Statuses:
        ACL_SPARSE_STATUS_NOT_INITIALIZED for a null or destroyed handle.
        ACL_SPARSE_STATUS_MATRIX_TYPE_NOT_SUPPORTED for a matrix that is not general.
    """
    call = _Sum(handle, m, n)
    a = call.pattern(_A, descrA, nnzA, csrSortedRowPtrA, csrSortedColIndA)
    b = call.pattern(_B, descrB, nnzB, csrSortedRowPtrB, csrSortedColIndB)
    call.scalar("alpha", alpha)
    call.scalar("beta", beta)
    call.reads("csrSortedValA", csrSortedValA, 4 * a.entries, FLOAT, nullable=True)
    call.reads("csrSortedValB", csrSortedValB, 4 * b.entries, FLOAT, nullable=True)
    _index_base("descrC", descrC)
    call.reads("csrSortedValC", csrSortedValC, 0, FLOAT, nullable=True)
    call.reads("csrSortedRowPtrC", csrSortedRowPtrC, call.pointer_bytes, INT, nullable=True)
    call.reads("csrSortedColIndC", csrSortedColIndC, 0, INT, nullable=True)
    output("pBufferSizeInBytes", pBufferSizeInBytes, ctypes.c_size_t).value = call.workspace_bytes


@entry(SPARSE)
def aclsparseXcsrgeam2Nnz(
    handle: Any, m: int, n: int,
    descrA: Any, nnzA: int, csrSortedRowPtrA: Any, csrSortedColIndA: Any,
    descrB: Any, nnzB: int, csrSortedRowPtrB: Any, csrSortedColIndB: Any,
    descrC: Any, csrSortedRowPtrC: Any, nnzTotalDevHostPtr: Any, workspace: Any,
) -> None:  # fmt: skip
    """Fills C's row pointers and gives nnzC. In HOST pointer mode it waits for the stream.

    It checks the operands' row pointers, and their columns' range and order. If that fails, or nnzC is past int32,
    C's row pointers are overwritten and end in -1, so that `aclsparseScsrgeam2` writes nothing. If `m` or `n` is 0,
    nnzC is 0 and the row pointers are filled with C's base.

    An operand's columns may be `None` if it has no entries, and its row pointers if `m` is 0.

    Args:
        handle: from `aclsparseCreate`. It gives the stream and the pointer mode.
        m, n: the rows and columns of all three matrices.
        descrA, descrB, descrC: from `aclsparseCreateMatDescr`, each with its own index base.
        nnzA, nnzB: the operands' numbers of entries.
        csrSortedRowPtrA, csrSortedRowPtrB: `m + 1` int32 row pointers in device memory.
        csrSortedColIndA, csrSortedColIndB: the int32 columns, which rise strictly within each row.
        csrSortedRowPtrC: device memory, which gets `m + 1` int32 row pointers.
        nnzTotalDevHostPtr: gets nnzC: an `acl.Ref` in HOST pointer mode, and device memory in DEVICE mode. Unsorted or
            invalid operands, and a count past int32, are refused in the first, and give -1 in the second.
        workspace: `4 * (m + 1)` bytes of device memory, which may hold anything.

    Statuses:
        ACL_SPARSE_STATUS_NOT_INITIALIZED for a null or destroyed handle.
        ACL_SPARSE_STATUS_MATRIX_TYPE_NOT_SUPPORTED for a matrix that is not general.
    """
    call = _Sum(handle, m, n)
    a = call.pattern(_A, descrA, nnzA, csrSortedRowPtrA, csrSortedColIndA)
    b = call.pattern(_B, descrB, nnzB, csrSortedRowPtrB, csrSortedColIndB)
    base = _index_base("descrC", descrC)
    pointers = call.writes("csrSortedRowPtrC", csrSortedRowPtrC, 4 * (call.m + 1), INT)
    workspace = call.writes("workspace", workspace, call.workspace_bytes, WORKSPACE)
    queue = call.context.queue()
    stream = queue.stream
    if call.scalars_on_device:
        target, total, has_long_row = None, call.writes("nnzTotalDevHostPtr", nnzTotalDevHostPtr, 4, INT), 0
    elif stream.is_capturing():
        raise Refusal("handle", "be in DEVICE pointer mode during a capture, which cannot wait", "is in HOST mode")
    else:
        target, (buffer, found) = (
            output("nnzTotalDevHostPtr", nnzTotalDevHostPtr, ctypes.c_int),
            call.context.host_count,
        )
        total, has_long_row, found[1] = buffer.address, buffer.address + 4, 0

    if not (call.m and call.n):
        a, b = a._replace(entries=0), b._replace(entries=0)
    elif contents.checks_apply(stream):
        call.check_operands(stream, a, b)
    program = csrgeam2.count(stream.card, call.m, a.entries + b.entries, base)
    call.context.short_rowed = ()
    program.run(stream, a, b, call.n, pointers, total, has_long_row, call.workspace_for(program, workspace))
    if target is None:
        call.keep_alive(queue)
    else:
        queue.synchronize()
        nnz, is_long = found
        if nnz < 0:
            call.check_operands(stream, a, b)  # the count does not say why it refused
        target.value = _refuse_overflow(nnz)
        if not is_long:
            call.context.short_rowed = call.m, a, b


@entry(SPARSE)
def aclsparseScsrgeam2(
    handle: Any, m: int, n: int,
    alpha: Any, descrA: Any, nnzA: int, csrSortedValA: Any, csrSortedRowPtrA: Any, csrSortedColIndA: Any,
    beta: Any, descrB: Any, nnzB: int, csrSortedValB: Any, csrSortedRowPtrB: Any, csrSortedColIndB: Any,
    descrC: Any, csrSortedValC: Any, csrSortedRowPtrC: Any, csrSortedColIndC: Any,
    pBuffer: Any,
) -> None:  # fmt: skip
    """Queues the work that fills C's columns and values, where `aclsparseXcsrgeam2Nnz`'s row pointers say.

    C is `alpha * A + beta * B`, on the union of the two patterns, whatever the factors are. Zeros stay stored, and an
    entry of A alone is `alpha * a`. The factors are read during the call in HOST pointer mode, and in stream order in
    DEVICE mode. An operand's columns and values may be `None` if it has no entries.

    This call is not told nnzC. It refuses arrays for C that are shorter than A's or B's, and never writes past their
    known end or into another operand. Its workspace need not be the count's.

    Args:
        handle: from `aclsparseCreate`. It gives the stream and the pointer mode.
        m, n: the rows and columns of all three matrices.
        descrA, descrB, descrC: from `aclsparseCreateMatDescr`, each with its own index base.
        nnzA, nnzB: the operands' numbers of entries.
        csrSortedRowPtrA, csrSortedRowPtrB: `m + 1` int32 row pointers in device memory.
        csrSortedColIndA, csrSortedColIndB: the int32 columns, which rise strictly within each row.
        alpha, beta: the factors: numbers in HOST pointer mode, and device pointers to float32 in DEVICE mode.
        csrSortedValA, csrSortedValB: the float32 values.
        csrSortedRowPtrC: as `aclsparseXcsrgeam2Nnz` filled it.
        csrSortedValC, csrSortedColIndC: device memory, which gets nnzC float32 values and int32 columns.
        pBuffer: `4 * (m + 1)` bytes of device memory, which may hold anything.

    Statuses:
        ACL_SPARSE_STATUS_NOT_INITIALIZED for a null or destroyed handle.
        ACL_SPARSE_STATUS_MATRIX_TYPE_NOT_SUPPORTED for a matrix that is not general.
    """
    call = _Sum(handle, m, n)
    a = call.pattern(_A, descrA, nnzA, csrSortedRowPtrA, csrSortedColIndA)
    b = call.pattern(_B, descrB, nnzB, csrSortedRowPtrB, csrSortedColIndB)
    alpha = call.scalar("alpha", alpha)
    beta = call.scalar("beta", beta)
    values_a = call.reads("csrSortedValA", csrSortedValA, 4 * a.entries, FLOAT, nullable=not a.entries)
    values_b = call.reads("csrSortedValB", csrSortedValB, 4 * b.entries, FLOAT, nullable=not b.entries)
    base = _index_base("descrC", descrC)
    pointers = call.reads("csrSortedRowPtrC", csrSortedRowPtrC, call.pointer_bytes, INT, nullable=not call.m)
    workspace = call.writes("pBuffer", pBuffer, call.workspace_bytes, WORKSPACE)
    # The call is not told nnzC, but a union is no smaller than either of its parts.
    fewest = max(a.entries, b.entries) if call.m and call.n else 0
    values = call.writes("csrSortedValC", csrSortedValC, 4 * fewest, FLOAT)
    indices = call.writes("csrSortedColIndC", csrSortedColIndC, 4 * fewest, INT)
    queue = call.context.queue()
    stream = queue.stream
    if not (call.m and call.n):
        return

    value_room, index_room = call.room_at(values) // 4, call.room_at(indices) // 4
    c = csr_at(pointers, indices, min(INT32_MAX, value_room, index_room), base)
    if contents.checks_apply(stream):
        call.check_operands(stream, a, b)
        call.check_result(stream, a, b, c, {"csrSortedValC": value_room, "csrSortedColIndC": index_room})
    program = csrgeam2.fill(stream.card, call.m, a.entries + b.entries, call.context.short_rowed != (call.m, a, b))
    program.run(stream, a, b, c, values_a, values_b, values, alpha, beta, call.workspace_for(program, workspace))
    call.keep_alive(queue)
