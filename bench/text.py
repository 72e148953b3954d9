"""Keeps any text, such as a file's name, plain in a terminal and in Markdown. Needs the standard library alone."""

from __future__ import annotations

import re
from collections.abc import Sequence

# Inline syntax, an underscore that can open or close emphasis, what starts a link by itself, and what starts a block.
_SYNTAX = re.compile(
    r"[\\`*\[\]|&~$#]|<(?![= ])|(?<![= ])>|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.|^[-+>]|[.)](?= )(?<=\d.)",
    re.IGNORECASE,
)
_UNDECODED_BYTES = range(0xDC80, 0xDD00)  # how Python holds the bytes of a name that are not UTF-8


def printable(text: str) -> str:
    """With escapes for line breaks, control characters and undecoded bytes."""
    return "".join(character if character.isprintable() else _spelled(character) for character in text)


def _spelled(character: str) -> str:
    code = ord(character)
    return f"\\x{code & 0xFF:x}" if code in _UNDECODED_BYTES else ascii(character)[1:-1]


def escaped(text: str) -> str:
    """As Markdown that shows just this text. No backslash keeps a@b.c from becoming a link; a word joiner does."""
    return _SYNTAX.sub(r"\\\g<0>", printable(text)).replace("@", "&#8288;@")


def markdown_table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A column that starts with > is aligned to the right."""
    rule = ["--:" if column.startswith(">") else "---" for column in columns]
    lines = [[column.removeprefix(">") for column in columns], rule, *(map(escaped, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
