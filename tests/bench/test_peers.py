"""The peers' code, as far as it can run without a GPU."""

import importlib
from functools import partial
from types import SimpleNamespace

import pytest

from bench import dots, kl, matrices, sparse, vendor
from bench.method import measure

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
    row = measured(machine, sparse.Sum(machine, lopsided(1), lopsided(2), 2, -3), level, peer)
    assert row.error < 1e-6
    assert row.workspace_bytes == stand_ins.WORKSPACE_BYTES
    assert not calls.descriptors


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


@pytest.fixture
def torch(machine, monkeypatch):
    """PyTorch on the processor, standing in for its CUDA build."""
    module = pytest.importorskip("torch")
    monkeypatch.setattr(machine, "is_cuda", False)
    return module


@pytest.mark.portable
@pytest.mark.parametrize("name", kl.LOSSES)
def test_pytorch_losses_compile_whole(machine, torch, monkeypatch, name):
    monkeypatch.setattr(machine, "require_cuda", lambda _: None)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    assert measured(machine, kl.Divergence(machine, name, (64, 33), "fp32"), "call", "torch.compile").error < 1e-5


@pytest.mark.portable
@pytest.mark.parametrize("name", ["kl_div + backward", "from logits"])
def test_liger_is_called_as_the_torch_loss_that_it_subclasses(machine, torch, monkeypatch, name):
    monkeypatch.setattr(machine, "require_cuda", lambda _: SimpleNamespace(LigerKLDIVLoss=torch.nn.KLDivLoss))
    assert measured(machine, kl.Divergence(machine, name, (4, 33), "fp32"), "call", "Liger-Kernel").error < 1e-5


@pytest.mark.portable
@pytest.mark.usefixtures("torch")
def test_one_wrong_gradient_in_a_repeated_block_is_seen(machine):
    divergence = kl.Divergence(machine, "kl_div + backward", (96, 5), "fp32")
    job = divergence.on_tensors(kl.torch_loss(divergence.loss))
    loss, gradient = job.run()
    assert job.error((loss, gradient)) < 1e-6
    gradient[70, 3] += 0.1
    assert job.error((loss, gradient)) > 0.05
