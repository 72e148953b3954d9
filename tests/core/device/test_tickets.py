"""The tickets and the workspace that each stream keeps."""

import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import acl_cupy
from acl_cupy import acl
from acl_cupy._core.device import tickets
from acl_cupy._core.device.tickets import (
    KEPT_TICKETS,
    KEPT_WORKSPACE_BYTES,
    kept_workspace,
    recycle_slot,
    zeroed_tickets,
)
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
    stream = device.stream(device.current(), native.ptr, lambda _: native)
    spare, outside = junk(stream, 2, "u4"), kept_workspace(stream, KEPT_WORKSPACE_BYTES)
    native.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
    assert zeroed_tickets(stream, spare.address, 2) == spare.address
    assert kept_workspace(stream, KEPT_WORKSPACE_BYTES) != outside
    assert np.diff(sorted(kept_workspace(stream, 4240) for _ in range(500))).min() >= 4240
    native.end_capture().launch(native)
    assert spare.get().tolist() == [0, 0]


@pytest.mark.cuda
def test_a_stream_whose_handle_may_pass_to_another_keeps_nothing(device):
    cupy = pytest.importorskip("cupy")
    origin = cupy.cuda.Stream()
    closable = SimpleNamespace(__cuda_stream__=origin.__cuda_stream__)
    for native in (cupy.cuda.Stream.ptds, cupy.cuda.Stream.from_external(closable)):
        stream = device.stream(device.current(), native.ptr, lambda _, native=native: native)
        spare = junk(stream, (), "u4")
        assert zeroed_tickets(stream, spare.address) == spare.address
        assert spare.get() == 0
        assert kept_workspace(stream, 8) is None
    x, result = cupy.ones(80_000, "f4"), cupy.zeros(2, "f4")
    assert acl.aclblasCdotc(x, x, result, 40_000, closable) == 0
    assert result.get().tolist() == [80_000, 0]


@pytest.mark.cuda
def test_a_stream_is_not_destroyed_until_it_is_idle_and_then_keeps_no_memory(device):
    cupy = pytest.importorskip("cupy")
    x, slabs = cupy.ones(20_000, "f4"), []

    def dot_on_a_new_stream():
        with cupy.cuda.Stream(non_blocking=True) as native:
            return acl_cupy.dot(x, x), weakref.ref(native)

    device.synchronize(device.current())
    total, first = dot_on_a_new_stream()
    assert first() is not None  # so the driver cannot give its handle to the next
    for _ in range(200):
        device.synchronize(device.current())
        dot_on_a_new_stream()
        slabs.append(len(tickets._slabs))
    assert (total.get(), first(), slabs[-1]) == (20_000, None, slabs[0])
