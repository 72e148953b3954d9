"""Prepares a directed graph for a GNN: makes it undirected, adds self-loops and normalises it by degree.

The result is D^-1/2 (A + Aᵀ + I) D^-1/2, the matrix that a graph convolution multiplies its features by. The same
calls take CuPy matrices or PyTorch tensors, and then nothing leaves the GPU.
"""

import numpy as np
import scipy.sparse as sp

import acl_cupy


def normalised_adjacency(sources: np.ndarray, targets: np.ndarray, nodes: int) -> sp.csr_array:
    """The edge list may be in any order, and may repeat edges."""
    edges = sp.coo_array((np.ones(len(sources), np.float32), (sources, targets)), shape=(nodes, nodes))
    graph = acl_cupy.add(edges, edges.T, sp.eye_array(nodes, dtype=np.float32))
    degrees = np.diff(graph.indptr)
    scale = degrees.astype(np.float32) ** -0.5
    graph.data = np.repeat(scale, degrees) * scale[graph.indices]
    return graph


def main() -> None:
    rng, nodes, edges = np.random.default_rng(0), 2_000, 12_000
    cited = (nodes ** rng.random(edges)).astype(int) - 1  # a few nodes get most of the edges
    graph = normalised_adjacency(rng.integers(0, nodes, edges), cited, nodes)
    mirrored = acl_cupy.transpose(graph)
    print(f"{edges} directed edges became {graph.nnz} entries; the largest degree is {np.diff(graph.indptr).max()}")
    print("symmetric:", np.array_equal(mirrored.indices, graph.indices) and np.array_equal(mirrored.data, graph.data))


if __name__ == "__main__":
    main()
