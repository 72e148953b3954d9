"""The first look at triplets, the sort within rows, and the routes that they choose between."""

import numpy as np
import pytest

from acl_cupy._core.program import Program
from acl_cupy._sparse import sorting
from acl_cupy._sparse.kernels import assembly, first_look
from acl_cupy._sparse.kernels.csr import INT32, INT64, vector
from acl_cupy._sparse.kernels.first_look import (
    COLUMNS_FALL,
    COLUMNS_REPEAT,
    HAS_LONG_LINE,
    IS_LOCAL,
    IS_NOT_BY_COLUMNS,
    ROWS_FALL,
    TILE,
    LookTuning,
)
from tests.cards import card
from tests.memory import DeviceArray, assert_same_bits
from tests.sparse.kernels.sums import DeviceMatrix, Guarded, sparse
from tests.sparse.kernels.test_ordering import Triplets, check_canonical, summed
from tests.sparse.patterns import exactly, junk_indices

each_index = pytest.mark.parametrize("index", [INT32, INT64], ids=str)
ALWAYS = LookTuning(fewest_entries=0)


def pointers_of(stream, rows, height, index):
    p, context, on_device = Program(stream.card), Guarded(stream), DeviceArray(stream, rows.astype(index))
    first_look.pointers_of_rows(p, p.input(vector(len(rows), index)), p.output(vector(height + 1, index)))
    return context.fetch(context.execute(p, on_device.address))[0]


@each_index
@pytest.mark.parametrize(
    "lengths",
    [[], [0, 0], [1], [TILE - 1, 1, 0, TILE + 1], [0] * 9000 + [9000, 1] + [0] * 9000, [0, 3, 1, 0, 0, 9] * 1500],
    ids=["no rows", "no entries", "one", "tiles", "gaps and a giant", "short"],
)
def test_rows_that_never_fall_become_pointers(stream, lengths, index):
    stream.card = card(1)
    rows = np.repeat(np.arange(len(lengths)), lengths)
    assert_same_bits(pointers_of(stream, rows, len(lengths), index), np.cumsum([0, *lengths]).astype(index))


@each_index
def test_a_row_out_of_place_leaves_the_pointers_invalid(stream, index):
    stream.card, rng = card(1), np.random.default_rng(1)
    good = np.arange(5 * TILE) // 4 + 1
    height = good[-1] + 1
    faults = [(0, -1), (-1, height), (-1, 0), (TILE, good[TILE - 1] - 1), (1, 0)] + [(9, 2**32 + 3)] * (index == INT64)
    for place, row in faults:
        rows = good.copy()
        rows[place] = row
        assert pointers_of(stream, rows, height, index)[0] == -1
    for rows in (good[::-1], rng.permutation(good), np.roll(good, TILE), rng.integers(-(2**31), 2**31, len(good))):
        assert pointers_of(stream, rows, height, index)[0] == -1
    assert pointers_of(stream, good, height, index)[0] == 0


def sorted_rows(stream, a, index=INT32):
    context = Guarded(stream)
    program = assembly.join(stream.card, a.spec, "csr", "values", index)
    return context.fetch(context.execute(program, *sparse(a).addresses))


@each_index
def test_rows_are_sorted_in_one_launch_and_refused_if_they_cannot_be(stream, index):
    rng = np.random.default_rng(2)
    good = exactly(rng, 700, 900, 2 * assembly.OWN_ENTRIES)
    order = np.lexsort((rng.random(good.nnz), good.tocoo().row))
    pointers, columns, values = good.indptr.astype(index), good.indices[order].astype(index), good.data[order]
    a = DeviceMatrix(stream, good.shape, pointers, columns, values, (index, index))
    for actual, wanted in zip(
        sorted_rows(stream, a, index), (pointers, good.indices.astype(index), good.data), strict=True
    ):
        assert_same_bits(actual, wanted)

    def changed(array, place, value):
        array = array.copy()
        array[place] = value
        return array

    pair = pointers[np.argmax(np.diff(pointers))]
    kinds = [(pointers, changed(columns, *each)) for each in [(pair, columns[pair + 1]), (0, -1), (-1, 900)]]
    kinds += [(changed(pointers, *each), columns) for each in [(0, 1), (-1, good.nnz - 1), (350, 0), (9, -1)]]
    kinds += [(changed(pointers, slice(1, None), good.nnz), columns)]
    kinds += [(each.astype(index), columns) for each in junk_indices(rng, good.indptr, good.nnz)]
    if index == INT64:
        kinds += [
            (pointers, changed(columns, 5, columns[5] + 2**32)),
            (changed(pointers, 5, pointers[5] + 2**32), columns),
        ]
    for kind in kinds:
        assert sorted_rows(stream, DeviceMatrix(stream, good.shape, *kind, values, (index, index)), index)[0][0] == -1


def triplets(stream, order, repeats, index=INT32, long_row=0):
    rng = np.random.default_rng(3)
    places = np.union1d(rng.choice(900 * 5000, 6000), 7 * 5000 + np.arange(long_row))
    places = rng.permutation(np.append(places, rng.choice(places, repeats)))
    rows, columns = np.divmod(places, 5000)
    keys = {"sorted": places, "rows": rows, "columns": columns * 900 + rows, "shuffled": np.zeros_like(rows)}
    stored = np.argsort(keys[order], kind="stable")
    return Triplets(
        stream, "coo", (900, 5000), rows[stored], columns[stored], rng.integers(1, 99, len(rows)).astype("f4"), index
    )


@pytest.mark.parametrize("layout", ["csr", "csc"])
@pytest.mark.parametrize("order", ["sorted", "rows", "columns", "shuffled"])
def test_triplets_in_any_order_give_the_same_matrix(stream, order, layout):
    stream.card = card(None, ALWAYS)
    for repeats, index, long_row in [(0, INT32, 0), (1, INT64, 0), (0, INT64, 4000), (900, INT32, 4000)]:
        check_canonical(stream, triplets(stream, order, repeats, index, long_row), layout, index)


@pytest.mark.parametrize(
    ("order", "repeats", "long_row", "stored", "flags"),
    [
        ("sorted", 0, 0, "csr", IS_LOCAL),
        ("sorted", 1, 4000, "csr", IS_LOCAL | COLUMNS_REPEAT | HAS_LONG_LINE),
        ("columns", 0, 0, "csc", IS_LOCAL),
        ("rows", 0, 0, "csr", IS_LOCAL | COLUMNS_FALL),
        ("shuffled", 0, 0, None, ROWS_FALL),
        ("shuffled", 0, 4000, None, ROWS_FALL | HAS_LONG_LINE),
    ],
)
def test_the_look_finds_the_order(stream, order, repeats, long_row, stored, flags):
    stream.card = card(None, ALWAYS)
    a = triplets(stream, order, repeats, long_row=long_row)
    lines, found = sorting._look_at(Guarded(stream), sparse(a), "csr", INT32)
    assert (lines and lines.spec.layout) == stored
    assert found & ~IS_NOT_BY_COLUMNS & ~(0 if lines else COLUMNS_FALL) == flags


@each_index
def test_sorted_triplets_with_an_index_out_of_range_give_no_count(stream, index):
    stream.card = card(None, ALWAYS)
    for side, place, bad in [(0, 0, -1), (0, -1, 70), (1, 0, -1), (1, -1, 70)] + [(1, -1, 2**32 + 69)] * (
        index == INT64
    ):
        pairs = np.array(np.divmod(np.arange(70 * 70), 70))
        pairs[side, place] = bad
        assert (
            summed(stream, Triplets(stream, "coo", (70, 70), *pairs, np.ones(70 * 70, "f4"), index), index=index)
            is None
        )


def test_strided_values_are_sorted_within_rows(stream):
    a = Triplets.random(stream, "csr", (300, 20), 900)
    values = DeviceArray(stream, np.repeat(a.values, 2))
    a.addresses[2], a.spec = values.address, a.spec._replace(values=a.spec.values._replace(strides=(2,)))
    check_canonical(stream, a, "csr")
