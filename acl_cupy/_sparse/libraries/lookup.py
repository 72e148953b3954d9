"""Tells which library a matrix is from. PyTorch's adapter is imported only once a tensor has arrived."""

from __future__ import annotations

import copy
import functools
import sys
from typing import Any

import numpy as np

from ..._core.interop.context import type_name
from ..._core.interop.promotion import NUMPY_PROMOTION, Promotion
from ..._core.interop.tracing import is_tensor
from .family import MODULES, Family, is_edge_shaped
from .matrices import Matrices

_families: dict[type, Family] = {}


def family_of(name: str, matrix: Any) -> Family:
    return _families.get(type(matrix)) or _families.setdefault(type(matrix), _find_family(name, matrix))


@functools.cache
def family_named(library: str, flavour: str) -> Family:
    if library == "PyTorch":
        from .tensors import TENSORS

        return TENSORS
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


def _find_family(name: str, matrix: Any) -> Family:
    if is_tensor(matrix):
        return family_named("PyTorch", "array")
    for library, module_name in MODULES.items():
        module = sys.modules.get(module_name)
        if module is not None and module.issparse(matrix):
            return family_named(library, "matrix" if isinstance(matrix, module.spmatrix) else "array")
    dtype = getattr(matrix, "dtype", None)
    is_edge_list = is_edge_shaped(getattr(matrix, "shape", ())) and getattr(dtype, "kind", "") in ("i", "u")
    ways = f"call acl_cupy.coalesce({name}, values) or pass coo_array((values, ({name}[0], {name}[1])), shape)"
    advice = f"; if it lists edges, {ways}" if is_edge_list else ""
    raise TypeError(
        f"{name} must be a SciPy, CuPy or PyTorch sparse matrix, but its type is {type_name(matrix)}{advice}"
    )
