import dataclasses
import itertools
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp

from acl_cupy._device import Card
from acl_cupy._ops.plan import WORKSPACE_ALIGNMENT
from acl_cupy._ops.sizes import INT32_MAX, round_up
from acl_cupy._ops.sparse import csr2csc, csr2csc_atomic, csr2csc_one_pass, csr2csc_small
from acl_cupy._ops.sparse.csr import INT64, OffsetTuning, offset_dtype
from acl_cupy._ops.sparse.csr2csc import ONE_BLOCK_LENGTH, SEGMENT_WEIGHT, TILE
from acl_cupy._ops.sparse.transposition import DIGIT_BITS, THREADS, VALUE_TYPES, TransposeTuning, Transposition
from tests.cards import card
from tests.memory import DeviceArray, assert_same_bits, junk, require_free_memory
from tests.ops.sparse import DeviceCsr
from tests.ops.test_dense_spills import spilling
from tests.patterns import exactly, from_pairs, junk_indices, skewed, unsorted
from tests.properties import for_all

SORT = TransposeTuning(one_launch_entries=0, one_pass_entries=INT32_MAX)
ROUTES = {
    "sort": (SORT,),
    "wide sort": (SORT, OffsetTuning(narrow_entries=-1)),
    "small": (TransposeTuning(one_launch_entries=INT32_MAX, one_launch_reads=INT32_MAX),),
    "one pass": (dataclasses.replace(SORT, one_pass_entries=0),),
    "alg1": (),
}
WIDE_TILE = THREADS * 10  # with values or offsets of 8 bytes
every_route = pytest.mark.parametrize("route", ROUTES)
both_widths = pytest.mark.parametrize("route", ["sort", "wide sort"])


def plan_of(route, t, multiprocessors=None):
    """It asserts that the route's tuning took effect."""
    imposed = card(multiprocessors, *ROUTES[route])
    if route == "alg1":
        return csr2csc_atomic.plan(imposed, t, csr2csc_atomic.stripe_count(t.entries, imposed.multiprocessors))
    assert (offset_dtype(imposed, t.entries) == INT64) == (route == "wide sort")
    assert bool(csr2csc_small.plan(imposed, t)) == (route == "small")
    assert route == "one pass" or not csr2csc_one_pass.plan(imposed, t)
    return csr2csc.plan(imposed, t)


def transpose(stream, shape, source, value_bytes=4, route="sort", refuses=None):
    """`refuses` is the verdict that the one-pass route must come to."""
    entries, columns, base = source.csr.entries, shape[1], source.csr.base
    t = Transposition(*shape, entries, value_bytes, value_bytes, base=base, out_base=base)
    plan = plan_of(route, t, stream.card.multiprocessors)
    out = junk(stream, columns + 1, "i4"), junk(stream, entries, "i4"), junk(stream, entries, source.values.dtype)
    workspace = junk(stream, plan.workspace_bytes, "u1", misalign=4 if route == "alg1" else 1)
    plan.run(stream, *source.csr[:2], source.values.address, *(array.address for array in out), workspace.address)
    workspace.get()
    if refuses is not None:
        assert stream.read(round_up(workspace.address, WORKSPACE_ALIGNMENT), (), "u4") == refuses
    return [array.get() for array in out]


def check(stream, a, route="sort", base=0, dtype="u4", refuses=None):
    values = np.random.default_rng(0).integers(0, 256, a.nnz * np.dtype(dtype).itemsize, np.uint8).view(dtype)
    source = DeviceCsr(stream, a.indptr, a.indices, values, base)
    pointers, rows, moved = transpose(stream, a.shape, source, values.itemsize, route, refuses)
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
@pytest.mark.parametrize("entries", [2, 32, 2 * THREADS, WIDE_TILE, TILE, ONE_BLOCK_LENGTH, 3 * TILE])
@pytest.mark.parametrize("route", ["sort", "wide sort", "small"])
def test_entries_that_end_at_a_boundary(stream, route, entries, offset):
    check(stream, scrambled(entries, 300, 200, entries + offset), route)


@pytest.mark.parametrize("offset", [-1, 0, 1])
@pytest.mark.parametrize("entries", [256, 4 * csr2csc_atomic.TILE])
def test_alg1_entries_that_end_at_a_boundary(stream, entries, offset):
    stream.card = card(4)
    check(stream, scrambled(entries, 300, 256 + offset, entries + offset), route="alg1")


@pytest.mark.parametrize(("columns", "multiprocessors"), [(2, 1), (5000, 1), (258 * csr2csc_atomic.THREADS, 132)])
def test_alg1_columns_from_one_bit_to_long_and_many_spans(stream, columns, multiprocessors):
    stream.card = card(multiprocessors)
    check(stream, scrambled(columns, 9, columns, 499), route="alg1")


@pytest.mark.parametrize("columns", [1, 2, 256, 257, 512, 513, 1024, 1025, 2**16 + 1, 2**20, 2**20 + 1])
@both_widths
def test_columns_on_both_sides_of_each_digit(stream, route, columns):
    check(stream, scrambled(columns, 50, columns, ONE_BLOCK_LENGTH + 9 if columns < 2**20 else 60), route, base=1)


def test_keys_that_need_32_bits_between_passes(stream):
    assert csr2csc.passes(stream.card, SORT, 2**24 + 1, 50)[0][1].new_key_bytes == 4
    check(stream, scrambled(0, 9, 2**24 + 1, 50))


@pytest.mark.slow
def test_four_passes_over_the_most_columns(stream):
    a = scrambled(0, 9, INT32_MAX, 500)
    source, out = DeviceCsr.of(stream, a), [junk(stream, a.nnz, kind) for kind in ("i4", "f4")]
    pointers = stream.temporary(4 * 2**31)
    plan = plan_of("sort", Transposition(*a.shape, a.nnz, 4, 4))
    workspace = stream.temporary(plan.workspace_bytes)
    addresses = pointers.address, out[0].address, out[1].address, workspace.address
    plan.run(stream, *source.csr[:2], source.values.address, *addresses)
    assert_same_bits(out[1].get(), a.data[np.argsort(a.indices, kind="stable")])
    for column in [*a.indices.tolist(), INT32_MAX]:
        assert stream.read(pointers.address + 4 * column, (), "i4") == np.sum(a.indices < column)


@pytest.mark.parametrize("offset", [-1, 0, 1])
@pytest.mark.parametrize("first_segment", [TILE // 8, SEGMENT_WEIGHT, TILE - SEGMENT_WEIGHT, TILE, 2 * TILE])
@both_widths
def test_segments_that_end_at_a_boundary(stream, route, first_segment, offset):
    rng, stream.card = np.random.default_rng(1), card(4)
    columns = np.concatenate([rng.integers(0, 30, first_segment + offset), rng.integers(1984, 2000, TILE + 5)])
    check(stream, unsorted(rng, rng.integers(0, 9, len(columns)), columns, (9, 2000)), route)


def test_a_segment_is_counted_where_the_one_before_it_was_sorted(stream):
    rng, stream.card = np.random.default_rng(1), card(1)
    columns = np.repeat(np.arange(0, 1100, 140), WIDE_TILE + 1)
    check(stream, unsorted(rng, rng.integers(0, 9, len(columns)), columns, (9, 1100)), dtype="u8")


@every_route
@pytest.mark.parametrize("multiprocessors", [1, 132])
@pytest.mark.parametrize("kind", ["power-law rows", "power-law columns", "one row", "one column", "gaps", "banded"])
def test_skewed_inputs(stream, kind, multiprocessors, route):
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
    check(stream, unsorted(rng, rows, columns, (m, n)), route, base=1)


@both_widths
@pytest.mark.parametrize("columns", [2, 200])
@pytest.mark.parametrize("stripes", [SORT.unscanned_stripes, SORT.unscanned_stripes + 1])
def test_enough_stripes_for_the_scan(stream, stripes, columns, route):
    stream.card, entries = card(132), stripes * THREADS * SORT.fewest_items - 1
    ((planned, only),) = csr2csc.passes(stream.card, SORT, columns, entries)
    assert (planned, only.is_scanned) == (stripes, stripes > SORT.unscanned_stripes)
    check(stream, scrambled(3, 999, columns, entries), route)


def test_a_scan_of_many_stripes_in_later_passes(stream):
    rng, stream.card = np.random.default_rng(4), card(132)
    check(stream, unsorted(rng, rng.integers(0, 99, 40_000), skewed(rng, 100_000, 40_000), (99, 100_000)))


@both_widths
@pytest.mark.parametrize("crowded", [0, TILE // 8 + 1, TILE + 1])
@pytest.mark.parametrize("place", [0, 2**18 + 1000, 2**19 - 30])
def test_segments_longer_than_a_stripe_stay_whole_where_columns_outnumber_entries(stream, place, crowded, route):
    rng, n, stream.card = np.random.default_rng(6), 2**19, card(132)
    columns = np.concatenate([rng.integers(0, n, 200), place + rng.integers(0, 30, crowded)])
    stripes, last = csr2csc.passes(stream.card, SORT, n, len(columns))[-1]
    assert stripes == last.stripes + last.segments * 32 // THREADS  # a warp for each segment
    assert last.stripe_length < TILE
    assert not last.splits_segments
    check(stream, unsorted(rng, rng.integers(0, 9, len(columns)), columns, (9, n)), route, base=1)


@both_widths
@pytest.mark.parametrize("apart", [1, 31, 32, 33, 40])
def test_stripes_without_gaps_find_each_long_segment_among_empty_ones(stream, apart, route):
    short, n, stream.card = TILE // 8, 2**19, card(132)
    lengths = [3, short + 1, short, 1, SEGMENT_WEIGHT, SEGMENT_WEIGHT + 1, 2 * short, short + 1, TILE + 1, 9, short + 1]
    rng, segments = np.random.default_rng(apart), 511 - apart * np.arange(len(lengths))
    columns = np.repeat(segments, lengths) * 1024 + rng.integers(0, 1024, sum(lengths))
    blocks, last = csr2csc.passes(stream.card, SORT, n, len(columns), 4)[-1]
    assert (last.gap, last.splits_segments, last.bits) == (0, True, 10)
    assert blocks > last.stripes > 1
    check(stream, unsorted(rng, rng.integers(0, 9, len(columns)), columns, (9, n)), route, base=1)


def test_the_scan_alone(stream):
    counts = np.random.default_rng(5).integers(0, 9999, (263, 256), np.uint32)
    table = DeviceArray(stream, counts, guarded=True)
    stream.launch(csr2csc.SCAN.variant(SORT, "int"), 8, arrays=(0, 0, table.address, 0), stripes=263, digits=256)
    np.testing.assert_array_equal(table.get(), counts.cumsum(0) - counts)


def test_a_stripe_of_more_tiles_than_one_search_finds(stream):
    stream.card = card(1)
    check(stream, scrambled(6, 5000, 3, 33 * csr2csc_atomic.TILE), route="alg1")


@pytest.mark.parametrize("route", ["sort", "small", "alg1"])
@pytest.mark.parametrize("dtype", ["u1", "u2", "u8"])
def test_values_of_each_size_keep_their_bits(stream, dtype, route):
    check(stream, scrambled(7, 40, 1100, 3 * WIDE_TILE + 1), route, dtype=dtype)


@pytest.mark.parametrize("route", ["sort", "small", "one pass", "alg1"])
def test_a_symbolic_run_leaves_the_values(stream, route):
    a = scrambled(8, 40, 1100, 4000)
    pointers, rows, values = transpose(stream, a.shape, DeviceCsr.of(stream, a), 0, route)
    np.testing.assert_array_equal(pointers, a.tocsc().indptr)
    np.testing.assert_array_equal(rows, a.tocsc().indices)
    assert_same_bits(values, junk(stream, a.nnz, "f4").get())


@pytest.mark.parametrize("route", ["sort", "wide sort", "small", "one pass"])
def test_coordinates_give_their_permutation(stream, route):
    rng, entries = np.random.default_rng(9), ONE_BLOCK_LENGTH + 1
    rows, columns = rng.integers(0, 1100, (2, entries), np.int32)
    source, out = DeviceCsr(stream, rows, columns), [junk(stream, size, "i4") for size in (1101, entries, entries)]
    plan = plan_of(route, Transposition(1100, 1100, entries, 4, 4, is_compressed=False))
    workspace = junk(stream, plan.workspace_bytes, "u1")
    plan.run(stream, *source.csr[:2], 0, *(array.address for array in out), workspace.address)
    order = np.argsort(columns, kind="stable")
    np.testing.assert_array_equal(out[1].get(), rows[order])
    np.testing.assert_array_equal(out[2].get(), order)


@pytest.mark.parametrize("base", [0, 1])
@pytest.mark.parametrize("columns", [0, 3, 20_000])
def test_no_entries(stream, columns, base):
    pointers = junk(stream, columns + 1, "i4")
    plan = csr2csc.plan(stream.card, Transposition(2, columns, 0, 4, 4, base=base, out_base=base))
    plan.run(stream, 0, 0, 0, pointers.address, 0, 0, 0)
    assert pointers.get().tolist() == [base] * (columns + 1)


def test_a_transpose_twice_over_is_the_matrix(stream):
    @for_all(
        lambda st: (st.integers(1, 3000), st.integers(1, 3000), st.integers(1, 9000), st.sampled_from([*ROUTES])),
        examples=10,
    )
    def holds(m, n, entries, route):
        a = exactly(np.random.default_rng(entries), m, n, min(entries, m * n))
        once = transpose(stream, (m, n), DeviceCsr.of(stream, a), route=route)
        pointers, indices, values = transpose(stream, (n, m), DeviceCsr(stream, *once), route=route)
        np.testing.assert_array_equal(pointers, a.indptr)
        np.testing.assert_array_equal(indices, a.indices)
        assert_same_bits(values, a.data)

    holds()


def check_junk(stream, shape, entries, route):
    rng = np.random.default_rng(10)
    good = exactly(rng, *shape, entries)
    kinds = zip(junk_indices(rng, good.indptr, entries), junk_indices(rng, good.indices, shape[1]), strict=True)
    for bad_pointers, bad_indices in kinds:
        source = DeviceCsr(stream, bad_pointers, bad_indices, good.data)
        pointers, rows, values = transpose(stream, shape, source, route=route)
        assert (pointers[0], pointers[-1], np.diff(pointers).min() >= 0) == (0, entries, True)
        assert 0 <= rows.min() <= rows.max() < shape[0]
        assert_same_bits(np.sort(values), np.sort(good.data))


@every_route
@pytest.mark.parametrize("shape", [(70, 200), (300, 1100), (40_000, 1100)])
def test_junk_gives_some_valid_matrix(stream, shape, route):
    check_junk(stream, shape, ONE_BLOCK_LENGTH + 77, route)


@both_widths
def test_junk_in_whole_segments_gives_some_valid_matrix(stream, route):
    n, entries, stream.card = 2**19, 700, card(132)
    stripes, last = csr2csc.passes(stream.card, SORT, n, entries)[-1]
    assert stripes > 1
    assert not last.splits_segments
    check_junk(stream, (70, n), entries, route)


def test_junk_in_stripes_without_gaps_gives_some_valid_matrix(stream):
    n, entries, stream.card = 2**16, ONE_BLOCK_LENGTH, card(132)
    _, last = csr2csc.passes(stream.card, SORT, n, entries, 4)[-1]
    assert (last.gap, last.splits_segments) == (0, True)
    check_junk(stream, (70, n), entries, "sort")


def banded(m, n, offsets, step=1):
    """Diagonals of an m x n matrix, stretched to its corners, in every `step`th row."""
    rows = np.repeat(np.arange(0, m, step), len(offsets))
    columns = rows * n // m + np.resize(offsets, len(rows))
    inside = (columns >= 0) & (columns < n)
    return from_pairs(np.random.default_rng(11), rows[inside], columns[inside], (m, n))


def with_a_gap(a, empty_rows):
    middle = a.shape[0] // 2
    return sp.vstack([a[:middle], sp.csr_array((empty_rows, a.shape[1]), dtype=a.dtype), a[middle:]], format="csr")


LOCAL = {
    "band": lambda: banded(1100, 1100, range(-6, 7)),
    "diagonal": lambda: banded(20_000, 20_000, [0]),
    "distant bands": lambda: banded(3000, 3000, [-2000, -900, -1, 0, 1, 900, 2000]),
    "tall": lambda: banded(9000, 1030, [0, 3]),
    "long rows": lambda: banded(5, 9000, range(-1500, 1500)),
    "empty rows": lambda: banded(9000, 3000, range(5), step=3),
    "mostly empty rows": lambda: banded(300_000, 1500, range(3), step=100),
    "a gap": lambda: with_a_gap(banded(1100, 1100, range(9)), 100_000),
    "empty buckets": lambda: sp.hstack([banded(900, 4000, range(9)), sp.csr_array((900, 1500))], format="csr"),
    "long columns": lambda: banded(1100, 1100, range(-30, 31)),
    "unsorted duplicates": lambda: scrambled(12, 99, 1100, 9000),
}


@pytest.mark.parametrize("base", [0, 1])
@pytest.mark.parametrize("kind", LOCAL)
def test_a_local_pattern_takes_one_pass(stream, kind, base):
    stream.card = card(4)
    check(stream, LOCAL[kind](), "one pass", base, refuses=False)


@pytest.mark.parametrize("dtype", ["u1", "u2", "u8"])
def test_one_pass_moves_values_of_each_size(stream, dtype):
    check(stream, LOCAL["band"](), "one pass", 1, dtype, refuses=False)


@pytest.mark.parametrize("offset", [-1, 0, 1])
@pytest.mark.parametrize("entries", [24 * csr2csc_one_pass.SLICE + 32, 25 * csr2csc_one_pass.SLICE, 8 * 1024])
def test_one_pass_entries_that_end_at_a_boundary(stream, entries, offset):
    check(stream, scrambled(entries, 300, 1025, entries + offset), "one pass", refuses=False)


@pytest.mark.parametrize("extra", [0, 1])
def test_a_bucket_takes_a_full_tile_and_no_more(stream, extra):
    rng = np.random.default_rng(13)
    columns = np.concatenate([rng.integers(0, 9, 16 * THREADS + extra), rng.integers(1024, 1100, 3000)])
    check(stream, unsorted(rng, rng.integers(0, 50, len(columns)), columns, (50, 1100)), "one pass", refuses=extra)


def probed(stream, a, value_bytes=4):
    """Whether the probe alone refuses, and whether it halves the buckets."""
    t, source = Transposition(*a.shape, a.nnz, value_bytes, value_bytes), DeviceCsr.of(stream, a)
    plan = csr2csc_one_pass.plan(card(stream.card.multiprocessors, *ROUTES["one pass"]), t)
    workspace, launches = stream.temporary(plan.workspace_bytes), []
    recorder = SimpleNamespace(launch=lambda *args, **named: launches.append(partial(stream.launch, *args, **named)))
    plan.run(recorder, *source.csr[:2], 0, 0, 0, 0, workspace.address)
    launches[0]()
    return stream.read(workspace.address, (2,), "u4").tolist()


@pytest.mark.parametrize("extra", [0, 1])
@pytest.mark.parametrize("is_halved", [False, True])
def test_a_bucket_takes_a_full_list_of_visits_and_no_more(stream, is_halved, extra):
    entries = ((csr2csc_one_pass.MOST_VISITS >> is_halved) + extra) * csr2csc_one_pass.SLICE
    columns = 2048 + np.arange(entries) // 8
    columns[:: csr2csc_one_pass.SLICE] = 0
    shape = entries if is_halved else entries // 7 + 1, columns[-1] + 1  # empty rows make the others look dense
    a = unsorted(np.random.default_rng(14), np.arange(entries) // 7, columns, shape)
    assert probed(stream, a) == [False, is_halved]
    check(stream, a, "one pass", refuses=extra)


@pytest.mark.parametrize("visits", [32, 33, 64, 65, 128, 129])
def test_a_bucket_lists_its_visits_however_many_lanes_share_each(stream, visits):
    rng, entries = np.random.default_rng(visits), visits * csr2csc_one_pass.SLICE
    columns = np.where(rng.random(entries) < 0.1, rng.integers(0, 9, entries), 2048 + np.arange(entries) // 4)
    a = unsorted(rng, np.arange(entries) // 7, columns, (entries // 7 + 1, columns.max() + 1))
    check(stream, a, "one pass", refuses=False)


@pytest.mark.parametrize("sparse_rows", [2000, 2400], ids=["a half beyond the columns", "both halves"])
def test_a_dense_region_halves_the_buckets(stream, sparse_rows):
    a = sp.block_diag([banded(1100, 1100, range(-4, 5)), banded(sparse_rows, sparse_rows, range(3))], format="csr")
    assert probed(stream, a) == [False, True]
    check(stream, a, "one pass", base=1, refuses=False)


def cycling(buckets, repeats):
    entries = 1024 * buckets
    columns = np.arange(entries) // repeats % buckets * 1024 + np.arange(entries) // 1000
    return unsorted(np.random.default_rng(15), np.arange(entries) // 50, columns, (entries, 1024 * buckets))


SLOW_TO_GATHER = {
    "a bucket per lane": lambda: cycling(64, 1),
    "too many buckets": lambda: cycling(64, 4),
    "crowded": lambda: cycling(16, 1),
    "crowded in whole sectors": lambda: cycling(16, 16),
    "nine diagonals": lambda: banded(8000, 8000, range(-2000, 2001, 500)),
}


@pytest.mark.parametrize("kind", SLOW_TO_GATHER)
def test_a_pattern_that_sorts_sooner_is_refused_before_the_survey(stream, kind):
    stream.card, a = card(8), SLOW_TO_GATHER[kind]()
    assert probed(stream, a)[0]
    check(stream, a, "one pass", refuses=True)


@pytest.mark.parametrize(("bands", "width"), [(6, 1), (9, 3), (9, 9)])
def test_distant_bands_that_the_cache_holds_pass_the_probe(stream, bands, width):
    stream.card, starts = card(132), 600 * (np.arange(bands) - bands // 2)
    assert not probed(stream, banded(9000, 9000, np.add.outer(starts, np.arange(width)).ravel()))[0]


@pytest.mark.parametrize(("value_bytes", "refuses"), [(4, True), (8, False)])
def test_wide_values_pay_for_more_visits(stream, value_bytes, refuses):
    stream.card = card(8)
    assert probed(stream, SLOW_TO_GATHER["nine diagonals"](), value_bytes)[0] == refuses


@pytest.mark.parametrize(("multiprocessors", "refuses"), [(1, True), (8, False)])
def test_bands_are_refused_if_the_cache_cannot_hold_their_spread(stream, multiprocessors, refuses):
    stream.card = card(multiprocessors)
    check(stream, banded(16_000, 16_000, range(-8000, 8001, 4000)), "one pass", refuses=refuses)


@pytest.mark.parametrize(("buckets", "refuses"), [(32, False), (65, True)])
def test_the_survey_stops_at_a_scattered_slice_that_the_probe_missed(stream, buckets, refuses):
    a = banded(66 * 1024, 66 * 1024, [0])
    a.indices[: csr2csc_one_pass.SLICE] = np.arange(csr2csc_one_pass.SLICE) % buckets * 1024
    assert not probed(stream, a)[0]
    check(stream, a, "one pass", refuses=refuses)


@pytest.mark.parametrize(("kind", "every", "base"), [("band", 97, 0), ("band", 97, 1), ("long columns", 997, 1)])
def test_one_pass_clamps_junk_columns_as_the_sort_does(stream, kind, every, base):
    a = LOCAL[kind]()
    a.indices[::every] = np.resize([-(2**31), -1, a.shape[1], 2**31 - 2], len(a.indices[::every]))
    source = DeviceCsr(stream, a.indptr, a.indices, a.data, base)
    gathered = transpose(stream, a.shape, source, route="one pass", refuses=False)
    for actual, expected in zip(gathered, transpose(stream, a.shape, source), strict=True):
        assert_same_bits(actual, expected)


def test_junk_pointers_give_the_same_rows_whatever_the_workspace_held(stream):
    rng, good = np.random.default_rng(16), LOCAL["empty rows"]()
    plan = plan_of("one pass", Transposition(*good.shape, good.nnz, 0, 0))
    for pointers in junk_indices(rng, good.indptr, good.nnz):
        source, results = DeviceCsr(stream, pointers, good.indices), []
        for byte in (0x00, 0xEE):
            out = junk(stream, good.shape[1] + 1, "i4"), junk(stream, good.nnz, "i4")
            workspace = DeviceArray(stream, np.full(plan.workspace_bytes, byte, "u1"), guarded=True)
            plan.run(stream, *source.csr[:2], 0, out[0].address, out[1].address, 0, workspace.address)
            results.append(out[1].get())
            workspace.get()
        assert 0 <= results[0].min() <= results[0].max() < good.shape[0]
        np.testing.assert_array_equal(*results)


@pytest.mark.portable
@pytest.mark.parametrize("entries", [1, ONE_BLOCK_LENGTH + 1, 10**5, 10**6, 10**7, INT32_MAX, 2**33])
@pytest.mark.parametrize("columns", [1, 1024, 10**5, 2**20 + 1, 2**30 + 1, INT32_MAX])
def test_plans_up_to_the_limits(columns, entries):
    h100 = card(132)
    for value_bytes in (0, 4, 8):
        nbytes = csr2csc.plan(h100, Transposition(9, columns, entries, value_bytes, value_bytes)).workspace_bytes
        assert nbytes <= 25 * entries + columns // 250 + 2048
    passes = csr2csc.passes(h100, TransposeTuning(), columns, entries)
    assert sum(step.bits for _, step in passes) == (columns - 1).bit_length()
    assert passes[-1][1].new_segments == columns
    for blocks, step in passes:
        assert step.bits <= DIGIT_BITS
        assert step.stripe_length < 2**31
        assert step.stripes * step.stripe_length > entries + (step.segments - 1) * step.gap
        assert step.gap == SEGMENT_WEIGHT or (blocks - step.stripes) * THREADS // 32 >= step.segments


@pytest.mark.portable
@pytest.mark.parametrize("value_bytes", [4, 8])
@pytest.mark.parametrize("entries", [100, 10**4, 5 * 10**4, 10**5, 10**6])
def test_the_whole_card_writes_the_pointers_of_a_nearly_empty_matrix(entries, value_bytes):
    blocks, last = csr2csc.passes(card(132), TransposeTuning(), 2**23, entries, value_bytes)[-1]
    assert blocks >= 132 * TransposeTuning().resident
    assert last.gap or last.stripe_length <= TILE


@pytest.mark.portable
@pytest.mark.parametrize("value_bytes", VALUE_TYPES)
def test_the_workspace_of_any_shape_keeps_its_bound(value_bytes):
    sizes = (INT32_MAX ** np.random.default_rng(value_bytes).random((2000, 2))).astype(int).tolist()
    for columns, entries in sizes:
        nbytes = csr2csc.plan(card(132), Transposition(9, columns, entries, value_bytes, value_bytes)).workspace_bytes
        assert nbytes <= 25 * entries + columns // 250 + 2048, (columns, entries)


@pytest.mark.portable
@pytest.mark.parametrize(("value_sizes", "most"), [([4], 7), ([0, 1, 2, 4, 8], 15)])
def test_a_stream_of_shapes_compiles_few_kernels(value_sizes, most):
    h100, kernels = card(132), set()
    stream = SimpleNamespace(launch=lambda kernel, *_, **__: kernels.add(kernel))
    for columns, entries, size, index in itertools.product(range(0, 31, 2), range(4, 31, 2), value_sizes, (4, 8)):
        t = Transposition(9, 1 << columns, 1 << entries, size, size, True, *[index] * 4, 0, 0, index, index)
        csr2csc.plan(h100, t).run(stream, *[0] * 7)
    assert len(kernels) == most


@pytest.mark.portable
@pytest.mark.parametrize(
    ("capability", "columns", "resident"), [(80, 100, 3), (89, 100, 2), (90, 100, 3), (90, 256, 2)]
)
def test_the_scatter_launches_the_blocks_that_shared_memory_and_l2_hold(capability, columns, resident):
    ((stripes, _),) = csr2csc.passes(Card(128, capability), TransposeTuning(), columns, 10**7)
    assert stripes == 128 * resident


@pytest.mark.portable
@pytest.mark.parametrize("digits", [[9, 10], [10, 10], [9, 9, 10]], ids=str)
def test_the_widest_digit_comes_last(digits):
    assert csr2csc.digit_bits(1 << sum(digits), 2**31) == digits


@pytest.mark.portable
@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_no_value_size_spills(capability):
    """The kernels' `samples` are the quick part of this."""
    sizes, chosen = itertools.product((10**7, 2**31), VALUE_TYPES), Card(132, capability)
    plans = [csr2csc.plan(chosen, Transposition(9, 10**6, entries, size, size)) for entries, size in sizes]
    assert not spilling(chosen, plans, 7)


@pytest.mark.parametrize("route", ["sort", "wide sort", "small", "one pass"])
def test_indices_more_than_4_gib_apart(stream, route):
    """The row pointers have a stride of 2^32 + 8 bytes, in memory that is otherwise untouched."""
    step, a = 2**32 + 8, banded(1, 3000, range(3000))
    try:
        pointers = stream.temporary(step + 8)
    except MemoryError:
        pytest.skip("needs 4 GiB of address space")
    for row, start in enumerate(a.indptr):
        stream.write(pointers.address + row * step, np.int64([start]))
    source, out = DeviceCsr.of(stream, a), [junk(stream, *each) for each in [(3001, "i8"), (3000, "i8"), (3000, "f4")]]
    widths = {"row_bytes": 8, "row_step": step, "out_pointer_bytes": 8, "out_row_bytes": 8}
    plan = plan_of(route, Transposition(*a.shape, a.nnz, 4, 4, **widths))
    workspace = junk(stream, plan.workspace_bytes, "u1")
    inputs = pointers.address, source.indices.address, source.values.address
    plan.run(stream, *inputs, *(array.address for array in out), workspace.address)
    for actual, expected in zip(out, (np.arange(3001), np.zeros(3000, "i8"), a.data), strict=True):
        assert_same_bits(actual.get(), expected)


def check_many_rows(rows, width, columns):
    """Entry k is in row k // width and column k % columns, and holds k % 251. All is made and checked on the card."""
    import cupy

    import acl_cupy

    sparse, entries, chunk = pytest.importorskip("cupyx.scipy.sparse"), rows * width, 1 << 26
    assert entries % columns == 0
    chunks = [slice(first, min(first + chunk, entries)) for first in range(0, entries, chunk)]
    a = sparse.csr_matrix((rows, columns), dtype="f4")
    a.indptr = cupy.arange(rows + 1, dtype="i8") * width
    a.indices, a.data = cupy.empty(entries, "i8"), cupy.empty(entries, "u1")
    for part in chunks:
        places = cupy.arange(part.start, part.stop, dtype="i8")
        a.indices[part], a.data[part] = places % columns, places % 251
    result, height = acl_cupy.csr2csc(a), entries // columns
    assert (result.indptr == cupy.arange(columns + 1, dtype="i8") * height).all()
    for part in chunks:
        outputs = cupy.arange(part.start, part.stop, dtype="i8")
        places = outputs % height * columns + outputs // height
        assert (result.indices[part] == places // width).all()
        assert (result.data[part] == places % 251).all()


@pytest.mark.cuda
def test_the_check_of_a_huge_matrix_on_a_small_one():
    check_many_rows(64, 32, 512)


@pytest.mark.gpu
@pytest.mark.slow
def test_more_than_2_to_the_31_entries():
    require_free_memory(66 << 30)
    check_many_rows(2**21 + 2**12, 1024, 2**19 + 2**10)
