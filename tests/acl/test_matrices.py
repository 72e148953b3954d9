"""Real matrices, where a copy of them lies beside the checkout."""

from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

from .operators import ALG1, DEFAULT, Sum, Transpose

FILES = sorted((Path(__file__).parents[3] / "shared" / "matrices").glob("*.mtx"))


@pytest.mark.parametrize(
    "path", [path for path in FILES if scipy.io.mminfo(path)[4] != "complex"], ids=lambda p: p.stem
)
def test_transpose_and_sum_with_it(session, path):
    matrix = sp.csr_array(scipy.io.mmread(path, spmatrix=False), dtype="f4")
    Transpose(session, matrix).run().verify()
    for alg in (DEFAULT, ALG1):  # distinct values, since a symmetric matrix would hide a mere copy
        Transpose(session, matrix, np.arange(matrix.nnz, dtype="f4"), alg).run().verify()
    if matrix.shape[0] == matrix.shape[1]:
        Sum(session, matrix, matrix.T.tocsr()).run().verify()
