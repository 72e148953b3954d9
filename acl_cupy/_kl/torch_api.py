"""Pointwise KL divergence as a module, for `acl_cupy.torch`."""

from __future__ import annotations

import torch

from .api import kl_div

torch.fx.wrap("kl_div")  # `symbolic_trace` records the call, as it does PyTorch's


class KLDivLoss(torch.nn.KLDivLoss):
    """`torch.nn.KLDivLoss`, computed by `acl_cupy.kl_div`.

    Args:
        size_average, reduce: deprecated spellings of `reduction`, as in PyTorch.
        reduction: "none", "sum", "mean", or "batchmean", which is the sum divided by `input.shape[0]`.
        log_target: whether the target holds log-probabilities.

    Returns:
        When it is called with `input` and `target`, the tensor that `acl_cupy.kl_div` gives.

    Raises:
        TypeError, ValueError: when it is called, as `acl_cupy.kl_div` does.

    >>> import acl_cupy.torch, torch
    >>> loss = acl_cupy.torch.KLDivLoss(reduction="batchmean")
    >>> loss(torch.tensor([[0.25, 0.75]]).log(), torch.tensor([[0.5, 0.5]]))
    tensor(0.1438)
    """

    def forward(self, input: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return kl_div(input, target, self.reduction, self.log_target)
