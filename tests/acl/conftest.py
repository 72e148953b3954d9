import pytest

from acl_cupy import acl

from .session import Session, ok


@pytest.fixture
def session(device, monkeypatch):
    monkeypatch.delenv("ACL_CUPY_CHECK", raising=False)
    ok(acl.aclInit(None))
    ok(acl.aclrtSetDevice(0))
    opened = Session()
    yield opened
    opened.close()
    ok(acl.aclrtSetDevice(0))


@pytest.fixture
def two_devices(device):
    if device.count() < 2:
        pytest.skip("needs two devices")


@pytest.fixture
def cupy(device):
    if device.name != "cuda":
        pytest.skip("needs the cuda device")
    return pytest.importorskip("cupy")
