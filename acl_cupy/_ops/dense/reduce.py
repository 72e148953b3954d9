"""The host's side of `reduce.cuh`: the grid of a streaming kernel, and scratch memory for a sum that spans blocks."""

from ..._device import Stream
from ..._device.declarations import constant
from ..types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64

# Estimated, not measured: enough threads and loads in flight to cover the latency of memory, at 64 registers a thread.
THREADS = 256
BLOCKS_PER_MULTIPROCESSOR = 4

REAL_TYPES = {  # `enum class RealType`
    dtype: constant(f"{dtype.name.upper()}_CODE", code)
    for code, dtype in enumerate([FLOAT16, BFLOAT16, FLOAT32, FLOAT64])
}

SCRATCH_ALIGNMENT = 16
TICKET_BYTES = 16


def grid_sum_bytes(blocks: int, sum_bytes: int) -> int:
    """The scratch that `grid_sum` needs for sums of `sum_bytes`, wherever it starts."""
    return SCRATCH_ALIGNMENT + TICKET_BYTES + blocks * sum_bytes


def ready_scratch(stream: Stream, scratch: int, tickets_are_clear: bool, tickets: int = 1) -> int:
    """The aligned address that a kernel takes. Junk tickets are cleared in stream order; kernels leave them clear."""
    aligned = (scratch + SCRATCH_ALIGNMENT - 1) & -SCRATCH_ALIGNMENT
    if not tickets_are_clear:
        stream.fill(aligned, 0, 4 * tickets)
    return aligned
