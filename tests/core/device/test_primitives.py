from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import pytest

from acl_cupy._core.device import DeviceError, Kernel, Source
from acl_cupy._core.device.declarations import I64, Address, Double, Int, pack, struct
from acl_cupy._core.sizes import INT32_MAX
from acl_cupy._core.tuning import Tuning, estimated
from acl_cupy._core.types import BFLOAT16, C_NAMES, FLOAT16
from tests.cards import card
from tests.memory import DeviceArray, assert_same_bits, junk, launch_now

PROBES = Source(str(Path(__file__).with_name("probes.cu")))
FAULTY = Kernel(PROBES, "faulty", {"out": Address}, 64)


@struct
class ProbePart(NamedTuple):
    wide: I64
    narrow: Int


@struct
class ProbeWhole(NamedTuple):
    first: Int
    parts: Annotated[tuple[ProbePart, ...], 2]
    real: Double
    out: Annotated[int, "double*"]


@dataclass(frozen=True)
class ProbeTuning(Tuning):
    probe_offset: int = estimated(0)
    unseen: int = estimated(1)


UNPACK = Kernel(Source(PROBES.filename, ProbeTuning), "unpack", {"whole": ProbeWhole}, 32)


@pytest.mark.parametrize("given", [lambda whole: whole, pack])
@pytest.mark.parametrize("offset", [0, 10])
def test_a_struct_and_a_tuning_reach_the_kernel(stream, given, offset):
    out, tuning = junk(stream, 6, "f8"), ProbeTuning.on(card(None, ProbeTuning(probe_offset=offset)))
    whole = ProbeWhole(1, (ProbePart(2**40, 3), ProbePart(-4, 5)), 0.5, out.address)
    launch_now(stream, UNPACK.variant(tuning), 1, whole=given(whole))
    assert out.get().tolist() == [1 + offset, 2**40, 3, -4, 5, 0.5]


def test_a_choice_that_the_kernel_does_not_read_compiles_nothing_anew():
    assert UNPACK.variant(ProbeTuning(unseen=2)) is UNPACK.variant(ProbeTuning())


@pytest.fixture
def emulated(device, stream):
    if device.name != "emulator":
        pytest.skip("these faults would be undefined on a GPU")
    return stream


@pytest.mark.parametrize("threads", [32, 96, 1024])
def test_block_collectives(stream, threads):
    values = np.random.default_rng(0).integers(-99, 99, threads, np.int32)
    source, out = DeviceArray(stream, values), junk(stream, (3, threads), "i4")
    launch_now(
        stream,
        Kernel(PROBES, "prefix_and_maximum", {"values": Address, "out": Address}, threads)[threads],
        1,
        values=source.address,
        out=out.address,
    )
    assert out.get().tolist() == [list(values.cumsum() - values), [values.sum()] * threads, [values.max()] * threads]


@pytest.mark.parametrize("lanes", [8, 32])
@pytest.mark.parametrize("high", [0, 1, 8, 9, 33, 63, INT32_MAX])
def test_group_search(stream, lanes, high):
    answers = np.linspace(0, high, 64).round().astype("i4")
    source, out = DeviceArray(stream, answers), junk(stream, 64, "i4")
    launch_now(
        stream,
        Kernel(PROBES, "search_for", {"answers": Address, "high": Int, "out": Address}, 32)[lanes],
        2 * lanes,
        answers=source.address,
        high=high,
        out=out.address,
    )
    np.testing.assert_array_equal(out.get(), answers)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16])
def test_a_double_is_rounded_once(stream, dtype):
    infinity = int(np.array(np.inf, dtype).view("u2"))
    bits = np.concatenate([np.arange(1500), np.arange(infinity - 548, infinity)]).astype("u2")
    low = bits.view(dtype).astype("f8")
    middle = low + np.append(np.diff(low), low[-1] - low[-2]) / 2
    middle[1499] = (low[1499] + float(np.uint16(1500).view(dtype))) / 2
    values = np.concatenate([low, np.nextafter(middle, 0), middle, -np.nextafter(middle, np.inf)])
    expected = np.concatenate([bits, bits, bits + bits % 2, (bits + 1) | 0x8000]).view(dtype)
    source, rounded, widened = DeviceArray(stream, values), *(junk(stream, len(values), t) for t in (dtype, "f4"))
    kernel = Kernel(PROBES, "round_and_widen", {"values": Address, "rounded": Address, "widened": Address}, 256)[
        C_NAMES[dtype]
    ]
    launch_now(
        stream, kernel, len(values) // 256, values=source.address, rounded=rounded.address, widened=widened.address
    )
    assert_same_bits(rounded.get(), expected)
    assert_same_bits(widened.get(), expected.astype("f4"))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("DIVERGENT_BARRIER", "not every thread reaches the barrier"),
        ("DIVERGENT_SHUFFLE", "the lanes of a warp diverge"),
        ("PARTIAL_MASK", "a warp mask does not name all 32 lanes"),
    ],
)
def test_the_emulator_names_a_fault_and_goes_on(emulated, fault, message):
    out = junk(emulated, (), "i4")
    launch_now(emulated, FAULTY[fault], 2, out=out.address)
    with pytest.raises(DeviceError, match=rf"{message}, at \S*probes.cu:\d+"):
        emulated.synchronize()
    emulated.fill(out.address, 0, 4)
    assert out.get() == 0


def test_the_emulator_poisons_memory(emulated):
    out = emulated.temporary(8)
    launch_now(emulated, FAULTY["UNWRITTEN_SHARED_MEMORY"], 1, out=out.address)
    assert emulated.read(out.address, 8, "u1").tolist() == [0xFB] * 8


def test_the_emulator_refuses_a_bad_launch(emulated):
    with pytest.raises(DeviceError, match="cannot launch -1 blocks"):
        launch_now(emulated, FAULTY["PARTIAL_MASK"], -1, out=0)
    with pytest.raises(DeviceError, match="the declared signature differs"):
        launch_now(emulated, Kernel(PROBES, "faulty", {"out": Int}, 64)["PARTIAL_MASK"], 1, out=0)


def test_the_emulator_runs_work_only_for_a_wait(emulated, device):
    word, other, event = DeviceArray(emulated, np.uint8(1)), device.create_stream(0), device.create_event(0)
    emulated.fill(word.address, 2, 1)
    emulated.record(event)
    emulated.fill(word.address, 3, 1)
    assert other.read(word.address, (), "u1") == 1
    other.wait_for(event)
    assert other.read(word.address, (), "u1") == 2
    assert word.get() == 3
