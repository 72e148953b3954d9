"""The kernels behind plans: permutations, runs of duplicates, and the sum from recorded sources."""

import numpy as np
import pytest

from acl_cupy._ops.sparse import csrgeam2, duplicates, permute, planned_sum
from acl_cupy._ops.sparse.csr import Csr
from acl_cupy._ops.sparse.csrgeam2 import scalar
from acl_cupy._ops.sparse.planned_sum import Operand
from acl_cupy._ops.types import FLOAT32
from tests.cards import card
from tests.memory import DeviceArray, assert_same_bits, junk
from tests.ops.sparse import DeviceCsr
from tests.patterns import exactly, from_pairs, junk_indices, triplet_sum, unsorted

MERGE_TILE = csrgeam2.SumTuning().threads * csrgeam2.SumTuning().steps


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


def record(stream, rows, a, b, pointers, entries):
    """C's columns, and the sources of its values."""
    columns, sources = junk(stream, entries, "i4"), junk(stream, csrgeam2.sources_bytes(entries), "u1")
    scratch = junk(stream, csrgeam2.most_scratch_bytes(stream.card.multiprocessors), "u1")
    c_pointers = DeviceArray(stream, pointers)
    c = Csr(c_pointers.address, columns.address, entries)
    csrgeam2.record(stream, rows, a.csr, b.csr, c, sources.address, scratch.address)
    return columns.get(), DeviceArray(stream, sources.get())


def add(stream, sources, entries, a, b):
    """Gives 2 A - B, which it writes with a stride."""
    out = junk(stream, 2 * entries - 1, "f4")
    planned_sum.add(stream, sources.address, entries, (FLOAT32,) * 3, a, b, out.address, 2, scalar(2), scalar(-1))
    return out.get()[::2]


def as_stored(operand):
    return Operand(operand.values.address, 1, 0, 0, operand.csr.entries)


@pytest.mark.parametrize("entries", [1, planned_sum.TILE, planned_sum.TILE + 1, 7 * MERGE_TILE])
def test_a_recorded_sum_is_the_sum(stream, entries):
    rng, stream.card = np.random.default_rng(3), card(1)
    columns, sides = np.arange(entries), rng.integers(1, 4, entries)  # a bit for A and a bit for B
    a, b = (
        from_pairs(rng, np.zeros_like(own), own, (1, entries)) for own in (columns[sides & 1 > 0], columns[sides > 1])
    )
    expected, a, b = triplet_sum(a, b, 2, -1), DeviceCsr.of(stream, a), DeviceCsr.of(stream, b)
    indices, sources = record(stream, 1, a, b, np.int32([0, entries]), entries)
    np.testing.assert_array_equal(indices, columns)
    assert_same_bits(add(stream, sources, entries, as_stored(a), as_stored(b)), expected.data)


@pytest.mark.parametrize("lengths", [[], [1], [1, 2, 32, 33, 34, 35, 64, 65, 66, 67, 200] * 4])
def test_runs_of_any_length_are_summed_from_where_they_are_stored(stream, lengths):
    rng, count = np.random.default_rng(4), len(lengths)
    runs = np.cumsum([0, *lengths], dtype="i4")
    values, order = rng.integers(1, 999, runs[-1]).astype("f4"), rng.permutation(runs[-1]).astype("i4")
    a = DeviceCsr(stream, [0, count], np.arange(count), np.repeat(values, 2)[:-1])
    b = DeviceCsr(stream, [0, 1], [count], np.float32([5]))
    starts, places = DeviceArray(stream, runs), DeviceArray(stream, order)
    term = Operand(a.values.address, 2, starts.address if len(values) > count else 0, places.address, count)
    sources = record(stream, 1, a, b, np.int32([0, count + 1]), count + 1)[1]
    expected = [2 * run.sum() for run in np.split(values[order], runs[1:])[:-1]]
    assert add(stream, sources, count + 1, term, as_stored(b)).tolist() == [*expected, -5]


def test_recording_junk_stays_within_the_buffers(stream):
    rng, rows, entries = np.random.default_rng(5), 300, MERGE_TILE
    good = exactly(rng, rows, 50, entries)
    pointer_kinds = junk_indices(rng, good.indptr, entries)
    operands = [
        DeviceCsr(stream, *kind) for kind in zip(pointer_kinds, junk_indices(rng, good.indices, 50), strict=True)
    ]
    for a, b, pointers in zip(operands, operands[1:], [good.indptr.astype("i4"), *pointer_kinds[1:]], strict=False):
        record(stream, rows, a, b, pointers, entries)  # each `get` asserts that the guard bytes are intact


@pytest.mark.parametrize("first", [-(2**31), -2, 1, 2**31 - 1])
def test_sources_outside_an_operand_are_left_out(stream, first):
    a, b = (DeviceCsr(stream, [0, 2], [0, 1], np.float32(values)) for values in ([1, 2], [10, 20]))
    sources = DeviceArray(stream, np.int32([0b111, 0b111, first, first]))
    expected = [{0: -8, 1: -16}.get(first + output, 0) for output in range(3)]
    assert add(stream, sources, 3, as_stored(a), as_stored(b)).tolist() == expected
