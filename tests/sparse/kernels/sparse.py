"""Puts SciPy's matrices on the device for the sparse operators."""

import numpy as np

from acl_cupy._sparse.kernels.csr import Csr
from tests.memory import DeviceArray


class DeviceCsr:
    def __init__(self, stream, pointers, indices, values=(), base=0):
        self.pointers = DeviceArray(stream, np.asarray(pointers).astype("i4") + np.int32(base))
        self.indices = DeviceArray(stream, np.asarray(indices).astype("i4") + np.int32(base))
        self.values = DeviceArray(stream, values)
        self.csr = Csr(self.pointers.address, self.indices.address, len(indices), base)

    @classmethod
    def of(cls, stream, matrix, base=0):
        return cls(stream, matrix.indptr, matrix.indices, matrix.data, base)
