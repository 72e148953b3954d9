"""The library's dependence on PyTorch's internals, and on what else the process has imported."""

import re

import pytest

from tests.processes import ROOT, run_python

torch = pytest.importorskip("torch")

PRIVATE_NAME = re.compile(
    r"(?<![._\w])(torch|forward_ad)(\.\w+)*\._[a-zA-Z]|\.(_indices|_values|_nnz|_base|_version)\b(?! import)"
)


@pytest.mark.portable
def test_every_private_name_is_in_one_file():
    users = {path.name for path in (ROOT / "acl_cupy").rglob("*.py") if PRIVATE_NAME.search(path.read_text())}
    assert users <= {"torch_compat.py"}
    assert PRIVATE_NAME.search("torch.utils._pytree")


@pytest.mark.portable
def test_a_missing_private_name_has_a_public_route_or_a_sentence():
    script = """
import sys, pytest, torch
from acl_cupy._core.interop import tracing
assert not tracing.may_be_compiling()

def import_without(*names):
    with pytest.MonkeyPatch.context() as patch:
        for name in names:
            patch.delattr(name)
        import acl_cupy._core.interop.torch_compat

import_without("torch._C._len_torch_dispatch_stack", "torch._C._has_storage", "torch._C._is_tracing", "torch._neg_view")
import acl_cupy
x = torch.tensor([1.0, 2.0], dtype=torch.float64, requires_grad=True)
assert torch.autograd.grad(acl_cupy.dot(x, x), x)[0].tolist() == [2, 4]
assert acl_cupy.dot(x, (x * 1j).conj().imag) == -5

del sys.modules["acl_cupy._core.interop.torch_compat"]
import_without("torch._C._AutoDispatchBelowAutograd")
with pytest.raises(RuntimeError, match="needs PyTorch 2.11 to 2.14, as .* lacks torch._C._AutoDispatchBelowAutograd"):
    sys.modules["acl_cupy._core.interop.torch_compat"].below_autograd()
"""
    run_python(script)


@pytest.mark.cuda_tensors
@pytest.mark.parametrize("first", ["", pytest.param("import cupy", marks=pytest.mark.slow)])
def test_compiled_calls_survive_cupys_lazy_modules(first):
    script = f"""
{first}
import torch, acl_cupy

@torch.compile(backend="eager", fullgraph=True)
def loss(x):
    return acl_cupy.kl_div(x, x, "sum")

@torch.compile(backend="eager")
def moved(x):
    return plans[len(x)](x.flatten()) + 1

plans = {{}}
for rows in (3, 4):
    x = torch.ones(rows, 50, device="cuda")
    assert loss(x) == -50 * rows
    plans[rows] = acl_cupy.plan_csr2csc(x.cpu().to_sparse_csr().cuda())
    assert moved(x).sum() == 100 * rows
"""
    run_python(script)
