"""No type that a user can ask for makes a kernel spill. The kernels' `samples` are the quick part of this."""

import importlib
import itertools
import re

import numpy as np
import pytest

from acl_cupy._core.device import Card
from acl_cupy._core.specs import Spec, packed_spec
from acl_cupy._core.types import COMPLEX128, NUMBER_C_NAMES, REAL_TYPES
from acl_cupy._dots import kernels as dots
from acl_cupy._kl import kernels as kl_div

pytestmark = [pytest.mark.portable, pytest.mark.slow, pytest.mark.spills]

SIGNS, SHAPE, INT64 = (True, False, False), (512, 4096), np.dtype("i8")
A100, H100, ADA = Card(108, 80), Card(132, 90), Card(128, 89)


def spilling(card, programs):
    """The kernels of these programs that spill on the card."""
    pytest.importorskip("cupy")
    nvrtc = importlib.import_module("acl_cupy._core.device.nvrtc")
    kernels = {kernel: None for program in programs for kernel in program.kernels}
    assert kernels
    logs = {each: nvrtc.compile_variant(each, f"sm_{card.capability}", "--ptxas-options=-v").log for each in kernels}
    return [str(each) for each, log in logs.items() if set(re.findall(r"(\d+) bytes spill", log)) != {"0"}]


def operands(x_type, y_type):
    """Both aligned, and then one shifted, which takes a register per value."""
    x, y = packed_spec(SHAPE, x_type), packed_spec(SHAPE, y_type)
    return [(x, y), (x, y._replace(misalignment=y_type.itemsize % 16))]


def with_results(x_type, y_types):
    """A complex result takes the kernel of every floating-point one, and an integer result has its own."""
    integers = [(y_type, INT64) for y_type in y_types if x_type.kind in "biu" and y_type.kind in "biu"]
    return [(y_type, COMPLEX128) for y_type in y_types] + integers


@pytest.mark.parametrize("card", [A100, H100, ADA], ids=lambda card: f"sm_{card.capability}")
@pytest.mark.parametrize("x_type", NUMBER_C_NAMES, ids=str)
def test_dot(card, x_type):
    x, others = Spec(x_type, (9,), (1,)), with_results(x_type, NUMBER_C_NAMES)
    assert not spilling(card, [dots.of_vectors(card, x, x._replace(dtype=y), result, SIGNS) for y, result in others])


@pytest.mark.parametrize("x_type", NUMBER_C_NAMES, ids=str)
def test_vecdot(x_type):
    """A type with itself has the most values in a pack, and with the other two the largest sums."""
    programs = [
        dots.along_axis(H100, x, y, packed_spec((SHAPE[1 - axis],), result), axis, SIGNS)
        for y_type, result in with_results(x_type, [x_type, COMPLEX128, INT64])
        for (x, y), axis in itertools.product(operands(x_type, y_type), (0, 1))
    ]
    assert not spilling(H100, programs)


@pytest.mark.parametrize("log_target", [False, True])
@pytest.mark.parametrize(("x_type", "t_type"), list(itertools.product(REAL_TYPES, repeat=2)), ids=str)
def test_kl_divergence(x_type, t_type, log_target):
    losses, gradients = [], []
    for (x, t), axes in itertools.product(operands(x_type, t_type), [(), (0,), (1,)]):
        out = packed_spec(tuple(n for axis, n in enumerate(SHAPE) if axis not in axes), x_type)
        formula = kl_div.Formula(axes, 1, log_target)
        losses.append(kl_div.loss_program(H100, x, t, out, formula))
        gradients.append(kl_div.gradients_program(H100, x, t, out, (x, t._replace(misalignment=0)), formula))
    row = packed_spec(SHAPE[1:], t_type)
    gradients.append(kl_div.gradients_program(H100, x, row, out, (x, row), formula))
    assert not spilling(H100, losses) + spilling(H100, gradients)
