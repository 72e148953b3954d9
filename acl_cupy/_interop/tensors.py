"""PyTorch tensors, on the CPU or on a GPU."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from .._device import Buffer, get_device
from .._ops.plan import Array, Spec, array_at
from .context import Context
from .host import NumpyContext

_AUTOGRAD = torch._C.DispatchKey.AutogradFunctionality


class OutOfMemoryError(MemoryError, torch.OutOfMemoryError):
    """Caught both by this library's users and by code that retries PyTorch's failures with a smaller batch."""


def _numpy_type(dtype: torch.dtype) -> np.dtype:
    name = str(dtype).removeprefix("torch.")
    try:
        return np.dtype(name)  # ml_dtypes has added bfloat16 and the 8-bit floats
    except TypeError:
        return np.dtype([(name, f"V{dtype.itemsize}")])


NUMPY_TYPES = {dtype: _numpy_type(dtype) for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
TORCH_TYPES = {numpy_type: dtype for dtype, numpy_type in NUMPY_TYPES.items()}


def needs_derivative(tensor: torch.Tensor | None) -> bool:
    if tensor is None:
        return False
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    # Inside an operator's kernel, autograd has been dealt with and a tangent cannot be asked for.
    if forward_ad._current_level < 0 or torch._C._dispatch_tls_is_dispatch_key_excluded(_AUTOGRAD):
        return False
    return forward_ad.unpack_dual(tensor).tangent is not None


class TensorContext(Context):
    kind = "a PyTorch tensor"
    device: torch.device

    def accept(self, name: str, array: Any) -> Any:
        if not isinstance(array, torch.Tensor):
            raise self._refusal(name, array)
        if array.device != self.device:
            raise ValueError(f"{name} must be on {self.device} like the other operands, but is on {array.device}")
        if array.layout is not torch.strided or array.is_nested or array.is_quantized:
            raise TypeError(f"{name} must be a dense tensor, but is sparse, nested or quantized")
        if needs_derivative(array):
            raise ValueError(f"{name} requires a gradient, which this function cannot give; pass {name}.detach()")
        if not array.data_ptr() and array.numel():
            raise TypeError(f"{name} must be a tensor with memory of its own, but is a {type(array).__name__} without")
        return array

    def dtype(self, array: Any) -> np.dtype:
        return NUMPY_TYPES[array.dtype]

    def named_type(self, dtype: Any) -> np.dtype:
        return NUMPY_TYPES[dtype]

    def unflagged(self, array: Any) -> tuple[Any, bool, bool]:
        conjugated, negated = array.is_conj(), array.is_neg()
        array = array.conj() if conjugated else array
        return torch._neg_view(array) if negated else array, conjugated, negated

    def promote(self, *arrays: Any) -> np.dtype:
        try:
            if len(arrays) == 2:
                common = torch.result_type(*arrays)  # which lets a tensor of rank 0 give way
            else:
                common = functools.reduce(torch.promote_types, [array.dtype for array in arrays])
        except RuntimeError:
            types = " and ".join(str(array.dtype) for array in arrays)
            raise TypeError(f"the operands must have types that PyTorch can promote, but have {types}") from None
        return NUMPY_TYPES[common if common.is_floating_point or common.is_complex else torch.get_default_dtype()]

    def allocate(self, nbytes: int) -> Buffer:
        return self._allocating(super().allocate, nbytes)

    def footprint(self, array: Any) -> Array:
        return array_at(array.data_ptr(), NUMPY_TYPES[array.dtype], tuple(array.shape), array.stride(), array)

    def _allocating(self, function: Any, *arguments: Any, **options: Any) -> Any:
        """CuPy's pool may hold what PyTorch lacks. What then fails raises an error that both kinds of caller catch."""
        try:
            try:
                return function(*arguments, **options)
            except torch.OutOfMemoryError:
                if self.stream.is_capturing():  # which forbids freeing
                    raise
            get_device().release_unused(self.stream.ordinal)
            return function(*arguments, **options)
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
                raise OutOfMemoryError(str(error)) from None
            raise

    def scalar(self, value: float, dtype: np.dtype) -> Any:
        return self._allocating(torch.full, (), value, dtype=TORCH_TYPES[dtype], device=self.device)

    def _plain(self, tensor: Any, dtype: np.dtype | None) -> Any:
        """A tensor of the wanted type whose memory holds its values."""
        if dtype is not None and TORCH_TYPES[dtype] is not tensor.dtype:
            tensor = self._allocating(tensor.to, TORCH_TYPES[dtype])
        if tensor.is_conj() or tensor.is_neg():
            tensor = self._allocating(lambda: tensor.resolve_conj().resolve_neg())
        return tensor


class CpuTensorContext(TensorContext):
    on_host = True
    device = torch.device("cpu")

    def __init__(self, ordinal: int) -> None:
        self._host = NumpyContext(ordinal)
        self.stream = self._host.stream

    def view(self, array: Any, dtype: np.dtype | None = None, *, packed: bool = False) -> Array:
        tensor = self._plain(array, dtype)
        host = np.asarray(_Exported(tensor)).view(NUMPY_TYPES[tensor.dtype])
        return self._allocating(self._host.view, host, packed=packed)

    def empty(self, spec: Spec) -> Array:
        return self._allocating(self._host.empty, spec)

    def scratch(self, nbytes: int) -> int:
        return self._allocating(self._host.scratch, nbytes)

    def deliver(self, result: Array) -> Any:
        tensor = self._allocating(torch.empty, result.shape, dtype=TORCH_TYPES[result.dtype], device=self.device)
        self.stream.copy(tensor.data_ptr(), result.address, tensor.nbytes, tensor)
        self.stream.synchronize()
        return tensor

    def deliver_to(self, out: Any, target: Array) -> Any:
        return out.copy_(self.deliver(target))


class _Exported:
    """Shows NumPy a tensor of any type. `Tensor.numpy` knows fewer types, and leaves the storage unresizable."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr() or id(tensor), True),  # an empty tensor's address is null, which NumPy refuses
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
            "typestr": f"|V{tensor.itemsize}",
        }


class CudaTensorContext(TensorContext):
    """PyTorch's allocator orders reuse by stream, and keeps a captured graph's memory for that graph."""

    on_host = False

    def __init__(self, ordinal: int) -> None:
        self.device = torch.device("cuda", ordinal)
        # torch.cuda.current_stream(ordinal).cuda_stream, without the Stream object; Triton's launcher does the same.
        self.stream = get_device().stream(ordinal, torch._C._cuda_getCurrentRawStream(ordinal))
        self._scratch: list[Any] = []

    def view(self, array: Any, dtype: np.dtype | None = None, *, packed: bool = False) -> Array:
        if array.data_ptr() % array.itemsize:
            raise ValueError(f"a {array.dtype} tensor must be aligned to {array.itemsize} bytes")
        tensor = self._plain(array, dtype)
        if packed:
            tensor = self._allocating(tensor.contiguous)
        return array_at(tensor.data_ptr(), NUMPY_TYPES[tensor.dtype], tuple(tensor.shape), tensor.stride(), tensor)

    def empty(self, spec: Spec) -> Array:
        tensor = self._allocating(torch.empty, spec.shape, dtype=TORCH_TYPES[spec.dtype], device=self.device)
        return Array(tensor.data_ptr(), spec, tensor)

    def scratch(self, nbytes: int) -> int:
        self._scratch.append(self._allocating(torch.empty, nbytes or 1, dtype=torch.uint8, device=self.device))
        return self._scratch[-1].data_ptr()

    def deliver(self, result: Array) -> Any:
        return result.owner

    def deliver_to(self, out: Any, target: Array) -> Any:
        torch.autograd.graph.increment_version(out)  # so that autograd sees the change
        return out
