"""The fullest variants of the one-visit kernel fit the least shared memory, and spill nothing. No GPU is needed."""

import importlib
import re

import numpy as np
import pytest

from acl_cupy._core.device import Card
from acl_cupy._core.specs import packed_spec
from acl_cupy._core.types import BFLOAT16, FLOAT32
from acl_cupy._logits.kernels import step
from acl_cupy._logits.kernels.losses import Loss
from acl_cupy._logits.kernels.programs import LossSpecs

pytestmark = [pytest.mark.portable, pytest.mark.slow, pytest.mark.spills]

TOKENS, INT64 = 1000, np.dtype(np.int64)


@pytest.mark.parametrize("entries", [8000, 152_000])
@pytest.mark.parametrize(
    ("beta", "tail", "dtype"),
    [(0, None, BFLOAT16), (0.01, None, BFLOAT16), (1, None, FLOAT32), (0.3, "both", BFLOAT16)],
)
def test_no_register_is_spilled(beta, tail, dtype, entries):
    pytest.importorskip("cupy")
    x, labels = packed_spec((TOKENS, entries), dtype), packed_spec((TOKENS,), INT64)
    t, indices = (packed_spec((TOKENS, 32), own) for own in (FLOAT32, INT64)) if tail else (x, None)
    loss, specs = Loss(beta, tail, -100, softcap=9.0, reports=True), LossSpecs(x, t, indices, None, None, None, labels)
    (variant,) = step.step(Card(40, 75), loss, specs, "mean", step.Wanted(True, beta != 0)).kernels
    nvrtc = importlib.import_module("acl_cupy._core.device.nvrtc")
    output = nvrtc.compile_variant(variant, "sm_90", "--ptxas-options=-v")
    assert set(re.findall(r"(\d+) bytes spill", output.log)) == {"0"}
    assert b".local" not in output.ptx  # NVRTC has taken the gradient's address for a local one, in a copied visitor
