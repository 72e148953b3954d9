"""PyTorch's sparse tensors."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from ..._core.interop.promotion import FactorKind, Promotion
from ..._core.interop.tensors import NUMPY_TYPES, TORCH_TYPES
from ..._core.interop.torch_compat import coo_indices, coo_values, is_recorded
from .family import Family, Order, Parts, is_edge_shaped

_BUILDERS = {"csr": torch.sparse_csr_tensor, "csc": torch.sparse_csc_tensor}
_ARRAY_NAMES = {
    "csr": ("crow_indices()", "col_indices()", "values()"),
    "csc": ("ccol_indices()", "row_indices()", "values()"),
    "coo": ("indices()[0]", "indices()[1]", "values()"),
}

# PyTorch warns once about its compressed layouts, and 2.11 about their checks, whatever it is told.
if not is_recorded():  # a plan's first use, and so this import, may be under a tracer that takes no sparse tensor
    with warnings.catch_warnings(action="ignore"):
        torch.sparse_csr_tensor([0], [], [], (0, 0), device="cpu", check_invariants=False)


class Tensors(Family):
    library, flavour = "PyTorch", "array"
    allows_duplicates, has_matching_arrays = False, True

    def take_apart(self, name: str, matrix: Any) -> Parts:
        layout, shape = matrix.layout, matrix.shape
        if len(shape) - matrix.dense_dim() == 2:
            shape = shape if len(shape) == 2 else shape[:2]
            if layout is torch.sparse_csr:
                return "csr", shape, matrix.crow_indices(), matrix.col_indices(), matrix.values()
            if layout is torch.sparse_csc:
                return "csc", shape, matrix.ccol_indices(), matrix.row_indices(), matrix.values()
            if layout is torch.sparse_coo:
                rows, columns = coo_indices(matrix).unbind()
                return "coo", shape, rows, columns, coo_values(matrix)
            return self.take_apart(name, matrix.to_sparse_coo())
        if "sparse" not in str(layout):
            advice = f"convert it with {name}.to_sparse_csr()"
            if is_edge_shaped(shape) and matrix.dtype in (torch.int32, torch.int64):
                advice = (
                    f"if it is an edge_index, call acl_cupy.coalesce({name}, values) or pass "
                    f"torch.sparse_coo_tensor({name}, values, (nodes, nodes)), and if it is a dense matrix, "
                    f"pass {name}.to_sparse_csr()"
                )
            raise TypeError(f"{name} must be a sparse tensor, but is {layout}; {advice}")
        if (axes := len(shape) - matrix.dense_dim()) > 2:
            raise ValueError(
                f"{name} must have 2 dimensions before any features, but has {axes} in its shape {tuple(shape)}: "
                "batched tensors are not taken, so pass one matrix at a time"
            )
        if len(shape) < 2:
            raise ValueError(f"{name} must have 2 dimensions, but has shape {tuple(shape)}")
        raise ValueError(f"{name} must be sparse in both dimensions, but is sparse in {axes}")

    def array_names(self, layout: str) -> tuple[str, str, str]:
        return _ARRAY_NAMES[layout]

    def build(self, layout: str, shape: tuple[int, ...], arrays: Iterable[Any], order: Order) -> Any:
        pointers, indices, values = arrays
        return _BUILDERS[layout](pointers, indices, values, shape, device=values.device, check_invariants=False)

    def must_be_canonical(self, matrix: Any) -> bool:
        return not matrix.is_sparse or matrix.is_coalesced()

    def promotion(self) -> Promotion:
        return _promotion(torch.get_default_dtype())


class TensorPromotion(Promotion):
    def sum_type(self, first: np.dtype, second: np.dtype) -> np.dtype:
        try:
            return NUMPY_TYPES[torch.promote_types(TORCH_TYPES[first], TORCH_TYPES[second])]
        except RuntimeError:
            types = f"{TORCH_TYPES[first]} and {TORCH_TYPES[second]}"
            raise TypeError(f"the operands must have types that PyTorch can promote, but have {types}") from None

    def product_type(self, values: np.dtype, factor: FactorKind) -> np.dtype:
        if isinstance(factor, np.dtype):
            one = torch.empty((), dtype=TORCH_TYPES[factor], device="meta")
        else:
            one = np.asarray(factor(1)).item()  # a NumPy number counts as Python's
        return NUMPY_TYPES[torch.result_type(torch.empty(1, dtype=TORCH_TYPES[values], device="meta"), one)]


_promotion = functools.cache(lambda default_float: TensorPromotion())  # its answers depend on that type
TENSORS = Tensors()
