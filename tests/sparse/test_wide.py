"""The array API with 64-bit offsets, on matrices that are small enough to test."""

import pickle

import numpy as np
import pytest

import acl_cupy
from acl_cupy._sparse.kernels import pair_sum
from acl_cupy._sparse.kernels.csr import OffsetTuning
from acl_cupy._sparse.kernels.merge_path import SumTuning
from tests.cards import card
from tests.sparse.libraries import D, M, assert_same_matrix, messy, sparse_fixture
from tests.sparse.patterns import triplet_sum

library = sparse_fixture()


@pytest.mark.parametrize("narrow_entries", [-1, 50], ids=["all", "some"])
def test_wide_offsets_give_the_same_results(device, narrow_entries):
    a, b = messy(0, "coo", (9, 11), 70), messy(1, "csr", (9, 11), 40)

    def results():
        add, move = pickle.loads(pickle.dumps((acl_cupy.plan_add(a, b), acl_cupy.plan_csr2csc(a))))
        matrices = [acl_cupy.add(a, b), acl_cupy.tocsr(a), acl_cupy.csr2csc(a)]
        return move._structure.sources.dtype, [*matrices, add.matrix(add(a.data, b.data)), move.matrix(move(a.data))]

    narrow_type, expected = results()
    with device.tuned_as(card(None, OffsetTuning(narrow_entries=narrow_entries))):
        wide_type, found = results()
    assert (narrow_type, wide_type) == (np.int32, np.int64)
    for wide, narrow in zip(found, expected, strict=True):
        assert_same_matrix(wide, narrow)


def test_a_sum_that_grows_past_the_limit_is_widened(library, device, monkeypatch):
    monkeypatch.setattr(pair_sum, "INT32_MAX", 3)  # the new card keeps these plans from other tests
    a, b = M, acl_cupy.tocsr(D)
    with device.tuned_as(card(None, SumTuning(small_sum_steps=0))):
        assert library.get(acl_cupy.add(library.put(a), library.put(a))).indptr.dtype == np.int32
        operands = library.put(a), library.put(b)
        plan = acl_cupy.plan_add(*operands)
        planned = plan.matrix(plan(*(library.arrays(each)[2] for each in operands)))
        for result in map(library.get, (acl_cupy.csrgeam2(*operands), planned)):
            assert result.indptr.dtype == np.int64
            assert_same_matrix(result, triplet_sum(a, b))
