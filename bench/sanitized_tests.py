"""A pytest plugin for runs under compute-sanitizer, which are many times slower than plain ones."""

from __future__ import annotations

from itertools import zip_longest
from typing import Any

from .machine import require


def pytest_collection_modifyitems(items: list[Any]) -> None:
    items[:] = sample(items)


def sample(items: list[Any]) -> list[Any]:
    """The middle case of each test, the files taking turns, so that a run which is cut short has met every kernel."""
    files: dict[object, dict[str, list[Any]]] = {}
    for item in items:
        files.setdefault(item.path, {}).setdefault(item.nodeid.partition("[")[0], []).append(item)
    chosen = ([cases[len(cases) // 2] for cases in tests.values()] for tests in files.values())
    return [item for turn in zip_longest(*chosen) for item in turn if item is not None]


def pytest_sessionstart() -> None:
    """Inside CuPy's pool, an access past an array lands in memory that the sanitizer knows as valid."""
    require("cupy").cuda.set_allocator(None)
