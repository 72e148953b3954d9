"""A pytest plugin for runs with time for few tests: under compute-sanitizer, and in a rehearsal."""

from __future__ import annotations

import importlib
from itertools import zip_longest
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--sample", type=int, help="run no more than this many tests")
    parser.addoption("--no-pool", action="store_true", help="allocate each of CuPy's arrays by itself")


@pytest.hookimpl(trylast=True)  # after -m has dropped what it does not want
def pytest_collection_modifyitems(config: pytest.Config, items: list[Any]) -> None:
    items[:] = sample(items)[: config.getoption("--sample")]


def sample(items: list[Any]) -> list[Any]:
    """The middle case of each test, the files taking turns, so that a run which is cut short has met every kernel."""
    files: dict[object, dict[str, list[Any]]] = {}
    for item in items:
        files.setdefault(item.path, {}).setdefault(item.nodeid.partition("[")[0], []).append(item)
    chosen = ([cases[len(cases) // 2] for cases in tests.values()] for tests in files.values())
    return [item for turn in zip_longest(*chosen) for item in turn if item is not None]


def pytest_sessionstart(session: pytest.Session) -> None:
    """Inside CuPy's pool, an access past an array lands in memory that the sanitizer knows as valid."""
    if session.config.getoption("--no-pool"):
        importlib.import_module("cupy").cuda.set_allocator(None)
