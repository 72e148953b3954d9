"""What lets `torch.compile` trace the array API, in a process that may never import PyTorch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class _Imported:
    """`sys.modules` as attributes, so that `torch.compile` reads only the one that is asked for.

    Given the dictionary it touches every module, and CuPy's lazy ones then load and change the dictionary.
    """


imported: Any = _Imported()
imported.__dict__ = sys.modules


def is_tensor(value: object) -> bool:
    return hasattr(imported, "torch") and isinstance(value, getattr(imported.torch, "Tensor", ()))


def may_be_compiling() -> bool:
    """`torch.compile` imports this module, and `import torch` does not."""
    return hasattr(imported, "torch") and hasattr(imported.torch.fx.experimental, "symbolic_shapes")


def untraced(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Makes `torch.compile` break its graph at a call, rather than trace its way into the launch code."""
    shielded = None

    @functools.wraps(function)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        nonlocal shielded
        if not may_be_compiling():
            return function(*arguments, **keywords)
        shielded = shielded or imported.torch.compiler.disable(function)
        return shielded(*arguments, **keywords)

    return call
