"""Transposes, and changes of layout."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._core.device import Card
from .._core.specs import Array, Plan, cached
from .kernels import canonical, contents, ordering, permute
from .kernels.factors import VALUE_TYPES
from .kernels.matrix import SparseSpec
from .libraries.lookup import Family, Order, family_of
from .operands import Operands, array_names, describe, sparse_from
from .stages import deliver_counted, execute_counted
from .terms import check_summable

_NAMES = ("a",)


def csr2csc(a: Any) -> Any:
    return _by_columns(a, "csc")


def transpose(a: Any) -> Any:
    return _by_columns(a, "csr")


def tocsr(a: Any) -> Any:
    return _canonical(a, "csr")


def tocsc(a: Any) -> Any:
    return _canonical(a, "csc")


def in_coo_order(name: str, a: Any) -> Any:
    """CuPy's DIA is read by columns, though a plan takes its values as `tocoo` has them, which is by rows."""
    return tocsr(a) if family_of(name, a).library == "CuPy" and a.format == "dia" else a


def _by_columns(a: Any, label: str) -> Any:
    """The arrays of `a` by columns, as that matrix if `label` is "csc", or as its transpose if it is "csr"."""
    family, context, _, ((spec, _, _),), _ = operands = describe(_NAMES, (a,))
    is_checked = context.on_host or contents.checks_apply(context.stream)  # host data is waited for in any case
    is_canonical = operands.check_contents()[0] if is_checked else family.must_be_canonical(a)
    shape = spec.shape if label == "csc" else spec.shape[::-1]
    if not (is_canonical or family.allows_duplicates):
        return family.build(label, shape, _summed(operands, "csc"), Order.CANONICAL)
    is_copy = spec.layout == "csc"
    order = Order.CANONICAL if is_canonical else Order.UNKNOWN if is_copy else Order.SORTED
    outputs = _sorted(operands, "csc", is_copy or is_canonical, marks_faults=not is_checked)
    return family.build(label, shape, map(context.deliver, outputs), order)


def _canonical(a: Any, layout: str) -> Any:
    family, context, _, ((spec, _, _),), _ = operands = describe(_NAMES, (a,))
    operands.require_waiting()
    if spec.layout != "coo" and operands.check_contents()[0]:
        arrays = tuple(map(context.deliver, _sorted(operands, layout, is_sorted=True)))
    else:
        arrays = _summed(operands, layout)
    return family.build(layout, spec.shape, arrays, Order.CANONICAL)


def check_movable(name: str, dtype: np.dtype) -> None:
    if dtype.hasobject or not 1 <= dtype.itemsize <= permute.MOST_VALUE_BYTES:
        raise TypeError(f"{name} must hold plain values of 1 to 16 bytes, but its type is {dtype}")


def _sorted(operands: Operands, layout: str, is_sorted: bool, marks_faults: bool = False) -> list[Array]:
    family, context, _, ((spec, addresses, _),), index_dtype = operands
    plan = _plan_sort(context.stream.card, family, spec, layout, index_dtype, is_sorted, marks_faults)
    return context.execute(plan, *addresses)


@cached
def _plan_sort(
    card: Card,
    family: Family,
    spec: SparseSpec,
    layout: str,
    index_dtype: np.dtype,
    is_sorted: bool,
    marks_faults: bool,
) -> Plan:
    check_movable(array_names(family, "a", spec.layout)[2], spec.values.dtype)
    return ordering.plan(card, spec, layout, "values", index_dtype, is_sorted, marks_faults)


def _summed(operands: Operands, layout: str) -> tuple[Any, ...]:
    family, context, _, ((spec, addresses, _),), index_dtype = operands
    if spec.values.dtype in VALUE_TYPES:
        plan = canonical.plan(context.stream.card, spec, layout, "values", index_dtype)
        entries, outputs = execute_counted(context, plan, *addresses)
        if entries >= 0:
            return deliver_counted(operands, entries, outputs)
    operands.check_contents()
    # Values that cannot be summed can still be moved, if none has to be.
    outputs = _sorted(operands, layout, is_sorted=False)
    if not operands._replace(matrices=[sparse_from(layout, spec.shape, *outputs)]).check_contents()[0]:
        check_summable(f"a has duplicates, so {array_names(family, 'a', spec.layout)[2]}", spec.values.dtype)
    return tuple(map(context.deliver, outputs))
