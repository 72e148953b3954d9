"""How a case is measured: check each contender, warm it up, then time them all in turns."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from acl_cupy._support.text import one_line

from ..results import COPY, Row
from .machine import Machine, MissingError

# A peer's error is reported, not judged: it need only be computing the same thing.
_PEER_TOLERANCE = 0.1
_FEWEST_SAMPLES = 3
_SECONDS_PER_CONTENDER, _MOST_SECONDS_PER_CONTENDER = 0.5, 3
_MOST_COPIED = 1 << 30
_LONGEST_NOTE = 400


class Job(NamedTuple):
    """One contender, ready to run. Its buffers live as long as it does."""

    run: Callable[[], Any]
    error: Callable[[Any], float] | None  # against fp64, given what `run` returned
    workspace_bytes: int | None = None  # if the caller allocates it
    on_host: bool = False

    def seconds(self, machine: Machine, from_idle: bool) -> float:
        return machine.clock.seconds(self.run, self.on_host, from_idle)


Contenders = dict[str, Callable[[], Job]]


@dataclass
class Case:
    operator: str
    level: str  # "device": a graph's replay; "buffers": all preallocated; "call": the whole call; "plan": new values
    entries: int
    floor_bytes: int  # the inputs read once and the outputs written once
    result_bytes: int  # what a whole call has to allocate
    tolerance: float
    contenders: Contenders
    variant: str = ""  # how the input is held, if not in the usual way
    matrix_rows: int = 0

    def name(self, input: str) -> str:
        return f"{input}, {self.variant}" if self.variant else input

    @property
    def is_whole_call(self) -> bool:
        return self.level in ("call", "plan")


def measure_all(machine: Machine, blank: Row, make_cases: Callable[[], Iterator[Case]], samples: int) -> list[Row]:
    """The rows of one input's cases. If the input cannot be made, `blank` says why."""
    machine.collect_garbage()
    rows: list[Row] = []
    with recording_failure(blank):
        for case in make_cases():
            rows += measure(machine, case, case.name(blank.input), samples)
    return rows if blank.status == "ok" else [*rows, blank]


def measure(machine: Machine, case: Case, input: str, samples: int) -> list[Row]:
    machine.release_memory()
    blank = Row(case.operator, case.level, input, "", entries=case.entries, floor_bytes=case.floor_bytes)
    blank.matrix_rows = case.matrix_rows
    rows: list[Row] = []
    timers: list[tuple[Row, Callable[[], float]]] = []
    contenders: Contenders = {**case.contenders, COPY: partial(_copy, machine, case.floor_bytes)}
    for name, prepare in contenders.items():
        rows.append(row := replace(blank, contender=name))
        with recording_failure(row):
            job = prepare()
            check(job, row, case.tolerance if row.is_ours else _PEER_TOLERANCE)
            if row.status == "ok":
                _weigh(machine, case, job, row)
                from_idle = case.is_whole_call and name != COPY
                timers.append((row, partial(job.seconds, machine, from_idle)))
    time_in_turns(timers, samples)
    return rows


def time_in_turns(timers: list[tuple[Row, Callable[[], float]]], samples: int) -> None:
    """Gives each row its times, unless it has failed or fails now."""
    running = [(row, timer, list[float]()) for row, timer in timers]
    for turn in range(-1, samples):  # the first turn is a warm-up
        # Each turn starts with the next contender, so that none always runs after the same one's pause.
        first = turn % max(len(running), 1)
        for row, timer, times in running[first:] + running[:first]:
            if row.status == "ok" and not _has_had_its_share(times):
                with recording_failure(row):
                    seconds = timer()
                    if turn >= 0:
                        times.append(seconds)
    for row, _, times in running:
        if row.status == "ok":
            row.set_times(times)


def _has_had_its_share(times: list[float]) -> bool:
    return sum(times) >= (_SECONDS_PER_CONTENDER if len(times) >= _FEWEST_SAMPLES else _MOST_SECONDS_PER_CONTENDER)


@contextlib.contextmanager
def recording_failure(row: Row) -> Iterator[None]:
    try:
        yield
    except MissingError as error:
        row.status, row.note = "missing", one_line(error)[:_LONGEST_NOTE]
    except Exception as error:  # whatever one contender does, the rest go on
        row.status, row.note = "failed", f"{type(error).__name__}: {one_line(error)}"[:_LONGEST_NOTE]


def check(job: Job, row: Row, tolerance: float) -> None:
    """Checks the second call too, since the timed ones find their buffers used."""
    if job.error is None:
        return
    error = max(job.error(job.run()) for _ in range(1 if job.on_host else 2))
    row.error = error if math.isfinite(error) else None
    if not error <= tolerance:
        row.status = "wrong"
        row.note = "its indices, shape or NaNs differ" if row.error is None else f"its error is over {tolerance:.2g}"


def _weigh(machine: Machine, case: Case, job: Job, row: Row) -> None:
    row.workspace_bytes = job.workspace_bytes
    if case.is_whole_call and job.workspace_bytes is None and job.error and not job.on_host:
        row.peak_bytes = machine.peak_bytes(job.run)
        if row.peak_bytes is not None:
            row.workspace_bytes = max(row.peak_bytes - case.result_bytes, 0)


def _copy(machine: Machine, floor_bytes: int) -> Job:
    """Reads half of the floor's bytes and writes the other half."""
    pieces = max(math.ceil(floor_bytes / 2 / _MOST_COPIED), 1)
    size = max(floor_bytes // 2 // pieces // 16 * 16, 16)
    source, destination = (machine.device.allocate(size, machine.stream.ordinal) for _ in range(2))
    machine.stream.fill(source.address, 1, size)

    def run() -> None:
        for _ in range(pieces):
            machine.stream.copy(destination.address, source.address, size)

    return Job(run, None)
