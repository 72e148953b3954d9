"""What C knows as opaque pointers: streams, events, handles, descriptors, tensors and executors."""

from __future__ import annotations

import ctypes
import itertools
from enum import Enum
from typing import Any, ClassVar, Self

from ._calls import NullRefusal, Refusal, describe
from ._scalars import output
from ._values import Ref, plain

# A ctypes variable can hold only a number, so an object that was put in one stays here until it is destroyed.
# The numbers are never reused, and lie above every address.
numbered: dict[int, Opaque] = {}
_FIRST_NUMBER = 0x7AC1 << 48
_numbers = itertools.count(_FIRST_NUMBER)


class Opaque:
    description: ClassVar[str]
    refused_with: ClassVar[Enum | None] = None  # where that is not the family's usual status
    ending: ClassVar[str] = "has been destroyed"
    is_alive = True
    _number = 0

    def __repr__(self) -> str:
        return f"<{self.description}{'' if self.is_alive else f' that {self.ending}'}>"

    @classmethod
    def check(cls, name: str, value: Any) -> Self:
        """The live object of this class that the argument stands for."""
        if type(value) is cls and value.is_alive:
            return value
        found = plain(value)
        if found is None or (type(found) is int and found == 0):
            raise NullRefusal(name, cls.refused_with)
        is_number = type(found) is int and found >> 48 == _FIRST_NUMBER >> 48
        if is_number:
            found = numbered.get(found)
        if type(found) is cls and found.is_alive:
            return found
        arrived = cls.ending if found is None or type(found) is cls else f"is {describe(found)}"
        raise Refusal(name, f"be {cls.description}", arrived, cls.refused_with)

    def store(self, target: Any) -> None:
        """Writes this object to what `object_output` returned."""
        if type(target) is Ref:
            target.value = self
            return
        if not self._number:
            self._number = next(_numbers)
            numbered[self._number] = self
        target.value = self._number

    def destroy(self) -> None:
        """Lets go of everything that the object holds, even if the caller keeps the object."""
        numbered.pop(self._number, None)
        self.__dict__ = {"is_alive": False}


def object_output(name: str, value: Any) -> Any:
    return output(name, value, ctypes.c_size_t)
