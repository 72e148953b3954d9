"""What a call costs in Python, with nothing sent to the device, beside `numpy.sum` of 8 elements."""

from __future__ import annotations

import contextlib
import time
import timeit
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

import acl_cupy

from . import dots, kl, matrices, operands, sparse
from .machine import Machine
from .method import Job, recording_failure
from .results import OURS, PYTHON_TIME, YARDSTICK, Row

_SAMPLES, _CALLS_PER_SAMPLE = 51, 20
# By level and name. A name with a comma is a variant of the plain call, which is named before the comma.
Calls = dict[tuple[str, str], Callable[[], Job]]


def _job(function: Callable[..., object], *arguments: Any, **options: Any) -> Job:
    return Job(partial(function, *arguments, **options), None)


def _sums(machine: Machine) -> Calls:
    a, b = (matrices.generate("uniform", 1000, seed) for seed in (1, 2))
    total, factors = sparse.Sum(machine, a, b), (np.float32(2), np.float32(-3))

    def whole(hold: Callable[..., Any], *factors: Any) -> Job:
        return _job(acl_cupy.csrgeam2, hold(machine, a), hold(machine, b), *factors)

    def planned(hold: Callable[..., Any], values: Callable[[np.ndarray], Any], *factors: Any) -> Job:
        plan = acl_cupy.plan_csrgeam2(hold(machine, a), hold(machine, b))
        return _job(plan, values(a.data), values(b.data), *factors, out=values((a + b).data))

    return {
        ("buffers", "csrgeam2 Nnz"): lambda: total.on_buffers(partial(total.ours, computes=False)),
        ("buffers", "csrgeam2 Compute"): lambda: total.on_buffers(partial(total.ours, counts=False)),
        ("call", "csrgeam2"): partial(whole, operands.matrix),
        ("call", "csrgeam2, int64"): partial(whole, partial(operands.matrix, index=np.int64)),
        ("call", "csrgeam2, NumPy scalars"): partial(whole, operands.matrix, *factors),
        ("call", "csrgeam2, PyTorch"): partial(whole, operands.csr_tensor),
        ("plan", "csrgeam2"): partial(planned, operands.matrix, machine.arrays.asarray),
        ("plan", "csrgeam2, NumPy scalars"): partial(planned, operands.matrix, machine.arrays.asarray, *factors),
        ("plan", "csrgeam2, PyTorch"): partial(planned, operands.csr_tensor, partial(operands.tensor, machine)),
    }


def _transposes(machine: Machine) -> Calls:
    a = matrices.generate("uniform", 1000, seed=1)
    transpose = sparse.Transpose(machine, a)

    def planned(hold: Callable[..., Any], values: Callable[[np.ndarray], Any]) -> Job:
        return _job(acl_cupy.plan_csr2csc(hold(machine, a)), values(a.data), out=values(a.data.copy()))

    return {
        ("buffers", "csr2csc"): lambda: transpose.on_buffers(transpose.ours),
        ("call", "csr2csc"): lambda: _job(acl_cupy.csr2csc, operands.matrix(machine, a)),
        ("call", "csr2csc, int64"): lambda: _job(acl_cupy.csr2csc, operands.matrix(machine, a, np.int64)),
        ("call", "csr2csc, PyTorch"): lambda: _job(acl_cupy.csr2csc, operands.csr_tensor(machine, a)),
        ("plan", "csr2csc"): partial(planned, operands.matrix, machine.arrays.asarray),
        ("plan", "csr2csc, PyTorch"): partial(planned, operands.csr_tensor, partial(operands.tensor, machine)),
    }


def _dots(machine: Machine, kind: str) -> Calls:
    dot = dots.Dot(machine, kind, 4096)
    name, function = dot.kind.function, getattr(acl_cupy, dot.kind.function)
    return {
        ("buffers", name): lambda: dot.on_buffers(dot.ours),
        ("call", name): lambda: _job(function, *dot.arrays),
        ("call", f"{name}, PyTorch"): lambda: _job(function, *(operands.tensor(machine, v) for v in dot.vectors)),
    }


def _losses(machine: Machine) -> Calls:
    loss, logits = (kl.Divergence(machine, name, (4, 257), "fp32") for name in ("kl_div", "from logits"))
    plain, from_logits = kl.our_loss(loss.loss), kl.our_loss(logits.loss)
    at_two = partial(from_logits, temperature=np.float32(2))
    return {
        ("buffers", "kl_div"): loss.on_buffers,
        ("call", "kl_div"): lambda: _job(plain, *loss.arrays),
        ("call", "kl_div, PyTorch"): lambda: _job(plain, *loss.tensors),
        ("call", "kl_div_from_logits"): lambda: _job(from_logits, *logits.arrays),
        ("call", "kl_div_from_logits, NumPy scalars"): lambda: _job(at_two, *logits.arrays),
        ("call", "kl_div_from_logits, PyTorch"): lambda: _job(from_logits, *logits.tensors),
    }


GROUPS: dict[str, Callable[[Machine], Calls]] = {
    "csrgeam2": _sums,
    "csr2csc": _transposes,
    "dot": lambda machine: _dots(machine, "sdot") | _dots(machine, "cdotc"),
    "kl_div": _losses,
}


def measure(machine: Machine, group: str) -> list[Row]:
    """A busy processor changes its pace, so each sample is taken as a multiple of the yardstick's just before it."""
    rows, muted = [], []
    for (level, name), prepare in GROUPS[group](machine).items():
        rows.append(row := Row(PYTHON_TIME, level, name, OURS))
        with recording_failure(row):
            muted.append((row, MutedCall(machine, prepare()), list[float]()))
    yardstick, units = partial(np.sum, np.ones(8)), []
    for _ in range(_SAMPLES):
        for row, call, multiples in muted:
            with recording_failure(row), call.device_left_out():
                units.append(_seconds(yardstick))
                multiples.append(_seconds(call.job.run) / units[-1])
    for row, _, multiples in muted:
        if row.status == "ok":
            rows.append(unit := replace(row, contender=YARDSTICK))
            unit.set_times(units)
            row.set_times([multiple * unit.seconds for multiple in multiples])
    return rows


def _seconds(call: Callable[[], object]) -> float:
    timer = timeit.Timer(call, timer=time.thread_time)
    timer.timeit(_CALLS_PER_SAMPLE // 4)  # the processor's caches hold the previous turn's code
    return timer.timeit(_CALLS_PER_SAMPLE) / _CALLS_PER_SAMPLE


def _nothing(*_: object, **__: object) -> None:
    pass


class MutedCall:
    """A call that has run for real, to note its kernels and what it read back."""

    def __init__(self, machine: Machine, job: Job) -> None:
        self.machine, self.job = machine, job
        self._kernels: set[Any] = set()
        self._answers: dict[object, np.ndarray] = {}
        stream_type = type(machine.stream)
        launch, read_later = stream_type.launch, stream_type.read_later

        def noting_launch(stream: Any, kernel: Any, /, *arguments: Any, **named: Any) -> None:
            self._kernels.add(kernel)
            launch(stream, kernel, *arguments, **named)

        def noting_read(stream: Any, address: int, shape: Any, dtype: Any) -> Callable[[], np.ndarray]:
            collect = read_later(stream, address, shape, dtype)
            stream.synchronize()
            answer = self._answers[shape, dtype] = collect()
            return lambda: answer

        with mock.patch.multiple(stream_type, launch=noting_launch, read_later=noting_read):
            job.run()
            job.run()  # a first call may take another route
        machine.stream.synchronize()

    @contextlib.contextmanager
    def device_left_out(self) -> Iterator[None]:
        """Launches, copies and waits do nothing, and reads repeat their answers."""
        is_cuda, ordinal = self.machine.is_cuda, self.machine.stream.ordinal
        names = ["fill", "copy", "synchronize"] + ([] if is_cuda else ["launch"])
        silenced: dict[str, Any] = dict.fromkeys(names, _nothing)
        silenced["read"] = lambda _stream, _address, shape, dtype: self._answers[shape, dtype]
        silenced["read_later"] = lambda _stream, _address, shape, dtype: lambda: self._answers[shape, dtype]
        with contextlib.ExitStack() as patches:
            patches.enter_context(mock.patch.multiple(type(self.machine.stream), **silenced))
            for kernel in self._kernels if is_cuda else ():  # only the RawKernel goes: packing its arguments counts
                loaded = (_nothing, *kernel.loaded[ordinal][1:])
                patches.enter_context(mock.patch.dict(kernel.loaded, {ordinal: loaded}))
            yield
