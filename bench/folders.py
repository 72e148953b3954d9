"""Where results go. Needs the standard library alone."""

from __future__ import annotations

import itertools
import re
from datetime import UTC, datetime
from pathlib import Path

# In a wheel this package lies inside acl_cupy, where nobody would look for results.
_HOME = Path(__file__).resolve().parent / "results" if __package__ == "bench" else Path("bench-results")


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
