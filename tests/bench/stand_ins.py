"""cuSPARSE and cuBLAS for a machine with no GPU.

Each call first goes through CuPy's real binding, which converts its arguments and then fails for want of a handle.
SciPy then does the work on the arguments as that binding's signature names them, so a wrong order gives a wrong result.
"""

import contextlib
import ctypes
import re
from types import SimpleNamespace

import numpy as np
import scipy.sparse

from acl_cupy._support.references import expected_sum

WORKSPACE_BYTES = 768


class StandIn:
    def __init__(self, real, stream):
        self.real, self.stream, self.on_device = real, stream, False  # the last is the pointer mode

    def __getattr__(self, name):
        binding = getattr(self.real, name)
        if not hasattr(type(self), f"do_{name}"):
            return binding
        names = re.findall(r"(\w+)[,)]", binding.__doc__.splitlines()[0])

        def call(*values):
            # A made-up descriptor must not reach the library unless a null handle stops the call first.
            if names[:1] == ["handle"]:
                with contextlib.suppress(RuntimeError, SystemError):
                    binding(0, *values[1:])
            assert all(isinstance(value, int) for value in values)
            return getattr(self, f"do_{name}")(SimpleNamespace(**dict(zip(names, values, strict=True))))

        return call

    def do_setPointerMode(self, call):
        pass


class Blas(StandIn):
    def do_getPointerMode(self, call):
        return 0

    def product(self, call, function, dtype):
        assert call.incx == call.incy == 1
        x, y = (self.stream.read(address, call.n, dtype) for address in (call.x, call.y))
        self.stream.write(call.result, np.array(function(x, y), dtype))

    def do_sgemv(self, call):
        """Its matrix is column-major."""
        assert [ctypes.c_float.from_address(scale).value for scale in (call.alpha, call.beta)] == [1, 0]
        stored = self.stream.read(call.A, (call.n, call.lda), np.float32)[:, : call.m]
        matrix = stored if call.trans else stored.T
        self.stream.write(call.y, matrix @ self.stream.read(call.x, matrix.shape[1], np.float32))

    def do_sdot(self, call):
        self.product(call, np.dot, np.float32)

    def do_cdotu(self, call):
        self.product(call, np.dot, np.complex64)

    def do_cdotc(self, call):
        self.product(call, np.vdot, np.complex64)


class Sparse(StandIn):
    def __init__(self, real, stream):
        super().__init__(real, stream)
        self.descriptors = {}

    def matrix(self, m, n, nnz, pointers, indices, values=None):
        data = np.ones(nnz) if values is None else self.stream.read(values, nnz, np.float32)
        parts = data, self.stream.read(indices, nnz, np.int32), self.stream.read(pointers, m + 1, np.int32)
        return scipy.sparse.csr_array(parts, shape=(m, n))

    def store(self, matrix, indices, values):
        self.stream.write(indices, matrix.indices.astype(np.int32))
        self.stream.write(values, matrix.data.astype(np.float32))

    def operands(self, call):
        parts = [
            [vars(call).get(f"{part}{side}") for part in ("nnz", "csrRowPtr", "csrColInd", "csrVal")] for side in "AB"
        ]
        return [self.matrix(call.m, call.n, *side) for side in parts]

    def scaled_sum(self, call, a, b):
        if self.on_device:
            return expected_sum(a, b, *(self.stream.read(scale, (), np.float32) for scale in (call.alpha, call.beta)))
        return expected_sum(a, b, *(ctypes.c_float.from_address(scale).value for scale in (call.alpha, call.beta)))

    def workspace_bytes(self, call):
        return WORKSPACE_BYTES

    do_scsrgeam2_bufferSizeExt = do_csr2cscEx2_bufferSize = do_spGEAM_bufferSize = workspace_bytes

    def do_getVersion(self, call):
        return 12801

    def do_xcsrgeam2Nnz(self, call):
        c = expected_sum(*self.operands(call))
        self.stream.write(call.csrRowPtrC, c.indptr.astype(np.int32))
        if self.on_device:
            self.stream.write(call.nnzTotalDevHostPtr, np.int32(c.nnz))
        else:
            ctypes.c_int.from_address(call.nnzTotalDevHostPtr).value = c.nnz

    def do_scsrgeam2(self, call):
        self.store(self.scaled_sum(call, *self.operands(call)), call.csrColIndC, call.csrValC)

    def do_csr2cscEx2(self, call):
        # CUDA_R_32F, CUSPARSE_ACTION_NUMERIC, CUSPARSE_INDEX_BASE_ZERO and CUSPARSE_CSR2CSC_ALG1
        assert (call.valType, call.copyValues, call.idxBase, call.alg) == (0, 1, 0, 1)
        result = self.matrix(call.m, call.n, call.nnz, call.csrRowPtr, call.csrColInd, call.csrVal).tocsc()
        self.stream.write(call.cscColPtr, result.indptr.astype(np.int32))
        self.store(result, call.cscRowInd, call.cscVal)

    def create(self, call):
        self.descriptors[id(call)] = call
        return id(call)

    def destroy(self, call):
        del self.descriptors[next(iter(vars(call).values()))]

    do_createCsr = do_spGEAM_createDescr = create
    do_destroySpMat = do_spGEAM_destroyDescr = destroy

    def generic_sum(self, call):
        assert call.spgeamDescr in self.descriptors
        a, b = (self.descriptors[descriptor] for descriptor in (call.matA, call.matB))
        assert a.csrRowOffsetsType == a.csrColIndType == self.real.CUSPARSE_INDEX_32I
        operands = (self.matrix(m.rows, m.cols, m.nnz, m.csrRowOffsets, m.csrColind, m.csrValues) for m in (a, b))
        return self.scaled_sum(call, *operands), self.descriptors[call.matC]

    def do_spGEAM_nnz(self, call):
        result, c = self.generic_sum(call)
        c.nnz = result.nnz
        self.stream.write(c.csrRowOffsets, result.indptr.astype(np.int32))

    def do_spMatGetSize(self, call):
        ctypes.c_int64.from_address(call.nnz).value = self.descriptors[call.desc].nnz

    def do_csrSetPointers(self, call):
        c = self.descriptors[call.desc]
        c.csrRowOffsets, c.csrColind, c.csrValues = call.csrRowOffsets, call.csrColInd, call.csrValues

    def do_spGEAM(self, call):
        result, c = self.generic_sum(call)
        self.store(result, c.csrColind, c.csrValues)
