from types import SimpleNamespace

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view

import acl_cupy
from acl_cupy._core.interop import context_for
from acl_cupy._core.specs import packed_spec
from tests.libraries import BFLOAT16, library_fixture, only
from tests.memory import assert_same_bits
from tests.processes import run_python

library = library_fixture()


def adopt(**operands):
    context = context_for(*next(iter(operands.items())))
    return context, *(context.accept(name, array) for name, array in operands.items())


def contents(context, view):
    """The elements that a kernel would see through the view."""
    size = view.dtype.itemsize
    assert view.address % (size & -size) == 0
    if 0 in view.shape:
        return np.empty(view.shape, view.dtype)
    reaches = [(length - 1) * stride for length, stride in zip(view.shape, view.strides, strict=True)]
    low, high = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
    memory = context.stream.read(view.address + low * size, high - low + 1, (np.void, size))
    return as_strided(memory[-low:], view.shape, [stride * size for stride in view.strides]).copy().view(view.dtype)


VIEWS = {
    "whole": lambda a: a,
    "transposed": lambda a: a.T,
    "sliced": lambda a: a[1:, ::2],
    "column": lambda a: a[:, 2],
    "rank 0": lambda a: a[2, 3],
    "empty": lambda a: a[:0],
}


@pytest.mark.parametrize("dtype", ["u1", BFLOAT16, "f4", "c16"], ids=str)
def test_a_view_shows_the_operand(library, dtype):
    host = np.arange(24).reshape(4, 6).astype(dtype)
    for take in VIEWS.values():
        context, array = adopt(x=take(library.put(host)))
        assert_same_bits(contents(context, context.view(array)), take(host))
        packed = context.view(array, np.dtype("c16"), packed=True)
        assert_same_bits(context.stream.read(packed.address, packed.shape, "c16"), take(host).astype("c16"))


def test_device_data_is_not_copied(library):
    context, array = adopt(x=library.put(np.ones((4, 6), "f4"))[1:, ::2])
    assert context.on_host or context.view(array).owner is array


def _unaligned(values):
    return np.frombuffer(b"\0" + values.tobytes(), values.dtype, offset=1)


def _field(values):
    records = np.zeros(values.size, [("pad", "u1"), ("value", values.dtype)])
    records["value"] = values
    return records["value"]


@pytest.mark.parametrize(
    ("take", "uploaded"),
    [
        (lambda a: np.broadcast_to(a, (50, 100)), 100),
        (lambda a: np.broadcast_to(a[::10, None], (10, 50)), 10),
        (lambda a: sliding_window_view(a, 50), 100),
        (lambda a: sliding_window_view(a.astype(">f4"), 50)[::-1], 100),
        (lambda a: a.reshape(10, 10)[::-1, ::-1].T, 100),
        (lambda a: a[::-25], 4),
        (lambda a: a.astype(">f4"), 100),
        (_unaligned, 100),
        (_field, 100),
    ],
)
def test_a_host_view_uploads_each_element_once(take, uploaded):
    context, array = adopt(x=take(np.arange(100, dtype="f4")))
    view = context.view(array)
    assert_same_bits(contents(context, view), array.astype("f4"))
    assert view.owner.nbytes == 4 * uploaded


@pytest.mark.cuda
def test_a_misaligned_cupy_array_is_realigned():
    cupy = pytest.importorskip("cupy")
    context, array = adopt(x=cupy.arange(10, dtype="f4")[1:9].view("c8")[::-1])
    assert_same_bits(contents(context, context.view(array)), np.arange(1, 9, dtype="f4").view("c8")[::-1])


@pytest.mark.parametrize("dtype", ["?", "i2", BFLOAT16, "f8", "c16"], ids=str)
def test_a_result_is_of_the_callers_kind(library, dtype):
    expected = np.arange(6).reshape(2, 3).astype(dtype)
    context = context_for("x", library.put([1.0]))
    result = context.empty(packed_spec((2, 3), expected.dtype))
    context.stream.write(result.address, expected)
    assert_same_bits(library.get(context.deliver(result)), expected)


@pytest.mark.parametrize("length", [0, 3, 6])
def test_the_start_of_a_result_is_an_array_of_its_own_length(library, length):
    values, context = np.arange(6, dtype="f4"), context_for("x", library.put([1.0]))
    result = context.empty(packed_spec((6,), values.dtype))
    context.stream.write(result.address, values)
    assert_same_bits(library.get(context.deliver_start(result, packed_spec((length,), values.dtype))), values[:length])


def test_types_promote_as_in_the_callers_library(library):
    for first, second in [("f2", "f4"), (BFLOAT16, "f2"), ("i8", "f4"), ("i1", "i4"), ("?", "?"), ("f8", "c8")]:
        context, x, y = adopt(x=library.put(np.ones(2, first)), y=library.put(np.ones(2, second)))
        assert context.promote(x, y) == library.get((x + y) * 1.0).dtype


@pytest.mark.parametrize("shape", [(2**50,), (2**62,), (2**40, 2**40)])
def test_running_out_is_a_memory_error(library, shape):
    context = context_for("x", library.put([1.0]))
    with pytest.raises(MemoryError):
        context.empty(packed_spec(shape, np.dtype("f4")))
    with pytest.raises(MemoryError):
        context.scratch(2**52)
    assert context.scratch(8) % 256 == 0


def test_other_kinds_of_operand_are_refused_by_name(library):
    with pytest.raises(TypeError, match=r"x must be a NumPy, CuPy or PyTorch array.*list"):
        adopt(x=[1.0], y=library.put([1.0]))
    with pytest.raises(TypeError, match=r"y must be a .* like the other operands.*NoneType"):
        adopt(x=library.put([1.0]), y=None)
    with pytest.raises(TypeError, match="y must be"):
        adopt(x=library.put([1.0]), y=np.ma.array([1.0]))


@pytest.mark.filterwarnings("ignore:`torch.jit.script:DeprecationWarning")
def test_tensors_that_cannot_be_read_are_refused_by_name():
    torch = pytest.importorskip("torch")
    x = torch.ones(2, 2)
    with pytest.raises(TypeError, match=r"y must be a NumPy array.*torch.Tensor"):
        adopt(x=x.numpy(), y=x)
    with pytest.raises(ValueError, match=r"y must be on cpu.*meta"):
        adopt(x=x, y=x.to("meta"))
    with pytest.raises(ValueError, match=r"x must be on the CPU or on a CUDA device.*meta"):
        adopt(x=x.to("meta"))
    with pytest.raises(TypeError, match="y must be a dense tensor"):
        adopt(x=x, y=x.to_sparse())
    with pytest.raises(TypeError, match="y must be a tensor with memory"):
        adopt(x=x, y=torch._efficientzerotensor(2))
    with pytest.raises(ValueError, match="y requires a gradient"):
        adopt(x=x, y=x.clone().requires_grad_())
    with torch.autograd.forward_ad.dual_level(), pytest.raises(ValueError, match="y requires a gradient"):
        adopt(x=x, y=torch.autograd.forward_ad.make_dual(x, x))


def test_every_pytorch_type_comes_back_as_itself():
    torch = pytest.importorskip("torch")
    for dtype in (torch.float8_e4m3fn, torch.float4_e2m1fn_x2, torch.uint16, torch.bits16):
        tensor = torch.arange(8, dtype=torch.uint8).view(dtype)
        context = context_for("x", tensor)
        result = context.deliver(context.view(context.accept("x", tensor)))
        assert result.dtype is dtype
        assert result.view(torch.uint8).tolist() == list(range(8))


def test_the_emulator_refuses_gpu_memory_and_names_the_extra(device):
    if device.name != "emulator":
        pytest.skip("needs the emulator")

    class OnGpu:
        __cuda_array_interface__ = None

    with pytest.raises(TypeError, match=r"x is in GPU memory.*acl_cupy\[cuda12\]"):
        adopt(x=OnGpu())


@pytest.mark.portable
def test_a_numpy_caller_imports_neither_cupy_nor_pytorch():
    script = """
import sys, numpy, acl_cupy
acl_cupy.dot(numpy.ones(2), numpy.ones(2))
assert not {"cupy", "torch"} & set(sys.modules)
"""
    run_python(script, ACL_CUPY_DEVICE="emulator", PYTHONPATH="")


@pytest.mark.cuda
def test_a_dlpack_operand_outlives_the_work_queued_on_it():
    cupy = pytest.importorskip("cupy")
    theirs, ours, pool = (
        cupy.cuda.Stream(non_blocking=True),
        cupy.cuda.Stream(non_blocking=True),
        cupy.cuda.MemoryPool(),
    )

    class Produced:
        """From a library with a stream and a pool of its own."""

        def __init__(self, value):
            with theirs, cupy.cuda.using_allocator(pool.malloc):
                self.array = cupy.full(1000, value, "f4")
            theirs.synchronize()
            self.__dlpack__, self.__dlpack_device__ = self.array.__dlpack__, self.array.__dlpack_device__

    with ours:
        ones = cupy.ones(1000, "f4")
        result = acl_cupy.dot(Produced(2), ones)
        Produced(7)
        assert result.get() == 2000
        acl_cupy.dot(ones, ones)
    assert pool.used_bytes() == 0


@pytest.fixture
def full_gpu(device, monkeypatch):
    """The driver has no memory to give until PyTorch empties its cache."""
    cupy, torch = pytest.importorskip("cupy"), pytest.importorskip("torch")
    state = SimpleNamespace(is_full=True)

    def unless_full(allocate):
        return lambda nbytes: allocate(2**52 if state.is_full else nbytes)

    monkeypatch.setattr(cupy.cuda, "Memory", unless_full(cupy.cuda.Memory))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: setattr(state, "is_full", False))
    with cupy.cuda.using_allocator(unless_full(cupy.get_default_memory_pool().malloc)):
        yield state


@pytest.mark.cuda
def test_pytorchs_cache_is_emptied_for_cupy(full_gpu):
    cupy, torch = pytest.importorskip("cupy"), pytest.importorskip("torch")
    assert acl_cupy.dot(torch.ones(3), torch.ones(3)) == 3
    x = cupy.ones(3)
    for call in (lambda: acl_cupy.dot(x, x).get() == 3, lambda: context_for("x", x).allocate(8).address):
        full_gpu.is_full = True
        assert call()


@pytest.mark.cuda_tensors
def test_cupys_pool_is_emptied_for_pytorch():
    cupy, torch = pytest.importorskip("cupy"), pytest.importorskip("torch")
    cupy.empty(1000)
    assert (cached := cupy.get_default_memory_pool().free_bytes())
    with pytest.raises(torch.OutOfMemoryError):
        context_for("x", torch.ones(1, device="cuda")).scratch(2**52)
    assert cupy.get_default_memory_pool().free_bytes() < cached


@only("torch-cpu", "torch-cuda")
def test_a_tensors_call_runs_out_with_pytorchs_error_too(library):
    context = context_for("x", library.put([1.0]))
    for allocate in (context.allocate, context.scratch):
        with pytest.raises(library.module.OutOfMemoryError) as caught:
            allocate(2**52)
        assert isinstance(caught.value, MemoryError)


def test_a_result_goes_to_out(library):
    whole = library.put(np.zeros((3, 4), "f4"))
    context, x = adopt(x=whole[:, 0])
    for out, value in ((whole[1:2, 1:], [[1, 2, 3]]), (whole[2, 3, ...], 4)):
        target = context.destination(out, packed_spec(tuple(out.shape), np.dtype("f4")), {"x": x})
        context.stream.write(target.address, np.float32(value))
        assert context.deliver_to(out, target) is out
    assert library.get(whole).tolist() == [[0, 0, 0, 0], [0, 1, 2, 3], [0, 0, 0, 4]]


def test_an_unfit_out_is_refused(library):
    whole, spec = library.put(np.zeros(12, "f4")), packed_spec((3,), np.dtype("f4"))
    context, x = adopt(x=whole[:6:2])
    broadcast_to = getattr(library, "module", np).broadcast_to
    context.destination(whole[1::4], spec, {"x": x})  # it interleaves
    for out, error, words in [
        (whole[1::3][:3], ValueError, "not share memory with x"),
        (whole[6:], ValueError, r"have shape \(3,\).* but has shape \(6,\)"),
        (library.put(np.zeros(3)), TypeError, "have the result's type float32"),
        (broadcast_to(whole[11:], (3,)), ValueError, "(be writeable|have a place of its own)"),
        (np.float32(0), TypeError, "be"),
    ]:
        with pytest.raises(error, match=f"out must {words}"):
            context.destination(out, spec, {"x": x})
