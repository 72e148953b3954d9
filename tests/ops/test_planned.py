"""The kernels behind plans: permutations, and runs of duplicates."""

import numpy as np
import pytest

from acl_cupy._ops.sparse import duplicates, permute
from acl_cupy._ops.sparse.csr import Csr
from tests.cards import card
from tests.memory import DeviceArray, assert_same_bits, junk
from tests.ops.sparse import DeviceCsr
from tests.patterns import exactly, junk_indices, unsorted


@pytest.mark.parametrize("count", [1, permute.TILE, permute.TILE + 1])
@pytest.mark.parametrize(("size", "misalign", "scatter"), [(16, 0, False), (6, 1, True)])
def test_values_move_between_strided_arrays(stream, size, misalign, scatter, count):
    rng = np.random.default_rng(0)
    values, order = rng.integers(0, 256, (2 * count - 1, size), np.uint8), rng.permutation(count).astype("i4")
    source, route = DeviceArray(stream, values, misalign), DeviceArray(stream, order)
    out = junk(stream, (3 * count - 2, size), "u1")
    expected = out.get().copy()
    expected[::3] = values[::-2][np.argsort(order) if scatter else order]
    last = source.address + source.nbytes - size
    permute.move(stream, count, size, last, -2, route.address, out.address, 3, scatter=scatter)
    assert_same_bits(out.get(), expected)


@pytest.mark.parametrize("count", [1, permute.TILE, permute.TILE + 1])
def test_bits_of_indices_are_gathered(stream, count):
    rng = np.random.default_rng(1)
    indices, order = rng.integers(0, 2**31, count, np.int32), rng.permutation(count).astype("i4")
    source, route, out = DeviceArray(stream, indices), DeviceArray(stream, order), junk(stream, count, "i4")
    permute.gather_indices(stream, count, source.address, route.address, out.address, shift=9, bits=16)
    assert_same_bits(out.get(), indices[order] >> 9 & 0xFFFF)
    permute.gather_indices(stream, count, 0, 0, out.address)
    assert_same_bits(out.get(), np.arange(count, dtype="i4"))


def join(stream, rows, source):
    """The pointers, the columns and the runs."""
    counts = junk(stream, duplicates.stripe_count(source.csr.entries, stream.card.multiprocessors), "i4")
    duplicates.count(stream, rows, source.csr, counts.address)
    distinct = int(counts.get().sum())
    pointers, columns, runs = (junk(stream, size, "i4") for size in (rows + 1, distinct, distinct + 1))
    joined = Csr(pointers.address, columns.address, distinct)
    duplicates.join(stream, rows, source.csr, counts.address, joined, runs.address)
    return pointers.get(), columns.get(), runs.get()


def check_join(stream, rows, columns, entries):
    rng = np.random.default_rng(entries)
    places = np.sort(rng.integers(0, rows * columns, entries))
    a = unsorted(rng, *np.divmod(places, columns), (rows, columns))
    distinct, starts = np.unique(places, return_index=True)
    pointers, indices, runs = join(stream, rows, DeviceCsr.of(stream, a))
    np.testing.assert_array_equal(pointers, np.searchsorted(distinct, np.arange(rows + 1) * columns))
    np.testing.assert_array_equal(indices, distinct % columns)
    np.testing.assert_array_equal(runs, [*starts, entries])


@pytest.mark.parametrize("entries", [1, duplicates.TILE, duplicates.TILE + 1, 4 * duplicates.TILE + 5])
@pytest.mark.parametrize("shape", [(1, 2), (duplicates.THREADS, 20), (9 * duplicates.TILE, 1)])
def test_runs_end_with_their_column_or_their_row(stream, shape, entries):
    stream.card = card(1)
    check_join(stream, *shape, entries)


def test_runs_in_more_stripes_than_a_block_has_threads(stream, monkeypatch):
    monkeypatch.setattr(duplicates, "TILE", 1)  # the shortest stripe
    stream.card = card(132)
    check_join(stream, 9, 900, duplicates.THREADS + 2)


def test_runs_of_junk_stay_within_the_entries(stream):
    rng, entries = np.random.default_rng(2), duplicates.TILE + 9
    good = exactly(rng, 300, 20, entries)
    for kind in zip(junk_indices(rng, good.indptr, entries), junk_indices(rng, good.indices, 20), strict=True):
        pointers, columns, runs = join(stream, 300, DeviceCsr(stream, *kind))
        assert 0 <= pointers.min() <= pointers.max() <= len(columns)
        assert runs[-1] == entries
        assert np.all(np.diff(runs, prepend=-1) > 0)
