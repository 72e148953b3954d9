"""A program is a list of launches. It is built once for each set of specs, and a call only fills in the addresses.

    @cached
    def transpose(card: Card, a: Spec) -> Program:
        p = Program(card)
        source, result, counts = p.input(a), p.output(...), p.scratch(...)
        p.launch(COUNT, blocks, source=source, counts=counts)
        p.launch(SCATTER, blocks, source=source, counts=counts, out=result)
        return p

Every check that the specs allow, and every choice of route, is thus made on a cache miss alone. A part that several
programs share is a function that takes `p`. A program never allocates and never waits.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, overload

from .device import Card, Stream, Variant
from .device.declarations import WORD_BYTES, Argument, Holes, Pointer, layout_of
from .device.protocol import Launch
from .device.tickets import TICKET_BYTES, zeroed_tickets
from .specs import Spec, new_record

WORKSPACE_ALIGNMENT = 128
_TICKETS, _WORKSPACE = -2, -1  # their numbers among a call's arguments


class Fill(NamedTuple):
    word: int  # of the block, which holds the address
    byte: int
    nbytes: int

    def bind(self, words: memoryview) -> Callable[[Stream], None]:
        return lambda stream: stream.fill(words[self.word], self.byte, self.nbytes)


class Copy(NamedTuple):
    word: int  # of the block, which holds the destination. The source follows
    nbytes: int

    def bind(self, words: memoryview) -> Callable[[Stream], None]:
        return lambda stream: stream.copy(words[self.word], words[self.word + 1], self.nbytes)


class Program:
    """Its arguments are declared in the order that `run` takes them: inputs and values first, and then outputs."""

    __slots__ = (
        "_arguments", "_given", "_holes", "_idle_blocks", "_parameters", "_scratch_bytes", "_scratch_end", "_tickets",
        "card", "outputs", "steps", "workspace_bytes",
    )  # fmt: skip

    def __init__(self, card: Card) -> None:
        self.card = card
        self.outputs: tuple[Spec | None, ...] = ()
        self.steps: list[Launch | Fill | Copy] = []
        self.workspace_bytes = 0
        self._arguments = self._scratch_end = self._scratch_bytes = self._tickets = 0
        self._given: tuple[Any, ...] = ()
        self._parameters = bytearray()  # of all steps, with a hole where each argument goes
        self._holes = new_record(Holes, ([], []))
        # By device. A call takes a block out, so no other thread has it, and one that an interrupt loses is made anew.
        self._idle_blocks: defaultdict[int, list[_Block]] = defaultdict(list)

    @overload
    def input(self, spec: Spec = ...) -> Argument: ...
    @overload
    def input(self, spec: Spec | None) -> Argument | None: ...
    def input(self, spec: Any = ()) -> Argument | None:
        """The next argument: an address that the caller has. A spec of None stands for an absent array."""
        self._arguments += 1
        return None if spec is None else Argument(self._arguments - 1, 0, spec)

    def value(self, kind: Any) -> Argument:
        """The next argument: a number, or a struct of numbers, that changes from call to call."""
        self._arguments += 1
        layout = layout_of(kind)
        return Argument(self._arguments - 1, 0, (), None if layout.code == "q" else layout)

    @overload
    def output(self, spec: Spec) -> Argument: ...
    @overload
    def output(self, spec: Spec | None) -> Argument | None: ...
    def output(self, spec: Spec | None) -> Argument | None:
        """The next argument: an array that the caller allocates, or None if it is not wanted."""
        self.outputs += (spec,)
        return self.input(spec)

    def scratch(self, nbytes: int, spec: Any = ()) -> Argument:
        """A part of the workspace, which holds junk. Its offset is a multiple of WORKSPACE_ALIGNMENT."""
        start = self._scratch_end
        self._scratch_end += nbytes + -nbytes % WORKSPACE_ALIGNMENT
        if self._scratch_end > self._scratch_bytes:
            self.workspace_bytes += self._scratch_end - self._scratch_bytes
            self._scratch_bytes = self._scratch_end
        return Argument(_WORKSPACE, start, spec)

    def temporary(self, spec: Spec) -> Argument:
        """A packed array in the workspace."""
        return self.scratch(spec.nbytes, spec)

    def scope(self) -> _Scope:
        """In a `with`: the scratch that is taken inside it leaves its room to later steps."""
        return _Scope(self)

    def tickets(self, count: int = 1) -> Argument:
        """Words that are zero, for a launch that leaves them so. Room for spare ones ends the workspace."""
        self._tickets = max(self._tickets, count)
        self.workspace_bytes = self._scratch_bytes + self._tickets * TICKET_BYTES
        return Argument(_TICKETS, 0)

    def launch(self, kernel: Variant, blocks: int, /, **parameters: Any) -> None:
        """Adds nothing for 0 blocks. A struct is its named tuple or its `pack`, and a null pointer is None or 0."""
        if blocks:
            start = len(self._parameters)
            self._parameters += bytes(kernel.signature.size)
            kernel.signature.write(self._parameters, start, kernel.in_order(parameters), self._holes)
            self.steps.append(new_record(Launch, (kernel, blocks, start)))

    def fill(self, address: Pointer, byte: int, nbytes: int) -> None:
        if nbytes:
            self.steps.append(Fill(self._word(address), byte, nbytes))

    def copy(self, destination: Pointer, source: Pointer, nbytes: int) -> None:
        if nbytes:
            self.steps.append(Copy(self._word(destination), nbytes))
            self._word(source)

    def _word(self, address: Pointer) -> int:
        start = len(self._parameters)
        if isinstance(address, Argument):
            self._holes.words.append((start // WORD_BYTES, address.number, address.offset))
        self._parameters += (address if isinstance(address, int) else 0).to_bytes(WORD_BYTES, "little")
        return start // WORD_BYTES

    def given(self, *values: Any) -> Program:
        """The finished program with its first arguments fixed. So sizes that take the same launches share one."""
        fixed = object.__new__(Program)
        for name in Program.__slots__:
            setattr(fixed, name, getattr(self, name))
        fixed._given = values
        return fixed

    @property
    def kernels(self) -> list[Variant]:
        return [step.kernel for step in self.steps if type(step) is Launch]

    def run(self, stream: Stream, *arguments: Any) -> None:
        """Queues the steps. After the declared arguments comes the workspace, which may be 0 if it has no bytes."""
        idle, arguments = self._idle_blocks[stream.ordinal], self._given + arguments
        try:
            block = idle.pop()
        except IndexError:
            assert len(arguments) == self._arguments + 1
            block = self._new_block(stream)
        (words, steps), (word_holes, value_holes) = block, self._holes
        if self._tickets:
            workspace = arguments[_WORKSPACE]
            arguments += zeroed_tickets(stream, workspace + self._scratch_bytes, self._tickets), workspace
        for word, number, offset in word_holes:
            words[word] = arguments[number] + offset
        for pack_into, is_struct, start, number in value_holes:
            if is_struct:
                pack_into(words, start, *arguments[number])
            else:
                pack_into(words, start, arguments[number])
        for step in steps:
            if type(step) is tuple:
                stream.launch(step)
            else:
                step(stream)
        idle.append(block)  # each launch has copied its parameters

    def _new_block(self, stream: Stream) -> _Block:
        parameters = memoryview(self._parameters.copy())
        words, launches = parameters.cast("q"), [step for step in self.steps if type(step) is Launch]
        bound: list[Any] = stream.device.bind(launches, parameters, stream.ordinal) if launches else []
        if len(launches) < len(self.steps):
            in_order = iter(bound)
            bound = [next(in_order) if isinstance(step, Launch) else step.bind(words) for step in self.steps]
        return words, bound


class _Scope:
    __slots__ = ("_outside", "_program")

    def __init__(self, program: Program) -> None:
        self._program, self._outside = program, program._scratch_end

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._program._scratch_end = self._outside


_Block = tuple[memoryview, list[Any]]  # a copy of the parameters as words, and the steps bound to that copy
