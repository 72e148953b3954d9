"""The sparse handle and the matrix descriptor."""

from __future__ import annotations

import ctypes
from typing import Any

from .._core.device import Buffer, get_device
from .._core.device.locking import cached_property
from .._sparse.kernels import csrgeam2
from ._calls import SPARSE, entry
from ._constants import IndexBase, MatrixType, PointerMode, SparseStatus
from ._handle import Handle
from ._objects import Opaque, object_output
from ._scalars import output
from ._values import constant

OWN_WORKSPACE_BYTES = 16 << 20


class SparseHandle(Handle):
    """Its own memory is allocated by the first call that could need it."""

    description = "a sparse handle"
    refused_with = SparseStatus.ACL_SPARSE_STATUS_NOT_INITIALIZED
    pointer_mode = PointerMode.ACL_SPARSE_POINTER_MODE_HOST
    short_rowed: tuple[Any, ...] = ()  # the operands of the last csrgeam2 count, if it found no long row in them

    @cached_property
    def own_workspace(self) -> Buffer:
        return get_device().allocate(OWN_WORKSPACE_BYTES, self.ordinal)

    @cached_property
    def merge_scratch(self) -> Buffer:
        """For a csrgeam2 of so few rows that the specified workspace is too small."""
        return get_device().allocate(csrgeam2.MOST_WORKSPACE_BYTES, self.ordinal)

    @cached_property
    def host_count(self) -> tuple[Buffer, Any]:
        """Where csrgeam2's count leaves nnzC and whether a row is long, and those two as the host reads them."""
        buffer = get_device().allocate_host(8)
        return buffer, (ctypes.c_int * 2).from_address(buffer.address)

    def lend(self, own: Buffer) -> int:
        """The address of some of its memory, which a graph may use after the handle is gone."""
        self._queue.stream.keep_if_captured(own)
        return own.address


class MatrixDescriptor(Opaque):
    description = "a matrix descriptor"
    matrix_type = MatrixType.ACL_SPARSE_MATRIX_TYPE_GENERAL
    base = IndexBase.ACL_SPARSE_INDEX_BASE_ZERO


@entry(SPARSE)
def aclsparseCreate(out: Any) -> None:
    """Gives a handle for the current device, on its default stream and in HOST pointer mode.

    Args:
        out: an `acl.Ref`, which gets the handle.
    """
    SparseHandle.create(out)


@entry(SPARSE)
def aclsparseDestroy(handle: Any) -> None:
    """Destroys the handle and frees its memory. Work that it has queued still runs.

    Args:
        handle: from `aclsparseCreate`.

    Statuses:
        ACL_SPARSE_STATUS_NOT_INITIALIZED for a null or destroyed handle.
    """
    SparseHandle.check("handle", handle).destroy()


@entry(SPARSE)
def aclsparseSetStream(handle: Any, stream: Any) -> None:
    """Moves the handle to a stream, where its work follows what it has queued before.

    Args:
        handle: from `aclsparseCreate`.
        stream: from `aclrtCreateStream`, an object with `__cuda_stream__`, or `None` for the default stream.

    Statuses:
        ACL_SPARSE_STATUS_NOT_INITIALIZED for a null or destroyed handle.
    """
    SparseHandle.check("handle", handle).set_stream(stream)


@entry(SPARSE)
def aclsparseGetStream(handle: Any, out: Any) -> None:
    """Gives the handle's stream, as it was set.

    Args:
        handle: from `aclsparseCreate`.
        out: an `acl.Ref`, which gets the stream, or `None` for the default one.

    Statuses:
        ACL_SPARSE_STATUS_NOT_INITIALIZED for a null or destroyed handle.
    """
    SparseHandle.check("handle", handle).get_stream(out)


@entry(SPARSE)
def aclsparseSetPointerMode(handle: Any, mode: int) -> None:
    """Says whether alpha, beta and nnzTotalDevHostPtr are on the host or on the device.

    Args:
        handle: from `aclsparseCreate`.
        mode: ACL_SPARSE_POINTER_MODE_HOST or ACL_SPARSE_POINTER_MODE_DEVICE.

    Statuses:
        ACL_SPARSE_STATUS_NOT_INITIALIZED for a null or destroyed handle.
    """
    context = SparseHandle.check("handle", handle)
    context.pointer_mode = constant("mode", mode, PointerMode)


@entry(SPARSE)
def aclsparseGetPointerMode(handle: Any, out: Any) -> None:
    """Gives the handle's pointer mode.

    Args:
        handle: from `aclsparseCreate`.
        out: an `acl.Ref`, which gets the mode.

    Statuses:
        ACL_SPARSE_STATUS_NOT_INITIALIZED for a null or destroyed handle.
    """
    context = SparseHandle.check("handle", handle)
    output("out", out, ctypes.c_int).value = context.pointer_mode


@entry(SPARSE)
def aclsparseSetWorkspace(handle: Any, workspace: Any, size: int) -> None:
    """Lends the handle device memory in place of its own 16 MiB. `None` with size 0 takes it back.

    Args:
        handle: from `aclsparseCreate`.
        workspace: aligned to 4 bytes, on the handle's device. It must outlive the work that uses it.
        size: its bytes.

    Statuses:
        ACL_SPARSE_STATUS_NOT_INITIALIZED for a null or destroyed handle.
    """
    SparseHandle.check("handle", handle).set_workspace(workspace, size)


@entry(SPARSE)
def aclsparseCreateMatDescr(out: Any) -> None:
    """Gives a descriptor of a general matrix with index base zero.

    Args:
        out: an `acl.Ref`, which gets the descriptor.
    """
    MatrixDescriptor().store(object_output("out", out))


@entry(SPARSE)
def aclsparseDestroyMatDescr(descr: Any) -> None:
    """Destroys the descriptor.

    Args:
        descr: from `aclsparseCreateMatDescr`.
    """
    MatrixDescriptor.check("descr", descr).destroy()


@entry(SPARSE)
def aclsparseSetMatType(descr: Any, type: int) -> None:
    """Sets the matrix type. The operators take only general matrices.

    Args:
        descr: from `aclsparseCreateMatDescr`.
        type: ACL_SPARSE_MATRIX_TYPE_GENERAL, or the same ending in SYMMETRIC, HERMITIAN or TRIANGULAR.
    """
    descriptor = MatrixDescriptor.check("descr", descr)
    descriptor.matrix_type = constant("type", type, MatrixType)


@entry(SPARSE)
def aclsparseGetMatType(descr: Any, out: Any) -> None:
    """Gives the matrix type.

    Args:
        descr: from `aclsparseCreateMatDescr`.
        out: an `acl.Ref`, which gets the type.
    """
    descriptor = MatrixDescriptor.check("descr", descr)
    output("out", out, ctypes.c_int).value = descriptor.matrix_type


@entry(SPARSE)
def aclsparseSetMatIndexBase(descr: Any, base: int) -> None:
    """Sets the number that the matrix's row pointers and columns count from.

    Args:
        descr: from `aclsparseCreateMatDescr`.
        base: ACL_SPARSE_INDEX_BASE_ZERO or ACL_SPARSE_INDEX_BASE_ONE.
    """
    descriptor = MatrixDescriptor.check("descr", descr)
    descriptor.base = constant("base", base, IndexBase)


@entry(SPARSE)
def aclsparseGetMatIndexBase(descr: Any, out: Any) -> None:
    """Gives the index base.

    Args:
        descr: from `aclsparseCreateMatDescr`.
        out: an `acl.Ref`, which gets the base.
    """
    descriptor = MatrixDescriptor.check("descr", descr)
    output("out", out, ctypes.c_int).value = descriptor.base
