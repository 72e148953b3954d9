"""A plot of the speed over each peer, and one of bandwidths for each operator."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ..folders import slug
from ..method.machine import require
from ..results import COPY, OURS, PYTHON_TIME, Results, Row, distinct
from .report import figure as spelled
from .targets import speedups

_FASTER, _SLOWER = "#0072B2", "#D55E00"
_STYLES = {
    OURS: {"color": _FASTER, "marker": "o", "s": 60, "zorder": 4},
    COPY: {"color": "black", "marker": "|", "s": 160, "zorder": 2},
}
_PEER_STYLES = [("#D55E00", "s"), ("#009E73", "^"), ("#CC79A7", "D"), ("#E69F00", "v"), ("#56B4E9", "P"), ("0.4", "X")]
_LEVELS = {
    "device": "device time",
    "buffers": "preallocated buffers",
    "call": "whole call",
    "plan": "planned: new values only",
}
_INCHES_A_ROW = 0.27


def draw(results: Results, folder: Path) -> list[str]:
    """The names of the files written."""
    figures = {"summary": _summary(results)}
    for operator in distinct(case[0] for case in results.timed() if case[0] != PYTHON_TIME):
        figures[slug(operator)] = _bandwidths(results, operator)
    names = {f"{name}.png": figure for name, figure in figures.items() if figure}
    for name, figure in names.items():
        figure.savefig(folder / name, dpi=110)
    return list(names)


def _panels(results: Results, title: str, labels: list[str], count: int) -> tuple[Any, Any]:
    """Panels side by side, with a labelled row each input and a logarithmic axis."""
    size = (max(3 + 3.6 * count, 9), 1.9 + _INCHES_A_ROW * len(labels))
    figure = require("matplotlib.figure").Figure(size, layout="constrained")
    figure.suptitle(f"{title}\n{results.caption}", color="black" if results.on_gpu else "darkred")
    panels = figure.subplots(1, count, sharex=True, sharey=True, squeeze=False)[0]
    for panel in panels:
        panel.set(xscale="log", ylim=(len(labels) - 0.4, -0.6))
        panel.set_yticks(range(len(labels)), labels, parse_math=False)
        panel.grid(color="0.9", zorder=0)
        panel.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _label_plainly(panel: Any, suffix: str = "") -> None:
    ticker, (low, high) = require("matplotlib.ticker"), panel.get_xlim()
    panel.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
    panel.xaxis.set_major_formatter(lambda value, _: spelled(value) + suffix)
    panel.xaxis.set_minor_formatter(ticker.NullFormatter())


def _summary(results: Results) -> Any:
    ratios = list(speedups(results))
    if not ratios:
        return None
    labels = [f"{operator} ({level}) over {peer}" for operator, level, peer, _ in ratios]
    figure, (panel,) = _panels(results, f"{OURS}'s speed over each peer's", labels, 1)
    for place, (*_, spread) in enumerate(ratios):
        color = _FASTER if spread.mean >= 1 else _SLOWER
        panel.plot([spread.worst, spread.best], [place, place], color=color, alpha=0.35, linewidth=5)
        panel.scatter(spread.mean, place, color=color, zorder=3)
        panel.text(
            1.01, place, f"{spelled(spread.mean)}x", color=color, va="center", transform=panel.get_yaxis_transform()
        )
    panel.axvline(1, color="black", linewidth=1)
    panel.set_xlabel("geometric mean, and worst to best input; right of 1x is faster")
    _label_plainly(panel, "x")
    return figure


def _bandwidths(results: Results, operator: str) -> Any:
    rows = [row for row in results.rows if row.operator == operator and row.status == "ok" and row.floor_bytes]
    if not rows:
        return None
    families = distinct(_family(row) for row in rows)
    inputs = distinct(row.input for row in sorted(rows, key=lambda row: families.index(_family(row))))
    levels, contenders = distinct(row.level for row in rows), distinct(row.contender for row in rows)
    peers = [name for name in contenders if name not in _STYLES]
    styles = {
        n: {"color": c, "marker": m, "s": 32, "zorder": 3} for n, (c, m) in zip(peers, _PEER_STYLES, strict=False)
    }
    figure, panels = _panels(results, f"{operator}: effective bandwidth, further right is faster", inputs, len(levels))
    legend = {}
    for level, panel in zip(levels, panels, strict=True):
        for name, style in (_STYLES | styles).items():
            if points := [row for row in rows if (row.level, row.contender) == (level, name)]:
                places = [inputs.index(row.input) for row in points]
                legend[name] = panel.scatter([row.gigabytes_per_second for row in points], places, **style)
        panel.set(title=_LEVELS[level], xlabel="GB/s")
    _label_plainly(panels[0])
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend), frameon=False)
    return figure


def _family(row: Row) -> str:
    """An input's name without its size."""
    return " ".join(word for word in row.input.split() if not word[0].isdigit() and not word.endswith("iB"))
