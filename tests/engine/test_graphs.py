"""What CUDA graphs would record is safe to replay. The recorder here is tests/replaying.py."""

import json
import weakref

import pytest
import torch
from torch.utils._pytree import tree_leaves

from rwkvtrain.base.errors import UserError
from rwkvtrain.config.flags import parse
from rwkvtrain.engine import capture, graphs
from rwkvtrain.engine.base import Engine
from rwkvtrain.engine.trainee import Trainee
from rwkvtrain.models.loss import Objective
from rwkvtrain.models.spec import GPT, ModelSpec
from rwkvtrain.tools.bench.steps import live_model
from tests import worker
from tests.conftest import cpu_backend, cuda_backend
from tests.replaying import Replayer, standing_in
from tests.runs import TINY, as_flags, assert_same_bits, curve, launch_many, train

HEADS = {"n_embd": 32, "head_size": 16}
SPIKING = {"model_type": "SpikeGPT", "dropout": 0.2}
CASES = {
    "SpikeGPT in fp16, accumulating": SPIKING | {"precision": "fp16", "grad_accum": 2},
    "RWKV-7 with grad_cp": {"model_type": "RWKV-7", "grad_cp": True, "dropout": 0.1} | HEADS,
    "RWKV-6 in bf16": {"model_type": "RWKV-6", "precision": "bf16"} | HEADS,
    "GPT with grad_cp": {"model_type": "GPT", "grad_cp": True} | HEADS,
}


def both_ways(folder, text_file, **settings):
    train(folder / "eager", text_file, **settings)
    with standing_in(recorder := Replayer()):
        train(folder / "replayed", text_file, cuda_graphs="on", **settings)
    assert recorder.replays >= 2 * 8  # a forward and a backward for each step
    assert_same_bits(folder / "eager", folder / "replayed")


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_replays_train_to_the_same_bits(case, tmp_path, text_file, capsys):
    both_ways(tmp_path, text_file, **CASES[case])
    assert "CUDA graphs: on" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("adapter", [{"lora_rank": 2}, {"tune_state": True}], ids=str)
def test_adapters_replay_too(adapter, tmp_path, text_file):
    base = train(tmp_path / "base", text_file, model_type="RWKV-7", **HEADS).final
    both_ways(tmp_path, text_file, load_model=base, n_layer=None, n_embd=None, **adapter)


@pytest.mark.slow
def test_replays_under_ddp_and_zero(tmp_path, text_file):
    (stage_1 := tmp_path / "zero1.json").write_text('{"zero_optimization": {"stage": 1}}')
    engines = {"ddp": {}, "zero1": {"deepspeed": stage_1}, "zero2": {"deepspeed": "zero2-v100"}}
    common = TINY | SPIKING | {"data_file": text_file, "max_steps": 5, "grad_accum": 2}
    runs = [
        common | more | {"proj_dir": tmp_path / f"{name}-{mode}", "cuda_graphs": mode}
        for name, more in engines.items()
        for mode in ("on", "off")
    ]
    runs.append(common | {"proj_dir": tmp_path / "one-fails", "replays_on": [0]})
    result = launch_many(2, [{"replays_on": [0, 1]} | run for run in runs], tmp_path)
    for name in engines:
        assert_same_bits(tmp_path / f"{name}-on", tmp_path / f"{name}-off")
    assert "CUDA graphs: off; another process could not use them" in result.stdout
    assert_same_bits(tmp_path / "one-fails", tmp_path / "ddp-off")


def recorded_calls(backend, model_type, seed):
    """Each call of a batch, with its host values, and with only the shapes of its tensors."""
    flags = TINY | HEADS | {"model_type": model_type, "batch_size": 1, "ctx_len": 8}
    settings = parse("finetune", as_flags(**flags))
    model = live_model(settings, torch.device("cpu"))
    model.backend, model.dropout = backend, 0.2
    trainee, recorder = Trainee(Objective(model, 1e-4), [], torch.float16), Replayer(type(backend))
    batch = capture._random_batch(trainee, settings, torch.device("cpu"), seed)
    with recorder.session():
        trainee.run(batch)[0].backward(batch.scale)
        trainee.zero_grad()
        recorder.begin()
        trainee.run(batch)[0].backward(batch.scale)
    leaves = tree_leaves([call[:3] for call in recorder.calls])
    return [x.shape if isinstance(x, torch.Tensor) else x for x in leaves]


@pytest.mark.parametrize("model_type", ["SpikeGPT", "RWKV-4", "RWKV-5", "RWKV-6", "RWKV-7"])
@pytest.mark.parametrize(
    "make",
    [cpu_backend, pytest.param(cuda_backend, marks=pytest.mark.slow)],
    ids=["cpu", "emulated"],
)
def test_data_seed_and_scale_change_no_call_and_no_host_value(make, model_type):
    first, second = (recorded_calls(make(), model_type, seed) for seed in (1, 2))
    assert len(first) > 300
    assert first == second


@pytest.fixture
def frozen_seed(monkeypatch):
    """The planted fault: a seed that the host reads, as a recording would keep it."""
    real, kept = Trainee.run, {}

    def run(self, batch):
        kept.setdefault(id(batch.seeds), (batch.seeds, batch.seeds.tolist()))
        return real(self, batch._replace(seeds=torch.tensor(kept[id(batch.seeds)][1]).int()))

    monkeypatch.setattr(Trainee, "run", run)


@pytest.mark.slow
def test_a_frozen_seed_fails_the_check_at_the_start(frozen_seed, tmp_path, text_file, capsys):
    train(tmp_path / "eager", text_file, **SPIKING)
    with standing_in():
        train(tmp_path / "auto", text_file, **SPIKING)
        with pytest.raises(UserError, match="a replay gave other gradients"):
            train(tmp_path / "on", text_file, cuda_graphs="on", **SPIKING)
    assert "CUDA graphs: off; a replay gave other gradients" in capsys.readouterr().out
    assert_same_bits(tmp_path / "eager", tmp_path / "auto")


def test_a_frozen_seed_fails_the_comparison_of_runs(frozen_seed, monkeypatch, tmp_path, text_file):
    monkeypatch.setattr(capture, "_agree", lambda *_: True)
    with pytest.raises(AssertionError, match="not equal"):
        both_ways(tmp_path, text_file, **SPIKING)


def run_out_of_memory(*_):
    raise torch.OutOfMemoryError


def wait_for_the_device(self, *batch, real=Objective.forward):
    loss, entropy = real(self, *batch)
    entropy.item()
    return loss, entropy


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ((Replayer, "end", run_out_of_memory), "they need more memory than is free"),
        ((Objective, "forward", wait_for_the_device), "this model could not be recorded"),
    ],
)
def test_auto_goes_on_without_them(fault, said, monkeypatch, tmp_path, text_file, capsys):
    train(tmp_path / "eager", text_file, **SPIKING)
    monkeypatch.setattr(*fault)
    with standing_in():
        train(tmp_path / "auto", text_file, **SPIKING)
    assert f"CUDA graphs: off; {said}" in capsys.readouterr().out
    assert_same_bits(tmp_path / "eager", tmp_path / "auto")


def test_rejected_graphs_are_freed_before_the_first_step(monkeypatch, tmp_path, text_file):
    made, alive = weakref.WeakSet(), []
    real_record, real_step = graphs.CapturedBatch._record, Engine.train_step

    def record(self, *arguments):
        made.add(self)
        real_record(self, *arguments)
        alive.append(len(made))

    def step(self, *arguments):
        alive.append(len(made))
        return real_step(self, *arguments)

    monkeypatch.setattr(graphs.CapturedBatch, "_record", record)
    monkeypatch.setattr(Engine, "train_step", step)
    monkeypatch.setattr(capture, "_agree", lambda *_: False)
    with standing_in():
        train(tmp_path, text_file, max_steps=1)
    assert alive == [1, 0]


@pytest.mark.slow
def test_chats_run_without_them_or_padded(tmp_path, capsys):
    turns = ([("user", "x" * n), ("assistant", "y" * (n % 7 + 1))] for n in range(1, 30))
    chats = ({"messages": [{"role": r, "content": c} for r, c in chat]} for chat in turns)
    (path := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    with standing_in():
        train(tmp_path / "auto", path, ctx_len=64)
        assert "CUDA graphs: off; the examples differ in length" in capsys.readouterr().out
        train(tmp_path / "on", path, ctx_len=64, cuda_graphs="on")
    assert curve(tmp_path / "on") == pytest.approx(curve(tmp_path / "auto"), rel=1e-5)


@pytest.mark.slow
def test_a_run_resumes_to_the_same_bits_with_or_without(tmp_path, text_file):
    flags = TINY | SPIKING | {"data_file": text_file, "max_steps": 6}
    worker.run(proj_dir=tmp_path / "alone", **flags)
    worker.run(proj_dir=tmp_path / "resumed", signal_at=3, **flags)
    worker.run(
        proj_dir=tmp_path / "resumed", resume=True, replays_on=[0], cuda_graphs="on", **flags
    )
    assert_same_bits(tmp_path / "alone", tmp_path / "resumed")


def test_gradients_reach_the_engine_while_backward_goes_on():
    settings = parse("finetune", as_flags(**TINY | {"n_layer": 6}))
    trainee = Trainee(Objective(live_model(settings, torch.device("cpu"))), [])
    batch, recorder = capture._random_batch(trainee, settings, torch.device("cpu"), 1), Replayer()
    captured = graphs.CapturedBatch(trainee, trainee.run, batch, recorder)
    replays_before = []
    for parameter in trainee.parameters():
        parameter.register_post_accumulate_grad_hook(
            lambda _: replays_before.append(recorder.replays)
        )
    captured.replay(batch)[0].backward()
    assert len(set(replays_before)) == recorder.replays - 1 > 5


@pytest.mark.parametrize(
    ("flags", "given", "said"),
    [
        ({}, {"on_gpu": False}, "need a GPU"),
        ({}, {"stage": 3}, "ZeRO-3"),
        ({"segment_len": 8}, {}, "--segment_len"),
        ({"dropout": 0.1}, {}, "dropout"),
        ({"cuda_graphs": "off"}, {}, "is off"),
    ],
)
def test_the_run_says_why_not(flags, given, said):
    usual = {"on_gpu": True, "stage": 2, "spec": ModelSpec(GPT, 2, 8, 256)}
    assert capture.obstacle(parse("finetune", []), capture.Circumstances(**usual)) is None
    settings = parse("finetune", as_flags(**flags))
    assert said in capture.obstacle(settings, capture.Circumstances(**usual | given))
