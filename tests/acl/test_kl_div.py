import ctypes
import itertools

import ml_dtypes
import numpy as np
import pytest

from acl_cupy import acl
from acl_cupy._core.overlap import overlap, overlaps_itself
from acl_cupy._core.specs import array_at
from tests.properties import for_all

from .operators import BATCHMEAN, MEAN, NONE, SUM, Kl, kl_reference, plan_kl
from .session import DATA_TYPES, is_junk, ok, read, refused, view

INVALID = acl.ACLNN_ERR_PARAM_INVALID
BF16 = ml_dtypes.bfloat16


def run(session, x, t, reduction, out, log_target=False):
    size, executor = plan_kl(x, t, reduction, out, log_target)
    ok(acl.aclnnKlDiv(session.junk(size) if size else None, size, executor, session.stream))


def kl_div(session, x, t, reduction, log_target=False, dtype="f4", reduced_shape=(1,)):
    shape = reduced_shape if reduction else np.broadcast_shapes(x.shape, t.shape)
    data = session.junk(int(np.prod(shape)) * np.dtype(dtype).itemsize)
    out = view(data, shape, DATA_TYPES[np.dtype(dtype)])
    run(session, session.tensor(x), session.tensor(t), reduction, out, log_target)
    return read(data, shape, dtype).astype("f8")


def operands(x_shape, t_shape, x_type="f4", t_type="f4"):
    rng = np.random.default_rng(0)
    return rng.uniform(-9, -5, x_shape).astype(x_type), rng.uniform(0.05, 1, t_shape).astype(t_type)


@pytest.mark.parametrize("reduction", [NONE, MEAN, SUM, BATCHMEAN])
@pytest.mark.parametrize("log_target", [False, True])
def test_reductions(session, reduction, log_target):
    x, t = operands((4, 2), (4, 2))
    expected = kl_reference(x, t, reduction, log_target)
    np.testing.assert_allclose(kl_div(session, x, t, reduction, log_target), expected, rtol=1e-5)


@pytest.mark.parametrize("shapes", [((), ()), ((1, 4), (3, 4)), ((4,), (3, 4)), ((2, 1) * 4, (1, 2) * 4)])
def test_batchmean_divides_by_selfs_first_size_before_broadcasting(session, shapes):
    x, t = operands(*shapes)
    result = kl_div(session, x, t, BATCHMEAN, reduced_shape=(1,) * x.ndim)
    np.testing.assert_allclose(result, kl_reference(x, t, BATCHMEAN), rtol=1e-5)


@pytest.mark.parametrize("types", [("f2", BF16, "f4"), ("f4", "f2", BF16)])
def test_mixed_types(session, types):
    x, t = operands((4, 2), (4, 2), *types[:2])
    tolerance = max(float(ml_dtypes.finfo(types[2]).eps), 1e-5)
    np.testing.assert_allclose(kl_div(session, x, t, NONE, dtype=types[2]), kl_reference(x, t, NONE), rtol=tolerance)


def test_a_target_that_is_not_positive_gives_nan_but_a_subnormal_does_not(session):
    result = kl_div(session, np.array([-1, -1, -1, -100], "f4"), np.array([-0.25, 0, 0.5, 1e-40], "f4"), NONE)
    np.testing.assert_allclose(result, [np.nan, np.nan, 0.153426, 7.8966e-40], rtol=1e-4)


def test_a_half_precision_sum_is_divided_before_it_is_rounded(session):
    ones = np.ones((512, 512), "f2")
    assert kl_div(session, -ones, ones, BATCHMEAN, dtype="f2") == 512


def test_empty_input(session):
    x, t = operands((3, 0), (1,))
    results = [kl_div(session, x, t, reduction).tolist() for reduction in (NONE, MEAN, SUM, BATCHMEAN)]
    np.testing.assert_equal(results, [[[], [], []], [np.nan], [0], [0]])
    run(session, view(None, (0,)), view(None, (0,)), NONE, view(None, (0,)))


def test_strides_and_offsets_of_three_views_that_interleave(session):
    host = np.random.default_rng(0).uniform(0.1, 1, (2, 4, 3)).astype("f4")
    data = session.upload(host)
    x = view(data, (4, 2), strides=(3, 12), storage=(24,))
    t = view(data, (4, 2), strides=(-3, 12), offset=10, storage=host.shape)
    run(session, x, t, NONE, view(data, (4, 2), strides=(3, 12), offset=2))
    host[..., 2] = kl_reference(host[..., 0], host[:, ::-1, 1], NONE)
    np.testing.assert_allclose(read(data, host.shape, "f4"), host, atol=1e-6)


@pytest.mark.parametrize(
    ("reduction", "shape"), [(NONE, (2,)), (NONE, (1, 2, 2)), (NONE, (1,)), (SUM, (2, 2)), (1, (0,))]
)
def test_out_must_have_the_shape_of_the_result(session, reduction, shape):
    x, out = view(session.junk(16), (2, 2)), view(session.junk(16), shape)
    refused(acl.aclnnKlDivGetWorkspaceSize(x, x, reduction, False, out, acl.Ref(), acl.Ref()), INVALID, "out must have")


def test_dimensions_may_be_any_sequence(session):
    data = session.junk(16)
    for dims in ([2, 2, 9], np.array([2, 2]), (ctypes.c_int64 * 2)(2, 2)):
        assert acl.aclCreateTensor(dims, 2, acl.ACL_FLOAT, None, 0, acl.ACL_FORMAT_ND, dims, 2, data) is not None
    assert acl.aclCreateTensor(None, 0, acl.ACL_FLOAT, None, 3, acl.ACL_FORMAT_ND, None, 0, data) is not None
    assert acl.aclCreateTensor(None, 0, acl.ACL_FLOAT, None, 4, acl.ACL_FORMAT_ND, None, 0, data) is None


def test_the_workspace_may_have_any_alignment(session):
    kl = Kl(session)
    size = kl.plan()[0]
    kl.workspace = session.junk(size + 3 + 64) + 3
    kl.run().verify()
    assert is_junk(kl.workspace + size, 64)


def test_an_executor_runs_once(session):
    kl = Kl(session)
    size, executor = kl.plan()
    refused(acl.aclnnKlDiv(kl.data[1], size, executor, None), INVALID, "workspace must not overlap target")
    ok(acl.aclnnKlDiv(kl.workspace, size, executor, None))
    refused(acl.aclnnKlDiv(kl.workspace, size, executor, None), INVALID, "executor", "already run")
    kl.verify()


@pytest.mark.parametrize(("index", "name"), list(enumerate(["self", "target", "out"])))
def test_an_executor_needs_its_tensors_and_their_data(session, index, name):
    kl = Kl(session, (2, 2))
    executor = kl.plan()[1]
    ok(acl.aclrtFree(kl.data[index]))
    refused(acl.aclnnKlDiv(None, 0, executor, None), INVALID, f"{name} must", "freed")
    ok(acl.aclDestroyTensor(kl.tensors[index]))
    refused(acl.aclnnKlDiv(None, 0, executor, None), INVALID, f"{name} has been destroyed")
    assert name == "out" or is_junk(kl.data[2], 4)


def test_a_null_ctypes_pointer_is_null(session):
    data, dims, null = session.junk(16), (ctypes.c_int64 * 2)(2, 2), ctypes.POINTER(ctypes.c_int64)()

    def create(viewDims, strides, storageDims):
        return acl.aclCreateTensor(viewDims, 2, acl.ACL_FLOAT, strides, 0, acl.ACL_FORMAT_ND, storageDims, 2, data)

    for strides in [*[(1, 2)] * 50, null]:
        assert create(dims, strides, dims) is not None
    assert create(null, None, dims) is create(dims, None, null) is None
    assert "storageDims must not be null" in acl.aclGetRecentErrMsg()
    status = acl.aclrtMemcpy(data, 8, null, 8, acl.ACL_MEMCPY_HOST_TO_DEVICE)
    refused(status, acl.ACL_ERROR_INVALID_PARAM, "src must not be null")
    refused(acl.aclblasCdotu(null, data, data, 1, null), acl.ACLBLAS_STATUS_INVALID_VALUE, "x must not be null")


def views(st):
    axes = st.lists(st.tuples(st.integers(0, 4), st.integers(-7, 7)), max_size=3)
    return st.builds(
        lambda a, offset, size: array_at(
            offset * size, np.dtype(f"f{size}"), *(zip(*a, strict=True) if a else ((), ()))
        ),
        axes,
        st.integers(0, 9),
        st.sampled_from([2, 4]),
    )


@pytest.mark.portable
@for_all(lambda st: (views(st), views(st)), examples=150)
def test_overlap_is_exact(first, second):
    def touched(v):
        elements = [int(np.dot(index, v.strides)) for index in itertools.product(*map(range, v.shape))]
        return [v.address + e * v.dtype.itemsize + byte for e in elements for byte in range(v.dtype.itemsize)]

    assert overlap(first, second) == bool(set(touched(first)) & set(touched(second)))
    assert overlaps_itself(first.spec) == (len(set(touched(first))) < len(touched(first)))
