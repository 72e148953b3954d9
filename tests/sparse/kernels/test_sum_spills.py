"""No type that a user can ask for makes a sum's kernel spill. The kernels' `samples` are the quick part of this."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from acl_cupy._core.specs import Spec, packed_spec
from acl_cupy._core.types import COMPLEX128, FLOAT32
from acl_cupy._sparse.kernels import pair_sum
from acl_cupy._sparse.kernels.assembly import JOIN
from acl_cupy._sparse.kernels.csr import INT32, INT64, SparseSpec
from acl_cupy._sparse.kernels.factors import VALUE_TYPES
from acl_cupy._sparse.kernels.planned_sum import TermSpec, gathered
from tests.core.kernels.test_dense_spills import A100, H100, spilling

pytestmark = [
    pytest.mark.portable,
    pytest.mark.slow,
    pytest.mark.spills,
    pytest.mark.parametrize("card", [A100, H100], ids=["sm_80", "sm_90"]),
]

SIZES = [(99, INT32), (99, INT64), (10**6, INT32), (10**6, INT64), (2**33, INT64)]


def matrix(entries, index, dtype):
    return SparseSpec(
        "csr", (9, 9), packed_spec((10,), index), packed_spec((entries,), index), packed_spec((entries,), dtype)
    )


@pytest.mark.parametrize("dtype", VALUE_TYPES, ids=str)
def test_pair_sum(card, dtype):
    programs = []
    for entries, index in SIZES:
        pair = pair_sum.Pair(card, *[matrix(entries, index, dtype)] * 2, index)
        programs += (
            [pair_sum.in_one_block(pair.merge, 7, index, pair.types)]
            if pair.is_small
            else [pair_sum.count(pair.merge), pair_sum.fill(pair.merge, index, pair.types)]
        )
    assert not spilling(card, programs)


@pytest.mark.parametrize("dtypes", ["f2 f4 f4", "f4 f8 f8", "f8 f8 f4", "c8 f8 c16", "c16 c16 c8", "i1 i8 i8"])
def test_pair_sum_of_mixed_types(card, dtypes):
    a, b, result = map(np.dtype, dtypes.split())
    types, programs = pair_sum.PairTypes(a, result, b, result, result), []
    for entries, index in SIZES[2:]:
        spec = matrix(entries, index, a)
        programs.append(pair_sum.fill(pair_sum.Pair(card, spec, spec, index).merge, index, types))
    assert not spilling(card, programs)


def test_union(card):
    programs = []
    for a, b in itertools.combinations_with_replacement([matrix(*size, FLOAT32) for size in SIZES[2:]], 2):
        pair = pair_sum.Pair(card, a, b, b.first.dtype)
        programs += [pair_sum.count(pair.merge), pair_sum.record(pair, b.entries, 2, 1)]
    assert not spilling(card, programs)


@pytest.mark.parametrize("dtype", VALUE_TYPES, ids=str)
def test_planned_sum(card, dtype):
    """A type with itself has the most elements per thread, and with the other two the largest sums."""

    def program(other, entries, stride, longest_run):
        result = dtype if other == dtype else np.result_type(other, FLOAT32 if dtype.kind != "c" else dtype)
        terms = tuple(
            TermSpec(Spec(t, (entries,), (stride,)), result, result, entries, longest_run) for t in (dtype, other)
        )
        return gathered(card, terms, packed_spec((entries,), result))

    routes = [(10**6, 1, 1), (10**6, 2, 1), (10**6, 1, 10**5), (2**33, 1, 1), (2**33, 2, 1), (2**33, 2, 10**5)]
    assert not spilling(card, [program(other, *route) for other in {dtype, FLOAT32, COMPLEX128} for route in routes])


def test_short_rows(card):
    kernels = [JOIN[name, "int"] for dtype, name in VALUE_TYPES.items() if dtype.itemsize <= 8]
    assert not spilling(card, [SimpleNamespace(kernels=kernels)])
