"""KL divergence from logits: one pass over them forward, and one backward."""

import math
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np

from ..._device import Card, Kernel, Source, Stream
from ..._device.declarations import I64, Address, Double, Int, constant, pack, struct
from ..._device.tickets import TICKET_BYTES, zeroed_tickets
from ..plan import PACK_BYTES, Plan, Shape, Spec, Workspace, packed_spec, planner
from ..sizes import ceil_div, round_up
from ..tuning import Tuning, modelled
from ..types import C_NAMES, FLOAT32, FLOAT64
from .axes import axes_of, broadcast_shape, broadcast_strides, merged

REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}
TOKEN_AXES = constant("TOKEN_AXES", 7)  # that are left when those which continue each other have been joined
TILE_WORDS = 16  # a thread's
MOST_STRIPE_WORDS = 2**24  # bounds both the 32-bit indices and the rounding of a thread's sums
_SAVED_NUMBERS, _TALLY_NUMBERS, _TOTAL_BYTES = 5, 6, 16  # the sizes of `Saved`, `Tally` and `Total`


@dataclass(frozen=True)
class LogitsTuning(Tuning):
    threads: int = modelled(256)
    blocks_per_multiprocessor: int = modelled(3)  # at 80 registers a thread; 64 would spill
    forward_words: int = modelled(128, sweep=(64, 128, 256))  # enough for a thread to pay for starting a stripe
    backward_words: int = modelled(64, sweep=(32, 64, 128))
    least_stripe_tiles: int = modelled(2)  # of a whole block; below this, a second launch costs more than it saves
    waves: int = modelled(8, sweep=(2, 8))  # times the blocks that fit at once, so that the last leaves little idle
    transposed_group: int = modelled(4)  # where neighbouring tokens share sectors, a warp takes eight of them


@struct
class TokenOffsets(NamedTuple):
    x: I64
    t: I64
    extra: I64  # an operand with one value per token


@struct
class TokenAxis(NamedTuple):
    length: I64
    strides: TokenOffsets


@struct
class TokenLayout(NamedTuple):
    tokens: I64
    words: I64
    x_step: I64
    t_step: I64
    stripes: I64  # per token; a group of `1 << group_bits` threads takes one at a time
    stripe_words: I64
    group_bits: Int
    axes: Int
    axis: Annotated[tuple[TokenAxis, ...], TOKEN_AXES]  # the innermost first


@struct
class LossOutputs(NamedTuple):
    result: Address
    saved: Address  # null, or a `Saved` per token and then the derivative of the result by a token's divergence
    ticket: Annotated[int, "u32*"]
    partials: Address
    reduction: Int


_SOURCE = Source("dense/kl_logits.cu", LogitsTuning, NONE=REDUCTIONS["none"], MEAN=REDUCTIONS["mean"])
_LOGITS, _LAYOUT = {"x": Address, "t": Address}, {"layout": TokenLayout, "inverse_temperature": Double}
_FORWARD = Kernel(
    _SOURCE,
    "kl_logits_kernel",
    {**_LOGITS, "mask": Address, **_LAYOUT, "tallies": Address, "outputs": LossOutputs},
    "threads",
    samples=[("float", "float", False), ("BFloat16", "BFloat16", False), ("Half", "double", True)],
)
_PARTS = {"tallies": Address, "tokens": I64, "stripes": I64, "group_bits": I64, "inverse_temperature": Double}
_MERGE = Kernel(
    _SOURCE, "kl_logits_merge_kernel", {**_PARTS, "outputs": LossOutputs}, "threads", samples=[("float",), ("double",)]
)
_BACKWARD = Kernel(
    _SOURCE,
    "kl_logits_backward_kernel",
    {**_LOGITS, "upstream": Address, **_LAYOUT, "saved": Address, "x_gradient": Address, "t_gradient": Address},
    "threads",
    samples=[
        ("float", "float", True, True, False),
        ("BFloat16", "BFloat16", True, False, True),
        ("Half", "double", False, True, True),
    ],
)


def real_type(x_type: np.dtype, t_type: np.dtype) -> np.dtype:
    return FLOAT64 if FLOAT64 in (x_type, t_type) else FLOAT32


def saved_size(tokens: int) -> int:
    """How many numbers `forward` saves for `backward`."""
    return _SAVED_NUMBERS * tokens + 1


def _blocks(card: Card, jobs: int, group_bits: int) -> int:
    tuning = LogitsTuning.on(card)
    most = card.multiprocessors * tuning.blocks_per_multiprocessor * tuning.waves
    return min(max(ceil_div(jobs << group_bits, tuning.threads), 1), most)


def share_out(card: Card, x: Spec, t: Spec, extra: Spec | None, thread_words: int) -> TokenLayout:
    """A thread gets `thread_words` of a stripe, or fewer where there are too few to fill the device."""
    tuning, shape = LogitsTuning.on(card), broadcast_shape(x.shape, t.shape)
    tokens, words = math.prod(shape[:-1]), shape[-1]
    x_step, t_step = steps = [broadcast_strides(own, len(shape))[-1] for own in (x, t)]
    firsts = [own._replace(shape=own.shape[:-1], strides=own.strides[:-1]) for own in (x, t)]
    joined = merged(reversed(axes_of(shape[:-1], [*firsts, extra])), keeps_order=True) if tokens else []
    if len(joined) > TOKEN_AXES:
        raise ValueError(f"the logits have {len(joined)} token axes that cannot be merged; at most {TOKEN_AXES} work")
    axes = [TokenAxis(axis.size, TokenOffsets(*axis.strides)) for axis in joined]
    axes += [TokenAxis(1, TokenOffsets(0, 0, 0))] * (TOKEN_AXES - len(axes))
    transposed = any(abs(across) == 1 < abs(along) for across, along in zip(axes[0].strides, steps, strict=False))

    share = tokens * words // (card.multiprocessors * tuning.blocks_per_multiprocessor * tuning.threads)
    thread_words = min(thread_words, max(share, TILE_WORDS))
    bits = (
        min(max(words // thread_words, 1), tuning.transposed_group if transposed else tuning.threads).bit_length() - 1
    )
    wanted = max(share // tuning.waves, thread_words, tuning.least_stripe_tiles * TILE_WORDS) << bits
    stripes = max(words // wanted, ceil_div(words, MOST_STRIPE_WORDS))
    length = round_up(ceil_div(words, stripes), TILE_WORDS << bits)
    stripes = ceil_div(words, length)
    return TokenLayout(tokens, words, x_step, t_step, stripes, length, bits, max(len(joined), 1), (*axes,))


def _are_in_step(shape: Shape, *layouts: Spec) -> bool:
    """Whether each word's packs are aligned in all of the arrays or in none."""
    pack = PACK_BYTES // max(layout.dtype.itemsize for layout in layouts)
    places = [(own.misalignment // own.dtype.itemsize, *broadcast_strides(own, len(shape))) for own in layouts]
    return len({tuple(place % pack for place in own) for own in places}) == 1


@planner
def plan_forward(card: Card, x: Spec, t: Spec, mask: Spec | None, reduction: str, saves: bool) -> Plan:
    """The inputs are `x`, `t`, `mask` and the inverse temperature; the outputs, the result and the saved numbers."""
    tuning, shape, real = LogitsTuning.on(card), broadcast_shape(x.shape, t.shape), real_type(x.dtype, t.dtype)
    layout = share_out(card, x, t, mask, tuning.forward_words)
    tokens, stripes, packed = layout.tokens, layout.stripes, pack(layout)
    blocks, merge_bits = (
        _blocks(card, tokens * stripes, layout.group_bits),
        (min(stripes, tuning.threads) - 1).bit_length(),
    )
    last_blocks = min(blocks, _blocks(card, tokens, merge_bits)) if stripes > 1 else blocks
    kernel = _FORWARD.variant(tuning, C_NAMES[x.dtype], C_NAMES[t.dtype], _are_in_step(shape, x, t))
    merge, workspace = _MERGE.variant(tuning, C_NAMES[real]), Workspace()
    shares_sum = reduction != "none" and last_blocks > 1
    spare, partials = (workspace.reserve(shares_sum * size) for size in (TICKET_BYTES, last_blocks * _TOTAL_BYTES))
    tallies = workspace.reserve((stripes > 1) * tokens * stripes * _TALLY_NUMBERS * real.itemsize)

    def run(stream: Stream, x: int, t: int, mask: int, inverse: float, result: int, saved: int, work: int) -> None:
        ticket = zeroed_tickets(stream, work + spare) if shares_sum else 0
        outputs = LossOutputs(result, saved, ticket, work + partials, REDUCTIONS[reduction])
        shared = {"inverse_temperature": inverse, "tallies": work + tallies, "outputs": outputs}
        stream.launch(kernel, blocks, x=x, t=t, mask=mask, layout=packed, **shared)
        if stripes > 1:
            stream.launch(merge, last_blocks, tokens=tokens, stripes=stripes, group_bits=merge_bits, **shared)

    result = packed_spec(shape[:-1] if reduction == "none" else (), real)
    return Plan((result, packed_spec((saved_size(tokens),), real) if saves else None), workspace.nbytes, run)


@planner
def plan_backward(card: Card, x: Spec, t: Spec, upstream: Spec, wants_x: bool, wants_t: bool) -> Plan:
    """The inputs are `x`, `t`, `upstream`, the inverse temperature and the saved numbers, which tell the mask."""
    tuning, shape = LogitsTuning.on(card), broadcast_shape(x.shape, t.shape)
    layout = share_out(card, x, t, upstream, tuning.backward_words)
    blocks, packed = _blocks(card, layout.tokens * layout.stripes, layout.group_bits), pack(layout)
    aligned = _are_in_step(shape, x, t, packed_spec(shape, x.dtype))
    kernel = _BACKWARD.variant(tuning, C_NAMES[x.dtype], C_NAMES[t.dtype], wants_x, wants_t, aligned)

    def run(
        stream: Stream, x: int, t: int, upstream: int, inverse: float, saved: int, dx: int, dt: int, _: int
    ) -> None:
        if layout.tokens and (wants_x or wants_t):
            inputs = {"x": x, "t": t, "upstream": upstream, "inverse_temperature": inverse, "saved": saved}
            stream.launch(kernel, blocks, layout=packed, x_gradient=dx, t_gradient=dt, **inputs)

    gradients = packed_spec(shape, x.dtype) if wants_x else None, packed_spec(shape, t.dtype) if wants_t else None
    return Plan(gradients, 0, run)
