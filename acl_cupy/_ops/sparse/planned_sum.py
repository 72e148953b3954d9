"""The values of a sparse sum, from the sources that `csrgeam2.record` wrote. One launch, for operands of any types."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._device import Kernel, Source, Stream
from ..sizes import ceil_div
from ..types import C_NAMES, INTEGER_C_NAMES
from .csrgeam2 import SCALAR, Scalar

THREADS, BATCH = 256, 4
TILE = THREADS * BATCH
OPERAND_TYPES = {**C_NAMES, **INTEGER_C_NAMES, np.dtype(bool): "u8"}

_OPERAND = "{PqPPi}"
SUM = Kernel(
    Source("sparse/planned_sum.cu", THREADS=THREADS, BATCH=BATCH),
    "planned_sum",
    f"P i {_OPERAND} {_OPERAND} P q {SCALAR} {SCALAR}",
    THREADS,
    samples=[("Half", "short", "Half", False), ("float", "Complex<float>", "Complex<double>", True)],
)


class Operand(NamedTuple):
    """`struct Operand` of planned_sum.cu."""

    values: int
    stride: int
    runs: int
    order: int
    entries: int


def add(
    stream: Stream,
    sources: int,
    entries: int,
    dtypes: tuple[np.dtype, np.dtype, np.dtype],
    a: Operand,
    b: Operand,
    out: int,
    out_stride: int,
    alpha: Scalar,
    beta: Scalar,
) -> None:
    """`dtypes` are those of A, B and the result."""
    if entries:
        kernel = SUM[OPERAND_TYPES[dtypes[0]], OPERAND_TYPES[dtypes[1]], C_NAMES[dtypes[2]], bool(a.runs or b.runs)]
        stream.launch(kernel, ceil_div(entries, TILE), sources, entries, a, b, out, out_stride, alpha, beta)
