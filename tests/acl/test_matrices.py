"""Real matrices, where a copy of them lies beside the checkout."""

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

from tests.sparse.patterns import SHARED_MATRICES

from .operators import ALG1, DEFAULT, Sum, Transpose


@pytest.mark.parametrize(
    "path", [path for path in SHARED_MATRICES if scipy.io.mminfo(path)[4] != "complex"], ids=lambda p: p.stem
)
def test_transpose_and_sum_with_it(session, path):
    matrix = sp.csr_array(scipy.io.mmread(path, spmatrix=False), dtype="f4")
    Transpose(session, matrix).run().verify()
    for alg in (DEFAULT, ALG1):  # distinct values, since a symmetric matrix would hide a mere copy
        Transpose(session, matrix, np.arange(matrix.nnz, dtype="f4"), alg).run().verify()
    if matrix.shape[0] == matrix.shape[1]:
        Sum(session, matrix, matrix.T.tocsr()).run().verify()
