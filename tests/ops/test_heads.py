"""The ops of RWKV-5, 6 and 7 on every backend, against float64."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rwkvtrain.ops.backend import ReferenceBackend
from rwkvtrain.ops.catalogue import multihead_op, multihead_ops, random_inputs
from tests.ops.cases import assert_close, assert_matches_float64, results

NAMES = [op.name for op in multihead_ops(12)]
RECURRENCES = ["wkv5", "wkv6", "wkv7"]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_output_state_and_gradients(backend, name, dtype):
    assert_matches_float64(backend, multihead_op(name, 12), (2, 37, 36), dtype)


@pytest.mark.slow
@pytest.mark.parametrize("size", [8, 64, 128])
def test_head_sizes(backend, size):
    for op in multihead_ops(size):
        assert_matches_float64(backend, op, (1, 21, 2 * size), carried=size != 64)


@pytest.mark.slow
@pytest.mark.parametrize("name", RECURRENCES)
@settings(max_examples=8)
@given(st.integers(1, 3), st.integers(1, 50), st.integers(1, 3), st.integers(0, 999))
def test_any_shape(backend, name, batch, time, heads, seed):
    assert_matches_float64(backend, multihead_op(name, 12), (batch, time, 12 * heads), seed=seed)


@pytest.mark.parametrize("name", RECURRENCES)
def test_a_long_window_does_not_drift(backend, name):
    assert_matches_float64(backend, multihead_op(name, 12), (1, 1100, 12))


@pytest.mark.parametrize("name", ["wkv6", "wkv7"])
def test_decays_of_nothing_and_of_everything(backend, name):
    op = multihead_op(name, 12)
    inputs = random_inputs(op, (1, 40, 12), torch.float32)
    inputs[0] = torch.tensor([[-60.0, -20, -10, 0, 1, 2, 3, 4, 6, 10, 30, 60]])
    expected = results(ReferenceBackend(), op, inputs, None, in_float64=True)
    for key, value in results(backend, op, inputs, None).items():
        assert_close(key, value, expected[key])


@pytest.mark.slow
@pytest.mark.parametrize(("size", "arch"), [(64, 70), (64, 80), (64, 90), (128, 70)])
def test_cuda_compiles_without_stack_or_spills(size, arch):
    cuda, op = pytest.importorskip("rwkvtrain.ops.cuda"), multihead_op("wkv7", size)
    if arch not in cuda.nvrtc.architectures():
        pytest.skip("CUDA 13 cannot target sm_70")
    options = cuda.defines(op, torch.float16 if size == 64 else torch.float32, 1024)
    log = cuda.nvrtc.compile_cubin("heads.cu", cuda.sources(op), options, arch).log
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log)) == {"0"}
    assert "warning" not in log


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is loaded")
@pytest.mark.parametrize("order", ["ascending", "reversed", "shuffled"])
def test_every_thread_order(order):
    backend = pytest.importorskip("tests.emulator").EmulatedBackend(order=order)
    for op in multihead_ops(12):
        assert_matches_float64(backend, op, (2, 19, 24))
