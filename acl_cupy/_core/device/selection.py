"""Chooses the device, once, when it is first needed."""

from __future__ import annotations

import os
import warnings

from .locking import LOCK, in_forked_child
from .protocol import Device, DeviceError

INSTALL_CUDA = "install the extra that matches your NVIDIA driver, acl_cupy[cuda12] or acl_cupy[cuda13]"
INSTALL_COMPILER = "install a C++ compiler such as g++, or name one in CXX"
_OLDEST_CUPY = 14, 2
USE_SPAWN = "A process that was forked after CUDA was used cannot use it: start workers with the 'spawn' method"

_chosen: Device | None = None
inherited_gpus: list[Device] = []  # a parent's GPU, kept because even freeing its memory would fail


def get_device() -> Device:
    global _chosen
    if _chosen is None:
        if inherited_gpus:
            raise DeviceError(f"{USE_SPAWN}.")
        with LOCK:
            if _chosen is None:
                _chosen = _choose(os.environ.get("ACL_CUPY_DEVICE") or "auto")
    return _chosen


def _disown_gpu() -> None:
    global _chosen
    if _chosen and _chosen.name == "cuda":
        inherited_gpus.append(_chosen)
        _chosen = None


in_forked_child(_disown_gpu)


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
            is_forked = "cudaErrorInitializationError" in str(error)  # another library used CUDA in the parent
            problems.append(f"{error}. {USE_SPAWN}." if is_forked else f"{error}. For the {name} device, {remedy}.")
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
        import cupy

        if tuple(map(int, cupy.__version__.split(".")[:2])) < _OLDEST_CUPY:
            raise ImportError("CuPy {}.{} or later is needed, but this is {}".format(*_OLDEST_CUPY, cupy.__version__))
        from .cuda import Cuda

        return Cuda()
    except (ImportError, OSError, RuntimeError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            raise DeviceError("CuPy is not installed") from error
        cause = next((line.strip() for line in str(error).splitlines() if any(c.isalpha() for c in line)), repr(error))
        raise DeviceError(f"CUDA does not work ({cause})") from error
