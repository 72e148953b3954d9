"""What a call costs in Python, with nothing sent to the device, beside `numpy.sum` of 8 elements."""

from __future__ import annotations

import contextlib
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

import acl_cupy

from . import dots, kl, matrices, sparse
from .machine import Machine
from .method import Job, recording_failure
from .results import OURS, PYTHON_TIME, YARDSTICK, Row

_SAMPLES, _CALLS_A_SAMPLE = 51, 50


def _jobs(machine: Machine) -> dict[tuple[str, str], Callable[[], Job]]:
    """The timed cases' own calls, on small operands."""
    a, b = (matrices.generate("uniform", 1000, seed) for seed in (1, 2))
    total, transpose = sparse.Sum(machine, a, b), sparse.Transpose(machine, a)
    real, complex_ = dots.Dot(machine, "sdot", 4096), dots.Dot(machine, "cdotc", 4096)
    loss, logits = (kl.Divergence(machine, name, (4, 257), "fp32") for name in ("kl_div", "from logits"))
    return {
        ("buffers", "dot"): partial(real.on_buffers, real.ours),
        ("buffers", "vdot"): partial(complex_.on_buffers, complex_.ours),
        ("buffers", "csrgeam2 Nnz"): partial(total.on_buffers, partial(total.ours, computes=False)),
        ("buffers", "csrgeam2 Compute"): partial(total.on_buffers, partial(total.ours, counts=False)),
        ("buffers", "csr2csc"): partial(transpose.on_buffers, transpose.ours),
        ("buffers", "kl_div"): loss.on_buffers,
        ("call", "dot"): partial(real.whole_call, acl_cupy, "dot"),
        ("call", "vdot"): partial(complex_.whole_call, acl_cupy, "vdot"),
        ("call", "csrgeam2"): lambda: total.whole_call(acl_cupy.csrgeam2, *total.matrices),
        ("call", "csr2csc"): lambda: transpose.whole_call(acl_cupy.csr2csc, transpose.matrix),
        ("call", "kl_div"): loss.on_arrays,
        ("call", "kl_div_from_logits"): logits.on_arrays,
        ("plan", "csrgeam2"): total.planned,
        ("plan", "csr2csc"): transpose.planned,
    }


def measure(machine: Machine) -> list[Row]:
    rows = []
    for (level, name), prepare in _jobs(machine).items():
        rows.append(ours := Row(PYTHON_TIME, level, name, OURS))
        with recording_failure(ours):
            job = prepare()
            timers = [timeit.Timer(job.run), timeit.Timer(partial(np.sum, np.ones(8)))]
            with _device_left_out(machine, job.run):
                turns = [
                    [timer.timeit(_CALLS_A_SAMPLE) / _CALLS_A_SAMPLE for timer in timers] for _ in range(_SAMPLES + 1)
                ]
            rows.append(Row(PYTHON_TIME, level, name, YARDSTICK))
            for row, times in zip(rows[-2:], zip(*turns[1:], strict=True), strict=True):
                row.set_times(list(times))
    return rows


@contextlib.contextmanager
def _device_left_out(machine: Machine, call: Callable[[], object]) -> Iterator[None]:
    """Runs `call` once for real. After that its launches, copies and waits do nothing, and its reads repeat."""
    stream_type, ordinal = type(machine.stream), machine.stream.ordinal
    launch, read = stream_type.launch, stream_type.read
    launched: set[Any] = set()
    answers: dict[object, np.ndarray] = {}

    def noting_launch(stream: Any, kernel: Any, *arguments: Any, **named: Any) -> None:
        launched.add(kernel)
        launch(stream, kernel, *arguments, **named)

    def noting_read(stream: Any, address: int, shape: Any, dtype: Any) -> np.ndarray:
        answers[shape, dtype] = read(stream, address, shape, dtype)
        return answers[shape, dtype]

    def nothing(*_: object, **__: object) -> None:
        pass

    with mock.patch.multiple(stream_type, launch=noting_launch, read=noting_read):
        call()
    machine.stream.synchronize()
    with contextlib.ExitStack() as patches:
        names = ["fill", "copy", "synchronize"] + ([] if machine.is_cuda else ["launch"])
        silenced: dict[str, Any] = dict.fromkeys(names, nothing)
        silenced["read"] = lambda _stream, _address, shape, dtype: answers[shape, dtype]
        patches.enter_context(mock.patch.multiple(stream_type, **silenced))
        for kernel in launched if machine.is_cuda else ():  # only the RawKernel goes: packing its arguments counts
            patches.enter_context(mock.patch.dict(kernel.loaded, {ordinal: (nothing, *kernel.loaded[ordinal][1:])}))
        yield
