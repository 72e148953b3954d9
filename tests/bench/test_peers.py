"""The peers' code, as far as it can run without a GPU."""

import contextlib
import importlib.util
from functools import partial

import numpy as np
import pytest

import acl_cupy
from bench.cases import assembly, basis, distillation, dots, edges, kl, matrices, sparse, vendor
from bench.cases.expected import Expected
from bench.method.buffers import Compressed
from bench.method.measuring import measure
from tests.processes import run_python

from . import stand_ins


@pytest.fixture
def stand_in(machine, monkeypatch):
    def install(name, kind):
        libraries = pytest.importorskip("cupy_backends.cuda.libs")
        try:
            calls = kind(getattr(libraries, name), machine.stream)
            if name == "cusparse":  # from CuPy 14.3 on, loading it takes a driver
                calls.real.destroyMatDescr(calls.real.createMatDescr())
        except Exception as error:
            pytest.skip(f"needs the {name} library: {error}")
        monkeypatch.setattr(vendor, "library", lambda *_: vendor.Library(calls, 0))
        monkeypatch.setattr(machine, "require_cuda", importlib.import_module)
        return calls

    return install


def measured(machine, operator, level, contender):
    case = next(case for case in operator.cases() if case.level == level)
    case.contenders = {contender: case.contenders[contender]}
    row = measure(machine, case, "", samples=1)[0]
    assert (row.status, row.note) == ("ok", "")
    return row


def lopsided(seed):
    return matrices.generate("uniform", 1000, seed)[:40]


@pytest.mark.parametrize(
    ("level", "peer"), [("buffers", "cuSPARSE"), ("plan", "cuSPARSE"), ("buffers", "cuSPARSE SpGEAM")]
)
def test_cusparse_sums(machine, stand_in, level, peer):
    calls = stand_in("cusparse", stand_ins.Sparse)
    if "SpGEAM" in peer and not hasattr(calls.real, "spGEAM"):
        pytest.skip("needs CuPy 14.2")
    row = measured(machine, sparse.Sum(machine, lopsided(1), lopsided(2), 2, -0.5), level, peer)
    assert row.error < 1e-6
    assert row.workspace_bytes == stand_ins.WORKSPACE_BYTES
    assert not calls.descriptors


def test_cusparse_sums_in_device_pointer_mode(machine, stand_in):
    stand_in("cusparse", stand_ins.Sparse).on_device = True
    total = sparse.Sum(machine, lopsided(1), lopsided(2), 2, -0.5)
    result = Compressed.with_room_for(machine, total.expected.matrix)
    total.cusparse(vendor.csrgeam2, result, captured=True).run()
    assert total.expected.error(result) == 0


@pytest.mark.parametrize(
    ("name", "function"),
    [("cusparse", function) for function in ("xcsrgeam2Nnz", "scsrgeam2", "csr2cscEx2")]
    + [("cublas", function) for function in (*dots.KINDS, "setWorkspace")],
)
def test_what_a_capture_calls_is_in_nvidias_library(stand_in, name, function):
    stand_in(name, stand_ins.Blas)
    with pytest.raises(RuntimeError, match=f"(?i){name}{function}(_v2)? returned status [1-9]"):
        getattr(vendor._Unwrapped(name), function)(*[0] * 20)  # a null handle stops the call


def test_cusparse_sums_three_terms(machine, stand_in):
    stand_in("cusparse", stand_ins.Sparse)
    assert measured(machine, assembly.ThreeTerms(machine, *map(lopsided, range(3))), "plan", "cuSPARSE").error == 0


def test_cusparse_transpose(machine, stand_in):
    stand_in("cusparse", stand_ins.Sparse)
    assert measured(machine, sparse.Transpose(machine, lopsided(1)), "buffers", "cuSPARSE").error == 0


@pytest.mark.parametrize("name", dots.KINDS)
def test_cublas(machine, stand_in, name):
    stand_in("cublas", stand_ins.Blas)
    assert measured(machine, dots.Dot(machine, name, 4096), "buffers", "cuBLAS").error < 1e-4


@pytest.mark.cuda
@pytest.mark.parametrize("operands", [1, 2])
def test_cupyx_whole_calls(machine, stand_in, monkeypatch, operands):
    monkeypatch.setattr("cupyx.cusparse._cusparse", stand_in("cusparse", stand_ins.Sparse))
    monkeypatch.setattr("cupy.cuda.device.get_cusparse_handle", lambda: 0)
    operator = (sparse.Transpose, sparse.Sum)[operands - 1](machine, *map(lopsided, range(operands)))
    assert measured(machine, operator, "call", "cuSPARSE").workspace_bytes >= stand_ins.WORKSPACE_BYTES


@pytest.mark.cuda
@pytest.mark.parametrize("name", dots.KINDS)
def test_cupy_cublas_whole_calls(machine, stand_in, monkeypatch, name):
    calls = stand_in("cublas", stand_ins.Blas)
    monkeypatch.setattr("cupy.cublas.cublas", calls)
    monkeypatch.setattr("cupy.cuda.device.get_cublas_handle", lambda: 0)
    assert measured(machine, dots.Dot(machine, name, 4096), "call", "cuBLAS").error < 1e-4


@pytest.mark.cuda
@pytest.mark.parametrize("layout", basis.LAYOUTS)
def test_cupy_gemv(machine, stand_in, monkeypatch, layout):
    monkeypatch.setattr("cupy.cublas.cublas", stand_in("cublas", stand_ins.Blas))
    monkeypatch.setattr("cupy.cuda.device.get_cublas_handle", lambda: 0)
    assert measured(machine, basis.Basis(machine, layout, 4096), "call", "cuBLAS").error < 1e-5


@pytest.mark.portable
@pytest.mark.parametrize("store", [edges.sorted_coo, edges.shuffled_coo, edges.unsorted_csr])
def test_an_operand_is_as_disordered_as_its_name_says_at_every_call(machine, store):
    stored, canonical = operand = store(lopsided(1), 1)
    np.testing.assert_array_equal(stored.toarray(), canonical.toarray())
    assert stored.nnz - canonical.nnz == (canonical.nnz // 8 if store is edges.shuffled_coo else 0)

    def sorting(a):
        """Rebinds the flag, as CuPy's `+` does."""
        was_canonical, a.has_canonical_format = a.has_canonical_format, True
        return was_canonical

    job = edges.Sum(machine, [operand, operand]).on_matrices(lambda a, _: sorting(a), None)
    assert [job.run(), job.run()] == [store is edges.sorted_coo] * 2


@pytest.mark.cuda
@pytest.mark.parametrize("input", edges.INPUTS, ids=lambda input: f"{input.operator} {input.name}")
def test_cupys_edge_lists(machine, stand_in, monkeypatch, input):
    """NumPy stands in for Thrust's sort, and the patch for cuSPARSE's sum."""
    stand_in("cusparse", stand_ins.Sparse)
    monkeypatch.setattr("cupy.lexsort", lambda keys: machine.arrays.asarray(np.lexsort(keys.get())))
    job = next(input.cases(machine, 1000)).contenders["CuPy"]()
    with acl_cupy.patch_cupy() if input.operator == "add" else contextlib.nullcontext():
        assert [job.error(job.run()), job.error(job.run())] == [0, 0]


@pytest.mark.parametrize("wrong", range(3), ids=["row", "column", "value"])
def test_one_wrong_element_of_an_edge_list_is_seen(machine, wrong):
    expected, coo = Expected(machine, lopsided(1)), lopsided(1).tocoo()
    rows, columns, values = parts = [machine.arrays.asarray(part) for part in (coo.row, coo.col, coo.data)]
    assert expected.edges_error(((rows, columns), values)) == 0
    parts[wrong][7] += 1
    assert expected.edges_error(((rows, columns), values)) > 0.4


@pytest.fixture
def torch(machine, monkeypatch):
    """PyTorch on the processor, standing in for its CUDA build."""
    module = pytest.importorskip("torch")
    monkeypatch.setattr(machine, "is_cuda", False)
    monkeypatch.setattr(machine, "torch_device", "cpu")
    return module


@pytest.mark.portable
@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("peer", ["PyTorch", edges.GEOMETRIC])
@pytest.mark.parametrize("input", edges.INPUTS, ids=lambda input: f"{input.operator} {input.name}")
def test_pytorchs_edge_lists(machine, monkeypatch, input, peer):
    if peer == edges.GEOMETRIC:
        pytest.importorskip("torch_geometric")
    monkeypatch.setattr(machine, "arrays", np)
    _, on_tensors = input.cases(machine, 1000)
    job = on_tensors.contenders[peer]()
    assert job.error(job.run()) == 0


@pytest.mark.portable
@pytest.mark.parametrize(("name", "is_half_masked"), [*((name, False) for name in kl.LOSSES), *distillation.STEPS])
def test_pytorch_losses_compile_whole(machine, torch, monkeypatch, name, is_half_masked):
    monkeypatch.setattr(machine, "require_cuda", lambda _: None)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    if name in kl.LOSSES:
        loss = kl.Divergence(machine, name, (64, 33), "fp32")
    else:
        loss = distillation.Distillation(machine, name, (64, 33, 8), "fp32", is_half_masked)
    assert measured(machine, loss, "call", "torch.compile").error < 1e-5


@pytest.mark.portable
@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("name", [distillation.WHOLE, distillation.LINEAR])
def test_half_of_the_tokens_are_masked(machine, name):
    loss = distillation.Distillation(machine, name, (96, 9, 4), "fp32", is_half_masked=True)
    assert loss.job(loss.eager).run()[1].any(-1).sum() == 48


@pytest.mark.portable
@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("is_half_masked", [False, True])
def test_trls_own_chunked_loss(machine, monkeypatch, is_half_masked):
    pytest.importorskip("trl")
    monkeypatch.setattr(machine, "require_cuda", importlib.import_module)
    loss = distillation.Distillation(machine, distillation.LINEAR, (64, 33, 8), "fp32", is_half_masked)
    assert measured(machine, loss, "call", distillation.TRL).error < 1e-5


@pytest.mark.portable
@pytest.mark.skipif(not importlib.util.find_spec("liger_kernel"), reason="needs Liger-Kernel")
def test_ligers_own_kernels_give_the_expected_losses():
    script = "from tests.bench.interpreted_liger import main; main()"
    checked = run_python(script, TRITON_INTERPRET="1", ACL_CUPY_DEVICE="emulator").stdout.splitlines()
    assert set(checked) == {*kl.LOSSES, *distillation.LOSSES} - {"kl_div per token"}


@pytest.mark.portable
@pytest.mark.usefixtures("torch")
def test_one_wrong_gradient_in_a_repeated_block_is_seen(machine):
    divergence = kl.Divergence(machine, "kl_div + backward", (96, 5), "fp32")
    job = divergence.on_tensors(kl.torch_loss(divergence.loss))
    loss, gradient = job.run()
    assert job.error((loss, gradient)) < 1e-6
    gradient[70, 3] += 0.1
    assert job.error((loss, gradient)) > 0.05


@pytest.mark.portable
@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("wrong", [0, 1, 2], ids=["loss", "hidden", "weight"])
@pytest.mark.parametrize("factor", [2, float("nan")])
def test_one_wrong_element_of_a_loss_from_hidden_states_is_seen(machine, wrong, factor):
    loss = distillation.Distillation(machine, distillation.LINEAR, (96, 9, 4), "fp32")
    results = [result.detach().flatten() for result in loss.job(loss.eager).run()]
    assert loss.error(results) < 1e-5
    results[wrong][results[wrong].abs().argmax()] *= factor
    assert loss.error(results) > 0.5
