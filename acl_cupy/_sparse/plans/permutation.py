"""The structure of a planned transpose, and the calls that apply it."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._core.device import Card
from ..._core.device.locking import cached_property
from ..._core.interop import Context, untraced
from ..._core.interop.host import NumpyContext
from ..._core.specs import Plan, Spec, cached, packed_spec
from ..conversions import check_movable
from ..kernels import ordering, permute
from ..libraries.lookup import Order, family_named
from ..operands import Operands, pattern_from
from .structure import Structure, as_table, check_length, keep, unpooled, view_values
from .summation import Summation

_FEW_COLUMNS = 1024  # up to here, reading in order and writing at each column's end keeps both sides within the cache


class Permutation(Structure):
    layout = "csc"

    def __init__(self, operands: Operands) -> None:
        operands.require_waiting()
        super().__init__(operands)
        family, context, _, ((spec, addresses, _),), index_dtype = operands
        operands.check_contents()
        card, is_copy = context.stream.card, spec.layout == "csc"
        plan = ordering.plan(card, spec, "csc", "places", index_dtype, is_copy)
        pointers, indices, sources = context.execute(plan, *addresses)
        self.keep_pattern(context, self.stored[0], pointers, indices)
        self.sources = self._route = keep(context, sources)
        self._scatters = not is_copy and spec.shape[1] <= _FEW_COLUMNS
        if self._scatters:
            self._route = unpooled(context, sources.spec)
            permute.plan_inverse(card, sources.spec).run(context.stream, sources.address, self._route.address, 0)
        (is_canonical,) = self._transposed(context).check_contents()
        self.order = Order.CANONICAL if is_canonical else Order.UNKNOWN if is_copy else Order.SORTED
        if not (is_canonical or family.allows_duplicates):
            _ = self.without_duplicates  # now, so that `matrix` need not wait

    def _transposed(self, context: Context) -> Operands:
        """The result's arrays, as the CSR operand that they also are."""
        pattern = pattern_from("csr", self.shape[::-1], self.pointers, self.indices, self.entries)
        return Operands(family_named("SciPy", "array"), context, ("a",), [pattern], self.index_dtype)

    @cached_property
    def without_duplicates(self) -> Summation:
        """The sum that makes the result's transpose canonical."""
        return Summation(self._transposed(NumpyContext(self.ordinal)), ("values",), ("factor",), None)

    def places(self, term: int) -> np.ndarray:
        return np.argsort(self.read(self.sources))

    def apply(self, values: Any, out: Any = None, *, inverse: bool = False) -> Any:
        context = self.context_for("values", values)
        values = context.accept("values", values)
        source, route = view_values(context, values), self._route
        call = context.stream.card, source.spec, route.spec, self._scatters != inverse
        result, plan = _plan_move(*call, None)
        target = context.empty(result) if out is None else context.destination(out, result, {"values": values})
        plan = plan if target.spec == result else _plan_move(*call, target.spec)[1]
        plan.run(context.stream, source.address, route.address, target.address, 0)
        return context.deliver(target) if out is None else context.deliver_to(out, target)

    apply_untraced = untraced(apply)


@cached
def _plan_move(card: Card, values: Spec, route: Spec, scatters: bool, out: Spec | None) -> tuple[Spec, Plan]:
    """The spec of a new result, and the plan that writes that or `out`."""
    check_length("values", values, route.shape[0], "a")
    check_movable("values", values.dtype)
    result = packed_spec(values.shape, values.dtype)
    return result, permute.plan(card, as_table("values", values), as_table("out", out or result), route.dtype, scatters)
