"""The mean KL divergence of two 4 x 2 tensors through the C-shaped API: get an executor, then run it."""

import numpy as np

from acl_cupy import acl

MEAN = 1


def check(status: int) -> None:
    if status != 0:
        raise SystemExit(acl.aclGetRecentErrMsg())


def create_tensor(host: np.ndarray) -> tuple[object, int]:
    """A tensor that holds a copy of `host`, and the address of its data."""
    data, shape, strides = acl.Ref(), host.shape, [stride // host.itemsize for stride in host.strides]
    check(acl.aclrtMalloc(data, host.nbytes, acl.ACL_MEM_MALLOC_HUGE_FIRST))
    check(acl.aclrtMemcpy(data.value, host.nbytes, host, host.nbytes, acl.ACL_MEMCPY_HOST_TO_DEVICE))
    rank = len(shape)
    tensor = acl.aclCreateTensor(shape, rank, acl.ACL_FLOAT, strides, 0, acl.ACL_FORMAT_ND, shape, rank, data.value)
    if tensor is None:
        raise SystemExit(acl.aclGetRecentErrMsg())
    return tensor, data.value


def main() -> None:
    stream = acl.Ref()
    check(acl.aclInit(None))
    check(acl.aclrtSetDevice(0))
    check(acl.aclrtCreateStream(stream))

    result = np.zeros(1, "f4")
    self, self_data = create_tensor(np.arange(8, dtype="f4").reshape(4, 2))
    target, target_data = create_tensor(np.array([[1, 1], [1, 2], [2, 2], [3, 3]], "f4"))
    out, out_data = create_tensor(result)

    size, executor, workspace = acl.Ref(), acl.Ref(), acl.Ref()
    check(acl.aclnnKlDivGetWorkspaceSize(self, target, MEAN, False, out, size, executor))
    check(acl.aclrtMalloc(workspace, size.value, acl.ACL_MEM_MALLOC_HUGE_FIRST))
    check(acl.aclnnKlDiv(workspace.value, size.value, executor.value, stream.value))
    check(acl.aclrtSynchronizeStream(stream.value))
    check(acl.aclrtMemcpy(result, result.nbytes, out_data, result.nbytes, acl.ACL_MEMCPY_DEVICE_TO_HOST))
    print(f"result[0] is: {result[0]:f}")

    for tensor in (self, target, out):
        check(acl.aclDestroyTensor(tensor))
    for pointer in (self_data, target_data, out_data, workspace.value):
        check(acl.aclrtFree(pointer))
    check(acl.aclrtDestroyStream(stream.value))
    check(acl.aclrtResetDevice(0))
    check(acl.aclFinalize())


if __name__ == "__main__":
    main()
