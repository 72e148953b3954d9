import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from acl_cupy._interop import context_for
from acl_cupy._ops.plan import packed_spec
from tests.arrays.libraries import BFLOAT16, library_fixture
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
