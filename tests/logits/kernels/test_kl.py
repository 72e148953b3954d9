import itertools
import re

import numpy as np
import pytest

from acl_cupy._core.program import Program
from acl_cupy._core.specs import Spec, array_at
from acl_cupy._core.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from acl_cupy._logits.kernels.tokens import (
    MOST_STRIPE_ENTRIES,
    TOKEN_AXES,
    LogitsTuning,
    TokenOperands,
    blocks_for,
    fixed_length,
    share_out,
)
from tests.cards import card
from tests.logits.kernels.logits import Uploaded, check, logits, run, upload
from tests.logits.reference import from_logits
from tests.memory import assert_same_bits
from tests.properties import for_all

INF = np.inf
TUNING = LogitsTuning()


def layout_of(card, tokens, entries, transposed=False):
    across, along = (1, 9) if transposed else (entries, 1)
    operands = TokenOperands(*[Spec(FLOAT32, (tokens,), (across,))] * 2)
    return share_out(card, (tokens, entries), operands, [along] * 2, TUNING.forward_entries)


@pytest.fixture
def kernels(monkeypatch):
    """The variants that programs have launched."""
    run_program, launched = Program.run, []

    def run_and_note(program, *arguments):
        launched.extend(program.kernels)
        run_program(program, *arguments)

    monkeypatch.setattr(Program, "run", run_and_note)
    return launched


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
def test_every_short_length_and_both_sides_of_each_tile(stream, dtype):
    for entries in [*range(2, 36), 63, 64, 65, 511, 513, 1024, 4095, 4096, 4097, 4105]:
        check(stream, *logits((3, entries), dtype), "sum" if entries % 2 else "none")


@pytest.mark.parametrize(
    ("tokens", "entries", "multiprocessors", "stripes"),
    [(700, 3, 1, 1), (9000, 2, 1, 1), (70, 300, 1, 1), (5, 2100, 4, 1), (3, 24577, 132, 3), (1, 270_001, 132, 22)],
)
def test_many_short_tokens_and_a_few_long_ones(stream, tokens, entries, multiprocessors, stripes):
    stream.card = card(multiprocessors)
    assert layout_of(stream.card, tokens, entries).stripes == stripes
    mask = np.arange(tokens) % 3 != 1
    x, t = logits((tokens, entries))
    x[~mask] = np.nan
    check(stream, x, t, "mean", 2.0, mask, rtol=1e-4 if entries < 4 else None)


@pytest.mark.parametrize(("x_type", "t_type"), [(FLOAT64, FLOAT64), (FLOAT16, FLOAT32), (BFLOAT16, FLOAT64)], ids=str)
def test_other_types(stream, x_type, t_type):
    check(stream, *logits((2, 17001), x_type, t_type), "mean", 0.7)


@pytest.mark.parametrize(
    ("dtype", "entries", "take", "walk"),
    [
        (BFLOAT16, 10, np.s_[:], "FixedLength<8, 2, 0, 6, 2, 4, 4>"),
        (BFLOAT16, 37, np.s_[:], "FixedLength<8, 2, 1, 7, 1, 2, 2, 4, 4, 8>"),
        pytest.param(FLOAT32, 24, np.s_[:, 1:22], "FixedLength<4, 4, 1, 3, 1, 2, 2>", marks=pytest.mark.slow),
        pytest.param(FLOAT64, 14, np.s_[:, ::2], "FixedLength<2, 2, 1, 0, 1, 2>", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_many_tokens_of_a_short_vocabulary_have_a_walk_of_their_own(stream, kernels, dtype, entries, take, walk):
    stream.card = card(1)
    mask = np.arange(3 * TUNING.threads + 5) % 7 > 0
    x, t = logits((len(mask), entries), dtype)
    x[~mask] = np.nan
    check(stream, x[take], t[take], "mean", 2.0, mask)
    assert walk in kernels[0].expression
    assert "FixedLength" in kernels[1].expression


@pytest.mark.parametrize(
    ("dtype", "entries", "take", "access"),
    [
        (BFLOAT16, 5, lambda x, t: (x, t), "aligned"),
        (FLOAT32, 4, lambda x, t: (x.T.copy().T, t[::-1]), "strided"),
        pytest.param(FLOAT16, 9, lambda x, t: (x[:, 1:8], t[:, 1:8]), "aligned", marks=pytest.mark.slow),
        pytest.param(FLOAT64, 3, lambda x, t: (x, t[5]), "shifted", marks=pytest.mark.slow),
    ],
)
def test_the_shortest_tokens(stream, kernels, dtype, entries, take, access):
    """A thread takes four tokens or five."""
    stream.card = card(1)
    x, t = take(*logits((29 * TUNING.threads + 5, entries), dtype))
    exact = from_logits(x, t, 2.0).tokens
    for reduction, expected in ("none", exact), ("sum", exact.sum()), ("mean", exact.mean()):
        np.testing.assert_allclose(run(stream, x, t, reduction, 2.0), expected, 1e-10 if dtype == FLOAT64 else 1e-5)
    assert all("FixedLength" in kernel.expression and access in kernel.expression for kernel in kernels)


def test_saving_changes_no_bit(stream):
    stream.card = card(1)
    x, t = logits((13 * TUNING.threads + 5, 5), BFLOAT16)
    for reduction in ("none", "mean"):
        assert_same_bits(run(stream, x, t, reduction), run(stream, x, t, reduction, upstream=1)[0])


def test_the_short_walk_hides_no_infinite_or_undefined_divergence(stream, kernels):
    stream.card = card(1)
    x, t = logits((3 * TUNING.threads, 5), BFLOAT16)
    x[0, 1] = x[1] = t[2] = x[5, 0] = t[5, 0] = -INF
    x[3, 2], t[3, 2], x[4, 0], x[5] = np.nan, -INF, INF, t[5]
    np.testing.assert_array_equal(run(stream, x, t)[:6], [INF, np.nan, np.nan, np.nan, np.nan, 0])
    assert "FixedLength" in kernels[0].expression


def test_the_short_walk_keeps_the_bits_of_tokens_that_are_whole_runs(stream):
    x, t = logits((3 * TUNING.threads * 2, 24))
    stream.card = card(1)
    short = run(stream, x, t)
    stream.card = card(1, LogitsTuning(short_entries=0))
    assert_same_bits(short, run(stream, x, t))


@pytest.mark.portable
@pytest.mark.parametrize("run", [2, 4, 8])
def test_every_short_token_is_cut_into_aligned_runs(run):
    for entries, step in itertools.product(range(1, TUNING.short_backward_entries + 1), (1, 2, 4, 8)):
        _, depth, tiles, lead_bits, *ends = map(int, re.findall(r"\d+", fixed_length(entries, run, [step])))
        for first in range(0, run, step):
            assert -first % run & ~lead_bits == 0
            end = first + entries
            for length in ends:
                assert (first if first & length and length < run else end) % length == 0
                first, end = (first + length, end) if first & length & lead_bits else (first, end - length)
            assert end - first == tiles * depth * run
            assert not tiles or first % run == 0


@pytest.mark.parametrize("wanted", [(True, False), (False, True)])
def test_one_gradient_alone(stream, wanted):
    check(stream, *logits((4, 101)), mask=np.array([True, False, True, True]), wanted=wanted)


@pytest.mark.parametrize(
    "take",
    [
        lambda x, t: (x[:, :-1], t[:, 1:]),
        lambda x, t: (x[..., 1:], t[..., :-1]),
        lambda x, t: (x[:, :-1], t[:, :-1].copy()),
        lambda x, t: (x[..., :39], t[..., ::-2]),
        lambda x, t: (x[..., ::2], t[..., :39]),
        lambda x, t: (x.transpose(0, 2, 1), t.transpose(0, 2, 1)),
        lambda x, t: (x.transpose(1, 0, 2)[::-1], t[0, :, None]),
        lambda x, t: (x[0, 0], t),
        lambda x, t: (x[1, 2], t[2, 1]),
    ],
)
def test_views(stream, take):
    x, t = take(*logits((3, 20, 77)))
    tokens = np.broadcast_shapes(x.shape, t.shape)[:-1]
    check(stream, x, t, mask=(np.arange(2 * tokens[-1]) % 6 > 0)[::2] if tokens else None)


@pytest.mark.parametrize(("tokens", "entries"), [(150, 301), (70, 302)])
def test_transposed_tokens_whose_gradients_are_aligned_differently(stream, tokens, entries):
    """A warp's tokens are then 4 and 2 apart."""
    stream.card = card(1)
    x, t = logits((entries, tokens))
    check(stream, x.T, t.T, mask=np.arange(tokens) % 5 > 0)


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "entries"), [(300, 17), (150, 41), (70, 301)])
def test_a_transposed_teacher_beside_ragged_rows_in_half_precision(stream, tokens, entries):
    """A warp's tokens are then 8 apart in both passes, in groups of 1, 2 and 4 threads."""
    x, t = logits((entries, tokens), BFLOAT16)
    check(stream, x.T.copy(), t.T, mask=np.arange(tokens) % 5 > 0)


def test_as_many_token_axes_as_cannot_be_joined(stream):
    x, t = logits((2,) * TOKEN_AXES + (5,))
    check(stream, x, t.transpose(*reversed(range(TOKEN_AXES)), -1), rtol=1e-4)
    x, t = logits((2,) * (TOKEN_AXES + 2))
    with pytest.raises(ValueError, match="token axes"):
        run(stream, x, t.T)


def test_a_transposed_token_of_more_stripes_than_a_block_has_threads(stream):
    stream.card = card(132)
    x, t = logits((60_000, 2))
    assert layout_of(stream.card, 2, 60_000, transposed=True).stripes > TUNING.threads
    check(stream, x.T, t.T, "sum")


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16, FLOAT64], ids=str)
def test_identical_logits_give_exactly_zero(stream, dtype):
    x, _ = logits((2, 17001), dtype, spread=9)
    x[0, ::3] = -INF
    for part in run(stream, x, x.copy(), temperature=1.7, upstream=1):
        assert not part.astype("f8").any()


@pytest.mark.parametrize(("noise", "shift"), [(1e-1, 0), (1e-3, 0), (1e-5, 0), (1e-2, 70)])
@pytest.mark.parametrize("entries", [50, 17001])
def test_small_divergences_keep_their_digits(stream, noise, shift, entries):
    t, offsets = logits((2, entries), spread=1)
    check(stream, t + noise * offsets + shift, t, rtol=1e-4 if shift else 2e-5)


@pytest.mark.parametrize(("dtype", "rtol"), [(FLOAT32, 3e-6), (FLOAT64, 1e-13)], ids=str)
def test_gaps_on_both_sides_of_the_series_limit(stream, dtype, rtol):
    gaps = np.array([0.3, 0.45, 0.499, 0.501, 0.7, 1.0])
    t = np.tile([0.0, -1.0], (12, 1))
    check(stream, (t + np.outer([*gaps, *-gaps], [0, 1])).astype(dtype), t.astype(dtype), rtol=rtol)


@pytest.mark.parametrize(("dtype", "rtol"), [(FLOAT32, 1e-5), (FLOAT64, 1e-13)], ids=str)
def test_the_logarithm_of_any_ratio_of_normalisers(stream, dtype, rtol):
    """The ratio runs from 1 / 8 to 8, through both forms of the divergence and the ends of each octave."""
    x, t = np.zeros((2, 120, 8), dtype)
    x[:, 1:], t[:, 1:] = -np.linspace(0.05, 12, 120)[:, None], -np.linspace(12, 0, 120)[:, None]
    check(stream, x, t, rtol=rtol)


def test_rising_logits_move_the_maxima_at_every_tile(stream):
    stream.card = card(1)
    t = np.linspace(-5, 5, 60_000, dtype="f4").copy()
    check(stream, t * np.float32(1.001), t, rtol=2e-5)
    check(stream, -t, t)


@pytest.mark.parametrize("floor", [-INF, np.finfo("f4").min, -1e9])
@pytest.mark.parametrize("entries", [40, 17001])
def test_masked_vocabularies(stream, floor, entries):
    x, t = logits((3, entries))
    t[:, : entries - 7] = floor  # whole tiles and stripes hold nothing else
    x[1, : entries - 7] = -INF
    x[2, : entries // 2 : 2] = floor
    check(stream, x, t)
    check(stream, x[:, ::-1].copy(), t[:, ::-1].copy())


@pytest.mark.parametrize("entries", [5, 17001])
def test_infinite_and_undefined_divergences_are_not_hidden(stream, entries):
    x, t = logits((7, entries))
    x[0, 1] = x[1, :-1] = -INF
    x[2, 3] = t[3, 0] = np.nan
    x[4, 2], t[4, 2] = np.nan, -INF
    x[5, 0], t[6] = INF, -INF
    result, d_input, _ = run(stream, x, t, upstream=1)
    np.testing.assert_array_equal(result, [INF, INF] + [np.nan] * 5)
    np.testing.assert_allclose(d_input[:2], from_logits(x[:2], t[:2]).d_input, atol=1e-6)
    assert np.isnan(d_input[2:]).all()


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_no_tokens_give_zero(stream, reduction):
    assert run(stream, *logits((0, 5)), reduction, upstream=1)[0] == 0
    for part in run(stream, *logits((600, 20)), reduction, mask=np.array(False), upstream=INF):
        assert not part.any()


def test_masked_tokens_are_not_read(stream):
    """The second token lies far outside the allocation."""
    x, t = (upload(stream, row) for row in logits((40,)))
    for operand in (x, t):
        operand.tensor = array_at(operand.tensor.address, operand.tensor.dtype, (2, 40), (2**44, 1))
    result, *gradients = run(stream, x, t, "mean", mask=np.array([True, False]), upstream=1)
    assert result == pytest.approx(from_logits(*logits((40,))).tokens, 1e-5)
    assert not np.array(gradients)[:, 1].any()


@pytest.mark.parametrize("axis", [0, 1])
def test_offsets_past_32_bits(device, stream, axis):
    x, t = logits((2, 2), BFLOAT16)
    far = 2**32 + 8
    try:
        memory = device.allocate(2 * (far + 2), stream.ordinal)  # hardly any of it is touched
    except MemoryError:
        pytest.skip("needs 8 GiB of address space on the device")
    for index in range(2):
        stream.write(memory.address + 2 * far * index, np.take(x, index, axis))
    spread = Uploaded(memory, array_at(memory.address, BFLOAT16, (2, 2), (1, far) if axis else (far, 1)))
    for pair in zip(run(stream, spread, t, upstream=1), run(stream, x, t, upstream=1), strict=True):
        assert_same_bits(*pair)


def test_the_bits_repeat(stream):
    x, t = logits((40, 1500))
    first, second = (run(stream, x, t, "mean", upstream=1) for _ in range(2))
    for pair in zip(first, second, strict=True):
        assert_same_bits(*pair)


@pytest.mark.portable
@for_all(
    lambda st: (
        st.integers(0, 2**34),
        st.integers(1, 2**36),
        st.sampled_from([1, 4, 132]),
        st.booleans(),
    ),
    examples=200,
)
def test_stripes_cover_any_token_exactly(tokens, entries, multiprocessors, transposed):
    split = layout_of(card(multiprocessors), tokens, entries, transposed)
    assert (split.stripes - 1) * split.stripe_entries < entries <= split.stripes * split.stripe_entries
    assert split.stripe_entries <= MOST_STRIPE_ENTRIES
    assert 1 <= blocks_for(card(multiprocessors), tokens * split.stripes, split.group_bits) < 2**16
    if split.stripes > 1 and entries <= MOST_STRIPE_ENTRIES:
        assert tokens * split.stripes <= 10_000 * multiprocessors


def test_a_sum_over_many_blocks_needs_no_memset(stream, monkeypatch):
    x, t = logits((40, 1500))
    assert blocks_for(stream.card, 40, layout_of(stream.card, 40, 1500).group_bits) > 1
    first = run(stream, x, t, "sum")  # a stream's tickets are cleared once
    monkeypatch.setattr(stream, "fill", None)
    assert_same_bits(run(stream, x, t, "sum"), first)
