import html
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from bench import folders
from bench.__main__ import main
from bench.folders import new_folder
from bench.reports import plots, report
from bench.reports.targets import TARGETS
from bench.results import COPY, OURS, Results, Row

pytestmark = pytest.mark.portable

CARD = {"device": "cuda", "card": "Made-up card", "CUDA driver": "13.0", "processor": "Made-up processor"}
SUMS = "csrgeam2 large regular"
MESH = "mesh 1M"
EMULATOR = {"device": "emulator", "processor": "Made-up processor"}


def row(input, contender, milliseconds, operator="csrgeam2", level="device", **fields):
    made = Row(operator, level, input, contender, **{"entries": 10**6, "floor_bytes": 10**8, **fields})
    made.set_times([milliseconds * share / 1000 for share in (0.9, 1, 1.1)])
    return made


def invented(machine=CARD, slow=4, second="uniform 1M"):
    """We are 16 times as fast as cuSPARSE on a mesh, and take `slow` ms against its 2 on a second input."""
    rows = [row(MESH, OURS, 1, workspace_bytes=4 << 20), row(MESH, "cuSPARSE", 16), row(MESH, COPY, 0.5)]
    rows += [row(second, OURS, slow), row(second, "cuSPARSE", 2)]
    rows += [Row("csrgeam2", "device", name, "SpGEAM", "missing", "needs CUDA 13.3") for name in (MESH, second)]
    return Results(machine, "full", complete=True, rows=rows)


def verdicts(run, words):
    return [target.as_judged(run).verdict(run) for target in TARGETS if words in target.name]


def cells(text):
    return [re.split(r"\s{2,}", line.strip()) for line in text.splitlines()]


def test_the_table_derives_its_figures():
    shown = cells(report.text(invented()))
    assert [MESH, "1,000,000", "device", OURS, "1 ms", "10%", "100", "50%", "4 MiB", "4.19"] in shown
    assert ["cuSPARSE", "16 ms", "10%", "6.25", "3.12%", "16x"] in shown
    assert ["csrgeam2, regular", "device", "cuSPARSE", "2", "2.83x", "16x", "0.5x", "uniform 1M"] in shown
    assert shown.count(["SpGEAM is missing: needs CUDA 13.3"]) == 1


def test_targets_judge_the_mean_and_the_worst_input():
    assert verdicts(invented(), SUMS) == ["met", "MISSED"]
    assert verdicts(invented(slow=1.5), SUMS) == ["met", "met"]
    assert verdicts(invented(slow=10), SUMS) == ["MISSED", "MISSED"]
    assert verdicts(invented(), "cuBLAS") == ["not measured"] * 3
    assert verdicts(invented(EMULATOR), SUMS) == ["needs a GPU"] * 2


@pytest.mark.parametrize(("second", "kind"), [("one giant row 10M", "skewed"), ("mesh 1M.mtx", "files")])
def test_a_skewed_input_or_a_file_cannot_carry_the_mean(second, kind):
    run = invented(slow=0.002, second=second)
    run.rows[1] = row(MESH, "cuSPARSE", 1.5)
    assert verdicts(run, SUMS) == ["MISSED", "met"]
    assert verdicts(run, f"csrgeam2 large {kind}") == ["met"]
    means = {line[0]: line[4] for line in cells(report.text(run)) if line[0].startswith("csrgeam2, ")}
    assert means == {"csrgeam2, regular": "1.5x", f"csrgeam2, {kind}": "1,000x"}


@pytest.mark.parametrize(
    ("loss", "words", "verdict"),
    [("distillation_loss", "unmasked", "MISSED"), ("linear_distillation_loss", "half masked", "met")],
)
def test_a_whole_loss_is_judged_with_its_own_mask(loss, words, verdict):
    times = {("", OURS): 10, ("", "Liger-Kernel"): 11, (", half masked", OURS): 1, (", half masked", "Liger-Kernel"): 9}
    rows = [row(f"4,096 x 50,257 bf16{mask}", name, time, loss, "call") for (mask, name), time in times.items()]
    assert verdicts(Results(CARD, "full", rows=rows), f"{loss} {words}") == [verdict]


@pytest.mark.parametrize(("matrix_rows", "size"), [(10**5, "small"), (10**6, "large")])
def test_an_inputs_rows_count_towards_its_size(matrix_rows, size):
    sizes = {"level": "call", "entries": matrix_rows // 32, "matrix_rows": matrix_rows}
    run = Results(CARD, "full", rows=[row("nearly empty 1M", name, 1, **sizes) for name in (OURS, "cuSPARSE")])
    assert [t.name.split()[1] for t in TARGETS if t.verdict(run) != "not measured"] == [size]


@pytest.mark.parametrize(
    ("failed", "level", "verdict"),
    [
        ([], "device", "met"),
        ([1, 4], "buffers", "MISSED"),
        ([4], "buffers", "MISSED"),
        ([0, 1, 4], "device", "MISSED: wrong or failed"),
    ],
    ids=["captured", "never captured", "captured on one input", "our own capture fails too"],
)
def test_a_peer_that_cannot_be_captured_is_judged_on_buffers(failed, level, verdict):
    run = invented()
    run.rows += [row(input, name, 1, level="buffers") for input in (MESH, "uniform 1M") for name in (OURS, "cuSPARSE")]
    for index in failed:
        run.rows[index].status = "failed"
    (line,) = (line for line in cells(report.text(run)) if "mean >= 2" in line)
    assert (line[0], line[-1]) == (f"{SUMS} ({level}): speed over cuSPARSE", verdict)


@pytest.mark.parametrize(("machine", "judged", "reason"), [(CARD, 2, "inputs or peers"), (EMULATOR, 0, "a GPU")])
def test_only_judged_targets_are_printed_and_one_line_counts_the_rest(machine, judged, reason):
    _, *lines, rest = report.text(invented(machine)).partition("== Targets")[2].splitlines()
    assert [line.startswith(SUMS) for line in lines[1:]] == [True] * judged
    total, *counts = map(int, re.findall(r"\d+", rest))
    assert total == len(TARGETS) == judged + sum(counts)
    assert reason in rest


@pytest.mark.parametrize("slow", [1.9, 2, 2.1])
def test_a_difference_within_the_noise_decides_nothing(slow):
    assert verdicts(invented(slow=slow), SUMS) == ["met", "within noise"]


def test_small_and_large_inputs_are_judged_apart():
    times = {(1000, OURS): 2, (1000, "cuSPARSE"): 1, (10**7, OURS): 10, (10**7, "cuSPARSE"): 25}
    rows = [
        row(f"mesh {entries // 1000}k", contender, milliseconds, "csr2csc", level, entries=entries)
        for (entries, contender), milliseconds in times.items()
        for level in ("device", "call")
    ]
    run = Results(CARD, "full", rows=rows)
    assert verdicts(run, "csr2csc large regular") + verdicts(run, "csr2csc large (") == ["met"] * 3
    assert verdicts(run, "csr2csc small") == verdicts(run, "banded and mesh") == ["MISSED"]


@pytest.mark.parametrize("operator", ["add", "coalesce"])
@pytest.mark.parametrize("fastest", ["CuPy", "PyTorch", "PyTorch Geometric"])
@pytest.mark.parametrize(("milliseconds", "verdict"), [(3, "met"), (1.5, "MISSED")])
def test_edge_lists_are_judged_against_the_best_peer(operator, fastest, milliseconds, verdict):
    times = {OURS: 1, "CuPy": 9, "PyTorch": 9, "PyTorch Geometric": 9, fastest: milliseconds}
    rows = [row("edges 1M", name, time, operator, "call") for name, time in times.items()]
    assert verdicts(Results(CARD, "full", rows=rows), f"{operator} large") == [verdict]


@pytest.mark.parametrize(("milliseconds", "verdict"), [(1.1, "met"), (1.5, "MISSED")])
def test_a_variants_python_time_is_judged_against_its_plain_call(milliseconds, verdict):
    times = {"csr2csc": 1, "csr2csc, int64": milliseconds, "csr2csc, PyTorch": 4, "csrgeam2": 9}
    rows = [row(name, OURS, time, "python time", "call") for name, time in times.items()]
    assert verdicts(Results(CARD, "full", rows=rows), "over the plain call") == [verdict]


def test_a_wrong_result_cannot_meet_a_target():
    run = invented()
    run.rows[3] = replace(run.rows[3], status="wrong")
    assert verdicts(run, SUMS) == ["MISSED: wrong or failed"] * 2


@pytest.mark.parametrize(("extra", "verdict"), [(1000, "met"), (10**6, "MISSED")])
def test_peak_memory_is_judged_against_the_gradient(extra, verdict):
    ours = row("x", OURS, 1, "from logits + backward", "call", peak_bytes=10**6 + extra, workspace_bytes=extra)
    assert verdicts(Results(CARD, "full", rows=[ours]), "from logits + backward: peak") == [verdict]


@pytest.mark.parametrize(("machine", "caption"), [(CARD, "Made-up card"), (EMULATOR, "NOT GPU speeds")])
def test_every_table_and_plot_says_where_it_ran(machine, caption, monkeypatch, tmp_path):
    run = invented(machine)
    for tables in (report.text(run).split("== ")[1:], report.markdown(run, []).split("\n## ")[1:]):
        assert len(tables) >= 3
        assert all(caption in table for table in tables)
    titles = []
    figure = pytest.importorskip("matplotlib.figure").Figure
    monkeypatch.setattr(figure, "savefig", lambda self, *_, **__: titles.append(self.get_suptitle()))
    assert plots.draw(run, tmp_path) == ["summary.png", "csrgeam2.png"]
    assert [caption in title for title in titles] == [True, True]


def test_a_processor_name_with_markup_characters_reads_the_same():
    run = invented({**EMULATOR, "processor": "Made-up(R) CPU_ @ 2.60GHz"})
    page = pytest.importorskip("markdown_it").MarkdownIt().render(report.markdown(run, []))
    assert f"<em>{run.caption}</em>" in html.unescape(page).replace("\N{WORD JOINER}", "")


def test_plots_are_written_whatever_a_file_is_called(tmp_path):
    pytest.importorskip("matplotlib")
    run = invented(second="a|b $_{.mtx")
    assert [(tmp_path / name).read_bytes()[1:4] for name in plots.draw(run, tmp_path)] == [b"PNG"] * 2


def saved(folder, run):
    folder.mkdir()
    run.save(folder)
    return str(folder)


def test_results_survive_a_round_trip(tmp_path):
    (run := invented()).save(tmp_path)
    assert Results.load(tmp_path) == run
    assert json.loads((tmp_path / "results.json").read_text())["version"] == 1


@pytest.mark.parametrize(
    ("change", "flag"),
    [
        ({}, None),
        ({"seconds": 0.0005, "lower_quartile": 0.0005}, None),
        ({"seconds": 0.002, "lower_quartile": 0.001}, None),  # within the spread
        ({"seconds": 0.002, "lower_quartile": 0.0019}, "slower"),
        ({"status": "wrong", "seconds": 0}, "now wrong"),
        ({"workspace_bytes": 8 << 20}, "workspace grew from 4 MiB to 8 MiB"),
    ],
)
def test_compare_flags_regressions(tmp_path, capsys, change, flag):
    new = invented()
    new.rows[0] = replace(new.rows[0], **change)
    status = main(["--compare", saved(tmp_path / "old", invented()), saved(tmp_path / "new", new)])
    assert re.findall("REGRESSION: (.*)", capsys.readouterr().out) == ([flag] if flag else [])
    assert status == bool(flag)


def test_a_file_of_the_first_release_opens_and_compares(tmp_path, capsys):
    stored = Path(__file__).with_name("stored") / "results_version_1.json"
    old = Results.load(stored)
    assert "banded 1k" in report.text(old)
    new = replace(
        old, method=2, rows=[replace(row, status="wrong") if row.level == "plan" else row for row in old.rows]
    )
    assert main(["--compare", str(stored), saved(tmp_path / "new", new)]) == 1
    shown = capsys.readouterr().out
    assert "2 of 8 cases" in shown
    assert "The timing method differs: 1, then 2" in shown


def test_compare_says_that_the_machines_differ(tmp_path, capsys):
    main(["--compare", saved(tmp_path / "old", invented()), saved(tmp_path / "new", invented(EMULATOR))])
    shown = capsys.readouterr().out
    assert "device differs: cuda, then emulator" in shown
    assert "NOT GPU speeds" in shown


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[1]", "not a result file"),
        ('{"format": "acl_cupy-bench", "version": 1, "ro', "not a result file"),
        ('{"format": "acl_cupy-bench", "version": 2}', "version 2, and this benchmark reads 1"),
    ],
)
def test_compare_refuses_other_files(tmp_path, capsys, content, cause):
    (path := tmp_path / "other.json").write_text(content)
    assert main(["--compare", str(path), str(path)]) == 2
    assert re.fullmatch(f"bench: .*other.json: .*{cause}.*\n", capsys.readouterr().err)


def test_results_are_never_overwritten(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_HOME", tmp_path)
    assert len({new_folder(None, "Made-up card") for _ in range(3)}) == 3
    with pytest.raises(ValueError, match="not empty"):
        new_folder(tmp_path, "")
