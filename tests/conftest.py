import functools
import os
import warnings

import pytest

from acl_cupy._core.device import get_device


@functools.cache
def chosen_device():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "acl_cupy is using its slow CPU emulator")
        return get_device()


def is_physical_gpu(device):
    return device.name == "cuda" and "simulated" not in device.describe()["card"]


@functools.cache
def has_cuda_tensors():
    return chosen_device().name == "cuda" and pytest.importorskip("torch").cuda.is_available()


def pytest_configure():
    # Child processes use the same device, without a warning of their own.
    os.environ["ACL_CUPY_DEVICE"] = chosen_device().name


def pytest_report_header():
    return f"device: {chosen_device().name} {chosen_device().describe()}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and chosen_device().name != "cuda":
        pytest.skip("needs the cuda device")
    if item.get_closest_marker("cuda_tensors") and not has_cuda_tensors():
        pytest.skip("needs the cuda device, and a PyTorch that sees it")
    if item.get_closest_marker("gpu") and not is_physical_gpu(chosen_device()):
        pytest.skip("needs a physical GPU")


@pytest.fixture(scope="session")
def device():
    return chosen_device()


@pytest.fixture
def stream(device):
    """A fresh stream. A test may set its `multiprocessors`, to get the grid of a larger or smaller card."""
    return device.create_stream(device.current())
