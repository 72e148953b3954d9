import os
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse

import acl_cupy
from acl_cupy._core.device.cache import cache_directory
from acl_cupy._support.references import relative_error
from acl_cupy.cli import _demo, main
from tests.processes import ROOT


@pytest.fixture
def small_demo(monkeypatch):
    for name, size in {"ROWS": 100, "ENTRIES": 1000, "VECTOR_LENGTH": 1000, "TOKENS": 2, "VOCABULARY": 301}.items():
        monkeypatch.setattr(_demo, name, size)


def write(folder, kind, *lines):
    (path := folder / "a.mtx").write_text("\n".join([f"%%MatrixMarket matrix {kind}", *lines]))
    return str(path)


def command(*arguments, **environment):
    options = {"cwd": ROOT, "env": os.environ | environment, "capture_output": True, "text": True}
    return subprocess.run([sys.executable, "-m", "acl_cupy", *arguments], **options)


@pytest.mark.portable
def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"acl-cupy {acl_cupy.__version__}\n"


def test_info_says_which_device_and_why(device, capsys):
    assert main(["info"]) == 0
    shown = capsys.readouterr().out
    for fact in (device.name, device.reason, *device.describe().values(), np.__version__, str(cache_directory())):
        assert fact in shown


@pytest.mark.portable
def test_info_without_a_device_still_gives_the_versions():
    result = command("info", ACL_CUPY_DEVICE="abacus")
    assert result.returncode == 2
    assert result.stderr == "acl-cupy: ACL_CUPY_DEVICE must be cuda, emulator or auto, but is 'abacus'\n"
    assert np.__version__ in result.stdout


@pytest.mark.usefixtures("small_demo")
def test_demo_checks_every_operator(capsys):
    assert main(["demo"]) == 0
    passed = [line.split()[0].rstrip(":") for line in capsys.readouterr().out.splitlines() if line.endswith(" ok")]
    assert passed == ["csrgeam2", "csr2csc", "dot", "dot", "vdot", "kl_div"]


@pytest.mark.portable
@pytest.mark.usefixtures("small_demo")
@pytest.mark.parametrize("name", ["csrgeam2", "csr2csc", "vdot", "kl_div"])
def test_demo_fails_on_a_slightly_wrong_result(monkeypatch, capsys, name):
    right = getattr(acl_cupy, name)
    monkeypatch.setattr(acl_cupy, name, lambda *arguments, **options: right(*arguments, **options) * 1.0001)
    assert main(["demo"]) == 1
    output = capsys.readouterr()
    assert [line.startswith(name) for line in output.out.splitlines() if "MISMATCH" in line] == [True]
    assert "1 of 6 results differ" in output.err


@pytest.mark.parametrize(
    ("kind", "lines", "checks"),
    [
        ("coordinate real skew-symmetric", ["3 3 2", "2 1 inf", "3 1 2"], 2),
        ("coordinate integer general", ["2 2 2", "1 2 7", "2 2 -3"], 2),
        ("coordinate complex hermitian", ["2 2 1", "2 1 1 2"], 2),
        ("coordinate real general", ["2 2 0"], 2),
        ("array real general", ["1 2", "1", "2"], 1),
    ],
)
def test_demo_of_a_file(tmp_path, capsys, kind, lines, checks):
    assert main(["demo", write(tmp_path, kind, *lines)]) == 0
    shown = capsys.readouterr().out
    assert shown.count(" ok\n") == checks
    assert ("not square" in shown) == (checks == 1)


@pytest.mark.parametrize("value", [np.float32(3e38), np.float64(-1e308), np.complex64(3e38 + 1j)], ids=str)
def test_a_sum_that_overflows_agrees_with_scipys(tmp_path, value):
    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.csr_array([[value]]))
    assert main(["demo", str(tmp_path / "a.npz")]) == 0


@pytest.mark.portable
def test_a_bad_file_is_one_line(tmp_path, capsys):
    path = write(tmp_path, "coordinate real general", "2 2 3", "1 1 1")
    assert main(["demo", path]) == 2
    assert tuple(capsys.readouterr()) == ("", f"acl-cupy: {path}: its header declares 3 entries, but it holds 1\n")


@pytest.mark.portable
def test_compiling_shows_progress_only_the_first_time(tmp_path):
    path = write(tmp_path, "coordinate real general", "1 2 1", "1 2 1")
    first, second = (command("demo", path, ACL_CUPY_CACHE_DIR=str(tmp_path / "cache")) for _ in range(2))
    assert first.stderr.startswith("compiling kernel 1 ")
    assert (second.returncode, second.stderr, second.stdout) == (0, "", first.stdout)


@pytest.mark.portable
@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([1, 4], [2, 4], 0.25),
        ([np.nan, np.inf, 0], [np.nan, np.inf, 0], 0),
        ([np.nan, 1], [1, 1], np.inf),
        ([1, 1], [np.nan, 1], np.inf),
        ([1e-30], [0], np.inf),
        ([1], [1, 1], np.inf),
    ],
)
def test_relative_error(actual, expected, error):
    assert relative_error(actual, expected) == error
