"""CSR to CSC: a size query, and the conversion."""

from __future__ import annotations

import ctypes
from typing import Any

from .._core.device import Stream, get_device
from .._core.program import WORKSPACE_ALIGNMENT
from .._core.sizes import INT32_MAX, round_up
from .._sparse.kernels import contents, csr2csc, csr2csc_atomic
from .._sparse.kernels.csr import Csr
from .._sparse.kernels.transposition import Transposition
from ._calls import SPARSE, Refusal, entry
from ._constants import Action, Csr2CscAlg, DataType, IndexBase, SparseStatus
from ._contents import check_pattern
from ._handle import WORKSPACE
from ._memory import INT, VOID, is_null
from ._operands import Pointers
from ._scalars import output
from ._sparse import SparseHandle
from ._values import constant, integer, listed

_VALUE_BYTES = {DataType.ACL_INT8: 1, DataType.ACL_FLOAT16: 2, DataType.ACL_BF16: 2, DataType.ACL_FLOAT: 4}


class _Conversion(Pointers):
    """The arguments of either call, checked."""

    def __init__(
        self, handle: Any, m: Any, n: Any, nnz: Any,
        csrVal: Any, csrRowPtr: Any, csrColInd: Any, cscVal: Any, cscColPtr: Any, cscRowInd: Any,
        valType: Any, copyValues: Any, idxBase: Any, alg: Any, *, is_query: bool,
    ) -> None:  # fmt: skip
        self.context = SparseHandle.check("handle", handle)
        super().__init__(self.context.ordinal)
        m = self.m = integer("m", m, 0, INT32_MAX)
        n = self.n = integer("n", n, 0, INT32_MAX)
        base = int(constant("idxBase", idxBase, IndexBase))
        nnz = integer("nnz", nnz, 0, INT32_MAX - base)  # the last pointer is nnz + base
        if nnz and not (m and n):
            raise Refusal("nnz", f"be 0 when m is {m} and n is {n}", f"is {nnz}")
        valType = constant("valType", valType, DataType)
        if valType not in _VALUE_BYTES:
            status = SparseStatus.ACL_SPARSE_STATUS_NOT_SUPPORTED
            raise Refusal("valType", f"be {listed(*_VALUE_BYTES)}", f"is {valType.name}", status)
        is_numeric = constant("copyValues", copyValues, Action) is Action.ACL_SPARSE_ACTION_NUMERIC
        is_alg1 = constant("alg", alg, Csr2CscAlg) is Csr2CscAlg.ACL_SPARSE_CSR2CSC_ALG1

        self.value_bytes = _VALUE_BYTES[valType] if is_numeric else 0
        nbytes, value = nnz * self.value_bytes, VOID[self.value_bytes or 1]
        self.values = self.reads("csrVal", csrVal, nbytes, value, nullable=not nbytes)
        pointers = self.reads("csrRowPtr", csrRowPtr, 4 * (m + 1) if m else 0, INT, nullable=not m)
        indices = self.reads("csrColInd", csrColInd, 4 * nnz, INT, nullable=not nnz)
        self.source = Csr(pointers, indices, nnz, base)
        self.outputs = (
            self.writes("cscColPtr", cscColPtr, 4 * (n + 1), INT, nullable=is_query),
            self.writes("cscRowInd", cscRowInd, 4 * nnz, INT, nullable=is_query or not nnz),
            self.writes("cscVal", cscVal, nbytes, value, nullable=is_query or not nbytes),
        )

        self.card = get_device().stream(self.context.ordinal).card
        self.transposition = Transposition(
            m, n, nnz, self.value_bytes, self.value_bytes, base=base, out_base=base, marks_faults=nnz > 0
        )
        self.stripes = csr2csc_atomic.stripe_count(nnz, self.card.multiprocessors)  # ALG1's
        if is_alg1 and nnz:
            self.use_alg1(self.stripes)
        else:
            self.use_default(spares_memory=False)

    def use_alg1(self, stripes: int) -> None:
        self.is_alg1, self.program = True, csr2csc_atomic.program(self.card, self.transposition, stripes)
        self.workspace_bytes = csr2csc_atomic.workspace_bytes(self.n, stripes)

    def use_default(self, spares_memory: bool) -> None:
        self.is_alg1, self.program = False, csr2csc.program(self.card, self.transposition, spares_memory)
        nbytes = self.program.workspace_bytes
        self.workspace_bytes = nbytes and nbytes + WORKSPACE_ALIGNMENT  # with room for `run` to align it

    def borrow_workspace(self) -> int:
        """The handle's workspace. Where the program does not fit there, a slower one is chosen that does."""
        context = self.context
        is_own = context.workspace is None
        available = context.own_workspace.nbytes if is_own else context.workspace_bytes
        if self.workspace_bytes > available and not self.is_alg1:
            self.use_default(spares_memory=True)
        if self.workspace_bytes > available:
            fitting = csr2csc_atomic.stripes_that_fit(self.n, available)
            if fitting < 1:
                fewest = min(self.workspace_bytes, csr2csc_atomic.workspace_bytes(self.n, 1))
                raise Refusal(
                    "buffer",
                    f"not be null unless the handle's workspace has {fewest} bytes",
                    f"that has {available}",
                    SparseStatus.ACL_SPARSE_STATUS_INSUFFICIENT_RESOURCES,
                )
            self.use_alg1(min(fitting, self.stripes))
        return context.lend(context.own_workspace) if is_own else context.use_workspace(self, self.workspace_bytes)

    def run(self, stream: Stream, workspace: int) -> None:
        arrays = self.source.pointers, self.source.indices, self.values, *self.outputs
        if self.is_alg1:  # whose workspace is an argument, with the specified layout
            self.program.run(stream, *arrays, workspace, 0)
        else:
            self.program.run(stream, *arrays, round_up(workspace, WORKSPACE_ALIGNMENT))


@entry(SPARSE)
def aclsparseCsr2cscEx2_bufferSize(
    handle: Any, m: int, n: int, nnz: int,
    csrVal: Any, csrRowPtr: Any, csrColInd: Any, cscVal: Any, cscColPtr: Any, cscRowInd: Any,
    valType: int, copyValues: int, idxBase: int, alg: int, bufferSize: Any,
) -> None:  # fmt: skip
    """Gives the bytes of `buffer` that `aclsparseCsr2cscEx2` needs. It reads no data and queues nothing.

    The default algorithm needs at most `25 * nnz + n / 250 + 2048` bytes. ALG1 needs `(2 + stripes) * (n + 1) * 4`,
    where `stripes = min(ceil(nnz / 256), multiprocessors)`. With no entries, both need 0.

    Args:
        handle, m, n, nnz, csrVal, csrRowPtr, csrColInd, valType, copyValues, idxBase, alg: as for the conversion.
        cscVal, cscColPtr, cscRowInd: as for the conversion, or `None`.
        bufferSize: an `acl.Ref`, which gets the bytes. They may be 0.

    Statuses:
        ACL_SPARSE_STATUS_NOT_SUPPORTED: another `valType`.
    """
    arrays = csrVal, csrRowPtr, csrColInd, cscVal, cscColPtr, cscRowInd
    call = _Conversion(handle, m, n, nnz, *arrays, valType, copyValues, idxBase, alg, is_query=True)
    output("bufferSize", bufferSize, ctypes.c_size_t).value = call.workspace_bytes


@entry(SPARSE)
def aclsparseCsr2cscEx2(
    handle: Any, m: int, n: int, nnz: int,
    csrVal: Any, csrRowPtr: Any, csrColInd: Any, cscVal: Any, cscColPtr: Any, cscRowInd: Any,
    valType: int, copyValues: int, idxBase: int, alg: int, buffer: Any,
) -> None:  # fmt: skip
    """Queues a stable sort of the entries by column. A bad column or row pointer makes `cscColPtr[0]` -1.

    The call does not wait, so its status is then still success. Row pointers are bad if they decrease, or do not run
    from the base to `nnz` plus the base. With no entries, `cscColPtr` is filled with the base.

    Values may be `None` if they are not copied, values and indices if `nnz` is 0, and `csrRowPtr` if `m` is 0.

    Args:
        handle: from `aclsparseCreate`.
        m, n, nnz: the matrix's rows, columns and entries. With no rows or no columns, `nnz` must be 0.
        csrVal, csrRowPtr, csrColInd: its `nnz` values, `m + 1` int32 pointers and `nnz` int32 columns. Rows may be
            unsorted and have duplicates.
        cscVal, cscColPtr, cscRowInd: the result's `nnz` values, `n + 1` pointers and `nnz` rows.
        valType: ACL_INT8, ACL_FLOAT16, ACL_BF16 or ACL_FLOAT. Values keep their bits.
        copyValues: ACL_SPARSE_ACTION_NUMERIC, or ACL_SPARSE_ACTION_SYMBOLIC to leave both arrays of values alone.
        idxBase: whether the pointers and indices of both matrices count from 0 or from 1.
        alg: ACL_SPARSE_CSR2CSC_ALG_DEFAULT, or CANN's ACL_SPARSE_CSR2CSC_ALG1. Both give the same bits.
        buffer: as many bytes as `aclsparseCsr2cscEx2_bufferSize` gave, or `None` for the handle's workspace. Where
            that is too small, the default algorithm tries a leaner sort, and then ALG1 runs with the stripes that fit.

    Statuses:
        ACL_SPARSE_STATUS_NOT_SUPPORTED: another `valType`.
        ACL_SPARSE_STATUS_INSUFFICIENT_RESOURCES: no `buffer`, and the handle's workspace is too small.
    """
    arrays = csrVal, csrRowPtr, csrColInd, cscVal, cscColPtr, cscRowInd
    call = _Conversion(handle, m, n, nnz, *arrays, valType, copyValues, idxBase, alg, is_query=False)
    if is_null(buffer):
        workspace = call.borrow_workspace()
    else:
        workspace = call.writes("buffer", buffer, call.workspace_bytes, WORKSPACE)
    queue = call.context.queue()
    if call.m and contents.checks_apply(queue.stream):
        check_pattern(queue.stream, call.m, call.n, call.source, ("csrRowPtr", "csrColInd"), rising=False)
    call.run(queue.stream, workspace)
    call.keep_alive(queue)
