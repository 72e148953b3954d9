"""A run's tables, for the terminal and as Markdown."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from acl_cupy._support.text import aligned

from ..results import COPY, OURS, PYTHON_TIME, YARDSTICK, Results, Row, distinct
from ..text import escaped, markdown_table, printable
from .targets import NEEDS_GPU, NOT_MEASURED, TARGETS, over_plain_call, speedups


class Table(NamedTuple):
    title: str
    caption: str
    columns: Sequence[str]  # one that starts with > is aligned to the right
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()

    @property
    def headings(self) -> list[str]:
        return [column.removeprefix(">") for column in self.columns]

    def text(self) -> str:
        right = [index for index, column in enumerate(self.columns) if column.startswith(">")]
        body = [aligned([self.headings, *(list(map(printable, row)) for row in self.rows)], right)] if self.rows else []
        return "\n".join([f"== {self.title} ({self.caption})", *body, *map(printable, self.notes)]) + "\n"

    def markdown(self) -> str:
        body = markdown_table(self.columns, self.rows) if self.rows else ""
        notes = "\n".join(f"- {escaped(note)}" for note in self.notes)
        return (
            "\n\n".join(filter(None, [f"## {escaped(self.title)}", f"*{escaped(self.caption)}*", body, notes])) + "\n"
        )


def duration(seconds: float) -> str:
    scale, unit = next((pair for pair in ((1, "s"), (1e-3, "ms")) if seconds >= pair[0]), (1e-6, "us"))
    return f"{figure(seconds / scale)} {unit}"


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def memory(nbytes: int | None) -> str:
    if nbytes is None:
        return ""
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 3)
    return f"{figure(nbytes / 1024**power)} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def _measurements(row: Row, case: dict[str, Row]) -> dict[str, str]:
    cells = {">time": duration(row.seconds), ">spread": f"{row.spread:.0%}", ">GB/s": figure(row.gigabytes_per_second)}
    if COPY in case:
        cells[">of copy"] = f"{figure(100 * case[COPY].seconds / row.seconds)}%"
    if OURS in case and row.contender not in (OURS, COPY):
        cells[">our speed"] = f"{figure(row.seconds / case[OURS].seconds)}x"
    cells |= {">workspace": memory(row.workspace_bytes), ">peak": memory(row.peak_bytes)}
    if ("csr" in row.operator or row.matrix_rows) and row.workspace_bytes is not None and row.entries:
        cells[">B per entry"] = figure(row.workspace_bytes / row.entries)
    return cells


def _operator_table(results: Results, operator: str) -> Table:
    columns = ["input", ">entries", "level", "contender", ">time", ">spread", ">GB/s", ">of copy", ">our speed"]
    columns += [">workspace", ">B per entry", ">peak", ">error", "note"]
    cases, lines, notes, previous = results.timed(), [], [], None
    for row in (row for row in results.rows if row.operator == operator):
        if row.status == "missing":
            notes.append(f"{row.contender or row.input} is missing: {row.note}")
            continue
        cells = {"contender": row.contender, ">error": "" if row.error is None else f"{row.error:.2g}"}
        if not previous or previous.case != row.case:
            cells["level"] = row.level
            if not previous or previous.input != row.input:
                cells |= {"input": row.input, ">entries": f"{row.entries:,}"}
        cells |= _measurements(row, cases[row.case]) if row.status == "ok" else {"note": _problem(row)}
        lines.append(cells)
        previous = row
    columns = [column for column in columns if any(cells.get(column) for cells in lines)]
    rows = [[cells.get(column, "") for column in columns] for cells in lines]
    return Table(operator, results.caption, columns, rows, distinct(notes))


def _problem(row: Row) -> str:
    return f"{row.status.upper()}: {row.note}"


def _python_time_table(results: Results) -> Table:
    cases, rows = results.timed(), []
    for ours in (case[OURS] for (operator, _, _), case in cases.items() if operator == PYTHON_TIME):
        unit, over_plain = cases[ours.case][YARDSTICK].seconds, over_plain_call(cases, ours)
        ratios = [f"{figure(ours.seconds / unit)}x", f"{figure(over_plain.value)}x" if over_plain else ""]
        rows.append([ours.input, ours.level, duration(ours.seconds), f"{ours.spread:.0%}", duration(unit), *ratios])
    untimed = (row for row in results.rows if row.operator == PYTHON_TIME and row.status != "ok")
    notes = [f"{row.input} ({row.level}) {_problem(row)}" for row in untimed]
    if not results.on_gpu:
        notes.append("The launches are the emulator's, and the call and plan rows include the uploads of operands.")
    columns = ["function", "level", ">time", ">spread", f">{YARDSTICK}", ">ratio", ">over the plain call"]
    title = f"Python time per call on {results.machine['processor']}, with launches and without waits"
    return Table(title, results.caption, columns, rows, notes)


def _speedup_table(results: Results) -> Table:
    rows = [
        [
            *names,
            str(spread.inputs),
            *(f"{figure(x)}x" for x in (spread.mean, spread.best, spread.worst)),
            spread.worst_input,
        ]
        for *names, spread in speedups(results)
    ]
    columns = ["operator", "level", "peer", ">inputs", ">geometric mean", ">best", ">worst", "worst input"]
    return Table("Our speed over each peer's", results.caption, columns, rows)


def _target_table(results: Results) -> Table:
    rows, unjudged = [], Counter[str]()
    for target in (target.as_judged(results) for target in TARGETS):
        if (verdict := target.verdict(results)) in (NEEDS_GPU, NOT_MEASURED):
            unjudged[verdict] += 1
            continue
        spread = target.spread(results)
        figures = [figure(spread.mean), figure(spread.worst), spread.worst_input] if spread else ["", "", ""]
        rows.append([target.name, target.statement, *figures, verdict])
    notes = [
        f"{row.operator}, {row.input}, {row.level or 'input'}: {_problem(row)}" for row in results.rows if row.is_fault
    ]
    if unjudged:
        reasons = {NEEDS_GPU: "for want of a GPU", NOT_MEASURED: "for want of their inputs or peers"}
        counts = ", and ".join(f"{count} {reasons[verdict]}" for verdict, count in unjudged.items())
        notes.append(f"Of {len(TARGETS)} targets, this run could not judge {counts}.")
    if not results.complete:
        notes.append("The run was stopped before its last input.")
    columns = ["target", "goal", ">geometric mean", ">worst", "worst input", "verdict"]
    return Table("Targets", results.caption, columns, rows, notes)


def _detail_tables(results: Results) -> Iterator[Table]:
    for operator in distinct(row.operator for row in results.rows):
        yield _python_time_table(results) if operator == PYTHON_TIME else _operator_table(results, operator)


def text(results: Results) -> str:
    """The summaries come last, where a terminal shows them."""
    tables = [*_detail_tables(results), _speedup_table(results), _target_table(results)]
    return "\n".join(table.text() for table in tables)


def markdown(results: Results, plots: Sequence[str]) -> str:
    machine = Table("Machine", results.caption, ["part", "version"], list(results.machine.items()))
    parts = [f"# acl_cupy benchmark: {results.size} sizes, {results.started}\n"]
    parts += [table.markdown() for table in (_target_table(results), _speedup_table(results))]
    parts += [f"![{name}]({name})\n" for name in plots]
    return "\n".join(parts + [table.markdown() for table in (*_detail_tables(results), machine)])
