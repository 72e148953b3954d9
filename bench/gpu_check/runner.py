"""Runs steps side by side, and stops them when their time is up."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import signal
import subprocess
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from .evidence import FAILED, NOT_RUN, PASSED, UNFINISHED, Evidence, Outcome, read_log
from .steps import ROOT, Stage, Step

GRACE_SECONDS = 10.0  # between the interrupt, on which pytest and the benchmark report what they have, and the kill
_POLL_SECONDS, _SAVE_SECONDS = 0.05, 3.0


def run_stages(plan: Sequence[Stage], evidence: Evidence, seconds: float) -> None:
    """Runs every step that can run, whatever became of the others."""
    outcomes, end, shares = evidence.outcomes, time.monotonic() + seconds, [stage.share for stage in plan]
    try:
        for index, stage in enumerate(plan):
            # It gets what earlier stages left over. If one was slow to stop, all the later ones pay for that alike.
            pace = min(seconds / sum(shares), (end - time.monotonic()) / sum(shares[index:]))
            deadline = end - pace * sum(shares[index + 1 :])
            ready = [step for step in stage.steps if not step.needs or outcomes[step.needs].verdict == PASSED]
            outcomes |= {
                s.name: Outcome(NOT_RUN, f"the step {s.needs} did not pass") for s in stage.steps if s not in ready
            }
            if ready and (left := deadline - time.monotonic()) > 0:
                print(f"Running {', '.join(step.name for step in ready)} (at most {left:.0f} s)", flush=True)
                _run_together(ready, evidence, deadline)
    except KeyboardInterrupt:
        pass  # what is known so far is still saved
    finally:
        evidence.save()


def _run_together(steps: Sequence[Step], evidence: Evidence, deadline: float) -> None:
    started = next_save = time.monotonic()
    running: dict[subprocess.Popen[bytes], Step] = {}

    def note(step: Step, status: int | None) -> None:
        evidence.outcomes[step.name] = _outcome(step, status, evidence.log(step.name), time.monotonic() - started)

    try:
        for step in steps:
            try:
                running[_start(step, evidence.log(step.name))] = step
            except OSError as error:
                evidence.outcomes[step.name] = Outcome(NOT_RUN, f"{step.command[0]}: {error.strerror}")
        while running and time.monotonic() < deadline:
            if time.monotonic() >= next_save:  # a kill gives no warning
                for step in running.values():
                    note(step, None)
                evidence.save()
                next_save = time.monotonic() + _SAVE_SECONDS
            time.sleep(_POLL_SECONDS)
            for process in [process for process in running if process.poll() is not None]:
                note(running.pop(process), process.returncode)
    finally:
        _stop(running)
        for step in running.values():
            note(step, None)


def _outcome(step: Step, status: int | None, log: Path, seconds: float) -> Outcome:
    """A step that had to be stopped has no status: whatever it said on its way out, it is no pass."""
    output = read_log(log).partition("\n")[2]
    lines = (" ".join(line.strip("=+-| ").split())[:120] for line in reversed(output.splitlines()))
    last = next(filter(None, lines), "")
    if status is None:
        return Outcome(UNFINISHED, f"cut off: {last}", seconds)
    if status:
        return Outcome(FAILED, f"exit status {status}: {last}", seconds)
    if not all(re.search(proof, output) for proof in step.proofs):
        return Outcome(NOT_RUN, f"its log shows no finished check: {last}", seconds)
    return Outcome(PASSED, last, seconds)


def _start(step: Step, log: Path) -> subprocess.Popen[bytes]:
    """In a process group of its own, so that stopping it stops its workers. The emulator must not stand in."""
    environment = os.environ | {"ACL_CUPY_DEVICE": "cuda", "NO_COLOR": "1"}
    with log.open("wb", buffering=0) as output:
        output.write(os.fsencode(f"$ {shlex.join(step.command)}\n"))
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.STDOUT}
        # Not a new session: whoever kills this run's session must reach the steps, or they would keep the GPU busy.
        return subprocess.Popen(step.command, cwd=ROOT, env=environment, process_group=0, **streams)


def _stop(processes: Collection[subprocess.Popen[bytes]]) -> None:
    for request, patience in ((signal.SIGINT, GRACE_SECONDS), (signal.SIGKILL, 1)):
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, request)
        end = time.monotonic() + patience
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(end - time.monotonic(), 0))
