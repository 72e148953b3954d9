"""One sparse call's memory, and the checks whose answers it has yet to read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..._interop import Context, context_for
from ..._ops.plan import Array, packed_spec
from ..._ops.sparse import contents, permute
from .containers import Container

INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)
_REPORT_WORDS = 32  # a total, and the positions of every check that two operands can need


class Call:
    """Kernels report into one small block, so that a single wait brings back a count and every check's answer."""

    def __init__(self, container: Container) -> None:
        self.context: Context = context_for(*container.values)
        self.stream = self.context.stream
        # Host data is waited for in any case.
        self.is_strict = self.context.on_host or contents.checks_apply(self.stream)
        self._workspace, self._workspace_bytes = 0, 0
        self._report = 0
        self._readers: list[tuple[int, int, Callable[..., None]]] = []
        self._reported_words = 1

    def indices(self, count: int) -> int:
        return self.context.scratch(4 * count)

    def workspace(self, nbytes: int) -> int:
        """Memory that the next request may hand out again."""
        if nbytes > self._workspace_bytes:
            self._workspace, self._workspace_bytes = self.context.scratch(nbytes), nbytes
        return self._workspace

    def total_address(self) -> int:
        self._report = self._report or self.indices(_REPORT_WORDS)
        return self._report

    def expect(self, words: int, reader: Callable[..., None]) -> int:
        """The address of cleared positions for a check. `settle` passes them to `reader`."""
        if self._reported_words == 1:
            contents.clear(self.stream, self.total_address() + 4, 4 * (_REPORT_WORDS - 1))
        start, self._reported_words = self._reported_words, self._reported_words + words
        assert self._reported_words <= _REPORT_WORDS
        self._readers.append((start, start + words, reader))
        return self._report + 4 * start

    def require_waiting(self) -> None:
        if self.stream.is_capturing():
            raise ValueError(
                "this call waits for the device, which a capturing stream cannot do: "
                "make a plan before the capture, and apply that"
            )

    def settle(self, *, total: bool = False) -> int:
        """Waits, and runs the readers in the order in which they were queued. Gives the total, if asked for."""
        if not (total or self._readers):
            return 0
        first = 0 if total else 1
        words = self.stream.read(self._report + 4 * first, self._reported_words - first, np.uint32)
        readers, self._readers = self._readers, []
        for start, end, reader in readers:
            reader(*words[start - first : end - first].tolist())
        return int(words[:1].view(INT32)[0]) if total else 0

    def deliver_indices(self, indices: Array, wide: bool) -> Any:
        """An int32 array from `context.empty`, as the caller's kind and width."""
        return self.context.deliver(
            copy_indices(self.context, indices.address, indices.shape[0], wide) if wide else indices
        )


def copy_indices(context: Context, address: int, count: int, wide: bool) -> Array:
    copy = context.empty(packed_spec((count,), INT64 if wide else INT32))
    permute.gather_indices(context.stream, count, address, 0, copy.address, wide=wide)
    return copy
