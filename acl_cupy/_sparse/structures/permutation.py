"""The structure of a planned transpose, and the calls that apply it."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._core.device import Card
from ..._core.device.locking import cached_property
from ..._core.interop import Context, untraced
from ..._core.interop.host import NumpyContext
from ..._core.program import Program
from ..._core.specs import Spec, cached, packed_spec
from ..kernels import ordering, permute
from ..libraries.family import Order
from ..libraries.lookup import family_named
from ..operands import Operands, pattern_from
from ..sorting import check_movable
from .structure import Structure, as_table, check_length, keep, unpooled, view_values
from .summation import Summation

_FEW_COLUMNS = 1024  # up to here, reading in order and writing at each column's end keeps both sides within the cache


class Permutation(Structure):
    layout = "csc"

    def __init__(self, operands: Operands) -> None:
        operands.require_waiting()
        super().__init__(operands)
        family, context, _, (a,), index_dtype = operands
        operands.check_contents()
        card, is_copy = context.stream.card, a.spec.layout == "csc"
        program = ordering.sorted_as(card, a.spec, "csc", "places", index_dtype, is_copy)
        pointers, indices, sources = context.execute(program, *a.addresses)
        self.keep_pattern(context, pointers, indices)
        self.sources = self._route = keep(context, sources)
        self._scatters = not is_copy and self.shape[1] <= _FEW_COLUMNS
        if self._scatters:
            self._route = unpooled(context, sources.spec)
            context.run(permute.inverse(card, sources.spec), sources.address, self._route.address)
        (is_canonical,) = self._transposed(context).check_contents()
        self.order = Order.CANONICAL if is_canonical else Order.UNKNOWN if is_copy else Order.SORTED
        if not (is_canonical or family.allows_duplicates):
            _ = self.without_duplicates  # now, so that `matrix` need not wait

    def _transposed(self, context: Context) -> Operands:
        """The result's arrays, as the CSR operand that they also are."""
        pattern = pattern_from("csr", self.shape[::-1], self.pointers, self.indices)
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
        program = _moving(*call, None)
        if out is None:
            return context.deliver(context.execute(program, source.address, route.address)[0])
        target = context.destination(out, packed_spec(source.shape, source.dtype), {"values": values})
        context.run(_moving(*call, target.spec), source.address, route.address, target.address)
        return context.deliver_to(out, target)

    apply_untraced = untraced(apply)


@cached
def _moving(card: Card, values: Spec, route: Spec, scatters: bool, out: Spec | None) -> Program:
    """It writes `out`, or else a new array."""
    check_length("values", values, route.shape[0], "a")
    check_movable("values", values.dtype)
    p, out = Program(card), out or packed_spec(values.shape, values.dtype)
    source, order, result = p.input(as_table("values", values)), p.input(route), p.output(out)
    permute.move_values(p, source, order, result.viewed_as(as_table("out", out)), scatters)
    return p
