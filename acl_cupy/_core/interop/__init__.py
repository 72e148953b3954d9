"""One interface over dense NumPy, CuPy, PyTorch, DLPack and `__cuda_array_interface__` arrays.

A call takes the `context_for` its first operand, has it `accept` and `view` each operand, has it `execute` a
program, and returns what `deliver` gives.
"""

from .context import Context, Dense
from .libraries import context_for, is_lazy
from .tracing import is_tensor, untraced

__all__ = ["Context", "Dense", "context_for", "is_lazy", "is_tensor", "untraced"]
