"""cuSPARSE's and cuBLAS's own calls, on buffers that the caller holds."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..method.buffers import Buffer, Compressed, Scalars, bound
from ..method.graphs import capturing_stream
from ..method.machine import Machine, MissingError, optional_imports, require

_CUDA_R_32F = 0
_FIRST_WITH_SPGEAM = 12801
_CUBLAS_WORKSPACE_BYTES = 32 << 20


class Library(NamedTuple):
    calls: Any
    handle: int
    workspace: Buffer | None = None


class Prepared(NamedTuple):
    run: Callable[[], object]
    workspace: Buffer


class _Unwrapped:
    """A library's C functions under CuPy's names. CuPy's own bindings refuse every call during a capture."""

    def __init__(self, name: str) -> None:
        self._name, self._library = name, ctypes.CDLL(require("cuda.pathfinder").load_nvidia_dynamic_lib(name).abs_path)

    def __getattr__(self, function: str) -> Callable[..., None]:
        symbol = f"{self._name}{function[0].upper()}{function[1:]}{'_v2' if self._name == 'cublas' else ''}"
        found = getattr(self._library, symbol)

        def call(*arguments: int) -> None:  # all are integers or pointers, and 64-bit Linux gives each its own slot
            if status := found(*map(ctypes.c_int64, arguments)):
                raise RuntimeError(f"{symbol} returned status {status}")

        return call


@functools.cache
def library(machine: Machine, name: str, captured: bool = False) -> Library:
    """A handle of our own, so that CuPy's keeps its pointer mode. Unless `captured`, it is on the current stream."""
    with optional_imports():
        calls = getattr(machine.require_cuda("cupy_backends.cuda.libs"), name)
    handle, workspace = calls.create(), None
    if captured or name == "cublas":
        calls.setPointerMode(handle, getattr(calls, f"{name.upper()}_POINTER_MODE_DEVICE"))
    if captured:
        calls.setStream(handle, capturing_stream(machine).ptr)
        calls = _Unwrapped(name)
    if captured and name == "cublas":  # or else it would allocate in the graph
        workspace = Buffer(machine, _CUBLAS_WORKSPACE_BYTES)
        calls.setWorkspace(handle, workspace.address, workspace.nbytes)
    return Library(calls, handle, workspace)


def versions(machine: Machine) -> dict[str, str]:
    found = {}
    for name in ("cuSPARSE", "cuBLAS"):
        with contextlib.suppress(MissingError, RuntimeError, SystemError):  # the peer's rows say why
            calls, handle, _ = library(machine, name.lower())
            found[name] = str(calls.getVersion(handle))
    return found


def csrgeam2(
    machine: Machine,
    shape: tuple[int, int],
    operands: tuple[Compressed, Compressed, Compressed],
    scales: np.ndarray,
    reuse_structure: bool = False,
    captured: bool = False,
) -> Prepared:
    """C = scales[0] A + scales[1] B. With `reuse_structure`, Nnz runs now and not in every call."""
    bindings, (calls, handle, _) = library(machine, "cusparse"), library(machine, "cusparse", captured)
    (a, b, c), description = operands, machine.require_cuda("cupyx.cusparse").MatDescriptor.create()
    descr, scalars = description.descriptor, Scalars(machine, scales, captured)

    def arguments(alpha: int, beta: int) -> tuple[int, ...]:
        return *shape, alpha, descr, a.nnz, *a.addresses, beta, descr, b.nnz, *b.addresses, descr, *c.addresses

    nbytes = bindings.calls.scsrgeam2_bufferSizeExt(bindings.handle, *arguments(*_addresses(scales)))
    workspace, compute = Buffer(machine, nbytes), bound(calls.scsrgeam2, (handle, *arguments(*scalars.factors)))
    patterns = (descr, a.nnz, a.pointers, a.indices, descr, b.nnz, b.pointers, b.indices, descr, c.pointers)

    def count() -> None:
        calls.xcsrgeam2Nnz(handle, *shape, *patterns, scalars.count, workspace.address)
        if not captured:
            _require_room(ctypes.c_int.from_address(scalars.count).value, c)

    def run(_kept_alive: object = (description, operands)) -> None:
        if not reuse_structure:
            count()
        compute(workspace.address)

    if reuse_structure:
        count()
    return Prepared(run, workspace)


def spgeam(
    machine: Machine, shape: tuple[int, int], operands: tuple[Compressed, Compressed, Compressed], scales: np.ndarray
) -> Prepared:
    """The generic API's sum. Its descriptors hold one sum's state, so each call makes its own, as CuPy's does."""
    (calls, handle, _), (a, b, c) = library(machine, "cusparse"), operands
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


def csr2csc(
    machine: Machine, shape: tuple[int, int], a: Compressed, result: Compressed, captured: bool = False
) -> Prepared:
    (bindings, sizing, _), (calls, handle, _) = library(machine, "cusparse"), library(machine, "cusparse", captured)
    options = bindings.CUSPARSE_ACTION_NUMERIC, bindings.CUSPARSE_INDEX_BASE_ZERO, bindings.CUSPARSE_CSR2CSC_ALG1
    arguments = (*shape, a.nnz, *a.addresses, *result.addresses, _CUDA_R_32F, *options)
    workspace = Buffer(machine, bindings.csr2cscEx2_bufferSize(sizing, *arguments))
    return Prepared(lambda: calls.csr2cscEx2(handle, *arguments, workspace.address), workspace)


def dot(machine: Machine, name: str, x: Buffer, y: Buffer, result: Buffer, captured: bool) -> Callable[[], object]:
    """`name` is sdot, cdotu or cdotc."""
    calls, handle, _ = library(machine, "cublas", captured)
    return functools.partial(getattr(calls, name), handle, x.size, x.address, 1, y.address, 1, result.address)


def _addresses(array: np.ndarray) -> range:
    return range(array.ctypes.data, array.ctypes.data + array.nbytes, array.itemsize)


def _require_room(nnz: int, c: Compressed) -> None:
    if nnz != c.nnz:
        raise RuntimeError(f"it counted {nnz} entries, not {c.nnz}")
