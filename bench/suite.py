"""Which inputs a run measures."""

from __future__ import annotations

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
    entries: Sequence[int]
    vector_bytes: Sequence[int]
    tokens: int
    words: Sequence[int]
    types: Sequence[str]
    samples: int


_REAL_WORDS, _ALL_TYPES = (32_000, 50_257, 151_936), tuple(kl.TYPES)
SIZES = {
    "tiny": Size([1000], [1 << 12], 64, [257], ["fp32"], 3),
    "small": Size([1000, 100_000], [1 << 12, 1 << 22], 8, [50_257], _ALL_TYPES, 5),
    "short": Size([10**4, 10**6, 10**7], [1 << 16, 1 << 24, 1 << 28], 4096, [50_257], ["bf16"], 11),
    "full": Size(
        [10**e for e in range(3, 9)], [1 << e for e in (12, 16, 20, 24, 27, 30)], 4096, _REAL_WORDS, _ALL_TYPES, 25
    ),
}


class Workload(NamedTuple):
    """An operator and an input, which is made only when its turn comes."""

    operator: str
    input: str
    measure: Callable[[], list[Row]]
    is_file: bool = False

    def matches(self, words: str) -> bool:
        label = f"{self.operator} {self.input} {'files' if self.is_file else ''}".lower()
        return all(word in label for word in words.lower().split())


def workloads(machine: Machine, size: Size, files: dict[str, Path]) -> list[Workload]:
    """A user's files come first and the largest matrices last, so that a run that is cut short still covers most."""

    def workload(operator: str, input: str, cases: Callable[..., Iterator[Case]], *arguments: Any) -> Workload:
        blank, make = Row(operator, "", input, ""), partial(cases, machine, *arguments)
        return Workload(operator, input, partial(measure_all, machine, blank, make, size.samples), cases is _file_cases)

    def generated(counts: Sequence[int]) -> list[Workload]:
        return [
            workload(operator, f"{family} {_count(count)}", _family_cases, operator, family, count)
            for count in counts
            for family in matrices.FAMILIES
            for operator in ("csrgeam2", "csr2csc")
        ]

    listed = [
        workload(op, name, _file_cases, op, path) for name, path in files.items() for op in ("csrgeam2", "csr2csc")
    ]
    listed += [Workload(PYTHON_TIME, name, partial(python_time.measure, machine, name)) for name in python_time.GROUPS]
    listed += generated(size.entries[:-1])
    listed += [
        workload("dot", f"{name} {_bytes(nbytes)}", _dot_cases, name, nbytes)
        for name in dots.KINDS
        for nbytes in size.vector_bytes
    ]
    listed += [
        workload(name, f"{size.tokens:,} x {words:,} {type_name}", _kl_cases, name, (size.tokens, words), type_name)
        for name in kl.LOSSES
        for words in size.words
        for type_name in size.types
    ]
    return listed + generated(size.entries[-1:])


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
