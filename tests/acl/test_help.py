import inspect
import re

import pytest

from acl_cupy import acl

pytestmark = pytest.mark.portable
CALLS = [name for name in acl.__all__ if name.startswith("acl") and name != "aclGetRecentErrMsg"]


@pytest.mark.parametrize("name", CALLS)
def test_help_explains_each_argument_and_the_result(name):
    call = getattr(acl, name)
    text = inspect.getdoc(call)
    explained = re.findall(r"\w+", " ".join(re.findall(r"^    [\w,\s]+:|`\w+`", text, re.MULTILINE)))
    assert set(inspect.signature(call).parameters) <= set(explained)
    assert "\nReturns:\n" in text
    assert set(re.findall(r"\bACL\w*_\w*[A-Z0-9]\b", text)) <= set(acl.__all__)
