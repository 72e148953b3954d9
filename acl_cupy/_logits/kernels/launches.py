"""The launches that the plans of the losses are made of: each one's kernel variant, grid and packed options."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from ..._core.device import Card, Stream
from ..._core.device.declarations import pack
from ..._core.device.tickets import TICKET_BYTES, zeroed_tickets
from ..._core.program import launch_now
from ..._core.specs import PACK_BYTES, Spec, Workspace, cached, packed_spec
from ..._core.types import C_NAMES, FLOAT64, REAL_TYPES
from ..._core.walk.axes import broadcast_strides
from . import kernels, losses
from .kernels import GradientArrays, IntegerType, LossInputs, LossOptions, LossOutputs, MixtureSeries
from .losses import Loss
from .tokens import (
    LogitsTuning,
    TokenLayout,
    any_length,
    blocks_for,
    entry_step,
    fixed_length,
    per_token,
    share_out,
    single_entries,
    token_spacing,
)

# A shard's first entry and the width of all shards together; or that the device holds those two; or that neither is
# known, which will do for a loss that numbers no entries. None is a whole vocabulary.
Shard = tuple[int, int] | Literal["on device", "unplaced"] | None

Launch = Callable[..., None]
_Gates = tuple[Spec | None, Spec | None]  # the last two fields of `TokenOffsets`
_LEAST_FLOAT32 = 2.0**-149


class LossSpecs(NamedTuple):
    """What a plan knows of a call's operands."""

    x: Spec
    t: Spec
    indices: Spec | None
    mask: Spec | None
    temperature: np.dtype | None  # if it is on the device
    shard: Shard


class _Shares(NamedTuple):
    layout: TokenLayout
    blocks: int
    reader: str  # the CUDA type
    is_tiny: bool  # whether the tokens suit `logits_bare_kernel`


def _integer_type(spec: Spec | None) -> IntegerType:
    return IntegerType(spec.dtype.itemsize, spec.dtype.kind == "i") if spec else IntegerType(0, 0)


def _cap(value: float | None) -> float:
    """It divides the logits, so it is held to a temperature's range. Past either end, no loss could tell."""
    return min(max(value, losses.COLDEST), losses.HOTTEST) if value else 0


@cached
def packed_options(loss: Loss, temperature: np.dtype | None, **of_operands: Any) -> bytes:
    """`LossOptions`. None of them depends on the number of tokens."""
    weights, doubles, floats = (loss.beta, 1 - loss.beta), kernels.DOUBLE_COEFFICIENTS, kernels.FLOAT_COEFFICIENTS
    term, log = map(tuple, losses.mixture_series(loss.beta, doubles) if loss.exchanges == 2 else [[0.0] * doubles] * 2)
    float_weights = max(loss.beta, _LEAST_FLOAT32), 1 - loss.beta  # the kernel divides by beta
    options = LossOptions(
        series=MixtureSeries(weights, term, log, float_weights, term[:floats], log[:floats]),
        saved_numbers=losses.saved_numbers(loss),
        coldest=losses.COLDEST,
        hottest=losses.HOTTEST,
        temperature_type=0 if temperature is None else REAL_TYPES[temperature],
        tail=losses.TAILS.index(loss.tail) if loss.tail else 0,
        softcap=_cap(loss.softcap),
        target_softcap=_cap(loss.target_softcap),
        ignore_index=loss.ignore_index or 0,
        **of_operands,
    )
    return pack(options)


class Traversal:
    """A checked call, and what its launches share."""

    def __init__(self, card: Card, loss: Loss, specs: LossSpecs) -> None:
        x, t, indices, mask, temperature, shard = specs
        self.card, self.tuning, self.loss, self.specs = card, LogitsTuning.on(card), loss, specs
        shapes = x.shape, t.shape, indices.shape if indices else None, mask.shape if mask else None
        self.tokens = losses.token_shape(loss, *shapes, shard=shard is not None)
        self.real = losses.real_type(x.dtype, t.dtype)
        self.logits = [x] if loss.tail else [x, t]  # what the tiles read
        self.is_fine = any(spec.dtype.itemsize > 2 for spec in self.logits)
        first, size, self.counted = self._vocabulary()
        self.options = packed_options(
            loss,
            temperature,
            first_entry=first,
            vocab_size=size,
            counted_entries=self.counted,
            x_step=entry_step(x),
            t_step=entry_step(t),
            index_step=entry_step(indices) if loss.tail and indices else 0,
            k=t.shape[-1] if loss.tail else 0,
            t_type=REAL_TYPES[t.dtype],
            index_type=_integer_type(indices),
            mask_type=_integer_type(mask),
        )

    def _vocabulary(self) -> tuple[int, int, int]:
        """The number of this shard's first entry, the entries that count in all, and how many of those are here."""
        loss, shard, widths = self.loss, self.specs.shard, [spec.shape[-1] for spec in self.logits]
        if shard == "unplaced" and (loss.tail or loss.has_labels or loss.vocab_size):
            raise ValueError("labels, top-k indices and vocab_size need the shard's place in the vocabulary")
        if isinstance(shard, str):
            first, size, counted = 0, loss.vocab_size or 0, max(widths)
        else:
            first, total = shard or (0, min(widths))
            size = loss.vocab_size or total
            if size > total:
                raise ValueError(f"vocab_size is {size}, but the shards have {total} entries in all")
            counted = min(max(size - first, 0), max(widths))
        if counted > min(widths):
            raise ValueError(
                f"the shards of input and target must line up, but have {widths[0]} and {widths[1]} entries"
            )
        return first, size, counted

    def _share(self, anchor: Spec, entries: int, gates: _Gates, is_forward: bool) -> _Shares:
        """For a launch over that many entries per token, whose runs are aligned in `anchor`."""
        tuning, (x, t, indices), is_top_k = self.tuning, self.specs[:3], bool(self.loss.tail)
        operands = per_token(x), per_token(t), per_token(indices) if indices and is_top_k else indices, *gates
        steps = [entry_step(spec) for spec in self.logits]
        dense_entries = tuning.forward_entries if is_forward else tuning.backward_entries
        thread_entries = tuning.top_k_entries if is_top_k else dense_entries
        layout = share_out(self.card, (*self.tokens, entries), operands, steps, thread_entries, marks=is_top_k)
        run = PACK_BYTES // max(spec.dtype.itemsize for spec in self.logits)
        accesses = [self._access(spec, anchor, run) for spec in (x, self.logits[-1])]
        is_short = self._is_short(layout, tuning.short_entries if is_forward else tuning.short_backward_entries)
        is_tiny = is_forward and is_short and layout.axes == 1 and entries * PACK_BYTES <= tuning.bare_bytes * run
        if is_short:
            places = self._places(anchor) if entry_step(anchor) == 1 else []
            if is_tiny and any(place % 2 for place in places) and max(map(abs, layout.axis[0].strides)) < run:
                # Aligning so few entries costs more than loading each, if a warp's tokens lie this close together.
                places, accesses = [], ["shifted" if access == "aligned" else access for access in accesses]
            walk = fixed_length(entries, run, places)
            blocks = blocks_for(self.card, layout.tokens, 0, waves=2)  # a block's end costs as much as a token does
        else:
            takes_singles = is_forward and self.is_fine and not is_top_k and set(steps) != {1}
            walk = single_entries(run) if takes_singles else any_length(run, len(self.logits))
            if entry_step(anchor) == 1 and not takes_singles:
                layout = layout._replace(spacing=token_spacing(tuning, layout, run))
            blocks = blocks_for(self.card, layout.tokens * layout.stripes, layout.group_bits)
        names = C_NAMES[x.dtype], "NoLogits" if is_top_k else C_NAMES[t.dtype]
        capped = bool(self.loss.softcap or self.loss.target_softcap) and not is_top_k
        return _Shares(layout, blocks, kernels.reader(*names, walk, accesses[0], accesses[1], capped), is_tiny)

    def _is_short(self, layout: TokenLayout, most_entries: int) -> bool:
        """Whether the size is known here, and there are tokens enough to be worth a kernel of its own."""
        is_known = layout.entries == self.counted and self.specs.shard != "on device" and not self.loss.tail
        is_whole = layout.stripes == 1 and layout.group_bits == 0 and 0 < layout.entries <= most_entries
        return is_known and is_whole and layout.tokens >= self.card.multiprocessors * self.tuning.threads

    def _places(self, spec: Spec) -> list[int]:
        return [spec.misalignment // spec.dtype.itemsize, *broadcast_strides(spec, len(self.tokens) + 1)[:-1]]

    def _access(self, spec: Spec, anchor: Spec, run: int) -> str:
        if entry_step(spec) != 1:
            return "strided"
        if spec is anchor:
            return "aligned"
        pairs = zip(self._places(spec), self._places(anchor), strict=True)
        return "aligned" if entry_step(anchor) == 1 and all((a - b) % run == 0 for a, b in pairs) else "shifted"

    def tally(self, stage: str, reduction: str, workspace: Workspace, results_only: bool = False) -> Launch:
        """One pass over the logits: `launch(stream, inputs, divergence, cross_entropy, states, workspace)`.

        `results_only` promises a KL that is given no states, saved numbers or witness to write.
        """
        card, loss, options = self.card, self.loss, self.options
        mask = self.specs.mask
        layout, blocks, reader, is_tiny = self._share(self.specs.x, self.counted, (mask, None), is_forward=True)
        is_bare = is_tiny and results_only and not (mask or loss.has_labels)
        policy = losses.policy(loss, self.real, stage, self.is_fine)
        kernel = (kernels.BARE_FORWARD if is_bare else kernels.FORWARD).variant(self.tuning, policy, reader)
        jobs, packed = layout.tokens * layout.stripes, pack(layout)
        if layout.stripes == 1:
            outputs = _outputs(reduction, blocks, workspace)

            def launch_whole(
                stream: Stream, inputs: LossInputs, divergence: int, cross_entropy: int, states: int, work: int
            ) -> None:
                given = outputs(stream, divergence, cross_entropy, states, work)
                launch_now(stream, kernel, blocks, inputs=inputs, options=options, layout=packed, outputs=given)

            return launch_whole

        state_bytes = losses.state_size(loss, stage == "second") * losses.number_type(loss, self.real).itemsize
        tallies = workspace.reserve(jobs * state_bytes)
        policy = losses.policy(loss, self.real, stage)
        merge = merge_launch(card, policy, options, layout.tokens, layout.stripes, reduction, workspace)

        def launch_in_stripes(stream: Stream, inputs: LossInputs, *places: int) -> None:
            given = LossOutputs(0, 0, places[-1] + tallies, 0, 0, 0)
            launch_now(stream, kernel, blocks, inputs=inputs, options=options, layout=packed, outputs=given)
            merge(stream, inputs, given.states, *places)

        return launch_in_stripes

    def differentiate(
        self,
        upstreams: _Gates,
        of_x: Spec | None,
        of_t: Spec | None,
        wants_temperature: bool,
        workspace: Workspace,
        may_be_rounded: bool,
    ) -> Launch:
        """Writes the gradients that are given: `launch(stream, inputs, the arrays of GradientArrays, workspace)`."""
        anchor = of_x or of_t or self.specs.x
        layout, blocks, reader, _ = self._share(anchor, anchor.shape[-1], upstreams, is_forward=False)
        policy = losses.policy(self.loss, self.real, "backward", self.is_fine)
        kernel = kernels.BACKWARD.variant(self.tuning, policy, reader, bool(of_x), bool(of_t), wants_temperature)
        grid_sum, options, packed = _grid_sum(blocks, wants_temperature, workspace), self.options, pack(layout)

        def launch(stream: Stream, inputs: LossInputs, arrays: list[int], work: int) -> None:
            given = GradientArrays._make((*arrays, *grid_sum(stream, work), may_be_rounded))
            launch_now(stream, kernel, blocks, inputs=inputs, options=options, layout=packed, arrays=given)

        return launch

    def witness(self) -> Spec:
        return packed_spec((*self.tokens, 2), self.real)


def _grid_sum(blocks: int, numbers: int, workspace: Workspace) -> Callable[[Stream, int], tuple[int, int]]:
    """Gives the ticket and the partial sums of a launch whose blocks each add that many doubles."""
    if blocks == 1 or not numbers:
        return lambda stream, work: (0, 0)
    spare, partials = workspace.reserve(TICKET_BYTES), workspace.reserve(blocks * numbers * FLOAT64.itemsize)
    return lambda stream, work: (zeroed_tickets(stream, work + spare), work + partials)


def _outputs(reduction: str, blocks: int, workspace: Workspace) -> Callable[..., LossOutputs]:
    grid_sum, code = _grid_sum(blocks, 0 if reduction == "none" else 3, workspace), kernels.REDUCTIONS[reduction]

    def outputs(stream: Stream, divergence: int, cross_entropy: int, states: int, work: int) -> LossOutputs:
        ticket, partials = grid_sum(stream, work)
        return tuple.__new__(LossOutputs, (divergence, cross_entropy, states, ticket, partials, code))

    return outputs


def merge_launch(
    card: Card, policy: str, options: bytes, tokens: int, parts: int, reduction: str, workspace: Workspace
) -> Launch:
    tuning = LogitsTuning.on(card)
    kernel, bits = kernels.MERGE.variant(tuning, policy), (min(parts, tuning.threads) - 1).bit_length()
    blocks = blocks_for(card, tokens, bits)
    outputs = _outputs(reduction, blocks, workspace)
    fixed = {"options": options, "tokens": tokens, "parts": parts, "group_bits": bits}

    def launch(stream: Stream, inputs: LossInputs, states: int, *places: int) -> None:
        launch_now(stream, kernel, blocks, inputs=inputs, states=states, outputs=outputs(stream, *places), **fixed)

    return launch
