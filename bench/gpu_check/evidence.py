"""The two files that a run leaves. Both are replaced as it goes, so they are there however it ends."""

from __future__ import annotations

import contextlib
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..text import markdown_table
from .steps import Setting, Stage

SUMMARY, ARCHIVE = "summary.md", "evidence.zip"
PASSED, FAILED, UNFINISHED, NOT_RUN = "passed", "FAILED", "UNFINISHED", "NOT RUN"
_MOST_LOG_BYTES = 1 << 20  # so that the archive stays under 16 MiB, whatever the steps print


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""
    seconds: float = 0


class Evidence:
    def __init__(self, plan: Sequence[Stage], setting: Setting, folder: Path) -> None:
        self._setting, self._folder = setting, folder
        self._steps = {step.name: step for stage in plan for step in stage.steps}
        self.outcomes = dict.fromkeys(self._steps, Outcome(UNFINISHED, "it was not reached"))

    def log(self, step: str) -> Path:
        return self._setting.scratch / f"{step}.log"

    def unmet(self) -> list[str]:
        return [
            name for name, step in self._steps.items() if self.outcomes[name].verdict != PASSED and not step.optional
        ]

    def summary(self) -> str:
        rows, is_rehearsal = [], self._setting.is_rehearsal
        for name, (verdict, detail, seconds) in self.outcomes.items():
            if verdict == PASSED and is_rehearsal:
                verdict = f"rehearsed {self._steps[name].note}".strip()
            rows.append([name, verdict, f"{seconds:.0f}", detail])
        parts = [
            "# gpu-check: a rehearsal at tiny sizes, which measures nothing" if is_rehearsal else "# gpu-check",
            f"{ARCHIVE} has each step's log and the benchmark's results. Its info.log names the card.",
            markdown_table(["step", "verdict", ">seconds", "last line"], rows),
        ]
        if late := [name for name in self.unmet() if self.outcomes[name].verdict == UNFINISHED]:
            again = " ".join(["python -m bench.gpu_check", *["--rehearse"] * is_rehearsal, *late])
            parts.append(f"To give the unfinished steps more time: `{again}`")
        return "\n\n".join(parts) + "\n"

    def save(self) -> None:
        summary, draft, scratch = self.summary(), self._folder / "draft.part", self._setting.scratch
        with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(SUMMARY, summary)
            for file in sorted(scratch.rglob("*.*")):
                with contextlib.suppress(FileNotFoundError):  # the benchmark renames its own drafts
                    content = read_log(file) if file.suffix == ".log" else file.read_bytes()
                    archive.writestr(str(file.relative_to(scratch)), content)
        draft.replace(self._folder / ARCHIVE)
        draft.write_text(summary, encoding="utf-8")
        draft.replace(self._folder / SUMMARY)


def read_log(log: Path) -> str:
    """Of a long log, its start and its end."""
    with log.open("rb") as file:
        content = file.read(_MOST_LOG_BYTES // 2)
        if (left_out := log.stat().st_size - _MOST_LOG_BYTES) > 0:
            content += f"\n[{left_out} bytes are left out]\n".encode()
            file.seek(left_out, 1)
        return (content + file.read(_MOST_LOG_BYTES // 2)).decode(errors="replace")
