"""The factors of a sparse sum, and the types that it is computed in."""

from __future__ import annotations

import functools
import itertools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from .._core.interop import Context
from .._core.interop.context import type_name
from .._core.interop.promotion import FactorKind, Promotion
from .._core.specs import cached
from .._core.types import BFLOAT16, COMPLEX64, COMPLEX128, FLOAT64
from .kernels.factors import ONE, VALUE_TYPES, Factor, computed, factor, factor_at
from .kernels.pair_sum import PairTypes

# The type that a sum must have; None for its library's; or `csrgeam2`'s, which no factor widens except to complex.
Wanted = np.dtype | Literal["floating"] | None
Kinds = tuple[FactorKind, ...] | None  # None where the terms are added as they are

_NUMBERS = {  # each can hold those before it
    bool: (bool, np.bool_),
    int: numbers.Integral,
    float: (numbers.Real, BFLOAT16.type),
    complex: numbers.Complex,
}


class SumTypes(NamedTuple):
    products: tuple[np.dtype, ...]  # of each term, once it is scaled
    partials: tuple[np.dtype, ...]  # of the sum up to each term
    factor_limits: tuple[tuple[int, int, int], ...] = ()  # each term whose factor could wrap, its least and its most

    @property
    def result(self) -> np.dtype:
        return self.partials[-1]


@cached
def sum_types(promotion: Promotion, dtypes: tuple[np.dtype, ...], kinds: Kinds, wanted: Wanted) -> SumTypes:
    if isinstance(wanted, str):
        common = functools.reduce(promotion.sum_type, dtypes)
        common = FLOAT64 if common.kind in "biu" else common
        if any(_python_type(kind) is complex for kind in kinds or ()):
            common = COMPLEX128 if common in (FLOAT64, COMPLEX128) else COMPLEX64
        return SumTypes((common,) * len(dtypes), (common,) * len(dtypes))
    if wanted is None:
        products = tuple(map(promotion.product_type, dtypes, kinds)) if kinds else dtypes
        for product in products:
            check_summable("each term times its factor", product)
        partials = tuple(itertools.accumulate(products, promotion.sum_type))
        if not kinds and len(dtypes) > 1:  # `+` converts first, so an integer's duplicates do not wrap in its own type
            partials = (partials[1], *partials[1:]) if dtypes[0].kind in "iu" else partials
            products = tuple(wide if own.kind in "iu" else own for own, wide in zip(dtypes, partials, strict=True))
        return SumTypes(products, partials, _factor_limits(kinds, products, partials[-1]))
    check_summable("dtype", wanted)
    ranked = list(_NUMBERS)
    widest = max(map(_python_type, (*dtypes, *(kinds or ()))), key=ranked.index)
    if ranked.index(widest) > ranked.index(_python_type(wanted)):
        raise TypeError(f"dtype must be able to hold the terms' {widest.__name__} values, but is {wanted}")
    products = (wanted,) * len(dtypes)
    return SumTypes(products, products, _factor_limits(kinds, products, wanted))


def pair_types(dtypes: tuple[np.dtype, ...], types: SumTypes) -> tuple[PairTypes, ...]:
    """Those of each `+` of a merged sum, which only the last rounds to 16 bits.

    There are none if integers become floats, or a real sum complex: `planned_sum` alone has the rules for those.
    """
    are_integers = {dtype.kind in "biu" for dtype in (*dtypes, *types.products, *types.partials)}
    if len(are_integers) > 1 or (types.partials[0].kind == "c") != (types.result.kind == "c"):
        return ()
    steps, left = [], (dtypes[0], types.products[0])
    for term in range(1, len(dtypes)):
        partial = types.result if term == len(dtypes) - 1 else computed(types.partials[term])
        steps.append(PairTypes(*left, dtypes[term], types.products[term], partial))
        left = partial, partial
    return tuple(steps)


def _factor_limits(kinds: Kinds, products: tuple[np.dtype, ...], result: np.dtype) -> tuple[tuple[int, int, int], ...]:
    """A negative factor subtracts an unsigned term of the sum's type. A narrower term would wrap before it is added."""
    found = []
    for term, (kind, product) in enumerate(zip(kinds or (), products, strict=False)):
        if product.kind in "iu" and (kind is int or not np.can_cast(kind, product)):
            limits = np.iinfo(product)
            found.append((term, -limits.max if product.kind == "u" and product == result else limits.min, limits.max))
    return tuple(found)


def check_factor_limits(names: Sequence[str], factors: Any, types: SumTypes, unread: Sequence[Factor] = ()) -> None:
    """It waits for a factor on the device, unless `unread` has the call's factors as kernels take them."""
    for term, least, most in types.factor_limits:
        if not (unread and unread[term].address) and not least <= (value := int(factors[term])) <= most:
            raise ValueError(
                f"{names[term]} must fit its term's type {types.products[term]} in a sum of {types.result}, "
                f"but is {value}; compute the term in a wider type"
            )


def check_summable(name: str, dtype: np.dtype) -> None:
    if dtype not in VALUE_TYPES:
        raise TypeError(
            f"{name} must hold integers, or real or complex floats of 16 to 64 bits, but its type is {dtype}"
        )


def read_factors(
    context: Context, names: Sequence[str], factors: Sequence[Any] | None, arrays: dict[str, Any]
) -> tuple[Kinds, list[Factor]]:
    """The factors' kinds, and the factors as kernels take them. Those on the device join `arrays`, by name."""
    if factors is None:
        return None, [ONE] * len(names)
    kinds, read = [], []
    for term, value in enumerate(factors):
        kind, as_python = _number_kind(type(value))
        try:
            if as_python is None:
                kind, each = _read_array(context, names[term], value, arrays)
            else:
                each = factor(as_python(value))
        except OverflowError:
            raise ValueError(f"{names[term]} must fit a float64, but is larger") from None
        kinds.append(kind)
        read.append(each)
    return tuple(kinds), read


def as_python_number(name: str, value: Any) -> Any:
    """A number of any class, or NumPy's array of rank 0, which every library takes."""
    if as_python := _number_kind(type(value))[1]:
        return as_python(value)
    _check_rank(name, value)
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"{name} must be from the library of the other operands, but its type is {type_name(value)}")
    if not _number_kind(type(np.asarray(value)[()]))[1]:
        check_summable(name, value.dtype)
    return as_python_number(name, np.asarray(value)[()])


def _check_rank(name: str, value: Any) -> None:
    if not hasattr(value, "shape"):
        raise TypeError(f"{name} must be a number or an array of rank 0, but its type is {type_name(value)}")
    if len(value.shape):
        raise ValueError(f"{name} must be a number or an array of rank 0, but has shape {tuple(value.shape)}")


def _read_array(context: Context, name: str, value: Any, arrays: dict[str, Any]) -> tuple[FactorKind, Factor]:
    if isinstance(value, np.ndarray | np.generic):
        number = as_python_number(name, value)
        return _number_kind(type(np.asarray(value)[()]))[0], factor(number)
    _check_rank(name, value)
    value = context.accept(name, value)
    check_summable(name, dtype := context.dtype(value))
    if context.on_host:
        return dtype, factor(value.item())
    array = context.view(value)
    arrays[name] = array.owner
    return dtype, factor_at(array.address, dtype)


def _find_number_kind(kind: type) -> tuple[FactorKind, Any]:
    """The class that decides the result's type, and Python's own class for such numbers; None if they are none."""
    if issubclass(kind, np.timedelta64) or not issubclass(kind, numbers.Number | np.bool_ | BFLOAT16.type):
        return kind, None
    as_python = _python_type(kind)
    return kind if issubclass(kind, np.generic) else as_python, as_python


_number_kind: Callable[[type], tuple[FactorKind, Any]] = cached(_find_number_kind)


def _python_type(kind: FactorKind) -> type:
    number = kind.type if isinstance(kind, np.dtype) else kind
    return next((python for python, likes in _NUMBERS.items() if issubclass(number, likes)), float)  # type: ignore[arg-type]
