"""python -m bench"""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from acl_cupy._core.device import DeviceError

from .cases import vendor
from .cases.matrices import find_files
from .cases.suite import REAL_SIZES, SIZES, Workload, workloads
from .folders import new_folder
from .method.machine import Machine, MissingError, require
from .reports import plots, report
from .reports.compare import compare
from .results import Results
from .sweep import Sweep
from .text import printable

_FAULT, _FAILURE, _INTERRUPTED = 1, 2, 130
_TOKEN_CLEARING_BYTES = 1 << 14


def main(arguments: Sequence[str] | None = None, name: str = "python -m bench") -> int:
    parser = argparse.ArgumentParser(name, description="Times acl_cupy beside its peers, on the same data.")
    add = parser.add_argument
    add(
        "paths", nargs="*", type=Path, metavar="PATH", help="add your .mtx, .mtx.gz, .mtx.bz2 or .npz files, or folders"
    )
    add("--size", choices=SIZES, help="how large the inputs get (default: full on a GPU, small on the emulator)")
    add(
        "--only",
        action="append",
        metavar="WORDS",
        help="only inputs with all these words: dot, 'csr2csc mesh', headline, files; may be repeated",
    )
    add("--list", action="store_true", help="name the inputs and measure nothing")
    add("--sweep", action="store_true", help="time the tuning choices and print the winners (default size: short)")
    add("--out", type=Path, metavar="FOLDER", help="a new or empty folder (default: a new one)")
    add("--compare", nargs=2, type=Path, metavar=("OLD", "NEW"), help="flag the regressions between two results")
    add("--threshold", type=float, default=10, metavar="PERCENT", help="the smallest regression (default: 10)")
    options = parser.parse_intermixed_args(arguments)
    if not options.threshold >= 0:
        parser.error("--threshold must be 0 or more")
    try:
        return _compare(options.compare, options.threshold) if options.compare else _run(options)
    except (DeviceError, OSError, ValueError) as error:
        print(f"bench: {printable(str(error))}", file=sys.stderr)
        return _FAILURE


def _compare(paths: Sequence[Path], percent: float) -> int:
    old, new = map(Results.load, paths)
    table, regressions = compare(old, new, percent / 100)
    print(table.text(), end="")
    return _FAULT if regressions else 0


def _run(options: argparse.Namespace) -> int:
    files, machine = find_files(options.paths), Machine()
    size = options.size or (("short" if options.sweep else "full") if machine.is_cuda else "small")
    if size == "tiny":  # which only shows that everything runs
        machine.clock.clearing_bytes = _TOKEN_CLEARING_BYTES
    chosen = [w for w in workloads(machine, SIZES[size], files) if any(map(w.matches, options.only or [""]))]
    if not chosen:
        raise ValueError(f"no input matches {' or '.join(map(repr, options.only))}; --list names them")
    if options.list:
        print(*(f"{workload.operator} {workload.input}".strip() for workload in chosen), sep="\n")
        return 0

    results = Results(machine.describe() | vendor.versions(machine), size)
    folder = new_folder(options.out, results.machine.get("card", "emulator"))
    print(f"{results.caption} ({machine.device.reason.rstrip('.')})", file=sys.stderr)
    if options.sweep:
        return _sweep(machine, chosen, results, folder)
    with contextlib.suppress(KeyboardInterrupt):  # what has been measured is still reported
        for workload in _with_progress(chosen):
            results.rows += workload.measure()
            results.save(folder)  # in case a peer crashes the process
        results.complete = True
    _publish(results, folder)
    if any(row.is_fault for row in results.rows):
        return _FAULT
    return 0 if results.complete else _INTERRUPTED


def _sweep(machine: Machine, chosen: list[Workload], results: Results, folder: Path) -> int:
    sweep = Sweep(machine, SIZES[results.size].samples)
    sweep.run(chosen, _with_progress)
    table, source = sweep.table(results.caption), sweep.source(results.on_gpu and results.size in REAL_SIZES)
    (folder / "sweep.md").write_text(f"{table.markdown()}\n```python\n{source}```\n", encoding="utf-8")
    print(f"{table.text()}\n{source}\nResults are in {printable(str(folder))}")
    return _FAULT if sweep.faults else 0


def _with_progress(chosen: list[Workload]) -> Iterator[Workload]:
    """A bar on a terminal that has tqdm; otherwise a line an input."""
    with contextlib.ExitStack() as stack:
        bar = None
        if sys.stderr.isatty():
            with contextlib.suppress(MissingError):
                bar = stack.enter_context(require("tqdm").tqdm(total=len(chosen), unit="input", leave=False))
        for done, workload in enumerate(chosen):
            label = f"{workload.operator} {workload.input}".strip()
            if bar is None:
                print(f"[{done + 1}/{len(chosen)}] {label}", file=sys.stderr, flush=True)
            else:
                bar.n = done
                bar.set_postfix_str(label)
            yield workload


def _publish(results: Results, folder: Path) -> None:
    results.save(folder)
    print(report.text(results), flush=True)
    pictures = []
    try:
        pictures = plots.draw(results, folder)
    except MissingError as error:
        print(f"No plots: {error}.")
    (folder / "results.md").write_text(report.markdown(results, pictures), encoding="utf-8")
    print(f"Results are in {printable(str(folder))}")


if __name__ == "__main__":
    sys.exit(main())
