"""The families under the name by which the array API imports them."""

from .dots import dot
from .kl_div import kl_div, kl_div_backward
from .logits import kl_div_from_logits

__all__ = ["dot", "kl_div", "kl_div_backward", "kl_div_from_logits"]
