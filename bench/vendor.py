"""cuSPARSE's and cuBLAS's own calls, through CuPy's bindings, on buffers that the caller holds."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .buffers import Buffer, Compressed
from .machine import Machine, MissingError, optional_imports

_CUDA_R_32F = 0
_FIRST_WITH_SPGEAM = 12801


class Library(NamedTuple):
    calls: Any
    handle: int


class Prepared(NamedTuple):
    run: Callable[[], object]
    workspace: Buffer


@functools.cache
def library(machine: Machine, name: str) -> Library:
    """A handle of our own, so that CuPy's keeps its pointer mode. The bindings give it CuPy's current stream."""
    with optional_imports():
        calls = getattr(machine.require_cuda("cupy_backends.cuda.libs"), name)
    handle = calls.create()
    if name == "cublas":
        calls.setPointerMode(handle, calls.CUBLAS_POINTER_MODE_DEVICE)
    return Library(calls, handle)


def versions(machine: Machine) -> dict[str, str]:
    found = {}
    for name in ("cuSPARSE", "cuBLAS"):
        with contextlib.suppress(MissingError, RuntimeError, SystemError):  # the peer's rows say why
            calls, handle = library(machine, name.lower())
            found[name] = str(calls.getVersion(handle))
    return found


def csrgeam2(
    machine: Machine,
    shape: tuple[int, int],
    operands: tuple[Compressed, Compressed, Compressed],
    scales: np.ndarray,
    reuse_structure: bool = False,
) -> Prepared:
    """C = scales[0] A + scales[1] B. With `reuse_structure`, Nnz runs now and not in every call."""
    (calls, handle), (a, b, c) = library(machine, "cusparse"), operands
    description, nnz = machine.require_cuda("cupyx.cusparse").MatDescriptor.create(), np.zeros((), np.int32)
    descr, (alpha, beta) = description.descriptor, _addresses(scales)
    arguments = (handle, *shape, alpha, descr, a.nnz, *a.addresses, beta, descr, b.nnz, *b.addresses, descr)
    workspace = Buffer(machine, calls.scsrgeam2_bufferSizeExt(*arguments, *c.addresses))
    patterns = (descr, a.nnz, a.pointers, a.indices, descr, b.nnz, b.pointers, b.indices, descr, c.pointers)

    def count() -> None:
        calls.xcsrgeam2Nnz(handle, *shape, *patterns, nnz.ctypes.data, workspace.address)
        _require_room(int(nnz), c)

    def run(_kept_alive: object = (description, scales, operands)) -> None:
        if not reuse_structure:
            count()
        calls.scsrgeam2(*arguments, *c.addresses, workspace.address)

    if reuse_structure:
        count()
    return Prepared(run, workspace)


def spgeam(
    machine: Machine, shape: tuple[int, int], operands: tuple[Compressed, Compressed, Compressed], scales: np.ndarray
) -> Prepared:
    """The generic API's sum. Its descriptors hold one sum's state, so each call makes its own, as CuPy's does."""
    (calls, handle), (a, b, c) = library(machine, "cusparse"), operands
    if not hasattr(calls, "spGEAM") or calls.getVersion(handle) < _FIRST_WITH_SPGEAM:
        raise MissingError("needs CUDA 13.3 and CuPy 14.2")
    types = (calls.CUSPARSE_INDEX_32I, calls.CUSPARSE_INDEX_32I, calls.CUSPARSE_INDEX_BASE_ZERO, _CUDA_R_32F)
    contents = [(m.nnz, m.pointers, m.indices, m.values) for m in (a, b)] + [(0, c.pointers, 0, 0)]
    as_stored, sizes = calls.CUSPARSE_OPERATION_NON_TRANSPOSE, np.zeros(3, np.int64)

    def call(workspace: Buffer | None, _kept_alive: object = operands) -> int:
        with contextlib.ExitStack() as cleanup:
            matrices = [calls.createCsr(*shape, *content, *types) for content in contents]
            for matrix in matrices:
                cleanup.callback(calls.destroySpMat, matrix)
            cleanup.callback(calls.spGEAM_destroyDescr, state := calls.spGEAM_createDescr())
            (alpha, beta), (mat_a, mat_b, mat_c) = _addresses(scales), matrices
            options = (_CUDA_R_32F, calls.CUSPARSE_SPGEAM_ALG_DEFAULT, state)
            arguments = (handle, as_stored, as_stored, alpha, mat_a, beta, mat_b, mat_c, *options)
            nbytes = calls.spGEAM_bufferSize(*arguments)
            if workspace:
                calls.spGEAM_nnz(*arguments, workspace.address)
                calls.spMatGetSize(mat_c, *_addresses(sizes))
                _require_room(int(sizes[2]), c)
                calls.csrSetPointers(mat_c, c.pointers, c.indices, c.values)
                calls.spGEAM(*arguments, workspace.address)
            return nbytes

    workspace = Buffer(machine, call(None))
    return Prepared(functools.partial(call, workspace), workspace)


def csr2csc(machine: Machine, shape: tuple[int, int], a: Compressed, result: Compressed) -> Prepared:
    calls, handle = library(machine, "cusparse")
    options = (_CUDA_R_32F, calls.CUSPARSE_ACTION_NUMERIC, calls.CUSPARSE_INDEX_BASE_ZERO, calls.CUSPARSE_CSR2CSC_ALG1)
    arguments = (handle, *shape, a.nnz, *a.addresses, *result.addresses, *options)
    workspace = Buffer(machine, calls.csr2cscEx2_bufferSize(*arguments))
    return Prepared(lambda: calls.csr2cscEx2(*arguments, workspace.address), workspace)


def dot(machine: Machine, name: str, x: Buffer, y: Buffer, result: Buffer) -> Callable[[], object]:
    """`name` is sdot, cdotu or cdotc."""
    calls, handle = library(machine, "cublas")
    return functools.partial(getattr(calls, name), handle, x.size, x.address, 1, y.address, 1, result.address)


def _addresses(array: np.ndarray) -> range:
    return range(array.ctypes.data, array.ctypes.data + array.nbytes, array.itemsize)


def _require_room(nnz: int, c: Compressed) -> None:
    if nnz != c.nnz:
        raise RuntimeError(f"it counted {nnz} entries, not {c.nnz}")
