"""Tells which library an operand is from. An adapter, and so its library, is imported only once one has arrived."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..device import get_device
from ..device.locking import LOCK
from ..device.selection import INSTALL_CUDA
from . import foreign
from .context import Context, type_name
from .host import NumpyContext
from .tracing import is_tensor

Opener = Callable[[str, Any], Context]

_openers: dict[type, Opener] = {}


def is_lazy(value: object) -> bool:
    """Whether it is one of Dask's collections."""
    return hasattr(value, "__dask_graph__")


def context_for(name: str, array: Any) -> Context:
    """A context for the library and device of `array`, which it has yet to accept."""
    if (opener := _openers.get(type(array))) is None:
        with LOCK:  # a child forked in the middle of an import could never finish it
            opener = _openers[type(array)] = _opener_for(name, array)
    return opener(name, array)


def _require_cuda(name: str) -> None:
    device = get_device()
    if device.name != "cuda":
        raise TypeError(
            f"{name} is in GPU memory, which the emulator cannot read ({device.reason}). To use the GPU, {INSTALL_CUDA}"
        )


def _opener_for(name: str, array: Any) -> Opener:
    if isinstance(array, np.ndarray | np.generic):
        return _open_numpy
    if is_tensor(array):
        return _tensor_opener()
    if foreign.is_cupy_array(array):
        _require_cuda(name)
        from .cupy_arrays import CupyContext

        return lambda name, array: CupyContext(array.data.device_id)
    return _open_foreign


def _open_numpy(name: str, array: Any) -> Context:
    return NumpyContext(get_device().current())


def _tensor_opener() -> Opener:
    from .tensors import CpuTensorContext, CudaTensorContext

    has_gpu = get_device().name == "cuda"

    def open_tensor(name: str, tensor: Any) -> Context:
        if tensor.is_cuda:
            if not has_gpu:
                _require_cuda(name)
            return CudaTensorContext(tensor.get_device())
        if not tensor.is_cpu:
            raise ValueError(f"{name} must be on the CPU or on a CUDA device, but is on {tensor.device}")
        return CpuTensorContext(get_device().current())

    return open_tensor


def _open_foreign(name: str, array: Any) -> Context:
    place = foreign.place_of(array)
    if place == foreign.HOST:
        return _open_numpy(name, array)
    if place != foreign.CUDA:
        raise TypeError(
            f"{name} must be a NumPy, CuPy or PyTorch array, or offer host or CUDA memory through DLPack or "
            f"__cuda_array_interface__, but its type is {type_name(array)}"
        )
    _require_cuda(name)
    from .cupy_arrays import CupyContext, ordinal_of

    return CupyContext(ordinal_of(array))
