"""Reads matrix files as streams. SciPy's Matrix Market reader is not used: it takes 1,5 for 1, and can crash."""

import bz2
import contextlib
import gzip
import io
import json
import os
import re
import warnings
from decimal import Decimal
from typing import Any

import numpy as np
import scipy.sparse

from .._core.sizes import INT32_MAX
from .text import one_line

SUFFIXES = (".mtx", ".mtx.gz", ".mtx.bz2", ".npz")
_SPARE_TEXT, _TEXT_PER_ENTRY, _SPARE_ENTRIES = 2**22, 1024, 2**20  # limits, so that no small file fills memory
_FIELDS = {"complex": "(2,)f8", "pattern": "(0,)f8", "integer": "i8", "unsigned-integer": "u8"}  # or a real's "f8"
_MIRRORS: dict[str, Any] = {"symmetric": np.positive, "skew-symmetric": np.negative, "hermitian": np.conj}
_BANNER = rf"(coordinate|array)\s+(real|double|float|{'|'.join(_FIELDS)})\s+(general|{'|'.join(_MIRRORS)})\b"
_SPELLINGS = str.maketrans("dD\N{MINUS SIGN}\x1a", "ee- ")  # Fortran's exponents, and the mark that ends a DOS file
_BARE_EXPONENT = re.compile(r"\.\d++(?=[-+]\d{3}\b)")  # Fortran drops the letter for three digits: 0.5-100


class MatrixFileError(ValueError):
    """One line that names the file and the cause."""


def load_matrix(path: str | os.PathLike[str]) -> scipy.sparse.csr_array:
    """The file's matrix, with sorted rows and duplicates summed. Its first bytes decide the format, not its name."""
    try:
        with open(path, "rb") as file:
            stream: Any = gzip.GzipFile(fileobj=file) if file.peek().startswith(b"\x1f\x8b") else file
            stream = bz2.BZ2File(stream) if stream.peek(3).startswith(b"BZh") else stream
            _require(stream.peek(512)[257:262] != b"ustar", "this is a tar archive: unpack it and name the .mtx file")
            if stream.peek(2).startswith(b"PK"):
                stored = _read_npz(stream if file.seekable() else io.BytesIO(stream.read()))
            else:
                with io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), "replace") as text:
                    stored = _read_matrix_market(text)
        (matrix := scipy.sparse.csr_array(stored)).sum_duplicates()
    except Exception as error:  # the readers and decompressors raise many kinds for a damaged file
        cause = "the matrix does not fit in memory" if isinstance(error, MemoryError) else one_line(error)
        raise MatrixFileError(f"{path}: {getattr(error, 'strerror', None) or cause}") from error
    return matrix


def _require(holds: object, cause: str) -> None:
    if not holds:
        raise ValueError(cause)


def _most_entries(shape: tuple[int, ...]) -> int:
    _require(len(shape) == 2, f"expected a matrix, but its shape is {shape}")
    _require(max(shape) <= INT32_MAX, f"its shape is {shape}, and the limit is {INT32_MAX:,} rows or columns")
    return shape[0] * shape[1] + max(shape) + _SPARE_ENTRIES


def _read_npz(stream: Any) -> Any:
    with np.load(stream) as archive:
        sizes = {member.filename: member.file_size for member in archive.zip.infolist()}
        _require(sizes.get("shape.npy", 1024) < 1024, "this archive was not written by scipy.sparse.save_npz")
        shape = tuple(archive["shape"].tolist())
    _require(max(sizes.values()) <= 16 * _most_entries(shape), f"its arrays are far too large for its shape, {shape}")
    stream.seek(0)
    if hasattr(matrix := scipy.sparse.load_npz(stream), "indptr"):  # SciPy's conversions trust these arrays
        _require((np.diff(matrix.indptr) >= 0).all(), "its index pointers decrease")
        matrix.check_format(full_check=True)
    return matrix


def _whole_lines(text: io.TextIOWrapper) -> str:
    chunk = text.read(_SPARE_TEXT)
    return chunk + text.readline(_SPARE_TEXT - len(chunk.rpartition("\n")[2]))  # which bounds a line too


def _read_matrix_market(text: io.TextIOWrapper) -> Any:
    chunk = _whole_lines(text)
    if not (banner := re.match(rf"(?i)\s*%%?MatrixMarket\s+matrix\s+{_BANNER}", chunk)):
        raise ValueError(f"neither a Matrix Market file nor a SciPy .npz file: it starts with {chunk[:60]!r}")
    layout, field, symmetry = map(str.lower, banner.groups())
    is_sparse, is_skew = layout == "coordinate", symmetry == "skew-symmetric"
    sizes = re.search(r"(?m)^[^\S\n]*([^%\s][^%\n]*).*", chunk)  # the first line that is not blank or a comment
    if not sizes or len(counts := sizes[1].split()) != 2 + is_sparse or not all(map(str.isdecimal, counts)):
        cause = f"is {sizes[0][:60]!r}, not {2 + is_sparse} counts" if sizes else "is missing from the first 4 MiB"
        raise ValueError(f"the line of sizes after the header {cause}")
    m, n = shape = int(counts[0]), int(counts[1])
    _require(m == n or symmetry == "general", f"a {symmetry} matrix must be square, but this one is {m} x {n}")
    declared = int(counts[2]) if is_sparse else m * n if symmetry == "general" else n * (n + 1) // 2 - n * is_skew
    most, parts, found, length = min(declared, _most_entries(shape)), [], 0, 0
    line, chunk = 1 + chunk.count("\n", 0, sizes.end()), chunk[sizes.end() :] or "\n"
    while chunk:
        parts.append(_entries(chunk, line, shape if is_sparse else (), f"{layout} {field}"))
        line, found, length = line + chunk.count("\n"), found + parts[-1].size, length + len(chunk)
        _require(found <= most, f"it holds more than {most:,} entries, the most that its header allows")
        _require(length <= _SPARE_TEXT + _TEXT_PER_ENTRY * found, "its text passes the limit, 4 MiB + 1 KiB per entry")
        chunk = _whole_lines(text)
    _require(found == declared, f"its header declares {declared:,} entries, but it holds {found:,}")
    places, values = (np.concatenate([part[name] for part in parts]) for name in ("place", "value"))
    values = np.ones(found) if field == "pattern" else values.view(complex)[:, 0] if field == "complex" else values
    if not is_sparse:  # it lists the columns, or their lower parts
        columns, rows = np.divmod(np.arange(found), m or 1) if symmetry == "general" else np.triu_indices(n, is_skew)
        places, values = np.c_[rows, columns][values != 0] + 1, values[values != 0]
    rows, columns = places = places.T.astype(np.int32) - 1
    if symmetry != "general":
        keys, mirrored = places.max(axis=0) * np.int64(n) + places.min(axis=0), rows != columns
        for key in np.intersect1d(keys[rows < columns], keys[rows > columns]):  # its value would be doubled
            raise ValueError(f"it is {symmetry}, yet lists both ({key // n + 1}, {key % n + 1}) and its mirror image")
        places, values = np.c_[places, places[::-1, mirrored]], np.r_[values, _MIRRORS[symmetry](values[mirrored])]
    return scipy.sparse.coo_array((values, tuple(places)), shape)


def _entries(text: str, line: int, shape: tuple[int, ...], kind: str) -> np.ndarray:
    """The entries in whole lines, of which the first has that number. A bad line is found by halving the text."""
    record = np.dtype([("place", "f8", (len(shape),)), ("value", _FIELDS.get(kind.split()[1], "f8"))])
    lines = io.StringIO(_BARE_EXPONENT.sub(r"\g<0>e", text.translate(_SPELLINGS)))
    exact: Any = {-1: _integer} if "integer" in kind else None
    hint = " (a decimal mark must be a point, and a separator a space)" if "," in text else ""
    cause = f"is not an entry of a file declared as {kind}{hint}"
    with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):  # NumPy warns of blank text
        places = (entries := np.loadtxt(lines, record, "%", converters=exact, ndmin=1))["place"]
        if ((places >= 1) & (places <= shape) & (places == places.round())).all():
            return entries
        cause = f"is at no place in a matrix of shape {shape}: the format counts from 1"
    half = text.rfind("\n", 0, len(text) // 2) + 1 or text.find("\n", 0, -1) + 1
    _require(half, f"line {line}: {text.strip()[:60]!r} {cause}")
    _entries(text[:half], line, shape, kind)
    return _entries(text[half:], line + text.count("\n", 0, half), shape, kind)


def _integer(spelling: str) -> int:
    _require((number := Decimal(spelling)).adjusted() < 20 and number == int(number), "not an integer of 64 bits")
    return int(number)
