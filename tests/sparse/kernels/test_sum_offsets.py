"""Sums whose entries lie past 2 ** 32. Each array's address is moved back, over memory that nothing touches."""

from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp

import acl_cupy
from acl_cupy._core.device import Kernel, Source
from acl_cupy._core.device.declarations import I64, Address
from acl_cupy._sparse.kernels import pair_sum
from acl_cupy._sparse.kernels.csr import INT64, Csr, OffsetTuning
from acl_cupy._sparse.kernels.factors import ONE
from acl_cupy._sparse.kernels.merge_path import OPERANDS, SumTuning
from tests.cards import card
from tests.memory import DeviceArray, assert_same_bits, junk, launch_now, require_free_memory
from tests.sparse.kernels.sums import DeviceMatrix
from tests.sparse.patterns import exactly, triplet_sum

FAR_A, FAR_B, FAR_C = 2**32 - 1000, 2**33 + 5, 3 * 2**32 - 77  # A's and C's entries lie on both sides of a multiple
MERGE_FROM = Kernel(
    Source(str(Path(__file__).with_name("far_merge.cu")), SumTuning),
    "merge_from",
    OPERANDS
    | dict.fromkeys(["first_step", "first_output"], I64)
    | dict.fromkeys(["pointers", "indices", "values_a", "values_b", "values_c", "is_canonical"], Address),
    "threads",
)


def back(array, elements):
    return array.address - elements * array.dtype.itemsize


def operands(empty_rows):
    rng, empty = np.random.default_rng(0), sp.csr_array((empty_rows, 90), dtype="f4")
    return [sp.vstack([empty, exactly(rng, 200, 90, 5000)], format="csr") for _ in range(2)]


@pytest.mark.parametrize("is_sorted", [True, False])
def test_the_merge_and_its_check(stream, is_sorted):
    """Row 0 has the entries that do not exist, but for its last. The kernel starts after it."""
    a, b = operands(1)
    expected, rows = triplet_sum(a, b), a.shape[0]
    a.indices[-2:] = a.indices[-2:][:: 1 if is_sorted else -1]
    held, arguments = [], {}
    for name, matrix, far in (("a", a, FAR_A), ("b", b, FAR_B)):
        hosts = np.r_[0, matrix.indptr[1:] + np.int64(far)], np.r_[np.int32(0), matrix.indices], matrix.data
        pointers, indices, values = [DeviceArray(stream, host) for host in hosts]
        held += pointers, indices, values
        arguments[name] = Csr(pointers.address, back(indices, far - 1), far + matrix.nnz)
        arguments[f"values_{name}"] = back(values, far)
    pointers, indices = junk(stream, rows + 1, "i8"), junk(stream, expected.nnz, "i8")
    values, verdict = junk(stream, expected.nnz, "f4"), junk(stream, (), "i4")
    launch_now(stream,
        MERGE_FROM.variant(SumTuning()), 1, rows=rows, first_step=FAR_A + FAR_B + 1, first_output=FAR_C,
        pointers=pointers.address, indices=back(indices, FAR_C), values_c=back(values, FAR_C),
        is_canonical=verdict.address, **arguments,
    )  # fmt: skip
    assert verdict.get() == is_sorted
    if is_sorted:
        np.testing.assert_array_equal(pointers.get()[2:], expected.indptr[2:] + np.int64(FAR_C))
        np.testing.assert_array_equal(indices.get(), expected.indices)
        assert_same_bits(values.get(), expected.data)


def test_the_fill(stream):
    """The first stripe has only empty rows. After the count, it is given the entries that do not exist."""
    stream.card, tuning = card(132, OffsetTuning(narrow_entries=-1), SumTuning(small_sum_steps=0)), SumTuning()
    first_stripe = tuning.threads * tuning.fewest_steps
    hosts = operands(first_stripe)
    expected, (a, b) = triplet_sum(*hosts), (DeviceMatrix.of(stream, matrix) for matrix in hosts)
    pair = pair_sum.Pair(stream.card, a.spec, b.spec, INT64)
    workspace = junk(stream, pair.merge.kept_bytes // 8, "i8")
    pair_sum.count(pair.merge).run(stream, *pair.sizes, *a.addresses[:2], *b.addresses[:2], workspace.address, 0)
    entries = int(workspace.get()[: pair.merge.stripes].sum())

    kept = workspace.get()
    tiles = kept[16:][: (len(kept) - 16) // 264 * 264].reshape(-1, 264)  # after the counts; a header ends each
    kept[0], tiles[:, 257], tiles[:, 258] = FAR_C, tiles[:, 257] + FAR_A, tiles[:, 258] + FAR_B
    stream.write(workspace.address, kept)
    pointers, indices, values = (
        junk(stream, pair.rows + 1, "i8"),
        junk(stream, entries, "i8"),
        junk(stream, entries, "f4"),
    )
    columns, terms = ((back(a.arrays[each], FAR_A), back(b.arrays[each], FAR_B)) for each in (1, 2))
    outputs = pointers.address, back(indices, FAR_C), back(values, FAR_C)
    fill = pair_sum.fill(pair.merge, INT64, pair.types)
    fill.run(stream, *columns, workspace.address, FAR_C + entries, *terms, ONE, ONE, *outputs, 0)
    np.testing.assert_array_equal(
        pointers.get()[first_stripe + 1 :], expected.indptr[first_stripe + 1 :] + np.int64(FAR_C)
    )
    np.testing.assert_array_equal(indices.get(), expected.indices)
    assert_same_bits(values.get(), expected.data)


@pytest.mark.cuda
@pytest.mark.parametrize("rows", [9, pytest.param(2**20 + 9, marks=[pytest.mark.gpu, pytest.mark.slow])])
def test_a_whole_sum_is_widened_if_it_grows_past_int32(rows):
    """A has 1,024 even columns in every row, and B the odd ones."""
    cupy, sparse = pytest.importorskip("cupy"), pytest.importorskip("cupyx.scipy.sparse")
    require_free_memory(36 * 1024 * rows)

    def matrix(first, value):
        columns = cupy.tile(cupy.arange(first, 2048, 2, dtype="i4"), rows)
        made = sparse.csr_matrix((rows, 2048), dtype="?")
        made.data, made.indices = cupy.full(len(columns), value), columns
        made.indptr = 1024 * cupy.arange(rows + 1, dtype="i4")
        return made

    total = acl_cupy.add(matrix(0, True), matrix(1, False))
    assert total.indptr.dtype == total.indices.dtype == ("i8" if 2048 * rows >= 2**31 else "i4")
    np.testing.assert_array_equal(total.indptr.get(), 2048 * np.arange(rows + 1))
    columns = cupy.arange(2048)
    for first in range(0, rows, 2**16):
        indices, values = (array.reshape(rows, 2048)[first : first + 2**16] for array in (total.indices, total.data))
        assert (indices == columns).all()
        assert (values == (columns % 2 == 0)).all()
