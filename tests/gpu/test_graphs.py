"""CUDA graphs on one card: replays train as eager steps do, and a run survives their failure."""

import json
import sys
import weakref

import pytest
import torch

from rwkvtrain.base.errors import UserError
from rwkvtrain.config.flags import parse
from rwkvtrain.engine import graph_setup, graphs
from rwkvtrain.engine.base import Engine
from rwkvtrain.engine.graph_pool import GraphPool
from rwkvtrain.engine.train_module import TrainModule
from rwkvtrain.models import interface
from rwkvtrain.models.adapters import lora
from rwkvtrain.objectives.next_token import NextTokenObjective
from rwkvtrain.tools.bench.steps import live_model
from tests import simulator
from tests.gpu.helpers import LOADED, SMALL, SPIKING, assert_replays_follow, run
from tests.runs import as_flags, assert_same_bits, curve, execute

CASES = {
    "SpikeGPT, accumulating": SPIKING | {"grad_accum": 2},
    "RWKV-4 with Muon under ZeRO-2": {"optimizer": "muon", "deepspeed": "zero2", "dropout": 0.1},
    "RWKV-5": {"model_type": "RWKV-5", "dropout": 0.1},
    "RWKV-6": {"model_type": "RWKV-6", "dropout": 0.1},
    "RWKV-7 with grad_cp": {"model_type": "RWKV-7", "grad_cp": True, "dropout": 0.1},
    "GPT with dropout": {"model_type": "GPT", "dropout": 0.1, "grad_accum": 2},
    "GPT with grad_cp": {"model_type": "GPT", "grad_cp": True},
}


@pytest.fixture
def checked_gradients(monkeypatch):
    """The samples of the eager step that each replay is compared with."""
    samples, real = [], graph_setup._agree

    def agree(expected, found):
        samples.extend(expected.values())
        return real(expected, found)

    monkeypatch.setattr(graph_setup, "_agree", agree)
    return samples


def both_ways(folder, text_file, **settings):
    run(folder / "eager", text_file, cuda_graphs="off", **settings)
    run(folder / "replayed", text_file, cuda_graphs="on", signal_at=2, **settings)
    run(folder / "replayed", text_file, cuda_graphs="on", resume=True, **settings)
    assert_replays_follow(folder / "replayed", folder / "eager")


@pytest.mark.parametrize("case", CASES)
def test_replays_follow_eager_steps_across_a_resume(case, tmp_path, text_file, checked_gradients):
    both_ways(tmp_path, text_file, **CASES[case])
    # A new model has matrices of zeros, and the check at the start must see behind them.
    assert all(sample.count_nonzero() > 0.1 * len(sample) for sample in checked_gradients)


def test_saved_lerps_and_a_merged_backward_follow_the_plain_ways(tmp_path, text_file, monkeypatch):
    """Both begin at sizes that are too large to simulate with values."""
    base = run(tmp_path / "base", text_file, device="cpu", kernel="auto").final
    jobs = {"pairs": SPIKING, "merged": LOADED | {"load_model": base, "lora_rank": 2}}
    for name, settings in jobs.items():
        run(tmp_path / f"{name}-plain", text_file, cuda_graphs="off", **settings)
    monkeypatch.setattr(interface, "_WIDE", 0)
    monkeypatch.setattr(lora, "_is_worth_merging", lambda _: True)
    for name, settings in jobs.items():
        run(tmp_path / name, text_file, cuda_graphs="on", **settings)
        for key in ("loss", "grad_norm"):
            plain = curve(tmp_path / f"{name}-plain", key)
            assert curve(tmp_path / name, key) == pytest.approx(plain, rel=2e-3)


@pytest.mark.parametrize(
    "adapter",
    [{"lora_rank": 2, "lora_dropout": 0.1, "grad_cp": True}, {"tune_state": True}],
    ids=str,
)
def test_adapters_replay_too(adapter, tmp_path, text_file, checked_gradients):
    base = run(tmp_path / "base", text_file, model_type="RWKV-7", device="cpu", kernel="auto").final
    both_ways(tmp_path, text_file, load_model=base, **LOADED, **adapter)
    assert all(sample.count_nonzero() > 0.9 * len(sample) for sample in checked_gradients)


def test_gradients_reach_the_engine_while_backward_goes_on(monkeypatch):
    settings, card = parse("finetune", as_flags(**SMALL | {"n_layer": 4})), torch.device("cuda", 0)
    train_module = TrainModule(NextTokenObjective(live_model(settings, card)), [], torch.float16)
    replays, real_replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(real_replay(g)))
    batch = graph_setup._static_batch(train_module, settings, card, 1)
    graph_setup._eager_samples(train_module, batch)  # as in a run: the self-check has to sync
    captured = graphs.capture(train_module, [batch], GraphPool(card))[0]
    replays_before = set()
    for parameter in train_module.parameters():
        parameter.register_post_accumulate_grad_hook(lambda _: replays_before.add(len(replays)))
    captured.replay(batch)[0].backward()
    assert len(replays_before) == len(replays) - 1 > 5


def test_chats_that_are_not_packed_run_without_them_or_padded(tmp_path, capsys):
    rows = ({"prompt": "x" * n, "response": "y" * (n % 7 + 1)} for n in range(1, 12))
    (path := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run(tmp_path / "auto", path, ctx_len=48, packing="off")
    assert "CUDA graphs: off; the examples are not packed" in capsys.readouterr().out
    run(tmp_path / "on", path, ctx_len=48, packing="off", cuda_graphs="on")
    assert curve(tmp_path / "on") == pytest.approx(curve(tmp_path / "auto"), rel=1e-4)


@pytest.fixture(scope="module")
def eager(tmp_path_factory, text_file):
    folder = tmp_path_factory.mktemp("eager") / "run"
    return run(folder, text_file, cuda_graphs="off", **SPIKING).proj_dir


def with_a_frozen_seed(self, batch, real=TrainModule.forward):
    """Each capture keeps the seeds of its warm-up, as it would if the host read them."""
    if torch.cuda.is_current_stream_capturing():
        return real(self, batch._replace(dropout_seeds=self.seeds_before))
    if batch.dropout_seeds is not None:
        self.seeds_before = batch.dropout_seeds.clone()
    return real(self, batch)


def run_out_of_memory(*_):
    raise torch.OutOfMemoryError


def read_a_value(self, *batch, real=NextTokenObjective.forward):
    loss = real(self, *batch)
    loss.metric_sums.item()
    return loss


def spoil_the_capture(self, *batch, real=NextTokenObjective.forward):
    results = real(self, *batch)
    if torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize()
    return results


@pytest.mark.xdist_group("failed graphs")
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ((TrainModule, "forward", with_a_frozen_seed), "a replay gave other gradients"),
        ((GraphPool, "begin_capture", run_out_of_memory), "they need more memory than is free"),
        ((NextTokenObjective, "forward", read_a_value), "this model could not be captured"),
        ((NextTokenObjective, "forward", spoil_the_capture), "this model could not be captured"),
    ],
    ids=["frozen seed", "no memory", "a wait", "rejected by the driver"],
)
def test_auto_goes_on_without_them(fault, said, eager, monkeypatch, tmp_path, text_file, capsys):
    alive, pools = weakref.WeakSet(), []
    real_capture, real_step = graphs.CapturedGraphs._capture, Engine.train_step

    def watched_capture(self, module, pool):
        alive.add(self)
        pools.append(pool._pool)
        real_capture(self, module, pool)

    def step(self, *arguments):
        assert not alive
        assert not any(part["segment_pool_id"] in pools for part in torch.cuda.memory_snapshot())
        return real_step(self, *arguments)

    monkeypatch.setattr(*fault)
    monkeypatch.setattr(graphs.CapturedGraphs, "_capture", watched_capture)
    monkeypatch.setattr(Engine, "train_step", step)
    run(tmp_path / "auto", text_file, **SPIKING)
    assert f"CUDA graphs: off; {said}" in capsys.readouterr().out
    assert_same_bits(eager, tmp_path / "auto")
    assert torch.rand(1, device="cuda") < 1
    with pytest.raises(UserError, match=said):
        run(tmp_path / "on", text_file, cuda_graphs="on", **SPIKING)


@pytest.mark.xdist_group("failed graphs")
def test_a_frozen_seed_would_fail_the_comparison_of_runs(eager, monkeypatch, tmp_path, text_file):
    monkeypatch.setattr(TrainModule, "forward", with_a_frozen_seed)
    monkeypatch.setattr(graph_setup, "_agree", lambda *_: True)
    run(tmp_path / "frozen", text_file, cuda_graphs="on", **SPIKING)
    with pytest.raises(AssertionError):
        assert_replays_follow(tmp_path / "frozen", eager)


REJECTED = """
import torch
from rwkvtrain.engine.graph_pool import GraphPool

pool = GraphPool(torch.device("cuda", 0))
try:
    with pool.side_stream():
        pool.begin_capture()
        torch.ones(1, device="cuda")
        torch.cuda.synchronize()
except RuntimeError:
    torch.cuda.empty_cache()
    print(torch.cuda.memory_reserved() <= 2 << 20)
"""


def test_a_process_exits_well_after_a_rejected_capture():
    result = execute([sys.executable, "-c", REJECTED], on_gpu=True)
    assert (result.returncode, result.stdout) == (0, "True\n"), result.stderr


@pytest.mark.skipif(simulator.is_on(), reason="the simulator cannot run Triton's kernels")
@pytest.mark.slow
def test_compiled_blocks_follow_eager_ones(tmp_path, text_file):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs an Ampere card or newer")
    for name in ("ordinary", "compiled"):
        run(
            tmp_path / name,
            text_file,
            model_type="GPT",
            precision="fp32",
            compile=name == "compiled",
        )
    assert curve(tmp_path / "compiled") == pytest.approx(curve(tmp_path / "ordinary"), rel=1e-4)
