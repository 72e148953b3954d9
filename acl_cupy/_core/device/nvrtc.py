"""Compiles a kernel variant with NVRTC. It needs CuPy, but no GPU.

CuPy's own compiler is bypassed because it forces `-ftz=true`, which flushes subnormal probabilities to zero.
"""

from __future__ import annotations

import functools
import threading
from typing import NamedTuple

from cupy.cuda import nvrtc

from .kernel import KERNEL_DIRECTORY, Variant
from .protocol import DeviceError

# Without contraction, a kernel rounds where its source says, on every card and on the emulator.
# Line tables let a sanitizer or a profiler name source lines.
OPTIONS = ("--std=c++17", "--fmad=false", "-lineinfo")

_lock = threading.Lock()  # threads that race on NVRTC's first compilation fail


class Output(NamedTuple):
    cubin: bytes  # empty for a compute_XX target
    ptx: bytes
    symbol: str
    log: str


def version() -> str:
    return ".".join(map(str, nvrtc.getVersion()))


def target_for(capability: int) -> str:
    """Machine code where NVRTC knows the card; for a later card, PTX that the driver compiles."""
    known = nvrtc.getSupportedArchs()
    if capability < min(known):
        raise DeviceError(f"NVRTC {version()} does not support compute capability {capability / 10}")
    return f"sm_{capability}" if capability in known else f"compute_{max(k for k in known if k < capability)}"


@functools.cache
def _set_up() -> None:
    program = nvrtc.createProgram("__global__ void nothing() {}", "nothing.cu", (), ())
    nvrtc.compileProgram(program, (f"-arch=sm_{min(nvrtc.getSupportedArchs())}",))
    nvrtc.destroyProgram(program)


def compile_variant(variant: Variant, target: str, *options: str) -> Output:
    """Threads may call it at once."""
    with _lock:
        _set_up()
    program = nvrtc.createProgram(variant.text, "acl_cupy.cu", (), ())
    try:
        nvrtc.addNameExpression(program, variant.expression)
        nvrtc.compileProgram(program, (*OPTIONS, f"-I{KERNEL_DIRECTORY}", f"-arch={target}", *options))
        # CuPy takes the cubin's last byte, a zero, for a terminator and drops it. A file needs it back.
        cubin = nvrtc.getCUBIN(program) + b"\0" if target.startswith("sm_") else b""
        symbol = nvrtc.getLoweredName(program, variant.expression)
        return Output(cubin, nvrtc.getPTX(program), symbol, nvrtc.getProgramLog(program))
    except nvrtc.NVRTCError as error:
        raise DeviceError(f"NVRTC cannot compile {variant}: {error}\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)
