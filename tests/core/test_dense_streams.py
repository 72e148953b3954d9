"""The dense functions on the caller's stream and device, in graphs, and from several threads."""

import gc
import importlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp

import acl_cupy
from tests.dots.test_dot import ThroughDlpack
from tests.libraries import Torch, library_fixture

library = library_fixture()

# Long enough that each needs scratch memory.
CALLS = {
    "dot": lambda x, t: acl_cupy.dot(x[0], t[0]),
    "vecdot": lambda x, t: acl_cupy.vecdot(x, t[0]),
    "kl_div": lambda x, t: acl_cupy.kl_div(x, t, "sum"),
    "kl_div_backward": lambda x, t: acl_cupy.kl_div_backward(2.0, x, t[:, :1], "sum")[1],
    "kl_div_from_logits": lambda x, t: acl_cupy.kl_div_from_logits(x, t),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def data(seed):
    return np.random.default_rng(seed).uniform(0.1, 1, (2, 1, 40_000)).astype("f4")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.mark.cuda
@each_call
def test_work_is_queued_on_cupys_current_stream(cupy, call):
    source, both = cupy.asarray(data(0)), cupy.zeros_like(data(0))
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        both[...] = source
        result = call(*both)
        litter = [cupy.full(size, 255, "u1") for size in (8, 600, 4000)]  # it takes the scratch, in stream order
        assert result.get() == call(*data(0))
    assert all(part.get().min() == 255 for part in litter)


@pytest.mark.cuda
@each_call
def test_a_cupy_graph_replays_on_new_data(cupy, call):
    expected = call(*data(1))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        both = cupy.asarray(data(0))
        call(*both)
        stream.begin_capture()
        result = call(*both)
        graph = stream.end_capture()
        gc.collect(0)
        bystanders = [cupy.full(512, 255, "u1") for _ in range(64)]  # they would take any scratch that was set free
        both.set(data(1))
        graph.launch()
        assert result.get() == expected
        assert all(part.get().min() == 255 for part in bystanders)


@pytest.mark.cuda_tensors
@each_call
def test_a_pytorch_graph_replays_on_new_data(call):
    """Capture runs on a side stream, and fails on any wait or on work for the default stream."""
    library = Torch("cuda")
    torch, both = library.module, library.put(data(0))
    call(*both)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call(*both)
    both.copy_(library.put(data(1)))
    graph.replay()
    assert library.get(result) == call(*data(1))


@pytest.mark.cuda
def test_a_graph_keeps_the_workspace_of_a_dot_into_a_view_that_is_gone(cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, h = cupy.ones(40_000, "f4"), cupy.zeros((2, 2), "f4")
        acl_cupy.dot(x, x)
        stream.begin_capture()
        acl_cupy.dot(x, x, out=h[1, 0])
        graph = stream.end_capture()
        gc.collect(0)
        bystanders = [cupy.full(512, 255, "u1") for _ in range(64)]
        graph.launch()
        assert h.get().tolist() == [[0, 0], [40_000, 0]]
        assert all(part.get().min() == 255 for part in bystanders)


@pytest.mark.parametrize("name", ["dot", "vecdot", "kl_div"])
def test_a_second_call_is_one_launch_with_no_memset(device, monkeypatch, name):
    first, queued, kind = CALLS[name](*data(0)), [], type(device.stream(0))
    for method in ("launch", "fill"):
        real = getattr(kind, method)
        monkeypatch.setattr(kind, method, lambda *a, real=real, **k: (queued.append(real.__name__), real(*a, **k)))
    assert CALLS[name](*data(0)) == first
    assert queued == ["launch"]


def test_threads_get_their_own_answers(library):
    def work(seed):
        both = library.put(data(seed))
        return [library.get(call(*both)).item() for call in CALLS.values()]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, range(3))) == [work(seed) for seed in range(3)]


@pytest.mark.cuda
@each_call
def test_two_devices_work_side_by_side_and_do_not_mix(cupy, device, call):
    if device.count() < 2:
        pytest.skip("needs two GPUs")
    first = cupy.asarray(data(0))
    with cupy.cuda.Device(1):
        second = cupy.asarray(data(1))
    results = call(*first), call(*second)
    assert [result.device.id for result in results] == [0, 1]
    assert cupy.cuda.Device().id == 0
    np.testing.assert_allclose([result.get() for result in results], [call(*data(0)), call(*data(1))], 1e-5)
    with pytest.raises(ValueError, match=r"(y|target) must be on GPU 0 like the other operands, not GPU 1"):
        call(first[0], second[1])


@pytest.mark.cuda
def test_host_and_device_operands_do_not_mix(cupy):
    with pytest.raises(TypeError, match=r"target must be a CuPy array .* numpy.ndarray"):
        acl_cupy.kl_div(cupy.ones(2), np.ones(2))
    with pytest.raises(TypeError, match=r"target must be a NumPy array .* cupy.ndarray"):
        acl_cupy.kl_div(np.ones(2), cupy.ones(2))


@pytest.mark.cuda
def test_calls_give_their_memory_back(cupy):
    both, pool = cupy.asarray(data(0)), cupy.get_default_memory_pool()
    gc.collect()
    before = pool.used_bytes()
    for call in CALLS.values():
        call(*both)
    assert pool.used_bytes() == before


@pytest.mark.cuda_tensors
def test_a_collection_in_a_capture_frees_nothing_until_afterwards(device):
    library = Torch("cuda")
    torch, x = library.module, library.put(np.ones(3, "f4"))
    acl_cupy.dot(x, x)
    cycle = [acl_cupy.plan_add(sp.eye_array(3, format="csr")), device.allocate_host(8)]
    cycle.append(cycle)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        del cycle
        gc.collect()
        total = acl_cupy.dot(x, x)
    unfreed = importlib.import_module("acl_cupy._core.device.cuda").unfreed
    assert unfreed
    graph.replay()
    assert total.item() == 3
    device.allocate(8, device.current())
    assert not unfreed


@pytest.mark.cuda
def test_a_call_beside_a_capture_asks_about_no_event(cupy):
    x, captured = cupy.ones(3, "f4"), cupy.cuda.Stream(non_blocking=True)
    with captured:
        acl_cupy.dot(ThroughDlpack(x), x)  # which is held until an event has passed
    captured.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
    total = acl_cupy.dot(x, x)
    captured.end_capture()
    assert total.get() == 3
