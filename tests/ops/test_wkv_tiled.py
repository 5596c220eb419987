"""WKV-5, 6 and 7 for heads of 64 on CUDA, against float64."""

import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rwkvtrain.ops import wkv_tiles
from rwkvtrain.ops.backend import ReferenceBackend
from rwkvtrain.ops.catalogue import multihead_op, random_inputs
from tests.conftest import cuda_backend
from tests.ops.cases import (
    assert_close,
    assert_matches_float64,
    assert_packed_matches_float64,
    results,
)
from tests.ops.test_cuda import cuda, emulated, emulator, run_sanitized
from tests.ops.tiles import CASES, assert_tiles_match_float64

slow = pytest.mark.slow
each_recurrence = pytest.mark.parametrize("name", ["wkv5", "wkv6", "wkv7"])
V100, H100 = (80, 70), (132, 90)  # SMs and architecture


@pytest.mark.gpu
@slow
@each_recurrence
@pytest.mark.parametrize("case", CASES)
def test_every_tile_and_type(name, case):
    assert_tiles_match_float64(cuda_backend(), name, case, (2, 139, 128))


@pytest.mark.gpu
@slow
@each_recurrence
def test_lengths_around_a_chunk_and_a_span(name):
    backend, op = cuda_backend(), multihead_op(name, 64)
    for time in (1, 2, 7, 8, 9, 16, 127, 128, 129, 136, 256):
        assert_matches_float64(backend, op, (1, time, 64), carried=time % 2, seed=time)


@pytest.mark.gpu
@slow
@pytest.mark.parametrize(
    ("name", "carried", "lengths"),
    [("wkv7", True, [129, 129, 128, 129]), ("wkv6", False, [127, 257, 0, 129])],
)
def test_each_border_of_a_packed_batch_has_its_own_span_state(name, carried, lengths):
    """The borders lie as close as they can, and the last takes the buffer's last place."""
    op = multihead_op(name, 64)
    assert_packed_matches_float64(cuda_backend(), op, lengths, 64, 0, carried)


@pytest.mark.gpu
@slow
@each_recurrence
def test_a_long_window_does_not_drift(name):
    assert_matches_float64(cuda_backend(), multihead_op(name, 64), (1, 1100, 64))


@pytest.mark.gpu
@slow
@each_recurrence
@pytest.mark.parametrize(
    "decays",
    [
        torch.tensor([-100.0, -60, -20, -10, -5, 0, 1, 2, 2.9, 3, 4, 6, 10, 30, 60, 100]).repeat(4),
        torch.linspace(-1, 2.9, 64),  # where the decay's gradient is a small difference
    ],
    ids=["from nothing to everything", "all strong"],
)
def test_extreme_decays(name, decays):
    op = multihead_op(name, 64)
    inputs = [decays[None], *random_inputs(op, (1, 260, 64), torch.float32)[1:]]
    expected = results(ReferenceBackend(), op, inputs, None, in_float64=True)
    for key, value in results(cuda_backend(), op, inputs, None).items():
        assert_close(key, value, expected[key])


def leaves_on(device, op, dtype=torch.float32):
    inputs = random_inputs(op, (1, 11, 64), torch.float32)
    return [x.to(device, dtype).requires_grad_() for x in inputs]


@pytest.mark.gpu
@slow
@each_recurrence
@pytest.mark.parametrize("used", [0, 1], ids=["output", "state"])
def test_a_loss_of_only_one_result(name, used):
    backend, op = cuda_backend(), multihead_op(name, 64)
    ours, exact = leaves_on(backend.device, op), leaves_on("cpu", op, torch.float64)
    found, expected = (
        torch.autograd.grad(on.run(op, *x)[used].sum(), x, materialize_grads=True)
        for on, x in ((backend, ours), (ReferenceBackend(), exact))
    )
    for item, value, truth in zip(op.inputs, found, expected, strict=True):
        assert_close(item.name, value, truth)


@pytest.mark.gpu
@slow
@each_recurrence
def test_inference_gives_the_same_bits(name):
    backend, op = cuda_backend(), multihead_op(name, 64)
    inputs = leaves_on(backend.device, op)
    with torch.inference_mode():
        found = backend.run(op, *inputs)
    assert all(map(torch.equal, found, backend.run(op, *inputs)))


class TorchCalls(TorchDispatchMode):
    """Those that would launch work or read a value."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if not function.is_view and "empty" not in function.__name__:
            self.names.append(function.__name__)
        return function(*arguments, **options or {})


@pytest.mark.gpu
@slow
@each_recurrence
def test_the_glue_only_sums_the_table_s_gradient(name):
    backend, op = cuda_backend(), multihead_op(name, 64)
    inputs = leaves_on(backend.device, op)
    grad = torch.ones_like(inputs[-1])
    with TorchCalls() as calls:
        torch.autograd.grad(backend.run(op, *inputs)[0], inputs, grad)
    assert calls.names == ["sum.dim_IntList"]


@slow
@emulated
@pytest.mark.parametrize("name", ["wkv6", "wkv7"])
@pytest.mark.parametrize("order", emulator.ORDERS)
def test_every_thread_order(name, order):
    backend = emulator.EmulatedBackend(order=order)
    for case in CASES:
        assert_tiles_match_float64(backend, name, case, (1, 139, 64))


@pytest.mark.slow
@slow
@emulated
def test_a_sum_that_several_lanes_store_is_a_race():
    result = run_sanitized("thread", ("if (group % COPIES == 0) results", "results"))
    assert result.returncode != 0
    assert "data race" in result.stderr
    assert "wkv_consumer" in result.stderr


@pytest.mark.slow
@slow
@each_recurrence
@pytest.mark.parametrize(
    ("arch", "dtype"), [(70, torch.float16), (80, torch.float32), (90, torch.bfloat16)], ids=str
)
def test_compiles_without_stack_or_spills(name, arch, dtype):
    if arch not in cuda.nvrtc.architectures():
        pytest.skip("CUDA 13 cannot target sm_70")
    for tile in {tile for heads in (1, 999) for tile in wkv_tiles.choose_tiles(heads, 80, arch)}:
        op = wkv_tiles.TILED_BUILDS[name, tile].op
        options = cuda.defines(op, dtype, 1024)
        log = cuda.nvrtc.compile_cubin("wkv_tiled.cu", cuda.sources(op), options, arch).log
        assert set(re.findall(r"(\d+) bytes (?:stack frame|spill \w+)", log)) == {"0"}
        assert "warning" not in log


@pytest.mark.parametrize(
    ("card", "heads", "by_value", "by_key"),
    [
        (H100, 3 * 12, wkv_tiles.BY_VALUE_FEW_HEADS, wkv_tiles.BY_KEY),
        (H100, 4 * 32, wkv_tiles.BY_VALUE, wkv_tiles.BY_KEY),
        (V100, 1 * 12, wkv_tiles.BY_VALUE_FEW_HEADS, wkv_tiles.BY_KEY_VOLTA),
        (V100, 3 * 12, wkv_tiles.BY_VALUE_VOLTA, wkv_tiles.BY_KEY_VOLTA),
    ],
)
def test_tiles_follow_the_card(card, heads, by_value, by_key):
    assert wkv_tiles.choose_tiles(heads, *card) == (by_value, by_key)


@emulated
def test_the_backend_asks_the_card_for_its_sms():
    assert cuda_backend().sm_count == 80
