import itertools

import numpy as np
import pytest
import scipy.sparse as sp

from acl_cupy._core.program import WORKSPACE_ALIGNMENT
from acl_cupy._core.sizes import INT32_MAX, round_up
from acl_cupy._core.types import FLOAT32
from acl_cupy._sparse.kernels import csrgeam2
from acl_cupy._sparse.kernels.csr import Csr
from acl_cupy._sparse.kernels.factors import factor, factor_at
from acl_cupy._sparse.kernels.merge_path import SumTuning
from tests.cards import card
from tests.memory import DeviceArray, assert_same_bits, junk, launch_now
from tests.properties import for_all
from tests.sparse.kernels.sparse import DeviceCsr
from tests.sparse.kernels.sums import SKEWS
from tests.sparse.patterns import exactly, from_pairs, junk_indices, triplet_sum

TUNING = SumTuning()
STEPS, TILE = TUNING.steps, TUNING.threads * TUNING.steps


def scratch_for(stream, rows, a, b):
    return junk(stream, csrgeam2.count(stream.card, rows, a.csr.entries + b.csr.entries, 0).workspace_bytes, "u1")


def count(stream, shape, a, b, base=0, has_long_row=0):
    rows, columns = shape
    pointers, total, scratch = junk(stream, rows + 1, "i4"), junk(stream, (), "i4"), scratch_for(stream, rows, a, b)
    program = csrgeam2.count(stream.card, rows, a.csr.entries + b.csr.entries, base)
    program.run(stream, a.csr, b.csr, columns, pointers.address, total.address, has_long_row, scratch.address)
    scratch.get()
    return pointers, int(total.get())


def fill(stream, rows, a, b, pointers, room, base=0, known_room=None, may_have_long_row=True):
    columns, values, scratch = junk(stream, room, "i4"), junk(stream, room, "f4"), scratch_for(stream, rows, a, b)
    c = Csr(pointers.address, columns.address, known_room or room, base)
    addresses = a.values.address, b.values.address, values.address
    program = csrgeam2.fill(stream.card, rows, a.csr.entries + b.csr.entries, may_have_long_row)
    assert program.workspace_bytes <= scratch.nbytes
    program.run(stream, a.csr, b.csr, c, *addresses, factor(1.5), factor(-0.7), scratch.address)
    scratch.get()
    return columns.get(), values.get()


def check(stream, a, b, bases=(0, 0, 0)):
    expected, rows = triplet_sum(a, b, 1.5, -0.7), a.shape[0]
    a, b = DeviceCsr.of(stream, a, bases[0]), DeviceCsr.of(stream, b, bases[1])
    pointers, total = count(stream, expected.shape, a, b, bases[2])
    assert total == expected.nnz
    np.testing.assert_array_equal(pointers.get(), expected.indptr + bases[2])
    is_large = rows + a.csr.entries + b.csr.entries > TUNING.one_launch_fill_steps
    for guess in (True, False)[: 1 + is_large]:  # a wrong guess costs only time
        columns, values = fill(stream, rows, a, b, pointers, total, bases[2], may_have_long_row=guess)
        np.testing.assert_array_equal(columns, expected.indices + bases[2])
        assert_same_bits(values, expected.data)


@pytest.mark.parametrize("rows", [1, 500])
@pytest.mark.parametrize("offset", [-1, 0, 1])
@pytest.mark.parametrize("steps", [20 * STEPS, TILE, TUNING.one_launch_count_steps, TUNING.one_launch_fill_steps])
def test_paths_that_end_at_a_boundary(stream, steps, offset, rows):
    rng, entries = np.random.default_rng(steps), steps + offset - rows
    n = entries // rows + 3
    check(stream, exactly(rng, rows, n, entries // 2), exactly(rng, rows, n, entries - entries // 2))


@pytest.mark.parametrize("lead", [0, 1])
@pytest.mark.parametrize("entries", [TILE // 2 + 1, 5 * TILE])
def test_a_pair_of_equal_columns_lies_across_every_cut(stream, entries, lead):
    rng, shape = np.random.default_rng(0), (1, entries + 1)
    a, b = (from_pairs(rng, np.zeros(entries + more, int), np.arange(1 - more, shape[1]), shape) for more in (lead, 0))
    check(stream, a, b)
    check(stream, b, a)


@pytest.mark.parametrize("multiprocessors", [1, 132])
@pytest.mark.parametrize("kind", SKEWS)
def test_skewed_operands(stream, kind, multiprocessors):
    stream.card = card(multiprocessors)
    check(stream, *SKEWS[kind](np.random.default_rng(1), 20_000))


@pytest.mark.parametrize("into", [0, 1, TUNING.row_slack, TUNING.row_slack + 1])
def test_a_stripe_that_starts_early_in_a_row(stream, into):
    rng, first = np.random.default_rng(9), TUNING.threads * TUNING.fewest_steps - TUNING.row_slack - into - 1
    rows, columns = np.repeat([0, 1], [first, 600]), np.r_[:first, :600]
    check(stream, from_pairs(rng, rows, columns, (2, 900)), from_pairs(rng, [1] * 300, np.r_[:600:2], (2, 900)))


@pytest.mark.parametrize(("rows", "is_long"), [(1, 1), (2, 1), (40, 0)])
def test_the_count_reports_a_row_that_covers_a_stripe(stream, rows, is_long):
    a, found = DeviceCsr.of(stream, exactly(np.random.default_rng(10), rows, 5000, 5000)), np.int32([0])
    found = DeviceArray(stream, found)
    count(stream, (rows, 5000), a, a, has_long_row=found.address)
    assert found.get().tolist() == [is_long]


def test_stripes_of_more_tiles_than_one_search_finds(stream):
    rng, stream.card = np.random.default_rng(2), card(1, SumTuning(resident=2))
    assert SumTuning.on(stream.card).split(stream.card, 32 * TILE) == (2, 16 * TILE, STEPS)
    check(stream, exactly(rng, 3, 40_000, 16 * TILE), exactly(rng, 3, 40_000, 16 * TILE))


def test_more_stripes_than_a_block_has_threads(stream):
    rng, stream.card = np.random.default_rng(3), card(132, SumTuning(fewest_steps=1))
    assert SumTuning.on(stream.card).split(stream.card, 34_001)[0] > csrgeam2.OFFSET_THREADS
    check(stream, exactly(rng, 1, 40_000, 17_000), exactly(rng, 1, 40_000, 17_000))


@pytest.mark.parametrize("bases", list(itertools.product((0, 1), repeat=3)))
def test_each_matrix_has_its_own_base(stream, bases):
    rng = np.random.default_rng(4)
    check(stream, exactly(rng, 3, 3000, 4100), exactly(rng, 3, 3000, 4100), bases)


@pytest.mark.parametrize("rows", [0, 1, TILE, 3 * TILE + 1])
def test_no_entries(stream, rows):
    check(stream, sp.csr_array((rows, 5), dtype="f4"), sp.csr_array((rows, 5), dtype="f4"), (0, 0, 1))


def test_the_last_column_of_the_widest_matrix(stream):
    rng, shape = np.random.default_rng(5), (2, INT32_MAX)
    a, b = from_pairs(rng, [0, 1], [INT32_MAX - 1] * 2, shape), from_pairs(rng, [0, 0], [0, INT32_MAX - 1], shape)
    check(stream, a, b, (1, 0, 1))


def test_a_term_that_is_absent_is_not_multiplied(stream):
    a, b = DeviceCsr(stream, [0, 1], [0], np.float32([-0.0])), DeviceCsr(stream, [0, 1], [1], np.float32([2]))
    pointers, columns, values = count(stream, (1, 2), a, b)[0], junk(stream, 2, "i4"), junk(stream, 2, "f4")
    c, factors = Csr(pointers.address, columns.address, 2), DeviceArray(stream, np.float32([3, np.inf]))
    addresses = a.values.address, b.values.address, values.address
    alpha, beta = factor_at(factors.address, FLOAT32), factor_at(factors.address + 4, FLOAT32)
    csrgeam2.fill(stream.card, 1, 2, True).run(stream, a.csr, b.csr, c, *addresses, alpha, beta, 0)
    assert_same_bits(values.get(), np.float32([-0.0, np.inf]))


def test_sums_match_triplets(stream):
    @for_all(
        lambda st: (st.integers(1, 200), st.integers(1, 60), st.floats(0, 1), st.floats(0, 1), st.integers(0, 99)),
        examples=30,
    )
    def holds(m, n, density_a, density_b, seed):
        rng = np.random.default_rng(seed)
        check(stream, exactly(rng, m, n, int(density_a * m * n)), exactly(rng, m, n, int(density_b * m * n)))

    holds()


@pytest.mark.parametrize(("rows", "entries"), [(40, 300), (3000, 15_000)])
def test_junk_stays_within_the_buffers(stream, rows, entries):
    rng = np.random.default_rng(6)
    good = exactly(rng, rows, 50, entries)
    pointer_kinds, index_kinds = junk_indices(rng, good.indptr, entries), junk_indices(rng, good.indices, 50)
    operands = [
        DeviceCsr(stream, p, i, good.data)
        for p, i in zip([good.indptr, *pointer_kinds], [*index_kinds, good.indices], strict=True)
    ]
    for a, b, foreign in zip(operands, operands[1:], pointer_kinds, strict=False):
        pointers, total = count(stream, (rows, 50), a, b)
        assert total == -1
        fill(stream, rows, a, b, pointers, entries)  # each `get` asserts that the guard bytes are intact
        fill(stream, rows, a, b, DeviceArray(stream, foreign), entries)
        fill(stream, rows, a, b, DeviceArray(stream, foreign), entries, may_have_long_row=False)


@pytest.mark.parametrize("base", [0, 1])
@pytest.mark.parametrize("entries", [90, 9000], ids=["one stripe", "several"])
def test_one_column_out_of_order_or_range_makes_the_count_minus_one(stream, entries, base):
    good = exactly(np.random.default_rng(8), 3, entries, entries)
    other, inner = DeviceCsr.of(stream, good, 1 - base), good.indptr[1] + 9
    for place, value in [(good.indptr[1], -1), (-1, entries), (inner, good.indices[inner - 1])]:
        bad = good.copy()
        bad.indices[place] = value
        for pair in itertools.permutations([DeviceCsr.of(stream, bad, base), other]):
            pointers, total = count(stream, good.shape, *pair)
            assert (total, pointers.get()[-1]) == (-1, -1)


@pytest.mark.parametrize("room", [0, 1, 777])
def test_nothing_is_written_past_what_the_pointers_say(stream, room):
    rng = np.random.default_rng(7)
    a, b = exactly(rng, 90, 900, 5000), exactly(rng, 90, 900, 5000)
    expected = triplet_sum(a, b)
    pointers = DeviceArray(stream, np.minimum(expected.indptr, room).astype("i4"))
    columns, _ = fill(
        stream, 90, DeviceCsr.of(stream, a), DeviceCsr.of(stream, b), pointers, room, known_room=INT32_MAX
    )
    np.testing.assert_array_equal(columns, expected.indices[:room])


def offset_rows(stream, counts, rows, pointers, base, total):
    results = {"pointers": pointers.address, "base": base, "total": total.address, "has_long_row": None}
    launch_now(
        stream, csrgeam2.OFFSET_ROWS.variant(TUNING), counts.shape[0], counts=counts.address, rows=rows, **results
    )


@pytest.mark.parametrize(
    ("last", "base", "expected"),
    [(2**30 - 1, 0, INT32_MAX), (2**30 - 1, 1, -1), (2**30, 0, -1), (3 * 2**30 + 5, 0, -1)],
)
def test_a_count_past_int32_is_minus_one(stream, last, base, expected):
    counts = DeviceArray(stream, np.uint32([[2**30, 0], [last, 1]]))
    pointers, total = DeviceArray(stream, np.uint32([7, last + base])), junk(stream, (), "i4")
    offset_rows(stream, counts, 1, pointers, base, total)
    assert total.get() == expected
    assert pointers.get().view("i4").tolist() == [base, expected]


@pytest.mark.parametrize("stripes", [2, 3, 4, 5])
def test_no_other_thread_overwrites_the_minus_one(stream, stripes):
    rows = csrgeam2.OFFSET_THREADS
    counts = DeviceArray(stream, np.uint32([[2**30, 0]] * (stripes - 1) + [[2**30, rows]]))
    pointers, total = junk(stream, rows + 1, "i4"), junk(stream, (), "i4")
    offset_rows(stream, counts, rows, pointers, 0, total)
    assert pointers.get()[-1] == -1


@pytest.mark.parametrize("multiprocessors", [1, 4, 132])
def test_the_largest_path_is_covered_by_stripes_whose_counts_fit(multiprocessors):
    stripes, stripe_steps, _ = TUNING.split(card(multiprocessors), 3 * INT32_MAX)
    assert (stripes - 1) * stripe_steps < 3 * INT32_MAX <= stripes * stripe_steps
    assert stripe_steps < 2**31
    program = csrgeam2.count(card(multiprocessors), INT32_MAX, 2 * INT32_MAX, 0)
    assert round_up(8 * stripes, WORKSPACE_ALIGNMENT) == program.workspace_bytes <= csrgeam2.MOST_WORKSPACE_BYTES
