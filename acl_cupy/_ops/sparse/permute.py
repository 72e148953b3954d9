"""Moves values of any size, and indices, through a permutation."""

from __future__ import annotations

from ..._device import Kernel, Source, Stream
from ..sizes import ceil_div

THREADS, BATCH = 256, 4
TILE = THREADS * BATCH
MOST_VALUE_BYTES = 16
_WORDS = {1: "u8", 2: "u16", 4: "u32", 8: "u64", 16: "u128"}

_SOURCE = Source("sparse/permute.cu", THREADS=THREADS, BATCH=BATCH)
VALUES = Kernel(_SOURCE, "permute_values", "P q P i P q", THREADS, samples=[("u128", 1, False), ("u8", 3, True)])
BITS = Kernel(_SOURCE, "gather_bits", "P P I i I P", THREADS, samples=[("int",)])


def move(
    stream: Stream,
    count: int,
    value_bytes: int,
    source: int,
    source_stride: int,
    order: int,
    out: int,
    out_stride: int,
    *,
    scatter: bool = False,
) -> None:
    """out[i] = source[order[i]], or with `scatter` out[order[i]] = source[i]. A null `order` copies."""
    if count:
        alignment = value_bytes | source | out
        word = alignment & -alignment
        words = value_bytes // word
        arguments = source, source_stride * words, order, count, out, out_stride * words
        stream.launch(VALUES[_WORDS[word], words, scatter], ceil_div(count, TILE), *arguments)


def gather_indices(
    stream: Stream, count: int, source: int, order: int, out: int, *, shift: int = 0, bits: int = 32, wide: bool = False
) -> None:
    """out[i] = some bits of the int32 source[order[i]], as int64 if `wide`. A null array stands for 0, 1, 2..."""
    if count:
        kernel = BITS["i64" if wide else "int"]
        stream.launch(kernel, ceil_div(count, TILE), source, order, count, shift, (1 << bits) - 1, out)
