"""Which inputs a run measures."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from . import dots, kl, matrices, python_time, sparse
from .machine import Machine
from .method import Case, measure_all
from .results import PYTHON_TIME, Row


class Size(NamedTuple):
    """The first of each sequence is the headline's."""

    entries: Sequence[int]
    vector_bytes: Sequence[int]
    tokens: int
    vocabularies: Sequence[int]
    types: Sequence[str]
    samples: int


_ALL_TYPES = ("bf16", "fp16", "fp32")
SIZES = {
    "tiny": Size([1000], [1 << 12], 64, [257], ["fp32"], 3),
    "small": Size([100_000, 1000], [1 << 22, 1 << 12], 8, [50_257], _ALL_TYPES, 5),
    "short": Size([10**7, 10**6, 10**4], [1 << 28, 1 << 16, 1 << 24], 4096, [50_257], ["bf16"], 11),
    "full": Size(
        [10**power for power in (7, 6, 5, 4, 3, 8)],
        [1 << power for power in (27, 12, 16, 20, 24, 30)],
        4096,
        [50_257, 32_000, 151_936],
        _ALL_TYPES,
        25,
    ),
}
REAL_SIZES = ("short", "full")  # the others are for the emulator and for rehearsals
FILES, HEADLINE, OTHERS = "files", "headline", "others"
_ON_MATRICES = ("csrgeam2", "csr2csc")
_HEADLINE_LOSSES = ("kl_div", "from logits + backward")


class Workload(NamedTuple):
    """An operator and an input, which is made only when its turn comes."""

    operator: str
    input: str
    measure: Callable[[], list[Row]]
    cases: Callable[[], Iterator[Case]] = lambda: iter(())  # none for the Python times
    part: str = OTHERS

    def matches(self, words: str) -> bool:
        label = f"{self.operator} {self.input} {self.part}".lower()
        return all(word in label for word in words.lower().split())


def workloads(machine: Machine, size: Size, files: dict[str, Path]) -> list[Workload]:
    """What matters most comes first, since a run may be cut short: a user's files, the headline, and the others."""

    def workload(operator: str, input: str, cases: Callable[..., Iterator[Case]], *arguments: Any) -> Workload:
        blank, make = Row(operator, "", input, ""), partial(cases, machine, *arguments)
        return Workload(operator, input, partial(measure_all, machine, blank, make, size.samples), make)

    def generated(count: int) -> list[Workload]:
        return [
            workload(operator, f"{family} {_count(count)}", _family_cases, operator, family, count)
            for family in matrices.FAMILIES
            for operator in _ON_MATRICES
        ]

    def vectors(nbytes: int) -> list[Workload]:
        return [workload("dot", f"{name} {_bytes(nbytes)}", _dot_cases, name, nbytes) for name in dots.KINDS]

    def losses(vocabulary: int, type_name: str) -> list[Workload]:
        input, shape = f"{size.tokens:,} x {vocabulary:,} {type_name}", (size.tokens, vocabulary)
        return [workload(name, input, _kl_cases, name, shape, type_name) for name in kl.LOSSES]

    own = [workload(op, name, _file_cases, op, path) for name, path in files.items() for op in _ON_MATRICES]
    sparse_inputs, (sdot, *complex_dots) = generated(size.entries[0]), vectors(size.vector_bytes[0])
    first_losses, *other_losses = (losses(*pair) for pair in itertools.product(size.vocabularies, size.types))
    # Every operator has a figure before any has its second.
    headline = [*sparse_inputs[:2], sdot, *(w for w in first_losses if w.operator in _HEADLINE_LOSSES)]
    headline += sparse_inputs[2:]
    others = [Workload(PYTHON_TIME, name, partial(python_time.measure, machine, name)) for name in python_time.GROUPS]
    others += itertools.chain(*(generated(count) for count in size.entries if count < size.entries[0]))
    others += itertools.chain(complex_dots, *map(vectors, size.vector_bytes[1:]))
    others += itertools.chain([w for w in first_losses if w not in headline], *other_losses)
    others += itertools.chain(*(generated(count) for count in size.entries if count > size.entries[0]))
    return [*(w._replace(part=FILES) for w in own), *(w._replace(part=HEADLINE) for w in headline), *others]


def _family_cases(machine: Machine, operator: str, family: str, size: int) -> Iterator[Case]:
    machine.require_memory(sparse.DEVICE_BYTES * size, sparse.HOST_BYTES * size)
    a = matrices.generate(family, size, seed=1)
    if operator == "csr2csc":
        return sparse.Transpose(machine, a).cases()
    return sparse.Sum(machine, a, matrices.generate(family, size, seed=2)).cases()


def _file_cases(machine: Machine, operator: str, path: Path) -> Iterator[Case]:
    a = matrices.from_file(path, seed=1)
    size = max(a.nnz, *a.shape)
    machine.require_memory(sparse.DEVICE_BYTES * size, sparse.HOST_BYTES * size)
    if operator == "csr2csc":
        return sparse.Transpose(machine, a).cases()
    return sparse.Sum(machine, a, matrices.partner(a, seed=2)).cases()


def _dot_cases(machine: Machine, name: str, nbytes: int) -> Iterator[Case]:
    machine.require_memory(6 * nbytes, 3 * nbytes)
    return dots.Dot(machine, name, nbytes).cases()


def _kl_cases(machine: Machine, name: str, shape: tuple[int, int], type_name: str) -> Iterator[Case]:
    input_bytes = shape[0] * shape[1] * np.dtype(kl.TYPES[type_name][0]).itemsize
    machine.require_memory(kl.LOSSES[name].tensors_held * input_bytes, 0)
    return kl.Divergence(machine, name, shape, type_name).cases()


def _count(count: int) -> str:
    return f"{count // 10**6}M" if count >= 10**6 else f"{count // 1000}k"


def _bytes(nbytes: int) -> str:
    power = (nbytes.bit_length() - 1) // 10
    return f"{nbytes >> 10 * power} {('B', 'KiB', 'MiB', 'GiB')[power]}"
