"""Which loss a call computes: its shapes, its policy in CUDA, and the sizes of what that policy keeps."""

from __future__ import annotations

from math import prod
from typing import Literal, NamedTuple

import numpy as np

from ..._core.device.declarations import constant
from ..._core.specs import Shape, Spec, cached, packed_spec
from ..._core.types import C_NAMES, FLOAT32, FLOAT64
from ..._core.walk.axes import broadcast_shape

TAILS = ("drop", "bucket", "renormalize", "both")  # `enum class TailRule`
COLDEST, HOTTEST = 1e-30, 1e30  # so that the temperature's inverse is an ordinary float32
_ROUGH_BETAS = 0.1, 0.9  # nearer to 0 or 1, the divergence is too small beside the hardware logarithm's error

# The numbers in each policy's `State` and `Saved`, and in a `Witness`. kernels.cu asserts them.
_KL_STATE, _KL_SAVED = constant("KL_STATE_NUMBERS", 6), constant("KL_SAVED_NUMBERS", 5)
_MIXTURE_STATE, _MIXTURE_SAVED = constant("MIXTURE_STATE_NUMBERS", 4), constant("MIXTURE_SAVED_NUMBERS", 6)
_TOP_K_STATE, _TOP_K_SAVED = constant("TOP_K_STATE_NUMBERS", 8), constant("TOP_K_SAVED_NUMBERS", 7)
_LABEL_NUMBERS = constant("LABEL_NUMBERS", 2)  # that `Labelled` adds to each
_ENTROPY_NUMBERS = constant("ENTROPY_NUMBERS", 2)  # that `Entropic` adds to the state
_STUDENT_STATE, _STUDENT_SAVED = constant("STUDENT_STATE_NUMBERS", 2), constant("STUDENT_SAVED_NUMBERS", 1)
WITNESS_NUMBERS = constant("WITNESS_NUMBERS", 2)

Stage = Literal["first", "second", "backward"]  # the passes over the logits


class Loss(NamedTuple):
    """`Loss()` is KL(teacher || student)."""

    beta: float = 0.0  # 1 is the reverse KL, and anything between is Jensen-Shannon
    tail: str | None = None  # one of TAILS, for a top-k teacher
    ignore_index: int | None = None  # an integer if there are labels
    vocab_size: int | None = None
    softcap: float | None = None
    target_softcap: float | None = None
    scale: float = 1.0  # it multiplies the student's logits, before the cap
    target_scale: float = 1.0
    reports: bool = False  # whether the forward pass also gives each token's terms, with the student's entropy

    @property
    def exchanges(self) -> int:
        """The passes over the logits in a forward call. Shards exchange their tokens' states after each."""
        return 2 if 0 < self.beta < 1 or (self.beta and self.tail) else 1

    @property
    def is_top_k(self) -> bool:
        return self.tail is not None

    @property
    def has_labels(self) -> bool:
        return self.ignore_index is not None

    @property
    def adjusts(self) -> bool:
        """Whether any logit is scaled or capped as it is read."""
        return bool(self.softcap or self.target_softcap) or self.scale != 1 or self.target_scale != 1


def real_type(x_type: np.dtype, t_type: np.dtype) -> np.dtype:
    """Of the arithmetic, the results and the upstream gradients."""
    return FLOAT64 if FLOAT64 in (x_type, t_type) else FLOAT32


def number_type(loss: Loss, real: np.dtype) -> np.dtype:
    """Of the saved numbers and the states."""
    return FLOAT64 if loss.is_top_k else real


def saved_numbers(loss: Loss) -> int:
    """In the policy's `Saved`."""
    if loss.is_top_k:
        return _TOP_K_SAVED + (_STUDENT_SAVED + _LABEL_NUMBERS if loss.has_labels else 0)
    return (_MIXTURE_SAVED if loss.exchanges == 2 else _KL_SAVED) + (_LABEL_NUMBERS if loss.has_labels else 0)


def saved_size(loss: Loss, tokens: int) -> int:
    """How many numbers the forward pass saves for the backward pass."""
    return saved_numbers(loss) * tokens + 1


def state_size(loss: Loss, second: bool = False) -> int:
    """The numbers in the policy's `State`, in the first pass or the second."""
    if second:
        return _MIXTURE_STATE
    of_student = _LABEL_NUMBERS * loss.has_labels + _ENTROPY_NUMBERS * loss.reports
    if loss.is_top_k:
        return _TOP_K_STATE + (_STUDENT_STATE + of_student if of_student else 0)
    return (_MIXTURE_STATE if loss.exchanges == 2 else _KL_STATE) + of_student


@cached
def saved_spec(loss: Loss, tokens: Shape, real: np.dtype) -> Spec:
    return packed_spec((saved_size(loss, prod(tokens)),), number_type(loss, real))


def states_spec(loss: Loss, tokens: Shape, real: np.dtype, second: bool) -> Spec:
    return packed_spec((*tokens, state_size(loss, second)), number_type(loss, real))


@cached
def policy(loss: Loss, real: np.dtype, stage: Stage, fine: bool = True) -> str:
    """The CUDA type. Logits are `fine` unless both have 16 bits."""
    wide = C_NAMES[real]
    if loss.is_top_k:
        name = f"TopKMixture<{wide}>" if stage == "second" else f"TopK<{wide}>"
        rider, wide_rider = (_wrapped(f"Student<{own}>", loss, stage) for own in (wide, "double"))
        return name if rider.startswith("Student") else f"Beside<{name}, {rider}, {wide_rider}>"
    if loss.exchanges == 1:
        name = f"Kl<{wide}, {_spelled(fine)}, {_spelled(loss.beta == 1)}>"
    elif stage == "first":
        name = f"Normalisers<{wide}>"
    else:
        rough = not fine and _ROUGH_BETAS[0] <= loss.beta <= _ROUGH_BETAS[1]
        name = f"Mixture<{wide}, {_spelled(fine)}, {_spelled(rough)}>"
    return _wrapped(name, loss, stage)


def _wrapped(name: str, loss: Loss, stage: Stage) -> str:
    """With the student's own terms, which the first pass finds."""
    name = f"Labelled<{name}>" if loss.has_labels and stage != "second" else name
    return f"Entropic<{name}>" if loss.reports and stage == "first" else name


def _spelled(flag: bool) -> str:
    return "true" if flag else "false"


def mixture_series(beta: float, count: int) -> tuple[list[float], list[float]]:
    """Taylor's coefficients, in the gap d = log(q / p), of an entry's term / (p d²) and of (log(q / m) - beta d) / d².

    With h = log(q / m) and h' = beta + s, s' = -alpha beta + (beta - alpha) s + s², and (term / p)' = alpha exp(d) h.
    """
    alpha, s = 1 - beta, [0.0, -(1 - beta) * beta]
    for n in range(1, count):
        s.append(((beta - alpha) * s[n] + sum(s[k] * s[n - k] for k in range(n + 1))) / (n + 1))
    h = [0.0, beta, *(s[n] / (n + 1) for n in range(1, count + 1))]
    slope = np.convolve(h, 1 / np.cumprod([1.0, *range(1, count + 1)]))
    return [alpha * slope[n] / (n + 1) for n in range(1, count + 1)], h[2:]


def token_shape(
    loss: Loss,
    input: Shape,
    target: Shape,
    indices: Shape | None = None,
    mask: Shape | None = None,
    shard: bool = False,
    labels: Shape | None = None,
) -> Shape:
    """Checks the shapes. Sizes may be symbolic, when PyTorch traces. A `shard` of the vocabulary may be empty."""
    teacher = "target_logprobs" if loss.is_top_k else "target"
    if loss.is_top_k:
        if not input or not target or target[-1] == 0 or (input[-1] == 0 and not shard):
            raise ValueError(
                f"input and {teacher} must each have a last axis with entries, but have shapes {input} and {target}"
            )
        if loss.target_softcap or loss.target_scale != 1:
            name, default = ("target_softcap", None) if loss.target_softcap else ("target_scale", 1)
            raise ValueError(f"{name} must be {default} with a top-k teacher: apply it before taking the top k")
        if indices != target:
            raise ValueError(f"target_indices must have the shape of {teacher}, {target}, but has shape {indices}")
    elif (
        not input
        or not target
        or (loss.vocab_size is None and input[-1] != target[-1])
        or (input[-1] == 0 and not shard)
    ):
        raise ValueError(
            f"input and target must have one last axis, and not an empty one, but have shapes {input} and {target}"
        )
    if loss.vocab_size is not None and not shard:
        for name, shape in (("input", input),) if loss.is_top_k else (("input", input), ("target", target)):
            if shape[-1] < loss.vocab_size:
                raise ValueError(
                    f"vocab_size is {loss.vocab_size}, but the last axis of {name} has {shape[-1]} entries"
                )
    try:
        tokens = broadcast_shape(input[:-1], target[:-1])
    except ValueError:
        raise ValueError(f"input and {teacher} must broadcast, but have shapes {input} and {target}") from None
    check_per_token("mask", mask, tokens)
    check_per_token("labels", labels, tokens)
    return tokens


def check_per_token(name: str, shape: Shape | None, tokens: Shape) -> None:
    if shape is not None and not _broadcasts(shape, tokens):
        raise ValueError(f"{name} must have one value per token, in the shape {tokens}, but has shape {shape}")


def _broadcasts(shape: Shape, to: Shape) -> bool:
    return len(shape) <= len(to) and all(own in (1, size) for own, size in zip(shape[::-1], to[::-1], strict=False))
