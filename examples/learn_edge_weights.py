"""Trains a two-layer graph convolution together with a weight for each edge.

    python examples/learn_edge_weights.py [GRAPH.mtx]

The layers multiply by D^-1/2 (W + Wᵀ + I) D^-1/2. A plan finds that matrix's pattern once. Each step then sums the
weights in one launch, and the gradient flows back through the plan. The features and labels here are random.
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
        with torch.sparse.check_sparse_tensor_invariants():
            directed, identity = (torch.sparse_coo_tensor(each, each[0], (nodes, nodes)) for each in (edges, loops))
        self.plan = acl_cupy.plan_add(directed, directed.t(), identity)
        self.columns = self.plan.indices
        self.rows = torch.repeat_interleave(self.plan.indptr.diff())
        self.log_weights = torch.nn.Parameter(torch.zeros(edges.shape[1]))
        self.first, self.second = torch.nn.Linear(*widths[:2]), torch.nn.Linear(*widths[1:])

    def adjacency(self) -> torch.Tensor:
        weights = self.log_weights.exp()
        ones = weights.new_ones(self.plan.shape[0])
        values = self.plan(weights, weights, ones)
        scale = torch.zeros_like(ones).index_add(0, self.rows, values).rsqrt()
        return self.plan.matrix(scale[self.rows] * values * scale[self.columns])

    def forward(self, features: torch.Tensor, adjacency: torch.Tensor) -> torch.Tensor:
        hidden = torch.sparse.mm(adjacency, self.first(features)).relu()
        return torch.sparse.mm(adjacency, self.second(hidden))


def dense_adjacency(network: Network, edges: torch.Tensor) -> torch.Tensor:
    """What `Network.adjacency` gives, in PyTorch's dense operations."""
    weights = network.log_weights.exp()
    directed = weights.new_zeros(network.plan.shape).index_put(tuple(edges), weights, accumulate=True)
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
    print(f"{edges.shape[1]} edges among {nodes} nodes give {network.plan.nnz} entries")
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
