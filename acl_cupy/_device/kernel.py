"""Kernel declarations: where the source is, and what a launch passes."""

from __future__ import annotations

import hashlib
import re
import struct
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the kernels inside the package; a source tree, beside it.
KERNEL_DIRECTORY = (_PACKAGE if (_PACKAGE / "kernels_cu").is_dir() else _PACKAGE.parent) / "kernels_cu"

TemplateArgument = str | int | bool


class Source:
    """A file in `kernels_cu`, and the constants that it shares with Python. It sees them as macros."""

    def __init__(self, filename: str, **constants: int) -> None:
        self.filename = filename
        self.prologue = "".join(f"#define {name} {value}\n" for name, value in constants.items())

    @property
    def text(self) -> str:
        return f'{self.prologue}#include "{self.filename}"\n'

    @property
    def digest(self) -> str:
        return f"{self.prologue}{_digest_with_includes(self.filename)}"


@cache
def _digest_with_includes(filename: str) -> str:
    text = (KERNEL_DIRECTORY / filename).read_text(encoding="utf-8")
    included = [_digest_with_includes(name) for name in re.findall(r'^#include "(.+)"', text, re.MULTILINE)]
    return hashlib.sha256("\0".join([text, *included]).encode()).hexdigest()


class Parameter:
    """One kernel parameter, in `struct` codes: a scalar such as `i`, or a struct passed by value such as `{PPii}`."""

    def __init__(self, declaration: str) -> None:
        self.is_struct = declaration.startswith("{")
        self.codes = declaration.strip("{}")
        widest = max(re.findall(r"[A-Za-z]", self.codes), key=struct.calcsize)
        self.layout = struct.Struct(f"{self.codes}0{widest}")  # with the padding that C puts at a struct's end


class Kernel:
    """A `__global__` function template. `kernel["float", 3]` is one variant; `kernel[()]`, the only one of `ON_DEMAND`.

    `parameters` declares the signature, a `Parameter` a word. `samples` are template arguments that between them
    reach all of the kernel's code: the tests compile these for every architecture.
    """

    def __init__(
        self,
        source: Source,
        name: str,
        parameters: str,
        threads: int,
        samples: Sequence[tuple[TemplateArgument, ...]] = ((),),
    ) -> None:
        self.source, self.name, self.threads, self.samples = source, name, threads, samples
        self.parameters = [Parameter(word) for word in parameters.split()]
        self._variants: dict[object, Variant] = {}

    def __getitem__(self, arguments: TemplateArgument | tuple[TemplateArgument, ...]) -> Variant:
        try:
            return self._variants[arguments]
        except KeyError:
            listed = arguments if isinstance(arguments, tuple) else (arguments,)
            return self._variants.setdefault(arguments, Variant(self, listed))


class Variant:
    """A kernel with its template arguments. A device compiles it at its first launch."""

    def __init__(self, kernel: Kernel, arguments: tuple[TemplateArgument, ...]) -> None:
        spelled = ", ".join(str(a).lower() if isinstance(a, bool) else str(a) for a in arguments)
        self.expression = f"{kernel.name}<{spelled}>"
        self.source, self.parameters, self.threads = kernel.source, kernel.parameters, kernel.threads
        self.loaded: dict[object, Any] = {}  # each device's own callable

    def __repr__(self) -> str:
        return self.expression
