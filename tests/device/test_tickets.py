"""The tickets and the workspace that each stream keeps."""

import numpy as np
import pytest

from acl_cupy._device import tickets
from acl_cupy._device.tickets import KEPT_TICKETS, KEPT_WORKSPACE_BYTES, kept_workspace, recycle_slot, zeroed_tickets
from tests.memory import junk


def test_a_stream_clears_its_own_tickets_once(stream):
    first = zeroed_tickets(stream, 0, KEPT_TICKETS)
    stream.fill(kept_workspace(stream, KEPT_WORKSPACE_BYTES), 0xFF, KEPT_WORKSPACE_BYTES)
    assert not stream.read(first, KEPT_TICKETS, "u4").any()
    stream.fill(first, 1, 1)
    assert stream.read(zeroed_tickets(stream, 0), (), "u4") == 1
    recycle_slot(stream)
    assert stream.read(zeroed_tickets(stream, 0), (), "u4") == 0


def test_streams_share_nothing(device):
    streams = [device.create_stream(device.current()) for _ in range(70)]  # more than one slab's worth
    starts = sorted(zeroed_tickets(stream, 0) for stream in streams)
    assert np.diff(starts).min() >= KEPT_TICKETS * tickets.TICKET_BYTES + KEPT_WORKSPACE_BYTES


def test_more_tickets_than_a_stream_keeps_are_the_spare_ones(stream):
    spare = junk(stream, KEPT_TICKETS + 1, "u4")
    assert zeroed_tickets(stream, spare.address, KEPT_TICKETS + 1) == spare.address
    assert not spare.get().any()


@pytest.mark.cuda
def test_a_graph_shares_nothing_with_the_stream_that_captured_it(device):
    cupy = pytest.importorskip("cupy")
    native = cupy.cuda.Stream(non_blocking=True)
    stream = device.stream(device.current(), native.ptr)
    spare, outside = junk(stream, 2, "u4"), kept_workspace(stream, KEPT_WORKSPACE_BYTES)
    native.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
    assert zeroed_tickets(stream, spare.address, 2) == spare.address
    assert kept_workspace(stream, KEPT_WORKSPACE_BYTES) != outside
    native.end_capture().launch(native)
    assert spare.get().tolist() == [0, 0]


@pytest.mark.cuda
def test_the_per_thread_stream_uses_the_spare_tickets(device):
    stream = device.stream(device.current(), pytest.importorskip("cupy").cuda.Stream.ptds.ptr)
    spare = junk(stream, (), "u4")
    assert zeroed_tickets(stream, spare.address) == spare.address
    assert spare.get() == 0
