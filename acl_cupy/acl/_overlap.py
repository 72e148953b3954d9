"""Whether two operands share a byte. Strided operands may interleave without sharing one."""

from __future__ import annotations

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

_MOST_WORK = 100_000  # the exact question is NP-hard; past this many candidates the answer is "they may"


class View(NamedTuple):
    """Where the elements lie, from a pointer. All but `itemsize` are in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    itemsize: int


def _outline(address: int, view: View) -> np.ndarray:
    """An array at those addresses, for NumPy to reason about. It must never be read."""
    axes = [(size, stride * view.itemsize) for size, stride in zip(view.shape, view.strides, strict=True) if size > 1]
    interface = {
        "version": 3,
        "data": (address + view.offset * view.itemsize, True),
        "typestr": f"|V{view.itemsize}",
        "shape": tuple(size for size, _ in axes),
        "strides": tuple(stride for _, stride in axes),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def views_overlap(address: int, view: View, other_address: int, other: View) -> bool:
    try:
        return np.shares_memory(_outline(address, view), _outline(other_address, other), _MOST_WORK)  # type: ignore
    except (np.exceptions.TooHardError, OverflowError, ValueError):
        return True


def overlaps_itself(view: View) -> bool:
    """Two indices that meet first differ on some axis, and by shifting both, one of them is 0 there."""
    if 0 in view.shape:
        return False
    base = 1 << 62
    for axis, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
        first = View(view.shape[axis + 1 :], view.strides[axis + 1 :], 0, 1)
        rest = View((size - 1, *first.shape), view.strides[axis:], stride, 1)
        if size > 1 and views_overlap(base, first, base, rest):
            return True
    return False
