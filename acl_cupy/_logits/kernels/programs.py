"""The programs of the losses: a forward pass, its two halves for shards of a vocabulary, and a backward pass."""

from __future__ import annotations

from functools import partial
from math import prod
from typing import Literal, NamedTuple

import numpy as np

from ..._core.device import Card
from ..._core.device.declarations import Argument, Double
from ..._core.program import Program
from ..._core.specs import PACK_BYTES, Shape, Spec, cached, packed_spec
from ..._core.types import C_NAMES, FLOAT64, REAL_TYPES
from ..._core.walk.axes import broadcast_strides
from . import losses, tokens
from .declarations import (
    BACKWARD,
    FORWARD,
    MERGE,
    MOST_TOTALS,
    REDUCTIONS,
    GradientArrays,
    LossInputs,
    LossOutputs,
    StepFactors,
    integer_type,
    mask_options,
    packed_options,
    reader,
)
from .losses import Loss, Stage
from .tokens import LogitsTuning, TokenLayout, TokenOperands, blocks_for, entry_step, per_token

# A shard's first entry and the width of all shards together; or that the device holds those two; or that neither is
# known, which will do for a loss that numbers no entries. None is a whole vocabulary.
Shard = tuple[int, int] | Literal["on device", "unplaced"] | None
_SHARD_BOUNDS = packed_spec((2,), np.dtype(np.int64))
_Share = tuple[TokenLayout, int, str]  # a launch's layout, its blocks, and its reader in CUDA


class LossSpecs(NamedTuple):
    """What a program knows of a call's operands."""

    x: Spec
    t: Spec
    indices: Spec | None
    mask: Spec | None
    temperature: np.dtype | None  # if it is on the device
    shard: Shard
    labels: Spec | None = None


class Terms(NamedTuple):
    """Where a launch writes its results, or reads their upstream gradients."""

    divergence: Argument | None = None
    cross_entropy: Argument | None = None
    token_divergence: Argument | None = None  # these three are unweighted, for a loss that `reports`
    token_cross_entropy: Argument | None = None
    token_entropy: Argument | None = None


@cached
def forward(card: Card, loss: Loss, specs: LossSpecs, reduction: str, saves: bool) -> Program:
    """It takes the operands of `CheckedCall`.

    It gives the divergence and the cross-entropy and, if it `saves`, the saved numbers and the witness. If the loss
    `reports`, each token's three terms follow.
    """
    p = Program(card)
    call = CheckedCall(p, loss, specs)
    result = _result(call.tokens, call.real, reduction)
    divergence, cross_entropy = p.output(result), p.output(result if loss.has_labels else None)
    saved, witness = p.output(call.saved if saves else None), p.output(call.witness if saves else None)
    terms = with_reports(p, loss, Terms(divergence, cross_entropy), call.tokens, call.real)
    call.forward(saved, witness, terms, reduction)
    return p


@cached
def shard_states(card: Card, loss: Loss, specs: LossSpecs, is_second: bool) -> Program:
    """It takes the operands of `CheckedCall` and, in the second pass, the numbers that the first merge saved.

    It gives the tokens' states over one shard, and their witness.
    """
    p = Program(card)
    call = CheckedCall(p, loss, specs)
    earlier = p.input(call.saved if is_second else None)
    states = p.output(losses.states_spec(loss, call.tokens, call.real, is_second))
    witness = p.output(call.witness)
    if prod(call.tokens):
        call.tally("second" if is_second else "first", earlier, witness, states=states)
    return p


@cached
def merge_states(
    card: Card,
    loss: Loss,
    states: Spec,
    real: np.dtype,
    temperature: np.dtype | None,
    reduction: str,
    is_second: bool,
    weights: Spec | None = None,
) -> Program:
    """It takes all shards' packed states, the temperature, its inverse, the weights, and what the first merge saved.

    It gives the divergence, the cross-entropy, the saved numbers and, if the loss `reports`, each token's three terms.
    """
    shape = states.shape[1:-1]
    own = losses.states_spec(loss, shape, real, is_second)
    if states.shape[1:] != own.shape or not states.shape[0] or states.dtype != own.dtype:
        raise ValueError(
            f"states must be {own.shape[-1]} numbers of {own.dtype} per shard and token, but have shape {states.shape}"
        )
    losses.check_per_token("mask", weights.shape if weights else None, shape)
    p, result, saved_spec = Program(card), _result(shape, real, reduction), losses.saved_spec(loss, shape, real)
    gathered = p.input(states)
    inputs = LossInputs(temperature=p.input(), inverse_temperature=p.value(Double), mask=p.input(weights))
    earlier = p.input()
    terms = Terms(
        divergence=p.output(result if is_second or loss.exchanges == 1 else None),
        cross_entropy=p.output(result if loss.has_labels and not is_second else None),
    )
    saved = p.output(saved_spec)
    terms = with_reports(p, loss, terms, shape, real, is_second)
    if is_second:
        p.copy(saved, earlier, saved_spec.nbytes)
    policy = losses.policy(loss, real, "second" if is_second else "first")
    options, unread = (
        packed_options(loss, temperature, **mask_options(weights.dtype if weights else None)),
        packed_spec((), real),
    )
    layout = tokens.share_out(card, (*shape, 1), TokenOperands(unread, unread, mask=weights), [1], 1)
    _merge(p, policy, inputs._replace(saved=saved), options, layout, gathered, terms, reduction)
    return p


@cached
def backward(
    card: Card,
    loss: Loss,
    specs: LossSpecs,
    of_divergence: Spec | None,
    of_cross_entropy: Spec | None,
    wants: tuple[bool, bool, bool],
    overwrites: bool = False,
    may_be_rounded: bool = False,
) -> Program:
    """It takes the operands of `CheckedCall`, the saved numbers, the witness and the upstream gradients.

    It gives the wanted gradients of `x`, `t` and the temperature. If it `overwrites`, the first is in `x` instead.
    The saved numbers tell which tokens were masked, so a mask is read only for its weights.
    """
    p = Program(card)
    call, x, t = CheckedCall(p, loss, specs), specs.x, specs.t
    if any(given and given.shape not in ((), call.tokens) for given in (of_divergence, of_cross_entropy)):
        raise ValueError(f"grad_output must come from a forward pass over tokens of shape {call.tokens}")
    inputs = call.inputs(saved=p.input(), witness=p.input())
    upstream = Terms(p.input(of_divergence), p.input(of_cross_entropy))

    wants_x, wants_t, wants_temperature = wants
    x_gradient, t_gradient = (packed_spec((*call.tokens, spec.shape[-1]), spec.dtype) for spec in (x, t))
    of_x = p.output(x_gradient if wants_x and not overwrites else None)
    of_t = p.output(t_gradient if wants_t else None)
    of_temperature = p.output(packed_spec((), call.real) if wants_temperature else None)
    if overwrites:
        if loss.is_top_k or wants_t or not wants_x or not is_laid_out_as(x, x_gradient):
            raise ValueError(
                "only the student's gradient can overwrite its logits, which must be whole and C-contiguous"
            )
        of_x = call.x.viewed_as(x_gradient)
    if not (of_temperature or (any(wants) and prod(call.tokens))):
        return p

    if loss.is_top_k and of_t:
        p.fill(of_t, 0, t_gradient.nbytes)
    if of_x and of_t and not loss.is_top_k and x.shape[-1] != t.shape[-1]:  # their runs are not aligned alike
        call.differentiate(inputs, upstream, of_x, None, of_temperature, may_be_rounded)
        call.differentiate(inputs, upstream, None, of_t, None, may_be_rounded)
    else:
        call.differentiate(inputs, upstream, of_x, of_t, of_temperature, may_be_rounded)
    return p


class CheckedCall:
    """A checked call, and the launches that read its logits.

    It declares the operands, which are the fields of `LossInputs` from `x` to `labels`.
    """

    def __init__(self, p: Program, loss: Loss, specs: LossSpecs) -> None:
        x, t, indices, mask, labels = specs.x, specs.t, specs.indices, specs.mask, specs.labels
        self.p, self.tuning, self.loss, self.specs = p, LogitsTuning.on(p.card), loss, specs
        shapes = x.shape, t.shape, indices.shape if indices else None, mask.shape if mask else None
        self.tokens = losses.token_shape(
            loss, *shapes, shard=specs.shard is not None, labels=labels.shape if labels else None
        )
        self.real = losses.real_type(x.dtype, t.dtype)
        self.logits = [x] if loss.is_top_k else [x, t]  # what the tiles read
        widest = max([spec.dtype.itemsize for spec in self.logits])
        self.is_fine, self.run_entries = widest > 2, PACK_BYTES // widest
        self.x = p.input(x)
        self._forward_share: _Share | None = None  # the same in both passes
        self.inputs = partial(  # each launch adds its saved numbers and its witness
            LossInputs,
            x=self.x,
            t=p.input(t),
            indices=p.input(indices),
            mask=p.input(mask),
            temperature=p.input(None if specs.temperature is None else packed_spec((), specs.temperature)),
            inverse_temperature=p.value(Double),
            shard=p.input(_SHARD_BOUNDS if specs.shard == "on device" else None),
            labels=p.input(labels),
        )
        first_entry, vocab_size, self.counted = self._vocabulary()
        self.options = packed_options(
            loss,
            specs.temperature,
            first_entry=first_entry,
            vocab_size=vocab_size,
            counted_entries=self.counted,
            x_step=entry_step(x),
            t_step=entry_step(t),
            index_step=entry_step(indices) if loss.is_top_k and indices else 0,
            k=t.shape[-1] if loss.is_top_k else 0,
            t_type=REAL_TYPES[t.dtype],
            index_type=integer_type(indices.dtype if indices else None),
            label_type=integer_type(labels.dtype if labels else None),
            **mask_options(mask.dtype if mask else None),
        )

    @property
    def saved(self) -> Spec:
        return losses.saved_spec(self.loss, self.tokens, self.real)

    @property
    def witness(self) -> Spec:
        return packed_spec((*self.tokens, losses.WITNESS_NUMBERS), self.real)

    def forward(self, saved: Argument | None, witness: Argument | None, terms: Terms, reduction: str) -> None:
        """All the passes that end in the `terms`."""
        if self.loss.exchanges == 1:
            self.tally("first", saved, witness, terms, reduction)
            return
        saved = saved or self.p.temporary(self.saved)
        with self.p.scope():
            of_student = terms._replace(divergence=None, token_divergence=None)
            self.tally("first", saved, witness, of_student, reduction if self.loss.has_labels else "none")
        self.tally("second", saved, None, Terms(terms.divergence, token_divergence=terms.token_divergence), reduction)

    def tally(
        self,
        stage: Stage,
        saved: Argument | None,
        witness: Argument | None,
        terms: Terms = Terms(),  # noqa: B008
        reduction: str = "none",
        states: Argument | None = None,
    ) -> None:
        """One pass over the logits, which ends in the `terms` or else in the tokens' `states`."""
        p, loss, inputs = self.p, self.loss, self.inputs(saved=saved, witness=witness)
        if not self._forward_share:
            self._forward_share = self._share(self.specs.x, self.counted, None, None, is_forward=True)
        layout, blocks, spelled = self._forward_share
        kernel = FORWARD.variant(self.tuning, losses.policy(loss, self.real, stage, self.is_fine), spelled)
        if layout.stripes == 1:
            outputs = loss_outputs(p, blocks, terms, reduction, states)
            p.launch(kernel, blocks, inputs=inputs, options=self.options, layout=layout, outputs=outputs)
            return
        stripes = p.temporary(losses.states_spec(loss, (layout.stripes, layout.tokens), self.real, stage == "second"))
        p.launch(
            kernel, blocks, inputs=inputs, options=self.options, layout=layout, outputs=LossOutputs(states=stripes)
        )
        _merge(
            p, losses.policy(loss, self.real, stage), inputs, self.options, layout, stripes, terms, reduction, states
        )

    def differentiate(
        self,
        inputs: LossInputs,
        upstream: Terms,
        of_x: Argument | None,
        of_t: Argument | None,
        of_temperature: Argument | None,
        may_be_rounded: bool,
        factors: StepFactors = StepFactors(),  # noqa: B008
    ) -> None:
        """One launch, which writes the gradients that are given."""
        tiled_t = None if self.loss.is_top_k else of_t
        anchor = (of_x or tiled_t or self.x).spec
        gate, label_gate = (given.spec if given else None for given in (upstream.divergence, upstream.cross_entropy))
        layout, blocks, spelled = self._share(anchor, anchor.shape[-1], gate, label_gate, is_forward=False)
        if factors.is_written:  # most such launches leave at once, and only pay for starting their blocks
            blocks = min(blocks, self.p.card.multiprocessors * self.tuning.blocks_per_multiprocessor)
        policy = losses.policy(self.loss, self.real, "backward", self.is_fine)
        narrowed = [C_NAMES[anchor.dtype]] if of_x and anchor.dtype != self.specs.x.dtype else []
        wants = bool(of_x), bool(tiled_t), bool(of_temperature)
        kernel = BACKWARD.variant(self.tuning, policy, spelled, *wants, *narrowed)
        ticket, partials = _grid_sum(self.p, blocks, 1 if of_temperature else 0)
        arrays = GradientArrays(
            of_divergence=upstream.divergence, of_cross_entropy=upstream.cross_entropy, x=of_x, t=of_t,
            temperature=of_temperature, ticket=ticket, partials=partials, may_be_rounded=may_be_rounded,
            factors=factors,
        )  # fmt: skip
        self.p.launch(kernel, blocks, inputs=inputs, options=self.options, layout=layout, arrays=arrays)

    def _vocabulary(self) -> tuple[int, int, int]:
        """The number of this shard's first entry, the entries that count in all, and how many of those are here."""
        loss, shard, widths = self.loss, self.specs.shard, [spec.shape[-1] for spec in self.logits]
        if shard == "unplaced" and (loss.is_top_k or loss.has_labels or loss.vocab_size):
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

    def _share(
        self, anchor: Spec, entries: int, gate: Spec | None, label_gate: Spec | None, is_forward: bool
    ) -> _Share:
        """For a launch over `entries` per token, with runs aligned in `anchor`."""
        card, tuning, specs, is_top_k = self.p.card, self.tuning, self.specs, self.loss.is_top_k
        indices = per_token(specs.indices) if specs.indices else None
        operands = TokenOperands(
            per_token(specs.x), per_token(specs.t), indices, gate, label_gate, specs.labels, specs.mask
        )
        steps = [entry_step(spec) for spec in self.logits]
        dense_entries = tuning.forward_entries if is_forward else tuning.backward_entries
        thread_entries = tuning.top_k_entries if is_top_k else dense_entries
        layout = tokens.share_out(card, (*self.tokens, entries), operands, steps, thread_entries, marks=is_top_k)

        run_entries = self.run_entries
        if self._is_short(layout, tuning.short_entries if is_forward else tuning.short_backward_entries):
            walk = tokens.fixed_length(entries, run_entries, self._places(anchor) if entry_step(anchor) == 1 else [])
            blocks = blocks_for(card, layout.tokens, 0, tuning.short_waves)
        else:
            blocks = blocks_for(card, layout.tokens * layout.stripes, layout.group_bits)
            if is_forward and self.is_fine and not is_top_k and set(steps) != {1}:
                walk = tokens.single_entries(run_entries)
            else:
                walk = tokens.any_length(run_entries, len(self.logits))
                if entry_step(anchor) == 1 and (spacing := tokens.token_spacing(tuning, layout, run_entries)) > 1:
                    layout = layout._replace(spacing=spacing)

        x_access, adjusts = self._access(specs.x, anchor), self.loss.adjusts
        if is_top_k:
            return layout, blocks, reader(C_NAMES[specs.x.dtype], "NoLogits", walk, x_access, x_access, adjusts)
        t_access = self._access(specs.t, anchor)
        return layout, blocks, reader(C_NAMES[specs.x.dtype], C_NAMES[specs.t.dtype], walk, x_access, t_access, adjusts)

    def _is_short(self, layout: TokenLayout, most_entries: int) -> bool:
        """Whether the size is known here, and there are tokens enough to be worth a kernel of its own."""
        is_known = layout.entries == self.counted and self.specs.shard != "on device" and not self.loss.is_top_k
        is_whole = layout.stripes == 1 and layout.group_bits == 0 and 0 < layout.entries <= most_entries
        return is_known and is_whole and layout.tokens >= self.p.card.multiprocessors * self.tuning.threads

    def _places(self, spec: Spec) -> list[int]:
        """Each token starts at the first of these plus multiples of the others, in entries from an aligned address."""
        return [spec.misalignment // spec.dtype.itemsize, *broadcast_strides(spec, len(self.tokens) + 1)[:-1]]

    def _access(self, spec: Spec, anchor: Spec) -> str:
        if entry_step(spec) != 1:
            return "strided"
        if spec == anchor:
            return "aligned"
        pairs = zip(self._places(spec), self._places(anchor), strict=True)
        is_alike = entry_step(anchor) == 1 and all((a - b) % self.run_entries == 0 for a, b in pairs)
        return "aligned" if is_alike else "shifted"


def _merge(
    p: Program,
    policy: str,
    inputs: LossInputs,
    options: bytes,
    layout: TokenLayout,
    parts: Argument,
    terms: Terms,
    reduction: str,
    states: Argument | None = None,
) -> None:
    """Joins the tallies along the first axis of `parts`, which are stripes or shards."""
    tuning, count = LogitsTuning.on(p.card), parts.spec.shape[0]
    group_bits = (min(count, tuning.threads) - 1).bit_length()
    blocks = blocks_for(p.card, layout.tokens, group_bits)
    p.launch(
        MERGE.variant(tuning, policy), blocks, inputs=inputs, options=options, layout=layout, states=parts,
        parts=count, group_bits=group_bits, outputs=loss_outputs(p, blocks, terms, reduction, states),
    )  # fmt: skip


def loss_outputs(p: Program, blocks: int, terms: Terms, reduction: str, states: Argument | None) -> LossOutputs:
    ticket, partials = _grid_sum(p, blocks, 0 if reduction == "none" else MOST_TOTALS)
    reports = bool(terms.token_divergence or terms.token_entropy)
    return LossOutputs(
        states=states, ticket=ticket, partials=partials, reduction=REDUCTIONS[reduction], reports=reports,
        **terms._asdict(),
    )  # fmt: skip


def with_reports(p: Program, loss: Loss, terms: Terms, shape: Shape, real: np.dtype, is_second: bool = False) -> Terms:
    """Declares each token's terms, if the loss `reports`: those of the results in `terms`, and the entropy."""
    if not loss.reports:
        return terms
    each = packed_spec(shape, real)
    return terms._replace(
        token_divergence=p.output(each if terms.divergence else None),
        token_cross_entropy=p.output(each if terms.cross_entropy else None),
        token_entropy=p.output(None if is_second else each),
    )


def _grid_sum(p: Program, blocks: int, doubles: int) -> tuple[Argument | None, Argument | None]:
    """The ticket and the partial sums of a launch whose blocks each add that many doubles."""
    if blocks == 1 or not doubles:
        return None, None
    return p.tickets(), p.scratch(blocks * doubles * FLOAT64.itemsize)


def _result(shape: Shape, real: np.dtype, reduction: str) -> Spec:
    return packed_spec(shape if reduction == "none" else (), real)


def is_laid_out_as(spec: Spec, packed: Spec) -> bool:
    if spec.shape != packed.shape or spec.misalignment:
        return False
    return 0 in spec.shape or broadcast_strides(spec, len(spec.shape)) == broadcast_strides(packed, len(spec.shape))
