"""Adds two 3 x 3 CSR matrices through the C-shaped API: query the workspace, count C's entries, then fill them."""

import numpy as np

from acl_cupy import acl


def check(status: int) -> None:
    if status != 0:
        raise SystemExit(acl.aclGetRecentErrMsg())


def allocate(nbytes: int) -> int:
    pointer = acl.Ref()
    check(acl.aclrtMalloc(pointer, nbytes, acl.ACL_MEM_MALLOC_HUGE_FIRST))
    return pointer.value


def upload(items: list[int], dtype: str) -> int:
    host = np.array(items, dtype)
    pointer = allocate(host.nbytes)
    check(acl.aclrtMemcpy(pointer, host.nbytes, host, host.nbytes, acl.ACL_MEMCPY_HOST_TO_DEVICE))
    return pointer


def download(pointer: int, count: int, dtype: str) -> np.ndarray:
    host = np.empty(count, dtype)
    check(acl.aclrtMemcpy(host, host.nbytes, pointer, host.nbytes, acl.ACL_MEMCPY_DEVICE_TO_HOST))
    return host


def main() -> None:
    stream, handle, descr = acl.Ref(), acl.Ref(), acl.Ref()
    check(acl.aclInit(None))
    check(acl.aclrtSetDevice(0))
    check(acl.aclrtCreateStream(stream))
    check(acl.aclsparseCreate(handle))
    check(acl.aclsparseSetStream(handle.value, stream.value))
    check(acl.aclsparseCreateMatDescr(descr))  # general and 0-based, which suits all three matrices

    #     [1 0 2]       [0 0 5]
    # A = [0 4 0]   B = [6 0 0]
    #     [3 0 0]       [0 0 0]
    m, n, nnz_a, nnz_b, alpha, beta = 3, 3, 4, 2, 1.0, 1.0
    val_a, row_a, col_a = upload([1, 2, 4, 3], "f4"), upload([0, 2, 3, 4], "i4"), upload([0, 2, 1, 0], "i4")
    val_b, row_b, col_b = upload([5, 6], "f4"), upload([0, 1, 2, 2], "i4"), upload([2, 0], "i4")
    h, d = handle.value, descr.value
    a, b = (alpha, d, nnz_a, val_a, row_a, col_a), (beta, d, nnz_b, val_b, row_b, col_b)

    size = acl.Ref()
    check(acl.aclsparseScsrgeam2_bufferSizeExt(h, m, n, *a, *b, d, None, None, None, size))
    print(f"bufferSize = {size.value} bytes")

    workspace, row_c, nnz_c = allocate(size.value), allocate(4 * (m + 1)), acl.Ref()
    check(
        acl.aclsparseXcsrgeam2Nnz(h, m, n, d, nnz_a, row_a, col_a, d, nnz_b, row_b, col_b, d, row_c, nnz_c, workspace)
    )
    print(f"nnzC = {nnz_c.value}")

    val_c, col_c = allocate(4 * nnz_c.value), allocate(4 * nnz_c.value)
    check(acl.aclsparseScsrgeam2(h, m, n, *a, *b, d, val_c, row_c, col_c, workspace))
    check(acl.aclrtSynchronizeStream(stream.value))
    print("\nResult C (CSR):")
    print("  rowPtr:", *download(row_c, m + 1, "i4"))
    print("  colInd:", *download(col_c, nnz_c.value, "i4"))
    print("  val:", *(f"{value:.1f}" for value in download(val_c, nnz_c.value, "f4")))

    for pointer in (val_a, row_a, col_a, val_b, row_b, col_b, val_c, row_c, col_c, workspace):
        check(acl.aclrtFree(pointer))
    check(acl.aclsparseDestroyMatDescr(d))
    check(acl.aclsparseDestroy(h))
    check(acl.aclrtDestroyStream(stream.value))
    check(acl.aclrtResetDevice(0))
    check(acl.aclFinalize())


if __name__ == "__main__":
    main()
