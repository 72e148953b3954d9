"""CUDA graphs, captured in the strictest mode, where a wait or an allocation spoils the capture."""

import contextlib
import weakref

import numpy as np
import pytest

from acl_cupy import acl
from acl_cupy._sparse.kernels.transposition import TransposeTuning
from tests.cards import card
from tests.sparse.patterns import unsorted

from .operators import M, Sum, Transpose, every_operator, move, random_csr
from .session import ok, peek, refused

pytestmark = pytest.mark.cuda


@contextlib.contextmanager
def capturing(cupy, stream, graphs):
    stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
    try:
        yield
    finally:
        graphs.append(stream.end_capture())


@pytest.mark.parametrize("when_moved", ["before", "during", "never"])
def test_every_operator_replays_on_new_data(session, cupy, monkeypatch, when_moved):
    total, by_default, atomic, dot, kl = operators = [operator.run() for operator in every_operator(session)]
    monkeypatch.setenv("ACL_CUPY_CHECK", "1")  # it would wait, so a capture goes without it
    stream = cupy.cuda.Stream.from_external(session.stream) if when_moved == "never" else cupy.cuda.Stream()
    for operator in operators if when_moved == "before" else []:
        move(operator, stream)
    with capturing(cupy, stream, graphs := []):
        for operator in operators:
            if when_moved == "during":
                move(operator, stream)
            operator.run()
    ok(acl.aclrtSynchronizeDevice())

    for seed in (1, 2):
        a, b = random_csr(40, 1500, 6000, seed), random_csr(40, 1500, 5000, seed + 100)
        total.load(a, b, seed, -seed)
        by_default.load(a)
        atomic.load(b)
        dot.load(seed)
        kl.load(seed)
        graphs[0].launch(cupy.cuda.Stream(non_blocking=True))
        for operator in operators:
            operator.verify()


def test_a_captured_transpose_chooses_its_route_at_each_replay(session, cupy, device):
    rng, shape, even = np.random.default_rng(0), (3000, 3000), np.arange(18_000) // 6
    uneven = np.concatenate([np.arange(9000) // 9, 1000 + np.arange(9000) * 2 // 9])
    # A pattern, and what the workspace then starts with: whether one pass refused, and whether it halved its buckets.
    replays = [(even, even, [0, 0]), (even, even % 9, [1, 0]), (uneven, uneven, [0, 1]), (even, even[::-1], [0, 0])]
    with device.tuned_as(card(None, TransposeTuning(one_launch_entries=0, tiled_entries=0, one_pass_entries=0))):
        transpose, stream = Transpose(session, unsorted(rng, even, even, shape)).run(), cupy.cuda.Stream()
        move(transpose, stream)
        with capturing(cupy, stream, graphs := []):
            transpose.run()
    ok(acl.aclrtSynchronizeDevice())
    for rows, columns, verdict in replays:
        transpose.load(unsorted(rng, rows, columns, shape))
        graphs[0].launch(stream)
        transpose.verify()
        assert peek(transpose.buffer, 2, "u4").tolist() == verdict


def test_a_handle_moves_between_the_branches_of_a_graph_and_out_again(session, cupy):
    total, main, branch = Sum(session, M, M, on_device=True).run(), cupy.cuda.Stream(), cupy.cuda.Stream()
    with capturing(cupy, main, graphs := []):
        branch.wait_event(main.record())
        move(total, main)
        ok(total.count())
        move(total, branch)
        ok(total.fill())
        main.wait_event(branch.record())
        move(total, session.stream)
    ok(acl.aclrtSynchronizeDevice())
    total.load(M, M, 1, 2)
    graphs[0].launch(main)
    main.synchronize()
    assert peek(total.C[0], 3, "f4").tolist() == [3, 6, 9]
    total.run().verify()


def test_a_handle_leaves_the_default_stream_during_a_capture(session, cupy):
    """Any use of the default stream would spoil the capture of a blocking one, so the handle catches up afterwards."""
    total, stream = Sum(session, M, M, on_device=True).run(), cupy.cuda.Stream(non_blocking=False)
    move(total, None)
    total.run()
    with capturing(cupy, stream, []):
        move(total, stream)
        total.run()
    move(total, session.stream)
    total.run().verify()


def test_host_mode_is_refused_without_spoiling_the_capture(session, cupy):
    total, stream = Sum(session, M, M).run(), cupy.cuda.Stream()
    move(total, stream)
    with capturing(cupy, stream, graphs := []):
        refused(total.count(), acl.ACL_SPARSE_STATUS_INVALID_VALUE, "DEVICE pointer mode")
        ok(total.fill())
    ok(acl.aclrtMemset(total.C[0], 12, 0, 12))
    graphs[0].launch(stream)
    total.verify()


def test_a_graph_outlives_its_handle(session, cupy):
    stream, a = cupy.cuda.Stream(), random_csr(40, 1500, 40_000, 1)
    transpose = Transpose(session, a)
    transpose.buffer = None  # so the handle's own workspace serves
    move(transpose.run(), stream)
    with capturing(cupy, stream, graphs := []):
        transpose.run()
    lease = weakref.ref(transpose.handle.own_workspace.owner)
    del transpose.handle.own_workspace
    assert lease() is not None
    graphs[0].launch(stream)
    transpose.verify()
