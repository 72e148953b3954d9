"""KL divergence from logits: one pass over them forward, and one backward."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..._device import Kernel, Source, Stream, Variant
from ..plan import PACK_BYTES, Array, Shape, Spec, row_major_strides
from ..sizes import ceil_div, round_up
from ..types import C_NAMES, FLOAT32, FLOAT64
from .axes import broadcast_shape, broadcast_strides
from .reduce import SCRATCH_ALIGNMENT, THREADS, grid_sum_bytes, ready_scratch

REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}
TOKEN_AXES = 7  # that are left when those which continue each other have been joined

_SAVED_NUMBERS, _TALLY_NUMBERS, _TOTAL_BYTES = 5, 6, 16  # the sizes of `Saved`, `Tally` and `Total`

# Modelled, not measured.
BLOCKS_PER_MULTIPROCESSOR = 3  # at 80 registers a thread; 64 would spill
TILE_WORDS = 16  # a thread's
FORWARD_WORDS, BACKWARD_WORDS = 128, 64  # enough for a thread to pay for starting and ending a stripe
LEAST_STRIPE_TILES = 2  # of a whole block; below this, a second launch costs more than it saves
MOST_STRIPE_WORDS = 2**24  # bounds both the 32-bit indices and the rounding of a thread's sums
WAVES = 8  # times as many blocks as fit at once, so that masked tokens and the last wave leave little idle
TRANSPOSED_GROUP = 4  # where neighbouring tokens share sectors, a warp takes eight of them

_SOURCE = Source(
    "dense/kl_logits.cu",
    THREADS=THREADS,
    BLOCKS_PER_MULTIPROCESSOR=BLOCKS_PER_MULTIPROCESSOR,
    TOKEN_AXES=TOKEN_AXES,
    NONE=REDUCTIONS["none"],
    MEAN=REDUCTIONS["mean"],
)
_LAYOUT = f"{{6q2i{4 * TOKEN_AXES}q}}"
_FORWARD = Kernel(
    _SOURCE,
    "kl_logits_kernel",
    f"P P P {_LAYOUT} d P P P P q",
    THREADS,
    samples=[("float", "float", False), ("BFloat16", "BFloat16", False), ("Half", "double", True)],
)
_MERGE = Kernel(_SOURCE, "kl_logits_merge_kernel", "P q q q d P P P q", THREADS, samples=[("float",), ("double",)])
_BACKWARD = Kernel(
    _SOURCE,
    "kl_logits_backward_kernel",
    f"P P P {_LAYOUT} d P P P",
    THREADS,
    samples=[
        ("float", "float", True, True, False),
        ("BFloat16", "BFloat16", True, False, True),
        ("Half", "double", False, True, True),
    ],
)


class Split(NamedTuple):
    """Each token is `stripes` stripes, and a group of `1 << group_bits` threads takes one at a time."""

    stripes: int
    stripe_words: int
    group_bits: int
    blocks: int


class Plan(NamedTuple):
    """A forward pass. `scratch_bytes` is bounded by the card, whatever the number of tokens."""

    shape: Shape  # that the logits broadcast to
    real: np.dtype  # of the arithmetic, the result, the saved numbers and the upstream gradient
    scratch_bytes: int
    reduction: int
    kernel: Variant
    split: Split
    layout: Shape  # `TokenLayout`


def real_type(x_type: np.dtype, t_type: np.dtype) -> np.dtype:
    return FLOAT64 if FLOAT64 in (x_type, t_type) else FLOAT32


def saved_size(tokens: int) -> int:
    """How many numbers `forward` saves for `backward`."""
    return _SAVED_NUMBERS * tokens + 1


def _blocks(jobs: int, group_bits: int, multiprocessors: int) -> int:
    return min(max(ceil_div(jobs << group_bits, THREADS), 1), multiprocessors * BLOCKS_PER_MULTIPROCESSOR * WAVES)


def _bits(threads: int) -> int:
    return min(max(threads, 1), THREADS).bit_length() - 1


def split(tokens: int, words: int, multiprocessors: int, thread_words: int, most_group: int = THREADS) -> Split:
    """A thread gets `thread_words` of a stripe, or fewer where there are too few to fill the device."""
    share = tokens * words // (multiprocessors * BLOCKS_PER_MULTIPROCESSOR * THREADS)
    thread_words = min(thread_words, max(share, TILE_WORDS))
    group_bits = _bits(min(words // thread_words, most_group))
    wanted = max(share // WAVES, thread_words, LEAST_STRIPE_TILES * TILE_WORDS) << group_bits
    stripes = max(words // wanted, ceil_div(words, MOST_STRIPE_WORDS), 1)
    stripe_words = round_up(ceil_div(max(words, 1), stripes), TILE_WORDS << group_bits)
    stripes = max(ceil_div(words, stripe_words), 1)
    return Split(stripes, stripe_words, group_bits, _blocks(tokens * stripes, group_bits, multiprocessors))


def _token_axes(lengths: Shape, *strides: Shape) -> list[Shape]:
    """Each axis's length and strides, the innermost first, with the axes that continue each other joined."""
    axes: list[Shape] = []
    for length, *steps in reversed([axis for axis in zip(lengths, *strides, strict=False) if axis[0] != 1]):
        if axes and steps == [axes[-1][0] * step for step in axes[-1][1:]]:
            axes[-1] = (axes[-1][0] * length, *axes[-1][1:])
        else:
            axes.append((length, *steps))
    return axes if axes and 0 not in lengths else [(1, 0, 0, 0)]


def _share_out(
    multiprocessors: int, shape: Shape, x: Spec, t: Spec, extra: Spec | None, thread_words: int
) -> tuple[Split, Shape]:
    """The split and the `TokenLayout`. `extra` has a value a token."""
    tokens, words = math.prod(shape[:-1]), shape[-1]
    strides = broadcast_strides(x, len(shape)), broadcast_strides(t, len(shape))
    steps = [own[-1] for own in strides]
    axes = _token_axes(shape[:-1], *strides, broadcast_strides(extra, len(shape) - 1))
    if len(axes) > TOKEN_AXES:
        raise ValueError(f"the logits have {len(axes)} token axes that cannot be merged; at most {TOKEN_AXES} work")
    transposed = any(abs(across) == 1 < abs(along) for across, along in zip(axes[0][1:3], steps, strict=True))
    shares = split(tokens, words, multiprocessors, thread_words, TRANSPOSED_GROUP if transposed else THREADS)
    fields = [field for axis in axes for field in axis] + [0] * 4 * (TOKEN_AXES - len(axes))
    return shares, (tokens, words, *steps, *shares[:3], len(axes), *fields)


def _are_in_step(shape: Shape, *layouts: Spec) -> bool:
    """Whether each word's packs are aligned in all of the arrays or in none."""
    pack = PACK_BYTES // max(layout.dtype.itemsize for layout in layouts)
    places = [(own.misalignment // own.dtype.itemsize, *broadcast_strides(own, len(shape))) for own in layouts]
    return len({tuple(place % pack for place in own) for own in places}) == 1


def plan(multiprocessors: int, x: Array, t: Array, mask: Array | None, reduction: str) -> Plan:
    """`x` and `t` share the last axis, and their others broadcast. `mask`, a byte a token, broadcasts to those."""
    return _plan_forward(multiprocessors, x.spec, t.spec, mask and mask.spec, reduction)


@lru_cache(1024)
def _plan_forward(multiprocessors: int, x_key: Spec, t_key: Spec, mask_key: Spec | None, reduction: str) -> Plan:
    x, t, mask = x_key, t_key, mask_key if mask_key else None
    shape, real = broadcast_shape(x.shape, t.shape), real_type(x.dtype, t.dtype)
    shares, layout = _share_out(multiprocessors, shape, x, t, mask, FORWARD_WORDS)
    scratch_bytes = grid_sum_bytes(shares.blocks, _TOTAL_BYTES)
    if shares.stripes > 1:
        scratch_bytes += math.prod(shape[:-1]) * shares.stripes * _TALLY_NUMBERS * real.itemsize
    elif reduction == "none" or shares.blocks == 1:
        scratch_bytes = 0
    kernel = _FORWARD[C_NAMES[x.dtype], C_NAMES[t.dtype], _are_in_step(shape, x, t)]
    return Plan(shape, real, scratch_bytes, REDUCTIONS[reduction], kernel, shares, layout)


def forward(
    stream: Stream, plan: Plan, x: int, t: int, mask: int, temperature: float, result: int, saved: int, scratch: int
) -> None:
    """Queues KL(softmax(t / temperature) || softmax(x / temperature)) over the last axis, given the addresses.

    `result` is one `plan.real` number, or for "none" one a token, C-contiguous. `saved` is 0, or has room for
    `saved_size` such numbers. `scratch` may hold junk and have any alignment; it may be 0 if `plan.scratch_bytes` is.
    """
    stripes, _, _, blocks = plan.split
    if plan.scratch_bytes:
        scratch = ready_scratch(stream, scratch, tickets_are_clear=stripes > 1)  # the first kernel clears it then
    tallies = scratch + grid_sum_bytes(blocks, _TOTAL_BYTES) - SCRATCH_ALIGNMENT
    outputs = result, saved, scratch, plan.reduction
    stream.launch(plan.kernel, blocks, x, t, mask, plan.layout, 1 / temperature, tallies, *outputs)
    if stripes > 1:
        tokens, group_bits = plan.layout[0], _bits(2 * stripes - 1)
        blocks = min(blocks, _blocks(tokens, group_bits, stream.card.multiprocessors))
        merge = _MERGE[C_NAMES[plan.real]]
        stream.launch(merge, blocks, tallies, tokens, stripes, group_bits, 1 / temperature, *outputs)


def backward(
    stream: Stream, upstream: Array, x: Array, t: Array, temperature: float, saved: int, x_grad: int, t_grad: int
) -> None:
    """Queues the gradients of a `forward` that saved its numbers at `saved`; those also tell its mask and reduction.

    `upstream` is the gradient of its result. Each of the other two is 0 if it is not wanted, and otherwise the address
    of a C-contiguous array of the broadcast shape and its operand's type, aligned to `PACK_BYTES`.
    """
    launch = _plan_backward(stream.card.multiprocessors, upstream.spec, x.spec, t.spec, x_grad != 0, t_grad != 0)
    if launch:
        kernel, blocks, layout = launch
        inputs = x.address, t.address, upstream.address, layout, 1 / temperature, saved
        stream.launch(kernel, blocks, *inputs, x_grad, t_grad)


@lru_cache(1024)
def _plan_backward(
    multiprocessors: int, upstream: Spec, x_key: Spec, t_key: Spec, wants_x: bool, wants_t: bool
) -> tuple[Variant, int, Shape] | None:
    x, t = x_key, t_key
    shape = broadcast_shape(x.shape, t.shape)
    if 0 in shape or not (wants_x or wants_t):
        return None
    shares, layout = _share_out(multiprocessors, shape, x, t, upstream, BACKWARD_WORDS)
    gradient = Spec(x.dtype, shape, row_major_strides(shape), 0)
    aligned = _are_in_step(shape, x, t, gradient)
    return _BACKWARD[C_NAMES[x.dtype], C_NAMES[t.dtype], wants_x, wants_t, aligned], shares.blocks, layout
