"""Liger's own kernels on the processor. It takes a process: Triton's interpreter is chosen before Triton's import."""

import importlib

import numpy as np
from triton.runtime import interpreter

from bench.cases import distillation, kl
from bench.method.machine import Machine
from bench.method.measuring import measure


def mend_interpreter():
    """Two faults of Triton 3.6's interpreter, which Liger's kernels meet."""
    prepare = interpreter._patch_lang_tensor

    def prepare_for_loops(tensor, scope):  # it calls int() on a one-element array, which NumPy refuses from 2.4 on
        prepare(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    def splat(_, block, scalar):  # it gives the result of comparing two floats their type
        return interpreter.TensorHandle(np.full(block.shape, scalar.data.flat[0]), scalar.dtype.scalar)

    interpreter._patch_lang_tensor = prepare_for_loops
    interpreter.InterpreterBuilder.create_splat = splat


def main():
    mend_interpreter()
    machine = Machine()
    machine.require_cuda = importlib.import_module
    losses = [kl.Divergence(machine, name, (4, 33), "fp32") for name in kl.LOSSES]
    losses += [
        distillation.Distillation(machine, name, (6, 33, 8), "fp32", masked) for name, masked in distillation.STEPS
    ]
    for loss in losses:
        for case in (case for case in loss.cases() if "Liger-Kernel" in case.contenders):
            case.contenders = {"Liger-Kernel": case.contenders["Liger-Kernel"]}
            row = measure(machine, case, "", samples=1)[0]
            assert row.status == "ok", row
            assert row.error < 1e-5, row
            print(row.operator)
