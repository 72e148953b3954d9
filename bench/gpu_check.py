"""Everything that needs a GPU, in under 8 minutes, into one folder: the tests, compute-sanitizer and a benchmark."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .report import Table
from .results import new_folder

ROOT = Path(__file__).resolve().parents[1]
GRACE_SECONDS = 10.0  # between the interrupt, on which pytest and the benchmark report what they have, and the kill
TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck")
# Side by side, so that even without pytest-xdist the time does not run out before the kernels' turn.
TEST_STEPS = {
    "kernel-tests": ["tests/ops"],
    "array-tests": ["tests/arrays"],
    "other-tests": ["tests", "--ignore", "tests/ops", "--ignore", "tests/arrays"],
}
_SANITIZER_FOUND_ERRORS = 86
_USUAL_TOOLKIT = "/usr/local/cuda"
_MOST_WORKERS = 3  # for each test step
_POLL_SECONDS = 0.05
_SMALLEST_GPU_PROGRAM = (
    "from acl_cupy._device import get_device as d; s = d().stream(0); s.temporary(1); s.synchronize()"
)


class Step(NamedTuple):
    name: str
    command: Sequence[str]
    needs: str = ""  # an earlier step, without which this one cannot work
    optional: bool = False  # a failure is the machine's lack, not a fault of the library


class Stage(NamedTuple):
    """Steps that run side by side. Time that earlier stages left over is theirs too."""

    seconds: float
    steps: Sequence[Step]


class Outcome(NamedTuple):
    verdict: str  # passed, FAILED, UNFINISHED or skipped
    detail: str = ""
    seconds: float = 0


def stages(folder: Path) -> list[Stage]:
    python = [sys.executable, "-u"]
    pytest = [*python, "-m", "pytest", "-p", "no:cacheprovider", "-q", "-ra", "--tb=short"]
    workers = ["-n", str(min(os.cpu_count() or 1, _MOST_WORKERS))] if importlib.util.find_spec("xdist") else []
    on_device = [*pytest, *workers, "--durations=10", "-m", "not slow and not portable"]
    # CuPy makes calls that it expects to fail, and the tests read back whole buffers that kernels fill in part.
    sanitizer = [_find_sanitizer(), "--error-exitcode", str(_SANITIZER_FOUND_ERRORS), "--report-api-errors", "no"]
    sanitizer += ["--check-api-memory-access", "no", "--launch-timeout", "0"]
    kernel_tests = [*pytest, "-p", "bench.sanitized_tests", "-m", "not slow and not portable and not gpu", "tests/ops"]
    benchmark = [*python, "-m", "bench", "--size", "short", "--out", str(folder / "benchmark")]
    return [
        Stage(30, [
            Step("info", [*python, "-m", "acl_cupy", "info"]),
            Step("nvidia-smi", ["nvidia-smi"], optional=True),
            Step("sanitizer", [*sanitizer, *python, "-c", _SMALLEST_GPU_PROGRAM], optional=True),
        ]),
        Stage(180, [Step(name, [*on_device, *paths]) for name, paths in TEST_STEPS.items()]),
        Stage(80, [Step(tool, [*sanitizer, "--tool", tool, *kernel_tests], needs="sanitizer") for tool in TOOLS]),
        Stage(170, [Step("benchmark", benchmark)]),
    ]  # fmt: skip


def _find_sanitizer() -> str:
    toolkits = (os.environ.get("CUDA_PATH"), os.environ.get("CUDA_HOME"), _USUAL_TOOLKIT)
    places = [os.environ.get("PATH", os.defpath), *(os.path.join(toolkit, "bin") for toolkit in toolkits if toolkit)]
    return shutil.which("compute-sanitizer", path=os.pathsep.join(places)) or "compute-sanitizer"


def run_stages(plan: Sequence[Stage], folder: Path) -> dict[str, Outcome]:
    """Runs every step that can run, whatever became of the others, and keeps summary.md up to date."""
    outcomes = {step.name: Outcome("UNFINISHED", "it was not reached") for stage in plan for step in stage.steps}
    deadline = time.monotonic()
    with contextlib.suppress(KeyboardInterrupt):
        for stage in plan:
            deadline += stage.seconds
            ready = [step for step in stage.steps if not step.needs or outcomes[step.needs].verdict == "passed"]
            outcomes |= {
                s.name: Outcome("skipped", f"{s.needs} does not work here") for s in stage.steps if s not in ready
            }
            if ready:
                names, left = ", ".join(step.name for step in ready), deadline - time.monotonic()
                print(f"Running {names} (at most {left:.0f} s)", flush=True)
                outcomes |= _run_together(ready, folder, deadline)
            (folder / "summary.md").write_text(summary(outcomes).markdown(), encoding="utf-8")
    return outcomes


def _run_together(steps: Sequence[Step], folder: Path, deadline: float) -> dict[str, Outcome]:
    started, outcomes = time.monotonic(), {}
    running: list[tuple[Step, subprocess.Popen[bytes]]] = []
    try:
        for step in steps:
            try:
                running.append((step, _start(step, folder / f"{step.name}.log")))
            except OSError as error:
                outcomes[step.name] = Outcome(
                    "skipped" if step.optional else "FAILED", f"{step.command[0]}: {error.strerror}"
                )
        while time.monotonic() < deadline and len(outcomes) < len(steps):
            time.sleep(_POLL_SECONDS)
            for step, process in running:
                if step.name not in outcomes and (status := process.poll()) is not None:
                    verdict = "passed" if not status else "skipped" if step.optional else "FAILED"
                    detail = f"exit status {status}: {_last_line(folder, step)}" if status else _last_line(folder, step)
                    outcomes[step.name] = Outcome(verdict, detail, time.monotonic() - started)
    finally:
        _stop([process for _, process in running])
    for step in steps:
        late = Outcome("UNFINISHED", f"out of time: {_last_line(folder, step)}", time.monotonic() - started)
        outcomes.setdefault(step.name, late._replace(verdict="skipped") if step.optional else late)
    return outcomes


def _start(step: Step, log: Path) -> subprocess.Popen[bytes]:
    """In a process group of its own, so that stopping it stops its workers. The emulator must not stand in."""
    environment = os.environ | {"ACL_CUPY_DEVICE": "cuda", "NO_COLOR": "1"}
    with log.open("wb", buffering=0) as output:
        output.write(f"$ {shlex.join(step.command)}\n".encode())
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.STDOUT}
        return subprocess.Popen(step.command, cwd=ROOT, env=environment, start_new_session=True, **streams)


def _stop(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    unfinished = [process for process in processes if process.poll() is None]
    for request, patience in ((signal.SIGINT, GRACE_SECONDS), (signal.SIGKILL, 1)):
        for process in unfinished:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, request)
        end = time.monotonic() + patience
        for process in unfinished:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(end - time.monotonic(), 0))


def _last_line(folder: Path, step: Step) -> str:
    lines = (folder / f"{step.name}.log").read_text(errors="replace").splitlines()[1:]
    return next((" ".join(line.strip("=+-| ").split())[:120] for line in reversed(lines) if line.strip("=+-| ")), "")


def summary(outcomes: dict[str, Outcome]) -> Table:
    rows = [[name, result.verdict, f"{result.seconds:.0f}", result.detail] for name, result in outcomes.items()]
    return Table(
        "gpu-check", "each step has a log; info.log names the card", ["step", "verdict", ">seconds", "last line"], rows
    )


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m bench.gpu_check", description=__doc__)
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="a new or empty folder (default: in bench/results)")
    try:
        folder = new_folder(parser.parse_args(arguments).out, "gpu-check").resolve()
    except ValueError as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        return 2
    outcomes = run_stages(stages(folder), folder)
    print(f"\n{summary(outcomes).text()}\nEverything is in {folder}, ready to commit or send in.")
    return 0 if all(outcome.verdict in ("passed", "skipped") for outcome in outcomes.values()) else 1


if __name__ == "__main__":
    # Either signal stops the steps too. A background job ignores SIGINT, and its children would inherit that.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    sys.exit(main())
