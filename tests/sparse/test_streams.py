"""What only device data shows: waits, streams, graphs and several devices."""

import contextlib
import re

import numpy as np
import pytest

import acl_cupy
from tests.sparse.libraries import D, M, arrays_of, assert_same_matrix, messy, sparse_fixture, stored
from tests.sparse.patterns import exactly, junk_indices, triplet_sum

cupy = pytest.importorskip("cupy")
pytestmark = pytest.mark.cuda
library = sparse_fixture("cupy")
either = sparse_fixture("cupy", "torch-cuda")


@pytest.fixture
def waits(monkeypatch, stream):
    seen, synchronize = [], type(stream).synchronize
    monkeypatch.setattr(type(stream), "synchronize", lambda self: seen.append(self) or synchronize(self))
    return seen


def test_a_transpose_never_waits_and_a_sum_of_canonical_operands_waits_once(library, waits):
    a = library.put(exactly(np.random.default_rng(0), 30, 30, 200))
    acl_cupy.transpose(a)
    assert not waits
    acl_cupy.csrgeam2(a, a.T)
    assert len(waits) == 1


@pytest.mark.parametrize("flagged", [False, True])
def test_work_follows_the_current_stream(library, flagged):
    original = exactly(np.random.default_rng(1), 40, 40, 300).tocoo()
    a = library.put(original)
    a.has_canonical_format = flagged
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        a.data *= 2
        assert_same_matrix(library.get(acl_cupy.transpose(a)), 2 * original.T.tocsr())
        assert_same_matrix(library.get(acl_cupy.csrgeam2(a, a.T)), triplet_sum(original, original.T, 2, 2))


@contextlib.contextmanager
def another_stream(library):
    """On leaving, the default stream is waited for first, so that work which strayed there runs too early."""
    cupy.cuda.Device().synchronize()
    cuda = library.dense.module.cuda
    with cuda.Stream(non_blocking=True) if cuda is cupy.cuda else cuda.stream(cuda.Stream()):
        yield
    cupy.cuda.Stream.null.synchronize()
    cupy.cuda.Device().synchronize()


@pytest.mark.parametrize("call", ["sum", "transpose", "planned sum", "planned transpose"])
def test_nothing_runs_on_the_default_stream(either, call):
    a = either.put(M)
    values, add, move = either.arrays(a)[2], acl_cupy.plan_csrgeam2(a, a), acl_cupy.plan_csr2csc(a)
    run, expected = {
        "sum": (lambda: either.arrays(acl_cupy.csrgeam2(a, a))[2], [20, 40, 60]),
        "transpose": (lambda: either.arrays(acl_cupy.transpose(a))[2], [10, 30, 20]),
        "planned sum": (lambda: add(values, values), [20, 40, 60]),
        "planned transpose": (lambda: move(values), [10, 30, 20]),
    }[call]
    run()  # loading a kernel may wait for every stream
    with another_stream(either):
        values *= 10
        result = run()
    assert result.tolist() == expected


def test_plans_and_transposes_replay_on_new_values(library):
    original = messy(2, "csr", (20, 1100), 500)
    a, step = library.put(original), cupy.asarray(np.float32(1))
    add, move = acl_cupy.plan_csrgeam2(a, a), acl_cupy.plan_csr2csc(original)
    total, moved = add(a.data, a.data), move(a.data)
    acl_cupy.csr2csc(a)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        allocated = cupy.get_default_memory_pool().total_bytes()
        add(a.data, a.data, 1, step, out=total)
        move(a.data, out=moved)
        assert cupy.get_default_memory_pool().total_bytes() == allocated
        columns = acl_cupy.csr2csc(a)
        with pytest.raises(ValueError, match="make a plan before the capture"):
            acl_cupy.csrgeam2(a, a)
        graph = stream.end_capture()
        for shift in (1, 2):
            original.data += shift
            a.data.set(original.data)
            step.fill(shift)
            graph.launch()
            assert total.get().tolist() == triplet_sum(original, original, 1, shift).data.tolist()
            assert moved.get().tolist() == columns.data.get().tolist() == original.tocsc().data.tolist()


def test_a_captured_plan_keeps_the_temporary_of_a_converted_factor(library):
    a, step = library.put(M), cupy.asarray(0.5)
    plan = acl_cupy.plan_csrgeam2(a, a)
    out = plan(a.data, a.data, 1, step)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        plan(a.data, a.data, 1, step, out=out)
        graph = stream.end_capture()
        bystander = cupy.full(1, 7, "f4")
        step.fill(2)
        graph.launch()
        assert (out.get().tolist(), bystander.get().tolist()) == ([3, 6, 9], [7])


def test_misuse_of_a_plan_on_the_device_is_named(library):
    a = library.put(M)
    acl_cupy.plan_csr2csc(a)(a.data)
    add, move, out = acl_cupy.plan_csrgeam2(a, a), acl_cupy.plan_csr2csc(a), a.data.copy()
    with pytest.raises(ValueError, match="out must not share memory with alpha"):
        add(a.data, a.data, out[1], out=out)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        permutation, matrix = move.permutation, move.matrix(move(a.data))
        stream.end_capture().launch()
        assert (permutation.tolist(), matrix.get().toarray().tolist()) == ([0, 2, 1], M.toarray().tolist())


def test_a_plan_may_have_the_memory_that_the_pool_holds_unused(library, monkeypatch):
    a, pool, allocate = library.put(M), cupy.get_default_memory_pool(), cupy.cuda.Memory

    def allocate_unless_cached(nbytes):
        if pool.free_bytes() >= cached:
            raise cupy.cuda.runtime.CUDARuntimeError(2)
        return allocate(nbytes)

    with cupy.cuda.Stream(), cupy.cuda.using_allocator(pool.malloc):
        cupy.empty(1 << 24, "u1")  # on a stream of its own, so that the plan takes no part of it
    cached = pool.free_bytes() - (1 << 23)
    monkeypatch.setattr(cupy.cuda, "Memory", allocate_unless_cached)
    assert acl_cupy.plan_csr2csc(a)(a.data).tolist() == [1, 3, 2]


def test_a_matrix_flagged_as_unsorted_is_not_canonical_whatever_its_other_flag_says(library):
    a = library.put(D)
    a.has_canonical_format, a.has_sorted_indices = True, False
    assert not acl_cupy.csr2csc(a).has_canonical_format
    assert acl_cupy.csrgeam2(a, library.put(M)).data.tolist() == [3, 7, 3, 8]


def test_no_flag_is_believed(library):
    a, b = (library.put(stored("csr", (1, 2), [0, 2], [0, 1], np.float32(each))) for each in ([1, 2], [10, 20]))
    a.has_canonical_format = b.has_canonical_format = True
    a.indices[:] = cupy.array([1, 0])
    assert acl_cupy.csrgeam2(a, b).data.tolist() == acl_cupy.plan_add(a, b)(a.data, b.data).tolist() == [12, 21]
    assert acl_cupy.tocsr(a).data.tolist() == [2, 1]
    a.indices[:] = 0
    assert not acl_cupy.csr2csc(a).has_canonical_format


def test_a_plans_matrix_never_waits(either, waits):
    a = either.put(D)
    plans, values = (acl_cupy.plan_add(a), acl_cupy.plan_csr2csc(a)), either.arrays(a)[2]
    waits.clear()
    matrices = [plan.matrix(plan(values)) for plan in plans]
    assert not waits
    assert [either.get(each).toarray().tolist() for each in matrices] == [D.toarray().tolist()] * 2


def test_a_sum_checks_an_operand_of_one_entry(library):
    a = library.put(stored("csr", (1, 3), [0, 1], [9], np.float32([1])))
    with pytest.raises(ValueError, match=r"a\.indices\[0\] is 9"):
        acl_cupy.csrgeam2(a, a)


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_unchecked_junk_stays_in_bounds(library, layout):
    rng, good = np.random.default_rng(3), messy(3, layout, (50, 50), 700)
    first, second, values = arrays_of(good)
    for bad in zip(junk_indices(rng, first, 700), junk_indices(rng, second, 50), strict=True):
        a = library.put(stored(layout, good.shape, *bad, values))
        assert sorted(acl_cupy.transpose(a).data.tolist()) == sorted(values)
        b = a.T
        a.has_canonical_format = b.has_canonical_format = True
        for call in (acl_cupy.csrgeam2, acl_cupy.plan_csrgeam2):
            try:
                assert call(a, b).nnz <= 2 * 700
            except ValueError as error:
                assert re.match(r"a\.\w+\[\d+\] is -?\d+, but ", str(error))  # noqa: PT017


def test_two_devices(library, device):
    if device.count() < 2:
        pytest.skip("needs two GPUs")
    here, plan = library.put(M), acl_cupy.plan_csr2csc(M)
    with cupy.cuda.Device(1):
        there = library.put(D)
    result = acl_cupy.csrgeam2(there, there)
    assert (result.data.device.id, result.data.get().tolist()) == (1, [4, 10, 16])
    with pytest.raises(ValueError, match=r"b\.data must be on GPU 0"):
        acl_cupy.csrgeam2(here, there)
    with pytest.raises(ValueError, match="values must be on GPU 0 like the plan"):
        plan(there.data[:3])


@pytest.mark.parametrize("flavour", ["matrix", "array"])
@pytest.mark.parametrize("flagged", [False, True])
def test_checking_contents_changes_no_result(library, monkeypatch, flavour, flagged):
    kind, rng = getattr(library.module, f"csr_{flavour}"), np.random.default_rng(4)
    a, b = (kind(library.put(exactly(rng, 50, 1100, 4000))) for _ in range(2))
    if flagged:
        a.has_canonical_format = True
    results = []
    for check in ("0", "1"):
        monkeypatch.setenv("ACL_CUPY_CHECK", check)
        results.append([acl_cupy.csrgeam2(a, b, 2, 0.5), acl_cupy.csr2csc(a), acl_cupy.transpose(a)])
    for unchecked, checked in zip(*results, strict=True):
        assert type(unchecked) is type(checked)
        assert type(checked).__name__.endswith(flavour)
        assert unchecked.has_canonical_format
        assert_same_matrix(unchecked.get(), checked.get())
