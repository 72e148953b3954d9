"""One interface over dense NumPy, CuPy, PyTorch, DLPack and `__cuda_array_interface__` arrays.

A call takes the `context_for` its first operand, has it `accept` and `view` each operand, takes `empty` for its
result, launches on `context.stream`, and returns what `deliver` gives.
"""

from .context import Context
from .libraries import context_for, is_lazy
from .tracing import is_tensor, untraced

__all__ = ["Context", "context_for", "is_lazy", "is_tensor", "untraced"]
