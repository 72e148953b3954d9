"""The sparse matrices of SciPy, and CuPy's likenesses of them."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterable
from typing import Any

from ..._core.device import get_device
from .family import LAYOUTS, MODULES, Family, Order, Parts


class Matrices(Family):
    allows_duplicates, has_matching_arrays = True, False

    def __init__(self, library: str, flavour: str) -> None:
        get_device()  # which names the version needed, where CuPy is too old to have these classes
        self.library, self.flavour = library, flavour
        module = importlib.import_module(MODULES[library])
        self._kinds = {layout: getattr(module, f"{layout}_{flavour}") for layout in ("csr", "csc")}

    def take_apart(self, name: str, matrix: Any) -> Parts:
        layout = matrix.format
        if layout == "coo":
            return layout, matrix.shape, matrix.row, matrix.col, matrix.data
        if layout not in LAYOUTS:
            # CuPy has only DIA besides, and makes its COO from this CSC, with two calls of cuSPARSE.
            return self.take_apart(name, matrix.tocsc() if self.library == "CuPy" else matrix.tocoo())
        pointers, indices, values = matrix.indptr, matrix.indices, matrix.data
        if self.library == "SciPy":  # which allows spare room after the last entry
            last = pointers[-1:].tolist()
            if last and isinstance(last[0], int) and 0 <= last[0] < len(values):
                indices, values = indices[: last[0]], values[: last[0]]
        return layout, matrix.shape, pointers, indices, values

    def array_names(self, layout: str) -> tuple[str, str, str]:
        return ("row", "col", "data") if layout == "coo" else ("indptr", "indices", "data")

    def build(self, layout: str, shape: tuple[int, ...], arrays: Iterable[Any], order: Order) -> Any:
        """The constructors may refuse the value type, convert the indices, or wait for the device."""
        (pointers, indices, values), kind = arrays, self._kinds[layout]
        matrix, state = object.__new__(kind), _blank(kind, order).copy()
        state["_shape"], state["indptr"], state["indices"], state["data"] = shape, pointers, indices, values
        matrix.__dict__ = state
        return matrix


@functools.cache
def _blank(kind: Any, order: Order) -> dict[str, Any]:
    """What a matrix holds beside its shape and arrays. A flag that is not set is left for the library to work out."""
    if hasattr(kind, "_from_parts"):  # CuPy's constructor launches a kernel, which a capture would record
        empty = importlib.import_module("cupy").empty
        blank = kind._from_parts(empty(0), empty(0, "i4"), empty(1, "i4"), (0, 0))
    else:
        blank = kind((0, 0))
    if order >= Order.SORTED:
        blank.has_sorted_indices = True
    if order == Order.CANONICAL:
        blank.has_canonical_format = True
    return vars(blank) | {"indptr": None, "indices": None, "data": None}
