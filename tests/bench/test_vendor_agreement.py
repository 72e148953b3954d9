"""This library's index arrays and values against cuSPARSE's and cuBLAS's, on the same device buffers."""

from functools import partial

import numpy as np
import pytest

from bench.cases import dots, matrices, sparse, vendor
from bench.method.buffers import Buffer, Compressed
from bench.method.machine import MissingError
from bench.method.measuring import measure
from tests.memory import assert_same_bits

pytestmark = pytest.mark.gpu

every_matrix = pytest.mark.parametrize(
    ("family", "size"), [(family, size) for family in matrices.FAMILIES for size in (1000, 300_000)]
)


def outputs(machine, expected, *contenders):
    for prepare in contenders:
        result = Compressed.with_room_for(machine, expected)
        try:
            prepared = prepare(result)
        except MissingError as error:
            pytest.skip(str(error))
        prepared.run()
        yield [buffer.get() for buffer in result.buffers]


@every_matrix
@pytest.mark.parametrize("peer", [vendor.csrgeam2, vendor.spgeam])
def test_csrgeam2(machine, family, size, peer):
    # Powers of two make both products exact, so the bits do not depend on who fuses a multiply and an add.
    total = sparse.Sum(machine, *(matrices.generate(family, size, seed) for seed in (1, 2)), 2, -0.5)
    ours, theirs = outputs(machine, total.expected.matrix, total.ours, partial(total.cusparse, peer))
    for actual, expected in zip(ours, theirs, strict=True):
        assert_same_bits(actual, expected)


@every_matrix
def test_csr2csc(machine, family, size):
    transpose = sparse.Transpose(machine, matrices.generate(family, size, seed=1))
    ours, theirs = outputs(machine, transpose.expected.matrix, transpose.ours, transpose.cusparse)
    for actual, expected in zip(ours, theirs, strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("name", dots.KINDS)
@pytest.mark.parametrize("nbytes", [8, 4104, 16_000_008])
def test_dot(machine, name, nbytes):
    dot = dots.Dot(machine, name, nbytes)
    ours, theirs = (Buffer(machine, 1, dot.kind.dtype) for _ in range(2))
    dot.ours(ours)()
    try:
        dot.cublas(theirs)()
    except MissingError as error:
        pytest.skip(str(error))
    # cuBLAS sums in fp32, so its error follows the size of the terms and not that of their sum.
    terms = np.linalg.norm(dot.vectors[0] * dot.vectors[1])
    np.testing.assert_allclose(ours.get(), theirs.get(), rtol=1e-5, atol=1e-4 * terms, equal_nan=False)


def test_nvidias_calls_can_be_captured_and_replayed(machine):
    a, b = (matrices.generate("banded", 300_000, seed) for seed in (1, 2))
    for input in (sparse.Sum(machine, a, b), sparse.Transpose(machine, a), dots.Dot(machine, "cdotc", 1 << 20)):
        case = next(case for case in input.cases() if case.level == "device")
        assert {(row.status, row.note) for row in measure(machine, case, "", samples=1)} == {("ok", "")}
