"""What a call needs from its caller's array library."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from .._device import Stream
from .._ops.plan import Array, Spec
from .._ops.types import BFLOAT16, FLOAT32, FLOAT64


def type_name(value: object) -> str:
    kind = type(value)
    return kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__.split('.')[0]}.{kind.__name__}"


class Context(ABC):
    """One call's library, device and stream.

    Memory from here may be dropped as soon as the work that uses it is queued on `stream`, and no sooner.
    Running out of it raises `MemoryError` in every library.
    """

    kind: str  # what this context's arrays are called in a message
    on_host: bool  # operands are uploaded and results downloaded
    stream: Stream

    @abstractmethod
    def __init__(self, ordinal: int) -> None:
        """For a call on that device, on the stream that is current there now."""

    @abstractmethod
    def accept(self, name: str, array: Any) -> Any:
        """Checks an operand's library and device, and returns it as the other methods take it."""

    def dtype(self, array: Any) -> np.dtype:
        """The type that `view` would report."""
        return array.dtype

    def named_type(self, dtype: Any) -> np.dtype:
        """A type as the library's users spell it. What is not one raises `TypeError`."""
        return np.dtype(dtype)

    def promote(self, *arrays: Any) -> np.dtype:
        """The type that the library gives to a sum of the arrays, made floating as `* 1.0` would."""
        return _promote(*[array.dtype for array in arrays])

    def unflagged(self, array: Any) -> tuple[Any, bool, bool]:
        """The operand as its memory holds it, and whether that has yet to be conjugated and negated."""
        return array, False, False

    @abstractmethod
    def view(self, array: Any, dtype: np.dtype | None = None, *, packed: bool = False) -> Array:
        """An accepted operand on the device.

        Device data is copied only if it must be: to convert it to `dtype`, to make it C-contiguous for `packed`, to
        align it, or to apply a lazy conjugation or negation.
        """

    @abstractmethod
    def empty(self, spec: Spec) -> Array:
        """An uninitialised array of a `packed_spec`, which lives as long as the result does."""

    @abstractmethod
    def scratch(self, nbytes: int) -> int:
        """The address of uninitialised memory, aligned to 256 bytes, which lives as long as the context does."""

    def release_cache(self) -> None:  # noqa: B027
        """Gives the driver the device memory that the library's allocator holds unused. The device does so for CuPy."""

    @abstractmethod
    def scalar(self, value: float, dtype: np.dtype) -> Any:
        """A Python number as an accepted operand of rank 0."""

    @abstractmethod
    def deliver(self, result: Array) -> Any:
        """An array from `empty` as the caller's kind. Only a host caller waits for it."""

    def _refusal(self, name: str, array: object) -> TypeError:
        return TypeError(f"{name} must be {self.kind} like the other operands, but its type is {type_name(array)}")


@functools.lru_cache(maxsize=256)
def _promote(*dtypes: np.dtype) -> np.dtype:
    try:
        common = np.result_type(*dtypes)
    except np.exceptions.DTypePromotionError:  # such as bfloat16 with float16, which NumPy's `+` does in float32
        common = np.result_type(*(FLOAT32 if dtype == BFLOAT16 else dtype for dtype in dtypes))
    return FLOAT64 if common.kind in "biu" else common if common.isnative else common.newbyteorder("=")
