"""Structs and constants that Python declares once, for itself and for the kernels.

A struct is a `NamedTuple` whose annotations give the C types. CUDA gets its fields as a macro:

    @struct
    class RowRange(NamedTuple):                   struct RowRange {
        starts: Annotated[Pointer, "const int*"]    ROW_RANGE_FIELDS;
        count: Int                                };

A field may also be another struct, or an array such as `Annotated[tuple[I64, ...], 8]`, of which a start will do.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from functools import cache
from struct import Struct, calcsize
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar, get_args, get_type_hints

WORD_BYTES = 8  # of an address. Each of a kernel's parameters starts at a multiple of this in a program's block


class Argument:
    """Stands for what a program is given when it runs: a word plus an offset or, with a `layout`, another value."""

    __slots__ = ("layout", "number", "offset", "spec")

    def __init__(self, number: int, offset: int, spec: Any = (), layout: Layout | None = None) -> None:
        self.number, self.offset, self.spec, self.layout = number, offset, spec, layout

    def __add__(self, nbytes: int) -> Argument:
        return Argument(self.number, self.offset + nbytes)

    def viewed_as(self, spec: Any) -> Argument:
        """The same address, as that of another array."""
        return Argument(self.number, self.offset, spec)


class Holes(NamedTuple):
    """Where a program's arguments go in its block of parameters."""

    words: list[tuple[int, int, int]]  # the word, the argument's number, and an offset to add to it
    # How to pack the argument, whether it is a struct, the byte where it goes, and its number.
    values: list[tuple[Callable[..., None], bool, int, int]]


Pointer: TypeAlias = Argument | int | None  # None and 0 are null

Address = Annotated[Pointer, "void*"]  # as a kernel's parameter, any pointer
Int = Annotated[int, "int"]
U32 = Annotated[int, "u32"]
I64 = Annotated[int, "i64"]
U64 = Annotated[int, "u64"]
Double = Annotated[float, "double"]

_CODES = {"int": "i", "Index": "i", "Offset": "i", "u32": "I", "i64": "q", "u64": "Q", "float": "f", "double": "d"}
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
    """The bytes of a struct that holds no `Argument`. They can stand for it, where several launches take the same."""
    layout = layout_of(value.__class__)
    if layout._holds_numbers:
        layout._pack_into(packed := bytearray(layout.size), 0, *value)
    else:
        layout.write(packed := bytearray(layout.size), 0, value, Holes([], []))
    return bytes(packed)


class Layout:
    """Where the members of a struct, of an array or of a kernel's parameters lie. A scalar has a `code` instead."""

    def __init__(self, members: Iterable[Layout] = (), code: str = "", least_alignment: int = 1) -> None:
        self.code, self.is_address = code.removesuffix("*"), code.endswith("*")
        self.size: int = calcsize(self.code)
        self.alignment: int = self.size or least_alignment
        self.members: list[tuple[int, Layout]] = []
        codes = self.code
        for member in members:
            alignment = max(member.alignment, least_alignment)
            padding = -self.size % alignment
            self.members.append((self.size + padding, member))
            codes += f"{padding}x{member.code}"
            self.size, self.alignment = self.size + padding + member.size, max(self.alignment, alignment)
        self.size += -self.size % self.alignment
        self._pack_into = Struct(f"={codes}").pack_into  # right only if every member is a scalar
        self._holds_numbers = all(member.code and not member.is_address for _, member in self.members)

    def write(self, block: bytearray, start: int, values: Iterable[Any], holes: Holes) -> None:
        """Writes the members over zeros, and notes a hole for each `Argument`."""
        for (offset, member), value in zip(self.members, values):  # noqa: B905 (a keyword triples its cost)
            at = start + offset
            if type(value) is Argument:
                if value.layout:
                    holes.values.append((value.layout._pack_into, not value.layout.code, at, value.number))
                else:
                    holes.words.append((at // WORD_BYTES, value.number, value.offset))
            elif value is None:
                continue
            elif member.code:
                member._pack_into(block, at, value)
            elif type(value) is bytes:
                block[at : at + len(value)] = value
            elif member._holds_numbers and len(value) == len(member.members):
                member._pack_into(block, at, *value)
            else:
                member.write(block, at, value, holes)


@cache
def layout_of(kind: Any) -> Layout:
    if isinstance(kind, type):
        return Layout(map(layout_of, _members(kind).values()))
    python_type, detail = get_args(kind)
    if isinstance(detail, int):
        return Layout([layout_of(get_args(python_type)[0])] * detail)
    return Layout(code="q*" if "*" in detail else _CODES[detail])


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
