"""Running out of memory, the size limits, and leaks."""

import ctypes
import gc
import weakref
from collections import defaultdict

import numpy as np
import pytest

from acl_cupy import acl
from acl_cupy._core.device import Buffer
from acl_cupy.acl._objects import Opaque

from ..conftest import is_physical_gpu
from .operators import ALG1, DEFAULT, MEAN, NUMERIC, SUM, Dot, Kl, M, Sum, Transpose, every_operator, move, plan_kl
from .session import HUGE_FIRST, got, is_junk, ok, read, refused, view

MOST = 2**31 - 1


@pytest.fixture
def allocations(device, monkeypatch):
    """The size of each allocation from now on."""
    sizes = []
    for name in ("allocate", "allocate_host"):
        allocate = getattr(device, name)
        monkeypatch.setattr(device, name, lambda n, *rest, allocate=allocate: (sizes.append(n), allocate(n, *rest))[1])
    return sizes


def used_bytes(device):
    gc.collect()
    ok(acl.aclrtSynchronizeDevice())
    if device.name == "emulator":
        return device.memory.used
    if is_physical_gpu(device):  # other processes share it, so there the count of buffers has to serve
        return None
    import cupy

    return -cupy.cuda.runtime.memGetInfo()[0]


@pytest.mark.parametrize("size", [2**50, 2**63, 2**64 - 1])
def test_too_much_memory_is_a_status(session, size):
    out = acl.Ref()
    refused(acl.aclrtMalloc(out, size, HUGE_FIRST), acl.ACL_ERROR_BAD_ALLOC, str(size))
    refused(acl.aclrtMallocHost(out, size), acl.ACL_ERROR_BAD_ALLOC, str(size))
    assert out.value is None
    assert is_junk(session.junk(8), 8)


def test_a_handle_that_cannot_allocate_writes_nothing_and_recovers(session, device, monkeypatch):
    def exhausted(nbytes, ordinal):
        raise MemoryError(f"cannot allocate {nbytes} bytes")

    total, transpose, dot = Sum(session, M, M), Transpose(session, M, with_buffer=False), Dot(session)
    with monkeypatch.context() as patch:
        patch.setattr(device, "allocate", exhausted)
        patch.setattr("acl_cupy._core.device.tickets._free", defaultdict(list))
        patch.setattr("acl_cupy._core.device.tickets._slots", {})
        refused(total.count(), acl.ACL_SPARSE_STATUS_ALLOC_FAILED, "out of memory")
        refused(transpose.convert(), acl.ACL_SPARSE_STATUS_ALLOC_FAILED, "out of memory")
        refused(acl.aclblasCdotu(dot.x, dot.y, dot.out, 4, None), acl.ACLBLAS_STATUS_ALLOC_FAILED, "out of memory")
    assert all(is_junk(pointer, 8) for pointer in (total.C[1], transpose.outputs[1], dot.out))
    for operator in (total, transpose, dot):
        operator.run().verify()


def test_only_a_first_call_allocates(session, allocations):
    operators = [operator.run() for operator in every_operator(session)]
    host_mode = Sum(session, M, M).run()
    allocations.clear()
    for operator in [*operators, host_mode]:
        operator.run()
    assert allocations == []


def test_the_largest_sizes_are_planned_without_overflow(session, device, allocations):
    """The size of an address from elsewhere is unchecked, and a query reads nothing."""
    buffer, handle, d = device.allocate(4, 0), session.sparse(), session.descriptor()
    p, multiprocessors = buffer.address, device.stream(0).card.multiprocessors
    allocations.clear()
    operand = 1.0, d, MOST, p, p, p
    size = got(acl.aclsparseScsrgeam2_bufferSizeExt, handle, MOST, MOST, *operand, *operand, d, None, None, None)
    assert size == 2**33
    query = handle, MOST, MOST, MOST, p, p, p, None, None, None, acl.ACL_FLOAT, NUMERIC
    assert got(acl.aclsparseCsr2cscEx2_bufferSize, *query, 0, ALG1) == (2 + multiprocessors) * 2**33
    assert 2**32 < got(acl.aclsparseCsr2cscEx2_bufferSize, *query, 0, DEFAULT) < 32 * MOST
    status = acl.aclsparseCsr2cscEx2_bufferSize(*query, 1, DEFAULT, acl.Ref())
    refused(status, acl.ACL_SPARSE_STATUS_INVALID_VALUE, "nnz", str(MOST - 1))
    status = acl.aclblasSdot(session.blas(), 2**62, p, 2**62, p, 1, p)
    refused(status, acl.ACLBLAS_STATUS_INVALID_VALUE, "x must", "no memory is so large")
    assert allocations == []


def test_the_workspace_of_kl_does_not_grow_with_its_input(session):
    one, out = session.junk(4), view(session.junk(4), (1,))
    large, vast = (view(one, shape, strides=(0, 0)) for shape in ((32768, 151936), (2**30, 2**30)))
    assert plan_kl(large, large, SUM, out)[0] == plan_kl(vast, vast, SUM, out)[0] < 2**20
    deep = view(one, (2**30, 1, 1), strides=(0, 0, 0))
    status = acl.aclnnKlDivGetWorkspaceSize(vast, deep, SUM, False, out, acl.Ref(), acl.Ref())
    refused(status, acl.ACLNN_ERR_PARAM_INVALID, "target", "at most")


@pytest.mark.gpu
@pytest.mark.slow
def test_kl_of_more_than_2_to_the_32_elements(session):
    shape = 32768, 151936
    x, t = (view(session.upload([v] * shape[1], "f4"), shape, strides=(0, 1)) for v in (-1, 1))
    size, executor = plan_kl(x, t, SUM, view(out := session.junk(4), (1,)))
    ok(acl.aclnnKlDiv(session.junk(size), size, executor, None))
    assert read(out, (), "f4") == np.float32(np.prod(shape))


def test_an_executor_that_never_runs_is_collected(session):
    kl = Kl(session, (2, 2))
    alive = weakref.ref(kl.plan()[1])
    assert alive() is None


def test_ten_thousand_calls_leak_nothing(session, device):
    total, transpose, dot, kl = Sum(session, M, M), Transpose(session, M), Dot(session, 4), Kl(session, (2, 2))
    short, number = session.junk(1), ctypes.c_void_p()

    def fifty_calls(launches):
        stream, event, pointer = got(acl.aclrtCreateStream), got(acl.aclrtCreateEvent), acl.Ref()
        total.handle = transpose.handle = got(acl.aclsparseCreate)
        move(total, stream)
        ok(acl.aclblasCreate(number))
        ok(acl.aclblasDestroy(number))
        ok(acl.aclrtMalloc(pointer, 4096, HUGE_FIRST))
        x = view(pointer.value, (2, 2))
        ok(acl.aclnnKlDivGetWorkspaceSize(x, x, MEAN, False, kl.tensors[2], acl.Ref(), number))  # it never runs
        kl.plan()
        for operator in (total, transpose, dot, kl) if launches else ():
            operator.run()
        for _ in range(9):
            assert acl.aclsparseCsr2cscEx2(*transpose.arguments(), short + 1) != 0
            assert acl.aclblasSdot(dot.handle, 5, dot.x, 1, dot.y, 1, dot.out) != 0
            assert acl.aclnnKlDivGetWorkspaceSize(x, x, MEAN, False, x, acl.Ref(), acl.Ref()) != 0
            assert acl.aclrtMalloc(None, 8, HUGE_FIRST) != 0
        ok(acl.aclDestroyTensor(x))
        ok(acl.aclrtFree(pointer.value))
        ok(acl.aclsparseDestroy(total.handle))
        ok(acl.aclrtDestroyEvent(event))
        ok(acl.aclrtDestroyStream(stream))

    def census():
        return used_bytes(device), sum(type(o) in kinds for o in gc.get_objects())

    kinds = {Buffer, *Opaque.__subclasses__(), type(dot.handle), type(total.handle), type(short)}
    fifty_calls(launches=True)
    before = census()
    for round in range(200):
        fifty_calls(launches=round % 10 == 0)
    assert census() == before
