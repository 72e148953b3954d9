"""gpu-check runs offline, so a test that needs more than the packages which it asks for has to skip itself."""

import ast
import functools
import re
import sys

import pytest

from bench.gpu_check.command import NEEDED
from bench.gpu_check.steps import ROOT

pytestmark = pytest.mark.portable

OWN = {"bench", "examples", "tests"}
PRESENT = {*sys.stdlib_module_names, *NEEDED, "cupyx", "cupy_backends", "acl_cupy"}
OWN_BUT_OPTIONAL = {"torch", "dask"}  # a part of the package with such a name needs that package
BRINGS = {"distributed": {"dask"}, "liger_kernel": {"torch", "triton"}}


@functools.cache
def needs_of(module):
    """The packages without which importing a module fails."""
    package = module.partition(".")[0]
    if package not in OWN:
        return {package, *(OWN_BUT_OPTIONAL & {*module.split(".")} if package == "acl_cupy" else ())} - PRESENT
    path = ROOT / f"{module.replace('.', '/')}.py"
    found = unguarded(ast.parse(path.read_bytes()), module, in_functions=False) if path.exists() else []
    return {name for _, name in found}


def imported(node, module):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    base = ".".join([*(module.split(".")[: -node.level] if node.level else []), *filter(None, [node.module])])
    return [base, *(f"{base}.{alias.name}" for alias in node.names)]


def unguarded(scope, module, guards=frozenset(), in_functions=True):
    """The line and the package of each import that no `importorskip` comes before."""
    guards, functions, pending = set(guards), [], list(reversed(scope.body))
    while pending:
        node = pending.pop()
        if isinstance(node, ast.FunctionDef):
            functions.append(node)  # it runs after the rest of its scope
        elif isinstance(node, ast.Import | ast.ImportFrom):
            needs = set().union(*map(needs_of, imported(node, module)))
            yield from ((node.lineno, name) for name in sorted(needs - guards))
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "importorskip":
            name = str(getattr(node.args[0], "value", "")).partition(".")[0]
            guards |= {name, *BRINGS.get(name, ())}
        else:
            pending += reversed(list(ast.iter_child_nodes(node)))
    for function in functions if in_functions else ():
        yield from unguarded(function, module, guards)


def test_no_test_imports_another_package_without_importorskip():
    found = []
    for path in sorted([*ROOT.glob("tests/**/test_*.py"), *ROOT.glob("tests/**/conftest.py")]):
        name = path.relative_to(ROOT)
        imports = unguarded(ast.parse(path.read_bytes()), ".".join(name.with_suffix("").parts))
        found += [f"{name}:{line} needs {package}" for line, package in imports]
    assert not found


@pytest.mark.parametrize(
    ("source", "needs"),
    [
        ("import numpy, dask.array", ["dask"]),
        ("def test():\n    from examples import column_blocks", ["dask"]),
        ("from acl_cupy import torch\npytest.importorskip('torch')", ["torch"]),
        ("def one():\n    pytest.importorskip('skfem')\ndef other():\n    import skfem", ["skfem"]),
        ("torch = pytest.importorskip('torch')\nimport tests.logits.torch_losses", []),
    ],
)
def test_the_search_follows_the_projects_own_modules_and_each_guards_reach(source, needs):
    assert [package for _, package in unguarded(ast.parse(source), "tests.test_x")] == needs


def test_the_page_lists_the_packages_that_the_command_asks_for():
    listed = re.search(r"The steps need (.*?)\. ", (ROOT / "docs/gpu-check.md").read_text(encoding="utf-8"))[1]
    assert re.split(", | and ", listed) == list(NEEDED.values())
