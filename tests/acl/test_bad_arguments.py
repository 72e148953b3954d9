"""Each bad argument of the table gets its status and its name in the message, writes nothing, and does no harm."""

import inspect
import re

import pytest

from acl_cupy import acl

from .session import ok, refused
from .table import TABLE

STATUSES = {
    "aclsparse": {
        "invalid": acl.ACL_SPARSE_STATUS_INVALID_VALUE,
        "null": acl.ACL_SPARSE_STATUS_INVALID_VALUE,
        "no handle": acl.ACL_SPARSE_STATUS_NOT_INITIALIZED,
        "finalized": acl.ACL_SPARSE_STATUS_NOT_INITIALIZED,
        "value type": acl.ACL_SPARSE_STATUS_NOT_SUPPORTED,
        "matrix type": acl.ACL_SPARSE_STATUS_MATRIX_TYPE_NOT_SUPPORTED,
    },
    "aclblas": {
        "invalid": acl.ACLBLAS_STATUS_INVALID_VALUE,
        "null": acl.ACLBLAS_STATUS_INVALID_VALUE,
        "no handle": acl.ACLBLAS_STATUS_NOT_INITIALIZED,
        "finalized": acl.ACLBLAS_STATUS_NOT_INITIALIZED,
    },
    "aclCreateTensor": {"invalid": None, "null": None, "finalized": None},
    ("aclnn", "aclDestroyTensor"): {
        "invalid": acl.ACLNN_ERR_PARAM_INVALID,
        "null": acl.ACLNN_ERR_PARAM_NULLPTR,
        "finalized": acl.ACLNN_ERR_RUNTIME_ERROR,
    },
    "acl": {
        "invalid": acl.ACL_ERROR_INVALID_PARAM,
        "null": acl.ACL_ERROR_INVALID_PARAM,
        "no device": acl.ACL_ERROR_INVALID_DEVICE,
        "finalized": acl.ACL_ERROR_UNINITIALIZE,
    },
}
each_row = pytest.mark.parametrize(("call", "make"), TABLE, ids=[call.__name__ for call, _ in TABLE])


def status_of(call, kind):
    return next(statuses[kind] for prefix, statuses in STATUSES.items() if call.__name__.startswith(prefix))


class Trial:
    def __init__(self, call, arguments):
        self.call, self.arguments = call, dict(zip(inspect.signature(call).parameters, arguments, strict=True))
        self.good = {name: argument.good for name, argument in self.arguments.items()}
        self.before = self.states()

    def states(self):
        return [argument.state() for argument in self.arguments.values()]

    def refuses(self, name, fault):
        status, message = self.call(**self.good | {name: fault.value}), acl.aclGetRecentErrMsg()
        assert status is status_of(self.call, fault.status), (name, type(fault.value), message)
        assert re.fullmatch(rf"{self.call.__name__}: (?=.*\b{name}\b).* must .*, but .*\.", message), (name, message)

    def still_works(self):
        assert self.states() == self.before
        result = self.call(**self.good)
        assert result is not None if self.call is acl.aclCreateTensor else result == 0, acl.aclGetRecentErrMsg()
        if self.call in (acl.aclrtMalloc, acl.aclrtMallocHost, acl.aclrtCreateStream):
            release = {acl.aclrtMalloc: acl.aclrtFree, acl.aclrtMallocHost: acl.aclrtFreeHost}
            ok(release.get(self.call, acl.aclrtDestroyStream)(self.good["out"].value))


@pytest.mark.portable
def test_the_table_has_every_call():
    calls = {getattr(acl, name) for name in acl.__all__ if name.startswith("acl")}
    assert calls - {call for call, _ in TABLE} == {acl.aclGetRecentErrMsg}


@each_row
def test_bad_argument(session, call, make):
    trial = Trial(call, make(session))
    for name, argument in trial.arguments.items():
        others = [other for other in trial.arguments.values() if other is not argument]
        for fault in argument.faults(session, others):
            trial.refuses(name, fault)
    refused(call(*trial.good.values(), 0), status_of(call, "invalid"), call.__name__, "too many")
    trial.still_works()


@each_row
def test_argument_of_another_device(two_devices, session, call, make):
    trial = Trial(call, make(session))
    for name, argument in trial.arguments.items():
        for fault in argument.faults_of_another_device(session):
            trial.refuses(name, fault)
            assert "device 1" in acl.aclGetRecentErrMsg()
    trial.still_works()


@each_row
def test_use_after_finalize(session, call, make):
    trial = Trial(call, make(session))
    ok(acl.aclFinalize())
    if call is not acl.aclInit:
        refused(call(**trial.good), status_of(call, "finalized"), call.__name__, "aclFinalize")
        ok(acl.aclInit(None))
    else:
        ok(call(**trial.good))
    trial.still_works()
