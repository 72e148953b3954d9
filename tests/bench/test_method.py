import math

import numpy as np
import pytest

from bench.cases import dots, matrices, sparse
from bench.cases.expected import Expected
from bench.cases.operands import csr_tensor, matrix
from bench.method import graphs
from bench.method.buffers import Buffer
from bench.method.machine import MissingError
from bench.method.measuring import Case, Job, measure, measure_all
from bench.results import COPY, OURS, Row


def case(**contenders):
    return Case("sum", "call", 10, 4096, 512, 1e-6, contenders)


def erring_by(error):
    return lambda: Job(lambda: None, lambda _: error)


def raising(error):
    def prepare(*_):
        raise error

    return prepare


def test_only_a_checked_result_gets_a_time_and_the_rest_go_on(machine):
    contenders = {
        OURS: erring_by(1e-3),
        "rough": erring_by(1e-3),
        "other indices": erring_by(math.inf),
        "absent": raising(MissingError("not installed")),
        "broken": lambda: Job(raising(OSError("two\nlines")), lambda _: 0),
    }
    rows = {row.contender: row for row in measure(machine, case(**contenders), "input", samples=3)}
    assert [row.status for row in rows.values()] == ["wrong", "ok", "wrong", "missing", "failed", "ok"]
    assert [row.samples for row in rows.values()] == [0, 3, 0, 0, 0, 3]
    assert [name for name, row in rows.items() if row.is_fault] == [OURS]
    assert (rows["rough"].error, rows["absent"].note, rows["broken"].note) == (
        1e-3,
        "not installed",
        "OSError: two lines",
    )


@pytest.mark.portable
def test_contenders_take_turns_and_the_warm_up_is_not_counted(machine, monkeypatch):
    order, times = [], iter(np.repeat([9, 0.004, 0.001, 0.002, 0.003, 0.1], 3))

    def seconds(run, *_):
        order.append(run())
        return next(times)

    monkeypatch.setattr(machine.clock, "seconds", seconds)
    contenders = {name: lambda name=name: Job(lambda: name, lambda _: 0) for name in "ab"}
    rows = measure(machine, case(**contenders), "input", samples=5)
    machine.stream.synchronize()
    assert order[3:12] == ["a", "b", None, "b", None, "a", None, "a", "b"]
    assert {(row.lower_quartile, row.seconds, row.upper_quartile) for row in rows} == {(0.002, 0.003, 0.004)}
    assert rows[-1].contender == COPY


@pytest.mark.portable
def test_an_input_that_does_not_fit_gets_a_row(machine):
    [row] = measure_all(machine, Row("sum", "", "huge", ""), lambda: machine.require_memory(2**60, 0), samples=3)
    assert (row.status, row.is_fault) == ("missing", False)
    assert "GiB of device memory" in row.note


@pytest.mark.cuda
def test_peak_memory_counts_what_is_held_at_once(machine):
    def run():
        kept = machine.arrays.empty(1024, np.uint8)
        for _ in range(3):
            machine.arrays.empty(4096, np.uint8)
        return kept

    assert machine.peak_bytes(run) == 5120


@pytest.mark.portable
@pytest.mark.parametrize("family", matrices.FAMILIES)
def test_families_are_canonical_seeded_and_near_their_size(family):
    a, again = (matrices.generate.__wrapped__(family, 50_000, seed=1) for _ in range(2))
    a.check_format(full_check=True)
    assert a.has_canonical_format
    assert (a.dtype, a.indices.dtype, a.indptr.dtype) == (np.float32, np.int32, np.int32)
    assert (a != again).nnz == 0
    assert 35_000 < (a.shape[0] if family == "nearly empty" else a.nnz) < 60_000
    longest = [np.diff(form.indptr).max() for form in (a, a.tocsc())]
    skewed = [family in ("power-law rows", "one giant row"), family == "power-law columns"]
    assert [length > 1000 for length in longest] == skewed


@pytest.mark.portable
def test_the_mesh_is_the_27_point_stencil():
    line = np.eye(4) + np.eye(4, k=1) + np.eye(4, k=-1)
    assert np.array_equal(matrices.generate("mesh", 1000, seed=1).toarray() > 0, np.kron(line, np.kron(line, line)))


@pytest.mark.portable
def test_fp32_adds_eight_generated_values_exactly():
    values = matrices.values_in_one_to_two(8000, np.random.default_rng(0)).reshape(8, -1)
    assert np.array_equal(values.cumsum(axis=0), values.astype(np.float64).cumsum(axis=0))
    assert np.unique(values).size > 7900


@pytest.mark.parametrize("hold", [matrix, csr_tensor])
@pytest.mark.parametrize(("part", "error"), [(None, 0), ("data", 0.5), ("indices", math.inf), ("indptr", math.inf)])
def test_one_wrong_element_of_a_sparse_result_is_seen(machine, hold, part, error):
    a = matrices.generate("banded", 1000, seed=1)
    result = a.copy()
    if part:
        getattr(result, part)[-2] -= 1
    try:
        held = hold(machine, result)
    except MissingError as missing:
        pytest.skip(str(missing))
    assert Expected(machine, a).error(held) == pytest.approx(error, rel=0.01)


@pytest.mark.cuda
def test_clearing_l2_writes_nothing(machine, monkeypatch):
    machine.clock.seconds(lambda: None, on_host=False, from_idle=False)
    for name in ("fill", "copy"):
        monkeypatch.setattr(type(machine.stream), name, raising(AssertionError(name)))
    assert machine.clock.seconds(lambda: None, on_host=False, from_idle=True) >= 0


@pytest.mark.cuda
def test_a_replay_runs_no_python_and_makes_its_own_result(machine):
    dot, result, calls = dots.Dot(machine, "sdot", 4096), Buffer(machine, 1, "f4"), []
    queue = dot.ours(result, captured=True)
    job = graphs.replayed(machine, Job(lambda: calls.append(queue()), None), result)
    assert np.isnan(result.get())
    calls.clear()
    job.run()
    assert (result.get(), calls) == (pytest.approx(dot.expected), [])


@pytest.mark.cuda
def test_a_sum_is_replayed_whole(machine):
    total = sparse.Sum(machine, *(matrices.generate("banded", 1000, seed) for seed in (1, 2)), 2, -0.5)
    job = total.on_buffers(total.ours, captured=True)
    assert job.error(None) == math.inf
    assert job.error(job.run()) == 0


@pytest.mark.cuda
def test_a_call_that_cannot_be_captured_leaves_the_stream_usable(machine):
    stream = graphs.capturing_stream(machine)
    with pytest.raises(RuntimeError, match="cudaErrorStreamCaptureUnsupported"):
        graphs.replayed(machine, Job(stream.synchronize, None))
    assert not stream.is_capturing()
