"""Tells which library an operand is from. An adapter, and so its library, is imported only once one has arrived."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from ...device import get_device
from ...device.selection import INSTALL_CUDA
from . import foreign
from .context import Context, type_name
from .host import NumpyContext

Opener = Callable[[str, Any], Context]

_openers: dict[type, Opener] = {}


def adopt(**operands: Any) -> list[Any]:
    """The context of the first operand, and then every operand as that context has accepted it."""
    adopted: list[Any] = []
    for name, array in operands.items():
        if not adopted:
            adopted.append(context_for(name, array))
        adopted.append(adopted[0].accept(name, array))
    return adopted


def context_for(name: str, array: Any) -> Context:
    """A context for the library and device of `array`, which it has yet to accept."""
    opener = _openers.get(type(array)) or _openers.setdefault(type(array), _opener_for(name, array))
    return opener(name, array)


def new_context(library: Literal["numpy", "cupy", "torch"], ordinal: int | None = None) -> Context:
    """A context with no operand at hand. With no `ordinal`, PyTorch's is for CPU tensors."""
    if library == "numpy":
        return NumpyContext(get_device().current() if ordinal is None else ordinal)
    if library == "torch" and ordinal is None:
        from .tensors import CpuTensorContext

        return CpuTensorContext(get_device().current())
    _require_cuda("the data")
    if library == "torch":
        from .tensors import CudaTensorContext as DeviceContext
    else:
        from .cupy_arrays import CupyContext as DeviceContext  # type: ignore[assignment]
    return DeviceContext(get_device().current() if ordinal is None else ordinal)


def is_tensor(value: object) -> bool:
    return foreign.is_instance(value, "torch", "Tensor")


def _require_cuda(name: str) -> None:
    device = get_device()
    if device.name != "cuda":
        raise TypeError(
            f"{name} is in GPU memory, which the emulator cannot read ({device.reason}). To use the GPU, {INSTALL_CUDA}"
        )


def _opener_for(name: str, array: Any) -> Opener:
    if isinstance(array, np.ndarray | np.generic):
        return lambda name, array: new_context("numpy")
    if is_tensor(array):
        return _tensor_opener()
    if foreign.is_instance(array, "cupy", "ndarray"):
        _require_cuda(name)
        from .cupy_arrays import CupyContext

        return lambda name, array: CupyContext(array.data.device_id)
    return _open_foreign


def _tensor_opener() -> Opener:
    from .tensors import CpuTensorContext, CudaTensorContext

    def open_tensor(name: str, tensor: Any) -> Context:
        if tensor.is_cuda:
            _require_cuda(name)
            return CudaTensorContext(tensor.get_device())
        if not tensor.is_cpu:
            raise ValueError(f"{name} must be on the CPU or on a CUDA device, but is on {tensor.device}")
        return CpuTensorContext(get_device().current())

    return open_tensor


def _open_foreign(name: str, array: Any) -> Context:
    place = foreign.place_of(array)
    if place == foreign.HOST:
        return new_context("numpy")
    if place != foreign.CUDA:
        raise TypeError(
            f"{name} must be a NumPy, CuPy or PyTorch array, or offer host or CUDA memory through DLPack or "
            f"__cuda_array_interface__, but its type is {type_name(array)}"
        )
    _require_cuda(name)
    from .cupy_arrays import CupyContext, ordinal_of

    return CupyContext(ordinal_of(array))
