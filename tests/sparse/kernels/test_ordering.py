"""Any operand to sorted rows or columns, and the joining of its duplicates."""

import itertools

import numpy as np
import pytest

from acl_cupy._core.program import Program
from acl_cupy._core.specs import Spec
from acl_cupy._sparse import sorting
from acl_cupy._sparse.kernels import assembly, duplicates, ordering
from acl_cupy._sparse.kernels.csr import INT32, INT64, OffsetTuning, SparseSpec, offset_dtype, vector
from acl_cupy._sparse.kernels.transposition import TransposeTuning
from tests.cards import card
from tests.memory import DeviceArray, assert_same_bits, junk
from tests.sparse.kernels.sparse import DeviceCsr
from tests.sparse.kernels.sums import DeviceMatrix, Guarded, counted, sparse
from tests.sparse.patterns import exactly, junk_indices, unsorted

WIDE = OffsetTuning(narrow_entries=-1)
LARGE = TransposeTuning(one_launch_entries=0, tiled_entries=0, one_pass_entries=0)
each_size = pytest.mark.parametrize("tunings", [(), (LARGE,), (LARGE, WIDE)], ids=["small", "large", "wide"])


class Triplets:
    """Unsorted entries with duplicates, stored in a layout. Each array has `stride`."""

    def __init__(self, stream, layout, shape, rows, columns, values, index="i4", stride=1):
        major = {"csr": rows, "csc": columns, "coo": np.arange(len(rows))}[layout]
        stored = np.argsort(major, kind="stable")
        self.shape, self.rows, self.columns, self.values = shape, rows[stored], columns[stored], values[stored]
        first = self.rows if layout == "coo" else np.searchsorted(major[stored], np.arange(shape[layout == "csc"] + 1))
        hosts = first.astype(index), (self.rows if layout == "csc" else self.columns).astype(index), self.values
        self._arrays = [DeviceArray(stream, np.repeat(host, stride)) for host in hosts]
        self.addresses = [array.address for array in self._arrays]
        self.spec = SparseSpec(layout, shape, *(Spec(host.dtype, host.shape, (stride,)) for host in hosts))

    @classmethod
    def random(cls, stream, layout, shape, entries, dtype="f4", **how):
        rng = np.random.default_rng(entries)
        rows, columns = (rng.choice(rng.integers(0, size, 2 * size if size < 9999 else 40), entries) for size in shape)
        return cls(stream, layout, shape, rows, columns, rng.integers(1, 100, entries).astype(dtype), **how)

    def sorted(self, layout):
        """The order, and each sorted entry's major and minor index."""
        major, minor = (self.rows, self.columns) if layout == "csr" else (self.columns, self.rows)
        order = np.lexsort((minor, major))
        return order, major[order], minor[order]

    def pointers(self, layout, major):
        return np.searchsorted(major, np.arange(self.shape[layout == "csc"] + 1))


def allocate(stream, specs):
    return [junk(stream, spec.shape, spec.dtype) for spec in specs]


def check_sorted(stream, a, layout, payload="values", index=INT32, is_sorted=False):
    program = ordering.sorted_as(stream.card, a.spec, layout, payload, index, is_sorted)
    *outputs, workspace = arrays = [*allocate(stream, program.outputs), junk(stream, program.workspace_bytes, "u1")]
    program.run(stream, *a.addresses, *(array.address for array in arrays))
    order, major, minor = a.sorted(layout)
    places = order.astype(offset_dtype(stream.card, len(order)))
    expected = (
        a.pointers(layout, major).astype(index),
        minor.astype(index),
        a.values[order] if payload == "values" else places,
    )
    for output, wanted in zip(outputs, expected, strict=True):
        assert_same_bits(output.get(), wanted)
    workspace.get()


@each_size
@pytest.mark.parametrize("layout", ["csr", "csc"])
@pytest.mark.parametrize("stored", ["csr", "csc", "coo"])
def test_every_layout_sorts_with_strided_indices_of_either_width(stream, stored, layout, tunings):
    stream.card = card(None, *tunings)
    assert (offset_dtype(stream.card, 0) == INT64) == (WIDE in tunings)
    check_sorted(stream, Triplets.random(stream, stored, (1100, 1300), 5000, index="i8"), layout, index=INT64)
    check_sorted(stream, Triplets.random(stream, stored, (40, 70), 900, stride=3), layout, "places")
    check_sorted(stream, Triplets.random(stream, stored, (40, 70), 900, index="i8", stride=2), layout)
    check_sorted(stream, Triplets.random(stream, stored, (40, 70), 0), layout, index=INT64)


@pytest.mark.parametrize("tunings", [(), (LARGE,)])
@pytest.mark.parametrize("dtype", ["c16", "S3"])
def test_values_that_no_tile_carries_are_moved_too(stream, dtype, tunings):
    stream.card = card(None, *tunings)
    check_sorted(stream, Triplets.random(stream, "csr", (40, 70), 900, dtype), "csc")


@pytest.mark.parametrize("layout", ["csr", "csc"])
@pytest.mark.parametrize("stored", ["csr", "coo"])
def test_a_sorted_operand_is_copied_or_grouped_once(stream, stored, layout):
    a = exactly(np.random.default_rng(0), 40, 70, 900).tocoo()
    for payload in ("values", "places"):
        check_sorted(stream, Triplets(stream, stored, a.shape, a.row, a.col, a.data), layout, payload, INT64, True)


@each_size
@pytest.mark.parametrize("stored", ["csr", "coo"])
def test_a_hypersparse_operand_needs_no_pointer_per_column(stream, stored, tunings):
    stream.card = card(None, *tunings)
    a = Triplets.random(stream, stored, (9, 2**31 - 1), 700, index="i8")
    assert ordering.sorted_as(stream.card, a.spec, "csr", "values", INT64).workspace_bytes < 1 << 20
    check_sorted(stream, a, "csr", index=INT64)
    check_sorted(stream, a, "csr", "places")
    for dtype in ("i1", "c16"):  # too narrow to lend their room, and too wide for a tile
        check_sorted(stream, Triplets.random(stream, stored, (9, 2**31 - 1), 700, dtype, stride=2), "csr")


def join(stream, rows, source):
    """The pointers, the columns and the runs."""
    entries, counts = source.csr.entries, junk(stream, duplicates.stripes(stream.card, source.csr.entries), "i4")
    arrays = source.pointers.address, source.indices.address, counts.address

    def declared(p):
        return duplicates.SortedRows(*(p.input(vector(n, INT32)) for n in (rows + 1, entries, counts.shape[0])))

    duplicates.find_runs(p := Program(stream.card), declared(p))
    p.run(stream, *arrays, 0)
    distinct, p = int(counts.get().sum()), Program(stream.card)
    indices, runs = junk(stream, distinct, "i4"), junk(stream, distinct + 1, "i4")
    duplicates.join_runs(p, declared(p), p.input(), p.input(), distinct)
    p.run(stream, *arrays, runs.address, indices.address, 0)
    return source.pointers.get(), indices.get(), runs.get()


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


def test_runs_in_more_stripes_than_a_block_has_threads(stream):
    stream.card, entries = card(132, duplicates.RunTuning(shortest_stripe=1)), duplicates.THREADS + 2
    assert duplicates.stripes(stream.card, entries) == entries
    check_join(stream, 9, 900, entries)


def test_runs_of_junk_stay_within_the_entries(stream):
    rng, entries = np.random.default_rng(2), duplicates.TILE + 9
    good = exactly(rng, 300, 20, entries)
    for kind in zip(junk_indices(rng, good.indptr, entries), junk_indices(rng, good.indices, 20), strict=True):
        pointers, columns, runs = join(stream, 300, DeviceCsr(stream, *kind))
        assert 0 <= pointers.min() <= pointers.max() <= len(columns)
        assert runs[-1] == entries
        assert np.all(np.diff(runs, prepend=-1) > 0)


def summed(stream, a, layout="csr", index=INT32):
    return counted(stream, sorting.summed, sparse(a), layout, index)


def check_canonical(stream, a, layout, index=INT32):
    """The values must have sums that are exact in any order."""
    order, major, minor = a.sorted(layout)
    starts = np.flatnonzero((np.diff(major, prepend=-1) != 0) | (np.diff(minor, prepend=-1) != 0))
    pattern = a.pointers(layout, major[starts]).astype(index), minor[starts].astype(index)
    sums = np.add.reduceat(a.values[order], starts, dtype=a.values.dtype) if len(order) else a.values
    offsets = offset_dtype(stream.card, len(order))
    for output, wanted in zip(summed(stream, a, layout, index), [*pattern, sums], strict=True):
        assert_same_bits(output, wanted)
    context = Guarded(stream)
    (entries, *arrays), runs = sorting.joined_places(context, sparse(a), layout, index)
    assert entries == len(starts)
    places = order.astype(offsets), np.append(starts, len(order)).astype(offsets)
    for output, wanted in zip(context.fetch([*arrays, runs]), [*pattern, *places], strict=True):
        assert_same_bits(output, wanted)


@each_size
@pytest.mark.parametrize("layout", ["csr", "csc"])
@pytest.mark.parametrize("stored", ["csr", "coo"])
def test_duplicates_are_summed(stream, stored, layout, tunings):
    stream.card = card(None, *tunings)
    for shape, entries in [((300, 20), 5000), ((2, 2), 3000), ((4000, 4000), 30), ((9, 10**6), 900), ((3, 4), 0)]:
        check_canonical(stream, Triplets.random(stream, stored, shape, entries), layout)
    check_canonical(stream, Triplets.random(stream, stored, (300, 20), 900, index="i8"), layout, INT64)


@pytest.mark.parametrize("dtype", ["i1", "?"])
def test_integers_wrap_and_booleans_combine_by_or(stream, dtype):
    for shape in [(90, 3), (2, 1)]:
        check_canonical(stream, Triplets.random(stream, "coo", shape, 3000, dtype), "csr")


def test_very_many_duplicates_of_one_entry(stream):
    check_canonical(stream, Triplets.random(stream, "coo", (1, 1), 20_000), "csr")


@each_size
@pytest.mark.parametrize("index", ["i4", "i8"])
@pytest.mark.parametrize("side", [0, 1])
def test_an_index_out_of_range_gives_no_count(stream, side, index, tunings):
    stream.card = card(None, *tunings)
    for bad in [-1, 70, 2**31 - 1] + [2**32 + 1] * (index == "i8"):
        for place in (0, 4999):
            pairs = np.random.default_rng(3).integers(0, 70, (2, 5000))
            pairs[side, place] = bad
            a = Triplets(stream, "coo", (70, 70), *pairs, np.ones(5000, "f4"), index)
            assert summed(stream, a) is None


@each_size
def test_junk_in_a_hypersparse_operand_gives_no_count(stream, tunings):
    stream.card, rng, shape = card(None, *tunings), np.random.default_rng(5), (30, 2**31 - 1)
    good = exactly(rng, 30, 900, 700)
    for kind in zip(junk_indices(rng, good.indptr, 700), junk_indices(rng, good.indices, 900), strict=True):
        a = DeviceMatrix(stream, shape, *kind, good.data)
        assert summed(stream, a) is None


def triplets_with_rows_of(stream, lengths, columns, dtype="f4"):
    rng = np.random.default_rng(4)
    rows = rng.permutation(np.repeat(np.arange(len(lengths)), lengths))
    values = rng.standard_normal(len(rows)).astype(dtype)
    return Triplets(stream, "coo", (len(lengths), columns), rows, rng.integers(0, columns, len(rows)), values)


@pytest.mark.parametrize("columns", [2, 9, 2**31 - 1])
@pytest.mark.parametrize(
    ("lengths", "fits"),
    [
        ([0, 18, 0, 0, 70, 1, 200] * 30 + [0, 0], True),
        ([1] * assembly.OWN_ENTRIES, True),
        ([3] + [0] * 20 + [assembly.TILE - 3] + [0] * 20, True),
        ([1] * (assembly.OWN_ENTRIES - 1) + [assembly.TILE - assembly.OWN_ENTRIES + 1, 5], True),
        ([1] * (assembly.OWN_ENTRIES - 1) + [assembly.TILE - assembly.OWN_ENTRIES + 2, 5], False),
        ([9] * 2000 + [0] * 33_000 + [9], False),
    ],
    ids=["mixed", "one step", "far to move", "a full tile", "a long row", "a gap"],
)
def test_short_rows_are_summed_in_shared_memory_with_the_same_bits(stream, lengths, fits, columns):
    a = triplets_with_rows_of(stream, lengths, columns)
    assert assembly.join(stream.card, a.spec, "csr", "values", INT32)
    assert bool(sorting.joined_in_short_rows(Guarded(stream), sparse(a), "csr", "values", INT32)) == fits
    chosen = summed(stream, a)
    stream.card = card(None, assembly.AssemblyTuning(longest_mean_row=0))
    assert not assembly.join(stream.card, a.spec, "csr", "values", INT32)
    for actual, expected in zip(chosen, summed(stream, a), strict=True):
        assert_same_bits(actual, expected)


def test_short_rows_in_more_tiles_than_stripes(stream):
    stream.card = card(1)
    check_canonical(stream, Triplets.random(stream, "coo", (9000, 9), 33 * assembly.OWN_ENTRIES), "csr")


@pytest.mark.portable
@pytest.mark.parametrize("entries", [1, 10**4, 400_000, 10**7, 2**31 - 1])
@pytest.mark.parametrize(("stored", "index", "stride"), [("coo", INT32, 1), ("coo", INT64, 2), ("csr", INT32, 1)])
def test_summing_float32_takes_at_most_32_bytes_per_entry_in_any_shape(entries, stored, index, stride):
    """Besides 1 MiB, the sort's segments may take a thousandth of what the result's pointers do."""
    sizes = {min(max(size, 1), 2**31 - 1) for size in (9, entries // 18, entries // 3, entries, 2 * entries, 2**31)}
    indices, values = Spec(index, (entries,), (1,)), Spec(np.dtype("f4"), (entries,), (stride,))
    for (rows, columns), multiprocessors in itertools.product(itertools.product(sizes, sizes), (4, 132)):
        first = indices if stored == "coo" else Spec(index, (rows + 1,), (1,))
        a = SparseSpec(stored, (rows, columns), first, indices, values)
        own = card(multiprocessors)
        count, short_rows = duplicates.count_values(own, a, "csr", index), assembly.join(own, a, "csr", "values", index)
        for program in (count, short_rows or count):
            unjoined = sum(spec.nbytes for spec in program.outputs[1:])
            assert program.workspace_bytes + unjoined <= 32 * entries + 2**20 + rows // 250, (rows, columns)
        assert duplicates.join_values(own, a, "csr", index, 1).workspace_bytes <= count.workspace_bytes
