"""Opens matrix files with SciPy's readers.

SciPy's Matrix Market reader ignores whatever follows the digits that it understands, so it takes 1,5 for 1, and some
unfinished files crash it. It is therefore handed only text that has been tidied and screened here.
"""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse

from .._ops.sizes import INT32_MAX
from .text import one_line

SUFFIXES = (".mtx", ".mtx.gz", ".mtx.bz2", ".npz")

_DECOMPRESSORS = {b"\x1f\x8b": gzip.decompress, b"BZh": bz2.decompress}
_ZIP_MAGIC, _TAR_MAGIC, _TAR_MAGIC_OFFSET = b"PK", b"ustar", 257
_BANNER = b"%%MatrixMarket"
_END_OF_FILE, _NO_BREAK_SPACE = b"\x1a", b"\xc2\xa0"
_COMMENTS_AND_SIZES = re.compile(rb"(?:[ \t]*(?:%.*)?\n)*.*\n")
_INDEX, _INTEGER = rb"-?\d+", rb"-?\d+(?:\.0*)?"
_REAL = rb"-?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:[eE]-?\d+)?|(?i:inf(?:inity)?|nan))"
_VALUES = {"pattern": [], "integer": [_INTEGER], "unsigned-integer": [_INTEGER], "complex": [_REAL, _REAL]}
_FORTRAN_EXPONENTS = bytes.maketrans(b"dD", b"eE")


class MatrixFileError(ValueError):
    """One line that names the file and the cause."""


def load_matrix(path: str | os.PathLike[str]) -> scipy.sparse.csr_array:
    """The file's matrix, with sorted rows and duplicates summed. Its first bytes decide the format, not its name."""
    try:
        content = Path(path).read_bytes()
        for magic, decompress in _DECOMPRESSORS.items():
            if content.startswith(magic):
                content = decompress(content)
        stored = _read_npz(content) if content.startswith(_ZIP_MAGIC) else _read_matrix_market(content)
        if max(stored.shape) > INT32_MAX:
            raise ValueError(f"its shape is {stored.shape}, and the limit is {INT32_MAX:,} rows or columns")
        matrix = scipy.sparse.csr_array(stored)
        matrix.sum_duplicates()
    except MemoryError:
        raise MatrixFileError(f"{path}: the matrix does not fit in memory") from None
    except Exception as error:  # the readers and decompressors raise many kinds for a damaged file
        raise MatrixFileError(f"{path}: {getattr(error, 'strerror', None) or one_line(error)}") from error
    return matrix


def _read_npz(content: bytes) -> Any:
    with np.load(io.BytesIO(content)) as archive:
        if "format" not in archive:
            raise ValueError("this archive was not written by scipy.sparse.save_npz")
    matrix = scipy.sparse.load_npz(io.BytesIO(content))
    if matrix.ndim != 2:
        raise ValueError(f"expected a matrix, but its shape is {matrix.shape}")
    if hasattr(matrix, "indptr"):  # SciPy's conversions trust these arrays
        if (np.diff(matrix.indptr) < 0).any():
            raise ValueError("its index pointers decrease")
        matrix.check_format(full_check=True)
    return matrix


def _read_matrix_market(content: bytes) -> Any:
    header, body = _tidy(content)
    rows, columns, entries, layout, field, symmetry = scipy.io.mminfo(io.BytesIO(header))
    if symmetry != "general" and rows != columns:
        raise ValueError(f"a {symmetry} matrix must be square, but this one is {rows} x {columns}")
    sparse = layout == "coordinate"
    if not sparse and symmetry != "general":
        entries = rows * (rows - 1 if symmetry == "skew-symmetric" else rows + 1) // 2
    words = [_INDEX] * (2 * sparse) + _VALUES.get(field, [_REAL])
    _screen(body, words, entries, first_line=header.count(b"\n") + 1, kind=f"{layout} {field}")
    if not entries:
        return scipy.sparse.coo_array((rows, columns), dtype=complex if field == "complex" else float)
    matrix = scipy.sparse.coo_array(scipy.io.mmread(io.BytesIO(header + body), spmatrix=False))
    if sparse and symmetry != "general":
        _refuse_mirrored_entries(matrix, entries, symmetry)
    return matrix


def _tidy(content: bytes) -> tuple[bytes, bytes]:
    """The header and the entries, spelled as SciPy wants them, with every line ended and in its place."""
    if content.startswith(_TAR_MAGIC, _TAR_MAGIC_OFFSET):
        raise ValueError("this is a tar archive: unpack it and name the .mtx file inside")
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        content = content.decode("utf-16").encode()
    content = content.removeprefix(codecs.BOM_UTF8).rstrip(_END_OF_FILE).replace(_NO_BREAK_SPACE, b" ")
    content = re.sub(rb"\r+\n?", b"\n", content) + b"\n"
    banner = re.match(rb"(\s*)%%?MatrixMarket(.*\n)", content, re.IGNORECASE)
    if not banner:
        raise ValueError(f"neither a Matrix Market file, which starts with {_BANNER.decode()}, nor a SciPy .npz file")
    sizes = _COMMENTS_AND_SIZES.match(content, banner.end())
    if not sizes or not re.fullmatch(rb"\s*\d+(?:\s+\d+){1,2}\s*", size_line := sizes[0][:-1].rpartition(b"\n")[2]):
        raise ValueError("the line of sizes after the header is missing, or is not whole numbers with spaces between")
    comments = b"%\n" * (banner[1].count(b"\n") + sizes[0].count(b"\n") - 1)
    body = content[sizes.end() :]
    if b"%" in body:
        body = re.sub(rb"%.*", b"", body)
    header = b"%s%s%s%s\n" % (_BANNER, banner[2].lower(), comments, size_line)
    return header, re.sub(rb"\+(?<![^\seE]\+)(?=[\d.iI])", b"", body.translate(_FORTRAN_EXPONENTS))


def _screen(body: bytes, words: list[bytes], entries: int, first_line: int, kind: str) -> None:
    """Refuses a line that is neither blank nor `words`, and another number of lines than the header declares."""
    body = b"\n" + body  # a search is much faster for a pattern that starts with a literal
    if bad := re.search(rb"\n(?![ \t]*(?:%s[ \t]*)?\n)(.+)" % rb"[ \t]+".join(words), body):
        line, text = first_line + body.count(b"\n", 0, bad.start()), bad[1][:60].decode(errors="replace")
        hint = " (a decimal mark must be a point, and a separator a space)" if "," in text else ""
        raise ValueError(f"line {line}: {text!r} is not an entry of a file declared as {kind}{hint}")
    found = body.count(b"\n") - 1 - len(re.findall(rb"\n[ \t]*(?=\n)", body))
    if found != entries:
        raise ValueError(f"its header declares {entries:,} entries, but it holds {found:,}")


def _refuse_mirrored_entries(matrix: Any, entries: int, symmetry: str) -> None:
    """SciPy appends each entry's mirror image, which doubles the values of a file that already lists both."""
    rows, columns = (index[:entries].astype(np.int64) for index in matrix.coords)
    keys = np.maximum(rows, columns) * matrix.shape[0] + np.minimum(rows, columns)
    above, below = keys[rows < columns], keys[rows > columns]
    if above.size and (both := np.intersect1d(above, below)).size:
        row, column = (index + 1 for index in divmod(int(both[0]), matrix.shape[0]))
        raise ValueError(f"it is {symmetry}, yet lists both ({row}, {column}) and its mirror image: declare it general")
