"""Runs a transpose by a given route, and checks it against SciPy."""

import dataclasses

import numpy as np

from acl_cupy._core.sizes import INT32_MAX
from acl_cupy._sparse.kernels import csr2csc, csr2csc_atomic, csr2csc_one_pass, csr2csc_tiled
from acl_cupy._sparse.kernels.csr import INT64, OffsetTuning, offset_dtype
from acl_cupy._sparse.kernels.transposition import TransposeTuning, Transposition
from tests.cards import card
from tests.memory import assert_same_bits, junk
from tests.sparse.kernels.sparse import DeviceCsr
from tests.sparse.patterns import from_pairs, unsorted

SORT = TransposeTuning(one_launch_entries=0, tiled_entries=0, one_pass_entries=INT32_MAX)
ROUTES = {
    "sort": (SORT,),
    "wide sort": (SORT, OffsetTuning(narrow_entries=-1)),
    "small": (TransposeTuning(one_launch_entries=INT32_MAX, one_launch_reads=INT32_MAX),),
    "tiled": (dataclasses.replace(SORT, tiled_entries=INT32_MAX, tiled_columns=INT32_MAX),),
    "one pass": (dataclasses.replace(SORT, one_pass_entries=0),),
    "alg1": (),
}


def program_of(route, t, multiprocessors=None):
    """It asserts that the route's tuning took effect."""
    imposed = card(multiprocessors, *ROUTES[route])
    program = csr2csc.program(imposed, t)
    assert (offset_dtype(imposed, t.entries) == INT64) == (route == "wide sort")
    assert (csr2csc.SMALL[()] in program.kernels) == (route == "small")
    assert (csr2csc_one_pass.PROBE[()] in program.kernels) == (route == "one pass")
    assert any(csr2csc_tiled.SORT_TILES.name in each.expression for each in program.kernels) == (route == "tiled")
    return program


def run(stream, program, *arrays):
    """Gives the workspace's first word, having checked its guards."""
    workspace = junk(stream, program.workspace_bytes, "u1")
    program.run(stream, *arrays, workspace.address)
    return workspace.get()[:4].view("u4")


def transpose(stream, shape, source, value_bytes=4, route="sort", refuses=None, **layout):
    """`refuses` is the verdict that the one-pass route must come to."""
    entries, columns, base = source.csr.entries, shape[1], source.csr.base
    t = Transposition(*shape, entries, value_bytes, value_bytes, base=base, out_base=base, marks_faults=True, **layout)
    out = junk(stream, columns + 1, "i4"), junk(stream, entries, "i4"), junk(stream, entries, source.values.dtype)
    arrays = source.csr.pointers, source.csr.indices, source.values.address, *(array.address for array in out)
    if route == "alg1":
        stripes = csr2csc_atomic.stripe_count(entries, stream.card.multiprocessors)
        workspace = junk(stream, csr2csc_atomic.workspace_bytes(columns, stripes), "u1", misalign=4)
        csr2csc_atomic.program(stream.card, t, stripes).run(stream, *arrays, workspace.address, 0)
        workspace.get()
    else:
        verdict = run(stream, program_of(route, t, stream.card.multiprocessors), *arrays)
        assert refuses is None or verdict.item() == refuses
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
