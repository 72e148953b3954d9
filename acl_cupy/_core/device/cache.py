"""The disk cache of compiled kernels, for both devices.

An entry is an image named after its own checksum, and a small index file that points to it. Both appear by rename,
the image first, and are verified when read, so a damaged or half-written entry is only a miss.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from .protocol import DeviceError


class Compiled(NamedTuple):
    image: bytes
    symbol: str

    @property
    def checksum(self) -> str:
        return hashlib.sha256(self.symbol.encode() + b"\0" + self.image).hexdigest()[:40]


class Entry(NamedTuple):
    path: Path
    symbol: str


def cache_directory() -> Path:
    if chosen := os.environ.get("ACL_CUPY_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute() / "acl_cupy"


Request = tuple[tuple[str, ...], Callable[[], Compiled]]  # everything that an image depends on, and how to build it


@contextlib.contextmanager
def fetch(*requests: Request) -> Iterator[list[Entry]]:
    """An entry for each, built if no sound one exists. Load them inside the block."""
    keys = [hashlib.sha256("\0".join(parts).encode()).hexdigest()[:40] for parts, _ in requests]
    directory = cache_directory()
    found = {key: entry for key in keys if (entry := _read(directory, key))}
    missing = {key: build for key, (_, build) in zip(keys, requests, strict=True) if key not in found}
    with contextlib.ExitStack() as cleanup:
        for key, compiled in _build_side_by_side(missing).items():
            try:
                found[key] = _write(directory, key, compiled)
            except OSError as error:
                problem = f"acl_cupy cannot keep compiled kernels in {directory}: {error.strerror}"
                try:
                    found[key] = _write(Path(cleanup.enter_context(temporary_folder())), key, compiled)
                except OSError:
                    remedy = "Point ACL_CUPY_CACHE_DIR at a folder with free space."
                    raise DeviceError(f"{problem}, nor in a temporary folder. {remedy}") from None
                _warn_once(f"{problem}. Each process will compile them again; ACL_CUPY_CACHE_DIR moves the cache.")
        yield [found[key] for key in keys]


def _build_side_by_side(builds: dict[str, Callable[[], Compiled]]) -> dict[str, Compiled]:
    """With plain threads: an executor refuses work once the main thread has ended, and holds a lock across a fork."""
    pending, built, errors = iter(list(builds)), {}, []

    def work() -> None:
        try:
            for key in pending:
                built[key] = builds[key]()
        except Exception as error:
            errors.append(error)

    helpers = [threading.Thread(target=work) for _ in range(min(len(builds), os.cpu_count() or 1) - 1)]
    for helper in helpers:
        helper.start()
    work()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return built


def temporary_folder() -> tempfile.TemporaryDirectory[str]:
    """For one compilation. A folder that lasted longer could be cleaned away, or left behind by a forked worker."""
    return tempfile.TemporaryDirectory(prefix="acl_cupy-")


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _require_private(path: Path) -> None:
    """The cache holds code that gets loaded, so nobody else may be able to change it."""
    if os.name == "posix":
        status = path.stat()
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:
            raise PermissionError(0, "another user owns it or can write to it")


def _read(directory: Path, key: str) -> Entry | None:
    try:
        _require_private(directory)
        index = directory / f"{key}.index"
        _require_private(index)
        checksum, symbol = index.read_text(encoding="ascii").split()
        path = directory / f"{checksum}.image"
        _require_private(path)
        return Entry(path, symbol) if Compiled(path.read_bytes(), symbol).checksum == checksum else None
    except (OSError, ValueError):
        return None


def _write(directory: Path, key: str, compiled: Compiled) -> Entry:
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    _require_private(directory)
    path = directory / f"{compiled.checksum}.image"
    _replace(path, compiled.image)
    _replace(directory / f"{key}.index", f"{compiled.checksum} {compiled.symbol}\n".encode())
    return Entry(path, compiled.symbol)


def _replace(path: Path, content: bytes) -> None:
    descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        os.replace(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise
