"""Arrays of other libraries, which arrive through DLPack or `__cuda_array_interface__`."""

from __future__ import annotations

from typing import Any

import numpy as np

from .tracing import imported, is_tensor

HOST, CUDA = "host", "cuda"
_DLPACK_PLACES = {1: HOST, 2: CUDA, 3: HOST, 13: CUDA}  # kDLCPU, kDLCUDA, kDLCUDAHost, kDLCUDAManaged


def is_cupy_array(value: object) -> bool:
    """A module that nobody has imported has no instances."""
    return isinstance(value, getattr(getattr(imported, "cupy", None), "ndarray", ()))


def place_of(array: Any) -> str | None:
    """None for what is not a foreign array, or lies on some other kind of device."""
    if isinstance(array, np.ndarray) or is_cupy_array(array) or is_tensor(array):
        return None
    if hasattr(array, "__dlpack_device__") and hasattr(array, "__dlpack__"):
        return _DLPACK_PLACES.get(int(array.__dlpack_device__()[0]))
    return CUDA if hasattr(array, "__cuda_array_interface__") else None


def like(origin: Any, result: Any, default: Any) -> Any:
    """The result in `origin`'s library, if that follows the array API standard."""
    if not hasattr(origin, "__array_namespace__"):
        return default
    namespace = origin.__array_namespace__()
    return namespace.asarray(result) if isinstance(result, np.ndarray) else namespace.from_dlpack(result)
