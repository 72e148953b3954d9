"""What a call needs from its caller's sparse library: it takes matrices apart and puts results together."""

from __future__ import annotations

import copy
import enum
import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..._core.interop.context import type_name
from ..._core.interop.promotion import NUMPY_PROMOTION, Promotion
from ..._core.interop.tracing import is_tensor

LAYOUTS = ("csr", "csc", "coo")
MODULES = {"SciPy": "scipy.sparse", "CuPy": "cupyx.scipy.sparse"}

Parts = tuple[str, tuple[int, ...], Any, Any, Any]  # the layout, the shape, and the arrays as `SparseSpec` orders them


class Order(enum.IntEnum):
    """What is known of the indices within each row of a CSR matrix, or each column of a CSC one."""

    UNKNOWN = 0
    SORTED = 1
    CANONICAL = 2


class Family(ABC):
    """One library's sparse matrices. SciPy and CuPy have two families each, their `_array` and `_matrix` classes."""

    library: str  # as messages name it
    flavour: str  # "array" or "matrix"
    allows_duplicates: bool  # in CSR and CSC
    has_matching_arrays: bool  # whether the index arrays are sure to be of the values' library and device

    @abstractmethod
    def take_apart(self, name: str, matrix: Any) -> Parts:
        """Reads and copies no array, except that the library converts a layout which is not among LAYOUTS."""

    @abstractmethod
    def array_names(self, layout: str) -> tuple[str, str, str]:
        """How a user reaches each of the three arrays from the matrix."""

    @abstractmethod
    def build(self, layout: str, shape: tuple[int, ...], arrays: Iterable[Any], order: Order) -> Any:
        """A CSR or CSC matrix on these very pointers, indices and values, with no check and no wait."""

    def must_be_canonical(self, matrix: Any) -> bool:
        """Whether it would be invalid in its library otherwise. A cached flag, which may be stale, does not count."""
        return False

    def promotion(self) -> Promotion:
        return NUMPY_PROMOTION


_families: dict[type, Family] = {}


def family_of(name: str, matrix: Any) -> Family:
    return _families.get(type(matrix)) or _families.setdefault(type(matrix), _find_family(name, matrix))


@functools.cache
def family_named(library: str, flavour: str) -> Family:
    if library == "PyTorch":
        from .tensors import TENSORS

        return TENSORS
    from .matrices import Matrices

    return Matrices(library, flavour)


def with_every_place(matrix: Any) -> Any:
    """A matrix with the same stored places, none of which a conversion drops, as it would DIA's zeros."""
    if getattr(matrix, "format", None) != "dia":
        return matrix
    pattern = copy.copy(matrix)
    pattern.data = np.ones_like(matrix.data, dtype=np.float32)  # CuPy's arrays give one of their own
    return pattern


def promotion_for(array: Any) -> Promotion:
    return family_named("PyTorch", "array").promotion() if is_tensor(array) else NUMPY_PROMOTION


def is_edge_shaped(shape: tuple[int, ...]) -> bool:
    """Whether it may be a row of sources above a row of targets, as PyTorch Geometric's `edge_index` is."""
    return len(shape) == 2 and shape[0] == 2


def _find_family(name: str, matrix: Any) -> Family:
    if is_tensor(matrix):
        return family_named("PyTorch", "array")
    for library, module_name in MODULES.items():
        module = sys.modules.get(module_name)
        if module is not None and module.issparse(matrix):
            return family_named(library, "matrix" if isinstance(matrix, module.spmatrix) else "array")
    dtype = getattr(matrix, "dtype", None)
    is_edge_list = is_edge_shaped(getattr(matrix, "shape", ())) and getattr(dtype, "kind", "") in ("i", "u")
    advice = f"; if it lists edges, pass coo_array((values, ({name}[0], {name}[1])), shape)" if is_edge_list else ""
    raise TypeError(
        f"{name} must be a SciPy, CuPy or PyTorch sparse matrix, but its type is {type_name(matrix)}{advice}"
    )
