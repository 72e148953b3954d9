"""The device under test: its memory, its clock, and the libraries that can use it."""

from __future__ import annotations

import contextlib
import gc
import importlib
import importlib.metadata
import os
import platform
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from acl_cupy._support.environment import open_device, software_versions
from acl_cupy._support.text import one_line

from .clock import Clock

_CLEARING_BYTES = 512 << 20  # several times any L2, and long enough for the host to queue a call behind it
_PEER_PACKAGES = {
    "PyTorch": "torch",
    "PyTorch Geometric": "torch-geometric",
    "Triton": "triton",
    "Liger-Kernel": "liger-kernel",
    "TRL": "trl",
}


class MissingError(Exception):
    """A contender or an input cannot run on this machine, through no fault of its own."""


@contextlib.contextmanager
def optional_imports() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingError(f"{str(error.name).partition('.')[0]} is not installed") from error
    except ImportError as error:  # for a missing NVIDIA library, CuPy goes on to list the folders that it searched
        raise MissingError(one_line(error).partition(": No such file")[0]) from error


def require(module: str) -> Any:
    with optional_imports():
        return importlib.import_module(module)


class Machine:
    """All work goes to the default stream, which this library, CuPy and PyTorch share."""

    def __init__(self) -> None:
        self.device = open_device()
        self.is_cuda = self.device.name == "cuda"
        self.stream = self.device.stream(self.device.current())
        self.arrays = require("cupy") if self.is_cuda else np
        self.torch_device = "cuda" if self.is_cuda else "cpu"
        self.host_bytes = self.device_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        if self.is_cuda:
            self.device_bytes = self.arrays.cuda.runtime.memGetInfo()[0]
        self.clock = Clock(self.device, self.stream, min(_CLEARING_BYTES, self.device_bytes // 16))

    def describe(self) -> dict[str, str]:
        facts = {"device": self.device.name, **self.device.describe(), "processor": _processor()}
        facts |= {"system": platform.platform(), **software_versions()}
        for name, package in _PEER_PACKAGES.items():
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                facts[name] = importlib.metadata.version(package)
        return facts

    def require_cuda(self, module: str) -> Any:
        if not self.is_cuda:
            raise MissingError("needs a GPU")
        return require(module)

    def require_torch(self) -> Any:
        """PyTorch, if its tensors can live where the kernels run."""
        torch = require("torch")
        if self.is_cuda and not torch.cuda.is_available():
            raise MissingError("this PyTorch cannot use the GPU")
        return torch

    def require_memory(self, device_bytes: int, host_bytes: int) -> None:
        on_host = host_bytes if self.is_cuda else host_bytes + device_bytes
        for place, needed, present in (("device", device_bytes, self.device_bytes), ("host", on_host, self.host_bytes)):
            if needed > 0.85 * present:
                raise MissingError(f"needs about {needed / 2**30:.1f} GiB of {place} memory")

    def peak_bytes(self, run: Callable[[], object]) -> int | None:
        """The most that a call holds at once from CuPy's and PyTorch's allocators, its result included."""
        if not self.is_cuda:
            return None
        torch, held, totals = _cuda_torch(), {}, [0]

        def allocated(mem_ptr: int, mem_size: int, **_: object) -> None:
            held[mem_ptr] = mem_size
            totals.append(sum(held.values()))

        hook = self.arrays.cuda.MemoryHook()
        hook.malloc_postprocess, hook.free_postprocess = allocated, lambda mem_ptr, **_: held.pop(mem_ptr, None)
        if torch:
            torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated() if torch else 0
        with hook:
            run()
        self.stream.synchronize()
        return max(totals) + (torch.cuda.max_memory_allocated() - before if torch else 0)

    @contextlib.contextmanager
    def spoiling_new_memory(self) -> Iterator[None]:
        """What CuPy and PyTorch allocate meanwhile starts as NaNs, whatever their pools last held there."""
        with contextlib.ExitStack() as spoilers:
            if self.is_cuda:
                hook = self.arrays.cuda.MemoryHook()
                hook.malloc_postprocess = lambda mem_ptr, mem_size, **_: self.stream.fill(mem_ptr, 0xFF, mem_size)
                spoilers.enter_context(hook)
            if torch := _cuda_torch():  # its deterministic mode fills what torch.empty gives
                spoilers.callback(torch.use_deterministic_algorithms, False)
                torch.use_deterministic_algorithms(True, warn_only=True)
            yield

    def collect_garbage(self) -> None:
        """The last input's device memory may hang in a cycle."""
        if self.is_cuda:
            gc.collect()

    def release_memory(self) -> None:
        """CuPy's and PyTorch's pools cannot use each other's spare blocks."""
        if self.is_cuda:
            with contextlib.suppress(RuntimeError):  # a device fault has its row already
                self.arrays.get_default_memory_pool().free_all_blocks()
                if torch := _cuda_torch():
                    torch.cuda.empty_cache()


def _cuda_torch() -> Any:
    torch = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_initialized() else None


def _processor() -> str:
    with contextlib.suppress(OSError):
        if model := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return model[1]
    return platform.machine()
