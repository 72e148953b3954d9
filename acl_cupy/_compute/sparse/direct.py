"""A short cut for the commonest operand: a CuPy CSR matrix with packed arrays and int32 indices.

It launches the same kernels in about half the Python time, which is most of a small call. Each function gives None for
anything else, errors included, and the general route then takes over.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from ..._interop import context_for
from ..._ops.plan import packed_spec
from ..._ops.sizes import INT32_MAX
from ..._ops.sparse import contents, csr2csc, csrgeam2
from ..._ops.sparse.csr import Csr
from ..._ops.types import C_NAMES
from .call import INT32
from .containers import CUPY, build_matrix, is_flagged_canonical

_FACTOR_TYPES = (int, float)
_FINDINGS_WORDS = len(contents.Findings._fields)


def _pattern(matrix: Any) -> Csr | None:
    library = sys.modules.get(CUPY)
    if library is None or type(matrix) not in (library.csr_matrix, library.csr_array):
        return None
    shape, values, pointers, indices = matrix.shape, matrix.data, matrix.indptr, matrix.indices
    if not (
        len(shape) == 2
        and min(shape) > 0
        and type(values) is type(pointers) is type(indices) is sys.modules["cupy"].ndarray
    ):
        return None
    at_values, at_pointers, at_indices, size = values.data, pointers.data, indices.data, values.itemsize
    is_plain = (
        pointers.dtype == INT32 == indices.dtype
        and pointers.strides == indices.strides == (4,)
        and values.strides == (size,)
        and pointers.size == shape[0] + 1
        and values.size == indices.size
        and max(*shape, values.size) <= INT32_MAX
        and at_values.device_id == at_pointers.device_id == at_indices.device_id
        and not (at_values.ptr % size or (at_pointers.ptr | at_indices.ptr) % 4)
    )
    return Csr(at_pointers.ptr, at_indices.ptr, values.size) if is_plain else None


def by_columns(a: Any, layout: str) -> Any:
    pattern = _pattern(a)
    if pattern is None or a.data.itemsize not in csr2csc.WORDS or contents.checks_enabled():
        return None
    values, (rows, columns), entries = a.data, a.shape, pattern.entries
    context, size = context_for("a.data", values), values.itemsize
    pointers, indices = context.empty(packed_spec((columns + 1,), INT32)), context.empty(packed_spec((entries,), INT32))
    out, stream = context.empty(packed_spec((entries,), values.dtype)), context.stream
    nbytes = csr2csc.workspace_bytes(columns, entries, size, stream.card.multiprocessors)
    outputs = pointers.address, indices.address, out.address, nbytes and context.scratch(nbytes)
    csr2csc.transpose(stream, rows, columns, pattern, values.data.ptr, size, *outputs)
    flag = "has_canonical_format" if is_flagged_canonical(a) else "has_sorted_indices"
    kind = getattr(sys.modules[CUPY], type(a).__name__.replace("csr", layout))
    arrays = context.deliver(pointers), context.deliver(indices), context.deliver(out)
    return build_matrix(kind, (rows, columns) if layout == "csc" else (columns, rows), *arrays, {flag: True})


def add(a: Any, b: Any, alpha: Any, beta: Any) -> Any:
    first, second = _pattern(a), _pattern(b)
    if first is None or second is None or a.shape != b.shape or contents.checks_enabled():
        return None
    values_a, values_b, (rows, columns), dtype = a.data.data, b.data.data, a.shape, a.data.dtype
    if not (dtype == b.data.dtype in C_NAMES and values_a.device_id == values_b.device_id):
        return None
    if not (type(alpha) in _FACTOR_TYPES and type(beta) in _FACTOR_TYPES and max(abs(alpha), abs(beta)) < 1e300):
        return None
    context = context_for("a.data", a.data)
    stream = context.stream
    if stream.is_capturing():
        return None

    unproven = [pattern for matrix, pattern in ((a, first), (b, second)) if not is_flagged_canonical(matrix)]
    words = 1 + _FINDINGS_WORDS * len(unproven)
    report = context.scratch(4 * words + csrgeam2.most_scratch_bytes(stream.card.multiprocessors))
    scratch, pointers = report + 4 * words, context.empty(packed_spec((rows + 1,), INT32))
    if unproven:
        contents.clear(stream, report, 4 * words)
    for index, pattern in enumerate(unproven):
        contents.inspect(stream, rows, columns, pattern, report + 4 + 4 * _FINDINGS_WORDS * index)
    csrgeam2.count(stream, rows, first, second, pointers.address, 0, report, scratch)
    entries, *findings = stream.read(report, words, np.uint32).tolist()
    if entries > INT32_MAX or min(findings, default=contents.NO_FAULT) != contents.NO_FAULT:
        return None

    indices, out = context.empty(packed_spec((entries,), INT32)), context.empty(packed_spec((entries,), dtype))
    c, factors = Csr(pointers.address, indices.address, entries), (csrgeam2.scalar(alpha), csrgeam2.scalar(beta))
    csrgeam2.fill(stream, rows, first, second, c, dtype, values_a.ptr, values_b.ptr, out.address, *factors, scratch)
    return build_matrix(type(a), a.shape, pointers.owner, indices.owner, out.owner, {"has_canonical_format": True})
