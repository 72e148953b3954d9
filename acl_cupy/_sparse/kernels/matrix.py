"""A sparse operand, as the planners and the calls see it: three arrays."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..._core.specs import Spec


class SparseSpec(NamedTuple):
    layout: str  # "csr", "csc" or "coo"
    shape: tuple[int, int]
    first: Spec  # the pointers, or COO's rows
    second: Spec  # the indices, or COO's columns
    values: Spec


class Sparse(NamedTuple):
    spec: SparseSpec
    addresses: tuple[int, int, int]  # first, second and values
    owner: Any = None  # keeps the memory alive
