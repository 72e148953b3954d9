"""The programs of the dot products. Each is one launch, and takes `x, y, out`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from .._core.device import Card, Kernel, Source, Variant
from .._core.device.declarations import I64, Address
from .._core.products import DotResult, Products, Signs, choose_products, sum_products
from .._core.program import Program
from .._core.sizes import ceil_div
from .._core.specs import PACK_BYTES, Shape, Spec, cached, packed_spec, row_major_strides
from .._core.tuning import Tuning, estimated
from .._core.types import C_NAMES, NUMBER_C_NAMES
from .._core.walk.axes import axes_of, broadcast_shape, merged


@dataclass(frozen=True)
class DotTuning(Tuning):
    threads: int = estimated(256, sweep=(128, 256))
    blocks_per_multiprocessor: int = estimated(4, sweep=(2, 3, 4))  # 4 leave a thread 64 registers
    loads: int = estimated(4, sweep=(2, 4))  # packs of each operand that a thread has in flight
    one_block_tiles: int = estimated(4, sweep=(1, 4, 16))  # up to here, a lone block beats several that take tickets

    def tile(self, x_type: np.dtype, y_type: np.dtype) -> int:
        """The elements that a block reads at a time."""
        return self.threads * self.loads * PACK_BYTES // max(x_type.itemsize, y_type.itemsize, 2)


DOT = Kernel(
    Source("dots/dot.cu", DotTuning),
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


@cached
def _variant(
    card: Card, x_type: np.dtype, y_type: np.dtype, result_type: np.dtype, signs: Signs
) -> tuple[Variant, DotTuning, int, Products]:
    """All that does not depend on the length, with the elements in a tile."""
    tuning, products = DotTuning.on(card), choose_products(card, x_type, y_type, result_type, signs)
    if products.spelled.startswith("SplitProducts"):  # its two sums and its branches take the other loads' registers
        tuning = replace(tuning, loads=ceil_div(tuning.loads, 2))
    kernel = DOT.variant(tuning, NUMBER_C_NAMES[x_type], NUMBER_C_NAMES[y_type], products.spelled)
    return kernel, tuning, tuning.tile(x_type, y_type), products


@cached
def of_vectors(card: Card, x: Spec, y: Spec, result_type: np.dtype, signs: Signs) -> Program:
    """The sum of `x * y`, which is 0 for empty vectors.

    A complex operand or result need only be aligned as its parts are, and the specs' misalignment is not used.
    """
    check_vectors(x.shape, y.shape)
    (n,), (_, tuning, tile, _) = x.shape, _variant(card, x.dtype, y.dtype, result_type, signs)
    most_blocks = card.multiprocessors * tuning.blocks_per_multiprocessor if n > tuning.one_block_tiles * tile else 1
    blocks = min(ceil_div(n, tile), most_blocks) or 1
    return _in_blocks(card, blocks, x.dtype, y.dtype, result_type, signs).given(n, *x.strides, *y.strides)


@cached
def _in_blocks(card: Card, blocks: int, x_type: np.dtype, y_type: np.dtype, dtype: np.dtype, signs: Signs) -> Program:
    p, (kernel, _, _, products) = Program(card), _variant(card, x_type, y_type, dtype, signs)
    ticket, partials = (p.tickets(), p.scratch(blocks * products.sum_bytes)) if blocks > 1 else (None, None)
    p.launch(
        kernel, blocks, n=p.value(I64), x_stride=p.value(I64), y_stride=p.value(I64), x=p.input(), y=p.input(),
        result=products.result, out=p.output(packed_spec((), dtype)), ticket=ticket, partials=partials,
    )  # fmt: skip
    return p


@cached
def along_axis(card: Card, x: Spec, y: Spec, out: Spec, axis: int, signs: Signs) -> Program:
    """`out` has the `vecdot_shape`, and any strides."""
    x, y = (of._replace(shape=_moved_last(of.shape, axis), strides=_moved_last(of.strides, axis)) for of in (x, y))
    return sum_products(card, (*out.shape, x.shape[-1]), x, y, out, signs)


@cached
def of_all_elements(card: Card, x: Spec, y: Spec, result_type: np.dtype, signs: Signs) -> Program:
    """It pairs them in row-major order. If the shapes differ, one operand must have a `flat_stride`."""
    check_sizes(x.shape, y.shape)
    shape = x.shape if flat_stride(x) is None else y.shape if flat_stride(y) is None else (prod(x.shape),)
    x, y = _reshaped(x, shape), _reshaped(y, shape)
    if len(shape) == 1:
        return of_vectors(card, x, y, result_type, signs)
    return sum_products(card, shape, x, y, packed_spec((), result_type), signs)


def check_vectors(x: Shape, y: Shape) -> None:
    if len(x) != 1 or x != y:
        raise ValueError(f"x and y must be vectors of one length, but have shapes {x} and {y}")


def check_sizes(x: Shape, y: Shape) -> None:
    if prod(x) != prod(y):
        raise ValueError(f"x and y must have the same number of elements, but have shapes {x} and {y}")


def vecdot_shape(x: Shape, y: Shape, axis: int) -> Shape:
    """As in NumPy, `axis` counts in each operand by itself, and the other axes broadcast. Sizes may be symbolic."""
    for name, shape in (("x", x), ("y", y)):
        if not -len(shape) <= axis < len(shape):
            raise ValueError(f"axis must be an axis of {name}, whose shape is {shape}, but is {axis}")
    if x[axis] != y[axis]:
        raise ValueError(f"x and y must have one length along axis {axis}, but have shapes {x} and {y}")
    try:
        return broadcast_shape(_moved_last(x, axis)[:-1], _moved_last(y, axis)[:-1])
    except ValueError:
        raise ValueError(f"x and y must broadcast apart from axis {axis}, but have shapes {x} and {y}") from None


@cached
def flat_stride(spec: Spec) -> int | None:
    """The step between the elements in row-major order, if it is always the same."""
    axes = merged(reversed(axes_of(spec.shape, [spec])), keeps_order=True)
    return 1 if not axes or 0 in spec.shape else axes[0].strides[0] if len(axes) == 1 else None


def _moved_last(values: Sequence[int], axis: int) -> Shape:
    return *values[:axis], *values[axis % len(values) + 1 :], values[axis]


def _reshaped(spec: Spec, shape: Shape) -> Spec:
    if spec.shape == shape:
        return spec
    step = flat_stride(spec)
    assert step is not None
    return spec._replace(shape=shape, strides=tuple(step * stride for stride in row_major_strides(shape)))
