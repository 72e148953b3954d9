"""A compressed sparse pattern in device memory."""

from typing import NamedTuple

from ..._device import Kernel, Source, Stream
from ..sizes import ceil_div

CSR = "{PPii}"  # as a kernel parameter

_THREADS = 256
CONSTANT_POINTERS = Kernel(
    Source("sparse/constant_pointers.cu", THREADS=_THREADS), "constant_pointers", "P q i", _THREADS
)


class Csr(NamedTuple):
    """`struct Csr` of csr.cuh. Both arrays hold int32. A CSC matrix is the `Csr` of its transpose."""

    pointers: int
    indices: int
    entries: int
    base: int = 0


def write_empty_pointers(stream: Stream, pointers: int, rows: int, base: int) -> None:
    if base == 0:
        stream.fill(pointers, 0, 4 * (rows + 1))
    else:
        blocks = min(ceil_div(rows + 1, _THREADS), 8 * stream.multiprocessors)
        stream.launch(CONSTANT_POINTERS[()], blocks, pointers, rows + 1, base)
