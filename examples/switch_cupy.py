"""Runs a program that was written for CuPy alone on this library's kernels. Only `main` knows of the library."""

from typing import Any

import cupy
import cupyx.scipy.sparse as sparse

import acl_cupy


def shifted_laplacian(sources: Any, targets: Any, nodes: int, shift: float) -> Any:
    """D - A - shift I of an undirected graph, by columns, as a factorisation wants it."""
    shape, ends = (nodes, nodes), cupy.concatenate([sources, targets])
    edges = sparse.csr_matrix((cupy.ones(len(sources)), (sources, targets)), shape=shape)
    degrees = sparse.csr_matrix((cupy.ones(len(ends)), (ends, ends)), shape=shape)
    return (degrees - (edges + edges.T) - shift * sparse.identity(nodes, format="dia")).tocsc()


def main() -> None:
    sources, targets = cupy.array([2, 0, 2, 1]), cupy.array([0, 1, 0, 3])
    with acl_cupy.patch_cupy():
        matrix = shifted_laplacian(sources, targets, 4, 0.5)
    print(type(matrix).__name__)
    print(matrix.get().toarray())


if __name__ == "__main__":
    main()
