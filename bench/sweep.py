"""Times each tuning choice that a record declares worth timing, on the inputs whose plans read that record."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from statistics import fmean, geometric_mean
from typing import NamedTuple
from unittest import mock

from acl_cupy._core.device import Card
from acl_cupy._core.tuning import Tuning

from .cases.suite import Workload
from .method.machine import Machine
from .method.measuring import Case, Job, check, recording_failure, time_in_turns
from .reports.report import Table, figure
from .reports.targets import Reading, ratio
from .results import OURS, Row

SECONDS = 480.0  # which leaves a compilation that has begun the time to end within ten minutes
_FIRST_ROUND_SHARE = 0.75
Proposal = Callable[[Tuning], list[Tuning]]  # what to try in place of the record in force


class Trial(NamedTuple):
    input: str
    speed: Reading  # over that of the record in force


def swept_fields(kind: type[Tuning]) -> dict[str, tuple[int, ...]]:
    return {field.name: field.metadata["sweep"] for field in dataclasses.fields(kind) if field.metadata["sweep"]}


def single_changes(record: Tuning) -> list[Tuning]:
    choices = ((name, value) for name, values in swept_fields(type(record)).items() for value in values)
    return [dataclasses.replace(record, **{name: value}) for name, value in choices if value != getattr(record, name)]


def records_read(machine: Machine, case: Case) -> list[type[Tuning]]:
    """A card that no plan has been made for makes every planner run, and ask for its records."""
    read: dict[type[Tuning], None] = {}
    look_up = vars(Tuning)["on"].__func__

    def noting(kind: type[Tuning], card: Card) -> Tuning:
        read[kind] = None
        return look_up(kind, card)

    new_card = dataclasses.replace(machine.stream.card)
    with mock.patch.object(Tuning, "on", classmethod(noting)), machine.device.tuned_as(new_card):
        case.contenders[OURS]().run()
    return list(read)


class Sweep:
    def __init__(self, machine: Machine, samples: int) -> None:
        self.machine, self.samples, self.card = machine, samples, machine.stream.card
        self.trials: dict[Tuning, list[Trial]] = defaultdict(list)
        self.faults: list[str] = []
        self.is_complete = False
        self._refused: set[Tuning] = set()
        self._cards: dict[Tuning | None, Card] = {None: self.card}  # kept, since a card is the key of its plans

    def run(self, workloads: list[Workload], progress: Callable[[list[Workload]], Iterable[Workload]]) -> None:
        """First one field at a time; then, where several of a record's fields gained, all of those together."""
        started = time.monotonic()
        with contextlib.suppress(KeyboardInterrupt):  # what has been timed is still reported
            covered = self._round(progress(workloads), single_changes, started + _FIRST_ROUND_SHARE * SECONDS)
            combined = [record for kind in self.kinds() if (record := self._combined(kind)) not in self.trials]
            combined = [record for record in combined if record != record.on(self.card)]

            def together(record: Tuning) -> list[Tuning]:
                return [other for other in combined if type(other) is type(record)]

            again = self._round(progress(covered), together, started + SECONDS) if combined else covered
            self.is_complete = len(again) == len(workloads)

    def _round(self, workloads: Iterable[Workload], propose: Proposal, deadline: float) -> list[Workload]:
        """The workloads that there was time for."""
        covered = []
        with contextlib.suppress(_OutOfTime):
            for workload in workloads:
                self.machine.collect_garbage()
                with self._noting_faults(workload.input):
                    for case in filter(lambda case: case.is_whole_call, workload.cases()):
                        self._try(
                            case, f"{case.operator} {case.name(workload.input)} ({case.level})", propose, deadline
                        )
                covered.append(workload)
        return covered

    def _try(self, case: Case, input: str, propose: Proposal, deadline: float) -> None:
        running: dict[Tuning | None, tuple[Row, Job]] = {}
        candidates: list[Tuning] = []
        with self._noting_faults(input):
            candidates = [new for kind in records_read(self.machine, case) for new in propose(kind.on(self.card))]
        for record in [None, *candidates] if candidates else ():
            if time.monotonic() > deadline:
                raise _OutOfTime
            with self._noting_faults(input, record) as row, self.machine.device.tuned_as(self._card_with(record)):
                job = case.contenders[OURS]()
                with self.machine.spoiling_new_memory():  # or else it would hold the last candidate's result
                    check(job, row, case.tolerance)
                if row.status == "ok":
                    running[record] = row, job

        def timer(record: Tuning | None, job: Job) -> Callable[[], float]:
            def seconds() -> float:
                with self.machine.device.tuned_as(self._card_with(record)):
                    return job.seconds(self.machine, from_idle=False)

            return seconds

        time_in_turns([(row, timer(record, job)) for record, (row, job) in running.items()], self.samples)
        timed = {record: row for record, (row, _) in running.items() if row.status == "ok"}
        for record, (row, _) in running.items():
            self._note_fault(row, record)
            if record and (speed := ratio(timed.get(None), timed.get(record))):
                self.trials[record].append(Trial(input, speed))

    def _card_with(self, record: Tuning | None) -> Card:
        return self._cards.setdefault(record, dataclasses.replace(self.card, tunings=(record,)))

    @contextlib.contextmanager
    def _noting_faults(self, input: str, record: Tuning | None = None) -> Iterator[Row]:
        with recording_failure(row := Row("", "", input, OURS)):
            yield row
        self._note_fault(row, record)

    def _note_fault(self, row: Row, record: Tuning | None) -> None:
        if row.is_fault:
            self.faults.append(f"{record or 'The tuning in force'} on {row.input}: {row.status.upper()}: {row.note}")
            self._refused |= {record} if record else set()

    def kinds(self) -> list[type[Tuning]]:
        return list(dict.fromkeys(map(type, self.trials)))

    def _gain(self, record: Tuning) -> float:
        """The mean logarithm of its speed, in which a difference within the noise counts as none."""
        most = max(len(trials) for other, trials in self.trials.items() if type(other) is type(record))
        if record in self._refused or len(self.trials[record]) < most:
            return -math.inf
        gains = ((math.log(speed.value), math.log1p(speed.noise)) for _, speed in self.trials[record])
        return fmean(gain if abs(gain) > noise else 0 for gain, noise in gains)

    def _gainers(self, kind: type[Tuning]) -> list[Tuning]:
        """The best comes last."""
        return sorted((new for new in self.trials if type(new) is kind and self._gain(new) > 0), key=self._gain)

    def _changes(self, record: Tuning) -> dict[str, int]:
        return dict(item for item in vars(record).items() if item not in vars(record.on(self.card)).items())

    def _combined(self, kind: type[Tuning]) -> Tuning:
        changes = {name: value for record in self._gainers(kind) for name, value in self._changes(record).items()}
        return dataclasses.replace(kind.on(self.card), **changes)

    def winners(self) -> dict[int, dict[str, dict[str, int]]]:
        """In the form of `MEASURED`. Each is a whole record that was checked and timed on all of its inputs."""
        best = ([kind.on(self.card), *self._gainers(kind)][-1] for kind in self.kinds())
        fields = {type(new).__name__: {name: getattr(new, name) for name in swept_fields(type(new))} for new in best}
        return {self.card.capability: fields}

    def table(self, caption: str) -> Table:
        rows = []
        for record in sorted(self.trials, key=lambda record: self.kinds().index(type(record))):
            trials = sorted(self.trials[record], key=lambda trial: trial.speed)
            speeds = [trial.speed.value for trial in trials]
            change = ", ".join(f"{name}={value}" for name, value in self._changes(record).items())
            figures = (f"{figure(speed)}x" for speed in (geometric_mean(speeds), speeds[-1], speeds[0]))
            rows.append([type(record).__name__, change, str(len(trials)), *figures, trials[0].input])
        notes = self.faults + ([] if self.is_complete else ["The sweep was stopped before its last input."])
        columns = ["record", "change", ">inputs", ">geometric mean", ">best", ">worst", "worst input"]
        return Table("Speed over the tuning in force", caption, columns, rows, notes)

    def source(self, is_measurement: bool) -> str:
        """The winners as Python, for acl_cupy/_core/tuning.py."""
        ((capability, records),) = self.winners().items()
        warning = [] if is_measurement else ["# A rehearsal, which is no measurement: do not copy these."]
        lines = (f"        {json.dumps(name)}: {json.dumps(fields)}," for name, fields in records.items())
        return "\n".join([*warning, "MEASURED = {", f"    {capability}: {{", *lines, "    },", "}"]) + "\n"


class _OutOfTime(BaseException):
    """Like an interrupt, it must pass through the handlers that turn a contender's error into a row."""
