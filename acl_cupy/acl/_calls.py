"""The one place where a failure becomes a status and a message. Everything beneath it raises."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, Generic, ParamSpec, TypeVar

from .._core.device.selection import USE_SPAWN, inherited_gpus
from ._constants import BlasStatus, NnStatus, SparseStatus, Status

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Refusal(Exception):
    """A bad argument. Without a `status` of its own, it gets the family's for an invalid value."""

    def __init__(self, name: str, expected: str, arrived: str, status: Enum | None = None) -> None:
        super().__init__(f"{name} must {expected}, but {arrived}")
        self.status = status


class NullRefusal(Refusal):
    def __init__(self, name: str, status: Enum | None = None) -> None:
        super().__init__(name, "not be null", "is", status)


def describe(value: object) -> str:
    """What arrived, in a few words. It never reads an array, which could wait for the device."""
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, int) and value.bit_length() > 128:
        return f"an integer of {value.bit_length()} bits"
    if value is None or type(value) in (int, float, bool, complex):
        return repr(value)
    kind = type(value)
    return getattr(kind, "description", None) or f"of type {kind.__module__}.{kind.__name__}".replace("builtins.", "")


@dataclass(frozen=True)
class Statuses(Generic[_Result]):
    """What the calls of one family return."""

    success: _Result
    invalid: _Result
    null: _Result
    finalized: _Result
    out_of_memory: _Result
    failed: _Result

    def explained(self) -> str:
        """The end of each call's docstring."""
        causes = {
            "invalid": "a bad argument",
            "null": "a null argument",
            "finalized": "a call after `aclFinalize`",
            "out_of_memory": "too little memory",
            "failed": "a failure of the device",
        }
        meanings: dict[Any, list[str]] = {self.success: ["success"]}
        for field, cause in causes.items():
            meanings.setdefault(getattr(self, field), []).append(cause)
        lines = "".join(f"\n    {status.name} for {', or '.join(texts)}." for status, texts in meanings.items())
        return f"Returns:\n    A status. Nothing is raised; `aclGetRecentErrMsg()` says why a call failed.{lines}"


RUNTIME = Statuses(
    success=Status.ACL_SUCCESS,
    invalid=Status.ACL_ERROR_INVALID_PARAM,
    null=Status.ACL_ERROR_INVALID_PARAM,
    finalized=Status.ACL_ERROR_UNINITIALIZE,
    out_of_memory=Status.ACL_ERROR_BAD_ALLOC,
    failed=Status.ACL_ERROR_RT_FAILURE,
)
SPARSE = Statuses(
    success=SparseStatus.ACL_SPARSE_STATUS_SUCCESS,
    invalid=SparseStatus.ACL_SPARSE_STATUS_INVALID_VALUE,
    null=SparseStatus.ACL_SPARSE_STATUS_INVALID_VALUE,
    finalized=SparseStatus.ACL_SPARSE_STATUS_NOT_INITIALIZED,
    out_of_memory=SparseStatus.ACL_SPARSE_STATUS_ALLOC_FAILED,
    failed=SparseStatus.ACL_SPARSE_STATUS_EXECUTION_FAILED,
)
BLAS = Statuses(
    success=BlasStatus.ACLBLAS_STATUS_SUCCESS,
    invalid=BlasStatus.ACLBLAS_STATUS_INVALID_VALUE,
    null=BlasStatus.ACLBLAS_STATUS_INVALID_VALUE,
    finalized=BlasStatus.ACLBLAS_STATUS_NOT_INITIALIZED,
    out_of_memory=BlasStatus.ACLBLAS_STATUS_ALLOC_FAILED,
    failed=BlasStatus.ACLBLAS_STATUS_EXECUTION_FAILED,
)
NN = Statuses(
    success=NnStatus.ACLNN_SUCCESS,
    invalid=NnStatus.ACLNN_ERR_PARAM_INVALID,
    null=NnStatus.ACLNN_ERR_PARAM_NULLPTR,
    finalized=NnStatus.ACLNN_ERR_RUNTIME_ERROR,
    out_of_memory=NnStatus.ACLNN_ERR_RUNTIME_ERROR,
    failed=NnStatus.ACLNN_ERR_RUNTIME_ERROR,
)
CONSTRUCTOR: Statuses[Any] = Statuses(None, None, None, None, None, None)  # returns its object, or None

_finalized = False
_recent = threading.local()


def set_finalized(finalized: bool) -> None:
    global _finalized
    _finalized = finalized


def aclGetRecentErrMsg() -> str:
    """The calling thread's last failure, as a sentence; empty if it has had none. Success does not clear it."""
    return getattr(_recent, "message", "")


def entry(
    family: Statuses[_Result], *, starts_library: bool = False
) -> Callable[[Callable[_Arguments, _Result | None]], Callable[_Arguments, _Result]]:
    """Makes a function that raises into a call that returns a status of `family`."""

    def decorate(function: Callable[_Arguments, _Result | None]) -> Callable[_Arguments, _Result]:
        success = family.success

        def fail(status: _Result, reason: object) -> _Result:
            _recent.message = f"{function.__name__}: {str(reason).rstrip('.')}."
            return status

        @functools.wraps(function)
        def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
            if _finalized and not starts_library:
                return fail(family.finalized, "aclFinalize has been called, so aclInit must come first")
            if inherited_gpus:  # the parent's handles must not reach the driver, which need not refuse them
                return fail(family.failed, USE_SPAWN)
            try:
                return function(*arguments, **keywords) or success
            except Refusal as refusal:
                usual = family.null if isinstance(refusal, NullRefusal) else family.invalid
                return fail(refusal.status or usual, refusal)  # type: ignore[arg-type]
            except MemoryError as error:
                return fail(family.out_of_memory, f"out of memory: {error}")
            except Exception as error:
                try:
                    inspect.signature(function).bind(*arguments, **keywords)
                except TypeError as mismatch:
                    return fail(family.invalid, mismatch)
                return fail(family.failed, f"{type(error).__name__}: {error}")

        if success is not None:
            function.__annotations__["return"] = "int"  # what help() shows
            call.__doc__ = f"{inspect.getdoc(function)}\n\n{family.explained()}"
        return call

    return decorate
