import errno
import os
import signal
import stat
import subprocess
import sys

import pytest

from acl_cupy._core.device import DeviceError, cache, kernel
from tests.processes import ROOT, run_python

COMPILED = cache.Compiled(b"machine code" * 100, "symbol")
FIRST_USE = """
import concurrent.futures, numpy as np, acl_cupy
from acl_cupy._core.device import get_device
compiled = []
get_device().on_compile = compiled.append
with concurrent.futures.ThreadPoolExecutor(4) as threads:
    results = list(threads.map(lambda n: float(acl_cupy.dot(np.ones(n, "f4"), np.ones(n, "f4"))), [5, 5, 5, 5]))
assert results == [5] * 4
print(len(compiled))
"""


class Builder:
    calls = 0

    def __call__(self):
        self.calls += 1
        return COMPILED


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ACL_CUPY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def fetch(build, key="key"):
    with cache.fetch(((key,), build)) as (entry,):
        assert (entry.path.read_bytes(), entry.symbol) == COMPILED
    return entry


def test_an_entry_is_built_once_and_is_private(folder):
    build = Builder()
    assert fetch(build) == fetch(build)
    assert build.calls == 1
    fetch(build, "another key")
    assert build.calls == 2
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (folder, *folder.iterdir())} == {0}


@pytest.mark.parametrize("suffix", ["index", "image"])
@pytest.mark.parametrize("damage", ["emptied", "truncated", "altered", "removed", "opened to others"])
def test_a_damaged_entry_is_built_again(folder, suffix, damage):
    build = Builder()
    fetch(build)
    (path,) = folder.glob(f"*.{suffix}")
    content = path.read_bytes()
    {
        "emptied": lambda: path.write_bytes(b""),
        "truncated": lambda: path.write_bytes(content[:-3]),
        "altered": lambda: path.write_bytes(content[:5] + b"\xff" + content[6:]),
        "removed": path.unlink,
        "opened to others": lambda: path.chmod(0o666),
    }[damage]()
    fetch(build)
    fetch(build)
    assert build.calls == 2


@pytest.mark.parametrize("rename", [0, 1])
def test_a_kill_in_mid_write(folder, rename):
    script = f"""
import os
from acl_cupy._core.device import cache
renames = iter([os.replace] * {rename} + [lambda *_: os.kill(os.getpid(), 9)])
os.replace = lambda *paths: next(renames)(*paths)
cache.fetch((("key",), lambda: cache.Compiled(b"other code", "other"))).__enter__()
"""
    assert run_python(script, check=False).returncode == -signal.SIGKILL
    assert any(folder.iterdir())
    fetch(Builder())


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk(folder, monkeypatch, code):
    replace, refused = os.replace, [str(folder)]

    def refuse(source, target):
        if str(target).startswith(tuple(refused)):
            raise OSError(code, os.strerror(code))
        replace(source, target)

    monkeypatch.setattr(os, "replace", refuse)
    with pytest.warns(RuntimeWarning, match=os.strerror(code)):
        spare = fetch(Builder()).path
    assert folder not in spare.parents
    assert not spare.parent.exists()
    assert not any(folder.iterdir())
    refused.append("/")
    with pytest.raises(DeviceError, match="Point ACL_CUPY_CACHE_DIR at a folder with free space"):
        fetch(Builder())


def test_a_folder_that_others_can_write_is_not_used(folder):
    build = Builder()
    fetch(build)
    folder.chmod(0o777)
    with pytest.warns(RuntimeWarning, match="another user owns it or can write to it"):
        assert folder not in fetch(build).path.parents
    assert build.calls == 2


def test_the_key_covers_constants_and_included_files(tmp_path, monkeypatch):
    digests = set()
    for header, constant in [("1", 1), ("2", 1), ("1", 2), ("1", 1)]:
        (tmp_path / "inner.cuh").write_text(f"SIZE + {header}")
        (tmp_path / "outer.cu").write_text('#include "inner.cuh"\n')
        monkeypatch.setattr(kernel, "KERNEL_DIRECTORY", tmp_path)
        kernel._scan.cache_clear()
        source = kernel.Source("outer.cu", SIZE=constant)
        digests.add(source.text() + source.digest)
    assert len(digests) == 3


def test_processes_and_threads_that_race_on_first_use(folder):
    command = [sys.executable, "-c", FIRST_USE]
    racers = [subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    counts = [int(racer.communicate()[0]) for racer in racers]
    assert max(counts) == 1
    assert run_python(FIRST_USE).stdout == "0\n"
    for image in folder.glob("*.image"):
        image.write_bytes(image.read_bytes()[:500])
    assert run_python(FIRST_USE).stdout == "1\n"
