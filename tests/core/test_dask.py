import numpy as np
import pytest
import scipy.sparse as sp

import acl_cupy
from tests.memory import assert_same_bits
from tests.processes import run_python

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")

ROWS, COLUMNS = (7, 0, 20, 13, 5), 31


@pytest.fixture(params=["scipy", pytest.param("cupy", marks=pytest.mark.cuda)])
def put(request):
    """Moves a SciPy CSR matrix or a NumPy array to the library under test."""
    return {"scipy": lambda host: host, "cupy": to_cupy}[request.param]


def to_cupy(host):
    import cupy
    import cupyx.scipy.sparse

    if not sp.issparse(host):
        return cupy.asarray(host)
    arrays = map(cupy.asarray, (host.data, host.indices, host.indptr))
    return cupyx.scipy.sparse.csr_array._from_parts(*arrays, host.shape)  # the constructor refuses integers


def to_host(block):
    if sp.issparse(block):
        return block
    arrays = block.data.get(), block.indices.get(), block.indptr.get()
    return getattr(sp, f"{block.format}_array")(arrays, shape=block.shape)


def counts(seed, dtype=np.int32):
    """Rows that are unsorted and have duplicates."""
    rng = np.random.default_rng(seed)
    pointers = np.append(0, rng.integers(0, 9, sum(ROWS)).cumsum()).astype("i4")
    values, indices = rng.integers(1, 9, pointers[-1]).astype(dtype), rng.integers(0, COLUMNS, pointers[-1], np.int32)
    return sp.csr_array((values, indices, pointers), shape=(sum(ROWS), COLUMNS))


def lazy(blocks, meta, chunks):
    """`blocks` maps each place to its block."""
    name = f"given-{dask.base.tokenize(id(blocks), np.random.random())}"
    array = da.Array({(name, *place): block for place, block in blocks.items()}, name, chunks, dtype=meta.dtype)
    array._meta = meta
    return array


def row_blocks(matrix, put=lambda host: host, rows=ROWS):
    starts = np.cumsum((0, *rows))
    blocks = {(i, 0): put(matrix[starts[i] : starts[i + 1]]) for i in range(len(rows))}
    return lazy(blocks, put(sp.csr_array((0, 0), dtype=matrix.dtype)), (rows, matrix.shape[1:]))


def blocks_of(array):
    """Each block on the host, checked against what the array promises of it."""
    blocks = dask.compute(*array.to_delayed().ravel())
    for block, place in zip(blocks, np.ndindex(array.numblocks), strict=True):
        assert (type(block), block.dtype) == (type(array._meta), array.dtype)
        assert block.shape == tuple(sizes[index] for sizes, index in zip(array.chunks, place, strict=True))
    return [to_host(block) for block in blocks]


def assert_same_arrays(actual, expected):
    assert (actual.format, actual.shape) == (expected.format, expected.shape)
    assert (actual.indptr.tolist(), actual.indices.tolist()) == (expected.indptr.tolist(), expected.indices.tolist())
    assert_same_bits(actual.data, expected.data)


def canonical(matrix):
    return matrix.tocoo().tocsr()


def test_sums_work_block_by_block(put):
    a, b = counts(0), counts(1)
    total = acl_cupy.add(row_blocks(a, put), row_blocks(b, put), row_blocks(a, put), factors=(1, 2, 3))
    assert_same_arrays(sp.vstack(blocks_of(total)), canonical(4 * a + 2 * b))
    pair = acl_cupy.csrgeam2(row_blocks(a, put), row_blocks(b, put), beta=0.5)
    assert_same_arrays(sp.vstack(blocks_of(pair)), canonical(a + 0.5 * b))
    assert_same_arrays(sp.vstack(blocks_of(acl_cupy.tocsr(row_blocks(a, put)))), canonical(a))


def test_a_transpose_flips_the_blocks_and_their_places(put):
    transposed = acl_cupy.transpose(row_blocks(counts(0), put))
    assert transposed.chunks == ((COLUMNS,), ROWS)
    assert_same_bits(np.hstack([block.toarray() for block in blocks_of(transposed)]), counts(0).toarray().T)


@pytest.mark.parametrize(("fan", "width"), [(32, None), (32, 100), (2, 4), (3, 1)])
@pytest.mark.parametrize("function", [acl_cupy.csr2csc, acl_cupy.tocsc])
def test_row_blocks_become_column_blocks(put, monkeypatch, function, fan, width):
    monkeypatch.setattr("acl_cupy._sparse.dask.FAN", fan)
    a = counts(0, np.uint16)
    result = function(row_blocks(a, put), columns_per_block=width)
    assert result.chunksize == (sum(ROWS), min(width or 7, COLUMNS))
    assert max(len(task.dependencies) for task in result.dask.layers[result.name].values()) <= fan
    expected = (canonical(a) if function is acl_cupy.tocsc else a).tocsc()
    assert_same_arrays(sp.hstack(blocks_of(result), format="csc"), expected)


@pytest.mark.parametrize("wide", [(), (2,), (0, 1, 2)])
def test_one_block_with_wide_indices_makes_the_column_blocks_wide(wide):
    a = canonical(counts(0))
    blocks = {(row, 0): a[15 * row : 15 * row + 15] for row in range(3)}
    for row in wide:
        block = blocks[row, 0]
        block.indptr, block.indices = block.indptr.astype("i8"), block.indices.astype("i8")
    rows = lazy(blocks, sp.csr_array((0, 0), dtype=a.dtype), ((15, 15, 15), (COLUMNS,)))
    columns = blocks_of(acl_cupy.tocsc(rows))
    assert {each.itemsize for block in columns for each in (block.indptr, block.indices)} == {8 if wide else 4}
    assert_same_arrays(sp.hstack(columns, format="csc"), a.tocsc())


def test_blocks_that_hold_parts_of_rows_keep_their_column_bounds():
    a = canonical(counts(0))
    result = acl_cupy.tocsc(da.from_array(a, chunks=(20, 12), asarray=False), columns_per_block=5)
    assert result.chunks[1] == (5, 5, 2, 5, 5, 2, 5, 2)
    assert_same_arrays(result.compute().tocsc(), a.tocsc())


@pytest.mark.parametrize(("fan", "height"), [(32, 100), (2, 4)])
def test_column_blocks_become_row_blocks(put, monkeypatch, fan, height):
    monkeypatch.setattr("acl_cupy._sparse.dask.FAN", fan)
    a = counts(0, np.uint16)
    result = acl_cupy.tocsr(acl_cupy.csr2csc(row_blocks(a, put)), rows_per_block=height)
    assert result.chunksize == (min(height, sum(ROWS)), COLUMNS)
    assert max(len(task.dependencies) for task in result.dask.layers[result.name].values()) <= fan
    assert_same_arrays(sp.vstack(blocks_of(result), format="csr"), canonical(a))


def test_blocks_of_whole_rows_keep_the_operands_row_bounds():
    a = canonical(counts(0))
    result = acl_cupy.tocsr(da.from_array(a, chunks=(20, 12), asarray=False), rows_per_block=15)
    assert result.chunks == ((15, 5, 15, 5, 5), (COLUMNS,))
    assert_same_arrays(sp.vstack(blocks_of(result), format="csr"), a)


def test_a_graph_is_symmetrised_through_column_blocks():
    a = canonical(counts(0))[:COLUMNS]
    rows = row_blocks(a, rows=(10, 10, 10, 1))
    mirrored = acl_cupy.transpose(acl_cupy.tocsc(rows, columns_per_block=10))
    assert_same_arrays(acl_cupy.add(rows, mirrored).compute().tocsr(), a + a.T)


@pytest.mark.parametrize("function", [acl_cupy.dot, acl_cupy.vdot])
def test_dots_keep_64_bits_between_blocks_that_do_not_line_up(put, function):
    x, y = np.complex64([2**30, 1j, 3, -(2**30), 5]), np.complex64([1, 1j, 1, 1, 1])
    result = function(da.from_array(put(x), 2, asarray=False), da.from_array(put(y), 3, asarray=False))
    assert (result.shape, result.dtype, type(result._meta)) == ((), np.complex64, type(put(x)))
    assert (result.compute().dtype, result.compute()) == (np.complex64, 9 if function is acl_cupy.vdot else 7)


def test_dots_of_integers_and_of_matrices():
    x = da.from_array(np.array([2**53, 1, 1]), 1)
    assert acl_cupy.dot(x, da.ones(3, dtype=int), dtype=np.int64).compute() == 2**53 + 2
    assert (
        acl_cupy.vdot(da.from_array(np.array([[1, 2], [3, 4]]), 1), da.from_array(10 ** np.arange(4))).compute() == 4321
    )


def test_dots_of_booleans_and_of_nothing():
    flags = da.from_array(np.array([False, True, True]), chunks=1)
    assert acl_cupy.dot(flags, flags, dtype=bool).compute() is np.True_
    assert acl_cupy.dot(da.ones(0, chunks=((0, 0),)), da.ones(0)).compute() == 0
    assert acl_cupy.vdot(da.ones((0, 3), chunks=2), da.ones((2, 0), chunks=1)).compute() == 0


def test_nothing_is_read_until_it_is_asked_for():
    def fail(_):
        raise OSError("read")

    a = row_blocks(counts(0)).map_blocks(fail, meta=sp.csr_array((0, 0), dtype=np.int32))
    result = acl_cupy.tocsc(acl_cupy.add(a, a))
    with pytest.raises(OSError, match="read"):
        result.compute()


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (lambda block: block[:, :5], ValueError, r"a must have shape \(20, 31\), as its chunks say"),
        (lambda block: block.astype("f4"), TypeError, "a must hold int32, as its meta says"),
        (lambda block: block.toarray(), TypeError, "sparse matrix"),
        (lambda block: block.indices.fill(99) or block, ValueError, r"a.indices\[0\] is 99"),
    ],
)
@pytest.mark.parametrize("function", [acl_cupy.transpose, acl_cupy.csr2csc])
def test_a_bad_block_is_named(function, damage, error, message):
    whole = row_blocks(counts(0))
    a = whole.map_blocks(lambda block, block_id: damage(block) if block_id == (2, 0) else block, meta=whole._meta)
    with pytest.raises(error, match=rf"in block \(2, 0\): .*{message}"):
        function(a).compute()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: acl_cupy.csrgeam2(a, row_blocks(counts(1), rows=(40, 5))), ValueError, "b must have a's blocks"),
        (lambda a: acl_cupy.csrgeam2(a, acl_cupy.transpose(a)), ValueError, "b must have a's shape"),
        (lambda a: acl_cupy.csrgeam2(a, counts(1)), TypeError, "b must be a Dask array"),
        (lambda a: acl_cupy.csrgeam2(a, a, alpha="2"), TypeError, "alpha must be a number"),
        (lambda a: acl_cupy.transpose(da.ones((3, 3))), TypeError, "a must have SciPy or CuPy sparse blocks"),
        (lambda a: acl_cupy.tocsc(a, columns_per_block=0), ValueError, "columns_per_block must be at least 1"),
        (lambda a: acl_cupy.tocsr(a, rows_per_block=0), ValueError, "rows_per_block must be at least 1"),
        (lambda a: acl_cupy.tocsr(counts(0), rows_per_block=2), TypeError, "rows_per_block must be None"),
        (lambda a: acl_cupy.tocsc(a, columns_per_block=2.0), TypeError, "columns_per_block must be an integer"),
        (lambda a: acl_cupy.tocsc(counts(0), columns_per_block=2), TypeError, "columns_per_block must be None"),
        (lambda a: acl_cupy.dot(da.ones(3), da.ones(4)), ValueError, "vectors of one length"),
        (lambda a: acl_cupy.dot(da.ones(3), np.ones(3)), TypeError, "y must be a Dask array"),
        (lambda a: acl_cupy.dot(da.ones(3), da.ones(3), out=np.ones(())), TypeError, "out must be None"),
        (lambda a: acl_cupy.dot(da.ones(3)[da.ones(3) > 0], da.ones(3)), ValueError, "compute_chunk_sizes"),
    ],
)
def test_bad_operands_are_refused_at_once(call, error, message):
    with pytest.raises(error, match=message):
        call(row_blocks(counts(0)))


def send_cupy_arrays_as_pickles():
    """Dask's own way to send them needs RMM or Numba, which the tests do without."""
    dask_serialize = pytest.importorskip("distributed.protocol").dask_serialize
    for package in ("cupy", "cupyx"):
        dask_serialize._lazy.pop(package, None)


def test_two_worker_processes(put):
    distributed = pytest.importorskip("distributed")
    a, options = counts(0), {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    rows, vector = row_blocks(a, put), da.from_array(put(np.arange(9.0)), 2, asarray=False)
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        client.run(send_cupy_arrays_as_pickles)
        blocks = blocks_of(acl_cupy.tocsc(acl_cupy.add(rows, rows), columns_per_block=8))
        assert acl_cupy.dot(vector, vector).compute() == 204
    assert_same_arrays(sp.hstack(blocks, format="csc"), canonical(2 * a).tocsc())


def test_the_example_totals_each_gene():
    from examples import column_blocks

    expected = sum(column_blocks.read_cells(number, 10, 200, 20).sum(axis=0) for number in range(3))
    assert_same_bits(column_blocks.gene_totals(column_blocks.count_matrix(3, 10, 200, 20)), expected)


@pytest.mark.portable
def test_dask_is_imported_only_for_its_arrays():
    run_python("import sys, numpy, acl_cupy; acl_cupy.dot(*numpy.ones((2, 3))); assert 'dask' not in sys.modules")


@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_a_bad_index_in_a_block_is_refused(put, layout):
    block = put(sp.eye_array(3, dtype="f4", format="csr"))
    block = block.T if layout == "csc" else block
    block.indices[1] = 3
    lazily = acl_cupy.csr2csc(lazy({(0, 0): block}, put(sp.csr_array((0, 0), dtype="f4")), ((3,), (3,))))
    with pytest.raises(ValueError, match=r"a\.indices\[1\] is 3"):
        blocks_of(lazily)
