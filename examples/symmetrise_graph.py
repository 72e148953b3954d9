"""Prepares a directed graph for a GNN: makes it undirected, adds self-loops and normalises it by degree.

The result is D^-1/2 (A + Aᵀ + I) D^-1/2, the matrix that a graph convolution multiplies its features by, as edges and
their weights. `coalesce` also takes CuPy's arrays and PyTorch's tensors, and then nothing leaves the GPU.
"""

import numpy as np

import acl_cupy


def normalised_adjacency(edges: np.ndarray, nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """`edges` has a row of sources and a row of targets, in any order and with any repeats."""
    edges, _ = acl_cupy.coalesce(np.hstack([edges, edges[::-1], np.tile(np.arange(nodes), (2, 1))]))
    scale = np.bincount(edges[0]) ** -0.5
    return edges, scale[edges[0]] * scale[edges[1]]


def main() -> None:
    rng, nodes, count = np.random.default_rng(0), 2_000, 12_000
    cited = (nodes ** rng.random(count)).astype(int) - 1  # a few nodes get most of the edges
    edges, weights = normalised_adjacency(np.stack([rng.integers(0, nodes, count), cited]), nodes)
    print(f"{count} directed edges became {len(weights)} entries; the largest degree is {np.bincount(edges[0]).max()}")
    print("symmetric:", all(map(np.array_equal, acl_cupy.coalesce(edges[::-1], weights), (edges, weights))))


if __name__ == "__main__":
    main()
