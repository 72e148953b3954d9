import ast
import dataclasses
import importlib
from dataclasses import dataclass

import pytest

from acl_cupy._core import tuning
from acl_cupy._core.tuning import Tuning, estimated
from bench import __main__ as command
from bench import sweep
from bench.cases import suite
from bench.cases.suite import Workload
from bench.method.measuring import Case, Job
from bench.results import OURS


@dataclass(frozen=True)
class MadeUpTuning(Tuning):
    steps: int = estimated(1, sweep=(1, 2, 3))
    blocks: int = estimated(1, sweep=(1, 2))
    fixed: int = estimated(7)


@pytest.fixture
def swept(machine, monkeypatch):
    """Sweeps an operator whose time is given for each (steps, blocks), on each of several inputs."""

    def run(*inputs, wrong=()):
        def workload(times):
            def choice():
                return dataclasses.astuple(MadeUpTuning.on(machine.stream.card))[:2]

            job = Job(lambda: times.get(choice(), 1) / 1000, lambda _: float(choice() in wrong))
            return Workload("sum", "input", None, lambda: iter([Case("sum", "call", 1, 1, 1, 0, {OURS: lambda: job})]))

        monkeypatch.setattr(machine.clock, "seconds", lambda run, *_: run())
        (done := sweep.Sweep(machine, samples=3)).run(list(map(workload, inputs)), iter)
        return done

    return run


def winner(done):
    (records,) = done.winners().values()
    return tuple(records["MadeUpTuning"].values())


@pytest.mark.portable
@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ([{(2, 1): 0.9, (3, 1): 0.8}], (3, 1)),
        ([{(2, 1): 0.99}], (1, 1)),  # within the noise
        ([{(2, 1): 0.9}, {(2, 1): 1.5}], (1, 1)),  # it loses more elsewhere
        ([{(2, 1): 0.9}, {}, {}, {}], (2, 1)),  # inputs that it does not touch do not outvote it
        ([{(2, 1): 0.9, (1, 2): 0.8, (2, 2): 0.7}], (2, 2)),
        ([{(2, 1): 0.9, (1, 2): 0.8, (2, 2): 1.2}], (1, 2)),  # two gains that do not add up
    ],
)
def test_the_winner_is_a_record_that_was_timed_whole(swept, inputs, expected):
    done = swept(*inputs)
    assert (winner(done), done.faults, done.is_complete) == (expected, [], True)


@pytest.mark.portable
def test_a_wrong_candidate_is_reported_and_cannot_win(swept):
    done = swept({(2, 1): 0.9, (3, 1): 0.1}, wrong=[(3, 1)])
    assert winner(done) == (2, 1)
    assert [fault.partition(" on ")[0] for fault in done.faults] == [str(MadeUpTuning(steps=3))]


@pytest.mark.portable
def test_it_stops_when_its_time_is_up(swept, monkeypatch):
    assert sweep.SECONDS <= 540
    monkeypatch.setattr(sweep, "SECONDS", -1)
    done = swept({(2, 1): 0.5})
    assert not done.trials
    assert "stopped before its last input" in done.table("").text()


@pytest.mark.portable
def test_the_printed_winners_can_be_the_tuning_table(swept, machine, monkeypatch):
    source = swept({(3, 1): 0.5}).source(is_measurement=True)
    monkeypatch.setattr(tuning, "MEASURED", ast.literal_eval(source.removeprefix("MEASURED = ")))
    assert MadeUpTuning.on(dataclasses.replace(machine.stream.card)) == MadeUpTuning(steps=3)  # no record is cached
    assert MadeUpTuning.basis(machine.stream.card) == {"steps": "measured", "blocks": "measured", "fixed": "estimated"}


@pytest.mark.cuda
def test_a_result_that_nothing_wrote_is_not_the_last_ones(machine):
    machine.arrays.zeros(100)
    with machine.spoiling_new_memory():
        assert (machine.arrays.empty(100, "i8").get() == -1).all()


@pytest.mark.portable
def test_every_record_with_choices_is_read_by_some_input(machine):
    pytest.importorskip("torch")
    importlib.import_module("tests.declared")
    kinds = (kind for kind in Tuning.__subclasses__() if kind.__module__.startswith("acl_cupy."))
    unread = set(filter(sweep.swept_fields, kinds))
    assert unread
    tiny, small = (suite.workloads(machine, suite.SIZES[size], {}) for size in ("tiny", "small"))
    firsts = {w.operator: w for w in reversed(tiny)}
    # An edge list's order and longest row choose its route, and no tiny one has a long row.
    edge_lists = [w for w in small if w.operator in suite.edges.OPERATORS and w.part == suite.HEADLINE]
    for workload in [*reversed(firsts.values()), *edge_lists]:
        for case in workload.cases() if unread else ():
            if unread and case.is_whole_call:
                unread -= set(sweep.records_read(machine, case))
    assert not unread, "give bench/cases/suite.py an input that uses these"


def test_a_rehearsal_says_that_it_is_no_measurement(tmp_path, capsys):
    assert command.main(["--sweep", "--size", "tiny", "--only", "sdot", "--out", str(tmp_path)]) == 0
    for text in (capsys.readouterr().out, (tmp_path / "sweep.md").read_text()):
        assert "no measurement" in text
        assert '"DotTuning": {"' in text
