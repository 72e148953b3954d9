"""PyTorch tensors, on the CPU or on a GPU."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch

from ..device import Buffer, get_device
from ..specs import PACK_BYTES, Array, Shape, Spec, cached, new_record
from .context import Context
from .host import NumpyContext
from .torch_compat import current_stream, empty_strided_on_gpu, needs_derivative, negated_view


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


_gpu = functools.cache(functools.partial(torch.device, "cuda"))


@cached
def _spec_of(dtype: torch.dtype, shape: torch.Size, strides: Shape, misalignment: int) -> Spec:
    return Spec(NUMPY_TYPES[dtype], tuple(shape), strides, misalignment)


class TensorContext(Context):
    kind = "a PyTorch tensor"
    has_lazy_flags = True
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
        return negated_view(array) if negated else array, conjugated, negated

    def promote(self, first: Any, second: Any) -> np.dtype:
        try:  # `result_type` lets a tensor of rank 0 give way
            common = first.dtype if first.dtype is second.dtype else torch.result_type(first, second)
        except RuntimeError:
            types = f"{first.dtype} and {second.dtype}"
            raise TypeError(f"the operands must have types that PyTorch can promote, but have {types}") from None
        return NUMPY_TYPES[common if common.is_floating_point or common.is_complex else torch.get_default_dtype()]

    def allocate(self, nbytes: int) -> Buffer:
        return self._allocating(super().allocate, nbytes)

    def footprint(self, array: Any) -> Array:
        address = array.data_ptr()
        return new_record(
            Array, (address, _spec_of(array.dtype, array.shape, array.stride(), address % PACK_BYTES), array)
        )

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
        device: Any = get_device()
        self.device = _gpu(ordinal)
        self.stream = device.stream(ordinal, current_stream(ordinal), torch.cuda.current_stream)
        # PyTorch's own answer, since it allocates. While GPU 0 has no context, the runtime's may be another.
        self._is_elsewhere = not device.is_alone and ordinal != torch.cuda.current_device()
        self._scratch: list[Any] = []

    def view(self, array: Any, dtype: np.dtype | None = None, *, packed: bool = False) -> Array:
        address = array.data_ptr()
        spec = _spec_of(array.dtype, array.shape, array.stride(), address % PACK_BYTES)
        if address % spec.dtype.itemsize:
            raise ValueError(f"a {array.dtype} tensor must be aligned to {array.itemsize} bytes")
        if array.is_conj() or array.is_neg() or (dtype is not None and dtype != spec.dtype):
            return self.view(self._plain(array, dtype), packed=packed)
        if packed and not array.is_contiguous():
            return self.view(self._allocating(array.contiguous))
        return new_record(Array, (address, spec, array))

    def empty(self, spec: Spec) -> Array:
        tensor = self._new_tensor(spec.shape, spec.strides, TORCH_TYPES[spec.dtype])
        return new_record(Array, (tensor.data_ptr(), spec, tensor))

    def scratch(self, nbytes: int) -> int:
        self._scratch.append(tensor := self._new_tensor((nbytes or 1,), (1,), torch.uint8))
        return tensor.data_ptr()

    def _new_tensor(self, shape: Shape, strides: Shape, dtype: torch.dtype) -> Any:
        if not self._is_elsewhere and 0 not in shape:  # PyTorch gives an empty tensor other strides than a spec has
            try:
                return empty_strided_on_gpu(shape, strides, dtype)
            except torch.OutOfMemoryError:
                pass
        return self._allocating(torch.empty, shape, dtype=dtype, device=self.device)

    def deliver(self, result: Array) -> Any:
        return result.owner

    def deliver_start(self, result: Array, spec: Spec) -> Any:
        return result.owner.resize_(spec.shape)  # a third of a slice's time

    def deliver_to(self, out: Any, target: Array) -> Any:
        torch.autograd.graph.increment_version(out)  # so that autograd sees the change
        return out
