"""Runs a transpose by a given route, and checks it against SciPy."""

import dataclasses

import numpy as np

from acl_cupy._core.sizes import INT32_MAX, round_up
from acl_cupy._core.specs import WORKSPACE_ALIGNMENT
from acl_cupy._sparse.kernels import csr2csc, csr2csc_atomic, csr2csc_one_pass, csr2csc_small
from acl_cupy._sparse.kernels.csr import INT64, OffsetTuning, offset_dtype
from acl_cupy._sparse.kernels.transposition import TransposeTuning, Transposition
from tests.cards import card
from tests.memory import assert_same_bits, junk
from tests.sparse.kernels.sparse import DeviceCsr
from tests.sparse.patterns import from_pairs, unsorted

SORT = TransposeTuning(one_launch_entries=0, one_pass_entries=INT32_MAX)
ROUTES = {
    "sort": (SORT,),
    "wide sort": (SORT, OffsetTuning(narrow_entries=-1)),
    "small": (TransposeTuning(one_launch_entries=INT32_MAX, one_launch_reads=INT32_MAX),),
    "one pass": (dataclasses.replace(SORT, one_pass_entries=0),),
    "alg1": (),
}


def plan_of(route, t, multiprocessors=None):
    """It asserts that the route's tuning took effect."""
    imposed = card(multiprocessors, *ROUTES[route])
    if route == "alg1":
        return csr2csc_atomic.plan(imposed, t, csr2csc_atomic.stripe_count(t.entries, imposed.multiprocessors))
    assert (offset_dtype(imposed, t.entries) == INT64) == (route == "wide sort")
    assert bool(csr2csc_small.plan(imposed, t)) == (route == "small")
    assert bool(csr2csc_one_pass.plan(imposed, t)) == (route == "one pass")
    return csr2csc.plan(imposed, t)


def transpose(stream, shape, source, value_bytes=4, route="sort", refuses=None, **layout):
    """`refuses` is the verdict that the one-pass route must come to."""
    entries, columns, base = source.csr.entries, shape[1], source.csr.base
    t = Transposition(*shape, entries, value_bytes, value_bytes, base=base, out_base=base, marks_faults=True, **layout)
    plan = plan_of(route, t, stream.card.multiprocessors)
    out = junk(stream, columns + 1, "i4"), junk(stream, entries, "i4"), junk(stream, entries, source.values.dtype)
    workspace = junk(stream, plan.workspace_bytes, "u1", misalign=4 if route == "alg1" else 1)
    plan.run(stream, *source.csr[:2], source.values.address, *(array.address for array in out), workspace.address)
    workspace.get()
    if refuses is not None:
        assert stream.read(round_up(workspace.address, WORKSPACE_ALIGNMENT), (), "u4") == refuses
    return [array.get() for array in out]


def check(stream, a, route="sort", base=0, dtype="u4", refuses=None):
    values = np.random.default_rng(0).integers(0, 256, a.nnz * np.dtype(dtype).itemsize, np.uint8).view(dtype)
    source = DeviceCsr(stream, a.indptr, a.indices, values, base)
    pointers, rows, moved = transpose(stream, a.shape, source, values.itemsize, route, refuses)
    expected = a.tocsc()
    np.testing.assert_array_equal(pointers, expected.indptr + base)
    np.testing.assert_array_equal(rows, expected.indices + base)
    assert_same_bits(moved, values[np.argsort(a.indices, kind="stable")])


def scrambled(seed, m, n, entries):
    """Unsorted, with duplicates, and with entries in the first and the last column."""
    rng = np.random.default_rng(seed)
    columns = rng.integers(0, n, entries)
    columns[0], columns[-1] = 0, n - 1
    return unsorted(rng, rng.integers(0, m, entries), columns, (m, n))


def banded(m, n, offsets, step=1):
    """Diagonals of an m x n matrix, stretched to its corners, in every `step`th row."""
    rows = np.repeat(np.arange(0, m, step), len(offsets))
    columns = rows * n // m + np.resize(offsets, len(rows))
    inside = (columns >= 0) & (columns < n)
    return from_pairs(np.random.default_rng(11), rows[inside], columns[inside], (m, n))
