"""What the sparse and BLAS handles share: a device, a stream, and perhaps a workspace of the caller's."""

from __future__ import annotations

from typing import Any

from ..device import Event, get_device
from ._calls import Refusal
from ._memory import VOID, is_null
from ._objects import Opaque, object_output
from ._operands import Operands
from ._streams import Queue, default_queue, queue_for
from ._values import SIZE_MAX, Ref, integer, plain

WORKSPACE = VOID[4]


class Handle(Opaque):
    def __init__(self) -> None:
        self.ordinal = get_device().current()
        self.workspace: Any = None  # the caller's pointer, checked again at each use
        self.workspace_bytes = 0
        self._queue = default_queue(self.ordinal)
        self._stream: Any = None  # as the caller gave it, which also keeps another library's stream alive
        self._has_queued = False
        self._earlier_work: Event | None = None  # on the streams that the handle has left
        self._is_behind = False

    @classmethod
    def create(cls, out: Any) -> None:
        target = object_output("out", out)
        cls().store(target)

    def queue(self) -> Queue:
        """The stream for the next call, ordered after all of the handle's earlier work."""
        if not self._queue.is_alive:
            raise Refusal("handle", "have a live stream", "its stream has been destroyed")
        if self._is_behind:
            self._catch_up()
        self._has_queued = True
        return self._queue

    def _catch_up(self) -> None:
        # A graph cannot wait for work outside it. Whoever launches the graph orders it.
        if self._earlier_work and not self._queue.stream.is_capturing():
            self._queue.stream.wait_for(self._earlier_work)
            self._is_behind = False

    def set_stream(self, stream: Any) -> None:
        old, new = self._queue, queue_for("stream", stream, self.ordinal)
        if new is not old:
            if self._has_queued and old.is_alive:
                self._leave(old, new)
            self._queue, self._is_behind = new, self._earlier_work is not None
            self._catch_up()
        self._stream = None if is_null(stream) else plain(stream)

    def _leave(self, old: Queue, new: Queue) -> None:
        if not old.stream.is_capturing():
            self._catch_up()
            self._earlier_work = self._earlier_work or get_device().create_event(self.ordinal)
            old.stream.record(self._earlier_work)
            self._has_queued = False
        elif new.stream.is_capturing():  # two branches of one graph
            edge = get_device().create_event(self.ordinal)
            old.stream.record(edge)
            new.stream.wait_for(edge)

    def get_stream(self, out: Any) -> None:
        target = object_output("out", out)
        if type(target) is Ref:
            target.value = self._stream
        elif self._stream is None:
            target.value = 0
        elif self._queue.is_alive and self._queue.is_created:
            self._queue.store(target)
        else:
            raise Refusal("out", "be an acl.Ref unless the stream is a live one from aclrtCreateStream", "is not")

    def set_workspace(self, workspace: Any, size: Any) -> None:
        size = integer("size", size, 0, SIZE_MAX)
        Operands(self.ordinal).writes("workspace", workspace, size, WORKSPACE, nullable=not size)
        self.workspace, self.workspace_bytes = None if is_null(workspace) else plain(workspace), size

    def use_workspace(self, operands: Operands, nbytes: int) -> int:
        """The address of the caller's workspace, of which the call writes `nbytes`."""
        return operands.writes("the handle's workspace", self.workspace, nbytes, WORKSPACE)
