"""Every kernel, compiled by NVRTC for each generation of card. No GPU is needed."""

import importlib
import re
import struct

import pytest

from acl_cupy._core.device.kernel import KERNEL_DIRECTORY
from tests.declared import KERNELS

pytestmark = pytest.mark.portable

VARIANTS = [
    kernel.variant(kernel.source.tuning and kernel.source.tuning(), *sample)
    for kernel in KERNELS
    for sample in kernel.samples
]


@pytest.fixture(scope="module")
def nvrtc():
    pytest.importorskip("cupy")
    return importlib.import_module("acl_cupy._core.device.nvrtc")


def compiled_parameters(ptx, symbol):
    """The size of each, and whether it is a struct, a float or an integer."""
    listed = re.search(rf"\.entry {symbol}\((.*?)\)", ptx.decode(), re.DOTALL)[1]
    found = re.findall(r"\.param (?:\.align \d+ )?\.([a-z])(\d+) [^,\[]*(?:\[(\d+)\])?", listed)
    return [
        ("struct", int(size)) if size else ("float" if kind == "f" else "integer", int(bits) // 8)
        for kind, bits, size in found
    ]


@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_90", "sm_100", "sm_120"])
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_a_variant_compiles_as_declared(nvrtc, variant, target):
    if nvrtc.target_for(int(target[3:])) != target:
        pytest.skip(f"NVRTC {nvrtc.version()} predates {target}")
    output = nvrtc.compile_variant(variant, target, "--ptxas-options=-v")
    parameters = [parameter for _, parameter in variant.signature.members]
    kinds = ["struct" if not p.code else "float" if p.code in ("f", "d") else "integer" for p in parameters]
    sizes = [parameter.size for parameter in parameters]
    assert compiled_parameters(output.ptx, output.symbol) == list(zip(kinds, sizes, strict=True))
    assert "warning" not in output.log
    if target != "sm_75":
        assert set(re.findall(r"(\d+) bytes spill", output.log)) == {"0"}


def test_every_kernel_in_the_sources_is_declared():
    sources = " ".join(path.read_text() for path in KERNEL_DIRECTORY.rglob("*.cu*"))
    written = re.findall(r"__global__ void\s+(?:__launch_bounds__\(.*\)\s+)?(\w+)\(", sources)
    assert set(written) == {kernel.name for kernel in KERNELS}


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_a_kernel_is_declared_with_the_names_in_its_source(kernel):
    sources = " ".join(path.read_text() for path in KERNEL_DIRECTORY.rglob("*.cu*"))
    signature = re.search(rf"\b{kernel.name}\(([^)]*)\) {{", sources)[1]
    names = re.findall(r"(\w+)(?:,|$)", re.sub(r"<[^()]*?>", "", signature))
    assert list(kernel.parameters) == names


def test_no_unrolled_loop_is_a_bare_branch_of_if_constexpr():
    """NVRTC 13.0 would carry the discarded loop's pragma over, and silently drop the next statement that has one."""
    bare = r"if constexpr \([^{};]*\)\s+(?:[^{};]*;\s+else\s+)?(?:UNROLL|ROLLED|_Pragma)"
    assert [found for path in KERNEL_DIRECTORY.rglob("*.cu*") for found in re.findall(bare, path.read_text())] == []


def test_a_cubin_is_as_long_as_its_header_says(nvrtc):
    cubin = nvrtc.compile_variant(VARIANTS[0], "sm_80").cubin
    programs, sections, *sizes = struct.unpack_from("<32xQQ6x4H", cubin)
    assert len(cubin) >= max(programs + sizes[0] * sizes[1], sections + sizes[2] * sizes[3])


def test_a_card_that_nvrtc_does_not_know_gets_ptx(nvrtc):
    target = nvrtc.target_for(990)
    assert target.startswith("compute_")
    output = nvrtc.compile_variant(VARIANTS[0], target)
    assert not output.cubin
    assert output.symbol.encode() in output.ptx
    with pytest.raises(RuntimeError, match=r"does not support compute capability 3\.0"):
        nvrtc.target_for(30)
