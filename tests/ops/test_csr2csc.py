import numpy as np
import pytest

from acl_cupy._ops.sizes import INT32_MAX
from acl_cupy._ops.sparse import csr2csc, csr2csc_atomic
from acl_cupy._ops.sparse.csr import Csr
from acl_cupy._ops.sparse.csr2csc import (
    MOST_UNSCANNED_STRIPES,
    ONE_BLOCK_LENGTH,
    SEGMENT_WEIGHT,
    THREADS,
    TILE,
    WIDE_ITEMS,
)
from tests.cards import card
from tests.memory import DeviceArray, assert_same_bits, junk
from tests.ops.sparse import DeviceCsr
from tests.patterns import exactly, junk_indices, skewed, unsorted
from tests.properties import for_all

both_algorithms = pytest.mark.parametrize("atomic", [False, True], ids=["default", "alg1"])


def transpose(stream, shape, source, value_bytes=4, atomic=False):
    entries, columns = source.csr.entries, shape[1]
    out = junk(stream, columns + 1, "i4"), junk(stream, entries, "i4"), junk(stream, entries, source.values.dtype)
    arguments = *shape, source.csr, source.values.address, value_bytes, *(array.address for array in out)
    if atomic:
        stripes = csr2csc_atomic.stripe_count(entries, stream.card.multiprocessors)
        workspace = junk(stream, csr2csc_atomic.workspace_bytes(columns, stripes), "u1", misalign=4)
        csr2csc_atomic.transpose(stream, stripes, *arguments, workspace.address)
    else:
        workspace = junk(
            stream, csr2csc.workspace_bytes(columns, entries, value_bytes, stream.card.multiprocessors), "u1", 1
        )
        csr2csc.transpose(stream, *arguments, workspace.address)
    workspace.get()
    return [array.get() for array in out]


def check(stream, a, atomic=False, base=0, dtype="u4"):
    values = np.random.default_rng(0).integers(0, 256, a.nnz * np.dtype(dtype).itemsize, np.uint8).view(dtype)
    source = DeviceCsr(stream, a.indptr, a.indices, values, base)
    pointers, rows, moved = transpose(stream, a.shape, source, values.itemsize, atomic)
    expected = a.tocsc()
    np.testing.assert_array_equal(pointers, expected.indptr + base)
    np.testing.assert_array_equal(rows, expected.indices + base)
    assert_same_bits(moved, values[np.argsort(a.indices, kind="stable")])


def scrambled(seed, m, n, entries):
    """Unsorted, with duplicates, and with entries in the first and the last column."""
    rng = np.random.default_rng(seed)
    columns = rng.integers(0, n, entries)
    columns[0], columns[-1] = 0, n - 1
    return unsorted(rng, rng.integers(0, m, entries), columns, (m, n))


@pytest.mark.parametrize("offset", [-1, 0, 1])
@pytest.mark.parametrize("entries", [2, 32, 2 * THREADS, TILE, ONE_BLOCK_LENGTH, 3 * TILE])
def test_entries_that_end_at_a_boundary(stream, entries, offset):
    check(stream, scrambled(entries, 300, 200, entries + offset))


@pytest.mark.parametrize("offset", [-1, 0, 1])
@pytest.mark.parametrize("entries", [256, 4 * csr2csc_atomic.TILE])
def test_alg1_entries_that_end_at_a_boundary(stream, entries, offset):
    stream.card = card(4)
    check(stream, scrambled(entries, 300, 256 + offset, entries + offset), atomic=True)


@pytest.mark.parametrize(("columns", "multiprocessors"), [(2, 1), (5000, 1), (258 * csr2csc_atomic.THREADS, 132)])
def test_alg1_columns_from_one_bit_to_long_and_many_spans(stream, columns, multiprocessors):
    stream.card = card(multiprocessors)
    check(stream, scrambled(columns, 9, columns, 499), atomic=True)


@pytest.mark.parametrize("columns", [1, 2, 256, 257, 512, 513, 1024, 1025, 2**16 + 1, 2**20, 2**20 + 1])
def test_columns_on_both_sides_of_each_digit(stream, columns):
    check(stream, scrambled(columns, 50, columns, ONE_BLOCK_LENGTH + 9 if columns < 2**20 else 60), base=1)


def test_keys_that_need_32_bits_between_passes(stream):
    check(stream, scrambled(0, 9, 2**24 + 1, 50))


@pytest.mark.slow
def test_four_passes_over_the_most_columns(stream):
    a = scrambled(0, 9, INT32_MAX, 500)
    source, out = DeviceCsr.of(stream, a), [junk(stream, a.nnz, kind) for kind in ("i4", "f4")]
    pointers = stream.temporary(4 * 2**31)
    workspace = stream.temporary(csr2csc.workspace_bytes(INT32_MAX, a.nnz, 4, stream.card.multiprocessors))
    addresses = pointers.address, out[0].address, out[1].address, workspace.address
    csr2csc.transpose(stream, *a.shape, source.csr, source.values.address, 4, *addresses)
    assert_same_bits(out[1].get(), a.data[np.argsort(a.indices, kind="stable")])
    for column in [*a.indices.tolist(), INT32_MAX]:
        assert stream.read(pointers.address + 4 * column, (), "i4") == np.sum(a.indices < column)


@pytest.mark.parametrize("offset", [-1, 0, 1])
@pytest.mark.parametrize("first_segment", [TILE - SEGMENT_WEIGHT, TILE, 2 * TILE])
def test_segments_that_end_at_a_boundary(stream, first_segment, offset):
    rng, stream.card = np.random.default_rng(1), card(4)
    columns = np.concatenate([rng.integers(0, 60, first_segment + offset), rng.integers(1984, 2000, TILE + 5)])
    check(stream, unsorted(rng, rng.integers(0, 9, len(columns)), columns, (9, 2000)))


def test_a_segment_is_counted_where_the_one_before_it_was_sorted(stream):
    rng, stream.card = np.random.default_rng(1), card(1)
    columns = np.repeat(np.arange(0, 1100, 140), THREADS * WIDE_ITEMS + 1)
    check(stream, unsorted(rng, rng.integers(0, 9, len(columns)), columns, (9, 1100)), dtype="u8")


@both_algorithms
@pytest.mark.parametrize("multiprocessors", [1, 132])
@pytest.mark.parametrize("kind", ["power-law rows", "power-law columns", "one row", "one column", "gaps", "banded"])
def test_skewed_inputs(stream, kind, multiprocessors, atomic):
    rng, entries, n, stream.card = np.random.default_rng(2), 12_000, 1500, card(multiprocessors)
    m, even = 200_000 if kind == "gaps" else n, rng.integers(0, n, entries)
    rows, columns = {
        "power-law rows": (skewed(rng, m, entries), even),
        "power-law columns": (even, skewed(rng, n, entries)),
        "one row": (np.full(entries, 700), even),
        "one column": (even, np.full(entries, 700)),
        "gaps": (np.minimum(rng.geometric(1 / 20_000, entries), m - 9), even),
        "banded": (even, (even + rng.integers(0, 5, entries)) % n),
    }[kind]
    check(stream, unsorted(rng, rows, columns, (m, n)), atomic, base=1)


@pytest.mark.parametrize("stripes", [MOST_UNSCANNED_STRIPES, MOST_UNSCANNED_STRIPES + 1])
def test_enough_stripes_for_the_scan(stream, stripes):
    stream.card = card(132)
    check(stream, scrambled(3, 999, 200, stripes * TILE))


def test_a_scan_of_many_stripes_in_later_passes(stream):
    rng, stream.card = np.random.default_rng(4), card(132)
    check(stream, unsorted(rng, rng.integers(0, 99, 40_000), skewed(rng, 100_000, 40_000), (99, 100_000)))


def test_the_scan_alone(stream):
    counts = np.random.default_rng(5).integers(0, 9999, (263, 256), np.uint32)
    table = DeviceArray(stream, counts, guarded=True)
    stream.launch(csr2csc.SCAN[8], 8, table.address, len(counts))
    np.testing.assert_array_equal(table.get(), counts.cumsum(0) - counts)


def test_a_stripe_of_more_tiles_than_one_search_finds(stream):
    stream.card = card(1)
    check(stream, scrambled(6, 5000, 3, 33 * csr2csc_atomic.TILE), atomic=True)


@pytest.mark.parametrize(("dtype", "atomic"), [("u1", False), ("u2", False), ("u8", False), ("u1", True), ("u2", True)])
def test_values_of_each_size_keep_their_bits(stream, dtype, atomic):
    check(stream, scrambled(7, 40, 1100, 3 * THREADS * WIDE_ITEMS + 1), atomic, dtype=dtype)


@both_algorithms
def test_a_symbolic_run_leaves_the_values(stream, atomic):
    a = scrambled(8, 40, 1100, 900)
    pointers, rows, values = transpose(stream, a.shape, DeviceCsr.of(stream, a), 0, atomic)
    np.testing.assert_array_equal(pointers, a.tocsc().indptr)
    np.testing.assert_array_equal(rows, a.tocsc().indices)
    assert_same_bits(values, junk(stream, a.nnz, "f4").get())


def test_coordinates_give_their_permutation(stream):
    rng, entries = np.random.default_rng(9), ONE_BLOCK_LENGTH + 1
    rows, columns = rng.integers(0, 1100, (2, entries), np.int32)
    source, out = DeviceCsr(stream, rows, columns), [junk(stream, size, "i4") for size in (1101, entries, entries)]
    workspace = junk(stream, csr2csc.workspace_bytes(1100, entries, 4, stream.card.multiprocessors), "u1")
    addresses = *(array.address for array in out), workspace.address
    csr2csc.transpose(stream, 1100, 1100, source.csr, csr2csc.NUMBER_THE_ENTRIES, 4, *addresses, coordinates=True)
    order = np.argsort(columns, kind="stable")
    np.testing.assert_array_equal(out[1].get(), rows[order])
    np.testing.assert_array_equal(out[2].get(), order)


@pytest.mark.parametrize("base", [0, 1])
@pytest.mark.parametrize("columns", [0, 3, 20_000])
def test_no_entries(stream, columns, base):
    pointers = junk(stream, columns + 1, "i4")
    csr2csc.transpose(stream, 2, columns, Csr(0, 0, 0, base), 0, 4, pointers.address, 0, 0, 0)
    assert pointers.get().tolist() == [base] * (columns + 1)


def test_a_transpose_twice_over_is_the_matrix(stream):
    @for_all(lambda st: (st.integers(1, 3000), st.integers(1, 3000), st.integers(1, 9000), st.booleans()), examples=20)
    def holds(m, n, entries, atomic):
        a = exactly(np.random.default_rng(entries), m, n, min(entries, m * n))
        once = transpose(stream, (m, n), DeviceCsr.of(stream, a), atomic=atomic)
        pointers, indices, values = transpose(stream, (n, m), DeviceCsr(stream, *once), atomic=atomic)
        np.testing.assert_array_equal(pointers, a.indptr)
        np.testing.assert_array_equal(indices, a.indices)
        assert_same_bits(values, a.data)

    holds()


@both_algorithms
@pytest.mark.parametrize("shape", [(70, 200), (40_000, 1100)])
def test_junk_gives_some_valid_matrix(stream, shape, atomic):
    rng, entries = np.random.default_rng(10), ONE_BLOCK_LENGTH + 77
    good = exactly(rng, *shape, entries)
    kinds = zip(junk_indices(rng, good.indptr, entries), junk_indices(rng, good.indices, shape[1]), strict=True)
    for bad_pointers, bad_indices in kinds:
        source = DeviceCsr(stream, bad_pointers, bad_indices, good.data)
        pointers, rows, values = transpose(stream, shape, source, atomic=atomic)
        assert (pointers[0], pointers[-1], np.diff(pointers).min() >= 0) == (0, entries, True)
        assert 0 <= rows.min() <= rows.max() < shape[0]
        assert_same_bits(np.sort(values), np.sort(good.data))


@pytest.mark.parametrize("entries", [1, ONE_BLOCK_LENGTH + 1, 10**6, INT32_MAX])
@pytest.mark.parametrize("columns", [1, 1024, 10**5, 2**20 + 1, 2**30 + 1, INT32_MAX])
def test_layouts_up_to_the_limits(columns, entries):
    plan = csr2csc.layout(columns, entries, 4, 132)
    assert plan.nbytes <= 25 * entries + 4 * columns + 2048
    assert sum(step.bits for step in plan.passes) == (columns - 1).bit_length()
    assert plan.passes[-1].new_segments == columns
    for step in plan.passes:
        assert step.bits <= csr2csc.MOST_BITS
        assert step.stripe_length < 2**31
        assert step.stripes * step.stripe_length > entries + (step.segments - 1) * SEGMENT_WEIGHT
