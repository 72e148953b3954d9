"""Every argument of every call: a good value, and through its kind all the bad ones."""

import numpy as np

from acl_cupy import acl

from .faults import (
    NOT_NUMBERS,
    NULL,
    Allocated,
    Argument,
    Device,
    DeviceOrPinned,
    Fault,
    Host,
    HostFloat,
    Object,
    Out,
    Tensor,
    constant,
    count,
    dimensions,
    integer,
    size,
)
from .operators import ALG1, DEVICE_MODE, NUMERIC, Kl, M, csr_arrays
from .session import HUGE_FIRST, TO_DEVICE, TO_HOST, ok, view

INT64 = -(2**63), 2**63 - 1


def junk(s, nbytes, **options):
    return Device(s, np.full(nbytes, 0xC7, "u1"), written=True, **options)


def floats(s, n, **options):
    return Device(s, np.ones(n, "f4"), **options)


def stream(s, paired=False):
    return Object("stream", s.stream, nullable=True, paired=paired)


def event(s, *bad, paired=False):
    recorded = s.event()
    ok(acl.aclrtRecordEvent(recorded, s.stream))
    ok(acl.aclrtSynchronizeEvent(recorded))
    return Object("event", recorded, *bad, paired=paired)


def device_id():
    return integer(0, -(2**31), 2**31 - 1, Fault(-1, "no device"), Fault(1000, "no device"))


def sparse(s):
    return Object("sparse", s.sparse())


def blas(s):
    return Object("blas", s.blas())


def descr(s, *bad):
    return Object("descriptor", s.descriptor(), *bad)


def general(s):
    others = [s.descriptor() for _ in range(3)]
    for other, name in zip(others, ("SYMMETRIC", "HERMITIAN", "TRIANGULAR"), strict=True):
        ok(acl.aclsparseSetMatType(other, getattr(acl, f"ACL_SPARSE_MATRIX_TYPE_{name}")))
    return descr(s, *(Fault(other, "matrix type") for other in others))


def copy(dst, src, kind):
    return [dst, size(16), src, size(16, 17), constant(kind)]


def fill(s, paired):
    pointer = DeviceOrPinned(s, np.ones(4, "f4"), alignment=1, paired=paired)
    return [pointer, size(16), integer(7, -128, 255), size(16, 17)]


def operand(s, values=True, query=False):
    """The descriptor, nnz and arrays of M."""
    data, pointers, indices = csr_arrays(M)
    arrays = [Device(s, data, nullable=query)] * values + [Device(s, pointers), Device(s, indices)]
    return [general(s), count(3), *arrays]


def shape(s, on_device=False):
    return [Object("sparse", s.sparse(mode=DEVICE_MODE)) if on_device else sparse(s), count(2), count(3)]


def sum_size(s):
    c = [floats(s, 3, nullable=True, needed=0), Device(s, M.indptr.astype("i4"), nullable=True)]
    c += [Device(s, M.indices.astype("i4"), nullable=True, needed=0)]
    a, b = operand(s, query=True), operand(s, query=True)
    return [*shape(s), HostFloat(1.0), *a, HostFloat(1.0), *b, general(s), *c, Out()]


def sum_count(s, on_device):
    a, b, total = operand(s, values=False), operand(s, values=False), junk(s, 4) if on_device else Out()
    return [*shape(s, on_device), *a, *b, general(s), junk(s, 12), total, junk(s, 12)]


def sum_fill(s, on_device):
    alpha, beta = (floats(s, 1) if on_device else HostFloat(1.0) for _ in range(2))
    c = [junk(s, 12), Device(s, M.indptr.astype("i4")), junk(s, 12)]
    return [*shape(s, on_device), alpha, *operand(s), beta, *operand(s), general(s), *c, junk(s, 12)]


def transpose(s, query):
    unsupported = (Fault(t, "value type") for t in (acl.ACL_DOUBLE, acl.ACL_INT32, acl.ACL_INT64))
    return [
        *shape(s), count(3), *(Device(s, array) for array in csr_arrays(M)),
        *(junk(s, nbytes, nullable=query) for nbytes in (12, 16, 12)),
        constant(acl.ACL_FLOAT, *unsupported), constant(NUMERIC), constant(acl.ACL_SPARSE_INDEX_BASE_ZERO),
        constant(ALG1), Out() if query else junk(s, 48, nullable=True),
    ]  # fmt: skip


def complex_dot(s):
    return [floats(s, 8), floats(s, 8), junk(s, 8), integer(4, *INT64), stream(s)]


def create_tensor(s):
    return [
        dimensions((2, 2), NULL, (2, -1), (2**62, 2**62)), size(2), constant(acl.ACL_FLOAT),
        dimensions((2, 1), (-2, 1)), integer(0, 0, INT64[1]), constant(acl.ACL_FORMAT_ND),
        dimensions((4, 1), NULL, (4, -1), (3, 1)), size(2), floats(s, 4, paired=False),
    ]  # fmt: skip


def plan_kl(s):
    x, t = Tensor(s, paired=False), Tensor(s)
    out = Tensor(s, x.good, view(t.data, (2, 2), strides=(1, 2)), view(s.junk(16), (2, 2), strides=(1, 1)))
    return [x, t, integer(0, 0, 3), Argument(False, None, 2, *NOT_NUMBERS), out, Out(), Out()]


def run_kl(s):
    kl = Kl(s)
    nbytes, executor = kl.plan()
    workspace = junk(s, nbytes, alignment=1)
    return [workspace, size(nbytes, nbytes - 1, 0), Object("executor", executor), stream(s, paired=True)]


# A call has several rows where an argument's kind depends on a mode.
TABLE = [
    (acl.aclInit, lambda s: [Argument(None, 1.5, 7, [], object())]),
    (acl.aclFinalize, lambda s: []),
    (acl.aclrtSetDevice, lambda s: [device_id()]),
    (acl.aclrtGetDevice, lambda s: [Out()]),
    (acl.aclrtGetDeviceCount, lambda s: [Out()]),
    (acl.aclrtResetDevice, lambda s: [device_id()]),
    (acl.aclrtSynchronizeDevice, lambda s: []),
    (acl.aclrtCreateStream, lambda s: [Out()]),
    (acl.aclrtDestroyStream, lambda s: [Object("stream", s.new_stream())]),
    (acl.aclrtSynchronizeStream, lambda s: [stream(s)]),
    (acl.aclrtMalloc, lambda s: [Out(), size(16), constant(HUGE_FIRST)]),
    (acl.aclrtFree, lambda s: [Allocated(s, on_host=False)]),
    (acl.aclrtMallocHost, lambda s: [Out(), size(16)]),
    (acl.aclrtFreeHost, lambda s: [Allocated(s, on_host=True)]),
    (acl.aclrtMemcpy, lambda s: copy(junk(s, 16, alignment=1, paired=False), Host(16), TO_DEVICE)),
    (acl.aclrtMemcpy, lambda s: copy(Host(16, written=True), floats(s, 4, alignment=1, paired=False), TO_HOST)),
    (
        acl.aclrtMemcpyAsync,
        lambda s: [
            *copy(junk(s, 16, alignment=1), floats(s, 4, alignment=1), acl.ACL_MEMCPY_DEVICE_TO_DEVICE),
            stream(s),
        ],
    ),
    (acl.aclrtMemset, lambda s: fill(s, paired=False)),
    (acl.aclrtMemsetAsync, lambda s: [*fill(s, paired=True), stream(s)]),
    (acl.aclrtCreateEvent, lambda s: [Out()]),
    (acl.aclrtDestroyEvent, lambda s: [event(s)]),
    (acl.aclrtRecordEvent, lambda s: [event(s, paired=True), stream(s, paired=True)]),
    (acl.aclrtSynchronizeEvent, lambda s: [event(s)]),
    (acl.aclrtStreamWaitEvent, lambda s: [stream(s), event(s)]),
    (acl.aclrtEventElapsedTime, lambda s: [Out(), event(s, s.event(), paired=True), event(s, s.event(), paired=True)]),
    (acl.aclsparseCreate, lambda s: [Out()]),
    (acl.aclsparseDestroy, lambda s: [sparse(s)]),
    (acl.aclsparseSetStream, lambda s: [sparse(s), stream(s, paired=True)]),
    (acl.aclsparseGetStream, lambda s: [sparse(s), Out()]),
    (acl.aclsparseSetPointerMode, lambda s: [sparse(s), constant(DEVICE_MODE)]),
    (acl.aclsparseGetPointerMode, lambda s: [sparse(s), Out()]),
    (acl.aclsparseSetWorkspace, lambda s: [sparse(s), junk(s, 64), size(64)]),
    (acl.aclsparseCreateMatDescr, lambda s: [Out()]),
    (acl.aclsparseDestroyMatDescr, lambda s: [descr(s)]),
    (acl.aclsparseSetMatType, lambda s: [descr(s), constant(acl.ACL_SPARSE_MATRIX_TYPE_SYMMETRIC)]),
    (acl.aclsparseGetMatType, lambda s: [descr(s), Out()]),
    (acl.aclsparseSetMatIndexBase, lambda s: [descr(s), constant(acl.ACL_SPARSE_INDEX_BASE_ONE, 2)]),
    (acl.aclsparseGetMatIndexBase, lambda s: [descr(s), Out()]),
    (acl.aclsparseScsrgeam2_bufferSizeExt, sum_size),
    (acl.aclsparseXcsrgeam2Nnz, lambda s: sum_count(s, on_device=False)),
    (acl.aclsparseXcsrgeam2Nnz, lambda s: sum_count(s, on_device=True)),
    (acl.aclsparseScsrgeam2, lambda s: sum_fill(s, on_device=False)),
    (acl.aclsparseScsrgeam2, lambda s: sum_fill(s, on_device=True)),
    (acl.aclsparseCsr2cscEx2_bufferSize, lambda s: transpose(s, query=True)),
    (acl.aclsparseCsr2cscEx2, lambda s: transpose(s, query=False)),
    (acl.aclblasCreate, lambda s: [Out()]),
    (acl.aclblasDestroy, lambda s: [blas(s)]),
    (acl.aclblasSetStream, lambda s: [blas(s), stream(s, paired=True)]),
    (acl.aclblasGetStream, lambda s: [blas(s), Out()]),
    (acl.aclblasSetWorkspace, lambda s: [blas(s), junk(s, 64), size(64)]),
    (
        acl.aclblasSdot,
        lambda s: [
            blas(s), integer(4, *INT64), floats(s, 4), integer(1, *INT64, 0), floats(s, 7), integer(-2, *INT64, 0),
            junk(s, 4),
        ],
    ),
    (acl.aclblasCdotu, complex_dot),
    (acl.aclblasCdotc, complex_dot),
    (acl.aclCreateTensor, create_tensor),
    (acl.aclDestroyTensor, lambda s: [Object("tensor", s.tensor(np.ones(1, "f4")))]),
    (acl.aclnnKlDivGetWorkspaceSize, plan_kl),
    (acl.aclnnKlDiv, run_kl),
]  # fmt: skip
