"""The device and the software versions, for a command that reports them."""

from __future__ import annotations

import platform
import warnings

import ml_dtypes
import numpy as np
import scipy

from .._core.device import Device, get_device
from .._version import __version__


def open_device() -> Device:
    """The device, without the warning about the emulator: the caller says which one is in use."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "acl_cupy is using its slow CPU emulator")
        return get_device()


def software_versions() -> dict[str, str]:
    modules = {"NumPy": np, "SciPy": scipy, "ml_dtypes": ml_dtypes}
    versions = {name: module.__version__ for name, module in modules.items()}
    return {"acl_cupy": __version__, "Python": platform.python_version(), **versions}
