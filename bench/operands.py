"""Host data as a caller would hold it: in CuPy or in PyTorch on a GPU, and results back on the host."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from .buffers import HostMatrix
from .machine import Machine, optional_imports, require


def matrix(machine: Machine, a: Any, index: type = np.int32) -> Any:
    """A canonical CSR matrix, with indices of that type."""
    parts = [machine.arrays.asarray(part) for part in (a.data, a.indices, a.indptr)]
    with optional_imports():  # CuPy's constructor loads cuSPARSE
        kind = require("cupyx.scipy.sparse").csr_matrix if machine.is_cuda else type(a)
        held = kind(tuple(parts), shape=a.shape)
    held.indices, held.indptr = (part.astype(index, copy=False) for part in parts[1:])  # a constructor narrows them
    held.has_canonical_format = True
    return held


def tensor(machine: Machine, host: np.ndarray) -> Any:
    torch = machine.require_torch()
    device = "cuda" if machine.is_cuda else "cpu"
    if host.dtype.name == "bfloat16":  # which PyTorch does not take from NumPy
        return torch.from_numpy(host.view(np.int16)).to(device).view(torch.bfloat16)
    return torch.from_numpy(host).to(device)


def csr_tensor(machine: Machine, a: Any) -> Any:
    """With int64 indices, which are PyTorch's default."""
    parts = [tensor(machine, part) for part in (a.indptr.astype(np.int64), a.indices.astype(np.int64), a.data)]
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that sparse tensors are in beta
        return machine.require_torch().sparse_csr_tensor(*parts, a.shape, check_invariants=False)


def to_host(value: Any) -> Any:
    """An array of any library as NumPy's, and a compressed matrix as its three arrays."""
    if hasattr(value, "indptr"):
        return HostMatrix(*map(to_host, (value.data, value.indptr, value.indices)))
    if not hasattr(value, "layout"):
        return value.get() if hasattr(value, "get") else value
    torch = require("torch")
    if value.layout is torch.sparse_csr:
        return HostMatrix(*map(to_host, (value.values(), value.crow_indices(), value.col_indices())))
    if value.layout is torch.sparse_csc:
        return HostMatrix(*map(to_host, (value.values(), value.ccol_indices(), value.row_indices())))
    value = value.detach().cpu()
    return (value.float() if value.dtype is torch.bfloat16 else value).numpy()
