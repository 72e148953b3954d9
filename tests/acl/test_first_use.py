"""A fresh process, in which nothing has opened the device or compiled a kernel."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

RACE = """
import threading
from concurrent.futures import ThreadPoolExecutor
from tests.acl.operators import Dot
from tests.acl.session import Session

start = threading.Barrier(4)

def work(seed):
    start.wait()
    Dot(Session(), seed=seed).run().verify()
    return seed

print(list(ThreadPoolExecutor(4).map(work, range(4))))
"""
NO_DEVICE = """
import sys
from acl_cupy import acl

print("cupy" in sys.modules, acl.aclInit(None).name, acl.aclblasCreate(acl.Ref()).name, acl.aclGetRecentErrMsg())
"""


def output_of(program, **environment):
    command, root = [sys.executable, "-c", program], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_threads_race_to_open_the_device_and_compile_without_aclinit(tmp_path):
    assert output_of(RACE, ACL_CUPY_CACHE_DIR=str(tmp_path)) == "[0, 1, 2, 3]\n"


@pytest.mark.portable
def test_no_usable_device_is_a_status():
    output = output_of(NO_DEVICE, ACL_CUPY_DEVICE="abacus")
    assert output.startswith("False ACL_ERROR_RT_FAILURE ACLBLAS_STATUS_EXECUTION_FAILED aclblasCreate: ")
    assert "ACL_CUPY_DEVICE must be" in output
