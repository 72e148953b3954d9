"""Turns an operator's rules into a node of PyTorch's autograd graph.

`torch.library.register_autograd` would drop a forward-mode tangent without a word, and breaks `torch.func.grad`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from ..interop import torch_compat
from .records import Gradients, Operator, Signature
from .saving import checked, save_record, with_tensors

Function = Callable[..., Any]
Lengths = Sequence[int | None]  # of the tensor arguments that are lists; empty if the operator has no such argument


def _flatten(values: Sequence[Any], lengths: Lengths) -> Sequence[Any]:
    if not lengths:
        return values
    pairs = zip(values, lengths, strict=True)
    return [each for value, length in pairs for each in ([value] if length is None else value or [None] * length)]


def _regroup(values: Sequence[Any], lengths: Lengths) -> Sequence[Any]:
    if not lengths:
        return values
    rest = iter(values)
    return [next(rest) if length is None else list(itertools.islice(rest, length)) for length in lengths]


def autograd_node(run: Function, operator: Operator[Any], signature: Signature, *, is_dispatched: bool) -> Function:
    """A differentiable `run`, which takes the record of the operator's arguments.

    If it `is_dispatched`, it is the operator's Autograd kernel, and sees one `torch.func` transform at a time.
    Otherwise it serves plain reverse mode alone. A node sees only top-level tensors, so lists are flattened.
    """
    name, kind, moving = operator.name, operator.arguments, operator.differentiable_results
    save, backward, tangent = operator.save, operator.backward, operator.tangent
    tensors, has_lists = signature.tensors, signature.has_lists
    names, nothing = kind._fields[:tensors], [None] * (len(kind._fields) - tensors)
    known = {*kind._fields}

    def by_name(of_tensors: Sequence[Any], lengths: Lengths, others: Sequence[Any] = nothing) -> Any:
        return kind(*_regroup(of_tensors, lengths), *others)

    def forward(ctx: Any, call: tuple[Any, Lengths, Any], *flat: Any) -> Any:
        (arguments, ctx.lengths, ctx.modes), ctx.checksums = call, ()
        if is_dispatched:
            with torch_compat.differentiating(*ctx.modes), torch_compat.below_autograd():
                results = run(arguments)
            ctx.save_for_forward(*flat)
            ctx.options, ctx.constants = arguments[tensors:], len(results) - moving if moving else 0
        else:
            results = run(arguments)
        ctx.set_materialize_grads(False)
        if moving:
            ctx.mark_non_differentiable(*[each for each in results[moving:] if each is not None])
        may_be_asked = any(ctx.needs_input_grad) or torch_compat.may_have_tangents() or torch_compat.is_transforming()
        if backward and may_be_asked:
            save_record(ctx, save(arguments, results) if save else arguments)
        return tuple(results) if isinstance(results, list) else results

    def reverse(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        if backward is None:
            raise NotImplementedError(f"acl_cupy::{name} has no derivative")
        (_, *needs), upstream = ctx.needs_input_grad, [*gradients[:moving]]
        if all(each is None for each in upstream):
            return None, *[None] * len(needs)
        saved = ctx.saved_tensors
        if ctx.checksums:
            saved, upstream = checked(saved, ctx.checksums, upstream)
        found = backward(with_tensors(ctx.record, iter(saved)), by_name(needs, ctx.lengths), *upstream)
        if not known.issuperset(found):  # or a misspelt gradient would count as zeros
            raise ValueError(f"acl_cupy::{name} has no argument named {', '.join(found.keys() - known)}")
        flat = _flatten([*map(found.get, names)], ctx.lengths)
        return None, *[gradient if is_needed else None for gradient, is_needed in zip(flat, needs, strict=True)]

    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        if tangent is None:
            raise NotImplementedError(f"acl_cupy::{name} has no forward-mode derivative")
        with torch_compat.differentiating(*ctx.modes):
            primals = [of if of is None else forward_ad.unpack_dual(of, level=0).primal for of in ctx.saved_tensors]
            found = tangent(by_name(primals, ctx.lengths, ctx.options), by_name(tangents, ctx.lengths))
        return (*found, *[None] * ctx.constants) if isinstance(found, (list, tuple)) else found

    methods = {"forward": staticmethod(forward), "backward": staticmethod(reverse), "jvp": staticmethod(jvp)}
    apply = torch_compat.raw_apply(f"acl_cupy_{name}", methods)

    def node(arguments: Any) -> Any:
        flat, lengths = arguments[:tensors], []
        if has_lists:
            lengths = [len(each) if isinstance(each, (list, tuple)) else None for each in flat]
            flat = _flatten(flat, lengths)
        if not is_dispatched:
            return apply((arguments, lengths, None), *flat)
        with torch_compat.at_this_level():
            return apply((arguments, lengths, torch_compat.differentiation_modes()), *flat)

    return node


def formula_tangent(formula: Function, record: Any, tangents: Any) -> list[Any]:
    """For a `tangent` rule: the tangents of the results of `formula(record)`, which is in PyTorch's operations."""
    duals = {
        name: forward_ad.make_dual(primal.clone(), change, level=0)
        for name, primal in record._asdict().items()
        if (change := getattr(tangents, name, None)) is not None
    }
    results = formula(record._replace(**duals))
    return [None if each is None else forward_ad.unpack_dual(each, level=0).tangent for each in results]


def formula_gradients(formula: Function, record: Any, needs: Any, upstream: Sequence[Any]) -> Gradients:
    """For a `backward` rule: the gradients of `formula(record)`, given its results'. They have derivatives too."""

    def used_results(moving: dict[str, Any]) -> list[Any]:
        results = formula(record._replace(**moving))
        return [result for result, gradient in zip(results, upstream, strict=False) if gradient is not None]

    needed = {name: primal for name, primal in record._asdict().items() if getattr(needs, name, False)}
    _, pull_back = torch.func.vjp(used_results, needed)
    (gradients,) = pull_back([gradient for gradient in upstream if gradient is not None])
    return gradients
