import itertools

import numpy as np
import pytest

from acl_cupy._core.device import Card
from acl_cupy._core.program import WORKSPACE_ALIGNMENT, Program
from acl_cupy._core.sizes import INT32_MAX
from acl_cupy._sparse.kernels import csr2csc, csr2csc_atomic
from acl_cupy._sparse.kernels.csr2csc import ONE_BLOCK_LENGTH, SEGMENT_WEIGHT, TILE
from acl_cupy._sparse.kernels.transposition import DIGIT_BITS, THREADS, VALUE_TYPES, TransposeTuning, Transposition
from tests.cards import card
from tests.core.kernels.test_dense_spills import spilling
from tests.memory import DeviceArray, assert_same_bits, junk, require_free_memory
from tests.properties import for_all
from tests.sparse.kernels.sparse import DeviceCsr
from tests.sparse.kernels.transposes import ROUTES, SORT, banded, check, program_of, run, scrambled, transpose
from tests.sparse.patterns import exactly, junk_indices, skewed, unsorted

WIDE_TILE = THREADS * 10  # with values or offsets of 8 bytes
every_route = pytest.mark.parametrize("route", ROUTES)
both_widths = pytest.mark.parametrize("route", ["sort", "wide sort"])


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
def test_alg1_columns_from_one_bit_to_wide_and_many_blocks(stream, columns, multiprocessors):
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
    program = program_of("sort", Transposition(*a.shape, a.nnz, 4, 4))
    workspace = stream.temporary(program.workspace_bytes)
    addresses = pointers.address, out[0].address, out[1].address, workspace.address
    program.run(stream, *source.csr[:2], source.values.address, *addresses)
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
    ((blocks, only),) = csr2csc.passes(stream.card, SORT, columns, entries)
    assert (blocks, only.is_scanned) == (stripes, stripes > SORT.unscanned_stripes)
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
    p, arrays = Program(stream.card), csr2csc.PassArrays(None, None, table.address, None)
    p.launch(csr2csc.SCAN.variant(SORT, "int"), 8, arrays=arrays, stripes=263, digits=256)
    p.run(stream, 0)
    np.testing.assert_array_equal(table.get(), counts.cumsum(0) - counts)


def test_a_stripe_of_more_tiles_than_one_search_finds(stream):
    stream.card = card(1)
    check(stream, scrambled(6, 5000, 3, 33 * csr2csc_atomic.TILE), route="alg1")


@pytest.mark.parametrize("route", ["sort", "small", "alg1"])
@pytest.mark.parametrize("dtype", ["u1", "u2", "u8"])
def test_values_of_each_size_keep_their_bits(stream, dtype, route):
    check(stream, scrambled(7, 40, 1100, 3 * WIDE_TILE + 1), route, dtype=dtype)


@pytest.mark.parametrize("route", ["sort", "small", "tiled", "one pass", "alg1"])
def test_a_symbolic_run_leaves_the_values(stream, route):
    a = scrambled(8, 40, 1100, 4000)
    pointers, rows, values = transpose(stream, a.shape, DeviceCsr.of(stream, a), 0, route)
    np.testing.assert_array_equal(pointers, a.tocsc().indptr)
    np.testing.assert_array_equal(rows, a.tocsc().indices)
    assert_same_bits(values, junk(stream, a.nnz, "f4").get())


@pytest.mark.parametrize("route", ["sort", "wide sort", "small", "tiled", "one pass"])
def test_coordinates_give_their_permutation(stream, route):
    rng, entries = np.random.default_rng(9), ONE_BLOCK_LENGTH + 1
    rows, columns = rng.integers(0, 1100, (2, entries), np.int32)
    source, out = DeviceCsr(stream, rows, columns), [junk(stream, size, "i4") for size in (1101, entries, entries)]
    program = program_of(route, Transposition(1100, 1100, entries, 4, 4, is_compressed=False))
    run(stream, program, *source.csr[:2], 0, *(array.address for array in out))
    order = np.argsort(columns, kind="stable")
    np.testing.assert_array_equal(out[1].get(), rows[order])
    np.testing.assert_array_equal(out[2].get(), order)


@pytest.mark.parametrize("base", [0, 1])
@pytest.mark.parametrize("columns", [0, 3, 20_000])
def test_no_entries(stream, columns, base):
    pointers = junk(stream, columns + 1, "i4")
    program = csr2csc.program(stream.card, Transposition(2, columns, 0, 4, 4, base=base, out_base=base))
    program.run(stream, 0, 0, 0, pointers.address, 0, 0, 0)
    assert pointers.get().tolist() == [base] * (columns + 1)


@pytest.mark.parametrize(("stored", "first"), [([0], 0), ([-1], -1), ([0, 0, 0], 0), ([0, 4, 0], -1)])
def test_bad_pointers_mark_a_result_with_no_entries(stream, stored, first):
    source, pointers = DeviceArray(stream, np.int32(stored)), junk(stream, 4, "i4")
    program = csr2csc.program(stream.card, Transposition(len(stored) - 1, 3, 0, 4, 4, marks_faults=True))
    program.run(stream, source.address, 0, 0, pointers.address, 0, 0, 0)
    assert pointers.get().tolist() == [first, 0, 0, 0]


def test_a_transpose_twice_over_is_the_matrix(stream):
    @for_all(
        lambda st: (st.integers(1, 3000), st.integers(1, 3000), st.integers(1, 9000), st.sampled_from([*ROUTES])),
        examples=10,
    )
    def holds(m, n, entries, route):
        if route in ("tiled", "one pass"):  # which smaller sizes rule out
            m, n, entries = m + 1024, n + 1024, entries + 4096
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
        assert (pointers[0], pointers[-1], np.diff(pointers).min() >= 0) == (-1, entries, True)
        assert 0 <= rows.min() <= rows.max() < shape[0]
        assert_same_bits(np.sort(values), np.sort(good.data))


@every_route
@pytest.mark.parametrize("shape", [(70, 200), (300, 1100), (40_000, 1100)])
def test_junk_gives_a_marked_matrix_within_bounds(stream, shape, route):
    is_ruled_out = route in ("tiled", "one pass") and shape[1] <= 1 << DIGIT_BITS
    check_junk(stream, shape, ONE_BLOCK_LENGTH + 77, "sort" if is_ruled_out else route)


@both_widths
def test_junk_in_whole_segments_gives_a_marked_matrix(stream, route):
    n, entries, stream.card = 2**19, 700, card(132)
    stripes, last = csr2csc.passes(stream.card, SORT, n, entries)[-1]
    assert stripes > 1
    assert not last.splits_segments
    check_junk(stream, (70, n), entries, route)


def test_junk_in_stripes_without_gaps_gives_a_marked_matrix(stream):
    n, entries, stream.card = 2**16, ONE_BLOCK_LENGTH, card(132)
    _, last = csr2csc.passes(stream.card, SORT, n, entries, 4)[-1]
    assert (last.gap, last.splits_segments) == (0, True)
    check_junk(stream, (70, n), entries, "sort")


def first_pointer(stream, route, shape, pointers, indices, base):
    size = indices.itemsize
    source = DeviceCsr(stream, pointers, indices, np.zeros(len(indices), "f4"), base)
    stored = DeviceArray(stream, pointers + base), DeviceArray(stream, indices + base)
    source.csr = source.csr._replace(pointers=stored[0].address, indices=stored[1].address)
    widths = dict.fromkeys(("row_bytes", "row_step", "column_bytes", "column_step"), size)
    return transpose(stream, shape, source, route=route, **widths)[0][0]


@pytest.mark.parametrize(
    ("route", "index", "rows", "entries"),
    [
        ("small", "i4", 9, 700),
        ("small", "i8", 40_000, 700),  # too many rows for the block that checks
        ("sort", "i8", 9, 700),  # one stripe, so nothing is counted
        ("sort", "i4", 9, ONE_BLOCK_LENGTH + 1),
        ("wide sort", "i8", 9, ONE_BLOCK_LENGTH + 1),
        ("tiled", "i4", 9, ONE_BLOCK_LENGTH + 1),
        ("tiled", "i8", 40_000, 700),  # further blocks check the rows
        ("one pass", "i4", 9, ONE_BLOCK_LENGTH + 1),
        ("one pass", "i8", 9, ONE_BLOCK_LENGTH + 1),
        ("alg1", "i4", 9, 700),
    ],
)
def test_one_bad_index_or_pointer_marks_the_result(stream, route, index, rows, entries):
    a, base = scrambled(11, rows, 1025, entries), int(index == "i4")
    good, middle = (a.indptr.astype(index), a.indices.astype(index)), rows // 2
    assert first_pointer(stream, route, a.shape, *good, base) == base
    faults = [(1, 0, -1), (1, -1, 1025), (0, 0, -1), (0, middle, good[0][middle + 1] + 1), (0, -1, entries - 1)]
    if index == "i8":
        faults += [(1, entries // 2, 2**32), (0, middle, 2**32 + good[0][middle].item())]
    for array, place, value in faults:
        spoilt = [each.copy() for each in good]
        spoilt[array][place] = value
        assert first_pointer(stream, route, a.shape, *spoilt, base) == -1, (array, place, value)


@pytest.mark.portable
@pytest.mark.parametrize("entries", [1, ONE_BLOCK_LENGTH + 1, 10**5, 10**6, 10**7, INT32_MAX, 2**33])
@pytest.mark.parametrize("columns", [1, 1024, 10**5, 2**20 + 1, 2**30 + 1, INT32_MAX])
def test_programs_up_to_the_limits(columns, entries):
    h100 = card(132)
    for value_bytes in (0, 4, 8):
        nbytes = csr2csc.program(h100, Transposition(9, columns, entries, value_bytes, value_bytes)).workspace_bytes
        assert nbytes + WORKSPACE_ALIGNMENT <= 25 * entries + columns // 250 + 2048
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
        nbytes = csr2csc.program(
            card(132), Transposition(9, columns, entries, value_bytes, value_bytes, marks_faults=True)
        ).workspace_bytes
        allowance = columns // 250 + 2048 if columns > 200 * entries else 0
        assert not nbytes or nbytes + WORKSPACE_ALIGNMENT <= 25 * entries + allowance, (columns, entries)


@pytest.mark.portable
@pytest.mark.parametrize(("value_sizes", "most"), [([4], 11), ([0, 1, 2, 4, 8], 28)])
def test_a_stream_of_shapes_compiles_few_kernels(value_sizes, most):
    h100, kernels = card(132), set()
    for columns, entries, size, index in itertools.product(range(0, 31, 2), range(4, 31, 2), value_sizes, (4, 8)):
        t = Transposition(9, 1 << columns, 1 << entries, size, size, True, *[index] * 4, 0, 0, index, index, True)
        kernels.update(csr2csc.program(h100, t).kernels)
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
@pytest.mark.spills
@pytest.mark.parametrize("capability", [80, 90])
def test_no_value_size_spills(capability):
    """The kernels' `samples` are the quick part of this."""
    sizes, chosen = itertools.product((10**7, 2**31), VALUE_TYPES), Card(132, capability)
    programs = [csr2csc.program(chosen, Transposition(9, 10**6, entries, size, size)) for entries, size in sizes]
    assert not spilling(chosen, programs)


@pytest.mark.parametrize("route", ["sort", "wide sort", "small", "tiled", "one pass"])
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
    program = program_of(route, Transposition(*a.shape, a.nnz, 4, 4, **widths))
    inputs = pointers.address, source.indices.address, source.values.address
    run(stream, program, *inputs, *(array.address for array in out))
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
