import numpy as np
import pytest
import scipy.sparse as sp

import acl_cupy
from acl_cupy._sparse.kernels.csrgeam2 import SumTuning
from tests.memory import assert_same_bits
from tests.sparse.libraries import D, M, assert_same_matrix, messy, sparse_fixture
from tests.sparse.patterns import exactly, triplet_sum

library = sparse_fixture()


@pytest.mark.parametrize("layouts", [("csr", "csc"), ("coo", "csr")], ids="+".join)
def test_a_sum_plan_takes_values_in_stored_order(library, layouts):
    a, b = messy(0, layouts[0], (20, 30), 400), messy(1, layouts[1], (20, 30), 300)
    plan, put, get = acl_cupy.plan_csrgeam2(library.put(a), library.put(b)), library.dense.put, library.dense.get
    a.data, b.data = a.data[::-1] + 1, b.data[::-1] + 2
    expected = triplet_sum(a, b, 2, 0.5)
    assert (plan.shape, plan.nnz) == (expected.shape, expected.nnz)
    np.testing.assert_array_equal(get(plan.indptr), expected.indptr)
    np.testing.assert_array_equal(get(plan.indices), expected.indices)
    assert_same_bits(get(plan(put(a.data), put(b.data), 2, 0.5)), expected.data)
    assert_same_bits(get(plan(put(a.data.astype("f8")), put(b.data), 2, 0.5)), expected.data.astype("f8"))


@pytest.mark.parametrize("shape", [(2, 20_000), (3000, 12)])
def test_a_plan_across_stripes_gives_the_unplanned_bits(shape):
    rng = np.random.default_rng(2)
    a, b = (exactly(rng, *shape, SumTuning().one_launch_fill_steps // 2 + 1) for _ in range(2))
    plan, expected = acl_cupy.plan_csrgeam2(a, b), triplet_sum(a, b, 0.3, 1.1)
    np.testing.assert_array_equal(plan.indices, expected.indices)
    assert_same_bits(plan(a.data, b.data, 0.3, 1.1), expected.data)


@pytest.mark.parametrize("columns", [40, 1100])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_a_transpose_plan_is_its_permutation(library, layout, columns):
    a, get = messy(3, layout, (20, columns), 1025), library.dense.get
    a.data = np.arange(1025, dtype="f4")
    plan, expected = acl_cupy.plan_csr2csc(library.put(a)), acl_cupy.csr2csc(a)
    np.testing.assert_array_equal(get(plan.indptr), expected.indptr)
    np.testing.assert_array_equal(get(plan.indices), expected.indices)
    np.testing.assert_array_equal(get(plan.permutation), expected.data)
    assert_same_bits(get(plan(library.dense.put(a.data.astype("c16")))), expected.data.astype("c16"))


def test_out_may_be_a_strided_view_beside_the_values(library):
    table = library.dense.put(np.float32([[1, 0, 0], [2, 0, 0], [3, 0, 0]]))
    a, out = library.put(M), table[:, 1]
    assert acl_cupy.plan_csr2csc(a)(table[:, 0], out=out) is out
    acl_cupy.plan_csrgeam2(a, a)(table[:, 0], out, 10, out=table[:, 2])
    assert library.dense.get(table).T.tolist() == [[1, 2, 3], [1, 3, 2], [11, 23, 32]]


def test_plans_with_no_entries(library):
    a, none = library.put(messy(0, "csr", (2, 3), 0)), library.dense.put(np.float32([]))
    assert acl_cupy.plan_csrgeam2(a, a)(none, none).shape == (0,)
    assert acl_cupy.plan_csrgeam2(a, library.put(D))(none, library.dense.put(D.data)).tolist() == [2, 5, 8]
    plan = acl_cupy.plan_csr2csc(a)
    assert plan(none).shape == plan.permutation.shape == (0,)


def test_a_plan_does_not_rely_on_the_arrays_that_it_was_made_from_or_shows(library):
    a = library.put(D)
    add, move = acl_cupy.plan_csrgeam2(a, a), acl_cupy.plan_csr2csc(a)
    for array in (*library.arrays(a), add.indptr, add.indices, move.permutation):
        array[...] = 99
    values = library.dense.put(D.data)
    assert (add(values, values).tolist(), move(values).tolist()) == ([4, 10, 16], [2, 1, 4, 8])
    assert (add.indptr.tolist(), add.indices.tolist(), move.permutation.tolist()) == (
        [0, 2, 3],
        [0, 2, 2],
        [1, 0, 2, 3],
    )


def test_misuse_is_named_and_writes_nothing(library):
    put, plan = library.dense.put, acl_cupy.plan_csrgeam2(library.put(D), library.put(M))
    a, b, out = put(D.data), put(M.data), put(np.full(4, 7, "f4"))
    with pytest.raises(ValueError, match=r"a_values must have shape \(4,\).* but has shape \(3,\)"):
        plan(b, b, out=out)
    with pytest.raises(ValueError, match=r"out must have shape \(4,\).* but has shape \(3,\)"):
        plan(a, b, out=out[:3])
    with pytest.raises(TypeError, match="out must have the result's type complex64"):
        plan(a, b, 1j, out=out)
    with pytest.raises(ValueError, match="out must not share memory with a_values"):
        plan(out, b, out=out)
    with pytest.raises(TypeError, match="beta must be a number"):
        plan(a, b, 1, "2", out=out)
    assert out.tolist() == [7] * 4


def test_a_plan_names_a_wrong_number_of_arrays_and_uneven_features():
    plan, table = acl_cupy.plan_add(M, M), np.ones((3, 2), "f4")
    with pytest.raises(TypeError, match="takes the values of each of its 2 matrices, but got 1"):
        plan(M.data)
    with pytest.raises(ValueError, match=r"values\[1\] must have the features \(\) of values\[0\]"):
        plan(M.data, table)
    with pytest.raises(ValueError, match=r"values must have shape \(3,\), the plan's nnz, but has shape \(3, 2\)"):
        plan.matrix(table)


@pytest.mark.parametrize("features", [(0,), (3,), (2, 3)])
def test_each_feature_is_summed_and_moved_by_itself(library, features):
    put, get = library.dense.put, library.dense.get
    add, move = acl_cupy.plan_add(D, M), acl_cupy.plan_csr2csc(D)
    scales = np.arange(np.prod(features), dtype="f4").reshape(features)
    a, b = (put(np.multiply.outer(each.data, scales)) for each in (D, M))
    expected = np.multiply.outer(np.float32([4, 9, 6, 8]), scales)
    assert_same_bits(get(add(a, b, factors=(1, 2))), expected)
    out = put(np.zeros((4, 2, *features), "f4"))
    add(a, b, factors=(1, 2), out=out[:, 0])
    move(a, out=out[:, 1])
    assert_same_bits(get(out), np.stack([expected, get(a)[[1, 0, 2, 3]]], 1))


def test_a_plans_matrix_is_of_the_operands_kind_and_knows_its_order(library):
    values = library.dense.put(D.data)
    for plan in (acl_cupy.plan_add(library.put(D)), acl_cupy.plan_csr2csc(library.put(D))):
        matrix = plan.matrix(plan(values))
        stored_as = library.get(matrix)
        assert stored_as.format == ("csr" if isinstance(plan, acl_cupy.AddPlan) else "csc")
        assert stored_as.toarray().tolist() == D.toarray().tolist()
        has_duplicates = stored_as.format == "csc" and library.allows_duplicates
        assert len(stored_as.data) == 3 + has_duplicates
        assert getattr(matrix, "has_canonical_format", True) != has_duplicates
    assert type(acl_cupy.plan_csr2csc(sp.csr_matrix(M)).matrix(M.data)) is sp.csc_matrix


def test_changing_what_a_plan_handed_out_shows_nowhere_later():
    plan = acl_cupy.plan_csrgeam2(M, M)
    zeros_first = np.float32([0, 2, 3])
    sp.csr_array((zeros_first.copy(), plan.indices, plan.indptr), shape=plan.shape).eliminate_zeros()
    plan.matrix(zeros_first.copy()).eliminate_zeros()
    for matrix in (plan.matrix(M.data), sp.csr_array((M.data, plan.indices, plan.indptr))):
        assert_same_matrix(matrix, M)


def test_out_must_be_writeable():
    with pytest.raises(ValueError, match="out must be writeable"):
        acl_cupy.plan_csr2csc(M)(M.data, out=np.broadcast_to(np.float32(0), 3))


@pytest.mark.portable
def test_torch_compile_steps_round_the_sparse_functions():
    torch = pytest.importorskip("torch")
    a = torch.tensor([[1.0, 2.0], [4.0, 0.0]]).to_sparse_csr()

    @torch.compile(backend="eager")
    def run(values):
        add, move = acl_cupy.plan_csrgeam2(a, a), acl_cupy.plan_csr2csc(a)
        unplanned = acl_cupy.transpose(acl_cupy.csrgeam2(a, a)).values()
        return move(add(values, values)) + values[move.permutation] + unplanned

    assert run(torch.tensor([10.0, 20.0, 40.0])).tolist() == [32, 128, 64]
