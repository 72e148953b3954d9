"""The axes that several strided operands share: broadcast, put in the order of memory, and merged."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple

from ..specs import Shape, Spec

MOST_AXES = 8


class Axis(NamedTuple):
    size: int
    strides: Shape  # in elements, one for each operand
    summed: bool

    def coarsened(self, factor: int, size: int) -> Axis:
        """Every `factor`-th index of this axis, `size` of them."""
        return Axis(size, tuple(factor * stride for stride in self.strides), self.summed)


def broadcast_shape(first: Shape, second: Shape) -> Shape:
    """As NumPy's, which refuses shapes that it could not allocate."""
    if len(first) == len(second) and first == second:  # symbolic sizes of other axes must not be compared
        return (*first,)
    pairs = list(zip_longest(reversed(first), reversed(second), fillvalue=1))
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        raise ValueError(f"shapes {first} and {second} do not broadcast")
    return tuple(b if a == 1 else a for a, b in reversed(pairs))


def padded_shape(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def broadcast_strides(spec: Spec | None, rank: int) -> Shape:
    own = () if spec is None else spec.strides
    if spec and 1 in spec.shape:
        own = tuple([0 if size == 1 else stride for size, stride in zip(spec.shape, own, strict=True)])
    return (0,) * (rank - len(own)) + own


def axes_of(shape: Shape, specs: Sequence[Spec | None], summed: Sequence[bool] | None = None) -> list[Axis]:
    """The axes of `shape`, outermost first, with the strides of operands that broadcast to it. None stands still."""
    strides = zip(*(broadcast_strides(spec, len(shape)) for spec in specs), strict=True)
    return [Axis(*fields) for fields in zip(shape, strides, summed or [False] * len(shape), strict=True)]


def merged(axes: Iterable[Axis], keeps_order: bool = False) -> list[Axis]:
    """Drops the axes of size 1, and joins those that continue each other in every operand. The innermost come first.

    With `keeps_order` only neighbours are joined, so that each element keeps its number.
    """
    result: list[Axis] = []
    for axis in (axis for axis in axes if axis.size != 1):
        for position, inner in list(enumerate(result))[-1 if keeps_order else 0 :]:
            if inner.coarsened(inner.size, axis.size) == axis:
                result[position] = inner._replace(size=inner.size * axis.size)
                break
        else:
            result.append(axis)
    return result


def in_memory_order(axes: Sequence[Axis], lead: int) -> tuple[list[Axis], list[int]]:
    """The fewest axes that reach the same elements, innermost first, and how far each operand's origin moves.

    Operand `lead` walks upward through memory, and where it stands still the others decide.
    """
    origins = [0] * len(axes[0].strides)
    upward = []
    for axis in axes:
        falls = axis.size > 1 and axis.strides[lead] < 0
        if falls:
            origins = [origin + (axis.size - 1) * stride for origin, stride in zip(origins, axis.strides, strict=True)]
        upward.append(axis.coarsened(-1, axis.size) if falls else axis)
    fewest = merged(sorted(upward, key=lambda axis: abs(axis.strides[lead]) or max(map(abs, axis.strides)) + 0.5))
    if len(fewest) > MOST_AXES:
        raise ValueError(
            f"the operands have {len(fewest)} axes that cannot be merged, and at most {MOST_AXES} are supported: "
            "make them contiguous and of one shape"
        )
    return fewest, origins
