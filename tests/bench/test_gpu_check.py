"""gpu-check, with small scripts in place of the programs that it runs."""

import importlib.util
from types import SimpleNamespace

import pytest

from bench import gpu_check
from bench.gpu_check import TEST_STEPS, TOOLS, Stage, Step
from bench.sanitized_tests import sample

pytestmark = pytest.mark.portable


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs the real plan, with each named program replaced by a shell script."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(gpu_check, "_USUAL_TOOLKIT", str(tmp_path))
    monkeypatch.setattr(gpu_check.sys, "executable", str(tmp_path / "python"))
    for name in ("CUDA_PATH", "CUDA_HOME"):
        monkeypatch.delenv(name, raising=False)

    def run(scripts):
        for name, script in scripts.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o700)
        status = gpu_check.main(["--out", str(tmp_path / "out")])
        table = [line.split(" | ") for line in (tmp_path / "out" / "summary.md").read_text().splitlines()[6:]]
        return status, {cells[0].removeprefix("| "): cells[1] for cells in table}

    return run


def test_every_step_leaves_a_log(check, tmp_path):
    status, verdicts = check(dict.fromkeys(["python", "compute-sanitizer", "nvidia-smi"], 'echo "on $ACL_CUPY_DEVICE"'))
    assert status == 0
    assert verdicts == dict.fromkeys(["info", "nvidia-smi", "sanitizer", *TEST_STEPS, *TOOLS, "benchmark"], "passed")
    assert all((tmp_path / "out" / f"{name}.log").read_text().endswith("\non cuda\n") for name in verdicts)


def test_a_failure_does_not_stop_later_steps(check):
    python, sanitizer = 'case "$*" in *"-m pytest"*) exit 1;; esac', 'case "$*" in *racecheck*) exit 86;; esac'
    status, verdicts = check({"python": python, "compute-sanitizer": sanitizer})
    assert status == 1
    assert [name for name, verdict in verdicts.items() if verdict == "FAILED"] == [*TEST_STEPS, "racecheck"]
    assert verdicts["initcheck"] == verdicts["benchmark"] == "passed"


@pytest.mark.parametrize("sanitizer", [{}, {"compute-sanitizer": "echo Device not supported; exit 86"}])
def test_a_sanitizer_that_is_absent_or_refuses_the_device_is_skipped(check, sanitizer):
    status, verdicts = check({"python": "true", **sanitizer})
    assert status == 0
    assert [verdicts[tool] for tool in TOOLS] == ["skipped"] * 4


def test_steps_that_run_out_of_time_are_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "GRACE_SECONDS", 0.1)
    stubborn = Step("stubborn", ["sh", "-c", "trap '' INT; sleep 600"])
    outcomes = gpu_check.run_stages([Stage(0.2, [stubborn]), Stage(60, [Step("next", ["true"])])], tmp_path)
    assert [outcome.verdict for outcome in outcomes.values()] == ["UNFINISHED", "passed"]


def test_the_limits_add_up_to_under_eight_minutes(tmp_path):
    assert sum(stage.seconds for stage in gpu_check.stages(tmp_path)) + gpu_check.GRACE_SECONDS < 475


def test_pytest_gets_no_workers_without_xdist(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    assert not any("-n" in step.command for stage in gpu_check.stages(tmp_path) for step in stage.steps)


def test_the_sanitizer_gets_one_case_of_each_test_with_files_in_turns():
    names = ["a::x[1]", "a::x[2]", "a::x[3]", "a::y", "b::z[1]"]
    chosen = sample([SimpleNamespace(path=name[0], nodeid=name) for name in names])
    assert [item.nodeid for item in chosen] == ["a::x[2]", "b::z[1]", "a::y"]
