"""What runs, and in what order."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck")

# A portable test needs no second run here, unless one of its cases also asks for the device.
_ON_DEVICE = "not gpu and (cuda or cuda_tensors or not (slow or portable))"
_PLAIN = "not (gpu or slow or portable)"
_FOLDERS = ("core", "dots", "kl", "logits", "sparse")
_KERNELS, _ARRAYS = ([f"tests/{folder}{part}" for folder in _FOLDERS] for part in ("/kernels", ""))
# Side by side, so that even without pytest-xdist the time does not run out before the kernels' turn.
TEST_STEPS = {
    "hardware-tests": ["-m", "gpu and not slow", "tests"],
    "kernel-tests": ["-m", _ON_DEVICE, *_KERNELS],
    "array-tests": ["-m", _ON_DEVICE, *_ARRAYS, *(f"--ignore={path}" for path in _KERNELS)],
    "other-tests": ["-m", _ON_DEVICE, "tests", *(f"--ignore={path}" for path in _ARRAYS)],
}
LARGE_TESTS = ["-m", "gpu and slow", "-vv", "tests"]  # one at a time, since one may fill the card

_SANITIZER_FOUND_ERRORS = 86
_SANITIZER_FOUND_NOTHING = r"ERROR SUMMARY: 0 errors|RACECHECK SUMMARY: 0 hazards"
_TESTS_RAN = r"\d+ passed"
_USUAL_TOOLKIT = "/usr/local/cuda"
_SAMPLING = ["-p", "bench.gpu_check.sampling"]
_MOST_WORKERS = 3  # each holds a CUDA context, and so may the process that starts them
_REHEARSED_TESTS = 2  # for each step
_SMALLEST_GPU_PROGRAM = "import cupy; cupy.cuda.alloc(1).memset(0, 1); cupy.cuda.Device().synchronize()"


class Setting(NamedTuple):
    python: str
    has_xdist: bool
    scratch: Path  # for the logs and results, which leave as one archive
    is_rehearsal: bool


class Step(NamedTuple):
    name: str
    command: Sequence[str]
    proofs: Sequence[str] = ()  # patterns that its log must hold, since a program may succeed by doing nothing
    needs: str = ""  # an earlier step, without which this one cannot work
    optional: bool = False  # the run is complete without it
    note: str = ""


class Stage(NamedTuple):
    """Steps that run side by side. Time that earlier stages left over is theirs too."""

    name: str
    share: float  # of the run's time, relative to the other chosen stages
    steps: Sequence[Step]
    by_default: bool = True


def stages(setting: Setting) -> list[Stage]:
    python = [setting.python, "-u"]
    pytest = [*python, "-m", "pytest", "-p", "no:cacheprovider", "-q", "-ra", "--tb=short", "--durations=10"]
    pytest.append("--continue-on-collection-errors")
    if setting.is_rehearsal:
        pytest += [*_SAMPLING, "--sample", str(_REHEARSED_TESTS)]
    cores = (os.cpu_count() or 1) // (len(TEST_STEPS) - 1)
    workers = min(cores, _MOST_WORKERS) if setting.has_xdist and not setting.is_rehearsal else 0
    ran = [] if setting.is_rehearsal else [_TESTS_RAN]  # without a physical GPU, some steps' tests are all skipped

    def tests(name: str, selection: list[str]) -> Step:
        in_parallel = ["-n", str(workers)] if workers > 1 and _ON_DEVICE in selection else []
        return Step(name, [*pytest, *in_parallel, *selection], ran)

    def benchmark(name: str, *options: str) -> Step:
        size = "tiny" if setting.is_rehearsal else "short"
        return Step(name, [*python, "-m", "bench", "--size", size, "--out", str(setting.scratch / name), *options])

    tiny_matrix = [str(Path(__file__).with_name("rehearsal.mtx"))] if setting.is_rehearsal else []
    smoke = [
        Step("info", [*python, "-m", "acl_cupy", "info"]),
        Step("nvidia-smi", ["nvidia-smi"], optional=True),
        Step("demo", [*python, "-m", "acl_cupy", "demo", *tiny_matrix]),
    ]
    return [
        Stage("smoke", 30, smoke),
        Stage("headline", 150, [benchmark("headline", "--only", "headline")]),
        Stage("tests", 150, [tests(name, selection) for name, selection in TEST_STEPS.items()]),
        Stage("large-tests", 60, [tests("large-tests", LARGE_TESTS)]),
        *_sanitizers(setting, python, [*pytest, *_SAMPLING, "--no-pool", "-m", _PLAIN, *_KERNELS]),
        Stage("benchmark", 80, [benchmark("benchmark", "--only", "others")]),
        Stage("sweep", 510, [benchmark("sweep", "--sweep")], by_default=setting.is_rehearsal),
    ]


def _sanitizers(setting: Setting, python: list[str], kernel_tests: list[str]) -> list[Stage]:
    toolkits = (os.environ.get("CUDA_PATH"), os.environ.get("CUDA_HOME"), _USUAL_TOOLKIT)
    places = [os.environ.get("PATH", os.defpath), *(os.path.join(toolkit, "bin") for toolkit in toolkits if toolkit)]
    found = shutil.which("compute-sanitizer", path=os.pathsep.join(places))
    if setting.is_rehearsal and not found:
        steps = [Step(tool, kernel_tests, [_TESTS_RAN], note="without compute-sanitizer") for tool in TOOLS]
        return [Stage("sanitizers", 70, steps)]
    # CuPy makes calls that it expects to fail, and the tests read back whole buffers that kernels fill in part.
    sanitizer = [
        found or "compute-sanitizer",
        "--error-exitcode",
        str(_SANITIZER_FOUND_ERRORS),
        "--launch-timeout",
        "0",
    ]
    sanitizer += ["--report-api-errors", "no", "--check-api-memory-access", "no", "--show-backtrace", "device"]
    probe = Step("sanitizer", [*sanitizer, *python, "-c", _SMALLEST_GPU_PROGRAM], [_SANITIZER_FOUND_NOTHING])
    proofs = [_TESTS_RAN, _SANITIZER_FOUND_NOTHING]
    steps = [Step(tool, [*sanitizer, "--tool", tool, *kernel_tests], proofs, probe.name) for tool in TOOLS]
    return [Stage("sanitizers", 15, [probe]), Stage("sanitizers", 55, steps)]


def chosen(plan: Sequence[Stage], names: Sequence[str]) -> list[Stage]:
    """The named stages and steps, in the plan's order, with what they need. `info` always runs: it names the card."""
    known = [name for stage in plan for name in (stage.name, *(step.name for step in stage.steps))]
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"there is no step {unknown[0]!r}; there are {', '.join(dict.fromkeys(known))}")
    names = names or [stage.name for stage in plan if stage.by_default]
    asked = [step for stage in plan for step in stage.steps if stage.name in names or step.name in names]
    wanted = {"info", *(step.name for step in asked), *(step.needs for step in asked)}
    kept = (stage._replace(steps=[step for step in stage.steps if step.name in wanted]) for stage in plan)
    return [stage for stage in kept if stage.steps]
