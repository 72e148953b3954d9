"""The floating-point types that kernels compute in, by NumPy type and by their name in `numbers.cuh`."""

import ml_dtypes
import numpy as np

FLOAT16, BFLOAT16 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
COMPLEX64, COMPLEX128 = np.dtype(np.complex64), np.dtype(np.complex128)

C_NAMES: dict[np.dtype, str] = {
    FLOAT16: "Half",
    BFLOAT16: "BFloat16",
    FLOAT32: "float",
    FLOAT64: "double",
    COMPLEX64: "Complex<float>",
    COMPLEX128: "Complex<double>",
}
