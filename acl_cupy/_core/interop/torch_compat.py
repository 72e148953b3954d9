"""Every private PyTorch name that this library uses.

Where a version lacks one, a slower public route takes its place, or its use says which versions will do.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd import forward_ad


def _private(name: str, public_route: Any = None) -> Any:
    def refuse(*_: object) -> None:
        raise RuntimeError(f"acl_cupy needs PyTorch 2.11 to 2.14, as {torch.__version__} lacks torch.{name}.")

    try:
        return operator.attrgetter(name)(torch)
    except AttributeError:
        return public_route or refuse


def _perhaps(*_: object) -> bool:
    """The safe answer to whether a call must go through PyTorch's dispatcher."""
    return True


_has_dispatch_mode = _private("_C._len_torch_dispatch_stack", _perhaps)
_has_function_mode = _private("_C._is_torch_function_mode_enabled", _perhaps)
_function_modes = _private("overrides._get_current_function_mode_stack", lambda: [None])
_is_jit_tracing = _private("_C._is_tracing", torch.jit.is_tracing)
_is_key_excluded = _private("_C._dispatch_tls_is_dispatch_key_excluded")
_enable_tangents = _private("autograd.forward_ad._set_fwd_grad_enabled")
_are_tangents_enabled = _private("_C._is_fwd_grad_enabled")
_allow_single_level = _private("_functorch.utils.enable_single_level_autograd_function")
_SingleLevelFunction = _private("autograd.function._SingleLevelFunction")
_compiled_autograd_key = _private("autograd.Function._compiled_autograd_key")
_is_alias = _private("_C._is_alias_of", lambda a, b: a is b)
_AUTOGRAD = _private("_C.DispatchKey.AutogradFunctionality")

is_transforming = _private("_C._are_functorch_transforms_active", _perhaps)  # inside torch.func.grad, vmap or jvp
has_storage = _private("_C._has_storage", lambda tensor: False)
below_autograd = _private("_C._AutoDispatchBelowAutograd")
negated_view = _private("_neg_view", torch.neg)
# Without the Stream object, as in Triton's launcher.
current_stream = _private("_C._cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream)
# On the current GPU, at a quarter of the cost of `torch.empty`, as in the code that Inductor writes.
empty_strided_on_gpu = _private(
    "_C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
# As stored: the public methods refuse a tensor that is not coalesced.
coo_indices, coo_values = _private("Tensor._indices"), _private("Tensor._values")
# The collectives that `torch.compile` traces, which take a process group's name.
all_gather = _private("ops._c10d_functional.all_gather_into_tensor")
all_reduce = _private("ops._c10d_functional.all_reduce")
wait_for = _private("ops._c10d_functional.wait_tensor")
assert_async = _private("_assert_async")


def may_have_tangents() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def is_watched() -> bool:
    """Whether a mode, a tracer, a transform or forward-mode differentiation has to see each operator."""
    return bool(
        _has_dispatch_mode() or _has_function_mode() or is_transforming() or _is_jit_tracing() or may_have_tangents()
    )


def is_recorded() -> bool:
    """As `is_watched`, but not for the mode that merely sets a default device."""
    if _has_dispatch_mode() or is_transforming() or _is_jit_tracing() or may_have_tangents():
        return True
    return _has_function_mode() and any(type(mode).__name__ != "DeviceContext" for mode in _function_modes())


def refuse_tracing(what: str) -> None:
    """For work that is no operator. A trace would keep its allocations and miss its launches, and so return junk."""
    if not is_recorded():
        return
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    if _is_jit_tracing() or get_proxy_mode() is not None:
        raise RuntimeError(
            f"{what} cannot be recorded by torch.jit.trace, make_fx or torch.export: "
            "call it outside the trace, or use torch.compile"
        )


def needs_derivative(tensor: torch.Tensor | None) -> bool:
    if tensor is None:
        return False
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    # Inside an operator's kernel, autograd has been dealt with and a tangent cannot be asked for.
    if not may_have_tangents() or _is_key_excluded(_AUTOGRAD):
        return False
    return forward_ad.unpack_dual(tensor).tangent is not None


def raw_apply(name: str, methods: dict[str, Any]) -> Any:
    """The `apply` of a node with these methods. `autograd.Function`'s would cost more, and take over `torch.func`."""
    if not isinstance(_SingleLevelFunction, type):
        return type(name, (torch.autograd.Function,), methods).apply  # type: ignore[attr-defined]
    key = {"_compiled_autograd_key": staticmethod(_compiled_autograd_key)}
    return type(name, (_SingleLevelFunction,), methods | key).apply  # type: ignore[attr-defined]


def at_this_level() -> Any:
    """Lets `raw_apply` serve the innermost `torch.func` transform alone, as PyTorch's own autograd kernels do."""
    return _allow_single_level() if is_transforming() else contextlib.nullcontext()


def differentiation_modes() -> tuple[bool, bool]:
    """Whether reverse mode and forward mode are on."""
    return torch.is_grad_enabled(), _are_tangents_enabled()


@contextlib.contextmanager
def differentiating(reverse: bool, forward: bool) -> Iterator[None]:
    """An `autograd.Function` turns the modes off, which would hide its work from the enclosing transforms."""
    with torch.set_grad_enabled(reverse), _enable_tangents(forward):
        yield


def is_traced_from_inference(tensor: torch.Tensor) -> bool:
    """While Dynamo traces: whether the tensor is an input of the graph that was made in inference mode, or its view.

    Dynamo's own tensors do not show that, but it compiles anew when an input changes kind. So the answer is a constant.
    """
    return _answer_for_caller()


def _answer_for_caller() -> bool:
    """It takes no argument, because Dynamo would compute a tensor's real value to pass it."""
    try:
        graph = _private("_dynamo.symbolic_convert.InstructionTranslator").current_tx().output
        traced = graph.current_tx.symbolic_locals["tensor"].as_proxy().node.meta["example_value"]
        inputs = [each for each in graph.graphargs if torch.is_tensor(each.example) and each.example.is_inference()]
        return any(_is_alias(getattr(each.fake_tensor, "_local_tensor", each.fake_tensor), traced) for each in inputs)
    except (AttributeError, KeyError):  # PyTorch then refuses to save an inference tensor, and says to clone it
        return False


# What `torch.compiler.assume_constant_result` does, without its import of Dynamo.
_answer_for_caller._dynamo_marked_constant = True  # type: ignore[attr-defined]
