"""Muon agrees with torch's, and its checkpoints hold its state by weight name."""

import copy
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from rwkvtrain.config.settings import Settings
from rwkvtrain.engine import muon, optimizers
from tests import worker
from tests.models.live import live_model
from tests.runs import TINY, assert_same_bits, curve, refused, tiny_flags


@given(st.integers(2, 24), st.integers(2, 24), st.sampled_from([1e-9, 1.0, 1e9]))
def test_singular_values_come_near_one_and_vectors_stay(rows, columns, size):
    torch.manual_seed(rows * columns)
    left, _, right = torch.linalg.svd(torch.randn(rows, columns), full_matrices=False)
    matrix = left * torch.linspace(0.05, 1, len(right)) @ right * size
    (found,) = muon.newton_schulz(matrix[None], torch.float32)
    values = left.T @ found @ right.T
    assert 0.65 < values.diag().min() <= values.diag().max() < 1.25
    torch.testing.assert_close(values, values.diag().diag(), atol=1e-3, rtol=0)


def test_fp16_is_enough_and_zero_stays_zero():
    torch.manual_seed(0)
    stack = torch.stack(
        [1e-7 * torch.randn(32, 96), 1e6 * torch.randn(32, 96), torch.zeros(32, 96)]
    )
    exact, narrow = (muon.newton_schulz(stack, t).float() for t in (torch.float32, torch.float16))
    assert (narrow - exact).norm() < 0.02 * exact.norm()
    assert not narrow[2].any()


@pytest.mark.parametrize("size", [1e-20, 1e-25, 1e-35, 1e-42])
def test_faded_momentum_moves_nothing(size):
    assert muon.newton_schulz(torch.full((1, 8, 16), size), torch.float32).abs().max() < 1e-4


def test_it_steps_as_torch_s_muon_and_adamw_do():
    settings = Settings(optimizer="muon", lr_init=0.01, weight_decay=0.1, load_model="any")
    ours = live_model("RWKV-6")
    first, theirs = copy.deepcopy(ours.state_dict()), copy.deepcopy(ours)
    weights, matrices = ours.trainable_parameters(), theirs.trained_block_matrices()
    assert {name.split(".", 2)[2] for name in matrices} == {
        *(f"att.{name}.weight" for name in ("receptance", "key", "value", "output", "gate")),
        *(f"ffn.{name}.weight" for name in ("receptance", "key", "value")),
    }
    optimizer = optimizers.make_optimizer(optimizers.parameter_groups(ours, settings), settings)
    optimizer.set_matrix_shards(
        lambda name: muon.MatrixShard((w := weights[name]).shape, w, 0, slice(0, w.numel())),
        torch.device("cpu"),
    )
    optimizer.inner.state |= {w: optimizer.blank_state(w) for w in weights.values()}
    others = [g for g in optimizers.parameter_groups(theirs, settings) if not g["matrices"]]
    references = [
        torch.optim.Muon(matrices.values(), 0.01, 0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, 0.01, (0.9, 0.99)),
    ]
    for _ in range(3):
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            other.grad = torch.randn_like(other)
            mine.grad = 4 * other.grad
        optimizer.update(grad_scale=torch.tensor(4.0), found_inf=torch.tensor(False))
        for reference in references:
            reference.step()
    for name, expected in theirs.trainable_parameters().items():
        allowed = 0.05 if name in matrices else 1e-4  # torch's iterates in bf16
        assert (weights[name] - expected).norm() < allowed * (expected - first[name]).norm(), name


@pytest.mark.parametrize("model_type", ["RWKV-7", "GPT"])
def test_it_learns_skips_an_overflow_and_resumes_to_the_same_bits(tmp_path, text_file, model_type):
    flags = TINY | {"data_file": text_file, "model_type": model_type, "optimizer": "muon"}
    flags |= {"max_steps": 8, "overflow_at": [3], "lr_init": 0.01}
    worker.run(**flags, proj_dir=tmp_path / "alone")
    worker.run(**flags, proj_dir=tmp_path / "resumed", signal_at=4)
    worker.run(**flags, proj_dir=tmp_path / "resumed", resume=True)
    assert_same_bits(tmp_path / "alone", tmp_path / "resumed")
    assert curve(tmp_path / "alone")[-1] < curve(tmp_path / "alone")[0] - 0.3

    last = tmp_path / "alone/checkpoints/step-00000008"
    weights, state = (load_file(last / f"{name}.safetensors") for name in ("model", "optimizer"))
    stepped = [name for name in weights if f"{name}.momentum" in state]
    assert len(stepped) == (8 if model_type == "GPT" else 12)
    assert all(state[f"{name}.momentum"].shape == weights[name].shape for name in stepped)
    assert len(state) == 2 * len(weights) - len(stepped)
    assert json.loads((last / "state.json").read_text())["format"] >= 3


def test_the_gradient_is_clipped_and_the_update_is_not(tmp_path, text_file):
    flags = TINY | {"data_file": text_file, "model_type": "GPT", "optimizer": "muon"}
    name, found = "transformer.h.0.mlp.c_fc.weight", {}
    for clip in (0, 0.01):
        worker.run(**flags, max_steps=1, grad_clip=clip, proj_dir=tmp_path / str(clip))
        saved = tmp_path / str(clip) / "checkpoints/step-00000001"
        found[clip] = load_file(saved / "model.safetensors") | load_file(
            saved / "optimizer.safetensors"
        )
    shrunk = found[0.01][f"{name}.momentum"].norm() / found[0][f"{name}.momentum"].norm()
    assert shrunk == pytest.approx(0.01 / curve(tmp_path / "0", "grad_norm")[0], rel=1e-3)
    torch.testing.assert_close(found[0.01][name], found[0][name], atol=1e-6, rtol=0)


def test_what_cannot_work_is_refused(tmp_path, text_file, capsys):
    pytest.importorskip("deepspeed")
    words = ["finetune", *tiny_flags(tmp_path / "run", text_file, optimizer="muon")]
    assert "ZeRO-3 splits" in refused(capsys, *words, "--deepspeed=zero3")
    theirs = {"zero_optimization": {"stage": 2}, "optimizer": {"type": "AdamW"}}
    (path := tmp_path / "zero.json").write_text(json.dumps(theirs))
    assert "asks for AdamW" in refused(capsys, *words, "--deepspeed", path)
