"""Names a fault in an array's contents, for ACL_CUPY_CHECK=1 and for a count that refused. It waits."""

from __future__ import annotations

from .._core.device import Stream
from .._sparse.kernels import contents
from .._sparse.kernels.csr import Csr
from ._calls import Refusal


def check_pattern(stream: Stream, m: int, n: int, pattern: Csr, names: tuple[str, str], *, rising: bool) -> None:
    """`names` are those of the row pointers and of the columns."""
    scratch = stream.temporary(contents.SCRATCH_BYTES)
    if fault := contents.find_fault(stream, m, n, pattern, scratch.address, rising=rising):
        name = names[fault.array == "indices"]
        raise Refusal(name, "describe a valid matrix", f"{name}[{fault.position}] {fault.rule}")
