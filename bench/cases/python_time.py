"""What a call costs the calling thread, CuPy's work and the launches included, beside `numpy.sum` of 8 elements."""

from __future__ import annotations

import time
import timeit
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

import acl_cupy

from ..method.machine import Machine
from ..method.measuring import Job, recording_failure
from ..results import OURS, PYTHON_TIME, YARDSTICK, Row
from . import dots, kl, matrices, operands, sparse

_CALLS_PER_SAMPLE = 20  # few enough that their launches never fill the driver's queue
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


def measure(machine: Machine, group: str, samples: int) -> list[Row]:
    """A busy processor changes its pace, so each sample is taken as a multiple of the yardstick's just before it."""
    rows, timed = [], []
    for (level, name), prepare in GROUPS[group](machine).items():
        rows.append(row := Row(PYTHON_TIME, level, name, OURS))
        with recording_failure(row):
            timed.append((row, prepare(), list[float]()))
    yardstick, units = partial(np.sum, np.ones(8)), []
    for _ in range(samples):
        for row, job, multiples in timed:
            if row.status == "ok":
                with recording_failure(row):
                    units.append(host_seconds(machine, yardstick))
                    multiples.append(host_seconds(machine, job.run) / units[-1])
    for row, _, multiples in timed:
        if row.status == "ok":
            rows.append(unit := replace(row, contender=YARDSTICK))
            unit.set_times(units)
            row.set_times([multiple * unit.seconds for multiple in multiples])
    return rows


def host_seconds(machine: Machine, call: Callable[[], object]) -> float:
    """The thread's time for one call, which runs for real. CUDA spins while it waits, so waits are taken off."""
    stream_type, waited = type(machine.stream), 0.0
    synchronize = stream_type.synchronize

    def timed_wait(stream: Any) -> None:
        nonlocal waited
        started = time.thread_time()
        synchronize(stream)
        waited += time.thread_time() - started

    timer = timeit.Timer(call, timer=time.thread_time)
    with mock.patch.object(stream_type, "synchronize", timed_wait):
        timer.timeit(max(_CALLS_PER_SAMPLE // 4, 2))  # to compile, and to bring this call's code into the caches
        waited = 0
        seconds = timer.timeit(_CALLS_PER_SAMPLE) - waited
    machine.stream.synchronize()
    return seconds / _CALLS_PER_SAMPLE
