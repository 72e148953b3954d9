"""The values of a sparse sum, from the sources that `csrgeam2.record` wrote. One launch, for operands of any types."""

from __future__ import annotations

from typing import Annotated, NamedTuple

import numpy as np

from ..._device import Kernel, Source, Stream
from ..._device.declarations import I64, Address, Int, struct
from ..sizes import ceil_div
from ..types import C_NAMES, INTEGER_C_NAMES
from .csrgeam2 import Scalar

THREADS, BATCH = 256, 4
TILE = THREADS * BATCH
OPERAND_TYPES = {**C_NAMES, **INTEGER_C_NAMES, np.dtype(bool): "u8"}


@struct
class Term(NamedTuple):
    values: Annotated[int, "const T* __restrict__"]
    stride: I64
    runs: Annotated[int, "const Offset*"]  # where each entry's duplicates start in `order`; null if there are none
    order: Annotated[int, "const Offset*"]  # the stored place of each sorted value; null if they are stored sorted
    entries: Int


Operand = Term
SUM = Kernel(
    Source("sparse/planned_sum.cu", THREADS=THREADS, BATCH=BATCH),
    "planned_sum",
    {"plan": Address, "outputs": Int, "a": Term, "b": Term, "out": Address, "out_stride": I64}
    | {"alpha_at": Scalar, "beta_at": Scalar},
    THREADS,
    samples=[("Half", "short", "Half", False), ("float", "Complex<float>", "Complex<double>", True)],
)


def add(
    stream: Stream,
    sources: int,
    entries: int,
    dtypes: tuple[np.dtype, np.dtype, np.dtype],
    a: Term,
    b: Term,
    out: int,
    out_stride: int,
    alpha: Scalar,
    beta: Scalar,
) -> None:
    """`dtypes` are those of A, B and the result."""
    if entries:
        kernel = SUM[OPERAND_TYPES[dtypes[0]], OPERAND_TYPES[dtypes[1]], C_NAMES[dtypes[2]], bool(a.runs or b.runs)]
        stream.launch(
            kernel,
            ceil_div(entries, TILE),
            plan=sources,
            outputs=entries,
            a=a,
            b=b,
            out=out,
            out_stride=out_stride,
            alpha_at=alpha,
            beta_at=beta,
        )
