"""The losses from logits. In each, q = softmax(input / T) is the student and p = softmax(target / T) the teacher."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from .._core.checks import check_choice
from .._core.interop import Dense, is_tensor
from .checks import check_beta, check_ignore_index, check_vocab_size
from .eager import TAILS, Loss, forward

_KL = Loss()


class DistillationTerms(NamedTuple):
    """The result of `distillation_terms`: two arrays of the caller's kind, of one shape and type."""

    divergence: Any
    cross_entropy: Any


def kl_div_from_logits(
    input: Dense,
    target: Dense,
    reduction: str = "mean",
    *,
    temperature: float | Dense = 1,
    mask: Dense | None = None,
    vocab_size: int | None = None,
    group: Any = None,
) -> Dense:
    """KL(softmax(target / temperature) ‖ softmax(input / temperature)) over the last axis, with no T² factor.

    Swap the arguments for the reverse KL. Identical logits give exactly 0, and so do their gradients. NaN, +inf or a
    token that is all -inf gives NaN. -inf in `target`, or in both, leaves the loss and its gradients finite. -inf in
    `input` alone gives +inf, but may count as 0 where the teacher's probability underflows, below about 1e-38 in
    float32. The type's lowest value in `input` alone usually gives +inf too, and then of the two gradients only that
    by `input` is finite.

    Args:
        input: the student's logits, in float16, bfloat16, float32 or float64, with any strides. The last axis is the
            vocabulary; the others are tokens, and broadcast. For a jagged tensor, pass its `values()`.
        target: the teacher's logits, likewise.
        reduction: "none" for a value per token, or their "sum" or "mean".
        temperature: a number from 1e-30 to 1e30, or an array of rank 0. One on the device is read in stream order, and
            gives NaN if it is out of that range.
        mask: a value per token. A token with 0 is not read, gives 0, has a gradient of 0, and is left out of the mean,
            which is 0 if no token is left. A floating-point value also weighs its token, and the mean then divides by
            the weights' sum, so use "sum" for signed weights, which may cancel. It may broadcast, and gets no gradient.
        vocab_size: only this many leading entries count, so the two arguments may be padded differently. The padding
            is not read, and its gradient is 0.
        group: a `torch.distributed` process group, whose ranks hold shards of the vocabulary in rank order. The mask,
            labels, a top-k teacher and the result are whole on every rank, and indices and `vocab_size` are global. A
            `vocab_size` past the last shard gives NaN, since raising would wait for the device.

    Returns:
        An array of the caller's kind: float32, or float64 if either argument is. PyTorch can differentiate it by
        `input`, `target` and `temperature`.

    Raises:
        TypeError: an argument is of another library or type.
        ValueError: the shapes do not fit, or an option is out of range.

    >>> import acl_cupy, numpy as np
    >>> student, teacher = np.log([[1.0, 3.0], [1.0, 9.0]]), np.zeros((2, 2))
    >>> acl_cupy.kl_div_from_logits(student, teacher, "none").round(6)
    array([0.143841, 0.510826])
    >>> round(float(acl_cupy.kl_div_from_logits(student, teacher, temperature=2, mask=np.array([False, True]))), 6)
    0.143841
    """
    loss = _KL if vocab_size is None else Loss(vocab_size=check_vocab_size(vocab_size))
    return _from_logits(input, target, None, mask, temperature, reduction, loss, group)[0]


def js_div_from_logits(
    input: Dense,
    target: Dense,
    reduction: str = "mean",
    *,
    beta: float = 0.5,
    temperature: float | Dense = 1,
    mask: Dense | None = None,
    vocab_size: int | None = None,
    group: Any = None,
) -> Dense:
    """The Jensen-Shannon divergence β KL(p ‖ m) + (1 - β) KL(q ‖ m), where m = βp + (1 - β)q, with no T² factor.

    q and p are the softmaxes of `input / temperature` and `target / temperature` over the last axis. Identical logits
    give exactly 0. NaN, +inf or a token that is all -inf gives NaN.

    Args:
        input, target, reduction, temperature, mask, vocab_size, group: as for `kl_div_from_logits`.
        beta: from 0 to 1. As in TRL and Liger, 0 gives KL(p ‖ q) and 1 gives KL(q ‖ p). Each is a jump: near 0 the
            formula is about β KL(p ‖ q), so a schedule that moves β off 0 shrinks the loss by that factor. Between the
            ends, -inf in either argument gives a finite result.

    Returns:
        An array of the caller's kind: float32, or float64 if either argument is. PyTorch can differentiate it by
        `input`, `target` and `temperature`.

    Raises:
        TypeError: an argument is of another library or type.
        ValueError: the shapes do not fit, or an option is out of range.

    >>> import acl_cupy, numpy as np
    >>> student, teacher = np.array([0.0, 0, 1, 3]), np.array([2.0, 1, 0, -1])
    >>> round(float(acl_cupy.js_div_from_logits(student, teacher, beta=0.25)), 6)
    0.325503
    """
    loss = Loss(beta=check_beta(beta), vocab_size=check_vocab_size(vocab_size))
    return _from_logits(input, target, None, mask, temperature, reduction, loss, group)[0]


def kl_div_topk(
    input: Dense,
    target_logprobs: Dense,
    target_indices: Dense,
    reduction: str = "mean",
    *,
    tail: Literal["drop", "bucket", "renormalize", "both"],
    beta: float = 0,
    temperature: float | Dense = 1,
    mask: Dense | None = None,
    vocab_size: int | None = None,
    group: Any = None,
) -> Dense:
    """The divergence from a teacher that is k log-probabilities per token, with no T² factor.

    q is softmax(input / temperature), and p is exp(target_logprobs) on the set S of `target_indices`. P and Q are
    their masses on S.

    A token that is all padding gives 0. A pair such as index 0 with -1e4 is not padding: it adds an entry to S, which
    is harmless only for the forward KL with "drop" or "renormalize".

    With "bucket", 1 - Q is summed from the other entries, so it keeps its digits when Q is near 1. If the student has
    no mass outside S, a 1 - P below 2⁻²⁰ is ignored as rounding, and a larger one makes the forward KL +inf. If it has
    some, and rounding has brought P to 1, the reverse KL is +inf. "renormalize" is not 0 for a perfect student. With
    "both", entries outside S have a gradient of 0, and a student that is -inf on all of S gives NaN.

    Args:
        input, reduction, temperature, mask, vocab_size, group: as for `kl_div_from_logits`.
        target_logprobs: k per token, on the last axis, already at the temperature. -inf is padding.
        target_indices: integers of the same shape. -1 is padding, and any other outside the vocabulary gives NaN for
            its token. One that a token repeats, as vLLM's lists may, counts once, with its largest log-probability,
            and only the first such pair gets a gradient.
        tail: what to do about the entries outside S. "drop" is Σ_S p log(p / q), which may be negative. "bucket" adds
            (1 - P) log((1 - P) / (1 - Q)), with P at most 1. "renormalize" is Σ_S (p / P) log(p / (P q)). "both" is
            the KL divergence between p / P and q / Q.
        beta: as for `js_div_from_logits`, whose formula is applied to the two vectors that `tail` makes: p and q for
            "drop"; (p, 1 - P) and (q, 1 - Q) for "bucket"; (p / P, 0) and (q, 1 - Q) for "renormalize", which is
            infinite at 1; and p / P and q / Q for "both".

    Returns:
        An array of the caller's kind: float32, or float64 if `input` or `target_logprobs` is. PyTorch can
        differentiate it by those two and by `temperature`.

    Raises:
        TypeError: an argument is of another library or type.
        ValueError: the shapes do not fit, or an option is out of range.

    >>> import acl_cupy, numpy as np
    >>> student, logprobs, indices = np.array([0.0, 0, 1, 3]), np.log([0.6, 0.3]), np.array([0, 1])
    >>> round(float(acl_cupy.kl_div_topk(student, logprobs, indices, tail="bucket")), 6)
    2.000359
    """
    check_choice("tail", tail, TAILS)
    loss = Loss(check_beta(beta), tail, vocab_size=check_vocab_size(vocab_size))
    return _from_logits(input, target_logprobs, target_indices, mask, temperature, reduction, loss, group)[0]


def distillation_terms(
    input: Dense,
    target: Dense,
    labels: Dense,
    reduction: str = "mean",
    *,
    beta: float = 0,
    temperature: float | Dense = 1,
    mask: Dense | None = None,
    ignore_index: int = -100,
    vocab_size: int | None = None,
    group: Any = None,
) -> DistillationTerms:
    """`js_div_from_logits` and the student's cross-entropy with hard labels, from one read and one backward pass.

    Args:
        input, target, reduction, temperature, mask, vocab_size, group: as for `kl_div_from_logits`. The temperature
            applies to the divergence alone.
        labels: an integer per token. One outside the vocabulary gives NaN for its token's cross-entropy.
        beta: as for `js_div_from_logits`. The default gives `kl_div_from_logits`.
        ignore_index: a label that masks its token in both terms.

    Returns:
        The named tuple `(divergence, cross_entropy)`. Both are arrays of the caller's kind: float32, or float64 if
        either argument is. PyTorch can differentiate them by `input`, `target` and `temperature`.

    Raises:
        TypeError: an argument is of another library or type.
        ValueError: the shapes do not fit, or an option is out of range.

    >>> import acl_cupy, numpy as np
    >>> student, teacher = np.array([[0.0, 0, 1, 3]]), np.array([[2.0, 1, 0, -1]])
    >>> terms = acl_cupy.distillation_terms(student, teacher, np.array([1]))
    >>> round(float(terms.divergence), 6), round(float(terms.cross_entropy), 6)
    (2.080141, 3.210998)
    """
    loss = Loss(check_beta(beta), None, check_ignore_index(ignore_index), check_vocab_size(vocab_size))
    return DistillationTerms(*_from_logits(input, target, labels, mask, temperature, reduction, loss, group))


def _from_logits(
    input: Any, target: Any, indices: Any, mask: Any, temperature: Any, reduction: str, loss: Loss, group: Any
) -> tuple[Any, ...]:
    """The divergence, and the cross-entropy or None."""
    check_choice("reduction", reduction, ("none", "mean", "sum"))
    if is_tensor(input):
        import acl_cupy._logits.torch.losses as of_tensors

        return of_tensors.from_logits(input, target, indices, mask, temperature, reduction, loss, group)
    if group is not None:
        raise TypeError(f"group needs PyTorch tensors, but input is a {type(input).__name__}")
    indices, labels = (indices, None) if loss.tail else (None, indices)
    return forward(input, target, indices, mask, temperature, reduction, loss, False, labels=labels)[:2]
