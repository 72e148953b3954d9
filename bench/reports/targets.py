"""The project's speed and memory targets, judged on a run's rows."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from statistics import geometric_mean
from typing import NamedTuple

from ..cases import distillation, edges
from ..cases.matrices import FAMILIES, LOCAL_FAMILIES, REGULAR_FAMILIES
from ..results import COPY, OURS, PYTHON_TIME, YARDSTICK, Cases, Results, Row

_MANY_ENTRIES = 100_000
_LARGE_SIZE = 500_000  # parts the inputs of a million entries or rows, which lose some to repeats, from the smaller
_LARGE_VECTOR_BYTES = 16 << 20
_LEAST_NOISE = 0.03
_LOSS_PEERS = ("PyTorch", "torch.compile", "Liger-Kernel")
MET, MISSED, TOO_CLOSE = "met", "MISSED", "within noise"
NEEDS_GPU, NOT_MEASURED = "needs a GPU", "not measured"
_ON_FAMILIES = ("csrgeam2", "csr2csc")
_REGULAR, _SKEWED, _FILES = "regular", "skewed", "files"


class Reading(NamedTuple):
    value: float
    noise: float = 0  # as a share of the value


Selection = Callable[[Row], bool]
Figure = Callable[[Cases, Row], Reading | None]  # of one of this library's rows


class Spread(NamedTuple):
    """A figure over several inputs."""

    mean: float  # geometric
    worst: float
    worst_input: str
    best: float
    inputs: int


class Target(NamedTuple):
    name: str
    selects: Selection
    figure: Figure
    goal: float
    at_most: bool = False
    on_mean: bool = False  # otherwise every input has to reach the goal
    needs_gpu: bool = True
    uncaptured: Target | None = None  # the same at the `buffers` level

    @property
    def statement(self) -> str:
        return f"{'mean' if self.on_mean else 'each'} {'<=' if self.at_most else '>='} {self.goal:g}"

    def spread(self, results: Results, doubt: int = 0) -> Spread | None:
        """With a `doubt` of 1 each reading is made worse by its noise, and with -1 better."""
        cases, power = results.timed(), doubt if self.at_most else -doubt
        rows = (case[OURS] for case in cases.values() if OURS in case and self.selects(case[OURS]))
        readings = ((self.figure(cases, row), row) for row in rows)
        figures = [(reading.value * (1 + reading.noise) ** power, row) for reading, row in readings if reading]
        return _spread(figures, self.at_most) if figures else None

    def as_judged(self, results: Results) -> Target:
        """A peer that cannot be captured on one input moves all of them, so that a mean is of one level."""
        if not self.uncaptured or self._has_fault(results):
            return self
        here, there = self.spread(results), self.uncaptured.spread(results)
        return self.uncaptured if there and (not here or there.inputs > here.inputs) else self

    def _has_fault(self, results: Results) -> bool:
        return any(row.is_fault and self.selects(row) for row in results.rows)

    def _is_reached(self, spread: Spread) -> bool:
        figure = spread.mean if self.on_mean else spread.worst
        return figure <= self.goal if self.at_most else figure >= self.goal

    def verdict(self, results: Results) -> str:
        at_worst, at_best = self.spread(results, 1), self.spread(results, -1)
        if self.needs_gpu and not results.on_gpu:
            return NEEDS_GPU
        if self._has_fault(results):
            return f"{MISSED}: wrong or failed"
        if at_worst is None or at_best is None:
            return NOT_MEASURED
        return MET if self._is_reached(at_worst) else TOO_CLOSE if self._is_reached(at_best) else MISSED


def _spread(figures: list[tuple[float, Row]], lower_is_better: bool) -> Spread:
    figures.sort(key=lambda pair: pair[0], reverse=lower_is_better)
    values = [figure for figure, _ in figures]
    mean = geometric_mean(values) if all(values) else 0
    return Spread(mean, values[0], figures[0][1].input, values[-1], len(values))


def ratio(over: Row | None, under: Row | None) -> Reading | None:
    """Of two times. Its noise is half of each one's interquartile range, added in quadrature."""
    if not (over and under):
        return None
    return Reading(over.seconds / under.seconds, max(math.hypot(over.spread, under.spread) / 2, _LEAST_NOISE))


def over_plain_call(cases: Cases, row: Row) -> Reading | None:
    """A variant's time over that of the plain call."""
    return None if row.case == row.plain_case else ratio(row, cases.get(row.plain_case, {}).get(OURS))


class Inputs(NamedTuple):
    name: str
    selects: Selection


def _family(row: Row) -> str:
    """Empty for a user's file, whose name ends in a suffix."""
    generated = re.fullmatch(r"(.+) \d+[kM](, \w+)?", row.input)
    return generated[1] if generated and generated[1] in FAMILIES else ""


def _kind(row: Row) -> str:
    """A peer may be a hundred times slower on one skewed input, so no mean mixes the kinds."""
    family = _family(row)
    return _REGULAR if family in REGULAR_FAMILIES else _SKEWED if family else _FILES


def _is_large(row: Row) -> bool:
    return row.entries + row.matrix_rows >= _LARGE_SIZE


def _large(kind: str) -> Inputs:
    return Inputs(f"large {kind}", lambda row: _is_large(row) and _kind(row) == kind)


_ALL = Inputs("", lambda _: True)
_LARGE = Inputs("large", _is_large)
_SMALL = Inputs("small", lambda row: not _is_large(row))
_LOCAL = Inputs("large banded and mesh", lambda row: _is_large(row) and _family(row) in LOCAL_FAMILIES)
_HALF_MASKED = Inputs(distillation.HALF_MASKED, lambda row: row.input.endswith(distillation.HALF_MASKED))
_UNMASKED = Inputs("unmasked", lambda row: not _HALF_MASKED.selects(row))
_LONG_VECTORS = Inputs("from 16 MiB", lambda row: row.floor_bytes >= _LARGE_VECTOR_BYTES)
_SHORT_VECTORS = Inputs("under 16 MiB", lambda row: row.floor_bytes < _LARGE_VECTOR_BYTES)


def _rows(operator: str, level: str, also: Selection = _ALL.selects) -> Selection:
    return lambda row: (row.operator, row.level) == (operator, level) and also(row)


def _speed(operator: str, level: str, inputs: Inputs, goal: float, *peers: str, on_mean: bool = True) -> Target:
    """Over the fastest of the peers that ran."""

    def figure(cases: Cases, row: Row) -> Reading | None:
        return min(filter(None, (ratio(cases[row.case].get(peer), row) for peer in peers)), default=None)

    name = f"{' '.join(filter(None, (operator, inputs.name)))} ({level}): speed over {', '.join(peers)}"
    uncaptured = _speed(operator, "buffers", inputs, goal, *peers, on_mean=on_mean) if level == "device" else None
    return Target(name, _rows(operator, level, inputs.selects), figure, goal, on_mean=on_mean, uncaptured=uncaptured)


def _never_slower(operator: str, level: str, inputs: Inputs, *peers: str) -> Target:
    return _speed(operator, level, inputs, 1, *peers, on_mean=False)


def _sparse_speeds(operator: str) -> list[Target]:
    return [
        _speed(operator, "device", _large(_REGULAR), 2, "cuSPARSE"),
        *(_never_slower(operator, "device", _large(kind), "cuSPARSE") for kind in (_REGULAR, _SKEWED, _FILES)),
        _never_slower(operator, "call", _LARGE, "cuSPARSE", "CuPy"),
        _never_slower(operator, "call", _SMALL, "cuSPARSE", "CuPy"),
    ]


def _python_time(name: str, level: str, functions: tuple[str, ...], goal: float) -> Target:
    def figure(cases: Cases, row: Row) -> Reading:  # the samples are already multiples of the yardstick's
        return Reading(row.seconds / cases[row.case][YARDSTICK].seconds, max(row.spread / 2, _LEAST_NOISE))

    selects = _rows(PYTHON_TIME, level, lambda row: row.input.startswith(functions) and row.case == row.plain_case)
    return Target(f"{name}: Python time over {YARDSTICK}", selects, figure, goal, at_most=True)


def _peak_over_gradient(operator: str) -> Target:
    def figure(_: Cases, row: Row) -> Reading | None:
        return Reading(row.peak_bytes / (row.peak_bytes - (row.workspace_bytes or 0))) if row.peak_bytes else None

    return Target(f"{operator}: peak memory over the gradient", _rows(operator, "call"), figure, 1.01, at_most=True)


def _workspace(name: str, operator: str, level: str, also: Selection, unit: int | None, goal: float) -> Target:
    """In units of that many bytes, or else per entry. A whole call's workspace is known on a GPU alone."""

    def figure(_: Cases, row: Row) -> Reading:
        return Reading((row.workspace_bytes or 0) / (unit or row.entries))

    return Target(f"{operator}: {name}", _rows(operator, level, also), figure, goal, True, needs_gpu=level != "buffers")


def _has_long_lines(row: Row) -> bool:
    """Leaves out the matrices whose workspace is mostly the part that grows with their columns."""
    return row.entries >= _MANY_ENTRIES // 2 and row.floor_bytes <= 20 * row.entries


TARGETS = [
    *_sparse_speeds("csrgeam2"),
    *_sparse_speeds("csr2csc"),
    _speed("csr2csc", "device", _LOCAL, 3, "cuSPARSE"),
    _never_slower("dot", "device", _LONG_VECTORS, "cuBLAS"),
    _never_slower("dot", "call", _LONG_VECTORS, "cuBLAS"),
    _never_slower("dot", "call", _SHORT_VECTORS, "cuBLAS"),
    _speed("tocsr", "call", _LARGE, 2, "CuPy"),
    _speed("tocsr", "call", _LARGE, 2, "PyTorch"),
    *(
        _speed(operator, "call", inputs, 2, "CuPy", "PyTorch", edges.GEOMETRIC, on_mean=False)
        for operator in edges.OPERATORS
        for inputs in (_LARGE, _SMALL)
    ),
    _speed("kl_div", "call", _ALL, 4, "PyTorch"),
    _speed("kl_div", "call", _ALL, 1, "torch.compile"),
    _speed("kl_div + backward", "call", _ALL, 3, "PyTorch"),
    _speed("from logits + backward", "call", _ALL, 5, "PyTorch"),
    _speed(distillation.WHOLE, "call", _UNMASKED, 2.5, "Liger-Kernel"),
    _speed(distillation.LINEAR, "call", _HALF_MASKED, 2, "Liger-Kernel"),
    *(_never_slower(loss, "call", _ALL, peer) for loss in distillation.LOSSES for peer in _LOSS_PEERS),
    _never_slower(distillation.LINEAR, "call", _ALL, distillation.TRL),
    _peak_over_gradient("kl_div + backward"),
    _peak_over_gradient("from logits + backward"),
    *(_peak_over_gradient(loss) for loss in distillation.LOSSES if loss != distillation.LINEAR),
    _workspace("workspace, bytes per entry", "tocsr", "call", _LARGE.selects, None, 32),
    _workspace("workspace, bytes per entry", "csr2csc", "buffers", _has_long_lines, None, 25),
    _workspace("workspace, KiB at any size", "kl_div", "buffers", _ALL.selects, 1 << 10, 64),
    _python_time("C-shaped dots", "buffers", ("dot", "vdot"), 5),
    _python_time("C-shaped others", "buffers", ("csr", "kl_div"), 20),
    _python_time("array dots", "call", ("dot", "vdot"), 5),
    _python_time("array sums and losses", "call", ("csrgeam2", "kl_div"), 20),
    _python_time("array transposes", "call", ("csr2csc",), 15),
    _python_time("plans", "plan", ("csr",), 20),
    Target(
        "int64, NumPy scalars: Python time over the plain call",
        lambda row: row.operator == PYTHON_TIME and row.input.endswith((", int64", ", NumPy scalars")),
        over_plain_call,
        1.3,
        at_most=True,
    ),
]


def speedups(results: Results) -> Iterator[tuple[str, str, str, Spread]]:
    """This library's speed over each peer's, for each operator, level and kind of matrix."""
    figures: dict[tuple[str, str, str], list[tuple[float, Row]]] = {}
    for (operator, level, _), case in results.timed().items():
        for peer, row in case.items():
            if OURS in case and peer not in (OURS, COPY, YARDSTICK):
                name = f"{operator}, {_kind(row)}" if operator in _ON_FAMILIES else operator
                figures.setdefault((name, level, peer), []).append((row.seconds / case[OURS].seconds, row))
    operators = [operator for operator, _, _ in figures]
    for key in sorted(figures, key=lambda key: operators.index(key[0])):
        yield *key, _spread(figures[key], lower_is_better=False)
