"""Turns a cells-by-genes count matrix from blocks of cells into blocks of genes, and totals each gene.

Single-cell counts arrive a block of cells at a time, and most statistics are per gene. With CuPy blocks, the same call
keeps them on the GPUs.
"""

import dask.array as da
import numpy as np
import scipy.sparse as sp

import acl_cupy


def read_cells(number: int, cells: int, genes: int, genes_per_cell: int) -> sp.csr_array:
    """Stands for reading one block from a file: each cell has counts of one gene in each of some ranges."""
    rng, step = np.random.default_rng(number), genes // genes_per_cell
    expressed = rng.integers(0, step, (cells, genes_per_cell), np.int32) + step * np.arange(genes_per_cell, dtype="i4")
    counts = rng.geometric(0.5, expressed.size).astype(np.int32)
    pointers = genes_per_cell * np.arange(cells + 1, dtype=np.int32)
    return sp.csr_array((counts, expressed.ravel(), pointers), shape=(cells, genes))


def count_matrix(blocks: int, cells: int, genes: int, genes_per_cell: int) -> da.Array:
    return da.map_blocks(
        lambda block_id: read_cells(block_id[0], cells, genes, genes_per_cell),
        chunks=((cells,) * blocks, (genes,)),
        meta=sp.csr_array((0, 0), dtype=np.int32),
    )


def gene_totals(counts: da.Array, genes_per_block: int | None = None) -> np.ndarray:
    by_gene = acl_cupy.tocsc(counts, columns_per_block=genes_per_block)
    return by_gene.map_blocks(lambda block: block.sum(axis=0), drop_axis=0, meta=np.empty(0, np.int64)).compute()


def main() -> None:
    counts = count_matrix(blocks=6, cells=100, genes=2000, genes_per_cell=50)
    totals = gene_totals(counts, genes_per_block=500)
    print(f"{counts.shape[0]} cells and {len(totals)} genes; gene {totals.argmax()} has the most counts")


if __name__ == "__main__":
    main()
