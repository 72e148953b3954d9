"""Chooses the device, once, when it is first needed."""

from __future__ import annotations

import os
import threading
import warnings

from .protocol import Device, DeviceError

INSTALL_CUDA = "install the extra that matches your NVIDIA driver, acl_cupy[cuda12] or acl_cupy[cuda13]"
INSTALL_COMPILER = "install a C++ compiler such as g++, or name one in CXX"

_lock = threading.RLock()
_chosen: Device | None = None


def get_device() -> Device:
    global _chosen
    if _chosen is None:
        with _lock:
            if _chosen is None:
                _chosen = _choose(os.environ.get("ACL_CUPY_DEVICE") or "auto")
    return _chosen


def _choose(wanted: str) -> Device:
    if wanted not in ("auto", "cuda", "emulator"):
        raise DeviceError(f"ACL_CUPY_DEVICE must be cuda, emulator or auto, but is {wanted!r}")
    problems: list[str] = []
    for name, remedy in (("cuda", INSTALL_CUDA), ("emulator", INSTALL_COMPILER)):
        if wanted not in (name, "auto"):
            continue
        try:
            device = _open(name)
        except DeviceError as error:
            problems.append(f"{error}. For the {name} device, {remedy}.")
            continue
        device.reason = f"ACL_CUPY_DEVICE is {name}" if wanted == name else "".join(problems) or "CUDA works"
        if problems:
            warnings.warn(f"acl_cupy is using its slow CPU emulator. {device.reason}", RuntimeWarning, stacklevel=3)
        return device
    raise DeviceError(f"acl_cupy has no usable device. {' '.join(problems)}")


def _open(name: str) -> Device:
    if name == "emulator":
        from .emulator import Emulator

        return Emulator()
    try:
        from .cuda import Cuda

        return Cuda()
    except (ImportError, OSError, RuntimeError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            raise DeviceError("CuPy is not installed") from error
        cause = next((line.strip() for line in str(error).splitlines() if any(c.isalpha() for c in line)), repr(error))
        raise DeviceError(f"CUDA does not work ({cause})") from error
