"""One launch finds the order that triplets are in, and gives them pointers if their rows never fall."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np

from ..._core.device import Card, Kernel, Source
from ..._core.device.declarations import I64, U32, Address, Argument, Int, Pointer, constant, struct
from ..._core.program import Program
from ..._core.sizes import ceil_div
from ..._core.specs import cached
from ..._core.tuning import Tuning, estimated
from .csr import C_INDEX, INT32, SparseSpec

THREADS, ITEMS = 256, 8
TILE = THREADS * ITEMS
FINDINGS_TICKETS = 3  # that findings.cuh takes
# The report's flags. An index that is out of range falls too.
ROWS_FALL, COLUMNS_FALL = constant("ROWS_FALL", 1), constant("COLUMNS_FALL", 2)
COLUMNS_REPEAT = constant("COLUMNS_REPEAT", 4)
# These are guesses from a sample. Triplets are local unless neighbours lie all over both axes.
HAS_LONG_LINE, IS_LOCAL = constant("HAS_LONG_LINE", 8), constant("IS_LOCAL", 16)
IS_NOT_BY_COLUMNS = constant("IS_NOT_BY_COLUMNS", 32)


@dataclass(frozen=True)
class LookTuning(Tuning):
    resident: int = estimated(4, sweep=(2, 4))  # stripes per multiprocessor
    wide_resident: int = estimated(3, sweep=(2, 3))  # for int64, whose loads take more registers
    # Per multiprocessor. Fewer triplets are sorted in about the time that the look's wait takes
    fewest_entries: int = estimated(1 << 12, sweep=(1 << 10, 1 << 12, 1 << 14))


@struct
class Look(NamedTuple):
    rows: Address
    pointers: Address
    tickets: Annotated[Pointer, "u32*"]
    entries: I64
    stripe_steps: I64
    height: U32
    pointer_bytes: Int
    report: Annotated[Pointer, "u32*"] = None  # for a call that waits for the flags. Only then are columns checked
    columns: Address = None
    sampled: Address = None  # the rows or the columns, at which one more block looks
    width: U32 = 0
    long_line: U32 = 0


_SOURCE = Source("sparse/first_look.cu", LookTuning, THREADS=THREADS, ITEMS=ITEMS)
LOOK = Kernel(_SOURCE, "look_at_triplets", {"a": Look}, THREADS, samples=[("int",), ("i64",)])


def is_worth_a_look(card: Card, a: SparseSpec) -> bool:
    return a.first.dtype == a.second.dtype and a.entries >= LookTuning.on(card).fewest_entries * card.multiprocessors


def pointers_of_rows(
    p: Program, rows: Argument, pointers: Argument, columns: Argument | None = None, width: int = 0, long_line: int = 0
) -> None:
    """A part for sums: one launch writes the CSR pointers of a COO's packed row indices, of int32 or int64.

    Unless the rows are in range and never fall, the first pointer is minus the flags, and the others are junk.
    Given the `columns`, the flags include the guesses.
    """
    sample = {"columns": columns, "width": width, "sampled": rows, "long_line": long_line} if columns else {}
    _launch(p, rows, pointers, **sample)


@cached
def look(card: Card, a: SparseSpec, by: str, layout: str, index_dtype: np.dtype, long_line: int) -> Program:
    """Whether `a`, which has entries, is in the order of `by`, and a guess whether a line of `layout` is long.

    It takes the rows, the columns and a word for the flags. The output is the pointers of `by`.
    """
    p = Program(card)
    indices, report = {"csr": p.input(a.first), "csc": p.input(a.second)}, p.input()
    pointers, others = p.output(a.pointers_as(by, index_dtype)), indices["csc" if by == "csr" else "csr"]
    _launch(
        p, indices[by], pointers,
        columns=others, width=a.shape_as(by)[1], sampled=indices[layout], long_line=long_line, report=report,
    )  # fmt: skip
    return p


def _launch(p: Program, rows: Argument, pointers: Argument, **more: Any) -> None:
    (entries,), height, tuning = rows.spec.shape, pointers.spec.shape[0] - 1, LookTuning.on(p.card)
    samplers, resident = int("sampled" in more), tuning.resident if rows.spec.dtype == INT32 else tuning.wide_resident
    stripes = min(ceil_div(entries + height + 1, TILE), max(resident * p.card.multiprocessors - samplers, 1))
    steps, tickets = ceil_div(entries + height, stripes), p.tickets(FINDINGS_TICKETS)
    a = Look(rows, pointers, tickets, entries, steps, height, pointers.spec.dtype.itemsize, **more)
    p.launch(LOOK.variant(tuning, C_INDEX[rows.spec.dtype]), stripes + samplers, a=a)
