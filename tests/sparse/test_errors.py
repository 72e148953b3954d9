import contextlib
import gc
import weakref

import numpy as np
import pytest
import scipy.sparse as sp

import acl_cupy
from acl_cupy._core.interop.host import NumpyContext
from tests.processes import run_python
from tests.sparse.libraries import M, sparse_fixture, stored

library = sparse_fixture()
on_device = sparse_fixture("cupy", "torch-cuda")
ONES = np.ones(3, "f4")
FUNCTIONS = [acl_cupy.transpose, acl_cupy.plan_csr2csc, lambda a: acl_cupy.csrgeam2(a, a)]


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(
    ("a", "message"),
    [
        (stored("csr", (2, 3), [0, 2, 3], [0, 3, 1], ONES), r"a\.\S+\[1\] is 3, but must be at least 0 and below 3"),
        (stored("csc", (2, 3), [0, 2, 1, 3], [0, 1, 1], ONES), r"a\.\S+\[2\] is 1, but pointers must not decrease"),
        (stored("csr", (2, 3), [0, 2, 3], [0, 1, 2**32 + 1], ONES, "i8"), r"a\.\S+\[2\] is 4294967297, but"),
        (stored("coo", (2, 3), [0, -1, 1], [0, 1, 1], ONES), r"a\.\S+\[1\] is -1, but must be at least 0"),
        (stored("coo", (2, 3), [0, 1, 1], [3, 1, 1], ONES), r"a\.\S+\[0\] is 3, but .* at most 2"),
    ],
)
def test_bad_contents_are_named(library, monkeypatch, a, message, function):
    operand = library.put(a)
    if "cuda" in str(getattr(library.arrays(operand)[0], "device", "")).lower():
        monkeypatch.setenv("ACL_CUPY_CHECK", "1")  # a structure from the host is checked without it
    with pytest.raises(ValueError, match=message):
        function(operand)


@pytest.mark.parametrize(
    "a",
    [
        stored("csr", (2, 3), [0, 2, 3], [0, 3, 1], ONES),
        stored("csr", (2, 3), [0, 2, 3], [0, -1, 1], ONES),
        stored("csr", (2, 3), [0, 4, 3], [0, 1, 2], ONES),
        stored("csr", (2, 3), [0, 1, 0], [], ONES[:0]),
        stored("csr", (2, 3), [0, 2, 3], [0, 1, 2**32 + 1], ONES, "i8"),
        stored("csc", (3, 2), [0, 2, 3], [0, 3, 1], ONES),
        stored("coo", (2, 3), [0, 2, 1], [0, 1, 1], ONES),
        stored("coo", (2, 3), [0, 1, 1], [3, 1, 2], ONES),
        stored("coo", (2, 3), [0, 2**32 + 1, 1], [0, 1, 2], ONES, "i8"),
        stored("coo", (2**30, 3), [0, -1, 1], [0, 1, 1], ONES),
    ],
)
def test_a_transpose_that_does_not_wait_keeps_a_bad_operand_bad(on_device, a):
    operand = on_device.put(a)
    if a.format == "coo" and not on_device.allows_duplicates:
        operand._coalesced_(True)  # or else the transpose would wait, to sum duplicates
    once = acl_cupy.csr2csc(operand)
    for result in (once, acl_cupy.transpose(once)):
        with pytest.raises(ValueError, match="is 3, but" if a.format == "csc" else r"\[0\] is -1, but .* A transpose"):
            acl_cupy.tocsc(result)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_shape_past_int32_is_refused(library, function):
    a = stored("csr", (1, 2**32 + 8), [0, 2], [2**32 + 1, 1], ONES[:2], "i8")
    with pytest.raises(ValueError, match=r"a may have at most 2147483647 rows and columns .* \(1, 4294967304\)"):
        function(library.put(a))


@pytest.mark.parametrize(
    ("b", "error", "message"),
    [
        (np.ones((2, 3)), TypeError, "b must be a SciPy, CuPy or PyTorch sparse matrix, but its type is numpy.ndarray"),
        (M.T, ValueError, r"b must have a's shape \(2, 3\), but has shape \(3, 2\)"),
        (sp.coo_array(ONES), ValueError, "b must have 2 dimensions"),
        (stored("csr", (2, 3), [0, 3], [0, 1, 2], ONES), ValueError, r"b.indptr must have shape \(3,\)"),
        (stored("csr", (2, 3), [0, 2, 3], [0, 1], ONES), ValueError, r"b.indices must have shape \(3,\), like b.data"),
        (stored("csr", (2, 3), [0, 2, 3], [0, 1, 2], ONES, "f4"), TypeError, "b.indptr must hold integers"),
        (stored("csr", (2, 3), [0, 2, 3], [0, 1, 2], ONES.astype("O")), TypeError, "b.data must hold .* object"),
    ],
)
def test_bad_operands_are_named(b, error, message):
    with pytest.raises(error, match=message):
        acl_cupy.csrgeam2(M, b)


@pytest.mark.parametrize(
    ("alpha", "error", "message"),
    [
        (np.ones(1), ValueError, r"alpha must be a number or an array of rank 0, but has shape \(1,\)"),
        (np.array("2"), TypeError, "alpha must hold integers, .* <U1"),
        (np.datetime64("2020"), TypeError, "alpha must hold integers, .* datetime64"),
    ],
)
def test_bad_factors_are_named(alpha, error, message):
    with pytest.raises(error, match=message):
        acl_cupy.csrgeam2(M, M, alpha)


def test_a_call_that_runs_out_of_memory_holds_none_until_the_next_collection(monkeypatch, stream):
    contexts = []

    def run_out(stream, *arguments):
        raise MemoryError

    def note(context, spec, empty=NumpyContext.empty):
        contexts.append(weakref.ref(context))
        return empty(context, spec)

    monkeypatch.setattr(NumpyContext, "empty", note)
    monkeypatch.setattr(type(stream), "read", run_out)
    gc.disable()
    try:
        with contextlib.suppress(MemoryError):
            acl_cupy.csrgeam2(M, M)
        assert {context() for context in contexts} == {None}
    finally:
        gc.enable()


@pytest.mark.parametrize("function", [acl_cupy.plan_add, acl_cupy.plan_csr2csc])
def test_a_plan_that_finds_memory_full_raises_its_librarys_error(library, monkeypatch, device, function):
    def run_out(*_):
        raise MemoryError

    monkeypatch.setattr(type(device), "allocate", run_out)
    with pytest.raises(MemoryError) as caught:
        function(library.put(M))
    assert isinstance(caught.value, getattr(library.module, "OutOfMemoryError", MemoryError))


@pytest.mark.parametrize("dtype", ["O", "V17"])
def test_values_that_cannot_move_as_bits(dtype):
    with pytest.raises(TypeError, match=r"a\.data must hold plain values of 1 to 16 bytes"):
        acl_cupy.transpose(stored("csr", M.shape, M.indptr, M.indices, np.zeros(3, dtype)))


def test_tensors_that_are_refused():
    torch = pytest.importorskip("torch")
    dense = torch.ones(2, 3)
    with pytest.raises(TypeError, match="b must be from SciPy like a, but is from PyTorch"):
        acl_cupy.csrgeam2(M, dense.to_sparse_csr())
    with pytest.raises(TypeError, match=r"a must be a sparse tensor, but is torch.strided; .*to_sparse_csr"):
        acl_cupy.transpose(dense)
    with pytest.raises(ValueError, match="a must be sparse in both dimensions"):
        acl_cupy.transpose(dense.to_sparse(1))
    with pytest.raises(TypeError, match=r"can promote, but have torch\.uint16 and torch\.int32"):
        acl_cupy.plan_csrgeam2(M, M)(dense[0].to(torch.uint16), dense[0].int())
    for a in (dense.to_sparse().requires_grad_(), dense.to_sparse_csr().requires_grad_()):
        assert acl_cupy.csrgeam2(a, a).requires_grad
        with torch.no_grad():
            assert acl_cupy.csrgeam2(a, a).values().tolist() == [2] * 6


@pytest.mark.portable
def test_the_first_result_for_pytorch_raises_no_warning():
    pytest.importorskip("torch")
    script = """
import warnings, torch, acl_cupy
a = torch.eye(2).to_sparse()
warnings.simplefilter("error")
print(acl_cupy.transpose(a).values().tolist(), acl_cupy.csr2csc(a).values().tolist())
"""
    assert run_python(script).stdout == "[1.0, 1.0] [1.0, 1.0]\n"
