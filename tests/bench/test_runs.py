"""Whole runs of `python -m bench`, at the smallest sizes."""

import html
import os
import re
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

import acl_cupy
from acl_cupy import cli
from bench import __main__ as command
from bench.cases import python_time, suite
from bench.method.buffers import Buffer
from bench.results import COPY, OURS, PYTHON_TIME, Results
from bench.text import escaped

MATRIX = "%%MatrixMarket matrix coordinate complex general\n2 3 2\n1 1 inf 0\n2 3 0 0\n"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs as on a machine that has neither matplotlib nor tqdm."""
    for name in ("matplotlib.figure", "tqdm"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setitem(suite.SIZES, "tiny", suite.SIZES["tiny"]._replace(samples=1))

    def bench(*arguments, status=0):
        assert command.main(["--size", "tiny", "--out", str(tmp_path / "out"), *map(str, arguments)]) == status
        return Results.load(tmp_path / "out") if status != 2 else None

    return bench


def cases_of(results, contender):
    return {row.case[:2] for row in results.rows if row.contender == contender and row.status == "ok"}


def test_sparse_operators_and_dots(run, machine, tmp_path, capsys):
    results = run("--only", "csr banded", "--only", "sdot", "--only", "cdotu", "--only", "cdotc")
    names = ["buffers", "call", "plan"] + ["device"] * machine.is_cuda
    levels = {(operator, level) for operator in ("csrgeam2", "csr2csc", "dot") for level in names}
    assert cases_of(results, OURS) == cases_of(results, COPY) == levels - {("dot", "plan")}
    assert cases_of(results, "SciPy") == {("csrgeam2", "call"), ("csr2csc", "call")}
    assert "cuSPARSE" in {row.contender for row in results.rows}
    assert {row.matrix_rows for row in results.rows if row.operator != "dot"} == {64}
    assert results.complete
    assert escaped(results.caption) in (tmp_path / "out" / "results.md").read_text()
    assert "No plots" in capsys.readouterr().out


def test_losses(run, machine, monkeypatch):
    for module in (suite.kl, suite.distillation):
        monkeypatch.setattr(module, "compiled", mock.Mock(side_effect=RuntimeError("too slow for a test")))
    results = run("--only", "fp32")
    forward = {("kl_div", "buffers"), ("kl_div", "call"), ("kl_div per token", "call"), ("from logits", "call")}
    forward |= {("kl_div", "device")} if machine.is_cuda else set()
    assert cases_of(results, OURS) == forward | cases_of(results, "PyTorch")
    if not machine.is_cuda and "torch" in sys.modules:
        assert len(cases_of(results, "PyTorch")) == len(suite.kl.LOSSES) + len(suite.distillation.LOSSES)


def test_assembly_and_many_dots(run):
    results = run("--only", "tocsr", "--only", "plan_add", "--only", "vecdot")
    assert cases_of(results, OURS) == {("tocsr", "call"), ("plan_add", "plan"), ("vecdot", "call")}
    assert cases_of(results, OURS) == cases_of(results, "SciPy") | cases_of(results, "NumPy")
    assert not [row for row in results.rows if row.contender == "PyTorch" and row.status not in ("ok", "missing")]


def test_edge_lists_without_pytorch_geometric(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_geometric.utils", None)
    results = run("--only", "COO", "--only", "unsorted", "--only", "edges")
    ours = {(row.operator, row.input) for row in results.rows if row.is_ours and row.status == "ok"}
    assert ours >= {(each.operator, f"{each.name} 1k") for each in suite.edges.INPUTS}
    assert {row.status for row in results.rows if row.contender == suite.edges.GEOMETRIC} == {"missing"}


def test_python_time_counts_the_launches_and_not_the_waits(machine, monkeypatch):
    """On a clock that only launches and waits advance."""
    dot, now = suite.dots.Dot(machine, "sdot", 64), [0]
    call, stream_type = dot.ours(result := Buffer(machine, 1, "f4")), type(machine.stream)

    def costing(seconds, function):
        def slowly(*arguments, **named):
            now[0] += seconds
            return function(*arguments, **named)

        return slowly

    monkeypatch.setattr(python_time, "_CALLS_PER_SAMPLE", 3)
    monkeypatch.setattr(python_time, "time", SimpleNamespace(thread_time=lambda: now[0]))
    monkeypatch.setattr(stream_type, "launch", costing(1, stream_type.launch))
    monkeypatch.setattr(stream_type, "synchronize", costing(100, stream_type.synchronize))
    assert python_time.host_seconds(machine, lambda: (result.spoil(), call(), machine.stream.synchronize())) == 1
    assert result.get() == pytest.approx(dot.expected)


def test_python_time_covers_both_apis(run, monkeypatch):
    monkeypatch.setattr(python_time, "_CALLS_PER_SAMPLE", 1)
    results = run("--only", PYTHON_TIME)
    assert cases_of(results, OURS) == {(PYTHON_TIME, level) for level in ("buffers", "call", "plan")}
    names = {row.input for row in results.rows if row.is_ours and row.status in ("ok", "missing")}
    assert {"csrgeam2, int64", "csrgeam2, NumPy scalars", "csr2csc, PyTorch", "dot, PyTorch"} <= names


@pytest.mark.portable
def test_a_folder_of_files_of_which_one_is_bad(run, tmp_path):
    (folder := tmp_path / "mine" / "deeper").mkdir(parents=True)
    for name, text in {"good.mtx": MATRIX, "cut.mtx": MATRIX[:-8], "notes.txt": "no matrix"}.items():
        (folder / name).write_text(text)
    results = run(tmp_path / "mine", "--only", "files", status=1)
    assert {(row.plain_case[2], row.status) for row in results.rows if row.is_ours} == {("good.mtx", "ok")}
    assert {row.input for row in results.rows if "declares 2 entries" in row.note} == {"cut.mtx"}


@pytest.mark.portable
def test_file_names_stay_plain_text_in_one_cell(run, tmp_path):
    renderer = pytest.importorskip("markdown_it").MarkdownIt().enable(["table", "strikethrough"])
    names = ["[x](y)", "<b>x", "__init__", "a|b\\|c", "`*~~x~~*`&amp;", "1. # x", "- x"]
    shown = dict(zip(names, names, strict=True)) | {"two\nlines": r"two\nlines", os.fsdecode(b"caf\xe9"): r"caf\xe9"}
    (folder := tmp_path / "mine").mkdir()
    for name in shown:
        (folder / f"{name}.mtx").write_text(MATRIX)
        (folder / f"{name}.npz").write_text("no matrix, so its name is in a note too")
    run(folder, "--only", "files csr2csc", status=1)
    page = renderer.render((tmp_path / "out" / "results.md").read_text(encoding="utf-8"))
    assert set(re.findall(r"<(\w+)", page)) == {
        "h1",
        "h2",
        "p",
        "em",
        "ul",
        "li",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
    }
    cells = set(map(html.unescape, re.findall(r"<td>([^<]*)</td>", page)))
    assert {f"{name}{suffix}" for name in shown.values() for suffix in (".mtx", ".npz")} <= cells


@pytest.mark.portable
@pytest.mark.parametrize("size", ["short", "full"])
def test_every_operator_comes_first_at_ten_million_entries(machine, size):
    listed = suite.workloads(machine, suite.SIZES[size], {})
    assert [w.operator for w in listed[:8]] == [
        "csrgeam2",
        "csr2csc",
        "tocsr",
        "plan_add",
        "add",
        "coalesce",
        "dot",
        "vecdot",
    ]
    headline, others = ([w for w in listed if w.matches(part)] for part in ("headline", "others"))
    assert headline + others == listed
    assert not any("10M" in w.input for w in others)
    assert [w.operator for w in headline[-2:]] == ["kl_div", "from logits + backward"]


@pytest.mark.portable
def test_no_sum_or_transpose_of_gpu_check_waits_for_torch_compile(machine):
    operators = [w.operator for w in suite.workloads(machine, suite.SIZES["short"], {})]
    first_loss = min(map(operators.index, [*suite.kl.LOSSES, *suite.distillation.LOSSES]))
    assert operators[:first_loss].count("csrgeam2") == operators[:first_loss].count("csr2csc") == 21
    assert not {"csrgeam2", "csr2csc"} & set(operators[first_loss:])


@pytest.mark.portable
def test_a_wrong_result_fails_the_run(run, monkeypatch):
    monkeypatch.setattr(acl_cupy, "vdot", acl_cupy.dot)
    faults = [row for row in run("--only", "cdotc", status=1).rows if row.is_fault]
    assert [(row.level, row.status, row.seconds) for row in faults] == [("call", "wrong", 0)]


@pytest.mark.portable
def test_an_interrupted_run_reports_what_it_has(run, monkeypatch):
    monkeypatch.setattr(acl_cupy, "vdot", mock.Mock(side_effect=KeyboardInterrupt))
    results = run("--only", "sdot", "--only", "cdotu", "--only", "cdotc", status=130)
    assert not results.complete
    assert {row.input for row in results.rows} == {"sdot 4 KiB", "cdotu 4 KiB"}


@pytest.mark.portable
@pytest.mark.parametrize(
    ("arguments", "cause"), [(["absent.mtx"], "absent.mtx: no such file"), (["--only", "gemm"], "no input matches")]
)
def test_bad_arguments_stop_the_run_before_it_writes(run, tmp_path, capsys, arguments, cause):
    run(*arguments, status=2)
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.portable
def test_the_command_runs_the_same_benchmark(capsys):
    arguments = ["--list", "--size", "tiny", "--only", "csr2csc mesh"]
    assert (cli.main(["bench", *arguments]), command.main(arguments)) == (0, 0)
    assert capsys.readouterr().out == "csr2csc mesh 1k\n" * 2
