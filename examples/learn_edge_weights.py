"""Trains a two-layer graph convolution together with a weight for each edge.

    python examples/learn_edge_weights.py [GRAPH.mtx]

The layers multiply by D^-1/2 (W + Wᵀ + I) D^-1/2. `coalesce` sums the weights that share a place, and the gradient
flows back through it. `plan_add` would spare each step the sort. The features and labels here are random.
"""

import sys

import numpy as np
import scipy.io
import torch

import acl_cupy


class Network(torch.nn.Module):
    def __init__(self, edges: torch.Tensor, nodes: int, widths: tuple[int, int, int]) -> None:
        """`edges` has a row of sources and a row of targets, in any order and with any repeats."""
        super().__init__()
        loops = torch.arange(nodes, device=edges.device).repeat(2, 1)
        self.nodes, self.edges = nodes, torch.cat([edges, edges.flip(0), loops], 1)
        self.log_weights = torch.nn.Parameter(torch.zeros(edges.shape[1]))
        self.first, self.second = torch.nn.Linear(*widths[:2]), torch.nn.Linear(*widths[1:])

    def adjacency(self) -> torch.Tensor:
        weights = self.log_weights.exp()
        ones = weights.new_ones(self.nodes)
        edges, values = acl_cupy.coalesce(self.edges, torch.cat([weights, weights, ones]))
        scale = torch.zeros_like(ones).index_add(0, edges[0], values).rsqrt()
        with torch.sparse.check_sparse_tensor_invariants():
            return torch.sparse_coo_tensor(edges, values * scale[edges].prod(0), is_coalesced=True)

    def forward(self, features: torch.Tensor, adjacency: torch.Tensor) -> torch.Tensor:
        hidden = torch.sparse.mm(adjacency, self.first(features)).relu()
        return torch.sparse.mm(adjacency, self.second(hidden))


def dense_adjacency(network: Network, edges: torch.Tensor) -> torch.Tensor:
    """What `Network.adjacency` gives, in PyTorch's dense operations."""
    weights = network.log_weights.exp()
    directed = weights.new_zeros(network.nodes, network.nodes).index_put(tuple(edges), weights, accumulate=True)
    matrix = directed + directed.T + torch.eye(len(directed), device=edges.device)
    scale = matrix.sum(1).rsqrt()
    return scale[:, None] * matrix * scale


def gradient_error(network: Network, edges: torch.Tensor, features: torch.Tensor, labels: torch.Tensor) -> float:
    """The most that a parameter's gradient differs from the dense formulation's, relative to its largest element."""
    sparse, dense = (
        torch.autograd.grad(torch.nn.functional.cross_entropy(network(features, each), labels), [*network.parameters()])
        for each in (network.adjacency(), dense_adjacency(network, edges))
    )
    return max(
        float((ours - theirs).abs().max() / theirs.abs().max()) for ours, theirs in zip(sparse, dense, strict=True)
    )


def main(path: str | None = None) -> None:
    torch.manual_seed(0)
    if path:
        graph = scipy.io.mmread(path, spmatrix=False)
        edges, nodes = torch.from_numpy(np.stack(graph.coords)).long(), max(graph.shape)
    else:
        edges, nodes = torch.randint(200, (2, 800)), 200
    network = Network(edges, nodes, (32, 16, 7)).double()
    features, labels = torch.randn(nodes, 32, dtype=torch.float64), torch.randint(7, (nodes,))
    print(f"{edges.shape[1]} edges among {nodes} nodes give {len(network.adjacency().values())} entries")
    optimizer = torch.optim.Adam(network.parameters(), lr=0.05)
    for step in range(21):
        loss = torch.nn.functional.cross_entropy(network(features, network.adjacency()), labels)
        if step % 10 == 0:
            error = gradient_error(network, edges, features, labels)
            print(f"step {step}: loss {loss.item():.3f}, and the gradients are within {error:.0e} of the dense ones")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    main(*sys.argv[1:])
