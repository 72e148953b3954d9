"""Drives the array API's sums with guarded arrays. Each `get` asserts that the guard bytes are intact."""

import numpy as np
import pytest

from acl_cupy._core.interop.host import NumpyContext
from acl_cupy._core.specs import Array, Spec, packed_spec
from acl_cupy._sparse.kernels.csr import INT32, INT64, OffsetTuning, Sparse, SparseSpec, offset_dtype
from tests.cards import card
from tests.memory import DeviceArray, junk
from tests.sparse.patterns import exactly, from_pairs, skewed


def _power_law(rng, size):
    return from_pairs(rng, skewed(rng, 300, size), rng.integers(0, 50_000, size), (300, 50_000))


def _between(rng, size, low, high):
    return from_pairs(rng, rng.integers(0, 3, size), rng.integers(low, high, size), (3, 10**6))


SKEWS = {
    "power law": lambda rng, size: (_power_law(rng, size), _power_law(rng, size)),
    "nearly empty": lambda rng, size: (exactly(rng, 45_000, 9, 40), exactly(rng, 45_000, 9, 70)),
    "lopsided": lambda rng, size: (exactly(rng, 7, 9000, 9), exactly(rng, 7, 9000, 2 * size)),
    "one empty": lambda rng, size: (exactly(rng, 900, 90, 2 * size), exactly(rng, 900, 90, 0)),
    "apart": lambda rng, size: (_between(rng, size, 500_000, 10**6), _between(rng, size, 0, 500_000)),
    "one column": lambda rng, size: (exactly(rng, size, 1, 9000), exactly(rng, size, 1, 12_000)),
}


@pytest.fixture(params=["narrow", "wide"])
def impose(request, stream):
    """Runs a test with either width of offset. Calling it gives the stream another card, with that width."""
    width = OffsetTuning(narrow_entries=-1) if request.param == "wide" else OffsetTuning()

    def impose(multiprocessors=None, *tunings):
        stream.card = card(multiprocessors, width, *tunings)

    impose()
    assert offset_dtype(stream.card, 0) == (INT64 if request.param == "wide" else INT32)
    return impose


class DeviceMatrix:
    def __init__(self, stream, shape, pointers, indices, values=(), types=("i4", "i4"), layout="csr"):
        hosts = np.asarray(pointers).astype(types[0]), np.asarray(indices).astype(types[1]), np.asarray(values)
        self.arrays = [DeviceArray(stream, host) for host in hosts]
        self.addresses = tuple(array.address for array in self.arrays)
        self.spec = SparseSpec(layout, shape, *(packed_spec(host.shape, host.dtype) for host in hosts))

    @classmethod
    def of(cls, stream, matrix, types=("i4", "i4")):
        return cls(stream, matrix.shape, matrix.indptr, matrix.indices, matrix.data, types)


def sparse(matrix):
    """Anything with a spec and three addresses, as an operand."""
    spec = matrix.spec
    return Sparse(spec, *map(Array, matrix.addresses, (spec.first, spec.second, spec.values), [matrix] * 3))


class Guarded(NumpyContext):
    """Its memory holds junk between guard bytes. It calls `allocating` before it makes an output."""

    def __init__(self, stream, allocating=lambda: None):
        self.stream, self.allocating, self.arrays = stream, allocating, []

    def empty(self, spec):
        self.allocating()
        self.arrays.append(array := junk(self.stream, spec.shape, spec.dtype))
        return Array(array.address, spec, array)

    def scratch(self, nbytes):
        self.arrays.append(junk(self.stream, nbytes, "u1"))
        return self.arrays[-1].address

    def fetch(self, arrays):
        for array in self.arrays:
            array.get()
        return [array.owner.get() for array in arrays]


def counted(stream, function, *arguments, between=lambda: None):
    """The arrays of a function's `Counted` on the host, without their room to spare, or None if it refuses."""
    context = Guarded(stream, between)
    result = function(context, *arguments)
    result = None if isinstance(result, int) else result  # the reasons for a refusal
    arrays = context.fetch(result[1:] if result else ())
    return result and (arrays[0], arrays[1][: result.entries], arrays[2][: result.entries])


def spec_of(array):
    return Spec(array.dtype, array.shape, tuple(stride // array.itemsize for stride in array.strides))
