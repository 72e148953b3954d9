"""Builds a kernel variant into a shared library with the host's C++ compiler, and calls it."""

from __future__ import annotations

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .. import cache
from ..kernel import KERNEL_DIRECTORY, Variant
from ..locking import cached_property
from ..protocol import DeviceError

_HERE = Path(__file__).resolve().parent
_FLAGS = ("-std=c++17", "-O1", "-shared", "-fPIC", "-pipe", "-w", "-fno-strict-aliasing", "-ffp-contract=off")
_ENTRY = "emulator_launch"
_MESSAGE_BYTES = 512


class Library:
    """A loaded kernel. Its shared memory is static, so only one launch may run at a time."""

    def __init__(self, variant: Variant, entry: cache.Entry) -> None:
        self._variant, self._message = variant, ctypes.create_string_buffer(_MESSAGE_BYTES)
        self.function = ctypes.CDLL(str(entry.path))[entry.symbol]
        self.function.argtypes = [ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint, ctypes.c_char_p, ctypes.c_size_t]
        self.function.errcheck = self._check

    def arguments(self, blocks: int, parameters: memoryview) -> tuple[Any, ...]:
        """What `function` takes for that launch."""
        return bytes(parameters), blocks, self._variant.threads, self._message, _MESSAGE_BYTES

    def _check(self, has_failed: Any, *_: Any) -> Any:
        if has_failed:
            raise DeviceError(f"{self._variant}: {self._message.value.decode()}")


class Compiler:
    def __init__(self) -> None:
        named = shlex.split(os.environ.get("CXX", ""))
        candidates = [named] if named else [["g++"], ["clang++"], ["c++"]]
        found = next((command for command in candidates if shutil.which(command[0])), None)
        if found is None:
            raise DeviceError(f"No C++ compiler was found (tried {', '.join(c[0] for c in candidates)})")
        self._command = found

    @cached_property
    def version(self) -> str:
        return self._run("--version").stdout.partition("\n")[0]

    @cached_property
    def _identity(self) -> tuple[str, ...]:
        headers = [path.read_text(encoding="utf-8") for path in sorted(_HERE.glob("*.h"))]
        return ("emulator", platform.machine(), self.version, *self._command, *_FLAGS, *headers)

    def load(self, variants: Sequence[Variant], on_compile: Callable[[Variant], None] | None) -> list[Library]:
        try:
            with cache.fetch(*[self._request(variant, on_compile) for variant in variants]) as entries:
                return list(map(Library, variants, entries))
        except OSError as error:
            raise DeviceError(f"cannot load {', '.join(map(str, variants))}: {error}") from None

    def _request(self, variant: Variant, on_compile: Callable[[Variant], None] | None) -> cache.Request:
        sizes = ", ".join(str(parameter.size) for _, parameter in variant.signature.members)
        text = (
            f'#include "builtins.h"\nnamespace {{\n{variant.text}}}\n'
            f"EMULATOR_ENTRY({_ENTRY}, ({variant.expression}), {sizes})\n"
        )

        def build() -> cache.Compiled:
            if on_compile:
                on_compile(variant)
            return cache.Compiled(self._build(variant, text), _ENTRY)

        return (*self._identity, text, variant.digest), build

    def _build(self, variant: Variant, text: str) -> bytes:
        with cache.temporary_folder() as folder:
            library, includes = Path(folder, "kernel.so"), (f"-I{_HERE}", f"-I{KERNEL_DIRECTORY}")
            done = self._run(*_FLAGS, *includes, "-xc++", "-", "-o", str(library), text=text, TMPDIR=folder)
            if done.returncode:
                raise DeviceError(f"{self._command[0]} cannot compile {variant}: {done.stderr}")
            return library.read_bytes()

    def _run(self, *arguments: str, text: str = "", **variables: str) -> subprocess.CompletedProcess[str]:
        # A preloaded sanitizer is meant for the kernels, not for the compiler.
        environment = {**os.environ, "LC_ALL": "C", "LD_PRELOAD": "", **variables}
        return subprocess.run([*self._command, *arguments], input=text, capture_output=True, text=True, env=environment)
