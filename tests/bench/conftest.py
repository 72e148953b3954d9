import pytest

from acl_cupy import acl
from bench.method.buffers import ok
from bench.method.machine import Machine


@pytest.fixture(scope="module", autouse=True)
def _initialised():
    """An earlier test may have called aclFinalize."""
    ok(acl.aclInit(None))


@pytest.fixture(scope="module")
def machine():
    machine = Machine()
    machine.clock.clearing_bytes = 1 << 14
    return machine
