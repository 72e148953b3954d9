"""What is public can never change: surface.txt lists each call's parameters and each constant's value."""

import inspect
from pathlib import Path

import pytest

from acl_cupy import acl


def declaration(name):
    member = getattr(acl, name)
    return f"{name}({', '.join(inspect.signature(member).parameters)})" if callable(member) else f"{name} = {member:d}"


@pytest.mark.portable
def test_the_public_surface():
    public = sorted(name for name in vars(acl) if not name.startswith("_"))
    assert public == sorted(acl.__all__)
    assert list(map(declaration, public)) == Path(__file__).with_name("surface.txt").read_text().splitlines()
