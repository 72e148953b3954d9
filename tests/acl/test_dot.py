import numpy as np
import pytest

from acl_cupy import acl

from .operators import Dot
from .session import is_junk, ok, read, refused

INVALID = acl.ACLBLAS_STATUS_INVALID_VALUE


def sdot(session, n, x, incx, y, incy):
    result = session.junk(4)
    ok(acl.aclblasSdot(session.blas(), n, x, incx, y, incy, result))
    return read(result, (), "f4")


def test_zero_mean_data_and_repeatable_bits(session):
    dot = Dot(session).run()
    dot.verify()
    first = read(dot.out, 5, "u4")
    assert read(dot.run().out, 5, "u4").tolist() == first.tolist()


def test_the_accumulator_does_not_saturate(session):
    x = session.upload([4096] + [1] * 4096, "f4")
    assert sdot(session, 4097, x, 1, x, 1) == 16781312


@pytest.mark.parametrize(
    ("n", "incx", "incy", "expected"),
    [(3, -1, 1, 123), (3, 1, -1, 123), (3, -1, -1, 321), (2, -2, 1, 13), (1, -(2**63), 2**63 - 1, 1)],
)
def test_a_negative_increment_starts_at_the_far_end(session, n, incx, incy, expected):
    assert sdot(session, n, session.upload([1, 2, 3], "f4"), incx, session.upload([1, 10, 100], "f4"), incy) == expected


def test_strided_and_misaligned_views(session):
    a = session.upload(range(12), "f4")
    assert (sdot(session, 6, a, 2, a, 2), sdot(session, 4, a + 4, 1, a + 4, 1)) == (220, 30)


@pytest.mark.parametrize("n", [0, -1, -(2**63)])
def test_no_elements_give_zero(session, n):
    assert sdot(session, n, None, 1, None, -3) == 0
    for call in (acl.aclblasCdotu, acl.aclblasCdotc):
        ok(call(None, None, result := session.junk(8), n, None))
        assert read(result, 2, "f4").tolist() == [0, 0]
    refused(acl.aclblasSdot(session.blas(), n, None, 0, None, 1, result), INVALID, "incx must not be 0")


def test_the_result_may_lie_between_the_elements_of_an_operand(session):
    a, handle = session.upload(range(6), "f4"), session.blas()
    refused(acl.aclblasSdot(handle, 3, a, -2, a, 2, a + 8), INVALID, "result must not overlap x")
    ok(acl.aclblasSdot(handle, 3, a, -2, a, 2, a + 4))
    assert read(a, 6, "f4").tolist() == [0, 4, 2, 3, 4, 5]


def test_complex_operands_need_only_the_alignment_of_a_float(session):
    x, y, out = session.upload([0, 1, 2, 3, -1], "f4"), session.upload([0, 2, 1, 1], "f4"), session.junk(12)
    ok(acl.aclblasCdotc(x + 4, y, out + 4, 2, None))
    assert read(out + 4, (), "c8") == 6 + 6j


@pytest.mark.parametrize(("size", "is_used"), [(1 << 16, True), (8, False)])
def test_the_callers_workspace_is_used_if_it_is_large_enough(session, size, is_used):
    dot, workspace = Dot(session), session.junk(size + 4) + 4
    ok(acl.aclblasSetWorkspace(dot.handle, workspace, size))
    dot.run().verify()
    assert is_junk(workspace, size) != is_used


def test_a_numpy_array_is_not_device_memory(session):
    x = session.upload([3], "f4")
    refused(acl.aclblasSdot(session.blas(), 1, x, 1, np.ones(1, "f4"), 1, x), INVALID, "y must be device", "ndarray")
    assert sdot(session, 1, x, 1, x, 1) == 9
