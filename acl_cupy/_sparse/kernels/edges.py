"""An edge list on its way into the sort, and the sort's runs on their way out as an edge list and its values."""

from __future__ import annotations

from typing import Annotated, Any, NamedTuple

import numpy as np

from ..._core.device import Card, Kernel, Source
from ..._core.device.declarations import I64, U64, Address, Argument, Int, Pointer, struct
from ..._core.program import Program
from ..._core.sizes import ceil_div
from ..._core.specs import Shape, Spec, cached, packed_spec
from ..._core.types import INTEGER_C_NAMES
from . import ordering, permute, planned_sum
from .csr import C_INDEX, INT32, INT64, Csr, SparseSpec, offset_dtype, vector
from .presence import WARP

THREADS, LOADS, ITEMS = 256, 4, 8
TILE = THREADS * LOADS
_RESIDENT = 8  # blocks per multiprocessor


@struct
class EdgeList(NamedTuple):
    indices: Address
    axis_stride: I64
    stride: I64
    entries: I64
    sizes: Annotated[tuple[I64, ...], 2]
    finds_largest: Int


@struct
class EdgeReport(NamedTuple):
    """For each axis."""

    largest: Annotated[tuple[U64, ...], 2]
    fault_from_end: Annotated[tuple[U64, ...], 2]  # the entries from the first bad one on, or 0


@struct
class Expansion(NamedTuple):
    stripe_entries: I64
    rows: Int
    row_names: Annotated[Pointer, "const int*"] = None  # what each row stands for, unless that is itself
    column_names: Annotated[Pointer, "const int*"] = None
    low_bits: Int = 0  # of a list of one axis, which are its columns


class Joined(NamedTuple):
    """The matrix that the sort has made of an edge list."""

    pointers: Spec
    distinct: int
    low_bits: int


REPORT = packed_spec((len(EdgeReport._fields), 2), INT64)
_SOURCE = Source("sparse/edges.cu", THREADS=THREADS, LOADS=LOADS, ITEMS=ITEMS)
NARROW = Kernel(
    _SOURCE,
    "narrow_edges",
    {"a": EdgeList, "rows": Address, "columns": Address, "report": Address},
    THREADS,
    samples=[("i64", "2"), ("u8", "1")],
)
EXPAND = Kernel(
    _SOURCE,
    "expand_edges",
    {"a": Csr, "e": Expansion, "rows": Address, "columns": Address},
    THREADS,
    samples=[("int", "int", "i64"), ("i64", "i64", "u8")],
)


@cached
def narrowed(card: Card, indices: Spec, sizes: Shape, finds_largest: bool) -> Program:
    """The outputs are the `EdgeReport`, and each axis's indices as int32."""
    p, (axes, entries) = Program(card), indices.shape
    source, report = p.input(), p.output(REPORT)
    rows, columns = p.output(vector(entries, INT32)), p.output(vector(entries, INT32)) if axes == 2 else None
    p.fill(report, 0, REPORT.nbytes)
    blocks = min(ceil_div(entries, TILE), _RESIDENT * card.multiprocessors)
    p.launch(
        NARROW[INTEGER_C_NAMES[indices.dtype], str(axes)], blocks,
        a=EdgeList._make((source, *indices.strides, entries, sizes, finds_largest)),
        rows=rows, columns=columns, report=report,
    )  # fmt: skip
    return p


@cached
def halves(card: Card, entries: int, low_bits: int) -> Program:
    """The outputs are the high and the low bits of a vector of int32."""
    p, spec = Program(card), vector(entries, INT32)
    source, high, low = p.input(spec), p.output(spec), p.output(spec)
    permute.move_indices(p, source, None, high, shift=low_bits)
    permute.move_indices(p, source, None, low, mask=(1 << low_bits) - 1)
    return p


@cached
def listed(card: Card, a: Joined, axes: int, dtype: np.dtype) -> Program:
    """From the pointers, the columns and the names of the rows and of the columns, to the edges."""
    p = Program(card)
    pointers, columns, names = p.input(a.pointers), p.input(), {"row_names": p.input(), "column_names": p.input()}
    edges = p.output(packed_spec((axes, a.distinct), dtype))
    second = edges + a.distinct * dtype.itemsize if axes == 2 else None
    _expand(p, pointers, columns, a.distinct, edges, second, low_bits=a.low_bits, **names)
    return p


@cached
def lines(card: Card, a: SparseSpec) -> Program:
    """From a compressed matrix to each entry's row, or column for CSC. The first is -1 if the matrix is invalid."""
    p = Program(card)
    source, out = ordering.inputs(p, a, "places"), p.output(vector(a.entries, a.second.dtype))
    if a.entries:
        _expand(p, source.rows, None, a.entries, out, None)
        ordering.mark_faults(p, a.shape_as(a.layout), source, ordering.Entries(out, out, None))
    return p


def _expand(
    p: Program, pointers: Argument, columns: Pointer, entries: int, first: Argument, second: Pointer, **more: Any
) -> None:
    blocks = min(ceil_div(entries, THREADS * ITEMS), _RESIDENT * p.card.multiprocessors)
    types = C_INDEX[pointers.spec.dtype], C_INDEX[offset_dtype(p.card, entries)], INTEGER_C_NAMES[first.spec.dtype]
    e = Expansion(ceil_div(entries, WARP * (blocks or 1)) * WARP, pointers.spec.shape[0] - 1, **more)
    p.launch(EXPAND[types], blocks, a=Csr(pointers, columns, entries), e=e, rows=first, columns=second)


@cached
def reduced(card: Card, values: Spec, features: Shape, distinct: int, reduce: str, is_sorted: bool = False) -> Program:
    """From a table of values, their order unless they are sorted, and the runs, to what each run becomes."""
    p, offsets = Program(card), offset_dtype(card, values.shape[0])
    source, order, runs = p.input(values), p.input(None if is_sorted else vector(values.shape[0], offsets)), p.input()
    result = p.output(packed_spec((distinct, *features), values.dtype))
    table = result.viewed_as(packed_spec((distinct, *values.shape[1:]), values.dtype))
    if distinct == values.shape[0]:
        permute.move_values(p, source, order, table)
    elif reduce in ("first", "last"):
        step = offsets.itemsize if reduce == "last" else 0  # a run's last entry precedes the next one's first
        bounds = (runs + step).viewed_as(vector(distinct, offsets))
        if order:
            chosen = p.temporary(bounds.spec)
            permute.move_indices(p, (order + -step).viewed_as(order.spec), bounds, chosen)
            permute.move_values(p, source, chosen, table)
        else:
            permute.move_values(p, (source + -(step and values.dtype.itemsize)).viewed_as(values), bounds, table)
    else:
        planned_sum.reduce_runs(p, reduce, planned_sum.TermArrays(source, order, runs), values, table)
    return p
