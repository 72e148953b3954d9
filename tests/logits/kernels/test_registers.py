"""No loss from logits spills a register, whatever types it is given. No GPU is needed."""

import importlib
import itertools
import re

import pytest

from acl_cupy._core.specs import PACK_BYTES
from acl_cupy._core.types import C_NAMES, REAL_TYPES
from acl_cupy._logits.kernels import declarations, losses
from acl_cupy._logits.kernels.losses import Loss
from acl_cupy._logits.kernels.tokens import LogitsTuning, any_length, fixed_length, single_entries

pytestmark = [pytest.mark.portable, pytest.mark.slow, pytest.mark.spills]

DENSE = [Loss(beta, None, ignore_index) for beta in (0, 0.01, 0.5, 1) for ignore_index in (None, -100)]


def variants(loss, x, t, accesses=("aligned", "aligned"), wants=(True, False, False), entries=None):
    read = [x] if loss.tail else [x, t]
    size = max(dtype.itemsize for dtype in read)
    run = PACK_BYTES // size
    walk = fixed_length(entries, run, [1]) if entries else any_length(run, len(read))
    for stage in [*("first", "second")[: loss.exchanges], "backward"]:
        own = single_entries(run) if "strided" in accesses and size > 2 and stage != "backward" else walk
        reader = declarations.reader(C_NAMES[x], "NoLogits" if loss.tail else C_NAMES[t], own, *accesses)
        arguments = losses.policy(loss, losses.real_type(x, t), stage, size > 2), reader
        if stage == "backward":
            yield declarations.BACKWARD.variant(LogitsTuning(), *arguments, *wants)
        else:
            yield declarations.FORWARD.variant(LogitsTuning(), *arguments)


def all_variants():
    for dtype in REAL_TYPES:  # these have the fewest registers
        for loss in [*DENSE, Loss(0.5, "drop")]:
            yield from variants(loss, dtype, dtype)
        for loss in (Loss(), Loss(0.01, None, -100)):  # these sizes give the longest first tiles
            yield from variants(loss, dtype, dtype, wants=(True, True, True), entries=37 if dtype.itemsize == 2 else 33)
    for x, t in itertools.product(REAL_TYPES, repeat=2):
        yield from variants(Loss(ignore_index=-100), x, t, ("strided", "strided"), (True, True, True))


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize("variant", list(dict.fromkeys(all_variants())), ids=str)
def test_no_register_is_spilled(variant, target):
    pytest.importorskip("cupy")
    output = importlib.import_module("acl_cupy._core.device.nvrtc").compile_variant(
        variant, target, "--ptxas-options=-v"
    )
    assert set(re.findall(r"(\d+) bytes spill", output.log)) == {"0"}
