import doctest
import inspect

import pytest

import acl_cupy

FUNCTIONS = [getattr(acl_cupy, name) for name in acl_cupy.__all__ if inspect.isfunction(getattr(acl_cupy, name))]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_each_function_has_an_example_that_holds(function):
    (example,) = doctest.DocTestFinder().find(function, globs={"acl_cupy": acl_cupy})
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted
    assert not failed
