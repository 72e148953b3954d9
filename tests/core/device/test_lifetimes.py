"""Interrupts, forks and forgotten work. Each runs in a process of its own."""

import pytest

from tests.processes import run_python

PRELUDE = """
import os, random, signal, sys, threading, time
import numpy as np, acl_cupy
from acl_cupy import acl
from acl_cupy._core.device import get_device
x = np.ones(40_000, "f4")
assert acl_cupy.dot(x, x) == 40_000
"""


def on_emulator(script, **variables):
    return run_python(PRELUDE + script, ACL_CUPY_DEVICE="emulator", **variables)


@pytest.mark.portable
def test_an_interrupted_download_does_not_overwrite_later_arrays():
    on_emulator("""
from acl_cupy._core.device.emulator.device import EmulatorStream
stream, wait = get_device().stream(0), EmulatorStream.synchronize
buffer = stream.temporary(4000)
def interrupt(_):
    raise KeyboardInterrupt
for download in (
    lambda: stream.read(buffer.address, 1000, "f4"),
    lambda: acl.aclrtMemcpy(np.empty(1000, "f4"), 4000, buffer.address, 4000, acl.ACL_MEMCPY_DEVICE_TO_HOST),
):
    EmulatorStream.synchronize = interrupt
    try:
        download()
        sys.exit("it was not interrupted")
    except KeyboardInterrupt:
        EmulatorStream.synchronize = wait
    zeros = [np.zeros(1000, "f4") for _ in range(50)]
    assert acl_cupy.dot(x, x) == 40_000
    assert not np.any(zeros)
""")


@pytest.mark.portable
def test_calls_work_after_interrupts_at_random_moments():
    on_emulator("""
random.seed(1)
signal.signal(signal.SIGALRM, signal.default_int_handler)
small, sys.unraisablehook = x[:5], lambda _: signal.setitimer(signal.ITIMER_REAL, 1e-5)
for _ in range(1500):
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 3e-4))
        while True:
            assert acl_cupy.dot(small, small) == 5
    except KeyboardInterrupt:
        pass
worker = threading.Thread(target=lambda: os._exit(int(acl_cupy.dot(x, x) != 40_000)), daemon=True)
worker.start()
worker.join(60)
sys.exit("a lock is still held")
""")


@pytest.mark.portable
def test_a_child_forked_during_another_threads_call_works():
    on_emulator("""
def calls():
    while True:
        acl_cupy.dot(x, x)
threading.Thread(target=calls, daemon=True).start()
for _ in range(10):
    time.sleep(0.002)
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(int(acl_cupy.dot(x, x) != 40_000 or acl.aclrtMalloc(acl.Ref(), 8, 0)))
    assert os.waitpid(child, 0)[1] == 0
os._exit(0)
""")


@pytest.mark.cuda
def test_a_child_forked_after_cuda_was_used_is_told_to_spawn():
    child = """
if not (child := os.fork()):
    try:
        acl_cupy.dot(x, x)
    except RuntimeError as error:
        print(error, acl.aclrtSynchronizeStream(stream.value).name, acl.aclGetRecentErrMsg(), flush=True)
    os._exit(0)
os.waitpid(child, 0)
"""
    as_with_one_gpu = "get_device().is_alone = True; acl.aclrtCreateStream(stream := acl.Ref())"
    shown = run_python(PRELUDE + as_with_one_gpu + child).stdout
    assert shown.count("'spawn'") == 2
    assert "ACL_ERROR_RT_FAILURE" in shown
    only_cupy = "import os, cupy, numpy, acl_cupy; from acl_cupy import acl; cupy.empty(1); x = numpy.ones(1)"
    assert "'spawn'" in run_python(only_cupy + "; stream = acl.Ref()" + child).stdout


@pytest.mark.portable
def test_work_that_nobody_waits_for_does_not_hoard_memory():
    on_emulator("""
acl.aclrtCreateStream(stream := acl.Ref())
acl.aclrtMalloc(pointer := acl.Ref(), 8, 0)
assert acl.aclrtMemsetAsync(pointer.value, 8, 0, 8, stream.value) == 0
x = np.ones(200_000, "f4")
for _ in range(200):
    acl_cupy.dot(x, x)
    assert get_device().memory.used < 24 << 20
""")


@pytest.mark.portable
def test_compiling_needs_no_lasting_folder_and_leaves_none(tmp_path):
    script = """
import os, numpy as np, acl_cupy
if not (child := os.fork()):
    os._exit(int(acl_cupy.dot(np.ones(2), np.ones(2)) != 2))
assert os.waitpid(child, 0)[1] == 0
assert acl_cupy.dot(np.ones(2, "f4"), np.ones(2, "f4")) == 2
assert not os.listdir(os.environ["TMPDIR"])
"""
    unusable = "/dev/null/cache"
    run_python(script, ACL_CUPY_DEVICE="emulator", TMPDIR=str(tmp_path), ACL_CUPY_CACHE_DIR=unusable)


@pytest.mark.portable
def test_the_import_needs_no_fork():
    run_python("import os, numpy, scipy.sparse; del os.register_at_fork, os.fork; import acl_cupy, acl_cupy.acl")


@pytest.mark.cuda_tensors
def test_the_first_tensor_may_lie_on_the_second_gpu(device):
    if device.count() < 2:
        pytest.skip("needs two GPUs")
    run_python("""
import torch, acl_cupy
x = torch.ones(3).to("cuda:1")
total = acl_cupy.dot(x, x)
assert (total.item(), total.device) == (3, x.device)
a = torch.eye(3).to_sparse_csr().to("cuda:1")
assert acl_cupy.add(a, a).values().tolist() == [2, 2, 2]
""")
