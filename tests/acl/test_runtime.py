import ctypes
import pickle
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from acl_cupy import acl

from .session import HUGE_FIRST, JUNK, TO_DEVICE, TO_HOST, got, is_junk, ok, peek, read, refused

INVALID = acl.ACL_ERROR_INVALID_PARAM
ON_DEVICE, ON_HOST = acl.ACL_MEMCPY_DEVICE_TO_DEVICE, acl.ACL_MEMCPY_HOST_TO_HOST


@pytest.mark.portable
def test_statuses_are_distinct_and_the_specified_ones_have_their_values():
    statuses = {name: getattr(acl, name) for name in acl.__all__ if any(w in name for w in ("STATUS", "ERR", "SUCC"))}
    failures = [status for name, status in statuses.items() if name.startswith("ACL") and "SUCCESS" not in name]
    assert {status for name, status in statuses.items() if "SUCCESS" in name} == {0}
    assert len(set(failures)) == len(failures) == 19
    assert (acl.ACLNN_ERR_PARAM_NULLPTR, acl.ACLNN_ERR_PARAM_INVALID) == (161001, 161002)


def test_init_may_be_repeated(session, device):
    for config in (None, "", "acl.json", Path("acl.json")):
        ok(acl.aclInit(config))
    assert (got(acl.aclrtGetDeviceCount), got(acl.aclrtGetDevice)) == (device.count(), 0)
    refused(acl.aclrtSetDevice(device.count()), acl.ACL_ERROR_INVALID_DEVICE, "deviceId")


@pytest.mark.parametrize("finish", [acl.aclFinalize, lambda: acl.aclrtResetDevice(0), acl.aclrtSynchronizeDevice])
def test_finishing_waits_and_frees_nothing(session, finish):
    pointer = session.junk(4)
    ok(acl.aclrtMemsetAsync(pointer, 4, 1, 4, session.stream))
    ok(finish())
    ok(acl.aclInit(None))
    assert peek(pointer, 4, "u1").tolist() == [1] * 4


def test_a_message_says_what_was_expected_and_what_arrived(session):
    assert acl.aclrtMemcpy(session.malloc(8), 16, np.zeros(2), 16, TO_DEVICE) is INVALID
    ok(acl.aclrtSynchronizeDevice())
    assert acl.aclGetRecentErrMsg() == "aclrtMemcpy: dst must hold 16 bytes, but has 8."


def test_each_thread_has_its_own_message(session):
    refused(acl.aclrtFree(None), INVALID, "aclrtFree")
    seen = []
    thread = threading.Thread(target=lambda: (seen.append(acl.aclGetRecentErrMsg()), acl.aclrtGetDevice(None)))
    thread.start()
    thread.join()
    assert seen == [""]
    assert acl.aclGetRecentErrMsg().startswith("aclrtFree")


def test_a_failure_of_the_device_is_a_status(session, device, monkeypatch):
    def fail(ordinal):
        raise RuntimeError("the card fell off the bus")

    with monkeypatch.context() as patch:
        patch.setattr(device, "synchronize", fail)
        refused(acl.aclrtSynchronizeDevice(), acl.ACL_ERROR_RT_FAILURE, "fell off")


def test_copies_in_all_four_directions(session):
    source, pinned, first, second = (
        np.arange(6, dtype="i4"),
        session.malloc_host(24),
        session.junk(24),
        session.junk(28),
    )
    ok(acl.aclrtMemcpy(pinned, 24, source, 24, ON_HOST))
    ok(acl.aclrtMemcpy(first, 24, pinned, 24, TO_DEVICE))
    ok(acl.aclrtMemcpy(second + 4, 24, first + 8, 16, ON_DEVICE))
    assert is_junk(second, 4)
    assert is_junk(second + 20, 8)
    assert peek(second + 4, 4, "i4").tolist() == [2, 3, 4, 5]


@pytest.mark.parametrize(
    "make",
    [
        bytearray,
        lambda n: (ctypes.c_char * n)(),
        lambda n: memoryview(bytearray(n)),
        lambda _: ctypes.c_double(),
        lambda n: np.zeros(n // 2, ml_dtypes.bfloat16),
        lambda _: np.zeros((2, 4), "u1", order="F"),
    ],
)
def test_any_contiguous_buffer_is_host_memory(session, make):
    pointer, host = session.upload(range(8), "u1"), make(8)
    ok(acl.aclrtMemcpy(host, 8, pointer, 8, TO_HOST))
    ok(acl.aclrtMemcpy(pointer, 8, bytes(8), 8, TO_DEVICE))
    assert not peek(pointer, 8, "u1").any()
    ok(acl.aclrtMemcpy(pointer, 8, host, 8, TO_DEVICE))
    assert peek(pointer, 8, "u1").tolist() == list(range(8))


def test_a_copy_may_touch_its_source_but_not_overlap_it(session):
    pointer = session.upload(range(8), "u1")
    refused(acl.aclrtMemcpy(pointer + 3, 4, pointer, 4, ON_DEVICE), INVALID, "dst must not overlap src")
    ok(acl.aclrtMemcpy(pointer + 4, 4, pointer, 4, ON_DEVICE))
    assert peek(pointer, 8, "u1").tolist() == [0, 1, 2, 3] * 2


def test_memset_fills_count_bytes(session):
    pointer, pinned = session.junk(4), session.malloc_host(2)
    ok(acl.aclrtMemset(pointer + 1, 3, -1, 2))
    ok(acl.aclrtMemset(pinned, 2, 65, 2))
    assert peek(pointer, 4, "u1").tolist() == [JUNK, 255, 255, JUNK]
    assert ctypes.string_at(pinned, 2) == b"AA"


def test_no_bytes(session):
    empty, full = session.malloc(0), session.junk(8)
    assert empty != 0
    for pointer in (empty, int(empty), full + 8, None):
        ok(acl.aclrtMemcpy(pointer, 0, np.empty(0), 0, TO_DEVICE))
        ok(acl.aclrtMemset(pointer, 0, 0, 0))
    refused(acl.aclrtMemset(int(empty), 1, 0, 1), INVALID, "has 0")
    ok(acl.aclrtFree(int(empty)))


def test_the_end_of_an_allocation(session):
    odd, whole = session.malloc(8), session.malloc(256)
    refused(acl.aclrtMemset(odd + 12, 1, 0, 1), INVALID, "has 0")
    ok(acl.aclrtMemset(whole + 255, 1, 0, 1))
    ok(acl.aclrtMemset(whole + 256, 0, 0, 0))


def test_an_address_is_an_int_that_stays_freed(session):
    pointer = session.malloc(64)
    assert pickle.loads(pickle.dumps(pointer)) == pointer + 0
    ok(acl.aclrtFree(np.uint64(pointer)))
    refused(acl.aclrtMemset(pointer + 4, 4, 0, 4), INVALID, "freed")
    ok(acl.aclrtSynchronizeDevice())
    successor = session.junk(64)  # often at the same address
    refused(acl.aclrtFree(pointer), INVALID, "freed")
    assert is_junk(successor, 64)


def test_an_address_from_elsewhere(session, device):
    buffer = device.allocate(8, 0)
    ok(acl.aclrtMemset(buffer.address, 8, 3, 8))
    assert peek(buffer.address, 8, "u1").tolist() == [3] * 8
    refused(acl.aclrtFree(buffer.address), INVALID, "aclrtMalloc")


def test_ctypes_variables_serve_as_outputs_and_come_back_as_arguments(session):
    pointer, stream, handle, again = (ctypes.c_void_p() for _ in range(4))
    ok(acl.aclrtMalloc(ctypes.byref(pointer), ctypes.c_size_t(8), HUGE_FIRST))
    ok(acl.aclrtCreateStream(stream))
    ok(acl.aclblasCreate(handle))
    ok(acl.aclblasSetStream(handle, stream.value))
    ok(acl.aclblasGetStream(handle.value, again))
    assert again.value == stream.value
    ok(acl.aclrtMemsetAsync(pointer, 8, 2, 8, stream))
    assert read(pointer.value, 8, "u1").tolist() == [2] * 8
    refused(acl.aclsparseDestroy(handle), acl.ACL_SPARSE_STATUS_NOT_INITIALIZED, "is a BLAS handle")
    ok(acl.aclblasDestroy(handle))
    refused(acl.aclblasDestroy(handle), acl.ACLBLAS_STATUS_NOT_INITIALIZED, "destroyed")
    ok(acl.aclrtDestroyStream(stream))
    ok(acl.aclrtFree(pointer))


def test_host_memory_serves_as_an_output(session, device):
    narrow, wide, raw, pinned = ctypes.c_int(-1), np.full(2, -1), bytearray(b"\xff" * 5), session.malloc_host(4)
    for out in (ctypes.pointer(narrow), wide, raw, pinned):
        ok(acl.aclrtGetDeviceCount(out))
    count = device.count()
    assert (narrow.value, wide.tolist(), list(raw)) == (count, [count, -1], [count, 0, 0, 0, 255])
    assert ctypes.c_int.from_address(pinned).value == count
    refused(acl.aclrtMalloc(narrow, 8, HUGE_FIRST), INVALID, "out must hold uint64")


def test_a_copy_between_devices(two_devices, session):
    source = session.upload([1, 2], "i4")
    ok(acl.aclrtSetDevice(1))
    target = session.junk(8)
    ok(acl.aclrtMemcpy(target, 8, source, 8, ON_DEVICE))
    assert peek(target, 2, "i4").tolist() == [1, 2]


def test_the_offset_of_a_byref_is_not_ignored(session):
    pair = (ctypes.c_int * 2)(7, 7)
    refused(acl.aclrtGetDevice(ctypes.byref(pair, 4)), INVALID, "out must point at the start")
    assert list(pair) == [7, 7]
