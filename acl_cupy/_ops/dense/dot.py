"""Dot products: one launch, summed in fp64."""

from functools import cache

import numpy as np

from ..._device import Kernel, Source, Stream, Variant
from ..plan import PACK_BYTES
from ..sizes import ceil_div
from ..types import C_NAMES, COMPLEX64, COMPLEX128, FLOAT32, FLOAT64
from .reduce import BLOCKS_PER_MULTIPROCESSOR, REAL_TYPES, THREADS, grid_sum_bytes, ready_scratch

CONJUGATE_X, CONJUGATE_Y, NEGATE = 1, 2, 4
_COMPLEX_RESULT, _RESULT_TYPE = 8, 16

# Estimated, not measured.
LOADS = 4  # packs of each operand that a thread has in flight
ONE_BLOCK_TILES = 4  # up to here, a lone block finishes sooner than several that take tickets

_DOT = Kernel(
    Source(
        "dense/dot.cu",
        THREADS=THREADS,
        BLOCKS_PER_MULTIPROCESSOR=BLOCKS_PER_MULTIPROCESSOR,
        LOADS=LOADS,
        CONJUGATE_X=CONJUGATE_X,
        CONJUGATE_Y=CONJUGATE_Y,
        NEGATE=NEGATE,
        COMPLEX_RESULT=_COMPLEX_RESULT,
        RESULT_TYPE=_RESULT_TYPE,
    ),
    "dot_kernel",
    "q P q P q P q P",
    THREADS,
    samples=[
        ("float", "float"),
        ("Half", "Half"),
        ("Complex<float>", "Complex<float>"),
        ("BFloat16", "Complex<double>"),
    ],
)

_RESULT_FLAGS = {dtype: code * _RESULT_TYPE for dtype, code in REAL_TYPES.items()}
_RESULT_FLAGS[COMPLEX64] = _RESULT_FLAGS[FLOAT32] | _COMPLEX_RESULT
_RESULT_FLAGS[COMPLEX128] = _RESULT_FLAGS[FLOAT64] | _COMPLEX_RESULT


def tile_size(x_type: np.dtype, y_type: np.dtype) -> int:
    """The elements that a block reads at a time."""
    return THREADS * LOADS * PACK_BYTES // max(x_type.itemsize, y_type.itemsize)


@cache
def _select(x_type: np.dtype, y_type: np.dtype, result_type: np.dtype) -> tuple[Variant, int, int]:
    if "c" in (x_type.kind, y_type.kind) and result_type.kind != "c":
        raise TypeError(f"the dot product of {x_type} and {y_type} needs a complex result, not {result_type}")
    return _DOT[C_NAMES[x_type], C_NAMES[y_type]], tile_size(x_type, y_type), _RESULT_FLAGS[result_type]


def scratch_bytes(multiprocessors: int) -> int:
    """Enough for any length and types, at any alignment."""
    return grid_sum_bytes(multiprocessors * BLOCKS_PER_MULTIPROCESSOR, COMPLEX128.itemsize)


def needs_scratch(n: int, x_type: np.dtype, y_type: np.dtype) -> bool:
    return n > ONE_BLOCK_TILES * tile_size(x_type, y_type)


def dot(
    stream: Stream,
    n: int,
    x: int,
    x_stride: int,
    x_type: np.dtype,
    y: int,
    y_stride: int,
    y_type: np.dtype,
    result: int,
    result_type: np.dtype,
    scratch: int,
    scratch_is_clear: bool,
    flags: int = 0,
) -> None:
    """Queues `*result = sum(x[i * x_stride] * y[i * y_stride] for i in range(n))`, which is 0 when `n` is 0.

    `x` and `y` are the addresses of element 0, so a negative stride walks down from there. Strides count elements.
    Types are keys of `C_NAMES`; a complex operand or result need only be aligned as its parts are.
    `flags` combines `CONJUGATE_X`, `CONJUGATE_Y` and `NEGATE`.

    `scratch` holds `scratch_bytes` at any alignment, and may be 0 unless `needs_scratch`.
    `scratch_is_clear` says that it was zeroed once and has served only `dot` on this stream since; that saves a memset.
    """
    kernel, tile, result_flags = _select(x_type, y_type, result_type)
    blocks = 1
    if n > ONE_BLOCK_TILES * tile:
        blocks = min(ceil_div(n, tile), stream.card.multiprocessors * BLOCKS_PER_MULTIPROCESSOR)
        scratch = ready_scratch(stream, scratch, scratch_is_clear)
    stream.launch(kernel, blocks, n, x, x_stride, y, y_stride, result, flags | result_flags, scratch)
