"""The result file, and where it goes."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

FORMAT, VERSION = "acl_cupy-bench", 1
FILENAME = "results.json"
OURS, COPY, YARDSTICK = "acl_cupy", "device copy", "numpy.sum"
PYTHON_TIME = "python time"
_HOME = Path(__file__).resolve().parent / "results"


@dataclass
class Row:
    """One contender on one case. Only a row whose status is ok has a time."""

    operator: str
    level: str
    input: str
    contender: str
    status: str = "ok"  # or missing, failed or wrong
    note: str = ""
    entries: int = 0
    floor_bytes: int = 0
    samples: int = 0
    seconds: float = 0
    lower_quartile: float = 0
    upper_quartile: float = 0
    error: float | None = None
    workspace_bytes: int | None = None
    peak_bytes: int | None = None

    def set_times(self, times: list[float]) -> None:
        self.samples = len(times)
        self.lower_quartile, self.seconds, self.upper_quartile = np.percentile(times, [25, 50, 75]).tolist()

    @property
    def case(self) -> tuple[str, str, str]:
        return self.operator, self.level, self.input

    @property
    def plain_case(self) -> tuple[str, str, str]:
        """The case that this one is a variant of: "csr2csc" for "csr2csc, int64"."""
        return self.operator, self.level, self.input.partition(", ")[0]

    @property
    def is_ours(self) -> bool:
        return self.contender == OURS

    @property
    def is_fault(self) -> bool:
        """Whether this library, or an input, went wrong. A peer's trouble is no fault of the run."""
        return self.status in ("failed", "wrong") and (self.is_ours or not self.contender)

    @property
    def gigabytes_per_second(self) -> float:
        return self.floor_bytes / self.seconds / 1e9


Cases = dict[tuple[str, str, str], dict[str, Row]]  # by operator, level and input, then by contender


@dataclass
class Results:
    machine: dict[str, str]
    size: str
    started: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    complete: bool = False
    rows: list[Row] = field(default_factory=list)

    @property
    def on_gpu(self) -> bool:
        return self.machine["device"] == "cuda"

    @property
    def caption(self) -> str:
        """Goes on every table and plot."""
        if self.on_gpu:
            return f"{self.machine['card']}, CUDA driver {self.machine['CUDA driver']}"
        return f"CPU emulator on {self.machine['processor']}: these are NOT GPU speeds"

    def timed(self) -> Cases:
        """The rows that have a time, by case and contender."""
        cases: Cases = {}
        for row in self.rows:
            if row.status == "ok":
                cases.setdefault(row.case, {})[row.contender] = row
        return cases

    def save(self, folder: Path) -> None:
        document = {"format": FORMAT, "version": VERSION, "caption": self.caption, **asdict(self)}
        draft = folder / f"{FILENAME}.part"
        draft.write_text(json.dumps(document, indent=1, allow_nan=False) + "\n", encoding="utf-8")
        draft.replace(folder / FILENAME)

    @classmethod
    def load(cls, path: Path) -> Results:
        path = path / FILENAME if path.is_dir() else path
        try:
            document = json.loads(path.read_bytes())
            if document["format"] != FORMAT:
                raise KeyError("format")
            if document["version"] == VERSION:
                results = cls(**_known(cls, document))
                results.rows = [Row(**_known(Row, row)) for row in document["rows"]]
                if results.caption:  # raises if the machine is not described
                    return results
        except OSError as error:
            raise ValueError(f"{path}: {error.strerror}") from error
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path}: not a result file of this benchmark") from error
        raise ValueError(f"{path}: its format is version {document['version']}, and this benchmark reads {VERSION}")


def _known(record: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Fields may be added without a new version."""
    return {known.name: values[known.name] for known in fields(record) if known.name in values}


def new_folder(chosen: Path | None, label: str) -> Path:
    """A folder that holds nothing yet, so that no run overwrites another."""
    try:
        if chosen:
            chosen.mkdir(parents=True, exist_ok=True)
            if any(chosen.iterdir()):
                raise ValueError(f"{chosen} is not empty, and results are never overwritten")
            return chosen
        _HOME.mkdir(exist_ok=True)
        name = f"{datetime.now(UTC):%Y-%m-%d-%H%M}-{slug(label)}"
        for attempt in itertools.count(1):
            try:
                (folder := _HOME / (name if attempt == 1 else f"{name}-{attempt}")).mkdir()
                break
            except FileExistsError:
                continue
    except OSError as error:
        raise ValueError(f"cannot write results to {chosen or _HOME}: {error.strerror}") from error
    return folder


def slug(text: str) -> str:
    return re.sub(r"\W+", "-", text.lower()).strip("-")


def distinct(values: Iterable[Any]) -> list[Any]:
    return list(dict.fromkeys(values))
