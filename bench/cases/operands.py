"""Host data as a caller would hold it: in CuPy or in PyTorch on a GPU, and the results that come back."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from ..method.buffers import Compressed
from ..method.machine import Machine, optional_imports, require


def matrix(machine: Machine, a: Any, index: type = np.int32) -> Any:
    """A CSR matrix with indices of that type, which knows whether it is canonical."""
    parts = [machine.arrays.asarray(part) for part in (a.data, a.indices, a.indptr)]
    with optional_imports():  # CuPy's constructor loads cuSPARSE
        kind = require("cupyx.scipy.sparse").csr_matrix if machine.is_cuda else type(a)
        held = kind(tuple(parts), shape=a.shape)
    held.indices, held.indptr = (part.astype(index, copy=False) for part in parts[1:])  # a constructor narrows them
    held.has_canonical_format = a.has_canonical_format
    return held


def tensor(machine: Machine, host: np.ndarray) -> Any:
    torch, device = machine.require_torch(), machine.torch_device
    if host.dtype.name == "bfloat16":  # which PyTorch does not take from NumPy
        return torch.from_numpy(host.view(np.int16)).to(device).view(torch.bfloat16)
    return torch.from_numpy(host).to(device)


def csr_tensor(machine: Machine, a: Any) -> Any:
    """With int64 indices, which are PyTorch's default."""
    parts = tensor(machine, a.indptr).long(), tensor(machine, a.indices).long(), tensor(machine, a.data)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that sparse tensors are in beta
        return machine.require_torch().sparse_csr_tensor(*parts, a.shape, check_invariants=False)


def coo_matrix(machine: Machine, a: Any) -> Any:
    if not machine.is_cuda:
        return a
    values, *places = map(machine.arrays.asarray, (a.data, a.row, a.col))
    with optional_imports():
        held = require("cupyx.scipy.sparse").coo_matrix((values, tuple(places)), shape=a.shape)
    held.has_canonical_format = a.has_canonical_format
    return held


def edge_tensors(machine: Machine, a: Any) -> tuple[Any, Any]:
    """A COO matrix's int64 indices, of the shape (2, n), and its values."""
    return tensor(machine, np.stack(a.coords)).long(), tensor(machine, a.data)


def coo_tensor(machine: Machine, a: Any) -> Any:
    return machine.require_torch().sparse_coo_tensor(
        *edge_tensors(machine, a), a.shape, check_invariants=False, is_coalesced=bool(a.has_canonical_format)
    )


def in_place(machine: Machine, result: Any) -> list[Any]:
    """A compressed matrix's values, pointers and indices as NumPy's or CuPy's arrays, wherever they are."""
    if isinstance(result, Compressed):
        return [buffer.in_place() for buffer in result.buffers]
    if hasattr(result, "indptr"):
        return [result.data, result.indptr, result.indices]
    if result.layout is require("torch").sparse_csr:
        tensors = result.values(), result.crow_indices(), result.col_indices()
    else:
        tensors = result.values(), result.ccol_indices(), result.row_indices()
    return [machine.arrays.from_dlpack(part) for part in tensors]


def to_host(array: Any) -> Any:
    """A dense array of any library as NumPy's."""
    if hasattr(array, "detach"):
        array = array.detach().cpu()
        return (array.float() if array.dtype is require("torch").bfloat16 else array).numpy()
    return array.get() if hasattr(array, "get") else array
