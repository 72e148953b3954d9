"""One interface over dense NumPy, CuPy, PyTorch, DLPack and `__cuda_array_interface__` arrays.

A call reads `context, x, y = adopt(x=x, y=y)`, takes `context.view` of each operand and `context.empty` for its
result, launches on `context.stream`, and returns `context.deliver(result)`.
"""

from .context import Context, View
from .libraries import adopt, context_for, is_tensor, new_context

__all__ = ["Context", "View", "adopt", "context_for", "is_tensor", "new_context"]
