"""No type that a user can ask for makes a sum's kernel spill. The kernels' `samples` are the quick part of this."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from acl_cupy._core.program import launch_now
from acl_cupy._core.specs import Plan, Spec, packed_spec
from acl_cupy._core.types import COMPLEX128, FLOAT32
from acl_cupy._sparse.kernels.assembly import JOIN
from acl_cupy._sparse.kernels.csr import INT32, INT64
from acl_cupy._sparse.kernels.factors import ONE, VALUE_TYPES
from acl_cupy._sparse.kernels.matrix import SparseSpec
from acl_cupy._sparse.kernels.pair_sum import plan_pair_sum, plan_union
from acl_cupy._sparse.kernels.planned_sum import TermSpec, plan_values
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


def both_stages(plan, inputs, entries):
    def run(stream):
        stream = SimpleNamespace(**vars(stream), read=lambda _, shape, dtype: np.zeros(shape, dtype))
        plan.count(stream, *inputs, *[0] * len(plan.early), 0)
        if plan.fill:
            plan.fill(stream, *inputs, 0, 0, 0, 0, entries)

    return Plan((), 0, run)


@pytest.mark.parametrize("dtype", VALUE_TYPES, ids=str)
def test_pair_sum(card, dtype):
    operands = [(matrix(entries, index, dtype), index, entries) for entries, index in SIZES]
    plans = [
        both_stages(plan_pair_sum(card, a, a, index), [0] * 6 + [ONE] * 2, entries) for a, index, entries in operands
    ]
    assert not spilling(card, plans, 0)


def test_union(card):
    pairs = itertools.combinations_with_replacement([matrix(*size, FLOAT32) for size in SIZES[2:]], 2)
    plans = [both_stages(plan_union(card, a, b, b.first.dtype, 2, 1), [0] * 6, b.second.shape[0]) for a, b in pairs]
    assert not spilling(card, plans, 0)


@pytest.mark.parametrize("dtype", VALUE_TYPES, ids=str)
def test_planned_sum(card, dtype):
    """A type with itself has the most elements per thread, and with the other two the largest sums."""

    def plan(other, entries, stride, longest_run):
        result = dtype if other == dtype else np.result_type(other, FLOAT32 if dtype.kind != "c" else dtype)
        terms = tuple(
            TermSpec(Spec(t, (entries,), (stride,)), result, result, entries, longest_run) for t in (dtype, other)
        )
        run = plan_values(card, terms, packed_spec((entries,), result)).run
        return Plan((), 0, lambda stream: run(stream, 0, [(0, 0, 0, ONE)] * 2, 0, 0))

    routes = [(10**6, 1, 1), (10**6, 2, 1), (10**6, 1, 10**5), (2**33, 1, 1), (2**33, 2, 1), (2**33, 2, 10**5)]
    assert not spilling(card, [plan(other, *route) for other in {dtype, FLOAT32, COMPLEX128} for route in routes], 0)


def test_short_rows(card):
    kernels = [JOIN[name] for dtype, name in VALUE_TYPES.items() if dtype.itemsize <= 8]
    assert not spilling(card, [Plan((), 0, lambda stream: [launch_now(stream, kernel) for kernel in kernels])], 0)
