import numpy as np
import pytest
import scipy.sparse as sp

from acl_cupy._core.specs import packed_spec
from acl_cupy._sparse.kernels.merge_path import SumTuning
from acl_cupy._sparse.kernels.read_at import read_at
from tests.memory import DeviceArray, assert_same_bits
from tests.sparse.kernels.sums import SKEWS, DeviceMatrix, Guarded, impose
from tests.sparse.patterns import exactly, junk_indices

__all__ = ["impose"]

TUNING = SumTuning()


def read(stream, source, target, values):
    context, given = Guarded(stream), DeviceArray(stream, values)
    program = read_at(stream.card, source.spec, target.spec, packed_spec(values.shape, values.dtype))
    found, is_refused = context.fetch(
        context.execute(program, *source.addresses[:2], *target.addresses[:2], given.address)
    )
    return None if is_refused.any() else found


def check(stream, source, target, features=(), dtype="f4"):
    values = np.random.default_rng(0).standard_normal((source.nnz + 1, *features)).astype(dtype)
    values[0] = 0
    numbered = sp.csr_array((np.arange(1, source.nnz + 1), source.indices, source.indptr), source.shape)
    numbers = numbered[target.tocoo().coords] if target.nnz else []
    found = read(stream, DeviceMatrix.of(stream, source), DeviceMatrix.of(stream, target), values[1:])
    assert_same_bits(found, values[numbers])


@pytest.mark.parametrize("rows", [1, 200])
@pytest.mark.parametrize("offset", [-1, 0, 1])
@pytest.mark.parametrize("thread_steps", [TUNING.fewest_steps, TUNING.steps])
def test_paths_that_end_at_a_tile(stream, impose, thread_steps, offset, rows):
    impose(1, SumTuning(resident=1))
    rng, entries = np.random.default_rng(1), thread_steps * TUNING.threads + offset - rows
    check(stream, *(exactly(rng, rows, entries // rows + 3, size) for size in (entries // 2, entries - entries // 2)))


@pytest.mark.parametrize("kind", SKEWS)
def test_skewed_patterns(stream, kind):
    a, b = SKEWS[kind](np.random.default_rng(2), 12_000)
    check(stream, a, b)
    check(stream, b, a)


@pytest.mark.parametrize("features", [(0,), (3,), (3, 11), (201,)])
def test_features(stream, features):
    rng = np.random.default_rng(3)
    check(stream, exactly(rng, 30, 40, 700), exactly(rng, 30, 40, 500), features)


def test_junk_is_refused_and_stays_within_the_buffers(stream):
    rng = np.random.default_rng(4)
    good = exactly(rng, 90, 50, 2000)
    arrays = [(each, good.indices) for each in junk_indices(rng, good.indptr, good.nnz)]
    arrays += [(good.indptr, each) for each in junk_indices(rng, good.indices, 50)]
    for pointers, indices in arrays:
        pair = DeviceMatrix(stream, good.shape, pointers, indices, good.data), DeviceMatrix.of(stream, good)
        assert read(stream, *pair, good.data) is None
        assert read(stream, *pair[::-1], good.data) is None
