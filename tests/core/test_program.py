"""The mechanism that launches every kernel."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from acl_cupy._core.device import DeviceError, cache
from acl_cupy._core.device.declarations import Double
from acl_cupy._core.device.tickets import TICKET_BYTES
from acl_cupy._core.program import WORKSPACE_ALIGNMENT, Program
from tests.core.device.test_primitives import UNPACK, ProbePart, ProbeTuning, ProbeWhole
from tests.memory import junk


def unpacking(card):
    """It takes a number, a part and an output, and goes through its workspace."""
    p = Program(card)
    real, part, out = p.value(Double), p.value(ProbePart), p.input()
    p.scratch(1)
    between = p.scratch(48)
    p.launch(UNPACK.variant(ProbeTuning()), 1, whole=ProbeWhole(1, (ProbePart(2, 3), part), real, between))
    p.copy(out + 8, between, 48)
    p.fill(out, 0, 8)
    return p


def run(p, stream, number):
    out, workspace = junk(stream, 7, "f8"), junk(stream, p.workspace_bytes, "u1")
    p.run(stream, number / 2, ProbePart(-number, number), out.address, workspace.address)
    return out.get().tolist()


def test_queued_runs_each_keep_their_own_arguments(stream):
    p = unpacking(stream.card)
    outs, workspace = junk(stream, (3, 7), "f8"), junk(stream, p.workspace_bytes, "u1")
    for number in range(3):
        p.run(stream, number / 2, ProbePart(-number, number), outs.address + 56 * number, workspace.address)
    assert outs.get().tolist() == [[0, 1, 2, 3, -number, number, number / 2] for number in range(3)]


def test_a_run_in_the_middle_of_another_does_not_disturb_it(stream, device, monkeypatch):
    """As another thread's would, or a signal handler's."""
    p, other, inner, launch = unpacking(stream.card), device.create_stream(stream.ordinal), [], stream.launch
    run(p, stream, 1)
    monkeypatch.setattr(stream, "launch", lambda bound: (inner.append(run(p, other, 6)), launch(bound)))
    assert run(p, stream, 4) == [0, 1, 2, 3, -4, 4, 2]
    assert inner == [[0, 1, 2, 3, -6, 6, 3]]


def test_threads_share_a_program(device):
    p, streams = unpacking(device.cards[0]), [device.create_stream(0) for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda number: run(p, streams[number], number)[5], range(8))
    assert list(found) == list(range(8))


def test_a_scope_leaves_its_room_to_later_steps_but_not_to_the_tickets(stream):
    p = Program(stream.card)
    kept = p.scratch(1)
    with p.scope():
        p.tickets(3)
        first = p.scratch(2 * WORKSPACE_ALIGNMENT)
    second = p.scratch(1)
    assert (kept.offset, first.offset, second.offset) == (0, WORKSPACE_ALIGNMENT, WORKSPACE_ALIGNMENT)
    assert p.workspace_bytes == 3 * WORKSPACE_ALIGNMENT + 3 * TICKET_BYTES


def test_missing_kernels_are_built_side_by_side(tmp_path, monkeypatch):
    monkeypatch.setenv("ACL_CUPY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    meeting = threading.Barrier(2, timeout=60)

    def request(symbol):
        return (symbol,), lambda: (meeting.wait(), cache.Compiled(b"code", symbol))[1]

    def fail():
        raise DeviceError("it does not compile")

    with cache.fetch(request("a"), request("b")) as entries:
        assert [entry.symbol for entry in entries] == ["a", "b"]
    with pytest.raises(DeviceError, match="does not compile"), cache.fetch((("c",), fail), (("d",), fail)):
        pass
