"""The kernels of the losses from logits, and their arguments."""

from typing import Annotated, Any, NamedTuple

import numpy as np

from ..._core.device import Kernel, Source
from ..._core.device.declarations import I64, Address, Argument, Double, Int, Pointer, pack, struct
from ..._core.specs import cached
from ..._core.types import REAL_TYPES
from . import losses
from .losses import Loss
from .tokens import LogitsTuning, TokenLayout, any_length, fixed_length

REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}
FLOAT_COEFFICIENTS, DOUBLE_COEFFICIENTS = 9, 15
MOST_TOTALS = 3  # the doubles in `TermTotals`: two terms and a count
_LEAST_FLOAT32 = 2.0**-149

Float = Annotated[float, "float"]
Ticket = Annotated[Pointer, "u32*"]


@struct
class IntegerType(NamedTuple):
    bytes: Int
    is_signed: Int


@struct
class MixtureSeries(NamedTuple):
    """In both types, so that a kernel reads its coefficients from the constant bank and keeps none in a register."""

    double_weights: Annotated[tuple[Double, ...], 2]  # beta and 1 - beta
    double_term: Annotated[tuple[Double, ...], DOUBLE_COEFFICIENTS]
    double_log: Annotated[tuple[Double, ...], DOUBLE_COEFFICIENTS]
    float_weights: Annotated[tuple[Float, ...], 2]
    float_term: Annotated[tuple[Float, ...], FLOAT_COEFFICIENTS]
    float_log: Annotated[tuple[Float, ...], FLOAT_COEFFICIENTS]


@struct
class LossOptions(NamedTuple):
    """What is the same in every call of a program."""

    series: MixtureSeries
    saved_numbers: I64  # per token
    coldest: Double
    hottest: Double
    temperature_type: Int
    tail_rule: Int
    softcap: Double = 0
    target_softcap: Double = 0
    scale: Double = 1
    target_scale: Double = 1
    ignore_index: I64 = 0
    first_entry: I64 = 0
    vocab_size: I64 = 0  # 0 if only the device knows it
    counted_entries: I64 = 0  # of this shard's, at most
    x_step: I64 = 0
    t_step: I64 = 0
    index_step: I64 = 0
    k: Int = 0
    t_type: Int = 0
    index_type: IntegerType = IntegerType(0, 0)
    label_type: IntegerType = IntegerType(0, 0)
    mask_type: IntegerType = IntegerType(0, 0)
    mask_bits: I64 = -1  # of which a token that is kept has one set
    is_weighted: Int = 0
    weight_type: Int = 0


@struct
class LossInputs(NamedTuple):
    x: Address = None
    t: Address = None
    indices: Address = None
    mask: Address = None
    temperature: Address = None  # or null, and then its inverse is given
    inverse_temperature: Annotated[Argument | None, "double"] = None
    shard: Annotated[Pointer, "const i64*"] = None  # this shard's first entry, and the width of all shards together
    labels: Address = None
    saved: Address = None
    witness: Address = None


@struct
class LossOutputs(NamedTuple):
    divergence: Address = None
    cross_entropy: Address = None
    states: Address = None  # if given, the tallies go here and nothing else is written
    ticket: Ticket = None
    partials: Address = None
    reduction: Int = 0
    reports: Int = 0  # whether any of these is given: each token's unweighted terms
    token_divergence: Address = None
    token_cross_entropy: Address = None
    token_entropy: Address = None


@struct
class StepFactors(NamedTuple):
    """Of the two terms in a whole loss. They multiply its one upstream gradient, `of_divergence`, where null is 1."""

    on_device: Address = None  # or null, and then the two numbers count
    divergence: Annotated[Argument | None, "double"] = None
    cross_entropy: Annotated[Argument | None, "double"] = None
    apply: Int = 0
    has_labels: Int = 0
    is_written: Int = 0  # whether the gradient for an upstream of 1 is there already


@struct
class GradientArrays(NamedTuple):
    of_divergence: Address  # the upstream gradients; null is 0
    of_cross_entropy: Address
    x: Address
    t: Address
    temperature: Address
    ticket: Ticket
    partials: Address
    may_be_rounded: Int  # whether the logits may differ from the witness by a rounding
    factors: StepFactors = StepFactors()


@cached
def integer_type(dtype: np.dtype | None) -> IntegerType:
    return IntegerType(0, 0) if dtype is None else IntegerType(dtype.itemsize, dtype.kind == "i")


def mask_options(dtype: np.dtype | None) -> dict[str, Any]:
    """The fields of `LossOptions` that tell how to read a mask."""
    if dtype is None or dtype not in REAL_TYPES:
        return {"mask_type": integer_type(dtype)}
    return {
        "mask_type": IntegerType(dtype.itemsize, True),
        "mask_bits": 2 ** (8 * dtype.itemsize - 1) - 1,
        "is_weighted": True,
        "weight_type": REAL_TYPES[dtype],
    }


def _cap(value: float | None) -> float:
    """It divides the logits, so it is held to a temperature's range. Past either end, no loss could tell."""
    return min(max(value, losses.COLDEST), losses.HOTTEST) if value else 0


def _series(beta: float) -> MixtureSeries:
    term, log = map(tuple, losses.mixture_series(beta, DOUBLE_COEFFICIENTS))
    float_weights = max(beta, _LEAST_FLOAT32), 1 - beta  # the kernel divides by beta
    return MixtureSeries(
        (beta, 1 - beta), term, log, float_weights, term[:FLOAT_COEFFICIENTS], log[:FLOAT_COEFFICIENTS]
    )


@cached
def packed_options(loss: Loss, temperature: np.dtype | None, **of_operands: Any) -> bytes:
    """`LossOptions`. None of them depends on the number of tokens."""
    options = LossOptions(
        series=_series(loss.beta) if loss.exchanges == 2 else MixtureSeries((), (), (), (), (), ()),
        saved_numbers=losses.saved_numbers(loss),
        coldest=losses.COLDEST,
        hottest=losses.HOTTEST,
        temperature_type=0 if temperature is None else REAL_TYPES[temperature],
        tail_rule=losses.TAILS.index(loss.tail) if loss.tail else 0,
        softcap=_cap(loss.softcap),
        target_softcap=_cap(loss.target_softcap),
        scale=loss.scale,
        target_scale=loss.target_scale,
        ignore_index=loss.ignore_index or 0,
        **of_operands,
    )
    return pack(options)


@cached
def reader(
    x: str, t: str, walk: str, x_access: str = "aligned", t_access: str = "aligned", adjusts: bool = False
) -> str:
    return f"LogitReader<{x}, {t}, Access::{x_access}, Access::{t_access}, {walk}, {str(adjusts).lower()}>"


_SOURCE = Source(
    "logits/kernels.cu", LogitsTuning, NONE=REDUCTIONS["none"], MEAN=REDUCTIONS["mean"], MOST_TOTALS=MOST_TOTALS
)
_CALL = {"inputs": LossInputs, "options": LossOptions}

FORWARD = Kernel(
    _SOURCE,
    "logits_kernel",
    {**_CALL, "layout": TokenLayout, "outputs": LossOutputs},
    "threads",
    samples=[
        ("Labelled<Kl<float, false, false>>", reader("BFloat16", "BFloat16", any_length(8, 2), "aligned", "shifted")),
        (
            "Labelled<Normalisers<double>>",
            reader("Half", "double", any_length(2, 2), "strided", "strided", adjusts=True),
        ),
        ("Mixture<float, false, true>", reader("BFloat16", "BFloat16", fixed_length(33, 8, [33]))),
        ("TopK<float>", reader("BFloat16", "NoLogits", any_length(8, 1))),
        ("TopKMixture<float>", reader("BFloat16", "NoLogits", any_length(8, 1))),
        ("Entropic<Labelled<Kl<float, false, false>>>", reader("BFloat16", "BFloat16", any_length(8, 2))),
        (
            "Beside<TopK<float>, Entropic<Labelled<Student<float>>>, Entropic<Labelled<Student<double>>>>",
            reader("BFloat16", "NoLogits", any_length(8, 1), adjusts=True),
        ),
    ],
)
MERGE = Kernel(
    _SOURCE,
    "logits_merge_kernel",
    {**_CALL, "layout": TokenLayout, "states": Address, "parts": I64, "group_bits": Int, "outputs": LossOutputs},
    "threads",
    samples=[("Kl<double, true, true>",)],
)
BACKWARD = Kernel(
    _SOURCE,
    "logits_backward_kernel",
    {**_CALL, "layout": TokenLayout, "arrays": GradientArrays},
    "threads",
    samples=[
        ("Kl<float, false, false>", reader("BFloat16", "BFloat16", any_length(8, 2)), True, True, True),
        (
            "Labelled<Mixture<float, true, false>>",
            reader("float", "float", any_length(4, 2), adjusts=True),
            True,
            False,
            False,
        ),
        ("TopK<float>", reader("BFloat16", "NoLogits", any_length(8, 1)), True, False, True),
        (
            "Beside<TopK<float>, Labelled<Student<float>>, Labelled<Student<double>>>",
            reader("BFloat16", "NoLogits", any_length(8, 1), adjusts=True),
            True,
            False,
            True,
        ),
    ],
)
