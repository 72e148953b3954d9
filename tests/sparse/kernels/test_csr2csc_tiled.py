import numpy as np
import pytest

from acl_cupy._sparse.kernels import csr2csc_tiled
from acl_cupy._sparse.kernels.csr2csc_tiled import GROUP, ITEMS, MOST_TILES, RUN_PACK
from acl_cupy._sparse.kernels.transposition import THREADS, TransposeTuning, Transposition
from tests.cards import card
from tests.memory import junk
from tests.sparse.kernels.sparse import DeviceCsr
from tests.sparse.kernels.transposes import ROUTES, check, program_of, run, scrambled
from tests.sparse.patterns import unsorted

CAPACITY, SHORTEST_TILE = THREADS * ITEMS[4], THREADS * TransposeTuning().fewest_items


def cut(rows, columns, entries, multiprocessors=132, **layout):
    t = Transposition(rows, columns, entries, 4, 4, **layout)
    return csr2csc_tiled.cut(card(multiprocessors, *ROUTES["tiled"]), t)


@pytest.mark.parametrize("offset", [-1, 0, 1])
@pytest.mark.parametrize(("entries", "multiprocessors"), [(2, 1), (CAPACITY, 1), (RUN_PACK * SHORTEST_TILE, 132)])
def test_entries_that_end_at_a_tile(stream, entries, multiprocessors, offset):
    stream.card = card(multiprocessors)
    check(stream, scrambled(entries, 300, 1500, entries + offset), "tiled")


@pytest.mark.parametrize("columns", [1025, 2**16 + 1, 2**20])
def test_the_fewest_and_the_most_columns(stream, columns):
    check(stream, scrambled(columns, 50, columns, 3000), "tiled", base=1)


def crowded(lengths, n=2**14):
    """Groups of that many entries, each within 4 columns and in a bucket of its own."""
    rng = np.random.default_rng(sum(lengths))
    columns = np.repeat(np.linspace(0, n // 4 - 1, len(lengths), dtype=int) * 4, lengths)
    return unsorted(rng, rng.integers(0, 99, len(columns)), columns + rng.integers(0, 4, len(columns)), (99, n))


@pytest.mark.parametrize("offset", [-1, 0, 1])
@pytest.mark.parametrize("first", [1, CAPACITY - 1, CAPACITY, CAPACITY + 1])
def test_crowded_buckets_that_start_and_end_at_a_boundary(stream, first, offset):
    check(stream, crowded([first, CAPACITY + offset, 0, 2 * CAPACITY + offset]), "tiled", base=1)


def test_a_bucket_of_whole_groups_of_pieces_and_parts_of_others(stream):
    stream.card = card(4)
    check(stream, crowded([(GROUP - 2) * CAPACITY, (GROUP + 4) * CAPACITY + 5, 9]), "tiled")


@pytest.mark.parametrize("dtype", ["u1", "u2", "u8"])
def test_values_of_each_size_in_crowded_buckets(stream, dtype):
    check(stream, crowded([700, 2 * CAPACITY, 9]), "tiled", dtype=dtype)


@pytest.mark.slow
def test_the_most_tiles(stream):
    stream.card, entries = card(MOST_TILES), MOST_TILES * SHORTEST_TILE
    assert cut(999, 5000, entries, MOST_TILES)[0] == SHORTEST_TILE
    check(stream, scrambled(0, 999, 5000, entries), "tiled")


def test_the_sizes_that_rule_it_out():
    assert cut(2**22 - 1, 2**20, MOST_TILES * CAPACITY) == (CAPACITY, 10)
    assert not cut(2**22, 2**20, 9999)  # a key holds a row, or the first that is out of range, above its digit
    assert not cut(2**22 - 1, 2**20, 9999, base=1)
    assert not cut(9, 2**20 + 1, 9999)
    assert not cut(9, 1024, 9999)
    assert not cut(9, 2**20, MOST_TILES * CAPACITY + 1)


def test_a_bad_row_of_a_triplet_stays_bad(stream):
    m, n = 2**22 - 1, 2**20
    source = DeviceCsr(stream, np.int32([m - 1, m, 2**22, -1, -(2**31), 0]), np.arange(6, dtype="i4"))
    out = [junk(stream, size, "i4") for size in (n + 1, 6, 6)]
    program = program_of("tiled", Transposition(m, n, 6, 4, 4, is_compressed=False, marks_faults=True))
    run(stream, program, *source.csr[:2], 0, *(array.address for array in out))
    assert (out[0].get()[0], out[1].get().tolist()) == (-1, [m - 1, m, m, m, m, 0])
