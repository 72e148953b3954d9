"""A loss module for PyTorch. Importing it also registers the `acl_cupy::` operators, which an exported program needs.

`acl_cupy`'s functions take tensors without it.
"""

import torch

from ._api.kl_div import kl_div as _kl_div
from ._torch import dots, kl_div, logits  # noqa: F401

__all__ = ["KLDivLoss"]


class KLDivLoss(torch.nn.KLDivLoss):
    """`torch.nn.KLDivLoss`, with the same arguments, computed by `acl_cupy.kl_div`.

    >>> import acl_cupy.torch, torch
    >>> loss = acl_cupy.torch.KLDivLoss(reduction="batchmean")
    >>> loss(torch.tensor([[0.25, 0.75]]).log(), torch.tensor([[0.5, 0.5]]))
    tensor(0.1438)
    """

    def forward(self, input: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return _kl_div(input, target, self.reduction, self.log_target)
