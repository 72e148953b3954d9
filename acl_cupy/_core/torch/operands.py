"""Numbers and tensors on their way into an operator, which `torch.compile` may be tracing."""

from __future__ import annotations

from typing import Any

import torch


def real_type(*tensors: Any) -> torch.dtype:
    """Of a loss's arithmetic."""
    return torch.float64 if torch.float64 in [tensor.dtype for tensor in tensors] else torch.float32


def promoted_type(x: Any, y: Any) -> torch.dtype:
    """`torch.result_type`, which `torch.compile` cannot trace."""
    first, second = [torch.empty((0,) if of.ndim else (), dtype=of.dtype, device="cpu") for of in (x, y)]
    return (first * second).dtype


def scalar_on(device: torch.device, value: Any, dtype: torch.dtype = torch.float64) -> Any:
    """A number or a rank-0 CPU tensor as a tensor there.

    Unlike a copy, a product does not wait for the device; and `torch.compile` keeps a changing number out of its graph.
    """
    return torch.ones((), dtype=dtype, device=device) * value


def beside(other: Any, tensor: Any) -> Any:
    """As in PyTorch's own functions, a rank-0 CPU tensor goes with a tensor on a GPU."""
    is_stranded = tensor.is_cpu and not other.is_cpu and not tensor.ndim
    return scalar_on(other.device, tensor, tensor.dtype) if is_stranded else tensor


def fixed(number: Any) -> Any:
    """An option that chooses a kernel. Another value recompiles, where `torch.compile` could keep a stale one."""
    if number is None or not torch.compiler.is_dynamo_compiling():
        return number
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(number)
