"""The two whole losses, from logits and from hidden states, for `acl_cupy.torch`."""

from __future__ import annotations

from typing import Any

import torch

from .checks import check_integer
from .teachers import TopK
from .torch.linear import Projection, linear_loss
from .torch.options import check_options
from .torch.whole import whole_loss


def distillation_loss(
    input: torch.Tensor,
    target: torch.Tensor | TopK,
    labels: torch.Tensor | None = None,
    reduction: str = "mean",
    *,
    beta: float = 0,
    temperature: float | torch.Tensor = 1,
    mask: torch.Tensor | None = None,
    ignore_index: int = -100,
    divergence_weight: float = 1,
    label_weight: float = 0,
    scale: float = 1,
    target_scale: float = 1,
    softcap: float | None = None,
    target_softcap: float | None = None,
    vocab_size: int | None = None,
    group: Any = None,
    return_terms: bool = False,
) -> Any:
    """A trainer's final loss from logits: `divergence_weight * divergence + label_weight * cross_entropy`.

    There is no T² factor. For a sum or a mean, the forward pass also writes the student's gradient, and the backward
    pass computes it again only if the upstream gradient is not 1. So put constant factors into the two weights, and
    evaluate under `torch.no_grad()`. A gradient that is computed again, as after `loss / steps` or a gradient scaler,
    is written in place and still rounded once. A further backward pass, after `retain_graph=True`, makes a new one.

    With "none", shards of the vocabulary, `torch.compile`, `torch.export` or `torch.func`, only the backward pass
    writes the gradient. In no case does a first derivative allocate another array of the logits' size.

    Args:
        input: the student's logits. The last axis is the vocabulary; the others are tokens, and broadcast.
        target: the teacher's logits, or an `acl_cupy.TopK`. It gets no gradient.
        labels: an integer per token. One outside the vocabulary gives its token a cross-entropy of NaN.
        reduction: "none" for a value per token, or their "sum" or "mean".
        beta: from 0, KL(teacher ‖ student), to 1, the reverse, as for `acl_cupy.js_div_from_logits`.
        temperature: a number or a tensor of rank 0. It applies to the divergence and the entropy.
        mask: a value per token. 0 leaves the token out. A floating-point one weighs its token, and "mean" divides by
            the weights' sum, so use "sum" for signed weights, such as advantages. It gets no gradient.
        ignore_index: a label that masks its token in both terms.
        divergence_weight, label_weight: numbers. A term whose weight is 0 adds nothing, even if it is not finite. A
            `label_weight` other than 0 needs `labels`.
        scale, target_scale: a positive number that multiplies that model's logits, before any cap.
        softcap, target_softcap: a number c, to cap that model's logits as `c * tanh(z / c)`. A `TopK` takes no scale or
            cap.
        vocab_size: only this many leading entries count, so the two models may be padded differently.
        group: a `torch.distributed` process group, whose ranks hold shards of the vocabulary in rank order, as for
            `acl_cupy.kl_div_from_logits`. DTensors need none.
        return_terms: whether to return `(loss, terms)`. The named tuple `terms` has each token's `divergence`,
            `cross_entropy` (None without labels) and the student's `entropy`: detached, unweighted, and 0 where masked.

    Returns:
        A tensor of float32, or of float64 if either model's is. It has derivatives by `input` and `temperature`.

    Raises:
        TypeError: an argument is of another library or type.
        ValueError: the shapes do not fit, or an option is out of range.

    >>> import acl_cupy.torch, torch
    >>> student, teacher = torch.tensor([0.0, 0, 1, 3]), torch.tensor([2.0, 1, 0, -1])
    >>> acl_cupy.torch.distillation_loss(student, teacher, torch.tensor(1), divergence_weight=0.9, label_weight=0.1)
    tensor(2.1932)
    """
    options = check_options(
        target, labels, reduction, beta=beta, temperature=temperature, mask=mask, ignore_index=ignore_index,
        divergence_weight=divergence_weight, label_weight=label_weight, scale=scale, target_scale=target_scale,
        softcap=softcap, target_softcap=target_softcap, vocab_size=vocab_size, group=group, return_terms=return_terms,
    )  # fmt: skip
    return whole_loss(input, target, options)


def linear_distillation_loss(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    target_hidden: torch.Tensor | TopK,
    target_weight: torch.Tensor | None = None,
    labels: torch.Tensor | None = None,
    reduction: str = "mean",
    *,
    bias: torch.Tensor | None = None,
    target_bias: torch.Tensor | None = None,
    chunk_tokens: int | None = None,
    beta: float = 0,
    temperature: float | torch.Tensor = 1,
    mask: torch.Tensor | None = None,
    ignore_index: int = -100,
    divergence_weight: float = 1,
    label_weight: float = 0,
    scale: float = 1,
    target_scale: float = 1,
    softcap: float | None = None,
    target_softcap: float | None = None,
    vocab_size: int | None = None,
    group: Any = None,
    return_terms: bool = False,
) -> Any:
    """`distillation_loss` of the logits `hidden @ weight.T + bias`, which exist only a chunk of tokens at a time.

    For a sum or a mean, the forward pass also makes the gradients, so evaluate under `torch.no_grad()`. For "none",
    the backward pass multiplies again, making six matrix products in place of four, and waits once for the device to
    leave out tokens whose upstream gradient is 0. Masked tokens enter no product, so a call with a mask or labels
    also waits once. While a CUDA graph is captured, all tokens are multiplied and nothing waits.

    The logits are float32, or float64 if either model is, because rounding them to 16 bits would hide a small
    divergence. 16-bit operands, and those under autocast, are multiplied as 16 bits into float32 results. Where
    PyTorch has no such product, as on a CPU, the weights are copied to float32.

    The call holds a chunk of each model's logits, and one more for their gradient if that has 16 bits or the teacher
    is a `TopK`. The gradients of `hidden`, `weight` and `bias` are held in the logits' type until the backward pass,
    which rounds them once. A teacher's own logits are read in place, or gathered a chunk at a time.

    Plain `hidden` beside a DTensor `weight` means data parallelism, as under `fully_shard`. The loss is this rank's,
    the weight is gathered in `hidden`'s type, and its gradient is averaged over the ranks in its own type. A bias or
    a temperature is treated likewise, but keeps its type. With "none", a gathered weight stays whole until the
    backward pass.

    Args:
        hidden: the student's hidden states. The last axis holds the features, and the others are tokens.
        weight, bias: the student's last layer, with a row per vocabulary entry, as in `torch.nn.Linear`.
        target_hidden, target_weight, target_bias: the teacher's, with the same tokens. Without `target_weight`,
            `target_hidden` is the teacher's logits or an `acl_cupy.TopK`. The teacher gets no gradient.
        chunk_tokens: the tokens in a chunk. By default, as many as make 1 GiB of both models' logits, but at least
            2,048 if those take at most 4 GiB. With `group` the default is 2,048, and all ranks must pass one value.
            Fewer save memory but cost time, since each chunk reads and writes the weight's whole gradient.
        group: a `torch.distributed` process group, whose ranks hold shards of the heads' rows, or of the teacher's
            logits, in rank order. All else is whole on every rank, and so is the gradient of `hidden`.
        labels, reduction, beta, temperature, mask, ignore_index, divergence_weight, label_weight: as for
            `distillation_loss`.
        scale, target_scale, softcap, target_softcap, vocab_size, return_terms: as for `distillation_loss`.

    Returns:
        A tensor of float32, or of float64 if either model is. It has first derivatives by `hidden`, `weight`, `bias`
        and `temperature`.

    Raises:
        TypeError: an argument is of another library or type, or `hidden` is plain and another tensor of tokens is not.
        ValueError: the shapes do not fit, an option is out of range, or `hidden` is sharded while `weight` is
            sharded over the same ranks, or is plain and needs a gradient.

    >>> import acl_cupy.torch, torch
    >>> hidden, student, teacher = torch.ones(1, 1), torch.tensor([0.0, 0, 1, 3]), torch.tensor([2.0, 1, 0, -1])
    >>> acl_cupy.torch.linear_distillation_loss(hidden, student[:, None], hidden, teacher[:, None])
    tensor(2.0801)
    >>> acl_cupy.torch.linear_distillation_loss(hidden, student[:, None], teacher[None], reduction="none")
    tensor([2.0801])
    """
    options = check_options(
        target_hidden, labels, reduction, beta=beta, temperature=temperature, mask=mask, ignore_index=ignore_index,
        divergence_weight=divergence_weight, label_weight=label_weight, scale=scale, target_scale=target_scale,
        softcap=softcap, target_softcap=target_softcap, vocab_size=vocab_size, group=group, return_terms=return_terms,
    )  # fmt: skip
    if chunk_tokens is not None:
        chunk_tokens = check_integer("chunk_tokens", chunk_tokens, 1)
    student, teacher = Projection(hidden, weight, bias), Projection(target_hidden, target_weight, target_bias)
    return linear_loss(student, teacher, options, chunk_tokens)
