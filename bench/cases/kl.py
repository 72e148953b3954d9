"""The cases of KL divergence.

A real-sized input is a block of distinct tokens, repeated down the device's memory. The traffic is the whole input's,
while the host generates, and the fp64 reference covers, one block.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import scipy.special

import acl_cupy
from acl_cupy import acl
from acl_cupy._core.specs import row_major_strides
from acl_cupy._support.references import relative_error, widened

from ..method.buffers import Buffer, ok, write_repeated
from ..method.graphs import capturing_stream, preallocated_levels, replayed
from ..method.machine import Machine, MissingError, require
from ..method.measuring import Case, Contenders, Job
from ..results import OURS
from .operands import tensor, to_host

TYPES = {
    "fp32": (np.float32, "ACL_FLOAT"),
    "fp16": (np.float16, "ACL_FLOAT16"),
    "bf16": (ml_dtypes.bfloat16, "ACL_BF16"),
}
BLOCK_TOKENS = 32
_FP32_TOLERANCE = 1e-5


class Loss(NamedTuple):
    from_logits: bool
    per_token: bool
    backward: bool  # forward and backward, for the input's gradient
    tensors_held: int  # an estimate of the most that eager PyTorch holds at once, in inputs


LOSSES = {
    "kl_div": Loss(False, False, False, 7),
    "kl_div per token": Loss(False, True, False, 5),
    "kl_div + backward": Loss(False, False, True, 6),
    "from logits": Loss(True, False, False, 7),
    "from logits + backward": Loss(True, False, True, 8),
}


def torch_loss(loss: Loss) -> Callable[[Any, Any], Any]:
    functional = require("torch.nn.functional")

    def compute(input: Any, target: Any) -> Any:
        if loss.from_logits:
            return functional.kl_div(input.log_softmax(-1), target.log_softmax(-1), reduction="sum", log_target=True)
        if loss.per_token:
            return functional.kl_div(input, target, reduction="none").sum(-1)
        return functional.kl_div(input, target, reduction="sum")

    return compute


def our_loss(loss: Loss) -> Callable[..., Any]:
    if loss.from_logits:
        return partial(acl_cupy.kl_div_from_logits, reduction="sum")
    return partial(acl_cupy.kl_div, reduction="sum", axis=-1 if loss.per_token else None)


def compiled(machine: Machine, function: Callable[..., Any]) -> Callable[..., Any]:
    machine.require_cuda("triton")
    torch = machine.require_torch()
    torch.compiler.reset()  # past a few shapes and types of one function, PyTorch would stop compiling it
    return torch.compile(function, fullgraph=True, dynamic=False)


class Divergence:
    """A student near its teacher, as logits or as the log-probabilities and probabilities that `kl_div` takes."""

    def __init__(self, machine: Machine, name: str, shape: tuple[int, int], type_name: str) -> None:
        self.machine, self.name, self.loss, self.shape = machine, name, LOSSES[name], shape
        self.dtype, self.acl_type = np.dtype(TYPES[type_name][0]), getattr(acl, TYPES[type_name][1])
        tokens = math.gcd(shape[0], BLOCK_TOKENS)
        self.repeats = shape[0] // tokens
        teacher, noise = np.random.default_rng(2).standard_normal((2, tokens, shape[1]), np.float32)
        student, teacher = 2 * teacher + noise, 2 * teacher
        if not self.loss.from_logits:  # the C-shaped API gives NaN for a probability that rounds to 0
            smallest = float(ml_dtypes.finfo(self.dtype).smallest_subnormal)
            student = scipy.special.log_softmax(student, axis=1)
            teacher = np.maximum(scipy.special.softmax(teacher, axis=1), smallest)
        self.blocks = student.astype(self.dtype), teacher.astype(self.dtype)

    @cached_property
    def expected(self) -> tuple[np.ndarray, np.ndarray]:
        """The loss, and one block of its gradient."""
        input, target = map(widened, self.blocks)
        if self.loss.from_logits:
            input, target = scipy.special.log_softmax(input, axis=1), scipy.special.softmax(target, axis=1)
        tokens = np.tile((target * (np.log(target) - input)).sum(axis=1), self.repeats)
        gradient = np.exp(input) - target if self.loss.from_logits else -target
        return tokens if self.loss.per_token else tokens.sum(), gradient

    @cached_property
    def arrays(self) -> list[Any]:
        if not self.machine.is_cuda:
            return [np.tile(block, (self.repeats, 1)) for block in self.blocks]
        arrays = [self.machine.arrays.empty(self.shape, self.dtype) for _ in self.blocks]
        for array, block in zip(arrays, self.blocks, strict=True):
            write_repeated(self.machine, array.data.ptr, block, self.repeats)
        return arrays

    @cached_property
    def tensors(self) -> list[Any]:
        input, target = (tensor(self.machine, block).repeat(self.repeats, 1) for block in self.blocks)
        return [input.requires_grad_(self.loss.backward), target]

    def on_buffers(self, captured: bool = False) -> Job:
        buffers = [Buffer.holding(self.machine, block, self.repeats) for block in self.blocks]
        buffers.append(Buffer(self.machine, 1, self.dtype))
        input, target, out = (
            acl.aclCreateTensor(
                dims,
                len(dims),
                self.acl_type,
                row_major_strides(dims),
                0,
                acl.ACL_FORMAT_ND,
                dims,
                len(dims),
                b.address,
            )
            for dims, b in zip((self.shape, self.shape, (1,)), buffers, strict=True)
        )
        for described, buffer in zip((input, target, out), buffers, strict=True):
            weakref.finalize(buffer, acl.aclDestroyTensor, described)
        summed, size, executor = 2, acl.Ref(), acl.Ref()
        describe = partial(acl.aclnnKlDivGetWorkspaceSize, input, target, summed, False, out, size, executor)
        ok(describe())
        workspace = Buffer(self.machine, size.value)
        stream = capturing_stream(self.machine) if captured else None
        self.machine.stream.synchronize()

        def execute() -> None:
            ok(acl.aclnnKlDiv(workspace.address, workspace.nbytes, executor.value, stream))

        def run() -> None:  # an executor runs once
            ok(describe())
            execute()

        execute()
        job = Job(run, lambda _: relative_error(buffers[2].get()[0], self.expected[0]), workspace.nbytes)
        return replayed(self.machine, job, buffers[2]) if captured else job

    def on_arrays(self) -> Job:
        run = partial(our_loss(self.loss), *self.arrays)
        return Job(run, lambda result: relative_error(to_host(result), self.expected[0]))

    def on_tensors(self, function: Callable[[Any, Any], Any]) -> Job:
        (input, target), autograd = self.tensors, require("torch.autograd")

        def run() -> tuple[Any, Any]:
            loss = function(input, target)
            return loss, autograd.grad(loss, input)[0] if self.loss.backward else None

        return Job(run, lambda results: self._tensor_error(*results))

    def _tensor_error(self, loss: Any, gradient: Any) -> float:
        pairs = [(loss, self.expected[0])]
        if self.loss.backward:  # the extremes over the repeats bound every element
            repeated = gradient.reshape(self.repeats, -1, self.shape[1])
            pairs += [(repeated.amin(0), self.expected[1]), (repeated.amax(0), self.expected[1])]
        return max(relative_error(to_host(actual), expected) for actual, expected in pairs)

    def _ours(self) -> Job:
        try:
            return self.on_tensors(our_loss(self.loss))
        except MissingError:
            if self.loss.backward:
                raise
        return self.on_arrays()

    def liger(self) -> Job:
        module = self.machine.require_cuda("liger_kernel.transformers.kl_div")
        loss = module.LigerKLDIVLoss(reduction="sum", log_target=self.loss.from_logits)
        if self.loss.from_logits:
            return self.on_tensors(lambda input, target: loss(input.log_softmax(-1), target.log_softmax(-1)))
        return self.on_tensors(loss)

    def cases(self) -> Iterator[Case]:
        loss, entries = self.loss, math.prod(self.shape)
        nbytes = entries * self.dtype.itemsize
        # The gradient is written, and needs the target again; from logits, the input too.
        floor = nbytes * (2 + loss.backward * (2 + loss.from_logits))
        result = nbytes if loss.backward else self.shape[0] * self.dtype.itemsize * loss.per_token
        rounded = self.dtype.itemsize < 4 and (loss.backward or not loss.from_logits)
        tolerance = float(ml_dtypes.finfo(self.dtype).eps) if rounded else _FP32_TOLERANCE
        calls: Contenders = {
            OURS: self._ours,
            "PyTorch": lambda: self.on_tensors(torch_loss(loss)),
            "torch.compile": lambda: self.on_tensors(compiled(self.machine, torch_loss(loss))),
        }
        if not loss.per_token:
            calls["Liger-Kernel"] = self.liger
        for level, captured in preallocated_levels(self.machine) if self.name == "kl_div" else ():
            yield Case(self.name, level, entries, floor, result, tolerance, {OURS: partial(self.on_buffers, captured)})
        yield Case(self.name, "call", entries, floor, result, tolerance, calls)
