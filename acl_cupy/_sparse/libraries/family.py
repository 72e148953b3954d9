"""What a call needs from its caller's sparse library: it takes matrices apart and puts results together."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from ..._core.interop.promotion import NUMPY_PROMOTION, Promotion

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


def is_edge_shaped(shape: tuple[int, ...]) -> bool:
    """Whether it may be a row of sources above a row of targets, as PyTorch Geometric's `edge_index` is."""
    return len(shape) == 2 and shape[0] == 2
