"""Which inputs a run measures."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..method.machine import Machine
from ..method.measuring import Case, measure_all
from ..results import PYTHON_TIME, Row
from . import assembly, basis, distillation, dots, edges, kl, matrices, python_time, sparse


class Size(NamedTuple):
    """The first of each sequence is the headline's."""

    entries: Sequence[int]
    vector_bytes: Sequence[int]
    tokens: int
    vocabularies: Sequence[int]
    types: Sequence[str]
    samples: int
    hidden: int
    large_heads: Sequence[tuple[int, int, int]] = ()  # more tokens, vocabularies and widths for the linear loss


_ALL_TYPES = ("bf16", "fp16", "fp32")
SIZES = {
    "tiny": Size([1000], [1 << 12], 64, [257], ["fp32"], 3, 16),
    "small": Size([100_000, 1000], [1 << 22, 1 << 12], 8, [50_257], _ALL_TYPES, 5, 64),
    "short": Size([10**7, 10**6, 10**4], [1 << 28, 1 << 16, 1 << 24], 4096, [50_257], ["bf16"], 11, 4096),
    "full": Size(
        [10**power for power in (7, 6, 5, 4, 3, 8)],
        [1 << power for power in (27, 12, 16, 20, 24, 30)],
        4096,
        [50_257, 32_000, 151_936],
        _ALL_TYPES,
        25,
        4096,
        [(8192, 128_256, 4096)],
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

    def on_matrices(count: int) -> list[Workload]:
        by_family = [
            workload(operator, f"{family} {_count(count)}", _family_cases, operator, family, count)
            for family in matrices.FAMILIES
            for operator in _ON_MATRICES
        ]
        return [
            *by_family,
            workload("tocsr", f"triangles {_count(count)}", _triplet_cases, count),
            workload("plan_add", f"three banded {_count(count)}", _three_term_cases, count),
            *(workload(each.operator, f"{each.name} {_count(count)}", each.cases, count) for each in edges.INPUTS),
        ]

    def on_vectors(nbytes: int) -> list[Workload]:
        single = [workload("dot", f"{name} {_bytes(nbytes)}", _dot_cases, name, nbytes) for name in dots.KINDS]
        return single + [
            workload("vecdot", f"{layout} {_bytes(nbytes)}", _basis_cases, layout, nbytes) for layout in basis.LAYOUTS
        ]

    def on_logits(vocabulary: int, type_name: str) -> list[Workload]:
        shape = size.tokens, vocabulary
        # In fp16 the gradient of a mean over thousands of tokens underflows.
        trained = [
            distilled(*step, (*shape, size.hidden), type_name) for step in distillation.STEPS if type_name != "fp16"
        ]
        return [
            workload(name, _sizes(shape, type_name), _kl_cases, name, shape, type_name) for name in kl.LOSSES
        ] + trained

    def distilled(name: str, is_half_masked: bool, shape: tuple[int, int, int], type_name: str) -> Workload:
        shown = _sizes(shape if name == distillation.LINEAR else shape[:2], type_name)
        shown += f", {distillation.HALF_MASKED}" if is_half_masked else ""
        return workload(name, shown, _distillation_cases, name, shape, type_name, is_half_masked)

    own = [workload(op, name, _file_cases, op, path) for name, path in files.items() for op in _ON_MATRICES]
    losses = [on_logits(*pair) for pair in itertools.product(size.vocabularies, size.types)]
    first_matrices, first_vectors = on_matrices(size.entries[0]), on_vectors(size.vector_bytes[0])
    first_losses = [w for w in losses[0] if w.operator in _HEADLINE_LOSSES]
    smaller = [w for count in size.entries if count < size.entries[0] for w in on_matrices(count)]
    # A loss waits for torch.compile, which may take the rest of a run's time.
    headline = _each_operator_first([*first_matrices, *first_vectors])
    headline += [w for w in smaller if w.operator in _ON_MATRICES] + first_losses
    others = [
        Workload(PYTHON_TIME, name, partial(python_time.measure, machine, name, size.samples))
        for name in python_time.GROUPS
    ]
    others += [w for w in smaller if w.operator not in _ON_MATRICES]
    others += itertools.chain(*map(on_vectors, size.vector_bytes[1:]))
    others += itertools.chain(*(on_matrices(count) for count in size.entries if count > size.entries[0]))
    others += [w for w in itertools.chain(*losses) if w not in first_losses]
    others += [
        distilled(distillation.LINEAR, masked, shape, "bf16") for shape in size.large_heads for masked in (False, True)
    ]
    return [*(w._replace(part=FILES) for w in own), *(w._replace(part=HEADLINE) for w in headline), *others]


def _each_operator_first(listed: list[Workload]) -> list[Workload]:
    """Every operator has a figure before any has its second. The slow peers of the last family wait until the end."""
    operators = [workload.operator for workload in listed]
    firsts = [listed[operators.index(operator)] for operator in dict.fromkeys(operators)]
    return firsts + sorted((w for w in listed if w not in firsts), key=lambda w: w.operator in _ON_MATRICES)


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


def _triplet_cases(machine: Machine, size: int) -> Iterator[Case]:
    machine.require_memory(sparse.DEVICE_BYTES * size, sparse.HOST_BYTES * size)
    return assembly.Triplets(machine, assembly.element_triplets(size)).cases()


def _three_term_cases(machine: Machine, size: int) -> Iterator[Case]:
    machine.require_memory(sparse.DEVICE_BYTES * size, sparse.HOST_BYTES * size)
    return assembly.ThreeTerms(machine, *(matrices.generate("banded", size, seed) for seed in (1, 2, 3))).cases()


def _basis_cases(machine: Machine, layout: str, nbytes: int) -> Iterator[Case]:
    machine.require_memory(4 * nbytes, 2 * nbytes)
    return basis.Basis(machine, layout, nbytes).cases()


def _dot_cases(machine: Machine, name: str, nbytes: int) -> Iterator[Case]:
    machine.require_memory(6 * nbytes, 3 * nbytes)
    return dots.Dot(machine, name, nbytes).cases()


def _kl_cases(machine: Machine, name: str, shape: tuple[int, int], type_name: str) -> Iterator[Case]:
    input_bytes = shape[0] * shape[1] * np.dtype(kl.TYPES[type_name][0]).itemsize
    machine.require_memory(kl.LOSSES[name].tensors_held * input_bytes, 0)
    return kl.Divergence(machine, name, shape, type_name).cases()


def _distillation_cases(
    machine: Machine, name: str, shape: tuple[int, int, int], type_name: str, is_half_masked: bool
) -> Iterator[Case]:
    loss = distillation.Distillation(machine, name, shape, type_name, is_half_masked)
    machine.require_memory(loss.most_bytes(), 0)
    return loss.cases()


def _sizes(shape: tuple[int, ...], type_name: str) -> str:
    return f"{' x '.join(f'{size:,}' for size in shape)} {type_name}"


def _count(count: int) -> str:
    return f"{count // 10**6}M" if count >= 10**6 else f"{count // 1000}k"


def _bytes(nbytes: int) -> str:
    power = (nbytes.bit_length() - 1) // 10
    return f"{nbytes >> 10 * power} {('B', 'KiB', 'MiB', 'GiB')[power]}"
