"""A sparse matrix as programs, calls and kernels see it, and the width of its offsets."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np

from ..._core.device import Card, Kernel, Source
from ..._core.device.declarations import I64, Address, Int, Pointer, struct
from ..._core.program import Program
from ..._core.sizes import INT32_MAX, ceil_div
from ..._core.specs import Array, Spec, new_record
from ..._core.tuning import Tuning, estimated

BYTE: np.dtype = np.dtype(np.uint8)
INT32: np.dtype = np.dtype(np.int32)
INT64: np.dtype = np.dtype(np.int64)
C_INDEX = {INT32: "int", INT64: "i64"}

_THREADS = 256
CONSTANT_POINTERS = Kernel(
    Source("sparse/constant_pointers.cu", THREADS=_THREADS),
    "constant_pointers",
    {"pointers": Address, "count": I64, "base": Int},
    _THREADS,
)


def vector(length: int, dtype: np.dtype) -> Spec:
    """The spec of a new vector. It bypasses the caches, since every result may have another length."""
    return new_record(Spec, (dtype, (length,), (1,), 0))


class SparseSpec(NamedTuple):
    layout: str  # "csr", "csc" or "coo"
    shape: tuple[int, int]
    first: Spec  # the pointers, or COO's rows
    second: Spec  # the indices, or COO's columns
    values: Spec

    @property
    def entries(self) -> int:
        return self.second.shape[0]

    def shape_as(self, layout: str) -> tuple[int, int]:
        """Stored by columns, a matrix is its transpose stored by rows."""
        return self.shape[::-1] if layout == "csc" else self.shape

    def pointers_as(self, layout: str, dtype: np.dtype) -> Spec:
        return vector(self.shape_as(layout)[0] + 1, dtype)


class Sparse(NamedTuple):
    spec: SparseSpec
    first: Array
    second: Array
    values: Array

    @property
    def addresses(self) -> tuple[int, int, int]:
        return self.first.address, self.second.address, self.values.address


@struct
class Csr(NamedTuple):
    """A kernel takes it as a `CsrOf`, which names the arrays' types. A CSC matrix is the `Csr` of its transpose."""

    pointers: Annotated[Pointer, "const Pointer*"]
    indices: Annotated[Pointer, "const Stored*"]
    entries: I64
    base: Int = 0


def csr_at(pointers: int, indices: int, entries: int, base: int) -> Csr:
    return new_record(Csr, (pointers, indices, entries, base))


@dataclass(frozen=True)
class OffsetTuning(Tuning):
    narrow_entries: int = estimated(INT32_MAX)  # the most for 32-bit offsets; tests impose -1 to run the wide kernels


def offset_dtype(card: Card, *counts: int) -> np.dtype:
    """The type in which kernels hold an entry's place, for arrays of these lengths."""
    return INT64 if max(counts) > OffsetTuning.on(card).narrow_entries else INT32


def write_empty_pointers(p: Program, pointers: Pointer, rows: int, base: int) -> None:
    if base == 0:
        p.fill(pointers, 0, 4 * (rows + 1))
    else:
        blocks = min(ceil_div(rows + 1, _THREADS), 8 * p.card.multiprocessors)
        p.launch(CONSTANT_POINTERS[()], blocks, pointers=pointers, count=rows + 1, base=base)
