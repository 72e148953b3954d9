"""The sparse inputs: seeded families at any size, and a user's files. All are canonical fp32 CSR."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from numpy.random import Generator

from acl_cupy._support.files import SUFFIXES, load_matrix

Pattern = tuple[np.ndarray, np.ndarray, tuple[int, int]]  # rows, columns, shape
_ENTRIES_A_ROW = 16
_HALF_BAND = 32
_ROWS_AN_ENTRY = 64


def _mesh(size: int, _: Generator) -> Pattern:
    """A 27-point stencil on a cube."""
    side = max(round((size ** (1 / 3) + 2) / 3), 2)
    line = scipy.sparse.diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(side, side), dtype=np.float32)
    cube = scipy.sparse.kron(scipy.sparse.kron(line, line, format="coo"), line, format="coo")
    return cube.row, cube.col, cube.shape


def _banded(size: int, random: Generator) -> Pattern:
    """Half of the places in a band, so that two operands overlap in part."""
    n = max(size // _HALF_BAND, 2 * _HALF_BAND)
    rows, offsets = np.nonzero(random.random((n, 2 * _HALF_BAND), np.float32) < size / (n * 2 * _HALF_BAND))
    columns = rows + offsets - _HALF_BAND
    inside = (columns >= 0) & (columns < n)
    return rows[inside], columns[inside], (n, n)


def _scattered(entries: int, m: int, n: int, random: Generator) -> Pattern:
    return random.integers(0, m, entries), random.integers(0, n, entries), (m, n)


def _uniform(size: int, random: Generator) -> Pattern:
    n = max(size // _ENTRIES_A_ROW, 4 * math.isqrt(size))
    return _scattered(size, n, n, random)


def _power_law_rows(size: int, random: Generator) -> Pattern:
    """Row lengths fall off as 1 / rank."""
    _, columns, (n, _) = _uniform(size, random)
    return random.permutation(n)[(n ** random.random(size)).astype(np.int64) - 1], columns, (n, n)


def _power_law_columns(size: int, random: Generator) -> Pattern:
    columns, rows, shape = _power_law_rows(size, random)
    return rows, columns, shape


FAMILIES: dict[str, Callable[[int, Generator], Pattern]] = {
    "mesh": _mesh,
    "banded": _banded,
    "uniform": _uniform,
    "power-law rows": _power_law_rows,
    "power-law columns": _power_law_columns,
    "nearly empty": lambda size, random: _scattered(max(size // _ROWS_AN_ENTRY, 1), size, size, random),
    "one giant row": lambda size, random: _scattered(size, 1, 4 * size, random),  # last: a peer may take long
}


def generate(family: str, size: int, seed: int) -> Any:
    """About `size` entries, less those drawn twice. For the nearly empty family, `size` counts rows."""
    random = np.random.default_rng(seed)
    return _assemble(FAMILIES[family](size, random), random)


def from_file(path: Path, seed: int) -> Any:
    """The file's pattern with generated values, which no operator's speed depends on."""
    a = load_matrix(path).tocoo()
    return _assemble((a.row, a.col, a.shape), np.random.default_rng(seed))


def partner(a: Any, seed: int) -> Any:
    """What to add to a user's matrix: its transpose if it is square, or else its mirror image."""
    a = a.tocoo()
    rows, columns = (a.col, a.row) if a.shape[0] == a.shape[1] else (a.row, a.shape[1] - 1 - a.col)
    return _assemble((rows, columns, a.shape), np.random.default_rng(seed))


def _assemble(pattern: Pattern, random: Generator) -> Any:
    rows, columns, (m, n) = pattern
    keys = np.sort(rows.astype(np.int64) * n + columns)
    rows, columns = np.divmod(keys[np.diff(keys, prepend=-1) != 0], max(n, 1))
    pointers = np.concatenate([[0], np.bincount(rows, minlength=m).cumsum()])
    values = 1 + random.random(rows.size, np.float32)  # positive, so that SciPy's sum drops nothing
    return scipy.sparse.csr_array((values, columns.astype(np.int32), pointers.astype(np.int32)), shape=(m, n))


def find_files(paths: Sequence[Path]) -> dict[str, Path]:
    """The files, and those in the folders, by name. Files that share a name go by their path."""
    files: list[Path] = []
    for path in paths:
        if not path.exists():
            raise ValueError(f"{path}: no such file or folder")
        inside = (file for file in sorted(path.rglob("*")) if file.name.lower().endswith(SUFFIXES) and file.is_file())
        found = list(inside) if path.is_dir() else [path]
        if not found:
            raise ValueError(f"{path}: this folder holds no {', '.join(SUFFIXES)} file")
        files += [file for file in found if file not in files]
    names = Counter(file.name for file in files)
    return {file.name if names[file.name] == 1 else str(file): file for file in files}
