"""The sparse inputs: seeded families at any size, and a user's files. All are canonical fp32 CSR."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.random import Generator

from acl_cupy._support.files import SUFFIXES, load_matrix

from ..text import printable

_ENTRIES_PER_ROW = 16
_HALF_BAND = 32
_ROWS_PER_ENTRY = 64
_SPARE_BITS = 3


class Pattern(NamedTuple):
    pointers: np.ndarray
    columns: np.ndarray
    shape: tuple[int, int]


def _from_sorted(places: np.ndarray, shape: tuple[int, int]) -> Pattern:
    """From rising values of row * n + column, less their repeats. New pages are dear, so `places` is overwritten."""
    repeats, columns = np.flatnonzero(places[1:] == places[:-1]), np.empty(places.size, np.int32)
    rows, _ = np.divmod(places, max(shape[1], 1), out=(places, columns), casting="unsafe")
    lengths = np.bincount(rows, minlength=shape[0])
    np.subtract.at(lengths, rows[repeats], 1)
    return Pattern(np.concatenate([[0], lengths.cumsum()]), np.delete(columns, repeats), shape)


def _from_places(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> Pattern:
    return _from_sorted(np.sort(rows.astype(np.int64) * shape[1] + columns), shape)


def _from_diagonals(offsets: np.ndarray, present: np.ndarray) -> Pattern:
    """`present[row, k]` says whether the row has the column `row + offsets[k]`."""
    n = len(present)
    columns = np.add.outer(np.arange(n, dtype=np.int32), offsets.astype(np.int32))
    present &= columns.view(np.uint32) < n
    pointers = np.concatenate([[0], present.sum(axis=1, dtype=np.uint8).cumsum(dtype=np.int64)])
    return Pattern(pointers, columns.take(np.flatnonzero(present)), (n, n))


@functools.lru_cache(maxsize=1)  # both operands of a sum have it
def _mesh(size: int) -> Pattern:
    """A 27-point stencil on a cube."""
    side, steps = max(round((size ** (1 / 3) + 2) / 3), 2), np.array([-1, 0, 1])
    line = np.isin(np.add.outer(np.arange(side), steps), range(side))
    offsets = np.add.outer(np.add.outer(side * side * steps, side * steps), steps)
    return _from_diagonals(offsets.ravel(), np.kron(line, np.kron(line, line)))


def _banded(size: int, random: Generator) -> Pattern:
    """Half of the places in a band, so that two operands overlap in part."""
    n = max(size // _HALF_BAND, 2 * _HALF_BAND)
    draws = np.frombuffer(random.bytes(n * 2 * _HALF_BAND), np.uint8).reshape(n, -1)
    present = draws < round(256 * size / draws.size)
    return _from_diagonals(np.arange(-_HALF_BAND, _HALF_BAND), present)


def _scattered(entries: int, shape: tuple[int, int], random: Generator, shares: Any = (1,)) -> Pattern:
    """Random places, of which equal bands of rows get these shares. Adding up exponential gaps spares the sort."""
    draws = random.standard_exponential(entries + 1)
    np.cumsum(draws, out=draws)
    edges = np.concatenate([[0], np.cumsum(shares)]) * (draws[-1] / np.sum(shares))
    places = draws.view(np.int64)[:-1]
    places[:] = np.interp(draws[:-1], edges, np.linspace(0, math.prod(shape), edges.size))
    return _from_sorted(places, shape)


def _square(size: int) -> tuple[int, int]:
    n = max(size // _ENTRIES_PER_ROW, 4 * math.isqrt(size))
    return n, n


def _power_law_rows(size: int, random: Generator) -> Pattern:
    """Row lengths fall off as 1 / rank."""
    ranks = 1 + random.permutation(_square(size)[0])
    return _scattered(size, _square(size), random, np.log1p(1 / ranks))


def _power_law_columns(size: int, random: Generator) -> Pattern:
    pointers, rows, shape = _power_law_rows(size, random)
    a = scipy.sparse.csc_array((np.ones(rows.size, bool), rows, pointers.astype(np.int32)), shape=shape).tocsr()
    return Pattern(a.indptr, a.indices, shape)


FAMILIES: dict[str, Callable[[int, Generator], Pattern]] = {
    "mesh": lambda size, _: _mesh(size),
    "banded": _banded,
    "uniform": lambda size, random: _scattered(size, _square(size), random),
    "power-law rows": _power_law_rows,
    "power-law columns": _power_law_columns,
    "nearly empty": lambda size, random: _scattered(max(size // _ROWS_PER_ENTRY, 1), (size, size), random),
    "one giant row": lambda size, random: _scattered(size, (1, 4 * size), random),  # last: a peer may take long
}
LOCAL_FAMILIES = ("mesh", "banded")
REGULAR_FAMILIES = (*LOCAL_FAMILIES, "uniform")  # the others are skewed


@functools.lru_cache(maxsize=2)  # the transpose follows the sum, and takes its first operand
def generate(family: str, size: int, seed: int) -> Any:
    """About `size` entries, less those drawn twice. For the nearly empty family, `size` counts rows."""
    random = np.random.default_rng(seed)
    return _with_values(FAMILIES[family](size, random), random)


def from_file(path: Path, seed: int) -> Any:
    """The file's pattern with generated values, which no operator's speed depends on."""
    a = load_matrix(path).tocoo()
    return _with_values(_from_places(a.row, a.col, a.shape), np.random.default_rng(seed))


def partner(a: Any, seed: int) -> Any:
    """What to add to a user's matrix: its transpose if it is square, or else its mirror image."""
    a = a.tocoo()
    rows, columns = (a.col, a.row) if a.shape[0] == a.shape[1] else (a.row, a.shape[1] - 1 - a.col)
    return _with_values(_from_places(rows, columns, a.shape), np.random.default_rng(seed))


def values_in_one_to_two(count: int, random: Generator) -> np.ndarray:
    """Positive, so that SciPy drops no sum. The last bits are 0, so that fp32 adds eight exactly, in any order."""
    values = random.integers(0, 2**23 >> _SPARE_BITS, count, np.uint32)
    values <<= _SPARE_BITS
    values |= np.float32(1).view(np.uint32)
    return values.view(np.float32)


def _with_values(pattern: Pattern, random: Generator) -> Any:
    values = values_in_one_to_two(pattern.columns.size, random)
    return scipy.sparse.csr_array((values, pattern.columns, pattern.pointers.astype(np.int32)), shape=pattern.shape)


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
    return {printable(file.name if names[file.name] == 1 else str(file)): file for file in files}
