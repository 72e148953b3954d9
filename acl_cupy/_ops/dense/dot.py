"""The dot product of two vectors: one launch, summed in fp64."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ..._device import Card, Kernel, Source, Stream, Variant
from ..._device.declarations import I64, Address
from ..._device.tickets import zeroed_tickets
from ..plan import PACK_BYTES, Plan, Shape, Spec, packed_spec, planner
from ..sizes import ceil_div
from ..tuning import Tuning, estimated
from ..types import C_NAMES
from .products import DOT_TYPES, DotResult, Products, Signs, choose_products


@dataclass(frozen=True)
class DotTuning(Tuning):
    threads: int = estimated(256)
    blocks_per_multiprocessor: int = estimated(4, sweep=(2, 3, 4))  # 4 leave a thread 64 registers
    loads: int = estimated(4, sweep=(2, 4))  # packs of each operand that a thread has in flight
    one_block_tiles: int = estimated(4, sweep=(1, 4, 16))  # up to here, a lone block beats several that take tickets

    def tile(self, x_type: np.dtype, y_type: np.dtype) -> int:
        """The elements that a block reads at a time."""
        return self.threads * self.loads * PACK_BYTES // max(x_type.itemsize, y_type.itemsize, 2)


_DOT = Kernel(
    Source("dense/dot.cu", DotTuning),
    "dot_kernel",
    {"n": I64, "x": Address, "x_stride": I64, "y": Address, "y_stride": I64}
    | {"result": DotResult, "out": Address, "ticket": Address, "partials": Address},
    "threads",
    samples=[  # a type with itself holds the most registers; the slow tests compile every pair
        *((name, name, f"FloatProducts<{name}, {name}>") for name in [*C_NAMES.values(), "signed char"]),
        ("Half", "BFloat16", "SparingProducts"),
        ("Complex<float>", "i64", "SplitProducts<Complex<float>, i64>"),
        ("short", "u32", "IntegerProducts"),
    ],
)
_PARTIALS = PACK_BYTES  # where they start in the workspace, after the spare ticket
_Route = tuple[Variant, DotTuning, int, Products, tuple[Spec]]  # all of a plan that does not depend on the length


@planner
def _route(card: Card, x_type: np.dtype, y_type: np.dtype, result_type: np.dtype, signs: Signs) -> _Route:
    tuning, products = DotTuning.on(card), choose_products(card, x_type, y_type, result_type, signs)
    if products.spelled.startswith("SplitProducts"):  # its two sums and its branches take the other loads' registers
        tuning = replace(tuning, loads=ceil_div(tuning.loads, 2))
    kernel = _DOT.variant(tuning, DOT_TYPES[x_type], DOT_TYPES[y_type], products.spelled)
    return kernel, tuning, tuning.tile(x_type, y_type), products, (packed_spec((), result_type),)


def check_vectors(x: Shape, y: Shape) -> None:
    if len(x) != 1 or x != y:
        raise ValueError(f"x and y must be vectors of one length, but have shapes {x} and {y}")


@planner
def plan(card: Card, x: Spec, y: Spec, result_type: np.dtype, signs: Signs) -> Plan:
    """`run(stream, x, y, out, workspace)` gives the sum of `x * y`, which is 0 for empty vectors.

    A complex operand or result need only be aligned as its parts are, and the specs' misalignment is not used.
    """
    check_vectors(x.shape, y.shape)
    kernel, tuning, tile, (_, sum_bytes, result), outputs = _route(card, x.dtype, y.dtype, result_type, signs)
    (n,), (x_stride,), (y_stride,) = x.shape, x.strides, y.strides
    is_shared = n > tuning.one_block_tiles * tile
    blocks = min(ceil_div(n, tile), card.multiprocessors * tuning.blocks_per_multiprocessor) if is_shared else 1

    def run(stream: Stream, x: int, y: int, out: int, workspace: int) -> None:
        stream.launch(
            kernel, blocks, n=n, x=x, x_stride=x_stride, y=y, y_stride=y_stride, result=result, out=out,
            ticket=zeroed_tickets(stream, workspace) if is_shared else 0, partials=workspace + _PARTIALS,
        )  # fmt: skip

    return Plan(outputs, _PARTIALS + blocks * sum_bytes if is_shared else 0, run)
