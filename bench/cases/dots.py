"""The cases of the dot products."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

import acl_cupy
from acl_cupy import acl
from acl_cupy._support.references import relative_error, widened

from ..method.buffers import Buffer, ok
from ..method.graphs import blas_handle, capturing_stream, preallocated_levels, replayed
from ..method.machine import Machine
from ..method.measuring import Case, Contenders, Job
from ..results import OURS
from . import vendor
from .operands import to_host

_TOLERANCE = 1e-5
_CHUNK = 1 << 22  # elements widened at a time for the reference


class Kind(NamedTuple):
    dtype: type
    function: str  # in NumPy and in this library
    cupy_function: str


KINDS = {
    "sdot": Kind(np.float32, "dot", "dot"),
    "cdotu": Kind(np.complex64, "dot", "dotu"),
    "cdotc": Kind(np.complex64, "vdot", "dotc"),
}


class Dot:
    """Two zero-mean vectors of `nbytes` each: their products cancel, which shows how wide the sum is."""

    def __init__(self, machine: Machine, name: str, nbytes: int) -> None:
        self.machine, self.name, self.kind = machine, name, KINDS[name]
        floats = np.random.default_rng(1).standard_normal((2, nbytes // 4), np.float32)
        self.vectors: np.ndarray = floats.view(self.kind.dtype)
        chunks = np.array_split(self.vectors, self.vectors.shape[1] // _CHUNK + 1, axis=1)
        self.expected = sum(getattr(np, self.kind.function)(*widened(chunk)) for chunk in chunks)

    @cached_property
    def buffers(self) -> tuple[Buffer, Buffer]:
        return Buffer.holding(self.machine, self.vectors[0]), Buffer.holding(self.machine, self.vectors[1])

    @cached_property
    def arrays(self) -> list[Any]:
        return [self.machine.arrays.asarray(vector) for vector in self.vectors]

    def ours(self, result: Buffer, captured: bool = False) -> Callable[[], object]:
        x, y = self.buffers
        if self.name == "sdot":
            blas = blas_handle(self.machine, captured)
            return lambda: ok(acl.aclblasSdot(blas, x.size, x.address, 1, y.address, 1, result.address))
        function = acl.aclblasCdotc if self.name == "cdotc" else acl.aclblasCdotu
        stream = capturing_stream(self.machine) if captured else None
        return lambda: ok(function(x.address, y.address, result.address, x.size, stream))

    def cublas(self, result: Buffer, captured: bool = False) -> Callable[[], object]:
        return vendor.dot(self.machine, self.name, *self.buffers, result, captured)

    def on_buffers(self, prepare: Callable[[Buffer, bool], Callable[[], object]], captured: bool = False) -> Job:
        result = Buffer(self.machine, 1, self.kind.dtype)
        job = Job(prepare(result, captured), lambda _: relative_error(result.get()[0], self.expected))
        return replayed(self.machine, job, result) if captured else job

    def whole_call(self, library: Any, name: str, on_host: bool = False) -> Job:
        run = partial(getattr(library, name), *(self.vectors if on_host else self.arrays))
        return Job(run, lambda result: relative_error(to_host(result), self.expected), on_host=on_host)

    def cases(self) -> Iterator[Case]:
        preallocated = {OURS: self.ours, "cuBLAS": self.cublas}
        calls: Contenders = {
            OURS: partial(self.whole_call, acl_cupy, self.kind.function),
            "cuBLAS": lambda: self.whole_call(self.machine.require_cuda("cupy.cublas"), self.kind.cupy_function),
            "NumPy": partial(self.whole_call, np, self.kind.function, on_host=True),
        }
        sizes = self.vectors.shape[1], self.vectors.nbytes, self.vectors.itemsize
        for level, captured in preallocated_levels(self.machine):
            jobs: Contenders = {name: partial(self.on_buffers, call, captured) for name, call in preallocated.items()}
            yield Case("dot", level, *sizes, _TOLERANCE, jobs)
        yield Case("dot", "call", *sizes, _TOLERANCE, calls)
