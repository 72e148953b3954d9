"""Sparse inputs of every shape of skew, and SciPy's answers for them."""

import numpy as np
import scipy.sparse as sp

from tests.processes import ROOT

# A clone with no real matrices beside it takes its own small one, so that their tests are not skipped.
SHARED_MATRICES = sorted(ROOT.parent.glob("shared/matrices/*.mtx")) or [ROOT / "bench/gpu_check/rehearsal.mtx"]


def from_pairs(rng, rows, columns, shape):
    """Canonical CSR; pairs that repeat become one entry."""
    matrix = sp.coo_array((np.ones(len(rows), "f4"), (rows, columns)), shape=shape).tocsr()
    matrix.indptr, matrix.indices = matrix.indptr.astype("i4"), matrix.indices.astype("i4")
    matrix.data = rng.standard_normal(matrix.nnz, "f4")
    return matrix


def exactly(rng, m, n, nnz):
    """Canonical, uniform, and with exactly `nnz` entries."""
    return from_pairs(rng, *np.divmod(rng.choice(m * n, nnz, replace=False), n), (m, n))


def skewed(rng, size, count):
    """Indices whose frequency falls off as 1 / rank."""
    return rng.permutation(size)[(size ** rng.random(count)).astype(int) - 1]


def unsorted(rng, rows, columns, shape):
    """CSR that keeps the pairs of each row in the order given, duplicates too."""
    pointers = np.concatenate([[0], np.cumsum(np.bincount(rows, minlength=shape[0]))])
    columns = np.asarray(columns)[np.argsort(rows, kind="stable")]
    return sp.csr_array((rng.standard_normal(len(rows), "f4"), columns, pointers), shape=shape)


def triplet_sum(a, b, alpha=1, beta=1):
    """The sum with its zeros kept, which SciPy's own `+` drops."""
    a, b = a.tocoo(), b.tocoo()
    pairs = np.concatenate([a.row, b.row]), np.concatenate([a.col, b.col])
    return sp.coo_array((np.concatenate([alpha * a.data, beta * b.data]), pairs), shape=a.shape).tocsr()


def junk_indices(rng, valid, limit):
    """Ways in which an int32 array that should look like `valid` goes wrong."""
    size = len(valid)
    extremes = [-(2**31), -1, 0, 1, limit - 1, limit, limit + 1, 2**31 - 1]
    flawed = np.where(rng.random(size) < 0.02, rng.choice(extremes, size), valid)
    kinds = [rng.choice(extremes, size), rng.integers(0, limit + 1, size), valid[::-1], flawed, np.zeros(size)]
    return [np.asarray(kind).astype("i4") for kind in kinds]
