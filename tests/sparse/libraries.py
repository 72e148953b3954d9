"""Moves SciPy's matrices into each library exactly as they are stored, and results back."""

import numpy as np
import pytest
import scipy.sparse as sp

from tests.libraries import Cupy, Numpy, Torch
from tests.memory import assert_same_bits


def stored(layout, shape, first, second, values, index_type="i4", module=sp, put=np.array):
    """A matrix with these very arrays, past any constructor that would check or convert them."""
    matrix = getattr(module, f"{layout}_array")(shape)
    first, second, matrix.data = put(np.asarray(first, index_type)), put(np.asarray(second, index_type)), put(values)
    if layout != "coo":
        matrix.indptr, matrix.indices = first, second
    elif module is sp:
        matrix.coords, matrix.has_canonical_format = (first, second), False
    else:
        matrix.row, matrix.col, matrix.has_canonical_format = first, second, False
    return matrix


def arrays_of(matrix):
    return (*((matrix.row, matrix.col) if matrix.format == "coo" else (matrix.indptr, matrix.indices)), matrix.data)


class ScipyLike:
    allows_duplicates = True

    def __init__(self, dense, module):
        self.dense, self.module = dense, module

    def put(self, matrix):
        arrays = arrays_of(matrix)
        return stored(matrix.format, matrix.shape, *arrays, arrays[0].dtype, self.module, self.dense.put)

    def arrays(self, matrix):
        return arrays_of(matrix)

    def get(self, result):
        assert isinstance(result, self.module.sparray)
        arrays = [self.dense.get(array) for array in arrays_of(result)]
        return stored(result.format, result.shape, *arrays, arrays[0].dtype)


class TorchSparse:
    allows_duplicates = False

    def __init__(self, device):
        self.dense = Torch(device)
        self.module = self.dense.module

    def put(self, matrix):
        first, second, values = map(self.dense.put, arrays_of(matrix))
        if matrix.format == "coo":
            indices = self.module.stack([first, second]).long()
            return self.module.sparse_coo_tensor(indices, values, matrix.shape, check_invariants=False)
        make = getattr(self.module, f"sparse_{matrix.format}_tensor")
        return make(first, second, values, matrix.shape, check_invariants=False)

    def arrays(self, tensor):
        if tensor.layout is self.module.sparse_coo:
            return *tensor._indices(), tensor._values()
        if tensor.layout is self.module.sparse_csr:
            return tensor.crow_indices(), tensor.col_indices(), tensor.values()
        return tensor.ccol_indices(), tensor.row_indices(), tensor.values()

    def get(self, result):
        arrays = [self.dense.get(array) for array in self.arrays(result)]
        return stored(str(result.layout)[-3:], tuple(result.shape), *arrays, arrays[0].dtype)


_MAKERS = {
    "scipy": lambda: ScipyLike(Numpy(), sp),
    "cupy": lambda: ScipyLike(Cupy(), pytest.importorskip("cupyx.scipy.sparse")),
    "torch-cpu": lambda: TorchSparse("cpu"),
    "torch-cuda": lambda: TorchSparse("cuda"),
}
_MARKS = {"cupy": pytest.mark.cuda, "torch-cuda": pytest.mark.cuda_tensors}


def sparse_fixture(*names):
    @pytest.fixture(params=[pytest.param(name, marks=_MARKS.get(name, ())) for name in names or _MAKERS])
    def fixture(request):
        return _MAKERS[request.param]()

    return fixture


def assert_same_matrix(actual, expected):
    assert (actual.format, actual.shape) == (expected.format, expected.shape)
    np.testing.assert_array_equal(actual.indptr, expected.indptr)
    np.testing.assert_array_equal(actual.indices, expected.indices)
    assert_same_bits(actual.data, expected.data)


def messy(seed, layout, shape, entries, dtype="f4"):
    """Unsorted, with duplicates and stored zeros. The values are small integers, so any order sums them exactly."""
    rng = np.random.default_rng(seed)
    rows, columns = (rng.integers(0, size, entries) for size in shape)
    values = rng.integers(0, 8, entries).astype(dtype)
    if layout == "coo":
        return stored("coo", shape, rows, columns, values)
    major, minor, count = (rows, columns, shape[0]) if layout == "csr" else (columns, rows, shape[1])
    return stored(layout, shape, np.searchsorted(np.sort(major), np.arange(count + 1)), minor, values)


M = stored("csr", (2, 3), [0, 2, 3], [0, 2, 1], np.float32([1, 2, 3]))
D = stored("csr", (2, 3), [0, 3, 4], [2, 0, 2, 2], np.float32([1, 2, 4, 8]))
