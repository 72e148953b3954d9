import doctest
import importlib.util
import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import acl_cupy
from tests.processes import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
FUNCTIONS = [getattr(acl_cupy, name) for name in acl_cupy.__all__ if inspect.isfunction(getattr(acl_cupy, name))]
OPTIONAL = ("dask", "distributed", "liger_kernel", "matplotlib", "skfem", "torch", "transformers")


def lacking(code):
    """The optional packages that an example names and this Python lacks. Any other failed import is a failure."""
    return [
        name
        for name in OPTIONAL
        if re.search(rf"\bimport .*\b{name}\b|\bfrom (acl_cupy\.)?{name}\b", code)
        and not importlib.util.find_spec(name)
    ]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_each_function_has_an_example_that_holds(function, device):
    if function is acl_cupy.patch_cupy and device.name != "cuda":
        pytest.skip("needs the cuda device")
    (example,) = doctest.DocTestFinder().find(function, globs={"acl_cupy": acl_cupy})
    if absent := lacking("".join(step.source for step in example.examples)):
        pytest.skip(f"needs {absent[0]}")
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted
    assert not failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_a_page_has_examples_that_run_and_links_that_lead_somewhere(page, device):
    text = page.read_text(encoding="utf-8")
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    names = {"__name__": "__main__"}
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        absent = lacking(example)
        if re.search(r"^(import|from) cupy", example, re.MULTILINE) and device.name != "cuda":
            absent.append("the cuda device")
        if absent:  # a later block may use this one's names
            pytest.skip(f"an example needs {absent[0]}; those before it ran")
        exec(example, names)


def test_the_guide_adds_an_operator_to_a_copy_of_the_project(tmp_path):
    page = ROOT / "docs/adding-an-operator.md"
    for folder in ("acl_cupy", "kernels_cu"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    files = re.findall(r"```(?:cuda|py)\n(?://|#) (\S+)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    assert [name for name, _ in files if (tmp_path / name).exists()] == ["acl_cupy/__init__.py"]
    assert {str(Path(name).parent) for name, _ in files} == {"acl_cupy", "acl_cupy/_scale", "kernels_cu/scale"}
    for name, code in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        with (tmp_path / name).open("a", encoding="utf-8") as file:
            file.write(code)
    done = subprocess.run([sys.executable, "-m", "doctest", "-v", page], cwd=tmp_path, capture_output=True, text=True)
    assert not done.returncode, done.stdout
    assert "2 passed" in done.stdout
