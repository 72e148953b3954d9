from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp

from acl_cupy._core.program import Program
from acl_cupy._sparse.kernels import csr2csc, csr2csc_one_pass
from acl_cupy._sparse.kernels.csr2csc_one_pass import MOST_PARCELS, MOST_QUADS, SLICE
from acl_cupy._sparse.kernels.transposition import THREADS, Transposition
from tests.cards import card
from tests.memory import DeviceArray, assert_same_bits, junk
from tests.properties import for_all
from tests.sparse.kernels.sparse import DeviceCsr
from tests.sparse.kernels.transposes import ROUTES, banded, check, scrambled, transpose
from tests.sparse.patterns import junk_indices, unsorted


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
@pytest.mark.parametrize("entries", [24 * SLICE + 32, 25 * SLICE, 8 * 1024])
def test_one_pass_entries_that_end_at_a_boundary(stream, entries, offset):
    check(stream, scrambled(entries, 300, 1025, entries + offset), "one pass", refuses=False)


@pytest.mark.parametrize("extra", [0, 1])
@pytest.mark.parametrize("before", [1024, 1001], ids=["on a line", "within a line"])
@pytest.mark.parametrize(("dtype", "items"), [("u4", 16), ("u8", 12)])
def test_a_bucket_takes_a_full_tile_and_no_more(stream, dtype, items, before, extra):
    rng = np.random.default_rng(13)
    columns = np.concatenate([rng.integers(0, 9, before), rng.integers(1024, 1033, items * THREADS + extra)])
    a = unsorted(rng, np.arange(len(columns)) // 100, columns, (60, 4100))
    check(stream, a, "one pass", dtype=dtype, refuses=extra)


def route_alone(stream, t, **tuning):
    p = Program(card(stream.card.multiprocessors, replace(*ROUTES["one pass"], **tuning)))
    assert csr2csc_one_pass.attempt(p, t, *csr2csc.declared(p))
    return p


def probed(stream, a, **tuning):
    """Whether the probe alone refuses, and whether it halves the buckets."""
    program, source = route_alone(stream, Transposition(*a.shape, a.nnz, 4, 4), **tuning), DeviceCsr.of(stream, a)
    del program.steps[1:]
    workspace = stream.temporary(program.workspace_bytes)
    program.run(stream, *source.csr[:2], 0, 0, 0, 0, workspace.address)
    return stream.read(workspace.address, (2,), "u4").tolist()


@pytest.mark.parametrize("extra", [0, 1])
@pytest.mark.parametrize("is_halved", [False, True])
def test_a_bucket_takes_a_full_list_of_parcels_and_no_more(stream, is_halved, extra):
    entries = (MOST_PARCELS + extra) * SLICE
    columns = 2048 + np.arange(entries) // 8
    columns[::SLICE] = 0
    shape = entries if is_halved else entries // 7 + 1, columns[-1] + 1  # empty rows make the others look dense
    a = unsorted(np.random.default_rng(14), np.arange(entries) // 7, columns, shape)
    assert probed(stream, a) == [False, is_halved]
    check(stream, a, "one pass", refuses=extra)


@pytest.mark.parametrize("parcels", [32, 33, 39, 64, 65, 128, 129])
def test_a_bucket_orders_its_parcels_however_many_warps_they_fill(stream, parcels):
    rng, entries = np.random.default_rng(parcels), parcels * SLICE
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
    "crowded": lambda: cycling(20, 1),
    "crowded in whole sectors": lambda: cycling(20, 8),
    "many diagonals": lambda: banded(12_000, 12_000, range(-3600, 3600, 300)),
}


@pytest.mark.parametrize("kind", SLOW_TO_GATHER)
def test_a_pattern_that_sorts_sooner_is_refused_before_the_survey(stream, kind):
    stream.card, a = card(8), SLOW_TO_GATHER[kind]()
    assert probed(stream, a)[0]
    check(stream, a, "one pass", refuses=True)


@pytest.mark.parametrize(("bands", "width"), [(6, 1), (9, 3), (9, 9)])
def test_a_few_distant_bands_pass_the_probe(stream, bands, width):
    stream.card, starts = card(132), 600 * (np.arange(bands) - bands // 2)
    assert not probed(stream, banded(9000, 9000, np.add.outer(starts, np.arange(width)).ravel()))[0]


@pytest.mark.parametrize(("threshold", "refuses"), [(11, True), (12, False)])
def test_the_probe_takes_slices_of_as_many_quads_as_the_tuning_says(stream, threshold, refuses):
    assert probed(stream, cycling(12, 1), one_pass_quads=threshold)[0] == refuses


@pytest.mark.parametrize(("zones", "refuses"), [(MOST_QUADS, False), (MOST_QUADS + 1, True)])
def test_the_probe_refuses_too_many_zones_in_few_quads(stream, zones, refuses):
    a = banded(2**16, 2**16, [0])
    a.indices[:] = np.arange(a.nnz) % zones * 256
    assert probed(stream, a)[0] == refuses


@pytest.mark.parametrize(("buckets", "refuses"), [(32, False), (33, True), (65, True)])
def test_the_survey_stops_at_a_scattered_slice_that_the_probe_missed(stream, buckets, refuses):
    a = banded(66 * 1024, 66 * 1024, [0])
    a.indices[:SLICE] = np.arange(SLICE) % buckets * 1024
    assert not probed(stream, a)[0]
    check(stream, a, "one pass", refuses=refuses)


@pytest.mark.parametrize(("kind", "every", "base"), [("band", 97, 0), ("band", 97, 1), ("long columns", 997, 1)])
def test_one_pass_leaves_junk_columns_to_the_sort(stream, kind, every, base):
    a = LOCAL[kind]()
    a.indices[::every] = np.resize([-(2**31), -1, a.shape[1], 2**31 - 2], len(a.indices[::every]))
    source = DeviceCsr(stream, a.indptr, a.indices, a.data, base)
    refused = transpose(stream, a.shape, source, route="one pass", refuses=True)
    for actual, expected in zip(refused, transpose(stream, a.shape, source), strict=True):
        assert_same_bits(actual, expected)


def many_rows_in_the_last_span(rows, entries):
    pointers = np.full(rows + 1, entries)
    pointers[0], pointers[1:500] = 0, entries - 1100
    pointers[500:7500] = entries - 1000 + np.arange(7000) % 2 * 5
    pointers[3000] = pointers[2999]  # an empty row, so that the span lists its rows
    return pointers


@pytest.mark.parametrize("kind", ["empty rows", "diagonal"])
def test_junk_pointers_give_the_same_rows_whatever_the_workspace_held(stream, kind):
    """The route runs alone, so that the guard lies right behind its own workspace."""
    rng, good = np.random.default_rng(16), LOCAL["empty rows"]() if kind == "empty rows" else banded(8192, 8192, [0])
    program = route_alone(stream, Transposition(*good.shape, good.nnz, 0, 0))
    for pointers in [*junk_indices(rng, good.indptr, good.nnz), many_rows_in_the_last_span(good.shape[0], good.nnz)]:
        source, results = DeviceCsr(stream, pointers, good.indices), []
        for byte in (0x00, 0xEE):
            out = junk(stream, good.shape[1] + 1, "i4"), junk(stream, good.nnz, "i4")
            workspace = DeviceArray(stream, np.full(program.workspace_bytes, byte, "u1"), guarded=True)
            program.run(stream, *source.csr[:2], 0, out[0].address, out[1].address, 0, workspace.address)
            results.append(out[1].get())
            workspace.get()
        assert 0 <= results[0].min() <= results[0].max() < good.shape[0]
        np.testing.assert_array_equal(*results)


def with_first_slice(columns, per_column):
    """A band, whose buckets' width `per_column` sets, after one slice with these columns. The probe misses that."""
    n = max(int(columns.max()) + 1, 24_000 // per_column, 1025)
    columns = np.concatenate([columns, np.arange(n * per_column) // per_column])
    starts = np.minimum(np.arange(0, len(columns) + 7, 7), len(columns))
    return sp.csr_array((np.ones(len(columns), "f4"), columns, starts), shape=(len(starts) - 1, n))


@pytest.mark.parametrize(
    "counts", [[255, 1], [1, 255], [0, 255, 0, 1], [1, 0, 0, 255], [128, 0, 128], [64] * 4], ids=str
)
@pytest.mark.parametrize("step", [1, 4], ids=["zones of a quad", "quads"])
def test_a_slice_that_fills_its_byte_counters(stream, step, counts):
    rng, zones = np.random.default_rng(17), step * np.repeat(np.arange(len(counts)), counts)
    for order in (zones, zones[::-1], rng.permutation(zones)):
        check(stream, with_first_slice(256 * order + rng.integers(0, 256, SLICE), 3), "one pass", refuses=False)


@pytest.mark.parametrize("quads", [1, 7, 8, 9, 16, 17, 25, MOST_QUADS])
def test_a_slice_meets_every_zone_of_its_quads(stream, quads):
    rng = np.random.default_rng(quads)
    columns = 256 * rng.permutation(np.arange(SLICE) % (4 * quads)) + rng.integers(0, 256, SLICE)
    check(stream, with_first_slice(columns, 1), "one pass", refuses=False)


@pytest.mark.parametrize("per_column", [1, 5, 9, 20, 40, 80, 150, 300])
def test_buckets_of_each_width(stream, per_column):
    check(stream, with_first_slice((1 << np.arange(SLICE) % 11) // 2, per_column), "one pass", refuses=False)


@pytest.mark.parametrize("place", range(8, 16))
def test_one_stray_entry_in_a_slice_of_one_zone(stream, place):
    check(stream, with_first_slice(2000 * (np.arange(SLICE) == place), 3), "one pass", refuses=False)


def test_a_lane_whose_first_two_entries_lie_in_another_zone(stream):
    check(stream, with_first_slice(2000 * np.isin(np.arange(SLICE), [8, 9]), 3), "one pass", refuses=False)


def test_more_buckets_than_the_survey_sums_in_two_batches(stream):
    check(stream, banded(4000, 4200 * 1024, range(300)), "one pass", refuses=False)


@pytest.mark.parametrize(("densest", "is_halved"), [(15, False), (16, True)])
def test_the_probe_halves_buckets_that_are_nearly_full(stream, densest, is_halved):
    a = sp.block_diag([banded(1100, 1100, range(densest)), banded(2000, 2000, range(8))], format="csr")
    assert probed(stream, a) == [False, is_halved]


@pytest.mark.parametrize(("width", "step", "misalign"), [(4, 4, 4), (4, 12, 0), (8, 8, 0)])
def test_the_survey_deals_out_indices_that_are_not_packed_and_aligned(stream, width, step, misalign):
    a = LOCAL["distant bands"]()
    stored = np.full((a.nnz, step // width), -1, f"i{width}")
    stored[:, 0] = a.indices
    source = DeviceCsr.of(stream, a)
    indices = DeviceArray(stream, stored, misalign)
    source.csr = source.csr._replace(indices=indices.address)
    result = transpose(stream, a.shape, source, route="one pass", refuses=False, column_bytes=width, column_step=step)
    for actual, expected in zip(result, transpose(stream, a.shape, DeviceCsr.of(stream, a)), strict=True):
        assert_same_bits(actual, expected)


def test_random_local_patterns(stream):
    @for_all(
        lambda st: (st.integers(1025, 6000), st.integers(2, 12), st.integers(1, 700), st.integers(1, 5)), examples=12
    )
    def holds(n, per_column, spread, bands):
        rng = np.random.default_rng([n, spread])
        rows = rng.integers(0, n, max(n * per_column, 6000))
        columns = rows + rng.integers(0, spread, len(rows)) + rng.choice(rng.integers(0, n, bands), len(rows))
        check(stream, unsorted(rng, rows, columns % n, (n, n)), "one pass", refuses=False)

    stream.card = card(132)
    holds()
