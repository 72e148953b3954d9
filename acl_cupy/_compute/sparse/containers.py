"""Takes SciPy's, CuPy's and PyTorch's sparse matrices apart, and puts results together. No array is read or copied."""

from __future__ import annotations

import functools
import sys
import warnings
from typing import Any, NamedTuple

from ..._interop import is_tensor
from ..._interop.context import type_name
from ..._ops.sizes import INT32_MAX

SCIPY, CUPY, TORCH = "scipy.sparse", "cupyx.scipy.sparse", "torch"
_LIBRARY_NAMES = {SCIPY: "SciPy", CUPY: "CuPy", TORCH: "PyTorch"}
_TORCH_ARRAYS = {"csr": ("crow_indices", "col_indices"), "csc": ("ccol_indices", "row_indices")}


class Named(NamedTuple):
    name: str  # as the caller would write it, such as "a.indptr"
    array: Any


class Container(NamedTuple):
    name: str
    library: str
    flavour: str  # "array" or "matrix" where the library has both
    layout: str  # "csr", "csc" or "coo"
    shape: tuple[int, int]
    first: Named  # the pointers, or COO's rows
    second: Named  # the indices, or COO's columns
    values: Named
    canonical: bool  # said by the library to be sorted and free of duplicates

    def check_matches(self, other: Container) -> None:
        if other.library != self.library:
            expected, arrived = _LIBRARY_NAMES[self.library], _LIBRARY_NAMES[other.library]
            raise TypeError(f"{other.name} must be from {expected} like {self.name}, but is from {arrived}")
        if other.shape != self.shape:
            raise ValueError(f"{other.name} must have {self.name}'s shape {self.shape}, but has shape {other.shape}")

    def build(
        self, layout: str, shape: tuple[int, int], pointers: Any, indices: Any, values: Any, **flags: bool
    ) -> Any:
        """A CSR or CSC matrix of this one's library. A flag that is not given is left for the library to work out."""
        library = sys.modules[self.library]
        if self.library == TORCH:
            _spend_first_use_warnings(library)
            make = getattr(library, f"sparse_{layout}_tensor")
            return make(pointers, indices, values, shape, device=values.device, check_invariants=False)
        return build_matrix(getattr(library, f"{layout}_{self.flavour}"), shape, pointers, indices, values, flags)


@functools.cache
def _spend_first_use_warnings(torch: Any) -> None:
    """PyTorch warns once about its compressed layouts, and 2.11 about their checks, whatever it is told."""
    with warnings.catch_warnings(action="ignore"):
        torch.sparse_csr_tensor([0], [], [], (0, 0), device="cpu", check_invariants=False)


def build_matrix(
    kind: Any, shape: tuple[int, int], pointers: Any, indices: Any, values: Any, flags: dict[str, bool]
) -> Any:
    """The usual constructor may refuse the value type, convert the indices, or wait for the device."""
    if hasattr(kind, "_from_parts"):  # CuPy's own way round that
        return kind._from_parts(values, indices, pointers, shape, **flags)
    matrix = kind(shape)
    matrix.indptr, matrix.indices, matrix.data = pointers, indices, values
    for flag, value in flags.items():
        setattr(matrix, flag, value)
    return matrix


def take_apart(name: str, matrix: Any) -> Container:
    if is_tensor(matrix):
        return _tensor_parts(name, matrix)
    for library in (CUPY, SCIPY):
        module = sys.modules.get(library)
        if module is not None and module.issparse(matrix):
            return _matrix_parts(name, matrix, library, isinstance(matrix, module.spmatrix))
    raise TypeError(f"{name} must be a SciPy, CuPy or PyTorch sparse matrix, but its type is {type_name(matrix)}")


def _checked_shape(name: str, shape: Any, layout: str, conversion: str) -> tuple[int, int]:
    if layout not in ("csr", "csc", "coo"):
        raise TypeError(f"{name} must be CSR, CSC or COO, but is {layout}; convert it with {name}.{conversion}()")
    if len(shape) != 2:
        raise ValueError(f"{name} must have 2 dimensions, but has shape {tuple(shape)}")
    if max(shape) > INT32_MAX:
        raise ValueError(f"{name} may have at most {INT32_MAX} rows and columns (int32), but has shape {tuple(shape)}")
    return int(shape[0]), int(shape[1])


def _matrix_parts(name: str, matrix: Any, library: str, is_matrix: bool) -> Container:
    layout = matrix.format
    shape = _checked_shape(name, matrix.shape, layout, "tocsr")
    if layout == "coo":
        first, second = Named(f"{name}.row", matrix.row), Named(f"{name}.col", matrix.col)
        canonical, entries = matrix.has_canonical_format, None
    else:
        first, second = Named(f"{name}.indptr", matrix.indptr), Named(f"{name}.indices", matrix.indices)
        canonical, entries = is_flagged_canonical(matrix), _scipy_entries(matrix) if library == SCIPY else None
    values = matrix.data
    if entries is not None:
        second, values = Named(second.name, second.array[:entries]), values[:entries]
    flavour = "matrix" if is_matrix else "array"
    return Container(name, library, flavour, layout, shape, first, second, Named(f"{name}.data", values), canonical)


def is_flagged_canonical(matrix: Any) -> bool:
    """What a CSR or CSC matrix's public flag would say, where that needs no kernel and no wait."""
    return getattr(matrix, "_has_canonical_format", False) and getattr(matrix, "_has_sorted_indices", True)


def _scipy_entries(matrix: Any) -> int | None:
    """SciPy allows spare room after the last entry."""
    last = matrix.indptr[-1:].tolist()
    return last[0] if last and isinstance(last[0], int) and 0 <= last[0] < len(matrix.data) else None


def _tensor_parts(name: str, tensor: Any) -> Container:
    from ..._interop.tensors import needs_derivative

    layout = str(tensor.layout).removeprefix("torch.").removeprefix("sparse_")
    shape = _checked_shape(name, tensor.shape, layout, "to_sparse_csr")
    if tensor.dense_dim():
        raise ValueError(f"{name} must be sparse in both dimensions, but has {tensor.dense_dim()} dense")
    if needs_derivative(tensor):
        raise ValueError(f"{name} requires a gradient, which this function cannot give; pass {name}.detach()")
    if layout == "coo":
        first, second = (Named(f"{name}._indices()[{axis}]", tensor._indices()[axis]) for axis in range(2))
        values, canonical = tensor._values(), tensor.is_coalesced()
    else:
        first, second = (Named(f"{name}.{array}()", getattr(tensor, array)()) for array in _TORCH_ARRAYS[layout])
        values, canonical = tensor.values(), False  # PyTorch asks for it, but by default does not check
    return Container(name, TORCH, "", layout, shape, first, second, Named(f"{name}.values()", values), canonical)
