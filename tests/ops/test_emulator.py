"""The emulator's shuffles, barriers and vector types: right when used rightly, and else a fault."""

import ctypes
import functools
import re

import pytest
import torch

emulator = pytest.importorskip("tests.emulator", reason="needs the cuda-check extra")

SOURCES = {"samples.cu": (emulator.HERE / "samples.cu").read_text()}
FAILURES = (None, "too many threads", "divergent barrier", "divergent warp", "misaligned")
VALUES = torch.arange(512.0)
each_order = pytest.mark.parametrize("order", emulator.ORDERS)


@functools.cache
def library():
    names = re.findall(r"^KERNEL\((\w+)\)", SOURCES["samples.cu"], re.MULTILINE)
    twin = emulator.build_twin("samples", SOURCES, [(64, name) for name in names], [])
    return ctypes.CDLL(str(twin))


def launch(name, operand, order="shuffled"):
    """The failure, if any, and what the kernel wrote."""
    out = torch.zeros_like(VALUES)
    values = [*(ctypes.c_void_p(x.data_ptr()) for x in (VALUES, out)), ctypes.c_int(operand)]
    packed = (ctypes.c_void_p * 3)(*map(ctypes.addressof, values))
    kernel = getattr(library(), f"emulate_{name}")
    return FAILURES[kernel(1, 64, 1, packed, emulator.ORDERS.index(order))], out


def test_the_samples_are_real_cuda():
    assert b"hand_over" in emulator.nvrtc.compile_cubin("samples.cu", SOURCES, [], 80).image


@each_order
@pytest.mark.parametrize("width", [8, 32])
def test_each_shuffle_reads_the_lane_that_cuda_names(order, width):
    failure, out = launch("shuffles", width, order)
    from_lane, up, down, xor = out[:256].view(4, 64).tolist()
    assert failure is None
    assert from_lane == [i - i % width + 11 % width for i in range(64)]
    assert up == [i - 3 if i % width >= 3 else i for i in range(64)]
    assert down == [i + 3 if i % width + 3 < width else i for i in range(64)]
    assert xor == [i ^ 5 for i in range(64)]


@each_order
def test_a_lane_outside_the_mask_gives_nan(order):
    failure, out = launch("half_warp", 16, order)
    assert failure is None
    assert torch.equal(out[:15], VALUES[1:16])
    assert out[15].isnan()


@pytest.mark.parametrize("lanes", [15, 17])
def test_a_shuffle_by_other_lanes_than_its_mask_names_is_a_fault(lanes):
    assert launch("half_warp", lanes)[0] == "divergent warp"


@each_order
def test_shuffles_do_not_hide_a_missing_barrier(order):
    assert (launch("block_sum", 1, order)[1][:64] == VALUES[:64].sum()).all()
    assert launch("block_sum", 0, order)[1].isnan().any()


@each_order
def test_lanes_need_syncwarp_to_share_memory(order):
    swapped = VALUES[torch.arange(64) ^ 1]
    assert torch.equal(launch("through_shared_memory", 1, order)[1][:64], swapped)
    assert launch("through_shared_memory", 0, order)[1].isnan().any()


@each_order
def test_warps_meet_from_different_lines(order):
    failure, out = launch("hand_over", 0, order)
    assert failure is None
    assert torch.equal(out[:32], VALUES[:32])


@pytest.mark.parametrize("bug", [1, 2], ids=["syncthreads on two lines", "a warp stays away"])
def test_other_divergent_barriers_are_faults(bug):
    assert launch("hand_over", bug)[0] == "divergent barrier"


@pytest.mark.parametrize("vector", ["float2", "float4", "uint2", "uint4"])
def test_a_misaligned_vector_is_a_fault(vector):
    floats = int(vector[-1])
    assert launch(f"copy_{vector}", floats // 2)[0] == "misaligned"
    assert launch(f"copy_{vector}", -floats // 2)[0] == "misaligned"
    failure, out = launch(f"copy_{vector}", floats)
    assert failure is None
    assert torch.equal(out[: 64 * floats], VALUES[floats : 65 * floats])
