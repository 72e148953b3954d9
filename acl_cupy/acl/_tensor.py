"""Tensors: a strided view of device memory, for the aclnn operators."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._core.overlap import reach
from .._core.specs import Array, Spec, row_major_strides
from .._core.types import BFLOAT16, FLOAT16, FLOAT32
from ._calls import CONSTRUCTOR, NN, NullRefusal, Refusal, describe, entry
from ._constants import DataType, Format
from ._memory import UNKNOWN_ROOM, VOID, device_memory, fit, is_null
from ._objects import Opaque, numbered
from ._values import INT64_MAX, INT64_MIN, SIZE_MAX, constant, integer, plain

FLOATING_TYPES = {DataType.ACL_FLOAT: FLOAT32, DataType.ACL_FLOAT16: FLOAT16, DataType.ACL_BF16: BFLOAT16}
_BYTE = np.dtype(np.uint8)


class AclTensor(Opaque):
    """`data` is checked again at each use, since it may have been freed. An empty tensor has none, and no device.

    The address of `view` counts from `data`.
    """

    description = "a tensor"

    def __init__(self, data_type: DataType, view: Array, data: Any, nbytes: int, ordinal: int | None) -> None:
        self.data_type, self.view, self.data, self.nbytes, self.ordinal = data_type, view, data, nbytes, ordinal

    def destroy(self) -> None:
        for waiting in numbered.copy().values():
            if self in getattr(waiting, "tensors", ()):  # an executor that can no longer run
                waiting.destroy()
        super().destroy()


def _integers(name: str, values: Any, count_name: str, count: int, low: int) -> tuple[int, ...]:
    """The first `count` of a sequence that stands for a `const int64_t *`."""
    if is_null(values):
        if count:
            raise NullRefusal(name)
        return ()
    try:
        items = None if isinstance(values, str | bytes) else values[:count]
    except (TypeError, IndexError, KeyError):
        items = None
    if items is None:
        raise Refusal(name, "be a sequence of integers", f"is {describe(values)}")
    if len(items) < count:
        raise Refusal(name, f"have as many items as {count_name}, {count}", f"has {len(items)}")
    return tuple([integer(name, item, low, INT64_MAX) for item in items])


@entry(CONSTRUCTOR)
def aclCreateTensor(
    viewDims: Any, viewDimsNum: int, dataType: int, strides: Any, offset: int, format: int,
    storageDims: Any, storageDimsNum: int, data: Any,
) -> Any:  # fmt: skip
    """Describes a strided view of device memory, for the aclnn operators. It copies nothing.

    Args:
        viewDims: the shape, as a sequence of integers.
        viewDimsNum: the rank.
        dataType: ACL_FLOAT, ACL_FLOAT16 or another of the types; each operator says which it takes.
        strides: one per axis, in elements. They may be 0 or negative, and `None` means row-major order.
        offset: of the first element from `data`, in elements.
        format: ACL_FORMAT_ND.
        storageDims: the shape of the memory, which must hold the view. Where the size of `data` is known, it may just
            repeat `viewDims`.
        storageDimsNum: its rank, or 0 to leave it unchecked.
        data: an address, or a contiguous device array. It may be `None` if the view has no elements.

    Returns:
        The tensor, or `None` if the call failed. Nothing is raised; `aclGetRecentErrMsg()` says why.
    """
    rank = integer("viewDimsNum", viewDimsNum, 0, SIZE_MAX)
    shape = _integers("viewDims", viewDims, "viewDimsNum", rank, 0)
    dataType = constant("dataType", dataType, DataType)
    steps = (
        row_major_strides(shape) if is_null(strides) else _integers("strides", strides, "viewDimsNum", rank, INT64_MIN)
    )
    offset = integer("offset", offset, 0, INT64_MAX)
    constant("format", format, Format)
    storage_rank = integer("storageDimsNum", storageDimsNum, 0, SIZE_MAX)
    storage = _integers("storageDims", storageDims, "storageDimsNum", storage_rank, 0)
    # No operator reads the other types, and it is the operator that refuses them.
    dtype = FLOATING_TYPES.get(dataType, _BYTE)
    itemsize, count = dtype.itemsize, math.prod(shape)
    view = Array(offset * itemsize, Spec(dtype, shape, steps))
    if count > INT64_MAX:
        raise Refusal("viewDims", f"give at most {INT64_MAX} elements", f"gives {describe(count)}")
    if not count:
        if not is_null(data):
            device_memory("data", data)
        return AclTensor(dataType, view, None, 0, None)

    start, end = reach(view.spec)
    low, high = offset + start // itemsize, offset + end // itemsize - 1
    if low < 0:
        raise Refusal("strides", "stay inside the storage", f"with offset {offset} they reach element {describe(low)}")
    memory, nbytes = device_memory("data", data), (high + 1) * itemsize
    # Programs often pass viewDims again, whatever the strides. Then the size of `data` decides, where it is known.
    if storage and high >= math.prod(storage) and (storage != shape or memory[1] == UNKNOWN_ROOM):
        reached = f"viewDims, strides and offset reach element {describe(high)}"
        raise Refusal("storageDims", "hold the view", f"is {storage}, and {reached}")
    fit("data", memory, nbytes, VOID[itemsize])
    return AclTensor(dataType, view, plain(data), nbytes, memory[2])


@entry(NN)
def aclDestroyTensor(tensor: Any) -> None:
    """Destroys the tensor, but not its data. An executor that uses it can no longer run.

    Args:
        tensor: from `aclCreateTensor`.
    """
    AclTensor.check("tensor", tensor).destroy()
