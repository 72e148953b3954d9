"""A Dask worker's peak memory while blocks of rows become blocks of columns, as the matrix grows tenfold.

python -m bench.blocks_memory
"""

from __future__ import annotations

import argparse
import re
import tempfile
from pathlib import Path

import dask
from distributed import Client, LocalCluster

from examples.column_blocks import count_matrix, gene_totals

_GENES, _GENES_PER_CELL = 32_000, 1000
_BYTES_PER_ENTRY = 8


def _peak_bytes() -> int:
    """`getrusage` would count the peak of the process that started this one."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(blocks: int, cells: int, kept_bytes: int) -> int:
    """The larger peak of two fresh workers, which write to disk the results that they hold beyond `kept_bytes`."""
    limit = 8 << 30
    spilling = {"distributed.worker.memory.target": kept_bytes / limit}
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        tempfile.TemporaryDirectory() as folder,
        dask.config.set(spilling),
        LocalCluster(**options, memory_limit=limit, local_directory=folder) as cluster,
        Client(cluster) as client,
    ):
        gene_totals(count_matrix(blocks, cells, _GENES, _GENES_PER_CELL))
        return max(client.run(_peak_bytes).values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=6, help="of the smaller matrix")
    parser.add_argument("--cells", type=int, default=1000, help=f"per block, each with {_GENES_PER_CELL} counts")
    arguments = parser.parse_args()
    block_bytes = arguments.cells * _GENES_PER_CELL * _BYTES_PER_ENTRY
    print("blocks  matrix MB  worker's peak MB")
    for blocks in (arguments.blocks, 10 * arguments.blocks):
        peak = measure(blocks, arguments.cells, kept_bytes=4 * block_bytes)
        print(f"{blocks:6}{blocks * block_bytes / 1e6:11.0f}{peak / 1e6:18.0f}", flush=True)


if __name__ == "__main__":
    main()
