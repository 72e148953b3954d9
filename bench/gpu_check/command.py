"""The arguments, the choice of a Python, and the exit status."""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ..folders import new_folder
from .evidence import ARCHIVE, SUMMARY, Evidence
from .runner import run_stages
from .steps import ROOT, Setting, chosen, stages

MINUTES = 9.0  # which leaves the last step time to stop within ten
NEEDED = {"cupy": "CuPy", "numpy": "NumPy", "scipy": "SciPy", "ml_dtypes": "ml_dtypes", "pytest": "pytest"}
_LIST_MODULES = "import importlib.util, sys; print(*filter(importlib.util.find_spec, sys.argv[1:]))"
_FIND_GPU = "import cupy, sys; sys.exit(0 if cupy.cuda.runtime.getDeviceCount() else 'none is visible')"
FINDING_SECONDS = 25


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m bench.gpu_check", description="Runs everything that needs a GPU, the most valuable first."
    )
    add = parser.add_argument
    add(
        "steps",
        nargs="*",
        metavar="STEP",
        help="smoke, headline, tests, large-tests, sanitizers, benchmark or sweep, or one step of the summary "
        "(default: all, but sweep only in a rehearsal)",
    )
    add("--out", type=Path, metavar="FOLDER", help="a new or empty folder (default: in bench/results)")
    add("--minutes", type=float, default=MINUTES, help=f"the time that the chosen steps share (default: {MINUTES:g})")
    add("--python", metavar="PROGRAM", help="the Python that runs the steps (default: that of .venv, or this one)")
    add("--rehearse", action="store_true", help="run each step at tiny sizes, only to show that it works")
    options = parser.parse_intermixed_args(arguments)
    if not options.minutes > 0:
        parser.error("--minutes must be more than 0")
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as scratch:
        try:
            python, modules = _find_python(options.python)
            setting = Setting(python, "xdist" in modules, Path(scratch), options.rehearse)
            plan = chosen(stages(setting), options.steps)
            _require_gpu(python)
            folder = new_folder(options.out, "gpu-check").resolve()
        except ValueError as error:
            print(f"gpu-check: {error}", file=sys.stderr)
            return 2
        evidence = Evidence(plan, setting, folder)
        run_stages(plan, evidence, 60 * options.minutes)
    print(f"\n{evidence.summary()}\n{SUMMARY} and {ARCHIVE} are in {folder}, ready to commit or send in.")
    return 1 if evidence.unmet() else 0


def _require_gpu(python: str) -> None:
    """Asks CuPy and not this library, whose failure on a working GPU is evidence."""
    try:
        asked = subprocess.run([python, "-c", _FIND_GPU], capture_output=True, timeout=FINDING_SECONDS)
    except subprocess.TimeoutExpired:
        return  # a first import can be slow, and the steps will tell
    if asked.returncode:
        lines = asked.stderr.decode(errors="replace").splitlines()
        cause = next((line for line in reversed(lines) if any(map(str.isalpha, line))), "it gave no reason")
        cause = re.sub(r"^[\w.]+Error: ", "", cause).strip(" .")
        raise ValueError(f"CuPy finds no GPU on this machine ({cause}), so nothing was run.")


def _find_python(named: str | None) -> tuple[str, list[str]]:
    """The first that has what the steps need, and the modules that it has."""
    own = ROOT / ".venv" / "bin" / "python"
    problems = []
    for python in dict.fromkeys([named] if named else [*([str(own)] if own.exists() else []), sys.executable]):
        try:
            listing = subprocess.run([python, "-c", _LIST_MODULES, *NEEDED, "xdist"], capture_output=True, text=True)
        except OSError as error:
            problems.append(f"{python} does not run ({error.strerror})")
            continue
        modules = listing.stdout.split()
        if not (lacking := [name for module, name in NEEDED.items() if module not in modules]):
            return python, modules
        problems.append(f"{python} lacks {', '.join(lacking)}")
    raise ValueError(f"{', and '.join(problems)}; run `make test` where there is a network, or name a --python.")
