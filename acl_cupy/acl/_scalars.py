"""Pointers to one value on the host: output parameters, and alpha and beta."""

from __future__ import annotations

import ctypes
import math
import numbers
from typing import Any

import numpy as np

from .._core.device import get_device
from ._calls import NullRefusal, Refusal, describe
from ._memory import VOID, Allocation, fit, host_memory
from ._values import Ref, plain

_FLOAT_OVERFLOW = float.fromhex("0x1.ffffffp127")  # the least number that rounds to an infinite float
_FIRST_ADDRESS, _SURELY_AN_ADDRESS = 2**16, 2**32
_BYREF = type(ctypes.byref(ctypes.c_int()))


def _in_host_memory(name: str, value: Any, ctype: Any, *, writable: bool) -> Any:
    """A ctypes scalar over `value`'s memory. Raw bytes are read as `ctype`; a typed variable may be wider."""
    if isinstance(value, _BYREF):
        address, value = ctypes.cast(value, ctypes.c_void_p).value, value._obj  # type: ignore[attr-defined]
        if address != ctypes.addressof(value):
            raise Refusal(name, "point at the start of its variable", "is a ctypes.byref with an offset")
    elif isinstance(value, ctypes._Pointer):
        value = value.contents if value else None
    if isinstance(value, ctypes.c_void_p) and ctype is ctypes.c_size_t:  # a variable for an address, not an address
        value = ctypes.c_size_t.from_buffer(value)
    memory = host_memory(name, value, writable=writable)
    wanted, dtype = np.dtype(ctype), memory[3]
    if dtype is not None and not (dtype.kind in "iuS" and dtype.itemsize == 1):
        kinds = "f" if wanted.kind == "f" else "iu"
        if dtype.kind not in kinds or not wanted.itemsize <= dtype.itemsize <= 8 or not dtype.isnative:
            raise Refusal(name, f"hold {wanted} or a wider type of that kind", f"holds {dtype}")
        ctype = np.ctypeslib.as_ctypes_type(dtype)
    size = ctypes.sizeof(ctype)
    return ctype.from_address(fit(name, memory, size, VOID[size]))


def output(name: str, value: Any, ctype: Any) -> Any:
    """Something whose `value` the call sets once it has succeeded."""
    if type(value) is Ref:
        return value
    if value is None:
        raise NullRefusal(name)
    if isinstance(value, numbers.Number) and not _is_address(value):
        raise Refusal(name, "be an acl.Ref, or other host memory that the call can write", f"is {describe(value)}")
    return _in_host_memory(name, value, ctype, writable=True)


def _is_address(value: Any) -> bool:
    """A Python int may be a number or an address."""
    if type(value) is not int:
        return type(value) is Allocation
    return value >= _SURELY_AN_ADDRESS or (value >= _FIRST_ADDRESS and get_device().locate(value) is not None)


def host_float(name: str, value: Any) -> float:
    """A `const float *` on the host, read now."""
    number = value
    if type(value) is not float:
        if isinstance(value, Ref):
            number = plain(value.value)
        elif isinstance(value, numbers.Number | np.generic) and not _is_address(value):
            number = plain(value)
        else:
            number = _in_host_memory(name, value, ctypes.c_float, writable=False).value
        if isinstance(number, bool) or not isinstance(number, int | float):
            raise Refusal(name, "be a real number", f"is {describe(number)}")
    if _FLOAT_OVERFLOW <= abs(number) != math.inf:
        raise Refusal(name, "fit a float", f"is {describe(number)}")
    return float(number)
