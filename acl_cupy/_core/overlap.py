"""Whether arrays share a byte. Strided arrays may interleave without sharing one."""

from __future__ import annotations

from types import SimpleNamespace

import numpy as np

from .specs import Array, Spec, cached

_MOST_WORK = 100_000  # the exact question is NP-hard; past this many candidates the answer is "they may"
_ANYWHERE = 1 << 62


@cached
def reach(spec: Spec) -> tuple[int, int]:
    """Where the bytes of an array with elements start and end, counted from its address."""
    steps = [(size - 1) * stride * spec.dtype.itemsize for size, stride in zip(spec.shape, spec.strides, strict=True)]
    return sum(step for step in steps if step < 0), sum(step for step in steps if step > 0) + spec.dtype.itemsize


def overlap(first: Array, second: Array) -> bool:
    (low, high), (other_low, other_high) = reach(first.spec), reach(second.spec)
    distance = second.address - first.address
    if high <= distance + other_low or distance + other_high <= low or 0 in first.shape or 0 in second.shape:
        return False
    return _overlap_at(first.spec, second.spec, distance)


@cached
def overlaps_itself(spec: Spec) -> bool:
    """Two indices that meet first differ on some axis, and by shifting both, one of them is 0 there."""
    for axis, (size, stride) in enumerate(zip(spec.shape, spec.strides, strict=True)):
        first = Spec(spec.dtype, spec.shape[axis + 1 :], spec.strides[axis + 1 :])
        rest = Spec(spec.dtype, (size - 1, *first.shape), spec.strides[axis:])
        if size > 1 and _overlap_at(first, rest, stride * spec.dtype.itemsize):
            return 0 not in spec.shape
    return False


@cached
def _overlap_at(first: Spec, second: Spec, distance: int) -> bool:
    try:
        outlines = _outline(_ANYWHERE, first), _outline(_ANYWHERE + distance, second)
        return np.shares_memory(*outlines, _MOST_WORK)  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError, ValueError):
        return True


def _outline(address: int, spec: Spec) -> np.ndarray:
    """An array at those addresses, for NumPy to reason about. It must never be read."""
    itemsize = spec.dtype.itemsize
    axes = [(size, stride * itemsize) for size, stride in zip(spec.shape, spec.strides, strict=True) if size != 1]
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": f"|V{itemsize}",
        "shape": tuple(size for size, _ in axes),
        "strides": tuple(stride for _, stride in axes),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
