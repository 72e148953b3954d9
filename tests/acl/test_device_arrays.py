"""Arrays and streams of other libraries, in place of addresses and created streams."""

import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from acl_cupy import acl

from .operators import Dot, M, Sum, Transpose, move
from .session import TO_DEVICE, TO_HOST, got, ok, read, refused

INVALID = acl.ACLBLAS_STATUS_INVALID_VALUE


def foreign(address, shape, read_only=False, strides=None, **attributes):
    interface = {"data": (address, read_only), "shape": shape, "typestr": "<f4", "strides": strides, "version": 3}
    return SimpleNamespace(__cuda_array_interface__=interface, **attributes)


def test_the_emulator_names_the_extra_to_install(session, device):
    if device.name != "emulator":
        pytest.skip("needs the emulator")
    x = session.junk(4)
    refused(acl.aclblasSdot(session.blas(), 1, foreign(x, (1,)), 1, x, 1, x), INVALID, "x must", "acl_cupy[cuda13]")
    refused(acl.aclblasCdotu(x, x, x, 0, SimpleNamespace(__cuda_stream__=lambda: (0, 7))), INVALID, "CUDA stream")


def test_cupy_arrays_of_the_right_type_or_of_raw_bytes(session, cupy):
    handle, x, out = session.blas(), cupy.asarray(np.arange(12, dtype="f4")), cupy.empty(1, "f4")
    cupy.cuda.Device().synchronize()
    for array, n, expected in [
        (x[1:5], 4, 30),
        (x.view("u1"), 3, 5),
        (x.view("c8"), 4, 14),
        (x.reshape(3, 4).T, 4, 14),
    ]:
        ok(acl.aclblasSdot(handle, n, array, 1, array, 1, out))
        assert read(out, (), "f4") == expected


def test_bad_device_arrays(session, cupy):
    class Withheld:
        @property
        def __cuda_array_interface__(self):
            raise RuntimeError("it requires a gradient")

    handle, x, out = session.blas(), cupy.empty(8, "f4"), cupy.empty(1, "f4")
    for bad, words in [
        (x[::2], "be contiguous"),
        (x[::-1], "be contiguous"),
        (x[:3], "hold 16 bytes, but has 12"),
        (x[:0], "hold 16 bytes, but has 0"),
        (x.view("f8"), "hold float32, but holds float64"),
        (x.view("i4"), "hold float32, but holds int32"),
        (x.view("u1")[1:], "be aligned"),
        (Withheld(), "requires a gradient"),
        (foreign(x.data.ptr, (4,), is_conj=lambda: True), "lazily conjugated"),
        (foreign(session.malloc_host(16), (4,)), "is host memory"),
    ]:
        refused(acl.aclblasSdot(handle, 4, x, 1, bad, 1, out), INVALID, "y must", words)
    refused(acl.aclblasSdot(handle, 4, x, 1, x, 1, foreign(out.data.ptr, (1,), True)), INVALID, "result", "read-only")
    refused(acl.aclblasSdot(handle, 4, x, 1, x, 1, x[3:]), INVALID, "result must not overlap x")
    refused(acl.aclrtMemcpy(x, 4, out, 4, TO_DEVICE), acl.ACL_ERROR_INVALID_PARAM, "src must be host memory")
    refused(acl.aclrtFree(x), acl.ACL_ERROR_INVALID_PARAM, "pointer")


def test_int64_indices_are_refused_and_not_misread(session, cupy):
    transpose = Transpose(session, M)
    transpose.source[2] = cupy.asarray(M.indices.astype("i8"))
    refused(transpose.convert(), acl.ACL_SPARSE_STATUS_INVALID_VALUE, "csrColInd must hold int32, but holds int64")


def test_an_empty_array_is_not_a_null_pointer(session, cupy):
    total = Sum(session, M[:, :0], M[:, :0])
    total.C[0], total.C[2] = cupy.empty(0, "f4"), cupy.empty(0, "i4")
    total.run().verify()


def test_any_array_with_the_cuda_array_interface(session, cupy):
    x, host = session.upload([1, 2, 3, 4], "f4"), np.zeros(4, "f4")
    ok(acl.aclrtMemcpy(host, 16, foreign(x, (2, 2), read_only=True, strides=(4, 8)), 16, TO_HOST))
    assert host.tolist() == [1, 2, 3, 4]


def test_an_array_of_another_device(two_devices, session, cupy):
    with cupy.cuda.Device(1):
        x, stream = cupy.empty(2, "f4"), cupy.cuda.Stream()
    refused(acl.aclblasCdotu(x, x, session.junk(8), 1, None), INVALID, "x must", "device 1")
    refused(acl.aclblasSetStream(session.blas(), stream), INVALID, "stream must", "device 1")


def test_an_array_lives_until_its_created_stream_is_waited_for(session, cupy):
    x, out = cupy.asarray(np.ones(4, "f4")), session.junk(4)
    cupy.cuda.Device().synchronize()
    alive = weakref.ref(x)
    ok(acl.aclblasSdot(session.blas(), 4, x, 1, x, 1, out))
    del x
    successor = cupy.asarray(np.zeros(4, "f4"))  # the pool would give it x's memory
    assert not successor.get().any()
    assert read(out, (), "f4") == 4
    assert alive() is None


def test_cupy_streams(session, cupy):
    dot = Dot(session)
    for seed, stream in enumerate([cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream.null, cupy.cuda.Stream.ptds]):
        dot.load(seed)
        move(dot, stream)
        assert got(acl.aclblasGetStream, dot.handle) is stream
        dot.run()
        ok(acl.aclrtSynchronizeStream(stream))
        dot.verify()
        refused(acl.aclrtDestroyStream(stream), acl.ACL_ERROR_INVALID_PARAM, "stream")


def test_another_librarys_array_lives_until_its_work_is_done_on_any_stream(session, cupy):
    class Theirs(SimpleNamespace):
        pass

    for stream in (None, cupy.cuda.Stream(non_blocking=True)):
        x, out = Theirs(**vars(foreign(session.upload([1, 2], "f4"), (2,)))), session.junk(8)
        alive = weakref.ref(x)
        ok(acl.aclblasCdotc(x, x, out, 1, stream))
        del x
        assert alive() is not None
        assert read(out, (), "c8") == 5
        assert alive() is None


@pytest.mark.cuda_tensors
def test_pytorch_makes_a_new_stream_object_for_each_call(session, device, monkeypatch):
    torch = pytest.importorskip("torch")
    x, out = session.upload(np.ones(200_000), "f4"), session.junk(8)
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            ok(acl.aclblasCdotu(x, x, out, 100_000, stream := torch.cuda.current_stream()))
            assert not weakref.getweakrefcount(stream)  # PyTorch 2.11 would leave it dangling
            monkeypatch.setattr(device, "allocate", None)  # only the first call may allocate
    assert read(out, (), "c8") == 200_000j
