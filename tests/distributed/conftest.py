import pytest

from .ranks import Ranks


@pytest.fixture(scope="package")
def ranks(tmp_path_factory):
    """One group for all the modules, as starting it takes longer than most of their tests."""
    group = Ranks(lambda: tmp_path_factory.mktemp("ranks"))
    yield group
    group.stop()
