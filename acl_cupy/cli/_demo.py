"""Runs the operators through the array API and checks each result."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import scipy.special

import acl_cupy

from .._support.references import expected_sum, relative_error, sparse_error, widened

ROWS, ENTRIES = 100_000, 1_000_000
VECTOR_LENGTH = 4_000_000
TOKENS, VOCABULARY = 64, 50_257
_SPECIFIED_ERROR = 1e-5


class Check(NamedTuple):
    operation: str
    operands: str
    result: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def check_operators() -> Iterator[Check]:
    random = np.random.default_rng(0)
    a, b = _random_matrix(random), _random_matrix(random)
    yield _check_sum("csrgeam2: 2A - 3B", a, b, 2, -3)
    yield _check_transpose("csr2csc", a, acl_cupy.csr2csc(a), a.tocsc())

    x, y = random.standard_normal((2, VECTOR_LENGTH), np.float32)
    u, v = x.view(np.complex64), y.view(np.complex64)
    for name, operands in (("dot", (x, y)), ("dot", (u, v)), ("vdot", (u, v))):
        result, expected = getattr(acl_cupy, name)(*operands), getattr(np, name)(*map(widened, operands))
        yield _check_scalar(name, f"{operands[0].size:,} {operands[0].dtype}", result, expected)

    student, teacher = random.standard_normal((2, TOKENS, VOCABULARY), np.float32)
    log_student, teacher = scipy.special.log_softmax(student, axis=1), scipy.special.softmax(teacher, axis=1)
    expected = (widened(teacher) * (np.log(widened(teacher)) - log_student)).sum() / TOKENS
    result = acl_cupy.kl_div(log_student, teacher, reduction="batchmean")
    yield _check_scalar("kl_div: batchmean", f"{TOKENS:,} x {VOCABULARY:,} {teacher.dtype}", result, expected)


def check_matrix(a: Any) -> Iterator[Check]:
    expected = a.T.tocsr()
    yield _check_transpose("transpose: A.T", a, acl_cupy.transpose(a), expected)
    if a.shape[0] == a.shape[1]:
        yield _check_sum("csrgeam2: A + A.T", a, expected)


def _random_matrix(random: np.random.Generator) -> Any:
    coordinates = tuple(random.integers(0, ROWS, (2, ENTRIES), np.int32))
    return scipy.sparse.coo_array((random.standard_normal(ENTRIES, np.float32), coordinates), (ROWS, ROWS)).tocsr()


def _summary(matrix: Any) -> str:
    return f"{matrix.shape[0]:,} x {matrix.shape[1]:,}, {matrix.nnz:,} {matrix.dtype}"


def _check_sum(operation: str, a: Any, b: Any, alpha: float = 1, beta: float = 1) -> Check:
    result = acl_cupy.csrgeam2(a, b, alpha, beta)
    with np.errstate(over="ignore"):  # a sum past the type's range is rightly infinite
        error = sparse_error(result, expected_sum(a, b, alpha, beta).astype(result.dtype))
    return Check(operation, _summary(a), f"{result.nnz:,} entries", error, 4 * float(np.finfo(result.dtype).eps))


def _check_transpose(operation: str, a: Any, result: Any, expected: Any) -> Check:
    same_bits = result.shape == expected.shape and result.data.tobytes() == expected.data.tobytes()
    error = sparse_error(result, expected) if same_bits else math.inf
    return Check(operation, _summary(a), f"{result.nnz:,} entries", error, 0)


def _check_scalar(operation: str, operands: str, result: Any, expected: Any) -> Check:
    return Check(operation, operands, f"{result.item():.6g}", relative_error(result, expected), _SPECIFIED_ERROR)
