"""An operator as a record of rules, and its arguments as a `NamedTuple` whose annotations give its schema."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Generic, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints

import torch

Arguments = TypeVar("Arguments", bound=tuple[Any, ...])
Gradients = Mapping[str, Any]  # by the arguments' names; one that is absent or None stands for zeros

SymInt = Annotated[int, "SymInt"]  # an integer on which a compiled graph does not specialise
Scalar = Annotated[complex, "Scalar"]  # any of Python's numbers

_SCHEMA_TYPES = {
    torch.Tensor: "Tensor",
    torch.dtype: "ScalarType",
    bool: "bool",
    int: "int",
    float: "float",
    str: "str",
}


class Operator(NamedTuple, Generic[Arguments]):
    """All that PyTorch needs to know of `acl_cupy::<name>`.

    The tensors come first among the `arguments`, and may be optional or lists. What a rule gets for each argument
    (`needs`, `tangents`, `axes`) is a record with the same names, and has a list where the argument is one. A rule that
    is written in PyTorch's operations and registered operators has derivatives of its own. Without a rule, that
    derivative raises.
    """

    name: str
    arguments: type[Arguments]
    compute: Callable[[Arguments], Any]  # on plain tensors; a None among its results may become an empty tensor
    fake: Callable[[Arguments], Any]  # results of the right shapes, which may be symbolic, and types
    results: Any = torch.Tensor  # or a tuple or a list of tensors, as an annotation
    differentiable_results: int | None = None  # how many of the first results have derivatives; by default, all
    # (arguments, results) -> a record of what `backward` needs; by default, the arguments. Autograd keeps its tensors.
    save: Callable[[Arguments, Any], tuple[Any, ...]] | None = None
    backward: Callable[..., Gradients] | None = None  # (saved, needs, *the results' gradients); None stands for zeros
    tangent: Callable[[Arguments, Any], Any] | None = None  # (arguments, tangents) -> the results'; None as above
    # (arguments, axes) -> all samples' results along the first axis; by default, a loop over the samples
    batch: Callable[[Arguments, Any], Any] | None = None
    shard: Callable[[Arguments], Any] | None = None  # in place of the operator when an argument is a DTensor
    without_derivative: Callable[[Arguments], Any] | None = None  # a cheaper `compute`, if nothing differentiates it
    saves_operands: bool = False  # whether to pass the arguments through `savable`; none may then be a list


class Signature(NamedTuple):
    schema: str
    tensors: int  # how many of the first arguments are tensors, or lists of them
    has_lists: bool


def signature_of(operator: Operator[Any]) -> Signature:
    hints = get_type_hints(operator.arguments, include_extras=True)
    types = {name: _schema_type(hint) for name, hint in hints.items()}
    tensors = [each for each in types.values() if each.startswith("Tensor")]
    if tensors != [*types.values()][: len(tensors)]:
        raise TypeError(f"the tensors must come first among the arguments of {operator.name}")
    parameters = ", ".join(f"{each} {name}" for name, each in types.items())
    schema = f"{operator.name}({parameters}) -> {_schema_type(operator.results)}"
    return Signature(schema, len(tensors), any(each.endswith("[]") for each in tensors))


def _schema_type(hint: Any) -> str:
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Annotated:
        _, name = parts
        return name
    if origin is tuple:
        return f"({', '.join(map(_schema_type, parts))})"
    if origin in (list, Sequence):
        return f"{_schema_type(*parts)}[]"
    if origin in (Union, UnionType) and len(parts) == 2 and NoneType in parts:
        return f"{_schema_type(*{*parts} - {NoneType})}?"
    if hint not in _SCHEMA_TYPES:
        raise TypeError(f"an operator's schema has no type for {hint}")
    return _SCHEMA_TYPES[hint]
