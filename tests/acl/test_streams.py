"""Order between streams, threads and devices. Without a GPU, work runs as late as it may, so a missing wait shows."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from acl_cupy import acl
from acl_cupy._core.device.tickets import KEPT_WORKSPACE_BYTES
from acl_cupy._core.program import Program

from ..conftest import is_physical_gpu
from .operators import Dot, M, Sum, Transpose, every_operator, move, random_csr
from .session import JUNK, TO_DEVICE, Session, got, is_junk, ok, peek, read, refused


@pytest.fixture
def _lazy_device(device):
    if is_physical_gpu(device):
        pytest.skip("a physical GPU starts work without being waited for")


@pytest.mark.usefixtures("_lazy_device")
def test_operators_do_not_wait_and_copies_do_not_wait_for_them(session):
    total, by_default, atomic, dot, kl = operators = every_operator(session)
    for operator in operators:
        operator.run()
    outputs = total.total, by_default.outputs[1], atomic.outputs[1], dot.out, kl.data[2]
    assert {int(peek(pointer, (), "u1")) for pointer in outputs} == {JUNK}
    ok(acl.aclrtSynchronizeStream(session.stream))
    assert JUNK * 0x01010101 not in {int(peek(pointer, (), "u4")) for pointer in outputs}


def test_an_event_orders_two_streams(session):
    first, second, start, end = session.stream, session.new_stream(), session.event(), session.event()
    source, target = session.junk(4), session.junk(4)
    ok(acl.aclrtSynchronizeEvent(start))  # it marks nothing yet
    ok(acl.aclrtMemsetAsync(source, 4, 9, 4, first))
    ok(acl.aclrtRecordEvent(start, first))
    ok(acl.aclrtStreamWaitEvent(second, start))
    ok(acl.aclrtMemcpyAsync(target, 4, source, 4, acl.ACL_MEMCPY_DEVICE_TO_DEVICE, second))
    ok(acl.aclrtRecordEvent(end, second))
    ok(acl.aclrtSynchronizeEvent(end))
    assert peek(target, 4, "u1").tolist() == [9] * 4
    milliseconds = acl.Ref()
    ok(acl.aclrtEventElapsedTime(milliseconds, start, end))
    assert milliseconds.value > 0


@pytest.mark.usefixtures("_lazy_device")
def test_elapsed_time_needs_a_wait(session):
    event = session.event()
    for _ in range(2):  # a simulated GPU finishes its work at every 64th poll, whichever test makes it
        ok(acl.aclrtRecordEvent(event, session.stream))
        if status := acl.aclrtEventElapsedTime(acl.Ref(), event, event):
            break
    refused(status, acl.ACL_ERROR_RT_FAILURE, "start", "waited")


def test_a_moved_handle_follows_its_earlier_work(session):
    """Compute reads the row pointers that Nnz writes on a stream two moves ago, which nothing else waits for."""
    total, last = Sum(session, M, M, on_device=True), session.new_stream()
    ok(total.count())
    move(total, session.new_stream())
    move(total, last)
    ok(total.fill())
    ok(acl.aclrtSynchronizeStream(last))
    assert peek(total.C[0], 3, "f4").tolist() == [2, 4, 6]
    assert got(acl.aclsparseGetStream, total.handle) is last


@pytest.mark.usefixtures("_lazy_device")
def test_a_handle_that_has_queued_nothing_orders_nothing(session):
    pointer, other = session.junk(1), session.new_stream()
    ok(acl.aclrtMemsetAsync(pointer, 1, 0, 1, session.stream))
    ok(acl.aclblasSetStream(session.blas(), other))
    ok(acl.aclrtSynchronizeStream(other))
    assert peek(pointer, (), "u1") == JUNK


def test_a_handle_outlives_its_stream(session):
    dot = Dot(session)
    ok(acl.aclrtDestroyStream(session.stream))
    status = acl.aclblasSdot(dot.handle, 4, dot.x, 1, dot.y, 1, dot.out)
    refused(status, acl.ACLBLAS_STATUS_INVALID_VALUE, "handle", "stream has been destroyed")
    assert is_junk(dot.out, 4)
    move(dot, None)
    assert got(acl.aclblasGetStream, dot.handle) is None
    dot.run().verify()


def test_streams_share_no_dot_scratch(session, monkeypatch):
    scratches, dot = [], Dot(session)
    monkeypatch.setattr(Program, "run", lambda *arguments: scratches.append(arguments[-1]))
    for stream in [None, *(session.new_stream() for _ in range(70))]:  # more than one slab's worth
        ok(acl.aclblasCdotu(dot.x, dot.y, session.malloc(8), dot.n // 2, stream))
    assert np.diff(sorted(scratches)).min() >= KEPT_WORKSPACE_BYTES


def test_queued_work_survives_freeing_and_destroying(session):
    transpose = Transpose(session, random_csr(40, 1500, 6000, 0), with_buffer=False).run()
    ok(acl.aclsparseDestroy(transpose.handle))
    for pointer in transpose.source:
        ok(acl.aclrtFree(pointer))
        session.junk(24_000)
    ok(acl.aclrtDestroyStream(session.stream))
    transpose.verify()


def test_a_queued_copy_keeps_its_host_array_until_the_wait(session):
    pointer, host = session.junk(8), np.array([1, 2], "i4")
    alive = weakref.ref(host)
    ok(acl.aclrtMemcpyAsync(pointer, 8, host, 8, TO_DEVICE, session.stream))
    del host
    assert alive() is not None
    ok(acl.aclrtSynchronizeStream(session.stream))
    assert alive() is None
    assert peek(pointer, 2, "i4").tolist() == [1, 2]


def test_arrays_are_let_go_without_a_wait_for_their_stream(session):
    pointer, event, watched = session.junk(8), session.event(), []
    for _ in range(500):
        host = np.zeros(2, "i4")
        watched.append(weakref.ref(host))
        ok(acl.aclrtMemcpyAsync(pointer, 8, host, 8, TO_DEVICE, session.stream))
        ok(acl.aclrtRecordEvent(event, session.stream))
        ok(acl.aclrtSynchronizeEvent(event))
    gc.collect()
    assert sum(alive() is not None for alive in watched) <= 128


def test_threads_with_their_own_handles_and_streams(session, device):
    def work(seed):
        ok(acl.aclrtSetDevice(seed % device.count()))
        own = Session()
        operators = [operator.run() for operator in every_operator(own, seed)]
        for operator in operators:
            operator.verify()
        own.close()
        return got(acl.aclrtGetDevice)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [seed % device.count() for seed in range(4)]
    assert got(acl.aclrtGetDevice) == 0


def test_a_handle_runs_on_its_own_device_whichever_is_current(two_devices, session):
    operators = every_operator(session)
    ok(acl.aclrtSetDevice(1))
    second = Session()
    others = every_operator(second, seed=1)
    for ordinal, group in enumerate((others, operators)):
        ok(acl.aclrtSetDevice(ordinal))
        for operator in group:
            operator.run()
        assert got(acl.aclrtGetDevice) == ordinal
    for ordinal, group in enumerate((operators, others)):
        ok(acl.aclrtSetDevice(ordinal))
        for operator in group:
            operator.verify()
    assert read(others[0].total, (), "i4") > 0
    second.close()
