"""A C program's resources, made through the API under test and released at the end."""

import ml_dtypes
import numpy as np

from acl_cupy import acl

DATA_TYPES = {
    np.dtype("f4"): acl.ACL_FLOAT,
    np.dtype("f2"): acl.ACL_FLOAT16,
    np.dtype(ml_dtypes.bfloat16): acl.ACL_BF16,
    np.dtype("i1"): acl.ACL_INT8,
}
HUGE_FIRST = acl.ACL_MEM_MALLOC_HUGE_FIRST
TO_DEVICE, TO_HOST = acl.ACL_MEMCPY_HOST_TO_DEVICE, acl.ACL_MEMCPY_DEVICE_TO_HOST
JUNK = 0xC7


def ok(status):
    assert status == 0, acl.aclGetRecentErrMsg()


def refused(status, expected, *words):
    message = acl.aclGetRecentErrMsg()
    assert status is expected, message
    assert all(word in message for word in words), message


def got(call, *arguments):
    """The output of a call whose last parameter is one."""
    out = acl.Ref()
    ok(call(*arguments, out))
    return out.value


class Session:
    def __init__(self):
        self._releases = []
        self.stream = self.new_stream()

    def close(self):
        ok(acl.aclInit(None))
        while self._releases:
            release, resource = self._releases.pop()
            release(resource)  # the test may have done so already

    def _own(self, resource, release):
        self._releases.append((release, resource))
        return resource

    def new_stream(self):
        return self._own(got(acl.aclrtCreateStream), acl.aclrtDestroyStream)

    def event(self):
        return self._own(got(acl.aclrtCreateEvent), acl.aclrtDestroyEvent)

    def blas(self, stream=None):
        handle = self._own(got(acl.aclblasCreate), acl.aclblasDestroy)
        ok(acl.aclblasSetStream(handle, stream or self.stream))
        return handle

    def sparse(self, stream=None, mode=acl.ACL_SPARSE_POINTER_MODE_HOST):
        handle = self._own(got(acl.aclsparseCreate), acl.aclsparseDestroy)
        ok(acl.aclsparseSetStream(handle, stream or self.stream))
        ok(acl.aclsparseSetPointerMode(handle, mode))
        return handle

    def descriptor(self, base=0):
        descr = got(acl.aclsparseCreateMatDescr)
        ok(acl.aclsparseSetMatIndexBase(descr, base))
        return descr

    def malloc(self, nbytes):
        out = acl.Ref()
        ok(acl.aclrtMalloc(out, nbytes, HUGE_FIRST))
        return self._own(out.value, acl.aclrtFree)

    def malloc_host(self, nbytes):
        out = acl.Ref()
        ok(acl.aclrtMallocHost(out, nbytes))
        return self._own(out.value, acl.aclrtFreeHost)

    def junk(self, nbytes):
        pointer = self.malloc(nbytes)
        ok(acl.aclrtMemset(pointer, nbytes, JUNK, nbytes))
        return pointer

    def upload(self, items, dtype=None):
        host = np.array(items, dtype, order="C")
        pointer = self.malloc(host.nbytes)
        write(pointer, host)
        return pointer

    def tensor(self, host):
        return view(self.upload(host), host.shape, DATA_TYPES[host.dtype])


def view(data, shape, data_type=acl.ACL_FLOAT, strides=None, offset=0, storage=None):
    storage = storage or shape
    tensor = acl.aclCreateTensor(
        shape, len(shape), data_type, strides, offset, acl.ACL_FORMAT_ND, storage, len(storage), data
    )
    assert tensor is not None, acl.aclGetRecentErrMsg()
    return tensor


def write(pointer, host):
    ok(acl.aclrtMemcpy(pointer, host.nbytes, host, host.nbytes, TO_DEVICE))


def peek(pointer, shape, dtype):
    """What the memory holds now, whatever created streams have queued."""
    host = np.empty(shape, dtype)
    ok(acl.aclrtMemcpy(host, host.nbytes, pointer, host.nbytes, TO_HOST))
    return host


def read(pointer, shape, dtype):
    ok(acl.aclrtSynchronizeDevice())
    return peek(pointer, shape, dtype)


def is_junk(pointer, nbytes):
    return bool((read(pointer, nbytes, "u1") == JUNK).all())
