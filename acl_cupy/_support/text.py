"""Text for a terminal."""

from __future__ import annotations

from collections.abc import Container, Sequence


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def aligned(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> str:
    """Rows of cells as columns. Those numbered in `right` are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{'>' if index in right else '<'}{width}" for index, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)
