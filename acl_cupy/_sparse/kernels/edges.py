"""An edge list on its way into the sort, and the sort's runs on their way out as an edge list and its values."""

from __future__ import annotations

from typing import Annotated, NamedTuple

from ..._core.device import Card, Kernel, Source
from ..._core.device.declarations import I64, U64, Address, Int, Pointer, struct
from ..._core.program import Program
from ..._core.sizes import ceil_div
from ..._core.specs import Shape, Spec, cached, packed_spec
from ..._core.types import INTEGER_C_NAMES
from . import permute, planned_sum
from .csr import C_INDEX, INT32, INT64, offset_dtype, vector

THREADS, BATCH = 256, 4
TILE = THREADS * BATCH
_RESIDENT = 8  # blocks per multiprocessor, each of whose warps ends with an atomic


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
class JoinedEdges(NamedTuple):
    order: Address
    runs: Address
    rows: Annotated[Pointer, "const int*"]  # of the stored entries
    columns: Annotated[Pointer, "const int*"]  # null for a list of one axis
    indices: Address
    chosen: Address  # may be null
    distinct: I64
    are_columns_joined: Int  # whether there is one for each run, and not for each stored entry
    takes_last: Int


REPORT = packed_spec((len(EdgeReport._fields), 2), INT64)
_SOURCE = Source("sparse/edges.cu", THREADS=THREADS, BATCH=BATCH)
NARROW = Kernel(
    _SOURCE,
    "narrow_edges",
    {"a": EdgeList, "rows": Address, "columns": Address, "report": Address},
    THREADS,
    samples=[("i64", "2"), ("u8", "1")],
)
WRITE = Kernel(_SOURCE, "write_edges", {"a": JoinedEdges}, THREADS, samples=[("i64", "i64"), ("u8", "int")])


@cached
def narrowed(card: Card, indices: Spec, sizes: Shape, finds_largest: bool) -> Program:
    """The outputs are the `EdgeReport`, and each axis's indices as int32."""
    p, (axes, entries) = Program(card), indices.shape
    source, report = p.input(), p.output(REPORT)
    rows, columns = p.output(vector(entries, INT32)), p.output(vector(entries, INT32)) if axes == 2 else None
    p.fill(report, 0, REPORT.nbytes)
    p.launch(
        NARROW[INTEGER_C_NAMES[indices.dtype], str(axes)], min(ceil_div(entries, TILE), _RESIDENT * card.multiprocessors),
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
def joined(
    card: Card,
    indices: Spec,
    distinct: int,
    are_columns_joined: bool,
    values: Spec | None,
    features: Shape,
    reduce: str,
) -> Program:
    """From the order, the runs, the rows, the columns and the values as a table, to the result's two arrays."""
    p, (axes, entries), offsets = Program(card), indices.shape, offset_dtype(card, indices.shape[1])
    order, runs, rows, columns, source = p.input(), p.input(), p.input(), p.input(), p.input(values)
    edges = p.output(packed_spec((axes, distinct), indices.dtype))
    result = p.output(values and packed_spec((distinct, *features), values.dtype))
    chosen = p.temporary(vector(distinct, offsets)) if values and reduce in ("first", "last") else None
    p.launch(
        WRITE[INTEGER_C_NAMES[indices.dtype], C_INDEX[offsets]], ceil_div(distinct, TILE),
        a=JoinedEdges(order, runs, rows, columns, edges, chosen, distinct, are_columns_joined, reduce == "last"),
    )  # fmt: skip
    if values and source and result:
        table = result.viewed_as(packed_spec((distinct, *values.shape[1:]), values.dtype))
        if chosen or distinct == entries:
            permute.move_values(p, source, chosen or order.viewed_as(vector(entries, offsets)), table)
        else:
            planned_sum.reduce_runs(p, reduce, planned_sum.TermArrays(source, order, runs), values, table)
    return p


@cached
def summed(card: Card, values: Spec, distinct: int) -> Program:
    """From a table of values, the order and the runs, to each run's sum."""
    p = Program(card)
    arrays = planned_sum.TermArrays(p.input(), p.input(), p.input())
    planned_sum.reduce_runs(
        p, "sum", arrays, values, p.output(packed_spec((distinct, *values.shape[1:]), values.dtype))
    )
    return p
