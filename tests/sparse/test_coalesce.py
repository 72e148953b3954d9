"""`coalesce`, against NumPy's sort and reductions."""

import tracemalloc

import numpy as np
import pytest

import acl_cupy
from acl_cupy._sparse.kernels import edges
from acl_cupy._sparse.kernels.csr import OffsetTuning
from acl_cupy._sparse.kernels.planned_sum import LONGEST_WARP_RUN
from tests.cards import card
from tests.libraries import BFLOAT16, library_fixture, only
from tests.memory import assert_same_bits

library = library_fixture()
REDUCTIONS = "sum", "mean", "max", "min", "first", "last"
LAST = 2**31 - 1


def expected_of(indices, values, reduce):
    order = np.lexsort(indices[::-1])
    starts = np.flatnonzero(np.r_[True, (np.diff(indices[:, order]) != 0).any(0)])
    ends, ordered = np.r_[starts[1:], len(order)], values[order]
    if reduce in ("first", "last"):
        reduced = ordered[starts if reduce == "first" else ends - 1]
    else:
        wide = ordered.astype("f8") if ordered.dtype.kind in "fV" else ordered
        reduced = {"max": np.maximum, "min": np.minimum}.get(reduce, np.add).reduceat(wide, starts)
        reduced = (reduced.T / (ends - starts)).T if reduce == "mean" else reduced
    return indices[:, order[starts]], reduced.astype(values.dtype)


def check(library, indices, values, shape=None, reduce="sum"):
    found = acl_cupy.coalesce(library.put(indices), library.put(values), shape, reduce=reduce)
    for actual, expected in zip(found, expected_of(indices, values, reduce), strict=True):
        assert_same_bits(library.get(actual), expected)


def random_list(sizes, entries, features=(), dtype="f4", index_type="i8"):
    """The values are small integers, so any order sums them exactly."""
    rng = np.random.default_rng(entries)
    indices = np.array([rng.integers(0, size, entries) for size in sizes], index_type)
    return indices, rng.integers(-9, 9, (entries, *features)).astype(dtype)


@pytest.mark.parametrize("features", [(), (2, 3)])
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_each_reduction(library, reduce, features):
    check(library, *random_list((9, 7), 200, features), (9, 7), reduce)


@pytest.mark.parametrize("size", [1, 50, 5000, 2**31])
def test_a_list_of_one_axis(library, size):
    indices, values = random_list((size,), 300, (4,))
    check(library, np.tile(indices, 2), np.tile(values, (2, 1)), (size, 4))
    check(library, indices, values[:, 0], reduce="last")


@only("numpy", "cupy")
@pytest.mark.parametrize("tile", [edges.TILE, edges.THREADS * edges.ITEMS])
@pytest.mark.parametrize("more", [-1, 0, 1])
def test_sizes_around_a_tile(library, tile, more):
    places = np.random.default_rng(0).permutation(3 * tile)[: tile + more]
    check(library, np.array(np.divmod(places, 5)), places.astype("f4"), reduce="max")


@pytest.mark.parametrize("axes", [(0, 1), (1, 0)], ids=["by rows", "by columns"])
@pytest.mark.parametrize("repeats", [1, 2])
def test_a_list_that_is_in_order(library, axes, repeats):
    indices = np.array(np.divmod(np.arange(3000), 1000)).repeat(repeats, 1)[list(axes)]
    check(library, indices, np.arange(3000 * repeats, dtype="f4"), reduce="last")


@only("numpy", "cupy")
@pytest.mark.parametrize("reduce", ["mean", "max", "min"])
def test_runs_that_a_lane_a_warp_and_many_warps_take(library, reduce):
    rng = np.random.default_rng(0)
    rows = rng.permutation(np.repeat(np.arange(5), [1, 33, 34, 2 * LONGEST_WARP_RUN, 2]))
    check(library, np.array([rows, rows]), rng.integers(-900, 900, len(rows)).astype("f4"), reduce=reduce)


@only("numpy", "cupy")
@pytest.mark.parametrize("sizes", [(LAST, 3), (3, LAST), (LAST, LAST)])
def test_indices_near_the_limit_take_little_memory(library, sizes):
    indices, values = random_list(sizes, 100)
    indices = np.c_[indices, indices[:, :30], sizes, sizes, [0, 0]]
    check(library, indices, np.resize(values, 133))  # which compiles
    tracemalloc.start()
    try:
        check(library, indices, np.resize(values, 133), (2**31, 2**31))
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@only("numpy", "cupy")
@pytest.mark.parametrize(
    ("dtype", "reduce"),
    [("i1", "min"), ("i8", "max"), ("u8", "min"), ("?", "max"), ("f2", "min"), ("f8", "max"), ("c8", "mean")],
)
def test_value_types(library, dtype, reduce):
    indices, values = random_list((4, 4), 50, dtype=dtype)
    if reduce == "mean":
        indices, values = np.tile(np.arange(25), (2, 2)), values + 1j * values[::-1]
    check(library, indices, values, reduce=reduce)


@only("numpy", "torch-cpu")
def test_a_16_bit_mean_is_computed_wider(library):
    for dtype in ("f2", BFLOAT16):
        check(library, np.zeros((1, 600), int), np.full(600, 60_000, dtype), reduce="mean")


@pytest.mark.parametrize(("reduce", "zero"), [("max", 0.0), ("min", -0.0)])
def test_nan_wins_and_infinities_and_zeros_are_ordered(reduce, zero):
    values = np.float32([1, np.nan, np.inf, -np.nan, -np.inf, np.inf, np.inf, -np.inf, -np.inf, 0.0, -0.0])
    _, found = acl_cupy.coalesce(np.array([[0, 0, 0, 1, 1, 2, 2, 3, 3, 4, 4]]), values, reduce=reduce)
    assert np.isnan(found[:2]).all()
    assert_same_bits(found[2:], np.float32([np.inf, -np.inf, zero]))


@only("numpy", "cupy")
def test_wide_offsets_give_the_same_results(library, device):
    indices, values = random_list((5, 5), 60)
    with device.tuned_as(card(None, OffsetTuning(narrow_entries=-1))):
        check(library, indices, values, reduce="last")
        check(library, indices << 28, values, reduce="max")


@only("numpy", "cupy")
def test_strided_arrays_and_narrow_indices(library):
    indices, values = random_list((200, 5), 400, (3,), index_type="u1")
    pairs, flipped = library.put(indices.T.copy()), library.put(values.T.copy())
    for actual, expected in zip(
        acl_cupy.coalesce(pairs.T, flipped.T), expected_of(indices, values, "sum"), strict=True
    ):
        assert_same_bits(library.get(actual), expected)


@pytest.mark.parametrize("axes", [1, 2])
def test_no_values_and_no_entries(library, axes):
    indices, values = random_list((5, 5)[:axes], 40, index_type="i4")
    joined, none = acl_cupy.coalesce(library.put(indices))
    assert none is None
    assert_same_bits(library.get(joined), expected_of(indices, values, "sum")[0])
    for shape, features in ((None, ()), ((0, 0)[:axes], (3,)), ((5, 5)[:axes], ())):
        empty = acl_cupy.coalesce(library.put(indices[:, :0]), library.put(np.ones((0, *features), "f4")), shape)
        assert [library.get(each).shape for each in empty] == [(axes, 0), (0, *features)]


@pytest.mark.parametrize(
    ("bad", "shape", "limit"),
    [(-1, None, 2**31), (2**31, None, 2**31), (2**32 + 1, (4, 4), 4), (4, (9, 4), 4), (-(2**63), (4, 4), 4)],
)
def test_a_bad_index_is_named(library, bad, shape, limit):
    indices, values = random_list((4, 4), 1500)
    indices[1, [1100, 1499]] = bad
    with pytest.raises(ValueError, match=rf"indices\[1, 1100\] is {bad}, but must be at least 0 and below {limit}$"):
        acl_cupy.coalesce(library.put(indices), library.put(values), shape)


PAIRS, THREE = np.zeros((2, 3), int), np.ones(3)


@pytest.mark.parametrize(
    ("arguments", "reduce", "error", "message"),
    [
        ((PAIRS,), "add", ValueError, "reduce must be one of 'sum', 'mean'"),
        ((PAIRS * 1.0,), "sum", TypeError, "indices must hold integers"),
        ((PAIRS.tolist(),), "sum", TypeError, "indices must be a NumPy, CuPy or PyTorch array"),
        ((PAIRS.T,), "sum", ValueError, r"shape \(2, n\) or \(1, n\), but has shape \(3, 2\); pass indices\.T"),
        ((PAIRS[0],), "sum", ValueError, r"pass indices\[None\]"),
        ((PAIRS, THREE[:2]), "sum", ValueError, r"values must have shape \(3,\)"),
        ((PAIRS, PAIRS[0]), "mean", TypeError, "values must hold floats or complex numbers for reduce='mean'"),
        ((PAIRS, THREE * 1j), "max", TypeError, "values must be real for reduce='max'"),
        ((PAIRS, THREE.astype(object)), "first", TypeError, "values must hold plain values"),
        ((PAIRS, THREE, 5), "sum", TypeError, "shape must be None or a sequence of integers"),
        ((PAIRS, THREE, (5,)), "sum", ValueError, "shape must have a size for each of the 2 rows of indices"),
        ((PAIRS, THREE, (5, -1)), "sum", ValueError, r"shape\[1\] is -1, but must be at least 0"),
        ((PAIRS, THREE, (0, 5)), "sum", ValueError, r"indices\[0, 0\] is 0, but must be at least 0 and below 0"),
    ],
)
def test_arguments_that_are_refused(arguments, reduce, error, message):
    with pytest.raises(error, match=message):
        acl_cupy.coalesce(*arguments, reduce=reduce)


@only("torch-cpu", "torch-cuda")
@pytest.mark.parametrize(
    ("reduce", "expected"),
    [
        ("sum", [6, 12, 6, 6]),
        ("mean", [2, 12, 2, 2]),
        ("max", [3, 12, 0, 3]),
        ("min", [0, 12, 6, 0]),
        ("first", [6, 12, 0, 0]),
        ("last", [0, 12, 0, 6]),
    ],
)
def test_gradients(library, reduce, expected):
    values = library.put(np.float32([5, 1, 2, 5])).requires_grad_()
    _, reduced = acl_cupy.coalesce(library.put([[1, 0, 1, 1], [0, 2, 0, 0]]), values, reduce=reduce)
    reduced.backward(library.put(np.float32([12, 6])))
    assert values.grad.tolist() == expected


@only("torch-cpu", "torch-cuda")
@pytest.mark.parametrize("reduce", ["mean", "max", "last"])
@pytest.mark.parametrize("entries", [0, 3])
def test_the_gradient_of_a_list_with_no_repeats(library, entries, reduce):
    indices, values = library.put(np.arange(entries)[None, ::-1]), library.put(np.ones(entries, "f4")).requires_grad_()
    acl_cupy.coalesce(indices, values, reduce=reduce)[1].backward(library.put(np.arange(entries, dtype="f4")))
    assert values.grad.tolist() == indices[0].tolist()


@only("torch-cpu")
def test_it_runs_in_a_compiled_function(library):
    indices, values = library.put([[1, 0, 1]]), library.put(np.float32([1, 2, 4])).requires_grad_()
    compiled = library.module.compile(lambda each: acl_cupy.coalesce(indices, each * 2)[1].square(), backend="eager")
    compiled(values).sum().backward()
    assert values.grad.tolist() == [40, 16, 40]


@only("torch-cpu")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("call", ["coalesce", "tocsr", "plan.matrix"])
def test_a_tracer_that_would_miss_the_launches_is_refused(library, call):
    make_fx = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx
    torch, indices, values = library.module, library.put([[1, 0], [0, 1]]), library.put(np.float32([1, 2]))
    a = torch.sparse_coo_tensor(indices, values, (2, 2), check_invariants=True)
    plan = acl_cupy.plan_add(a)
    function = {
        "coalesce": lambda each: acl_cupy.coalesce(indices, each)[1],
        "tocsr": lambda each: acl_cupy.tocsr(a).values() * each,
        "plan.matrix": lambda each: plan.matrix(each).col_indices(),
    }[call]
    for trace in (lambda: torch.jit.trace(function, values), lambda: make_fx(function)(values)):
        with pytest.raises(RuntimeError, match="cannot be recorded"):
            trace()


@only("torch-cpu")
def test_nans_share_the_gradient_of_a_maximum(library):
    values = library.put(np.float32([np.nan, 1, np.nan])).requires_grad_()
    acl_cupy.coalesce(library.put([[0, 0, 0]]), values, reduce="max")[1].sum().backward()
    assert values.grad.tolist() == [0.5, 0, 0.5]


@only("torch-cpu")
@pytest.mark.parametrize("reduce", ["mean", "max", "last"])
def test_derivatives_of_two_orders(library, reduce):
    indices, values = library.put([[1, 0, 1]]), library.put(np.arange(6.0).reshape(3, 2)).requires_grad_()
    for compare in (library.module.autograd.gradcheck, library.module.autograd.gradgradcheck):
        assert compare(lambda each: acl_cupy.coalesce(indices, each, reduce=reduce)[1], [values], fast_mode=True)
