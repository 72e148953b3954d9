"""The command's arguments, output and exit status."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import sys
from collections.abc import Iterator, Sequence

from .._core.device import Device, Variant
from .._core.device.cache import cache_directory
from .._support.environment import open_device, software_versions
from .._support.files import load_matrix
from .._support.text import aligned, one_line
from .._version import __version__
from ._demo import check_matrix, check_operators

_MISMATCH, _FAILURE, _INTERRUPTED = 1, 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status."""
    parser = argparse.ArgumentParser(
        prog="acl-cupy",
        description="Sparse sums and transposes, dot products and KL divergence on NVIDIA GPUs.",
        epilog="ACL_CUPY_DEVICE (cuda, emulator or auto) chooses the device; ACL_CUPY_CACHE_DIR moves the cache.",
    )
    parser.add_argument("--version", action="version", version=f"acl-cupy {__version__}")
    commands = parser.add_subparsers(dest="command", title="commands")
    commands.add_parser("info", help="show which device is in use and why, with versions and the cache's place")
    demo = commands.add_parser("demo", help="run every operator, or transpose and sum your matrix, and check it")
    demo.add_argument("file", nargs="?", metavar="FILE", help="a .mtx, .mtx.gz, .mtx.bz2 or SciPy .npz file")
    commands.add_parser("bench", add_help=False, help="time every operator beside its peers; see bench --help")
    options, others = parser.parse_known_args(arguments)
    if others and options.command != "bench":
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    try:
        if options.command == "bench":
            return _bench(others)
        if options.command == "info":
            return _info()
        if options.command == "demo":
            return _demo(options.file)
        parser.print_help()
        return 0
    except (MemoryError, RuntimeError, ValueError) as error:
        print(f"acl-cupy: {one_line(error)}", file=sys.stderr)
        return _FAILURE
    except KeyboardInterrupt:
        return _INTERRUPTED


def _bench(arguments: Sequence[str]) -> int:
    """A wheel holds the benchmark inside the package; a source tree, beside it."""
    package = "acl_cupy._bench" if importlib.util.find_spec("acl_cupy._bench") else "bench"
    return importlib.import_module(f"{package}.__main__").main(arguments, "acl-cupy bench")


def _info() -> int:
    general = {**software_versions(), "kernel cache": str(cache_directory())}
    facts = {"device": "none"}
    try:
        device = open_device()
        facts = {"device": device.name, "why": device.reason, **device.describe()}
    finally:  # the versions matter most when no device works
        print(aligned(list((facts | general).items())))
    return 0


def _demo(file: str | None) -> int:
    pending = check_operators() if file is None else check_matrix(load_matrix(file))
    device = open_device()
    print(f"Device: {device.describe().get('card', 'the CPU emulator')}. {device.reason.rstrip('.')}.", flush=True)
    try:
        with _compile_progress(device):
            checks = list(pending)
    except (MemoryError, TypeError, ValueError) as error:
        if file is None:
            raise
        raise ValueError(f"{file}: {one_line(error)}") from error
    rows = [("operation", "input", "result", "error", "check")]
    rows += [(*check[:3], f"{check.error:.2g}", "ok" if check.passed else "MISMATCH") for check in checks]
    print(f"\n{aligned(rows, right=[3])}\n")
    if file is not None and len(checks) == 1:
        print("The matrix is not square, so there is no A + A.T.")
    if mismatches := sum(not check.passed for check in checks):
        print(f"acl-cupy: {mismatches} of {len(checks)} results differ from SciPy's or NumPy's", file=sys.stderr)
        return _MISMATCH
    print("Every result agrees with SciPy or NumPy.")
    return 0


@contextlib.contextmanager
def _compile_progress(device: Device) -> Iterator[None]:
    compiled: list[Variant] = []

    def announce(variant: Variant) -> None:
        compiled.append(variant)
        print(f"compiling kernel {len(compiled)} (first use only): {variant}", file=sys.stderr, flush=True)

    previous, device.on_compile = device.on_compile, announce
    try:
        yield
    finally:
        device.on_compile = previous
