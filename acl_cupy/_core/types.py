"""The types that kernels take, by NumPy type and by their name in `numbers.cuh` and `base.cuh`."""

import ml_dtypes
import numpy as np

from .device.declarations import constant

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

INTEGER_C_NAMES: dict[np.dtype, str] = {
    np.dtype(np.int8): "signed char",
    np.dtype(np.uint8): "u8",
    np.dtype(np.int16): "short",
    np.dtype(np.uint16): "u16",
    np.dtype(np.int32): "int",
    np.dtype(np.uint32): "u32",
    np.dtype(np.int64): "i64",
    np.dtype(np.uint64): "u64",
}
NUMBER_C_NAMES = C_NAMES | INTEGER_C_NAMES | {np.dtype(np.bool_): "u8"}

REAL_TYPES = {  # `enum class RealType` in reduce.cuh
    dtype: constant(f"{dtype.name.upper()}_CODE", code)
    for code, dtype in enumerate([FLOAT16, BFLOAT16, FLOAT32, FLOAT64])
}
