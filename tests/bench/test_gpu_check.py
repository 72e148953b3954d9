"""gpu-check, with small scripts in place of the programs that it runs."""

import itertools
import os
import re
import signal
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import pytest

from bench.gpu_check import command, evidence, main, runner, steps
from bench.gpu_check.evidence import Evidence
from bench.gpu_check.sampling import sample
from bench.gpu_check.steps import LARGE_TESTS, ROOT, TEST_STEPS, TOOLS, Setting, Stage, Step

pytestmark = pytest.mark.portable

HAS_EVERYTHING = 'if [ "$1" = -c ]; then shift 2; echo "$@"; exit; fi'
CLEAN = "echo 3 passed; echo ========= ERROR SUMMARY: 0 errors"
SANITIZERS = ["sanitizer", *TOOLS]
IN_ORDER = ["info", "nvidia-smi", "demo", "headline", *TEST_STEPS, "large-tests", *SANITIZERS, "benchmark"]


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o700)
    return str(path)


def verdicts_in(folder):
    table = [line.split(" | ") for line in (folder / "summary.md").read_text().splitlines() if line.startswith("|")]
    return {cells[0].removeprefix("| "): cells[1] for cells in table[2:]}


def archived(folder):
    assert sorted(file.name for file in folder.glob("*.[!p]*")) == ["evidence.zip", "summary.md"]
    with zipfile.ZipFile(folder / "evidence.zip") as archive:
        return {name: archive.read(name).decode() for name in archive.namelist()}


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs the real plan, with each named program replaced by a shell script."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(steps, "_USUAL_TOOLKIT", str(tmp_path))
    monkeypatch.setattr(command, "ROOT", tmp_path)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setattr(runner, "_POLL_SECONDS", 0.005)
    for name in ("CUDA_PATH", "CUDA_HOME"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments, python="echo 3 passed", sanitizer=CLEAN):
        script(tmp_path / "python", f"{HAS_EVERYTHING}\n{python}")
        if sanitizer:
            script(tmp_path / "compute-sanitizer", sanitizer)
        return main(["--out", str(tmp_path / "out"), *arguments]), verdicts_in(tmp_path / "out")

    return run


def test_every_step_leaves_a_log_in_one_archive(check, tmp_path):
    script(tmp_path / "nvidia-smi", 'echo "on $ACL_CUPY_DEVICE"')
    results = 'if [ "$3" = bench ]; then /bin/mkdir "$7"; echo {} > "$7/results.json"; fi'
    last = 'echo "on $ACL_CUPY_DEVICE"'
    status, verdicts = check(python=f"{results}; echo 3 passed; {last}", sanitizer=f"{CLEAN}; {last}")
    assert status == 0
    assert list(verdicts.items()) == [(name, "passed") for name in IN_ORDER]
    files = archived(tmp_path / "out")
    assert all(files[f"{name}.log"].endswith("\non cuda\n") for name in verdicts)
    assert files["headline/results.json"] == files["benchmark/results.json"] == "{}\n"
    assert len(list((tmp_path / "out").iterdir())) == 2


def test_a_failure_does_not_stop_later_steps(check):
    python, sanitizer = (
        'case "$*" in *"-m pytest"*) exit 1;; esac',
        f'case "$*" in *racecheck*) exit 86;; esac; {CLEAN}',
    )
    status, verdicts = check(python=python, sanitizer=sanitizer)
    assert status == 1
    failed = [name for name, verdict in verdicts.items() if verdict == "FAILED"]
    assert failed == [*TEST_STEPS, "large-tests", "racecheck"]
    assert verdicts["initcheck"] == verdicts["benchmark"] == "passed"


@pytest.mark.parametrize(
    "sanitizer",
    [None, "echo Device not supported; exit 86", "true", "echo 9 skipped; echo ERROR SUMMARY: 0 errors"],
    ids=["absent", "refuses the card", "says nothing", "meets no test"],
)
def test_a_sanitizer_that_checked_nothing_is_no_pass(check, sanitizer):
    status, verdicts = check("sanitizers", sanitizer=sanitizer)
    assert status == 1
    assert [verdicts[tool] for tool in TOOLS] == ["NOT RUN"] * 4


def test_a_sanitizer_that_ran_out_of_time_is_no_pass_though_it_ends_well(check, tmp_path):
    ends_well = f"case \"$*\" in *memcheck*) trap '{CLEAN}; exit 0' INT; /bin/sleep 60;; esac; {CLEAN}"
    status, verdicts = check("memcheck", "--minutes", "0.03", sanitizer=ends_well)
    assert (status, verdicts) == (1, {"info": "passed", "sanitizer": "passed", "memcheck": "UNFINISHED"})
    assert "bench.gpu_check memcheck`" in (tmp_path / "out" / "summary.md").read_text()


def test_tests_that_were_all_skipped_are_no_pass(check):
    assert check("large-tests", python="echo 2 skipped") == (1, {"info": "passed", "large-tests": "NOT RUN"})


def test_chosen_steps_run_in_their_usual_order(check):
    status, verdicts = check("benchmark", "tests", "demo")
    assert (status, list(verdicts)) == (0, ["info", "demo", *TEST_STEPS, "benchmark"])


def test_a_rehearsal_passes_nothing(check):
    status, verdicts = check("--rehearse", sanitizer=None)
    assert status == 0
    assert set(verdicts.values()) == {"rehearsed", "rehearsed without compute-sanitizer", "NOT RUN"}


@pytest.mark.parametrize(("own", "used"), [(HAS_EVERYTHING, ".venv/bin/python"), ("echo numpy", "python")])
def test_the_checkouts_environment_is_used_if_it_has_the_packages(check, tmp_path, own, used):
    script(tmp_path / ".venv" / "bin" / "python", own)
    check("info")
    assert archived(tmp_path / "out")["info.log"].startswith(f"$ {tmp_path / used} ")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [([], "lacks CuPy, NumPy, SciPy, ml_dtypes, pytest; run"), (["--python", "absent"], "absent does not run")],
)
def test_a_python_that_lacks_packages_gets_a_sentence(tmp_path, arguments, cause):
    bare = script(tmp_path / "python", f'exec {sys.executable} -S -E "$@"')
    arguments = ["-m", "bench.gpu_check", "--out", tmp_path / "out", "--python", bare, *arguments]
    ended = subprocess.run([bare, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr.count("\n")) == (2, 1)
    assert cause in ended.stderr
    assert not (tmp_path / "out").exists()


def test_a_machine_with_no_gpu_gets_a_sentence_and_no_folder(tmp_path, monkeypatch, capsys):
    pytest.importorskip("cupy")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert main(["--python", sys.executable, "--out", str(tmp_path / "out")]) == 2
    shown = capsys.readouterr()
    assert re.fullmatch(r"gpu-check: CuPy finds no GPU on this machine \(.+\), so nothing was run.\n", shown.err)
    assert not shown.out
    assert not (tmp_path / "out").exists()


def test_an_unknown_step_is_refused_with_the_known_ones(tmp_path, capsys):
    assert main(["test", "--python", script(tmp_path / "python", HAS_EVERYTHING), "--out", str(tmp_path / "out")]) == 2
    assert "no step 'test'; there are smoke, info," in capsys.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_run_that_is_cut_off_leaves_its_archive(tmp_path, number):
    """The benchmark's stand-in waits until the archive has been saved during its step, and then ends the run."""
    saved = f"until grep -q 'headline.*cut off' {tmp_path}/out/summary.md; do sleep 0.02; done"
    python = script(
        tmp_path / "python",
        f'{HAS_EVERYTHING}\necho ran; [ "$3" != bench ] || {{ {saved}; kill -{number:d} $PPID; sleep 1; }}',
    )
    arguments = [
        "-m",
        "bench.gpu_check",
        "demo",
        "headline",
        "benchmark",
        "--python",
        python,
        "--out",
        tmp_path / "out",
    ]
    subprocess.run([sys.executable, *arguments], cwd=ROOT, env=os.environ | {"TMPDIR": str(tmp_path)}, timeout=60)
    assert list(verdicts_in(tmp_path / "out").values()) == ["passed", "passed", "UNFINISHED", "UNFINISHED"]
    assert archived(tmp_path / "out")["demo.log"].endswith("\nran\n")


def run_alone(tmp_path, plan, seconds):
    (tmp_path / "out").mkdir()
    (tmp_path / "scratch").mkdir()
    runner.run_stages(
        plan, kept := Evidence(plan, Setting("", False, tmp_path / "scratch", False), tmp_path / "out"), seconds
    )
    return [outcome.verdict for outcome in kept.outcomes.values()]


def test_steps_that_run_out_of_time_are_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "GRACE_SECONDS", 0.1)
    stubborn = Step("stubborn", ["sh", "-c", "trap '' INT; sleep 600"])
    plan = [Stage("first", 0.2, [stubborn]), Stage("second", 60, [Step("next", ["true"])])]
    assert run_alone(tmp_path, plan, 60) == ["UNFINISHED", "passed"]


def test_a_step_that_is_slow_to_stop_does_not_take_the_next_ones_turn(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "GRACE_SECONDS", 1.5)
    stubborn = Step("stubborn", ["sh", "-c", "trap '' INT; sleep 600"])
    plan = [Stage("", 0.2, [stubborn]), *(Stage("", share, [Step(f"{share}", ["true"])]) for share in (1.4, 58))]
    assert run_alone(tmp_path, plan, 60) == ["UNFINISHED", "passed", "passed"]


def test_a_long_log_keeps_its_start_and_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(evidence, "_MOST_LOG_BYTES", 100)
    run_alone(tmp_path, [Stage("loud", 1, [Step("loud", ["seq", "10000"])])], 60)
    log = archived(tmp_path / "out")["loud.log"]
    assert log.startswith("$ seq 10000\n1\n")
    assert log.endswith("\n10000\n")
    assert len(log) < 150


def test_a_run_ends_within_ten_minutes():
    assert 60 * command.MINUTES + 2 * runner.GRACE_SECONDS + command.FINDING_SECONDS < 590


def test_every_test_that_asks_for_the_device_is_in_one_step():
    """Whatever else it is marked: opcheck's case on CUDA tensors is portable too, and the largest tests are slow."""
    marks = ["gpu", "cuda", "cuda_tensors", "slow", "portable"]
    selections = {selection[1] for selection in (*TEST_STEPS.values(), LARGE_TESTS)}
    for values in itertools.product([False, True], repeat=len(marks)):
        has = dict(zip(marks, values, strict=True))
        assert sum(eval(selection, {}, has) for selection in selections) == (any(values[:3]) or not any(values))


@pytest.mark.parametrize("has_xdist", [False, True])
def test_pytest_gets_workers_only_with_xdist(tmp_path, monkeypatch, has_xdist):
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    plan = steps.stages(Setting("python", has_xdist, tmp_path, False))
    shared = [step.name for stage in plan for step in stage.steps if "-n" in step.command]
    assert shared == (["kernel-tests", "array-tests", "other-tests"] if has_xdist else [])


@pytest.mark.parametrize(("cores", "workers"), [(6, "2"), (16, "3"), (256, "3")])
def test_a_step_has_at_most_four_processes(tmp_path, monkeypatch, cores, workers):
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    commands = [
        step.command for stage in steps.stages(Setting("python", True, tmp_path, False)) for step in stage.steps
    ]
    assert {words[words.index("-n") + 1] for words in commands if "-n" in words} == {workers}


def test_the_sanitizer_gets_one_case_of_each_test_with_files_in_turns():
    names = ["a::x[1]", "a::x[2]", "a::x[3]", "a::y", "b::z[1]"]
    chosen = sample([SimpleNamespace(path=name[0], nodeid=name) for name in names])
    assert [item.nodeid for item in chosen] == ["a::x[2]", "b::z[1]", "a::y"]
