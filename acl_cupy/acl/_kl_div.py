"""KL divergence in two steps: the first checks the tensors and finds the program, and the second runs it."""

from __future__ import annotations

import ctypes
import math
from typing import Any

from .._core.device import get_device
from .._core.overlap import overlaps_itself
from .._core.program import Program
from .._core.sizes import round_up
from .._core.specs import PACK_BYTES, array_at
from .._core.walk.axes import broadcast_shape
from .._kl.kernels import Formula, loss_program
from ._calls import NN, Refusal, entry
from ._memory import VOID, is_dense
from ._objects import Opaque, object_output
from ._operands import Pointers
from ._scalars import output
from ._streams import queue_for
from ._tensor import FLOATING_TYPES, AclTensor
from ._values import INT64_MAX, SIZE_MAX, flag, integer, listed

_NAMES = "self", "target", "out"
_MOST_AXES = 8  # as specified
_NONE, _MEAN, _SUM, _BATCHMEAN = range(4)


class Executor(Opaque):
    description = "an executor"
    ending = "has already run, or one of its tensors has been destroyed"

    def __init__(self, program: Program, tensors: tuple[AclTensor, ...], ordinal: int | None) -> None:
        self.program, self.tensors, self.ordinal = program, tensors, ordinal
        self.workspace_bytes = program.workspace_bytes and program.workspace_bytes + PACK_BYTES  # at any alignment


def _check_supported(name: str, tensor: AclTensor) -> None:
    if tensor.data_type not in FLOATING_TYPES:
        raise Refusal(name, f"have the type {listed(*FLOATING_TYPES)}", f"has {tensor.data_type.name}")
    if len(tensor.view.spec.shape) > _MOST_AXES:
        raise Refusal(name, f"have at most {_MOST_AXES} dimensions", f"has {len(tensor.view.spec.shape)}")


def _loss_shape(input: AclTensor, target: AclTensor) -> tuple[int, ...]:
    try:
        shape = broadcast_shape(input.view.spec.shape, target.view.spec.shape)
    except ValueError:
        arrived = f"has shape {target.view.spec.shape}"
        raise Refusal("target", f"broadcast with self's shape {input.view.spec.shape}", arrived) from None
    if math.prod(shape) > INT64_MAX:
        raise Refusal("target", f"broadcast with self to at most {INT64_MAX} elements", f"gives shape {shape}")
    return shape


def _check_out(out: AclTensor, shape: tuple[int, ...], reduction: int) -> None:
    view = out.view
    if reduction != _NONE:
        if math.prod(view.shape) != 1:
            raise Refusal("out", f"have one element when reduction is {reduction}", f"has shape {view.shape}")
    elif view.shape != shape:
        raise Refusal("out", f"have the broadcast shape {shape}", f"has shape {view.shape}")
    elif not is_dense(view.shape, view.strides) and overlaps_itself(view.spec):
        raise Refusal("out", "not overlap itself", f"has shape {view.shape} and strides {view.strides}")


def _declare(operands: Pointers, name: str, tensor: AclTensor) -> int:
    """The address of the tensor's first element, once its data has been checked."""
    if not tensor.nbytes:
        return 0
    view, use = tensor.view, operands.writes if name == "out" else operands.reads
    return use(name, tensor.data, tensor.nbytes, VOID[view.spec.dtype.itemsize], view) + view.address


@entry(NN)
def aclnnKlDivGetWorkspaceSize(
    self: Any, target: Any, reduction: int, logTarget: bool, out: Any, workspaceSize: Any, executor: Any
) -> None:
    """Checks and prepares a KL divergence, for `aclnnKlDiv` to run. It reads no data and queues nothing.

    Each term is `target * (log(target) - self)`, which is NaN where the target is 0 or less. Terms are computed in
    fp32, summed in fp64, divided, and rounded once. The mean of no terms is NaN. The tensors' types may differ.

    Args:
        self: log-probabilities. Like `target` and `out`, it comes from `aclCreateTensor`, and holds ACL_FLOAT,
            ACL_FLOAT16 or ACL_BF16 in up to 8 dimensions with any strides.
        target: probabilities, which broadcast with `self`.
        reduction: 0 for the terms, 1 for their mean, 2 for their sum, 3 for their sum divided by `self`'s first size
            before broadcasting, or by 1 at rank 0.
        logTarget: whether `target` holds logarithms, which makes each term `exp(target) * (target - self)`.
        out: the result. It has the broadcast shape if `reduction` is 0, and otherwise one element.
        workspaceSize: an `acl.Ref`, which gets the bytes of workspace needed.
        executor: an `acl.Ref`, which gets the executor. One that never runs needs no clean-up.
    """
    tensors = self, target, out = (
        AclTensor.check("self", self),
        AclTensor.check("target", target),
        AclTensor.check("out", out),
    )
    size_target = output("workspaceSize", workspaceSize, ctypes.c_uint64)
    executor_target = object_output("executor", executor)
    if workspaceSize is executor:
        raise Refusal("executor", "be another variable than workspaceSize", "is the same")
    reduction = integer("reduction", reduction, _NONE, _BATCHMEAN)
    logTarget = flag("logTarget", logTarget)
    for name, tensor in zip(_NAMES, tensors, strict=True):
        _check_supported(name, tensor)
    shape = _loss_shape(self, target)
    _check_out(out, shape, reduction)

    device = get_device()
    ordinal = next((tensor.ordinal for tensor in tensors if tensor.nbytes), None)
    stream = device.stream(device.current() if ordinal is None else ordinal)
    operands = Pointers(stream.ordinal)
    input, goal, result = [
        array_at(_declare(operands, name, tensor), *tensor.view.spec[:3])
        for name, tensor in zip(_NAMES, tensors, strict=True)
    ]
    divisor = math.prod(shape if reduction == _MEAN else input.shape[:1] if reduction == _BATCHMEAN else ())
    axes = () if reduction == _NONE else None
    program = loss_program(stream.card, input.spec, goal.spec, result.spec, Formula(axes, divisor, logTarget, True))
    made = Executor(program, tensors, ordinal)
    size_target.value = made.workspace_bytes
    made.store(executor_target)


@entry(NN)
def aclnnKlDiv(workspace: Any, workspaceSize: int, executor: Any, stream: Any) -> None:
    """Queues the work that an executor stands for, and uses the executor up. A refused call leaves it usable.

    Args:
        workspace: device memory at any alignment, apart from the tensors. It may be `None` if none is needed.
        workspaceSize: its bytes, at least what `aclnnKlDivGetWorkspaceSize` gave.
        executor: from the same call. Its three tensors and their data must still exist.
        stream: where the work goes; `None` is the default stream.
    """
    prepared = Executor.check("executor", executor)
    needed = prepared.workspace_bytes
    workspaceSize = integer("workspaceSize", workspaceSize, needed, SIZE_MAX)
    queue = queue_for("stream", stream, prepared.ordinal)
    operands, addresses = Pointers(queue.ordinal), []
    for name, tensor in zip(_NAMES, prepared.tensors, strict=True):
        if not tensor.is_alive:
            raise Refusal("executor", "have all of its tensors", f"{name} has been destroyed")
        addresses.append(_declare(operands, name, tensor))
    workspace = operands.writes("workspace", workspace, workspaceSize, VOID[1], nullable=not needed)
    prepared.program.run(queue.stream, *addresses, round_up(workspace, PACK_BYTES))
    operands.keep_alive(queue)
    prepared.destroy()
