"""The numbers that scale the terms of a sum, and the types of their values."""

from __future__ import annotations

import functools
from struct import Struct
from typing import Any, NamedTuple

import numpy as np

from ..._core.device.declarations import U64, Address, Int, struct
from ..._core.types import BFLOAT16, C_NAMES, FLOAT16, FLOAT32, INTEGER_C_NAMES

VALUE_TYPES: dict[np.dtype, str] = {**C_NAMES, **INTEGER_C_NAMES, np.dtype(bool): "Boolean"}
_INTEGERS = (int, np.integer, np.bool_)
_DOUBLES, _BITS = Struct("dd"), Struct("QQ")


def computed(dtype: np.dtype) -> np.dtype:
    """The type in which kernels hold such a product or sum."""
    return FLOAT32 if dtype in (FLOAT16, BFLOAT16) else dtype


@struct
class Factor(NamedTuple):
    """A number, or where one of any value type lies on the device. The kernel converts it to the product's type."""

    # The bits of two doubles. As integers they can be the key of a cache, where 0.0 would equal -0.0.
    re_bits: U64
    im_bits: U64
    integer: U64  # modulo 2^64, for a product of integers
    address: Address = 0
    kind: Int = 0  # NumPy's letter for the type at that address
    size: Int = 0
    conjugated: Int = False

    def conjugate(self) -> Factor:
        return self._replace(conjugated=not self.conjugated)


def factor(value: Any) -> Factor:
    """A Python or NumPy number. Only an integer or a boolean may scale a product of integers."""
    return _recent(value) if value and type(value) in (float, int) else _from_number(value)


def _from_number(value: Any) -> Factor:
    number, integer = complex(value), int(value) % 2**64 if isinstance(value, _INTEGERS) else 0
    re_bits, im_bits = _BITS.unpack(_DOUBLES.pack(number.real, number.imag))
    return tuple.__new__(Factor, (re_bits, im_bits, integer, 0, 0, 0, False))


_recent = functools.lru_cache(maxsize=64, typed=True)(_from_number)


def factor_at(address: int, dtype: np.dtype) -> Factor:
    return Factor(0, 0, 0, address, ord(dtype.kind), dtype.itemsize)


ONE = factor(1)
