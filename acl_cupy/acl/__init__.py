"""The C-shaped API: the functions and constants of CANN's interfaces, under their C names.

A call returns a status and raises nothing; `aclGetRecentErrMsg()` says why one failed. `None` is `nullptr`, and an
output parameter is a `Ref`.
"""

from . import _constants
from ._blas import aclblasCdotc as aclblasCdotc
from ._blas import aclblasCdotu as aclblasCdotu
from ._blas import aclblasCreate as aclblasCreate
from ._blas import aclblasDestroy as aclblasDestroy
from ._blas import aclblasGetStream as aclblasGetStream
from ._blas import aclblasSdot as aclblasSdot
from ._blas import aclblasSetStream as aclblasSetStream
from ._blas import aclblasSetWorkspace as aclblasSetWorkspace
from ._calls import aclGetRecentErrMsg as aclGetRecentErrMsg
from ._csr2csc import aclsparseCsr2cscEx2 as aclsparseCsr2cscEx2
from ._csr2csc import aclsparseCsr2cscEx2_bufferSize as aclsparseCsr2cscEx2_bufferSize
from ._csrgeam2 import aclsparseScsrgeam2 as aclsparseScsrgeam2
from ._csrgeam2 import aclsparseScsrgeam2_bufferSizeExt as aclsparseScsrgeam2_bufferSizeExt
from ._csrgeam2 import aclsparseXcsrgeam2Nnz as aclsparseXcsrgeam2Nnz
from ._kl_div import aclnnKlDiv as aclnnKlDiv
from ._kl_div import aclnnKlDivGetWorkspaceSize as aclnnKlDivGetWorkspaceSize
from ._runtime import aclFinalize as aclFinalize
from ._runtime import aclInit as aclInit
from ._runtime import aclrtCreateEvent as aclrtCreateEvent
from ._runtime import aclrtCreateStream as aclrtCreateStream
from ._runtime import aclrtDestroyEvent as aclrtDestroyEvent
from ._runtime import aclrtDestroyStream as aclrtDestroyStream
from ._runtime import aclrtEventElapsedTime as aclrtEventElapsedTime
from ._runtime import aclrtGetDevice as aclrtGetDevice
from ._runtime import aclrtGetDeviceCount as aclrtGetDeviceCount
from ._runtime import aclrtRecordEvent as aclrtRecordEvent
from ._runtime import aclrtResetDevice as aclrtResetDevice
from ._runtime import aclrtSetDevice as aclrtSetDevice
from ._runtime import aclrtStreamWaitEvent as aclrtStreamWaitEvent
from ._runtime import aclrtSynchronizeDevice as aclrtSynchronizeDevice
from ._runtime import aclrtSynchronizeEvent as aclrtSynchronizeEvent
from ._runtime import aclrtSynchronizeStream as aclrtSynchronizeStream
from ._sparse import aclsparseCreate as aclsparseCreate
from ._sparse import aclsparseCreateMatDescr as aclsparseCreateMatDescr
from ._sparse import aclsparseDestroy as aclsparseDestroy
from ._sparse import aclsparseDestroyMatDescr as aclsparseDestroyMatDescr
from ._sparse import aclsparseGetMatIndexBase as aclsparseGetMatIndexBase
from ._sparse import aclsparseGetMatType as aclsparseGetMatType
from ._sparse import aclsparseGetPointerMode as aclsparseGetPointerMode
from ._sparse import aclsparseGetStream as aclsparseGetStream
from ._sparse import aclsparseSetMatIndexBase as aclsparseSetMatIndexBase
from ._sparse import aclsparseSetMatType as aclsparseSetMatType
from ._sparse import aclsparseSetPointerMode as aclsparseSetPointerMode
from ._sparse import aclsparseSetStream as aclsparseSetStream
from ._sparse import aclsparseSetWorkspace as aclsparseSetWorkspace
from ._tensor import aclCreateTensor as aclCreateTensor
from ._tensor import aclDestroyTensor as aclDestroyTensor
from ._transfers import aclrtFree as aclrtFree
from ._transfers import aclrtFreeHost as aclrtFreeHost
from ._transfers import aclrtMalloc as aclrtMalloc
from ._transfers import aclrtMallocHost as aclrtMallocHost
from ._transfers import aclrtMemcpy as aclrtMemcpy
from ._transfers import aclrtMemcpyAsync as aclrtMemcpyAsync
from ._transfers import aclrtMemset as aclrtMemset
from ._transfers import aclrtMemsetAsync as aclrtMemsetAsync
from ._values import Ref as Ref

ACL_SUCCESS = _constants.Status.ACL_SUCCESS
ACL_ERROR_INVALID_PARAM = _constants.Status.ACL_ERROR_INVALID_PARAM
ACL_ERROR_UNINITIALIZE = _constants.Status.ACL_ERROR_UNINITIALIZE
ACL_ERROR_INVALID_DEVICE = _constants.Status.ACL_ERROR_INVALID_DEVICE
ACL_ERROR_BAD_ALLOC = _constants.Status.ACL_ERROR_BAD_ALLOC
ACL_ERROR_RT_FAILURE = _constants.Status.ACL_ERROR_RT_FAILURE

ACL_SPARSE_STATUS_SUCCESS = _constants.SparseStatus.ACL_SPARSE_STATUS_SUCCESS
ACL_SPARSE_STATUS_NOT_INITIALIZED = _constants.SparseStatus.ACL_SPARSE_STATUS_NOT_INITIALIZED
ACL_SPARSE_STATUS_INVALID_VALUE = _constants.SparseStatus.ACL_SPARSE_STATUS_INVALID_VALUE
ACL_SPARSE_STATUS_NOT_SUPPORTED = _constants.SparseStatus.ACL_SPARSE_STATUS_NOT_SUPPORTED
ACL_SPARSE_STATUS_MATRIX_TYPE_NOT_SUPPORTED = _constants.SparseStatus.ACL_SPARSE_STATUS_MATRIX_TYPE_NOT_SUPPORTED
ACL_SPARSE_STATUS_INSUFFICIENT_RESOURCES = _constants.SparseStatus.ACL_SPARSE_STATUS_INSUFFICIENT_RESOURCES
ACL_SPARSE_STATUS_ALLOC_FAILED = _constants.SparseStatus.ACL_SPARSE_STATUS_ALLOC_FAILED
ACL_SPARSE_STATUS_EXECUTION_FAILED = _constants.SparseStatus.ACL_SPARSE_STATUS_EXECUTION_FAILED

ACLBLAS_STATUS_SUCCESS = _constants.BlasStatus.ACLBLAS_STATUS_SUCCESS
ACLBLAS_STATUS_NOT_INITIALIZED = _constants.BlasStatus.ACLBLAS_STATUS_NOT_INITIALIZED
ACLBLAS_STATUS_INVALID_VALUE = _constants.BlasStatus.ACLBLAS_STATUS_INVALID_VALUE
ACLBLAS_STATUS_ALLOC_FAILED = _constants.BlasStatus.ACLBLAS_STATUS_ALLOC_FAILED
ACLBLAS_STATUS_EXECUTION_FAILED = _constants.BlasStatus.ACLBLAS_STATUS_EXECUTION_FAILED

ACLNN_SUCCESS = _constants.NnStatus.ACLNN_SUCCESS
ACLNN_ERR_PARAM_NULLPTR = _constants.NnStatus.ACLNN_ERR_PARAM_NULLPTR
ACLNN_ERR_PARAM_INVALID = _constants.NnStatus.ACLNN_ERR_PARAM_INVALID
ACLNN_ERR_RUNTIME_ERROR = _constants.NnStatus.ACLNN_ERR_RUNTIME_ERROR

ACL_FLOAT = _constants.DataType.ACL_FLOAT
ACL_FLOAT16 = _constants.DataType.ACL_FLOAT16
ACL_BF16 = _constants.DataType.ACL_BF16
ACL_INT8 = _constants.DataType.ACL_INT8
ACL_DOUBLE = _constants.DataType.ACL_DOUBLE
ACL_INT32 = _constants.DataType.ACL_INT32
ACL_INT64 = _constants.DataType.ACL_INT64

ACL_FORMAT_ND = _constants.Format.ACL_FORMAT_ND

ACL_MEM_MALLOC_HUGE_FIRST = _constants.MallocPolicy.ACL_MEM_MALLOC_HUGE_FIRST
ACL_MEM_MALLOC_HUGE_ONLY = _constants.MallocPolicy.ACL_MEM_MALLOC_HUGE_ONLY
ACL_MEM_MALLOC_NORMAL_ONLY = _constants.MallocPolicy.ACL_MEM_MALLOC_NORMAL_ONLY

ACL_MEMCPY_HOST_TO_HOST = _constants.MemcpyKind.ACL_MEMCPY_HOST_TO_HOST
ACL_MEMCPY_HOST_TO_DEVICE = _constants.MemcpyKind.ACL_MEMCPY_HOST_TO_DEVICE
ACL_MEMCPY_DEVICE_TO_HOST = _constants.MemcpyKind.ACL_MEMCPY_DEVICE_TO_HOST
ACL_MEMCPY_DEVICE_TO_DEVICE = _constants.MemcpyKind.ACL_MEMCPY_DEVICE_TO_DEVICE

ACL_SPARSE_POINTER_MODE_HOST = _constants.PointerMode.ACL_SPARSE_POINTER_MODE_HOST
ACL_SPARSE_POINTER_MODE_DEVICE = _constants.PointerMode.ACL_SPARSE_POINTER_MODE_DEVICE

ACL_SPARSE_MATRIX_TYPE_GENERAL = _constants.MatrixType.ACL_SPARSE_MATRIX_TYPE_GENERAL
ACL_SPARSE_MATRIX_TYPE_SYMMETRIC = _constants.MatrixType.ACL_SPARSE_MATRIX_TYPE_SYMMETRIC
ACL_SPARSE_MATRIX_TYPE_HERMITIAN = _constants.MatrixType.ACL_SPARSE_MATRIX_TYPE_HERMITIAN
ACL_SPARSE_MATRIX_TYPE_TRIANGULAR = _constants.MatrixType.ACL_SPARSE_MATRIX_TYPE_TRIANGULAR

ACL_SPARSE_INDEX_BASE_ZERO = _constants.IndexBase.ACL_SPARSE_INDEX_BASE_ZERO
ACL_SPARSE_INDEX_BASE_ONE = _constants.IndexBase.ACL_SPARSE_INDEX_BASE_ONE

ACL_SPARSE_ACTION_SYMBOLIC = _constants.Action.ACL_SPARSE_ACTION_SYMBOLIC
ACL_SPARSE_ACTION_NUMERIC = _constants.Action.ACL_SPARSE_ACTION_NUMERIC

ACL_SPARSE_CSR2CSC_ALG_DEFAULT = _constants.Csr2CscAlg.ACL_SPARSE_CSR2CSC_ALG_DEFAULT
ACL_SPARSE_CSR2CSC_ALG1 = _constants.Csr2CscAlg.ACL_SPARSE_CSR2CSC_ALG1

__all__ = ["Ref", *sorted(name for name in globals() if name.startswith(("acl", "ACL")))]
