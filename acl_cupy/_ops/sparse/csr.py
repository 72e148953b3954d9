"""A compressed sparse pattern in device memory."""

from typing import Annotated, NamedTuple

from ..._device import Kernel, Source, Stream
from ..._device.declarations import I64, Address, Int, struct
from ..sizes import ceil_div

CSR = "{PPii}"  # as a kernel parameter

_THREADS = 256
CONSTANT_POINTERS = Kernel(
    Source("sparse/constant_pointers.cu", THREADS=_THREADS),
    "constant_pointers",
    {"pointers": Address, "count": I64, "base": Int},
    _THREADS,
)


@struct
class Csr(NamedTuple):
    """Both arrays hold int32. A CSC matrix is the `Csr` of its transpose."""

    pointers: Annotated[int, "const Offset*"]
    indices: Annotated[int, "const Index*"]
    entries: Annotated[int, "Offset"]
    base: Int = 0


def write_empty_pointers(stream: Stream, pointers: int, rows: int, base: int) -> None:
    if base == 0:
        stream.fill(pointers, 0, 4 * (rows + 1))
    else:
        blocks = min(ceil_div(rows + 1, _THREADS), 8 * stream.card.multiprocessors)
        stream.launch(CONSTANT_POINTERS[()], blocks, pointers=pointers, count=rows + 1, base=base)
