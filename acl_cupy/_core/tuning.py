"""Tuning is data: a frozen record of integers per operator, chosen by the card. Nothing is tuned at run time.

    @dataclass(frozen=True)
    class SumTuning(Tuning):
        steps: int = modelled(31, sweep=(7, 15, 31))

A builder asks for `SumTuning.on(card)`. A kernel sees the fields as macros, such as `STEPS`, so they are part of its
cache key.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

from .device import Card
from .specs import cached

# What the benchmark's sweep found on physical cards: by compute capability, then by record, then by field.
MEASURED: dict[int, dict[str, dict[str, int]]] = {}


def estimated(value: int, sweep: tuple[int, ...] = ()) -> Any:
    """A default that was reasoned out. `sweep` lists the values that are worth timing; all must give right results."""
    return dataclasses.field(default=value, metadata={"basis": "estimated", "sweep": sweep})


def modelled(value: int, sweep: tuple[int, ...] = ()) -> Any:
    """A default that was chosen with a cost model of an H100."""
    return dataclasses.field(default=value, metadata={"basis": "modelled", "sweep": sweep})


@dataclass(frozen=True)
class Tuning:
    @classmethod
    @cached
    def on(cls, card: Card) -> Self:
        imposed = next((record for record in card.tunings if type(record) is cls), None)
        return imposed or cls(**cls._measured(card))

    @classmethod
    def basis(cls, card: Card) -> dict[str, str]:
        """For each field, whether its value on that card is measured, modelled or estimated."""
        defaults = {field.name: field.metadata["basis"] for field in dataclasses.fields(cls)}
        return defaults | dict.fromkeys(cls._measured(card), "measured")

    @classmethod
    def _measured(cls, card: Card) -> dict[str, int]:
        return MEASURED.get(card.capability, {}).get(cls.__name__, {})
