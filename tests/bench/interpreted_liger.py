"""Liger's own kernels on the processor. It takes a process: Triton's interpreter is chosen before Triton's import."""

import importlib

from triton.runtime import interpreter

from bench import kl
from bench.machine import Machine
from bench.method import measure


def allow_loops_over_arguments():
    """Triton 3.6 calls int() on a one-element array there, which NumPy refuses from 2.4 on."""
    prepare = interpreter._patch_lang_tensor

    def prepare_and_mend(tensor, scope):
        prepare(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = prepare_and_mend


def main():
    allow_loops_over_arguments()
    machine = Machine()
    machine.require_cuda = importlib.import_module
    for loss in (kl.Divergence(machine, name, (4, 33), "fp32") for name in kl.LOSSES):
        for case in (case for case in loss.cases() if "Liger-Kernel" in case.contenders):
            case.contenders = {"Liger-Kernel": case.contenders["Liger-Kernel"]}
            row = measure(machine, case, "", samples=1)[0]
            assert row.status == "ok", row
            assert row.error < 1e-5, row
            print(row.operator)
