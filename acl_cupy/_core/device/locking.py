"""The one lock for the library's own tables and for the emulator.

A fork waits for it, so a child inherits neither a held lock nor a half-made change. Several locks would need an order.
"""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

_Value = TypeVar("_Value")

LOCK = threading.RLock()

_at_fork = getattr(os, "register_at_fork", lambda **_: None)  # Windows cannot fork
_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)


def in_forked_child(function: Callable[[], object]) -> None:
    _at_fork(after_in_child=function)


class cached_property(functools.cached_property[_Value]):
    """Python 3.11's own takes a lock, which a child could inherit from a thread that was waiting for ours."""

    def __get__(self, instance: Any, owner: Any = None) -> _Value:  # type: ignore[override]
        with LOCK:
            return super().__get__(instance, owner)
