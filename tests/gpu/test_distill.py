"""Distillation on a card: teacher, student and divergence in one graph."""

import json

import pytest
import torch

import rwkvtrain
from rwkvtrain.data.readers.english import english_text
from rwkvtrain.objectives.objective import TEACHERS
from rwkvtrain.planning import batching
from tests.gpu.helpers import assert_replays_follow
from tests.models.live import live_model
from tests.overflowing import widened_in
from tests.runs import curve
from tests.training.test_distill import write_teacher

CASES = {
    "a transformer teaches SpikeGPT": {"model_type": "SpikeGPT", "distill_beta": 0.5, "dropout": 0},
    "RWKV-7 in four bits teaches GPT": {"model_type": "GPT", "head_size": 8, "quant": "nf4"},
}


@pytest.mark.parametrize("case", CASES)
def test_replayed_steps_follow_eager_ones_and_the_cpu(case, tmp_path, capsys):
    chats = ({"prompt": f"{n}?", "response": "yes " * (1 + n % 3)} for n in range(8))
    (data := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    if "RWKV-7" in case:
        torch.save(live_model("RWKV-7").state_dict(), teacher := tmp_path / "teacher.pth")
    else:
        teacher = write_teacher(tmp_path / "teacher", initializer_range=0.3)
    flags = {"objective": "distill", "teacher_model": teacher, "data_file": data, "batch_size": 2}
    flags |= {"n_layer": 1, "n_embd": 16, "max_steps": 2, "on_policy": 0.5, "max_new_tokens": 3}
    flags |= {"nll_weight": 0.5, **CASES[case]}
    for name, graphs in (("eager", "off"), ("replayed", "on")):
        rwkvtrain.finetune.run(**flags, kernel="cuda", cuda_graphs=graphs, proj_dir=tmp_path / name)
    assert "Packing: off" not in capsys.readouterr().out
    assert_replays_follow(tmp_path / "replayed", tmp_path / "eager")
    rwkvtrain.finetune.run(**flags, device="cpu", proj_dir=tmp_path / "cpu")
    for key in ("loss", "nll", "teacher_nll"):
        first = (curve(tmp_path / name, key)[0] for name in ("replayed", "cpu"))
        assert next(first) == pytest.approx(next(first), rel=5e-3)


def test_a_teacher_that_overflows_is_widened_inside_the_graphs(text_file, tmp_path):
    teacher = live_model("RWKV-7")
    teacher.blocks[1].ffn.key.weight.data *= 1e3
    torch.save(teacher.state_dict(), tmp_path / "teacher.pth")
    flags = {"objective": "distill", "teacher_model": tmp_path / "teacher.pth", "n_layer": 1}
    flags |= {"n_embd": 16, "data_file": text_file, "ctx_len": 8, "batch_size": 2, "max_steps": 2}
    rwkvtrain.finetune.run(**flags, cuda_graphs="on", precision="fp16", proj_dir=tmp_path / "card")
    rwkvtrain.finetune.run(**flags, device="cpu", proj_dir=tmp_path / "cpu")
    assert min(curve(tmp_path / "card", "widened")) > 0
    assert curve(tmp_path / "card") == pytest.approx(curve(tmp_path / "cpu"), rel=0.02)


def test_the_search_for_a_batch_has_the_widened_layers_of_both(tmp_path, monkeypatch):
    teacher = live_model("RWKV-7")
    teacher.blocks[1].ffn.key.weight.data *= 1e3
    torch.save(teacher.state_dict(), tmp_path / "teacher.pth")
    (text := tmp_path / "text.txt").write_text(english_text()[:400], encoding="utf-8")
    tried = set()

    def try_batch(objective, *others, real=batching.try_batch):
        tried.add(frozenset(objective.widened))
        real(objective, *others)

    monkeypatch.setattr(batching, "try_batch", try_batch)
    flags = {"objective": "distill", "teacher_model": tmp_path / "teacher.pth", "data_file": text}
    flags |= {"load_model": tmp_path / "teacher.pth", "ctx_len": 8, "max_steps": 1}
    flags |= {"batch_size": "auto", "global_batch": 2, "precision": "fp16", "cuda_graphs": "off"}
    rwkvtrain.finetune.run(**flags, proj_dir=tmp_path / "run")
    widened = widened_in(tmp_path / "run")
    assert {name.startswith(TEACHERS) for name in widened} == {False, True}
    assert tried == {frozenset(widened)}
