"""The host's side of `tokens.cuh`: how tokens and their entries are shared among the threads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from ..._core.device import Card
from ..._core.device.declarations import I64, Int, constant, struct
from ..._core.sizes import ceil_div, round_up
from ..._core.specs import Shape, Spec, cached
from ..._core.tuning import Tuning, modelled
from ..._core.walk.axes import broadcast_strides
from ..._core.walk.schedule import WARP

TOKEN_AXES = constant("TOKEN_AXES", 7)  # that are left when those which continue each other have been joined
TILE_ENTRIES = 16  # a thread's; a stripe is whole tiles
MOST_STRIPE_ENTRIES = 2**24  # bounds both the 32-bit indices and the rounding of a thread's sums
MOST_MARKED_ENTRIES = constant("MOST_MARKED_ENTRIES", 512)  # per thread, where each has a bit of shared memory


@dataclass(frozen=True)
class LogitsTuning(Tuning):
    threads: int = modelled(256, sweep=(128, 256))
    blocks_per_multiprocessor: int = modelled(3, sweep=(2, 3))  # 3 leave a thread 80 registers; 64 would spill
    # Enough entries for a thread to pay for starting and ending a stripe.
    forward_entries: int = modelled(128, sweep=(64, 128, 256))
    backward_entries: int = modelled(64, sweep=(32, 64, 128))
    top_k_entries: int = modelled(256, sweep=(128, 256))
    least_stripe_tiles: int = modelled(2, sweep=(1, 2, 4))  # below this, a second launch costs more than it saves
    waves: int = modelled(8, sweep=(2, 8))  # times the blocks that fit at once, so that the last leaves little idle
    short_entries: int = modelled(96, sweep=(0, 48, 96))  # up to here, kernels are compiled for the vocabulary's size
    short_backward_entries: int = modelled(127, sweep=(0, 63, 127))  # the same, while one thread takes a token
    short_waves: int = modelled(2, sweep=(1, 2, 8))  # for those kernels, where a block's end costs as much as a token
    transposed_group: int = modelled(4, sweep=(2, 4, 8))  # small, so that a warp's neighbouring tokens share sectors


@struct
class TokenOffsets(NamedTuple):
    x: I64
    t: I64
    indices: I64  # a top-k teacher's
    gate: I64  # the divergence's upstream gradient
    label_gate: I64  # the cross-entropy's
    labels: I64
    mask: I64


@struct
class TokenAxis(NamedTuple):
    length: I64
    strides: TokenOffsets


@struct
class TokenLayout(NamedTuple):
    tokens: I64
    entries: I64
    stripes: I64  # per token; a group of `1 << group_bits` threads takes one at a time
    stripe_entries: I64
    group_bits: Int
    axes: Int
    axis: Annotated[tuple[TokenAxis, ...], TOKEN_AXES]  # the innermost first
    spacing: I64 = 1  # between the tokens of a warp that gathers strided entries


_STILL_AXIS = TokenAxis(1, TokenOffsets(0, 0, 0, 0, 0, 0, 0))


class TokenOperands(NamedTuple):
    """The arrays that `TokenOffsets` points into, each with one value per token."""

    x: Spec
    t: Spec
    indices: Spec | None = None
    gate: Spec | None = None
    label_gate: Spec | None = None
    labels: Spec | None = None
    mask: Spec | None = None


def per_token(spec: Spec) -> Spec:
    """Each token's first entry."""
    return Spec(spec.dtype, spec.shape[:-1], spec.strides[:-1])


def entry_step(spec: Spec) -> int:
    return spec.strides[-1] if spec.shape[-1] > 1 else 1


def blocks_for(card: Card, jobs: int, group_bits: int, waves: int | None = None) -> int:
    tuning = LogitsTuning.on(card)
    most = card.multiprocessors * tuning.blocks_per_multiprocessor * (waves or tuning.waves)
    return min(max(ceil_div(jobs << group_bits, tuning.threads), 1), most)


def token_spacing(tuning: LogitsTuning, layout: TokenLayout, run_entries: int) -> int:
    """Where runs are aligned in contiguous rows, the distance between tokens whose runs start at the same entry.

    Only those share the lines of a transposed operand. With short runs and small groups, the lines are few anyway.
    """
    group = 1 << layout.group_bits
    if group > tuning.transposed_group or (run_entries <= 4 and group <= 2):
        return 1
    return min(run_entries // math.gcd(run_entries, layout.entries), tuning.threads // WARP)


@cached
def any_length(run_entries: int, operands: int) -> str:
    """The walk that has as many loads in flight as the registers hold, once the entries are widened."""
    return (
        f"AnyLength<{run_entries}, {4 if run_entries == 4 or operands == 1 else 2}, {_singles_in_flight(run_entries)}>"
    )


def single_entries(run_entries: int) -> str:
    """The walk with no runs. Its short tiles round less, but 16-bit logits could not afford to rescale so often."""
    return f"AnyLength<1, {_singles_in_flight(run_entries)}, 1>"


def _singles_in_flight(run_entries: int) -> int:
    return 2 if run_entries == 2 else 4


def fixed_length(entries: int, run_entries: int, places: Sequence[int]) -> str:
    """The walk that takes a token in the fewest aligned loads. Tokens start at sums of multiples of `places`."""
    lead_bits = run_entries - math.gcd(
        run_entries, *places
    )  # that some token's count of entries before its first whole run has
    short_runs: list[int] = []
    left = entries
    for length in (1, 2, 4):
        if length == run_entries or not left:
            break
        if left & length:  # it comes off whichever end needs it
            short_runs.append(length)
        elif lead_bits & length:  # a token that needs one off its front then needs another off its back
            short_runs += [length, length]
        left = entries - sum(short_runs)
    depth = min(TILE_ENTRIES // run_entries, run_entries)
    tiles, spare_runs = divmod(left // run_entries, depth)
    last_tile = short_runs + [run_entries] * spare_runs
    return f"FixedLength<{', '.join(map(str, [run_entries, depth, tiles, lead_bits, *last_tile]))}>"


def _token_axes(tokens: Shape, operands: TokenOperands) -> list[TokenAxis]:
    """The fewest that number the tokens in row-major order, and at least one."""
    if 0 in tokens:
        return [_STILL_AXIS]
    axes: list[TokenAxis] = []
    of_operands = [broadcast_strides(spec, len(tokens)) for spec in operands]
    for axis in reversed(range(len(tokens))):
        length, strides = tokens[axis], [own[axis] for own in of_operands]
        if axes and strides == [axes[-1].length * stride for stride in axes[-1].strides]:
            axes[-1] = TokenAxis(axes[-1].length * length, axes[-1].strides)
        elif length > 1:
            axes.append(TokenAxis(length, TokenOffsets(*strides)))
    if len(axes) > TOKEN_AXES:
        raise ValueError(f"the logits have {len(axes)} token axes that cannot be merged; at most {TOKEN_AXES} work")
    return axes or [_STILL_AXIS]


def share_out(
    card: Card,
    shape: Shape,
    operands: TokenOperands,
    steps: Sequence[int],
    thread_entries: int,
    marks: bool = False,
) -> TokenLayout:
    """A thread gets `thread_entries` of a stripe, or fewer where there are too few to fill the device.

    `steps` lie between the entries of `x` and, if the tiles read it, of `t`. With `marks`, a stripe must fit its
    group's bitmap.
    """
    tuning, tokens, entries = LogitsTuning.on(card), math.prod(shape[:-1]), max(shape[-1], 1)
    axes = _token_axes(shape[:-1], operands)
    across = axes[0].strides.x, axes[0].strides.t
    transposed = any(abs(stride) == 1 and abs(step) > 1 for stride, step in zip(across, steps, strict=False))
    largest_group = tuning.transposed_group if transposed else tuning.threads

    share = tokens * entries // (card.multiprocessors * tuning.blocks_per_multiprocessor * tuning.threads)
    thread_entries = min(thread_entries, max(share, TILE_ENTRIES))
    bits = min(max(entries // thread_entries, 1), largest_group).bit_length() - 1
    wanted = max(share // tuning.waves, thread_entries, tuning.least_stripe_tiles * TILE_ENTRIES) << bits
    stripes = max(entries // wanted, ceil_div(entries, MOST_MARKED_ENTRIES << bits if marks else MOST_STRIPE_ENTRIES))
    length = round_up(ceil_div(entries, stripes), TILE_ENTRIES << bits)
    return TokenLayout(tokens, shape[-1], ceil_div(entries, length), length, bits, len(axes), (*axes,))
