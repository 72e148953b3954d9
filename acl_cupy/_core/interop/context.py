"""What a call needs from its caller's array library."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from typing import Any, TypeVar

import numpy as np

from ..device import Buffer, Stream, get_device
from ..device.tickets import KEPT_WORKSPACE_BYTES, stream_workspace
from ..overlap import overlap, overlaps_itself
from ..program import Program
from ..specs import Array, Shape, Spec, new_record
from ..types import FLOAT64
from .promotion import NUMPY_PROMOTION

Dense = TypeVar("Dense")  # the caller's kind of array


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
    has_lazy_flags = False  # whether an operand may be conjugated or negated without its memory showing it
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

    def promote(self, first: Any, second: Any) -> np.dtype:
        """The type that the library gives to the sum of two arrays, made floating as `* 1.0` would."""
        return _promote(first.dtype, second.dtype)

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

    def execute(self, program: Program, *inputs: Any) -> list[Any]:
        """Allocates what a program asks for, and runs it. The outputs are `Array`s, or None where one is not wanted."""
        outputs, addresses = [], []
        for spec in program.outputs:  # one loop costs less than two comprehensions, each of which is a call
            outputs.append(output := spec and self.empty(spec))
            addresses.append(output[0] if output else 0)
        program.run(self.stream, *inputs, *addresses, program.workspace_bytes and self._workspace(program))
        return outputs

    def run(self, program: Program, *arguments: Any) -> None:
        """As `execute`, where the caller has the outputs' memory."""
        program.run(self.stream, *arguments, program.workspace_bytes and self._workspace(program))

    def _workspace(self, program: Program) -> int:
        """The stream's own spares an allocation. Between two steps, another thread's launch could overwrite it."""
        fits = program.workspace_bytes <= KEPT_WORKSPACE_BYTES and len(program.steps) == 1
        return (fits and stream_workspace(self.stream)) or self.scratch(program.workspace_bytes)

    def allocate(self, nbytes: int) -> Buffer:
        """Unpooled memory, which outlives the call: any stream may use it, and freeing it waits for queued work."""
        return get_device().allocate(nbytes, self.stream.ordinal)

    @abstractmethod
    def scalar(self, value: float, dtype: np.dtype) -> Any:
        """A Python number as an accepted operand of rank 0."""

    @abstractmethod
    def deliver(self, result: Array) -> Any:
        """An array from `empty`, or an overwritten operand, as the caller's kind. Only a host caller waits for it."""

    def deliver_start(self, result: Array, spec: Spec) -> Any:
        """As `deliver`, for the start of a vector from `empty`. `spec` is that of the shorter vector."""
        return self.deliver(new_record(Array, (result.address, spec, result.owner)))

    def destination(self, out: Any, spec: Spec, inputs: dict[str, Any]) -> Array:
        """Where kernels write the result that `deliver_to` leaves in the caller's `out`. It may have any strides.

        `spec` is the result's `packed_spec`. `out` may share no byte with the accepted `inputs`.
        """
        array = self._writable(out)
        if array.shape != spec.shape:
            raise ValueError(f"out must have shape {spec.shape}, as the result does, but has shape {(*array.shape,)}")
        if self.dtype(array) != spec.dtype:
            raise TypeError(f"out must have the result's type {spec.dtype}, but its type is {array.dtype}")
        place = self.footprint(array) if self.on_host else self.view(array)
        if not self.on_host and place.owner is not array:
            raise ValueError("out must be aligned, and not lazily conjugated or negated")
        if overlaps_itself(place.spec):
            raise ValueError("out must have a place of its own for each value, but is a broadcast or overlapping view")
        for name, operand in inputs.items():
            if overlap(place, self.footprint(operand)):
                raise ValueError(f"out must not share memory with {name}, but does")
        return self.empty(spec) if self.on_host else place

    @abstractmethod
    def deliver_to(self, out: Any, target: Array) -> Any:
        """Finishes a call whose result went to its `destination`, and returns `out`."""

    @abstractmethod
    def footprint(self, array: Any) -> Array:
        """Where an accepted operand lies, on the host or on the device, for `overlap`."""

    def _writable(self, out: Any) -> Any:
        return self.accept("out", out)

    def _refusal(self, name: str, array: object) -> TypeError:
        return TypeError(f"{name} must be {self.kind} like the other operands, but its type is {type_name(array)}")


@functools.lru_cache(maxsize=256)
def spec_of_bytes(shape: Shape, byte_strides: Shape, itemsize: int) -> Spec:
    """NumPy's and CuPy's strides need not be whole elements."""
    return Spec(np.dtype(np.uint8), (*shape, itemsize), (*byte_strides, 1))


@functools.lru_cache(maxsize=256)
def _promote(first: np.dtype, second: np.dtype) -> np.dtype:
    common = NUMPY_PROMOTION.sum_type(first, second)
    return FLOAT64 if common.kind in "biu" else common if common.isnative else common.newbyteorder("=")
