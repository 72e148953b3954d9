"""A compressed sparse pattern in device memory, and the width of its offsets."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np

from ..._core.device import Card, Kernel, Source, Stream
from ..._core.device.declarations import I64, Address, Int, struct
from ..._core.program import launch_now
from ..._core.sizes import INT32_MAX, ceil_div
from ..._core.tuning import Tuning, estimated

INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)
C_INDEX = {INT32: "int", INT64: "i64"}

_THREADS = 256
CONSTANT_POINTERS = Kernel(
    Source("sparse/constant_pointers.cu", THREADS=_THREADS),
    "constant_pointers",
    {"pointers": Address, "count": I64, "base": Int},
    _THREADS,
)


@struct
class Csr(NamedTuple):
    """A kernel takes it as a `CsrOf`, which names the arrays' types. A CSC matrix is the `Csr` of its transpose."""

    pointers: Annotated[int, "const Pointer*"]
    indices: Annotated[int, "const Stored*"]
    entries: I64
    base: Int = 0


@dataclass(frozen=True)
class OffsetTuning(Tuning):
    narrow_entries: int = estimated(INT32_MAX)  # the most for 32-bit offsets; tests impose -1 to run the wide kernels


def offset_dtype(card: Card, *counts: int) -> np.dtype:
    """The type in which kernels hold an entry's place, for arrays of these lengths."""
    return INT64 if max(counts) > OffsetTuning.on(card).narrow_entries else INT32


def write_empty_pointers(stream: Stream, pointers: int, rows: int, base: int) -> None:
    if base == 0:
        stream.fill(pointers, 0, 4 * (rows + 1))
    else:
        blocks = min(ceil_div(rows + 1, _THREADS), 8 * stream.card.multiprocessors)
        launch_now(stream, CONSTANT_POINTERS[()], blocks, pointers=pointers, count=rows + 1, base=base)
