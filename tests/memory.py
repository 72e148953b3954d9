"""Device arrays for tests of the operators, the same on either device."""

import numpy as np
import pytest

from acl_cupy._core.program import Program

GUARD = np.full(64, 0xA5, np.uint8)


class DeviceArray:
    """A copy of `host` on the device, `misalign` bytes past an aligned address.

    An input ends where its allocation does, so that a sanitizer sees a read past it. Guard bytes follow an output.
    """

    def __init__(self, stream, host, misalign=0, guarded=False):
        host = np.asarray(host)
        self.stream, self.shape, self.dtype, self.nbytes = stream, host.shape, host.dtype, host.nbytes
        self._guard = GUARD if guarded else GUARD[:0]
        self._buffer = stream.temporary(misalign + host.nbytes + self._guard.size)
        self.address = self._buffer.address + misalign
        stream.write(self.address, np.concatenate([np.frombuffer(host.tobytes(), np.uint8), self._guard]))

    def get(self):
        raw = self.stream.read(self.address, self.nbytes + self._guard.size, np.uint8)
        assert np.array_equal(raw[self.nbytes :], self._guard), "a kernel wrote past the end of the array"
        return raw[: self.nbytes].view(self.dtype).reshape(self.shape)


def junk(stream, shape, dtype, misalign=0):
    """An output or a workspace, filled with bytes that no result relies on."""
    host = np.full(int(np.prod(shape)) * np.dtype(dtype).itemsize, 0xC7, np.uint8).view(dtype).reshape(shape)
    return DeviceArray(stream, host, misalign, guarded=True)


def launch_now(stream, kernel, blocks, /, **parameters):
    """One kernel by itself, on known addresses."""
    p = Program(stream.card)
    p.launch(kernel, blocks, **parameters)
    p.run(stream, 0)


def require_free_memory(nbytes):
    """Skips a test that the card has no room for. What earlier tests left in CuPy's pool is room."""
    cupy = pytest.importorskip("cupy")
    cupy.get_default_memory_pool().free_all_blocks()
    if cupy.cuda.runtime.memGetInfo()[0] < nbytes:
        pytest.skip(f"needs {nbytes / 2**30:.0f} GiB of free device memory")


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.tobytes() != expected.tobytes():
        np.testing.assert_array_equal(actual, expected)
        raise AssertionError("the values are equal, but their bits differ")
