import doctest
import inspect
import re

import pytest

import acl_cupy
from tests.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FUNCTIONS = [getattr(acl_cupy, name) for name in acl_cupy.__all__ if inspect.isfunction(getattr(acl_cupy, name))]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_each_function_has_an_example_that_holds(function):
    (example,) = doctest.DocTestFinder().find(function, globs={"acl_cupy": acl_cupy})
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted
    assert not failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_has_examples_that_run_and_links_that_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists()
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        if "torch" in example:
            pytest.importorskip("torch")
        exec(example, {})
