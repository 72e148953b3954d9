"""A compressed sparse pattern in device memory."""

from typing import NamedTuple

CSR = "{PPii}"  # as a kernel parameter


class Csr(NamedTuple):
    """`struct Csr` of csr.cuh. Both arrays hold int32. A CSC matrix is the `Csr` of its transpose."""

    pointers: int
    indices: int
    entries: int
    base: int = 0
