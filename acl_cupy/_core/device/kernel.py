"""Kernel declarations: where the source is, and what a launch passes."""

from __future__ import annotations

import hashlib
import operator
import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from .declarations import MACROS, WORD_BYTES, Layout, layout_of

_PACKAGE = Path(__file__).resolve().parents[2]
# A wheel holds the kernels inside the package; a source tree, beside it.
KERNEL_DIRECTORY = (_PACKAGE if (_PACKAGE / "kernels_cu").is_dir() else _PACKAGE.parent) / "kernels_cu"

TemplateArgument = str | int | bool


class Source:
    """A file in `kernels_cu`, or at an absolute path.

    It sees as macros those that it mentions of: `constants`, the declared structs and constants, and the fields of its
    `tuning` record, in capitals. So a choice that only Python reads compiles nothing anew.
    """

    def __init__(self, filename: str, tuning: type | None = None, **constants: int) -> None:
        self.filename, self.tuning, self.constants = filename, tuning, constants

    def text(self, tuning: object = None) -> str:
        tuned = {name.upper(): int(value) for name, value in vars(tuning).items()} if tuning else {}
        mentioned = _scan(self.filename)[1]
        macros = sorted(item for item in (MACROS | self.constants | tuned).items() if item[0] in mentioned)
        return "".join(f"#define {name} {value}\n" for name, value in macros) + f'#include "{self.filename}"\n'

    @property
    def digest(self) -> str:
        return _scan(self.filename)[0]


@cache
def _scan(filename: str) -> tuple[str, frozenset[str]]:
    """The checksum of a file with all that it includes, and the names in capitals in their code."""
    text = (KERNEL_DIRECTORY / filename).read_text(encoding="utf-8")
    included = [_scan(name) for name in re.findall(r'^#include "(.+)"', text, re.MULTILINE)]
    digest = hashlib.sha256("\0".join([text, *(digest for digest, _ in included)]).encode()).hexdigest()
    names = frozenset(re.findall(r"\b[A-Z][A-Z0-9_]*\b", re.sub(r"//.*", "", text)))
    return digest, names.union(*(names for _, names in included))


class Kernel:
    """A `__global__` function template.

    `parameters` gives each one's name and type, as `declarations` spells them. `threads` is the block's size, or the
    tuning field that holds it. `samples` are template arguments that between them reach all of the kernel's code: the
    tests compile these for every architecture. `shared` is the tuning field that holds the bytes of its
    `dynamic_shared_memory`, if it has any.
    """

    def __init__(
        self,
        source: Source,
        name: str,
        parameters: dict[str, Any],
        threads: int | str,
        samples: Sequence[tuple[TemplateArgument, ...]] = ((),),
        shared: str | None = None,
    ) -> None:
        self.shared = shared
        self.source, self.name, self.threads, self.samples = source, name, threads, samples
        self.parameters = {name: layout_of(kind) for name, kind in parameters.items()}
        self.signature = Layout(self.parameters.values(), least_alignment=WORD_BYTES)
        self._variants: dict[object, Variant] = {}

    def variant(self, tuning: object, *arguments: TemplateArgument) -> Variant:
        """The kernel with a record of its source's tuning class, and its template arguments."""
        if (known := self._variants.get((tuning, arguments))) is None:
            assert isinstance(tuning, self.source.tuning or type(None)), f"{self.name} needs its tuning record"
            made = Variant(self, tuning, arguments)
            known = self._variants[tuning, arguments] = self._variants.setdefault(made.text + made.expression, made)
        return known

    def __getitem__(self, arguments: TemplateArgument | tuple[TemplateArgument, ...]) -> Variant:
        """`kernel["float", 3]` is a variant of a kernel with no tuning; `kernel[()]`, the only one of `ON_DEMAND`."""
        return self.variant(None, *(arguments if isinstance(arguments, tuple) else (arguments,)))


class Variant:
    """A kernel with its constants and template arguments. A device compiles it when a program first needs it."""

    def __init__(self, kernel: Kernel, tuning: object, arguments: tuple[TemplateArgument, ...]) -> None:
        spelled = ", ".join(str(a).lower() if isinstance(a, bool) else str(a) for a in arguments)
        self.expression = f"{kernel.name}<{spelled}>"
        self.text, self.digest = kernel.source.text(tuning), kernel.source.digest
        self.threads: int = getattr(tuning, kernel.threads) if isinstance(kernel.threads, str) else kernel.threads
        self.shared_bytes: int = getattr(tuning, kernel.shared) if kernel.shared else 0
        self.signature = kernel.signature
        self.offsets = [offset for offset, _ in kernel.signature.members]
        self.loaded: dict[object, Any] = {}  # by device
        get = operator.itemgetter(*kernel.parameters)
        self.in_order: Callable[[dict[str, Any]], tuple[Any, ...]] = (
            get if len(self.offsets) > 1 else lambda named: (get(named),)
        )

    def __repr__(self) -> str:
        return self.expression
