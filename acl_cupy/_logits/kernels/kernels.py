"""The kernels of the losses from logits, and their arguments."""

from typing import Annotated, NamedTuple

from ..._core.device import Kernel, Source
from ..._core.device.declarations import I64, Address, Double, Int, struct
from .tokens import LogitsTuning, TokenLayout, any_length, fixed_length

REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}
FLOAT_COEFFICIENTS, DOUBLE_COEFFICIENTS = 9, 15

Float = Annotated[float, "float"]
Ticket = Annotated[int, "u32*"]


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
    """What is the same in every call of a plan."""

    series: MixtureSeries
    saved_numbers: I64  # per token
    coldest: Double
    hottest: Double
    temperature_type: Int
    tail: Int
    softcap: Double = 0
    target_softcap: Double = 0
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
    mask_type: IntegerType = IntegerType(0, 0)


@struct
class LossInputs(NamedTuple):
    x: Address
    t: Address
    indices: Address
    mask: Address
    temperature: Address  # or null, and then its inverse is given
    inverse_temperature: Double
    shard: Annotated[int, "const i64*"]  # null, or this shard's first entry and the width of all shards together
    saved: Address
    witness: Address


@struct
class LossOutputs(NamedTuple):
    divergence: Address
    cross_entropy: Address
    states: Address  # if given, the tallies go here and nothing else is written
    ticket: Ticket
    partials: Address
    reduction: Int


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


def reader(
    x: str, t: str, walk: str, x_access: str = "aligned", t_access: str = "aligned", capped: bool = False
) -> str:
    return f"LogitReader<{x}, {t}, Access::{x_access}, Access::{t_access}, {walk}, {str(capped).lower()}>"


_SOURCE = Source("logits/kernels.cu", LogitsTuning, NONE=REDUCTIONS["none"], MEAN=REDUCTIONS["mean"])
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
            reader("Half", "double", any_length(2, 2), "strided", "strided", capped=True),
        ),
        ("Mixture<float, false, true>", reader("BFloat16", "BFloat16", fixed_length(33, 8, [33]))),
        ("TopK<float>", reader("BFloat16", "NoLogits", any_length(8, 1))),
    ],
)
BARE_FORWARD = Kernel(
    _SOURCE,
    "logits_bare_kernel",
    {**_CALL, "layout": TokenLayout, "outputs": LossOutputs},
    "threads",
    samples=[("Kl<float, false, false>", reader("BFloat16", "Half", fixed_length(6, 8, [6]), "aligned", "strided"))],
)
MERGE = Kernel(
    _SOURCE,
    "logits_merge_kernel",
    {**_CALL, "states": Address, "tokens": I64, "parts": I64, "group_bits": Int, "outputs": LossOutputs},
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
            reader("float", "float", any_length(4, 2), capped=True),
            True,
            False,
            False,
        ),
        ("TopK<float>", reader("BFloat16", "NoLogits", any_length(8, 1)), True, False, True),
    ],
)
