"""The host's side of `reduce.cuh`."""

from ..._device.declarations import constant
from ..types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64

REAL_TYPES = {  # `enum class RealType`
    dtype: constant(f"{dtype.name.upper()}_CODE", code)
    for code, dtype in enumerate([FLOAT16, BFLOAT16, FLOAT32, FLOAT64])
}
