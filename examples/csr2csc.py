"""Converts a 3 x 4 matrix from CSR to CSC through the C-shaped API, with every array in one allocation."""

import numpy as np

from acl_cupy import acl


def check(status: int) -> None:
    if status != 0:
        raise SystemExit(acl.aclGetRecentErrMsg())


def main() -> None:
    # [1 0 2 0]
    # [0 3 0 0]
    # [4 0 5 6]
    m, n, nnz = 3, 4, 6
    csr = np.array([1, 2, 3, 4, 5, 6], "f4"), np.array([0, 2, 3, 6], "i4"), np.array([0, 2, 1, 0, 2, 3], "i4")
    csc = np.empty(nnz, "f4"), np.empty(n + 1, "i4"), np.empty(nnz, "i4")

    handle, block, size, buffer = acl.Ref(), acl.Ref(), acl.Ref(), acl.Ref()
    check(acl.aclInit(None))
    check(acl.aclsparseCreate(handle))  # it stays on the default stream, which aclrtMemcpy follows
    offsets = np.cumsum([0, *(array.nbytes for array in csr + csc)]).tolist()
    check(acl.aclrtMalloc(block, offsets.pop(), acl.ACL_MEM_MALLOC_HUGE_FIRST))
    pointers = [block.value + offset for offset in offsets]  # an address is an int, so arithmetic works
    for pointer, array in zip(pointers[:3], csr, strict=True):
        check(acl.aclrtMemcpy(pointer, array.nbytes, array, array.nbytes, acl.ACL_MEMCPY_HOST_TO_DEVICE))

    val_a, row_a, col_a, val_t, col_t, row_t = pointers
    options = acl.ACL_SPARSE_ACTION_NUMERIC, acl.ACL_SPARSE_INDEX_BASE_ZERO, acl.ACL_SPARSE_CSR2CSC_ALG_DEFAULT
    arguments = handle.value, m, n, nnz, val_a, row_a, col_a, val_t, col_t, row_t, acl.ACL_FLOAT, *options
    check(acl.aclsparseCsr2cscEx2_bufferSize(*arguments, size))
    check(acl.aclrtMalloc(buffer, size.value, acl.ACL_MEM_MALLOC_HUGE_FIRST))
    check(acl.aclsparseCsr2cscEx2(*arguments, buffer.value))

    for name, pointer, array in zip(("cscVal", "cscColPtr", "cscRowInd"), pointers[3:], csc, strict=True):
        check(acl.aclrtMemcpy(array, array.nbytes, pointer, array.nbytes, acl.ACL_MEMCPY_DEVICE_TO_HOST))
        print(f"{name}:", *array)

    check(acl.aclrtFree(buffer.value))
    check(acl.aclrtFree(block.value))
    check(acl.aclsparseDestroy(handle.value))
    check(acl.aclFinalize())


if __name__ == "__main__":
    main()
