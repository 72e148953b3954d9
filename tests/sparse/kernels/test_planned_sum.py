"""Sums from a recorded structure: any number of terms, duplicates, features, mixed types, and the way back."""

import functools

import numpy as np
import pytest
import scipy.sparse as sp

from acl_cupy._core.program import Program
from acl_cupy._core.specs import Spec, packed_spec
from acl_cupy._sparse.kernels import presence
from acl_cupy._sparse.kernels.csr import INT32, offset_dtype
from acl_cupy._sparse.kernels.factors import ONE, VALUE_TYPES, factor, factor_at
from acl_cupy._sparse.kernels.merge_path import SumTuning
from acl_cupy._sparse.kernels.planned_sum import (
    LONGEST_WARP_RUN,
    MOST_TERMS,
    PIECE,
    PlannedSumTuning,
    TermArrays,
    TermSpec,
    add_terms,
    gathered,
)
from acl_cupy._sparse.sums import Union, unite
from tests.memory import DeviceArray, assert_same_bits, junk
from tests.sparse.kernels.sums import DeviceMatrix, Guarded, impose, sparse, spec_of
from tests.sparse.patterns import exactly, from_pairs, junk_indices, triplet_sum

__all__ = ["impose"]

TILE = PlannedSumTuning().threads * PlannedSumTuning().batch
MERGE_TILE = SumTuning().threads * SumTuning().steps


def alone(stream, matrix):
    return Union(sparse(DeviceMatrix.of(stream, matrix)))


def union(stream, matrices):
    """The pattern of their sum, and the terms' presence."""
    context = Guarded(stream)
    pattern, _, within = unite(context, [alone(stream, matrix) for matrix in matrices], INT32)
    context.fetch(())
    return pattern, within


class Term:
    """Values, which the device holds with a stride, and the way to them."""

    stride = 1

    def __init__(self, stream, values, scale=ONE, lengths=None, order=None, product=None, partial=None):
        offsets, spaced = offset_dtype(stream.card, len(values)), np.repeat(values, self.stride, axis=0)
        runs = None if lengths is None else np.cumsum([0, *lengths], dtype=offsets)
        hosts = spaced[: len(spaced) + 1 - self.stride], None if order is None else np.asarray(order, offsets), runs
        self.arrays = [None if host is None else DeviceArray(stream, host) for host in hosts]
        self.arguments = TermArrays(*(array.address if array else 0 for array in self.arrays), scale)
        product = np.dtype(product or values.dtype)
        entries = len(lengths) if lengths is not None else len(values if order is None else order)
        longest = 1 if lengths is None else max(2, *lengths)
        self.spec = TermSpec(spec_of(spaced[:: self.stride]), product, np.dtype(partial or product), entries, longest)


@pytest.fixture(params=[1, 2], ids=["packed", "strided"])
def strides(request, monkeypatch):
    monkeypatch.setattr(Term, "stride", request.param)


def run(context, program, *arguments):
    program.run(context.stream, *arguments, context.scratch(program.workspace_bytes))
    context.fetch(())


def add(stream, within, entries, terms):
    """The result has the terms' stride."""
    step, features = Term.stride, terms[0].spec.values.shape[1:]
    out = junk(stream, (max(step * (entries - 1) + 1, 0), *features), terms[-1].spec.partial)
    expected = out.get()
    p, context = Program(stream.card), Guarded(stream)
    specs, arrays = [term.spec for term in terms], [term.arguments for term in terms]
    add_terms(p, specs, arrays, within and within.address, p.output(spec_of(expected[::step])))
    run(context, p, out.address)
    expected[::step] = out.get()[::step]
    assert_same_bits(out.get(), expected)
    return expected[::step]


def in_order(matrices, factors):
    return functools.reduce(triplet_sum, [f * matrix for f, matrix in zip(factors, matrices, strict=True)])


@pytest.mark.parametrize("entries", [1, TILE, TILE + 1, 7 * MERGE_TILE])
def test_a_recorded_sum_is_the_sum(stream, impose, strides, entries):
    impose(1)
    rng = np.random.default_rng(3)
    columns, sides = np.arange(entries), rng.integers(1, 4, entries)  # a bit for A and a bit for B
    a, b = (from_pairs(rng, 0 * own, own, (1, entries)) for own in (columns[sides & 1 > 0], columns[sides > 1]))
    pattern, within = union(stream, [a, b])
    np.testing.assert_array_equal(pattern.second.owner.get(), columns)
    terms = [Term(stream, a.data, factor(2)), Term(stream, b.data, factor(-1))]
    assert_same_bits(add(stream, within, entries, terms), triplet_sum(a, b, 2, -1).data)


@pytest.mark.parametrize(
    "sizes",
    [[900, 40, 700], [0, 0, 5, 64, 0], [32, 0, 1100, 0, 256, 0], [0, 0], [30] * MOST_TERMS, [20] * (2 * MOST_TERMS)],
)
def test_terms_are_added_from_left_to_right(stream, impose, sizes):
    rng = np.random.default_rng(4)
    matrices, factors = [exactly(rng, 30, 40, size) for size in sizes], rng.standard_normal(len(sizes)).tolist()
    (pattern, within), expected = union(stream, matrices), in_order(matrices, factors)
    np.testing.assert_array_equal(pattern.first.owner.get(), expected.indptr)
    np.testing.assert_array_equal(pattern.second.owner.get(), expected.indices)
    terms = [Term(stream, matrix.data, factor(f)) for matrix, f in zip(matrices, factors, strict=True)]
    assert_same_bits(add(stream, within, expected.nnz, terms), expected.data)


def test_what_one_launch_carries_to_the_next_is_not_rounded(stream):
    halves = np.float16([2048, 1, *[0] * 37, -2048])  # 2049 is no float16
    assert len(halves) > MOST_TERMS
    assert_same_bits(add(stream, None, 1, [Term(stream, each) for each in halves[:, None]]), np.float16([1]))


SHORT_RUNS = [1, 2, 32, 33, 34, 35, 64, 65, 66, 67, 200] * 4
LONG_RUNS = [3, LONGEST_WARP_RUN, LONGEST_WARP_RUN + 1, PIECE - 4, 5 * PIECE, 1, 40 * PIECE + 7]


@pytest.mark.parametrize("lengths", [[1], SHORT_RUNS, SHORT_RUNS + [1] * 99, LONG_RUNS], ids=len)
def test_runs_of_any_length_are_summed_from_where_they_are_stored(stream, impose, strides, lengths):
    rng, count = np.random.default_rng(5), len(lengths)
    values, order = rng.integers(1, 99, sum(lengths)).astype("f4"), rng.permutation(sum(lengths))
    shape = 1, count + 1
    within = union(stream, [from_pairs(rng, [0] * count, range(count), shape), from_pairs(rng, [0], [count], shape)])[1]
    terms = [Term(stream, values, factor(2), lengths, order), Term(stream, np.float32([5]), factor(-1))]
    expected = [2 * each.sum() for each in np.split(values[order], np.cumsum(lengths))[:-1]]
    assert add(stream, within, count + 1, terms).tolist() == [*expected, -5]

    context = Guarded(stream)
    longest = context.execute(presence.longest_run(stream.card, len(values), count), terms[0].arguments.runs)
    assert context.fetch(longest)[0].tolist() == [max(lengths)]


def test_a_term_may_have_no_entries_and_still_an_order(stream):
    empty, one = sp.csr_array((1, 1), dtype="f4"), sp.csr_array(np.float32([[5]]))
    terms = [Term(stream, empty.data, order=[]), Term(stream, one.data, factor(-1))]
    assert add(stream, union(stream, [empty, one])[1], 1, terms).tolist() == [-5]


def test_the_order_of_additions_within_a_run(stream):
    """A lane adds 33 values in their own type. A warp adds more, a lane every 32nd, in float64."""
    values = np.random.default_rng(6).standard_normal(33 + 97).astype("f4")
    lanes = functools.reduce(np.add, values[34:].astype("f8").reshape(-1, 32))
    while len(lanes) > 1:
        lanes = np.add(*np.split(lanes, 2))
    expected = np.float32([functools.reduce(np.add, values[:33]), values[33] + lanes[0]])
    assert_same_bits(add(stream, None, 2, [Term(stream, values, lengths=[33, 97])]), expected)


@pytest.mark.parametrize("width", [0, 1, 3, 70])
def test_each_feature_is_summed_as_it_would_be_alone(stream, width):
    rng, lengths = np.random.default_rng(7), [2, 1, 40, 3] * 9 + [LONGEST_WARP_RUN + 9] * (width == 3)
    a, b = exactly(rng, 9, 9, len(lengths)), exactly(rng, 9, 9, 20)
    (pattern, within), order = union(stream, [a, b]), rng.permutation(sum(lengths))
    values_a, values_b = rng.standard_normal((sum(lengths), width), "f4"), rng.standard_normal((20, width), "f4")

    def total(features):
        terms = [Term(stream, values_a[:, features], factor(0.3), lengths, order), Term(stream, values_b[:, features])]
        return add(stream, within, pattern.spec.second.shape[0], terms)

    together = total(slice(None))
    assert together.shape == (triplet_sum(a, b).nnz, width)
    for feature in range(0, width, 23 if width > 3 else 1):
        assert_same_bits(together[:, feature], total(feature))


def test_mixed_types_are_rounded_where_numpy_rounds(stream):
    rng = np.random.default_rng(8)
    a, b, c, d = (rng.standard_normal(99).astype(dtype) for dtype in ("f4", "f4", "f8", "f4"))
    small = rng.integers(-128, 128, 99, np.int8)
    terms = [Term(stream, small, factor(3)), Term(stream, a, factor(0.1)), Term(stream, b, factor(2.7))]
    terms += [Term(stream, c, factor(0.3)), Term(stream, d, factor(1.1), partial="f8")]
    assert_same_bits(add(stream, None, 99, terms), 3 * small + 0.1 * a + 2.7 * b + 0.3 * c + 1.1 * d)


@pytest.mark.parametrize(
    ("stored", "result", "large"), [("i8", "f8", 2**53), ("u8", "f4", 2**64 - 2), ("i4", "c8", 2**24)]
)
def test_no_integer_is_rounded_before_it_is_used(stream, stored, result, large):
    a, b = np.array([large + 1, 7, 0], stored), np.array([large, 2, 0], stored)
    terms = [Term(stream, a, product=result), Term(stream, b, factor(-1), product=result)]
    assert_same_bits(add(stream, None, 3, terms), np.array([1, 5, 0], result))
    infinite = [Term(stream, a[:1], factor(np.inf), product=result)]
    assert add(stream, None, 1, infinite).real.tolist() == [np.inf]


@pytest.mark.parametrize(
    ("values", "result", "expected"),
    [(np.ones(102, "?"), "f8", [1, 1]), (np.ones(102, "?"), "?", [1, 1]), (np.full(102, 100, "i1"), "i1", [-56, 16])],
)
def test_duplicates_mean_what_they_do_in_their_own_type(stream, values, result, expected):
    assert_same_bits(
        add(stream, None, 2, [Term(stream, values, lengths=[2, 100], product=result)]), np.array(expected, result)
    )


@pytest.mark.parametrize(("stored", "large"), [("i1", -100), ("i8", -(2**62)), ("u8", 2**63)])
def test_integer_duplicates_that_become_floats_do_not_wrap(stream, stored, large):
    lengths = [1, 3, 100, 5000]
    term = Term(stream, np.full(sum(lengths), large, stored), lengths=lengths, product="f8")
    assert add(stream, None, 4, [term]).tolist() == [float(large * length) for length in lengths]
    if stored == "i8":
        cancelling = Term(stream, np.int64([2**62 + 1, 2**62, -(2**63)] * 2000), lengths=[3, 5997], product="f8")
        assert add(stream, None, 2, [cancelling]).tolist() == [1, 1999]


@pytest.mark.parametrize("dtype", VALUE_TYPES, ids=str)
def test_a_factor_on_the_device_may_have_any_type(stream, dtype):
    number = np.array({"c": 2 - 3j, "i": -3, "u": 200, "b": True}.get(dtype.kind, 2.5), dtype)
    held, values = DeviceArray(stream, number), np.complex128([1 + 2j])
    for scale in (factor_at(held.address, dtype), factor(number[()])):
        assert add(stream, None, 1, [Term(stream, values, scale)]) == complex(number) * values
        assert add(stream, None, 1, [Term(stream, values, scale.conjugate())]) == np.conj(complex(number)) * values


@pytest.mark.parametrize("terms", [1, 3])
@pytest.mark.parametrize("has_runs", [False, True])
def test_a_gather_through_the_places_is_the_gradient(stream, impose, terms, has_runs):
    rng = np.random.default_rng(9)
    matrices = [exactly(rng, 30, 40, size) for size in (700, 9, 300)[:terms]]
    (_, within), total = union(stream, matrices), in_order(matrices, [1] * terms)
    upstream = rng.standard_normal(total.nnz).astype("f4")
    by_place = sp.csr_array((upstream, total.indices, total.indptr), total.shape).toarray()
    for number, matrix in enumerate(matrices):
        lengths = rng.integers(1, 4, matrix.nnz) if has_runs else np.ones(matrix.nnz, int)
        order = rng.permutation(lengths.sum()) if has_runs else np.arange(matrix.nnz)
        term = Term(stream, np.zeros(len(order), "f4"), ONE, *[lengths, order] * has_runs)
        context, program = Guarded(stream), presence.places(stream.card, total.nnz, len(order), matrix.nnz)
        own = within.address + number * presence.nbytes(stream.card, total.nnz) if within else 0
        (places,) = context.fetch(context.execute(program, own, term.arguments.order, term.arguments.runs))
        expected = np.empty(len(order), "f4")
        expected[order] = np.repeat(0.3 * by_place[matrix.nonzero()], lengths)
        assert_same_bits(add(stream, None, len(order), [Term(stream, upstream, factor(0.3), order=places)]), expected)


def test_recording_junk_stays_within_the_buffers(stream, impose):
    rng, entries = np.random.default_rng(10), MERGE_TILE
    good = exactly(rng, 300, 50, entries)
    for kind in zip(junk_indices(rng, good.indptr, entries), junk_indices(rng, good.indices, 50), strict=True):
        a, within = union(stream, [good, good])
        parts = [Union(a, 2, within), alone(stream, good)]

        def spoil(a=a, kind=kind):
            stream.write(a.addresses[0], kind[0])
            stream.write(a.addresses[1], kind[1])

        context = Guarded(stream, spoil)
        assert unite(context, parts, INT32).pattern.spec.entries == entries
        with pytest.raises(ValueError, match="must not change"):
            unite(context, parts, INT32)
        context.fetch(())


@pytest.mark.parametrize("first", [-(2**31), -2, 1, 2**31 - 1])
def test_sources_outside_an_operand_are_left_out(stream, strides, first):
    terms = [Term(stream, np.float32([1, 2]), factor(2)), Term(stream, np.float32([10, 20]), factor(-1))]
    expected = [{0: -8, 1: -16}.get(first + output, 0) for output in range(3)]
    records = np.zeros((2, presence.nbytes(stream.card, 3) // 4), "i4")
    records[:, :2] = first, 0b111
    assert add(stream, DeviceArray(stream, records), 3, terms).tolist() == expected


def test_entries_past_32_bits_are_reached(stream):
    """The arrays begin 2 ** 32 elements before the part that exists, and that the sum reads."""
    far, values = 2**32 + 5, DeviceArray(stream, np.float32([1, 2, 4]))
    order, runs = DeviceArray(stream, far + np.int64([2, 0, 1])), DeviceArray(stream, far + np.int64([0, 1, 3]))
    dtype, out = values.dtype, junk(stream, 2, "f4")
    program = gathered(
        stream.card, (TermSpec(Spec(dtype, (far + 3,), (1,)), dtype, dtype, 2, 2),), packed_spec((2,), dtype)
    )
    run(Guarded(stream), program, 0, values.address - 4 * far, order.address - 8 * far, runs.address, ONE, out.address)
    assert out.get().tolist() == [4, 3]
