"""The project's speed and memory targets, judged on a run's rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from statistics import geometric_mean
from typing import NamedTuple

from .results import COPY, OURS, PYTHON_TIME, YARDSTICK, Cases, Results, Row

_MANY_ENTRIES = 100_000
Selection = Callable[[Row], bool]
Figure = Callable[[Cases, Row], float | None]  # of one of this library's rows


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

    @property
    def statement(self) -> str:
        return f"{'mean' if self.on_mean else 'each'} {'<=' if self.at_most else '>='} {self.goal:g}"

    def spread(self, results: Results) -> Spread | None:
        cases = results.timed()
        rows = (case[OURS] for case in cases.values() if OURS in case and self.selects(case[OURS]))
        figures = [(figure, row) for row in rows if (figure := self.figure(cases, row)) is not None]
        return _spread(figures, self.at_most) if figures else None

    def verdict(self, results: Results) -> str:
        spread = self.spread(results)
        if self.needs_gpu and not results.on_gpu:
            return "needs a GPU"
        if any(row.is_fault and self.selects(row) for row in results.rows):
            return "MISSED: wrong or failed"
        if spread is None:
            return "not measured"
        figure = spread.mean if self.on_mean else spread.worst
        return "met" if (figure <= self.goal if self.at_most else figure >= self.goal) else "MISSED"


def _spread(figures: list[tuple[float, Row]], lower_is_better: bool) -> Spread:
    figures.sort(key=lambda pair: pair[0], reverse=lower_is_better)
    values = [figure for figure, _ in figures]
    mean = geometric_mean(values) if all(values) else 0
    return Spread(mean, values[0], figures[0][1].input, values[-1], len(values))


def _speed_over(peer: str) -> Figure:
    return lambda cases, row: cases[row.case][peer].seconds / row.seconds if peer in cases[row.case] else None


def over_plain_call(cases: Cases, row: Row) -> float | None:
    """A variant's time over that of the plain call."""
    plain = cases.get(row.plain_case, {}).get(OURS)
    return row.seconds / plain.seconds if plain and plain is not row else None


def _rows(operator: str, level: str, also: Selection = lambda _: True) -> Selection:
    return lambda row: (row.operator, row.level) == (operator, level) and also(row)


def _large(row: Row) -> bool:
    return row.entries > _MANY_ENTRIES


def _speed(operator: str, level: str, peer: str, goal: float) -> Target:
    return Target(f"{operator}: speed over {peer}", _rows(operator, level), _speed_over(peer), goal, on_mean=True)


def _never_slower(operator: str, condition: str, also: Selection, peer: str) -> Target:
    return Target(f"{operator} {condition}: speed over {peer}", _rows(operator, "buffers", also), _speed_over(peer), 1)


def _python_time(name: str, level: str, functions: tuple[str, ...], goal: float) -> Target:
    def figure(cases: Cases, row: Row) -> float:
        return row.seconds / cases[row.case][YARDSTICK].seconds

    selects = _rows(PYTHON_TIME, level, lambda row: row.input.startswith(functions) and row.case == row.plain_case)
    # Without a GPU the array API is given host arrays, and uploads them.
    return Target(f"{name}: Python time over {YARDSTICK}", selects, figure, goal, True, needs_gpu=level != "buffers")


def _peak_over_gradient(operator: str) -> Target:
    def figure(_: Cases, row: Row) -> float | None:
        return row.peak_bytes and row.peak_bytes / (row.peak_bytes - (row.workspace_bytes or 0))

    return Target(f"{operator}: peak memory over the gradient", _rows(operator, "call"), figure, 1.01, at_most=True)


def _workspace(name: str, selects: Selection, unit: Callable[[Row], int], goal: float) -> Target:
    return Target(name, selects, lambda _, row: (row.workspace_bytes or 0) / unit(row), goal, True, needs_gpu=False)


def _many_entries_a_line(row: Row) -> bool:
    """Leaves out the matrices whose workspace is mostly the part that grows with their columns."""
    return row.entries >= _MANY_ENTRIES // 2 and row.floor_bytes <= 20 * row.entries


TARGETS = [
    _speed("csrgeam2", "buffers", "cuSPARSE", 2),
    _never_slower("csrgeam2", "over 100k entries", _large, "cuSPARSE"),
    _speed("csr2csc", "buffers", "cuSPARSE", 1.5),
    _never_slower("csr2csc", "over 100k entries", _large, "cuSPARSE"),
    _never_slower("dot", "from 16 MiB", lambda row: row.floor_bytes >= 16 << 20, "cuBLAS"),
    _speed("kl_div", "call", "PyTorch", 4),
    _speed("kl_div", "call", "torch.compile", 1),
    _speed("kl_div + backward", "call", "PyTorch", 3),
    _speed("from logits + backward", "call", "PyTorch", 5),
    _peak_over_gradient("kl_div + backward"),
    _peak_over_gradient("from logits + backward"),
    _workspace(
        "csr2csc: workspace, bytes an entry", _rows("csr2csc", "buffers", _many_entries_a_line), lambda r: r.entries, 25
    ),
    _workspace("kl_div: workspace, KiB at any size", _rows("kl_div", "buffers"), lambda _: 1024, 64),
    _python_time("C-shaped dots", "buffers", ("dot", "vdot"), 5),
    _python_time("C-shaped others", "buffers", ("csr", "kl_div"), 20),
    _python_time("array dots", "call", ("dot", "vdot"), 5),
    _python_time("array sums and losses", "call", ("csrgeam2", "kl_div"), 20),
    _python_time("array transposes", "call", ("csr2csc",), 15),
    _python_time("plans", "plan", ("csr",), 20),
    Target(
        "int64, PyTorch, NumPy scalars: Python time over the plain call",
        lambda row: row.operator == PYTHON_TIME and row.case != row.plain_case,
        over_plain_call,
        1.3,
        at_most=True,
    ),
]


def speedups(results: Results) -> Iterator[tuple[str, str, str, Spread]]:
    """This library's speed over each peer's, for each operator and level."""
    figures: dict[tuple[str, str, str], list[tuple[float, Row]]] = {}
    for (operator, level, _), case in results.timed().items():
        for peer, row in case.items():
            if OURS in case and peer not in (OURS, COPY, YARDSTICK):
                figures.setdefault((operator, level, peer), []).append((row.seconds / case[OURS].seconds, row))
    operators = [operator for operator, _, _ in figures]
    for key in sorted(figures, key=lambda key: operators.index(key[0])):
        yield *key, _spread(figures[key], lower_is_better=False)
