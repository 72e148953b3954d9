"""What is public can never change: surface.txt lists each call's parameters and each constant's value."""

import importlib
import inspect
from pathlib import Path

import pytest
import scipy.sparse as sp

import acl_cupy
from acl_cupy import acl

pytestmark = pytest.mark.portable
PINNED = Path(__file__).with_name("surface.txt").read_text().splitlines()


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))


def declarations(module):
    for name in sorted(set(module.__all__) - {"__version__"}):
        member = getattr(module, name)
        yield f"{module.__name__}.{name}{signature(member) if callable(member) else f' = {member:d}'}"


def plan_declarations():
    a = sp.eye_array(2, format="csr")
    for plan in (acl_cupy.plan_add(a), acl_cupy.plan_csr2csc(a), acl_cupy.plan_csrgeam2(a, a)):
        attributes = ", ".join(name for name in dir(plan) if not name.startswith("_"))
        yield f"a {type(plan).__name__} has {attributes}, and takes {signature(plan)}"


def test_both_apis():
    assert sorted(name for name in vars(acl) if not name.startswith("_")) == sorted(acl.__all__)
    pinned = [line for line in PINNED if not line.startswith("acl_cupy.torch.")]
    assert [*declarations(acl_cupy), *plan_declarations(), *declarations(acl)] == pinned


def test_the_pytorch_module():
    pytest.importorskip("torch")
    pinned = [line for line in PINNED if line.startswith("acl_cupy.torch.")]
    assert list(declarations(importlib.import_module("acl_cupy.torch"))) == pinned
