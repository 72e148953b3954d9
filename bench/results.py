"""The result file."""

from __future__ import annotations

import json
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
METHOD = 3  # raised when the same code would get other times; a file that names none has 1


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
    matrix_rows: int = 0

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
    def spread(self) -> float:
        """The interquartile range, as a share of the median."""
        return (self.upper_quartile - self.lower_quartile) / self.seconds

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
    method: int = METHOD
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
                results = cls(**_known(cls, {"method": 1} | document))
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


def distinct(values: Iterable[Any]) -> list[Any]:
    return list(dict.fromkeys(values))
