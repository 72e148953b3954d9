"""The stored format of a plan: its operands' structure, in Python's own types. Loading makes the plan again.

Version 1 is a dict. `layouts` and `arrays` have an item per operand; an operand's arrays are its pointers and indices,
or its rows and columns, as the bytes of little-endian integers of `width` bytes. `checksum` covers all the rest.
"""

from __future__ import annotations

import importlib
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from .._core.device import get_device
from .._core.sizes import INT32_MAX
from .kernels.csr import INT32, INT64
from .libraries.family import Order
from .libraries.lookup import family_named
from .operands import Operands, describe
from .structures.structure import Structure

VERSION = 1

_HOMES = {  # the library of the arrays that the plan shows
    "numpy": ("host", "NumpyContext"),
    "cupy": ("cupy_arrays", "CupyContext"),
    "torch-cpu": ("tensors", "CpuTensorContext"),
    "torch-cuda": ("tensors", "CudaTensorContext"),
}
_WITHOUT_GPU = {"cupy": "numpy", "torch-cuda": "torch-cpu"}
_INDEX_TYPES: dict[int, np.dtype] = {4: INT32, 8: INT64}
_Structure = TypeVar("_Structure", bound=Structure)


def state_of(structure: Structure) -> dict[str, Any]:
    pointers, minor = structure.read(structure.pointers), structure.read(structure.indices)
    major = np.repeat(np.arange(len(pointers) - 1), np.diff(pointers))
    rows, columns = (major, minor) if structure.layout == "csr" else (minor, major)
    width, arrays = 8 if max(structure.stored) > INT32_MAX else 4, []
    for term, layout in enumerate(structure.layouts):
        places, axis = structure.places(term), int(layout == "csc")
        first, second = (columns[places], rows[places]) if axis else (rows[places], columns[places])
        if layout != "coo":
            first = np.searchsorted(first, np.arange(structure.shape[axis] + 1))
        arrays.append(tuple(each.astype(f"<i{width}").tobytes() for each in (first, second)))
    state = {
        "version": VERSION,
        "home": next(home for home, (_, name) in _HOMES.items() if name == structure.home.__name__),
        "flavour": structure.flavour,
        "index_bytes": structure.index_dtype.itemsize,
        "shape": structure.shape,
        "layouts": structure.layouts,
        "width": width,
        "arrays": tuple(arrays),
    }
    return state | {"checksum": _checksum(state)}


def restore(state: Any, names: Callable[[int], tuple[str, ...]], make: Callable[[Operands], _Structure]) -> _Structure:
    """`names` gives those of so many operands. They are checked like any others, so no state can mislead a kernel."""
    version = state.get("version") if isinstance(state, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"this plan was pickled in format {version}, and needs a newer acl_cupy: this one reads {VERSION}"
        )
    try:
        if version != VERSION or state["checksum"] != _checksum(state):
            raise ValueError("its version or its checksum is wrong")
        home = state["home"] if get_device().name == "cuda" else _WITHOUT_GPU.get(state["home"], state["home"])
        module, context_name = _HOMES[home]
        matrices = [_matrix(state, *each) for each in zip(state["layouts"], state["arrays"], strict=True)]
        operands = describe(names(len(matrices)), matrices, reads_values=False)
        family = family_named("PyTorch" if module == "tensors" else "SciPy", state["flavour"])
        structure = make(operands._replace(family=family, index_dtype=_INDEX_TYPES[state["index_bytes"]]))
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        cause = f"it lacks or misstates {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"this pickled plan is damaged: {cause}") from error
    structure.home = getattr(importlib.import_module(f".._core.interop.{module}", __package__), context_name)
    return structure


def _matrix(state: dict[str, Any], layout: str, arrays: tuple[bytes, bytes]) -> Any:
    first, second = (np.frombuffer(each, f"<i{state['width']}") for each in arrays)
    values, shape = np.broadcast_to(0.0, second.shape), tuple(state["shape"])
    if layout == "coo":
        return importlib.import_module("scipy.sparse").coo_array((values, (first, second)), shape=shape)
    return family_named("SciPy", "array").build(layout, shape, (first, second, values), Order.UNKNOWN)


def _checksum(state: dict[str, Any]) -> int:
    checksum = zlib.crc32(repr([item for item in state.items() if item[0] not in ("arrays", "checksum")]).encode())
    for arrays in state["arrays"]:
        for array in arrays:
            checksum = zlib.crc32(array, checksum)
    return checksum
