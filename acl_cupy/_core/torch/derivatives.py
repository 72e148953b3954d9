"""Turns an operator's rules into a node of PyTorch's autograd graph.

`torch.library.register_autograd` would drop a forward-mode tangent without a word, and breaks `torch.func.grad`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from ..interop import torch_compat
from .saving import checked, save_tensors

__all__ = ["autograd_node", "formula_gradients", "formula_tangent", "save_tensors"]

Function = Callable[..., Any]
Lengths = Sequence[int | None]  # of the leading arguments that are lists


def _flatten(values: Sequence[Any], lengths: Lengths) -> list[Any]:
    pairs = itertools.zip_longest(values, lengths)
    return [each for value, length in pairs for each in ([value] if length is None else value or [None] * length)]


def _regroup(values: Iterable[Any], lengths: Lengths) -> tuple[Any, ...]:
    rest = iter(values)
    return *[next(rest) if length is None else list(itertools.islice(rest, length)) for length in lengths], *rest


class _Grouped:
    """A `ctx` whose `needs_input_grad` follows the operator's lists."""

    saved_tensors: tuple[Any, ...]  # the `ctx`'s own, unless they have been checked

    def __init__(self, ctx: Any) -> None:
        self._ctx, self.needs_input_grad = ctx, _regroup(ctx.needs_input_grad[1:], ctx.lengths)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)


def autograd_node(
    run: Function,
    name: str,
    may_be_lists: int,
    save: Function | None,
    backward: Function | None,
    tangent: Function | None,
    *,
    is_dispatched: bool,
) -> Function:
    """A differentiable `run`, whose first `may_be_lists` arguments may be lists of tensors.

    If it `is_dispatched`, it is the operator's Autograd kernel, and sees one `torch.func` transform at a time.
    Otherwise it serves plain reverse mode alone. A node sees only top-level tensors, so lists are flattened.
    """

    def forward(ctx: Any, call: tuple[Lengths, Any], *flat: Any) -> Any:
        (ctx.lengths, ctx.modes), ctx.checksums = call, ()
        arguments = _regroup(flat, ctx.lengths) if may_be_lists else flat
        if is_dispatched:
            with torch_compat.differentiating(*ctx.modes), torch_compat.below_autograd():
                output = run(*arguments)
            ctx.save_for_forward(*[each if torch.is_tensor(each) else None for each in flat])
            ctx.others = [None if torch.is_tensor(each) else each for each in flat]
        else:
            output = run(*arguments)
        ctx.set_materialize_grads(False)
        if save and (any(ctx.needs_input_grad) or torch_compat.may_have_tangents() or torch_compat.is_transforming()):
            save(ctx, arguments, output)
        return tuple(output) if isinstance(output, list) else output

    def reverse(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        if backward is None:
            raise NotImplementedError(f"acl_cupy::{name} has no derivative")
        grouped, upstream = _Grouped(ctx), [*gradients]
        if ctx.checksums:
            grouped.saved_tensors, upstream = checked(ctx.saved_tensors, ctx.checksums, gradients)
        found = () if all(each is None for each in upstream) else backward(grouped, *upstream)
        pairs = itertools.zip_longest(_flatten(found, ctx.lengths), ctx.needs_input_grad[1:])
        return None, *[gradient if is_wanted else None for gradient, is_wanted in pairs]

    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        if tangent is None:
            raise NotImplementedError(f"acl_cupy::{name} has no forward-mode derivative")
        with torch_compat.differentiating(*ctx.modes):
            pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
            primals = [other if dual is None else forward_ad.unpack_dual(dual, level=0).primal for dual, other in pairs]
            result = tangent(_regroup(primals, ctx.lengths), _regroup(tangents, ctx.lengths))
        return tuple(result) if isinstance(result, list) else result

    methods = {"forward": staticmethod(forward), "backward": staticmethod(reverse), "jvp": staticmethod(jvp)}
    apply = torch_compat.raw_apply(f"acl_cupy_{name}", methods)

    def node(*arguments: Any) -> Any:
        lengths: Lengths = ()
        if may_be_lists:
            lengths = [len(each) if isinstance(each, (list, tuple)) else None for each in arguments[:may_be_lists]]
            arguments = (*_flatten(arguments, lengths),)
        if not is_dispatched:
            return apply((lengths, None), *arguments)
        with torch_compat.at_this_level():
            return apply((lengths, torch_compat.differentiation_modes()), *arguments)

    return node


def formula_tangent(formula: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
    """For a `tangent` rule: the tangents of the results that `formula` computes in PyTorch's operations."""
    duals = [
        primal if change is None else forward_ad.make_dual(primal.clone(), change, level=0)
        for primal, change in zip(primals, tangents, strict=False)
    ]
    return [None if each is None else forward_ad.unpack_dual(each, level=0).tangent for each in formula(*duals)]


def formula_gradients(formula: Function, primals: Sequence[Any], wants: Sequence[bool], upstream: Any) -> list[Any]:
    """For a `backward` rule: the wanted gradients of `formula`, given its results'. They have derivatives too."""
    wanted = [place for place in range(len(primals)) if wants[place]]

    def used_results(*moving: Any) -> list[Any]:
        given = dict(zip(wanted, moving, strict=True))
        results = formula(*[given.get(place, primal) for place, primal in enumerate(primals)])
        return [result for result, gradient in zip(results, upstream, strict=False) if gradient is not None]

    _, pull_back = torch.func.vjp(used_results, *[primals[place] for place in wanted])
    found = dict(zip(wanted, pull_back([gradient for gradient in upstream if gradient is not None]), strict=True))
    return [found.get(place) for place in range(len(primals))]
