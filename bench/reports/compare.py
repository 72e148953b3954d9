"""This library's rows in two runs, side by side."""

from __future__ import annotations

from ..results import Results, Row
from .report import Table, duration, memory


def regression(old: Row, new: Row, threshold: float) -> str:
    """What got worse, if anything. A slowdown counts only if it is also outside both runs' spreads."""
    if old.status != "ok" or new.status == "missing":
        return ""
    if new.status != "ok":
        return f"now {new.status}"
    if new.seconds > old.seconds * (1 + threshold) and new.lower_quartile > old.upper_quartile:
        return "slower"
    before, after = old.workspace_bytes, new.workspace_bytes
    if before is not None and after is not None and after > before * (1 + threshold):
        return f"workspace grew from {memory(before)} to {memory(after)}"
    return ""


def compare(old: Results, new: Results, threshold: float) -> tuple[Table, int]:
    """The table, and the number of regressions."""
    before, after = ({row.case: row for row in results.rows if row.is_ours} for results in (old, new))
    pairs = [(row, after[case]) for case, row in before.items() if case in after]
    if not pairs:
        raise ValueError("the two runs have no case in common")
    rows = []
    for pair in pairs:
        times = [duration(row.seconds) if row.status == "ok" else row.status for row in pair]
        change = f"{pair[1].seconds / pair[0].seconds - 1:+.0%}" if all(row.seconds for row in pair) else ""
        worse = regression(*pair, threshold)
        rows.append([*pair[0].case, *times, change, worse and f"REGRESSION: {worse}"])
    regressions = sum(bool(row[-1]) for row in rows)
    notes = [
        f"{name} differs: {old.machine.get(name, 'none')}, then {new.machine.get(name, 'none')}"
        for name in old.machine | new.machine
        if old.machine.get(name) != new.machine.get(name)
    ]
    if old.method != new.method:
        notes.append(f"The timing method differs: {old.method}, then {new.method}")
    if unpaired := len(before) + len(after) - 2 * len(pairs):
        notes.append(f"Cases in only one of the runs: {unpaired}")
    notes.append(f"Regressions over {threshold:.0%}: {regressions} of {len(pairs)} cases")
    caption = old.caption if old.caption == new.caption else f"old: {old.caption}; new: {new.caption}"
    columns = ["operator", "level", "input", ">old", ">new", ">change", "verdict"]
    return Table("Comparison", caption, columns, rows, notes), regressions
