import pytest

from tests.processes import run_python

pytestmark = pytest.mark.portable

NO_CUPY = "import sys; sys.modules['cupy'] = None\n"
CHOOSE = "from acl_cupy._core.device import get_device; get_device(); print(get_device().name)"


def test_importing_touches_no_device_and_no_optional_library(tmp_path):
    script = """
import sys, acl_cupy, acl_cupy.acl
from acl_cupy._core.device import selection
assert selection._chosen is None
print([name for name in ("cupy", "torch", "scipy") if name in sys.modules])
"""
    assert run_python(script, ACL_CUPY_CACHE_DIR=str(tmp_path / "cache")).stdout == "[]\n"
    assert not any(tmp_path.iterdir())


def test_auto_falls_back_with_one_warning_that_says_why():
    done = run_python(NO_CUPY + CHOOSE, ACL_CUPY_DEVICE="auto")
    assert done.stdout == "emulator\n"
    assert done.stderr.count("RuntimeWarning") == 1
    assert "CuPy is not installed" in done.stderr


@pytest.mark.parametrize(
    ("wanted", "fragments"),
    [
        ("auto", ["CuPy is not installed", "acl_cupy[cuda13]", "No C++ compiler", "g++"]),
        ("cuda", ["CuPy is not installed", "acl_cupy[cuda12]"]),
        ("npu", ["ACL_CUPY_DEVICE must be cuda, emulator or auto, but is 'npu'"]),
    ],
)
def test_one_error_says_what_to_install(wanted, fragments):
    done = run_python(NO_CUPY + CHOOSE, check=False, ACL_CUPY_DEVICE=wanted, CXX="no-such-compiler")
    assert all(fragment in done.stderr.splitlines()[-1] for fragment in fragments)


@pytest.mark.parametrize("version", ["13.6.0", "14.1.1"])
def test_an_old_cupy_gets_a_sentence_with_the_version_needed(version):
    old = f"import sys, types; sys.modules['cupy'] = types.SimpleNamespace(__version__='{version}')\n"
    done = run_python(old + CHOOSE, check=False, ACL_CUPY_DEVICE="cuda")
    assert f"CuPy 14.2 or later is needed, but this is {version}" in done.stderr.splitlines()[-1]


def test_the_portable_fibers_work_too():
    script = "import numpy as np, acl_cupy; print(acl_cupy.dot(np.arange(9999.0), np.ones(9999)))"
    assert run_python(script, ACL_CUPY_DEVICE="emulator", CXX="c++ -DEMULATOR_UCONTEXT").stdout == "49985001.0\n"
