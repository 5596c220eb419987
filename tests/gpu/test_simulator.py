"""The simulator notices each planted fault, and none in its mended twin."""

import pytest
import torch

from rwkvtrain.engine.flat import FlatParameter
from tests import simulator
from tests.gpu.helpers import SMALL, needs_two_cards, run
from tests.runs import launch_many

pytestmark = pytest.mark.simulated_only


def kinds_of_faults():
    torch.cuda.synchronize()
    return {fault.partition(":")[0] for fault in simulator.take_faults()}


@pytest.mark.parametrize("waits", [True, False])
def test_a_read_on_another_stream_needs_a_wait(waits):
    side, x = torch.cuda.Stream(), torch.ones(4, device="cuda") + 1
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x * 2
    assert kinds_of_faults() == (set() if waits else {"race"})


@pytest.mark.parametrize("is_announced", [True, False])
def test_memory_in_use_on_another_stream_must_not_be_handed_out_again(is_announced):
    side, x = torch.cuda.Stream(), torch.ones(4, device="cuda")
    address = x.data_ptr()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sin()
    if is_announced:
        x.record_stream(side)
    del x
    assert (torch.zeros(4, device="cuda").data_ptr() == address) != is_announced
    assert kinds_of_faults() == (set() if is_announced else {"race"})


@pytest.mark.parametrize("size", [4, 1 << 22], ids=["kept by the allocator", "given back"])
@pytest.mark.parametrize("is_kept", [True, False])
def test_a_replay_needs_its_buffers(is_kept, size):
    buffers = [torch.ones(size, device="cuda")]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        buffers[0] * 2
    if not is_kept:
        buffers.clear()
        torch.cuda.empty_cache()
    graph.replay()
    assert kinds_of_faults() == (set() if is_kept else {"stale buffer"})


def test_a_replay_reads_its_buffers_anew_and_keeps_the_host_s_numbers():
    x, factor = torch.ones(4, device="cuda"), torch.tensor(2)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = x * factor
    x.fill_(5)
    factor.fill_(3)
    graph.replay()
    assert y.tolist() == [10] * 4


def test_a_copy_to_pinned_memory_arrives_only_after_a_wait():
    host = torch.zeros(4).pin_memory().copy_(torch.ones(4, device="cuda"), non_blocking=True)
    assert host.tolist() == [0] * 4
    torch.cuda.synchronize()
    assert host.tolist() == [1] * 4


def test_a_stale_buffer_in_a_real_run(tmp_path, text_file, monkeypatch):
    def cast_into_new_memory(flat, real=FlatParameter.cast_weights):
        flat._compute_copy = None
        real(flat)
        with torch.no_grad():
            flat.bind_views()

    monkeypatch.setattr(FlatParameter, "cast_weights", cast_into_new_memory)
    run(tmp_path / "run", text_file, max_steps=2, cuda_graphs="on")
    assert kinds_of_faults() == {"stale buffer"}


@needs_two_cards
def test_a_missing_wait_in_a_real_run(tmp_path, text_file):
    settings = SMALL | {"proj_dir": tmp_path / "run", "data_file": text_file, "max_steps": 1}
    settings |= {"deepspeed": "zero2", "cuda_graphs": "off", "model_type": "GPT"}
    launch_many(2, [settings | {"omits_waits": True}], tmp_path)
    assert kinds_of_faults() == {"race"}
