"""Real and complex dot products through the C-shaped API, all queued on one stream before a single wait."""

import numpy as np

from acl_cupy import acl


def check(status: int) -> None:
    if status != 0:
        raise SystemExit(acl.aclGetRecentErrMsg())


def main() -> None:
    stream, handle, x, y, out = (acl.Ref() for _ in range(5))
    check(acl.aclInit(None))
    check(acl.aclrtCreateStream(stream))
    check(acl.aclblasCreate(handle))
    check(acl.aclblasSetStream(handle.value, stream.value))

    # Four floats each, which are also two complex numbers: x = [1+2j, 3+4j] and y = [5+6j, 7+8j].
    results = np.zeros(6, "f4")
    for pointer, host in ((x, np.array([1, 2, 3, 4], "f4")), (y, np.array([5, 6, 7, 8], "f4")), (out, results)):
        size = host.nbytes
        check(acl.aclrtMalloc(pointer, size, acl.ACL_MEM_MALLOC_HUGE_FIRST))
        check(acl.aclrtMemcpyAsync(pointer.value, size, host, size, acl.ACL_MEMCPY_HOST_TO_DEVICE, stream.value))

    check(acl.aclblasSdot(handle.value, 4, x.value, 1, y.value, 1, out.value))
    check(acl.aclblasSdot(handle.value, 4, x.value, -1, y.value, 1, out.value + 4))
    check(acl.aclblasCdotu(x.value, y.value, out.value + 8, 2, stream.value))
    check(acl.aclblasCdotc(x.value, y.value, out.value + 16, 2, stream.value))
    check(acl.aclrtMemcpyAsync(results, 24, out.value, 24, acl.ACL_MEMCPY_DEVICE_TO_HOST, stream.value))
    check(acl.aclrtSynchronizeStream(stream.value))

    print(f"Sdot = {results[0]:g}")
    print(f"Sdot with x reversed = {results[1]:g}")
    print(f"Cdotu = {complex(*results[2:4]):g}")
    print(f"Cdotc = {complex(*results[4:6]):g}")

    for pointer in (x, y, out):
        check(acl.aclrtFree(pointer.value))
    check(acl.aclblasDestroy(handle.value))
    check(acl.aclrtDestroyStream(stream.value))
    check(acl.aclFinalize())


if __name__ == "__main__":
    main()
