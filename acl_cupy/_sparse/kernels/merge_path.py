"""How the merge path of two patterns is cut into stripes and tiles, for both APIs' sums."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from ..._core.device import Card
from ..._core.device.declarations import I64, Address, constant
from ..._core.sizes import ceil_div
from ..._core.specs import cached
from ..._core.tuning import Tuning, estimated, modelled
from .csr import Csr
from .factors import Factor

MOST_STRIPES = 2048
_LONGEST_STRIPE = 2**30  # its outputs are counted in a word

# Why the count refuses an operand: merge_check.cuh.
REASON_ORDER, REASON_POINTERS, REASON_BITS = (
    constant("REASON_ORDER", 1),
    constant("REASON_POINTERS", 2),
    constant("REASON_BITS", 2),
)

# The parameters that the kernels share.
OPERANDS = {"a": Csr, "b": Csr, "rows": I64}
STRIPES = OPERANDS | {"stripe_steps": I64, "thread_steps": I64}
VALUES = {"values_a": Address, "values_b": Address, "values_c": Address, "alpha": Factor, "beta": Factor}


class Split(NamedTuple):
    stripes: int
    stripe_steps: int
    thread_steps: int  # in each tile


@dataclass(frozen=True)
class SumTuning(Tuning):
    threads: int = modelled(128, sweep=(64, 128))
    # A thread's share of the largest tile, and of the smallest. Both are odd.
    steps: int = modelled(31, sweep=(15, 23, 31))
    fewest_steps: int = modelled(7, sweep=(3, 7, 15))
    resident: int = modelled(8, sweep=(6, 8))  # stripes per multiprocessor
    # The array API: up to `small_sum_steps`, one larger block does the whole sum.
    small_sum_steps: int = estimated(15360, sweep=(7680, 15360, 30720))
    small_threads: int = estimated(512, sweep=(256, 512))
    small_steps: int = estimated(15, sweep=(7, 15))
    # Merging from left to right reads the earlier terms again for each later one.
    most_merged_terms: int = modelled(16, sweep=(4, 16, 32))
    # The C-shaped API: up to the first, one block is quicker than a second launch; up to the second, so is each block
    # recounting its open row by itself.
    one_launch_count_steps: int = estimated(7936, sweep=(3968, 7936, 15872))
    one_launch_fill_steps: int = estimated(31744, sweep=(15872, 31744, 63488))
    row_slack: int = modelled(48, sweep=(0, 48))  # a fill's stripe starts this much sooner to start with a row

    @property
    @cached
    def for_one_block(self) -> SumTuning:
        return replace(self, threads=self.small_threads, steps=self.small_steps)

    def split(self, card: Card, steps: int) -> Split:
        """Fills the card once."""
        stripes = min(card.multiprocessors * self.resident, MOST_STRIPES)
        return self.split_into(max(stripes, ceil_div(steps, _LONGEST_STRIPE)), steps)

    def split_into(self, stripes: int, steps: int) -> Split:
        """At most that many stripes. Each has as few tiles as it can, and those are as small as they can be."""
        steps = max(steps, 1)
        share = ceil_div(steps, stripes * self.threads)
        tiles = ceil_div(share, self.steps)
        thread_steps = min(max(ceil_div(share, tiles) | 1, self.fewest_steps), self.steps)
        stripe_steps = tiles * self.threads * thread_steps
        return Split(ceil_div(steps, stripe_steps), stripe_steps, thread_steps)
