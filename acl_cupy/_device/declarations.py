"""Structs and constants that Python declares once, for itself and for the kernels.

A struct is a `NamedTuple` whose annotations give the C types. CUDA gets its fields as a macro:

    @struct
    class RowRange(NamedTuple):               struct RowRange {
        starts: Annotated[int, "const int*"]    ROW_RANGE_FIELDS;
        count: Int                            };

A field may also be another struct, or an array such as `Annotated[tuple[I64, ...], 8]`.
"""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable, Iterator
from functools import cache
from struct import Struct
from typing import Annotated, Any, TypeVar, get_args, get_type_hints

Address = Annotated[int, "void*"]  # as a kernel's parameter, any pointer
Int = Annotated[int, "int"]
U32 = Annotated[int, "u32"]
I64 = Annotated[int, "i64"]
U64 = Annotated[int, "u64"]
Double = Annotated[float, "double"]

_CODES = {"int": "i", "Index": "i", "Offset": "i", "u32": "I", "i64": "q", "u64": "Q", "float": "f", "double": "d"}
_C_TYPES: dict[str, Any] = {
    "i": ctypes.c_int32,
    "I": ctypes.c_uint32,
    "q": ctypes.c_int64,
    "Q": ctypes.c_uint64,
    "f": ctypes.c_float,
    "d": ctypes.c_double,
}
_Fields = TypeVar("_Fields", bound=type)

MACROS: dict[str, str] = {}  # a source file gets those that it mentions


def constant(name: str, value: int) -> int:
    """Makes `value` known to the kernels as `name`."""
    _define(name, str(value))
    return value


def struct(fields: _Fields) -> _Fields:
    """Declares the fields of the CUDA struct of the same name."""
    macro = re.sub(r"(?<!^)(?=[A-Z])", "_", fields.__name__).upper() + "_FIELDS"
    _define(macro, "; ".join(_spelled(name, kind) for name, kind in _members(fields).items()))
    return fields


def pack(value: Any) -> bytes:
    """A struct's bytes. A plan packs a large constant struct once, and passes these to each launch."""
    return parameter_of(type(value)).pack(value)


class Parameter:
    """How a scalar or a struct is passed to a kernel."""

    def __init__(self, kind: Any) -> None:
        self.is_struct, self.size = isinstance(kind, type), ctypes.sizeof(_c_type(kind))
        self.codes, end, layout, tuples = "", 0, "=", []
        for offset, code in _parts(_c_type(kind), 0):
            if code:
                layout += f"{offset - end}x{code}"
                self.codes, end = self.codes + code, offset + Struct(f"={code}").size
            else:
                tuples.append((len(self.codes), slice(len(self.codes), len(self.codes) + 1)))
        self._pack = Struct(f"{layout}{self.size - end}x").pack
        self._nested = tuples[1:]  # where each inner tuple stands, once those before it have been spread out

    def pack(self, value: Any) -> bytes:
        if not self.is_struct:
            return self._pack(value)
        if type(value) is bytes:
            return value
        if self._nested:
            value = list(value)
            for place, room in self._nested:
                value[room] = value[place]
        return self._pack(*value)


parameter_of: Callable[[Any], Parameter] = cache(Parameter)


def _define(name: str, text: str) -> None:
    if MACROS.setdefault(name, text) != text:
        raise ValueError(f"{name} is already declared, as {MACROS[name]}")


def _members(fields: type) -> dict[str, Any]:
    return get_type_hints(fields, include_extras=True)


def _spelled(name: str, kind: Any) -> str:
    if isinstance(kind, type):
        return f"{kind.__name__} {name}"
    python_type, detail = get_args(kind)
    return _spelled(f"{name}[{detail}]", get_args(python_type)[0]) if isinstance(detail, int) else f"{detail} {name}"


@cache
def _c_type(kind: Any) -> Any:
    if isinstance(kind, type):
        members = [(name, _c_type(member)) for name, member in _members(kind).items()]
        return type(kind.__name__, (ctypes.Structure,), {"_fields_": members})
    python_type, detail = get_args(kind)
    if isinstance(detail, int):
        return _c_type(get_args(python_type)[0]) * detail
    return _C_TYPES["q" if "*" in detail else _CODES[detail]]


def _parts(c_type: Any, offset: int) -> Iterator[tuple[int, str]]:
    """The offset and the `struct` code of each scalar. A struct or an array comes before its members, with no code."""
    if issubclass(c_type, ctypes.Structure):
        yield offset, ""
        for name, member, *_ in c_type._fields_:
            yield from _parts(member, offset + getattr(c_type, name).offset)
    elif issubclass(c_type, ctypes.Array):
        yield offset, ""
        element: Any = c_type._type_
        for start in range(offset, offset + ctypes.sizeof(c_type), ctypes.sizeof(element)):
            yield from _parts(element, start)
    else:
        yield offset, next(code for code, known in _C_TYPES.items() if known is c_type)
