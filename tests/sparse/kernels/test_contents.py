import numpy as np
import pytest

from acl_cupy._sparse.kernels import contents
from acl_cupy._sparse.kernels.contents import Fault
from tests.memory import DeviceArray, junk
from tests.sparse.kernels.sparse import DeviceCsr
from tests.sparse.kernels.sums import DeviceMatrix, impose, sparse
from tests.sparse.patterns import exactly, from_pairs, junk_indices

__all__ = ["impose"]
pytestmark = pytest.mark.usefixtures("impose")

TILE = contents.THREADS * contents.ITEMS


def find(stream, pointers, indices, columns, base=0, rising=True):
    pattern, scratch = DeviceCsr(stream, pointers, indices, base=base), junk(stream, contents.SCRATCH_BYTES, "u1")
    return contents.find_fault(stream, len(pointers) - 1, columns, pattern.csr, scratch.address, rising=rising)


@pytest.mark.parametrize(
    ("pointers", "indices", "expected"),
    [
        ([0, 2, 3], [0, 2, 1], None),
        ([0, 0, 0], [], None),
        ([0], [], None),
        ([0], [1], ("pointers", 0, "is 0, but with 1 entries the pointers must end at 1")),
        ([1, 2, 3], [0, 2, 1], ("pointers", 0, "is 1, but the first pointer must be 0")),
        ([0, 2, 1, 3], [0, 2, 1], ("pointers", 2, "is 1, but pointers must not decrease, and it follows 2")),
        ([0, 4, 3], [0, 2, 1], ("pointers", 1, "is 4, but with 3 entries the pointers must end at 3")),
        ([0, 2, 2], [0, 2, 1], ("pointers", 2, "is 2, but with 3 entries the pointers must end at 3")),
        ([0, 2, 3], [0, 3, -1], ("indices", 1, "is 3, but must be at least 0 and below 3")),
        ([0, 2, 3], [0, 2, -1], ("indices", 2, "is -1, but must be at least 0 and below 3")),
        ([0, 2, 3], [2, 2, 9], ("indices", 1, "is 2, but columns must rise within a row, and it follows 2")),
    ],
)
def test_each_rule(stream, pointers, indices, expected):
    assert find(stream, pointers, indices, 3) == (expected and Fault(*expected))


def test_order_is_optional_and_the_base_counts(stream):
    assert find(stream, [0, 2], [2, 0], 3, base=1, rising=False) is None
    assert find(stream, [0, 2], [2, -1], 3, base=1, rising=False).rule == "is 0, but must be at least 1 and below 4"


@pytest.mark.parametrize("position", [1, 31, 32, TILE // 8, TILE - 1, TILE, TILE + 1, 5 * TILE // 4, 5 * TILE - 1])
def test_a_repeat_is_found_across_every_boundary(stream, impose, position):
    impose(1)
    indices = np.arange(5 * TILE)
    indices[position:] -= 1
    assert find(stream, [0, 0, len(indices), len(indices)], indices, 10**6).position == position
    assert find(stream, [0, position, position, len(indices)], indices, 10**6) is None


@pytest.mark.parametrize("rows", [700, 100_000])
def test_sound_matrices_pass_and_junk_does_not(stream, rows):
    rng = np.random.default_rng(0)
    a = exactly(rng, rows, 90, 3 * TILE + 1)
    assert find(stream, a.indptr, a.indices, 90) is None
    for pointers in junk_indices(rng, a.indptr, a.nnz):
        assert find(stream, pointers, a.indices, 90).array == "pointers"


def test_entries_without_columns(stream):
    a = from_pairs(np.random.default_rng(0), [1], [0], (2, 1))
    assert find(stream, a.indptr, a.indices, 0).array == "indices"


def test_the_first_difference(stream):
    expected, scratch = np.arange(3 * TILE, dtype="i4"), junk(stream, contents.SCRATCH_BYTES, "u1")
    actual = np.where(expected < TILE + 5, expected, 0).astype("i4")
    first, second = DeviceArray(stream, actual), DeviceArray(stream, expected)
    assert contents.find_difference(stream, first.address, second.address, TILE + 5, scratch.address) is None
    fault = contents.find_difference(stream, first.address, second.address, len(actual), scratch.address)
    assert fault == Fault("pointers", TILE + 5, f"is 0, but these operands give {TILE + 5}")


def inspect(stream, layout, shape, first, second, types):
    matrix, scratch = (
        DeviceMatrix(stream, shape, first, second, (), types, layout),
        junk(stream, contents.SCRATCH_BYTES, "u1"),
    )
    search = contents.search(stream, sparse(matrix), scratch.address)
    scratch.get()
    return search.fault()


@pytest.mark.parametrize(
    ("pointers", "indices", "expected"),
    [
        ([0, 2, 3], [0, 2, 1], None),
        ([0, 2, 3], [2, 2, 1], ("indices", 1, "does not rise within its row", True)),
        ([0, 2, 3], [2, 0, 2**32 + 1], ("indices", 2, f"is {2**32 + 1}, but must be at least 0 and at most 2")),
        ([0, 2**32 + 2, 3], [0, 2, 1], ("pointers", 1, f"is {2**32 + 2}, but must be at least 0 and at most 3")),
        ([0, 2, 2], [0, 2, 1], ("pointers", 2, "is 2, but with 3 entries the pointers must end at 3")),
    ],
)
def test_all_the_bits_of_int64_count(stream, pointers, indices, expected):
    assert inspect(stream, "csr", (2, 3), pointers, indices, ("i8", "i8")) == (expected and Fault(*expected))
    assert inspect(stream, "csc", (3, 2), pointers, indices, ("i8", "i8")) == (expected and Fault(*expected))


@pytest.mark.parametrize(("indices", "first"), [([9, 0, 5], None), ([9, 10, -1], 1), ([0, 1, 2**32 + 1], 2)])
def test_coordinates_must_be_in_range(stream, indices, first):
    rule = first and f"is {indices[first]}, but must be at least 0 and at most 9"
    assert inspect(stream, "coo", (10, 1), indices, [0] * 3, ("i8", "i4")) == (first and Fault("pointers", first, rule))
    assert inspect(stream, "coo", (1, 10), [0] * 3, indices, ("i4", "i8")) == (first and Fault("indices", first, rule))
