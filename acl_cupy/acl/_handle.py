"""What the sparse and BLAS handles share: a device, a stream, and perhaps a workspace of the caller's."""

from __future__ import annotations

from typing import Any

from .._core.device import get_device
from ._calls import Refusal
from ._memory import VOID, is_null
from ._objects import Opaque, object_output
from ._operands import Pointers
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
        self._last: tuple[Queue, Any] | None = None  # those two, for its latest work outside a capture

    @classmethod
    def create(cls, out: Any) -> None:
        target = object_output("out", out)
        cls().store(target)

    def queue(self) -> Queue:
        """The stream for the next call, ordered after all of the handle's earlier work."""
        if not self._queue.is_alive:
            raise Refusal("handle", "have a live stream", "its stream has been destroyed")
        if self._last is None or self._last[0] is not self._queue:
            self._follow_earlier_work()
        return self._queue

    def _follow_earlier_work(self) -> None:
        # A graph cannot wait for work outside it, nor the other way round. Whoever launches the graph orders it.
        if self._queue.stream.is_capturing():
            return
        if self._last and self._last[0].is_alive and not self._last[0].stream.is_capturing():
            self._queue.follow(self._last[0])
        self._last = self._queue, self._stream

    def set_stream(self, stream: Any) -> None:
        old, new = self._queue, queue_for("stream", stream, self.ordinal)
        if new is not old and old.is_alive and old.stream.is_capturing() and new.stream.is_capturing():
            new.follow(old)  # two branches of one graph
        self._queue, self._stream = new, None if is_null(stream) else plain(stream)
        if self._last and self._last[0] is not new:  # now, since the next call may be inside a capture
            self._follow_earlier_work()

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
        Pointers(self.ordinal).writes("workspace", workspace, size, WORKSPACE, nullable=not size)
        self.workspace, self.workspace_bytes = None if is_null(workspace) else plain(workspace), size

    def use_workspace(self, operands: Pointers, nbytes: int) -> int:
        """The address of the caller's workspace, of which the call writes `nbytes`."""
        return operands.writes("the handle's workspace", self.workspace, nbytes, WORKSPACE)
