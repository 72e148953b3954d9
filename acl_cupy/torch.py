"""What only PyTorch's users need. Importing it also registers the `acl_cupy::` operators, for exported programs.

`acl_cupy`'s functions take tensors without it.
"""

from ._dots import torch as _dots  # noqa: F401
from ._kl import torch as _kl  # noqa: F401
from ._kl.torch_api import KLDivLoss
from ._logits.torch import losses as _losses  # noqa: F401
from ._logits.torch_api import distillation_loss, linear_distillation_loss
from ._sparse.torch import plans as _plans  # noqa: F401

__all__ = ["KLDivLoss", "distillation_loss", "linear_distillation_loss"]

# For `help()` and pickles.
KLDivLoss.__module__ = distillation_loss.__module__ = linear_distillation_loss.__module__ = __name__
