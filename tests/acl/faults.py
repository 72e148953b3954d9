"""Kinds of argument. Each has a good value, and knows the bad ones that its place can be given."""

import contextlib
import ctypes
from typing import NamedTuple

import numpy as np

from acl_cupy import acl

from .session import JUNK, got, ok, read, view

NOT_NUMBERS = ["3", 1.5, [1], object(), np.ones(2)]
NOT_POINTERS = ["3", 1.5, [1], object(), True, -8, 2**64, 10**5000]


class Fault(NamedTuple):
    value: object
    status: str = "invalid"  # a key of the family's statuses


NULL = Fault(None, "null")


@contextlib.contextmanager
def on_second_device():
    ok(acl.aclrtSetDevice(1))
    try:
        yield
    finally:
        ok(acl.aclrtSetDevice(0))


def freed(session, nbytes):
    pointer = session.malloc(nbytes)
    ok(acl.aclrtFree(pointer))
    return pointer


class Argument:
    """`faults` may use the call's other arguments. `state` is what a refused call must leave as it was."""

    def __init__(self, good, *bad):
        self.good, self.bad = good, bad

    def faults(self, session, others):
        yield from (value if isinstance(value, Fault) else Fault(value) for value in self.bad)

    def faults_of_another_device(self, session):
        return ()

    def state(self):
        return None


def integer(good, low, high, *bad):
    return Argument(good, None, True, *NOT_NUMBERS, low - 1, high + 1, 10**5000, *bad)


def count(good, *bad):
    return integer(good, 0, 2**31 - 1, *bad)


def size(good, *bad):
    return integer(good, 0, 2**64 - 1, *bad)


def constant(good, *bad):
    return Argument(good, None, False, *NOT_NUMBERS, -1, 99, 2**40, acl.ACL_SUCCESS, *bad)


def dimensions(good, *bad):
    return Argument(good, 4, "42", object(), good[:-1], [1.5] * len(good), [2**63] * len(good), *bad)


class Out(Argument):
    def __init__(self):
        self.good = acl.Ref("untouched")

    def faults(self, session, others):
        yield NULL
        wrong = [*NOT_POINTERS, 7, bytes(8), ctypes.c_short(), np.zeros(0, "i8"), np.zeros(1, "c8"), session.junk(8)]
        yield from map(Fault, wrong)

    def state(self):
        return self.good.value


class HostFloat(Argument):
    def faults(self, session, others):
        yield NULL
        wrong = ["3", 1j, [1.0], True, 1e39, 10**5000, acl.Ref(), np.ones(1, "i8"), np.ones(0, "f4")]
        yield from map(Fault, [*wrong, session.junk(4), freed(session, 4)])


class Host(Argument):
    def __init__(self, nbytes, written=False):
        self.good, self.written = np.full(nbytes, JUNK, "u1"), written

    def faults(self, session, others):
        nbytes = self.good.nbytes
        pinned = session.malloc_host(nbytes)
        ok(acl.aclrtFreeHost(pinned))
        wrong = [*NOT_POINTERS, pinned, session.junk(nbytes), self.good[1:], np.zeros(2 * nbytes, "u1")[::2]]
        yield NULL
        wrong += [np.array([None] * nbytes), ctypes.pointer(ctypes.c_int()), np.uint64(4096)]
        yield from map(Fault, [*wrong, *[bytes(nbytes)] * self.written])

    def state(self):
        return self.good.tobytes()


class Device(Argument):
    """Memory of which the call needs `needed` bytes, by default all."""

    def __init__(self, session, host, *, written=False, nullable=False, alignment=4, needed=None, paired=True):
        self.good, self.nbytes = session.upload(host), host.nbytes
        self.needed = self.nbytes if needed is None else needed
        self.written, self.nullable, self.alignment, self.paired = written, nullable, alignment, paired

    def faults(self, session, others):
        yield from [] if self.nullable else [NULL, Fault(0, "null")]
        wrong = [*NOT_POINTERS, acl.Ref(self.good), np.zeros(self.nbytes, "u1"), 4096, freed(session, self.nbytes)]
        yield from map(Fault, wrong)
        yield from self.faults_of_host(session)
        if self.alignment > 1:
            yield Fault(session.malloc(self.nbytes + 8) + self.alignment // 2)
        if self.needed:
            yield Fault(session.malloc(self.needed - 1))
            yield Fault(session.malloc(self.needed) + self.alignment)
        if self.written:
            yield from (Fault(o.good) for o in others if isinstance(o, Device) and o.needed and o.nbytes >= self.needed)

    def faults_of_host(self, session):
        yield Fault(session.malloc_host(self.nbytes))

    def faults_of_another_device(self, session):
        with on_second_device():
            return [Fault(session.malloc(self.nbytes))] * self.paired

    def state(self):
        return read(self.good, self.nbytes, "u1").tobytes()


class DeviceOrPinned(Device):
    def faults_of_host(self, session):
        return ()


class Allocated(Argument):
    """The argument of a call that frees."""

    def __init__(self, session, on_host):
        mine, other = (session.malloc_host, session.malloc)[:: 1 if on_host else -1]
        self.good, gone = mine(16), mine(16)
        ok((acl.aclrtFreeHost if on_host else acl.aclrtFree)(gone))
        self.bad = [NULL, *NOT_POINTERS, np.zeros(4), self.good + 4, other(16), gone]


def _executor(session):
    one = session.tensor(np.ones(1, "f4"))
    return got(acl.aclnnKlDivGetWorkspaceSize, one, one, 0, False, session.tensor(np.ones(1, "f4")), acl.Ref())


OBJECTS = {
    "stream": (lambda session: session.new_stream(), acl.aclrtDestroyStream),
    "event": (lambda session: session.event(), acl.aclrtDestroyEvent),
    "sparse": (lambda _: got(acl.aclsparseCreate), acl.aclsparseDestroy),
    "blas": (lambda _: got(acl.aclblasCreate), acl.aclblasDestroy),
    "descriptor": (lambda session: session.descriptor(), acl.aclsparseDestroyMatDescr),
    "tensor": (lambda session: session.tensor(np.ones((2, 2), "f4")), acl.aclDestroyTensor),
    "executor": (_executor, lambda executor: acl.aclnnKlDiv(None, 0, executor, None)),
}


class Object(Argument):
    """A `paired` one must be on the device of the call's other arguments."""

    def __init__(self, kind, good, *bad, nullable=False, paired=False):
        super().__init__(good, *bad)
        self.kind, self.nullable, self.paired = kind, nullable, paired

    def faults(self, session, others):
        is_handle = self.kind in ("sparse", "blas")
        make, destroy = OBJECTS[self.kind]
        ok(destroy(dead := make(session)))
        foreign = [other(session) for kind, (other, _) in OBJECTS.items() if kind != self.kind]
        wrong = [*NOT_POINTERS, 4096, acl.Ref(self.good), dead, *foreign]
        yield from [] if self.nullable else [Fault(None, "no handle" if is_handle else "null")]
        yield from (Fault(value, "no handle" if is_handle else "invalid") for value in wrong)
        yield from super().faults(session, others)

    def faults_of_another_device(self, session):
        with on_second_device():
            return [Fault(OBJECTS[self.kind][0](session))] * self.paired


class Tensor(Object):
    """A 2 x 2 tensor of floats, whose data is watched."""

    def __init__(self, session, *bad, paired=True):
        self.data, gone = session.upload(np.ones(4, "f4")), session.malloc(16)
        unsupported = (acl.ACL_DOUBLE, acl.ACL_INT8, acl.ACL_INT32, acl.ACL_INT64)
        wrong = [view(self.data, (2, 2), data_type) for data_type in unsupported]
        wrong += [view(session.junk(16), (1,) * 7 + (2, 2)), view(session.junk(12), (3,)), view(gone, (2, 2))]
        ok(acl.aclrtFree(gone))
        super().__init__("tensor", view(self.data, (2, 2)), *wrong, *bad, paired=paired)

    def state(self):
        return read(self.data, 16, "u1").tobytes()
