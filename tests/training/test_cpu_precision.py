"""--precision auto on a CPU, and the models that 16 bits would harm."""

import pytest
import torch

import rwkvtrain
from rwkvtrain.base import hardware, provenance
from rwkvtrain.data.readers.english import english_text
from tests import served
from tests.runs import assert_same_bits, curve, final_weights


@pytest.fixture
def run(tmp_path, monkeypatch):
    (text := tmp_path / "text.txt").write_text(english_text()[:400], encoding="utf-8")

    def train(name, has_bf16=True, **flags):
        """Returns its precision."""
        monkeypatch.setattr(hardware, "cpu_has_bf16", lambda: has_bf16)
        usual = {"data_file": text, "ctx_len": 8, "batch_size": 1, "max_steps": 1}
        usual |= {"proj_dir": tmp_path / name, "lr_schedule": "constant"}
        usual |= {} if "load_model" in flags else {"n_layer": 1, "n_embd": 512}
        return provenance.read(rwkvtrain.finetune.run(**usual | flags).final).settings["precision"]

    return train


def test_only_a_wide_model_on_a_processor_that_has_it_gets_bf16(run, tmp_path):
    assert run("wide") == "bf16"
    assert {weight.dtype for weight in final_weights(tmp_path / "wide").values()} == {torch.float32}
    scored = rwkvtrain.evaluate.run(load_model=tmp_path / "wide", data_file=tmp_path / "text.txt")
    assert scored["protocol"]["precision"] == "fp32"
    assert run("narrow", n_embd=64) == run("old", has_bf16=False) == "fp32"
    pairs = [{"prompt": f"{n}?", "chosen": "Yes", "rejected": "No"} for n in range(4)]
    assert run("pairs", objective="simpo", data=pairs, data_file=None, ctx_len=32) == "fp32"
    assert run("asked", precision="fp32") == "fp32"


@pytest.mark.parametrize("began_in_bf16", [False, True])
def test_a_resume_keeps_the_precision_that_its_run_had(run, tmp_path, began_in_bf16):
    first = run("run", began_in_bf16)
    assert run("run", max_steps=2, resume=True) == first
    run("whole", began_in_bf16, max_steps=2)
    assert_same_bits(tmp_path / "run", tmp_path / "whole")


def write_offset_model(folder, hidden_size):
    """As Pythia-70m, its logits all lie near 1,000."""
    served.write_tokenizer(folder, "plain")
    served.write_model(folder, "gpt_neox", hidden_size=hidden_size, tie_word_embeddings=False)
    inner = rwkvtrain.load_model(folder).inner
    norm, head = inner.gpt_neox.final_layer_norm, inner.get_output_embeddings()
    norm.weight.data[0], norm.bias.data[0] = 0, 100
    head.weight.data *= 20
    head.weight.data[:, 0] = 10
    inner.save_pretrained(folder)
    return folder


def write_model_with_large_scores(folder, hidden_size):
    """As Pythia-410m, it has ordinary logits, and queries and keys that share a large offset."""
    served.write_tokenizer(folder, "plain")
    inner = served.write_model(folder, "gpt_neox", hidden_size=hidden_size, intermediate_size=32)
    for layer in inner.gpt_neox.layers:
        # By head, then query, key and value. A head's last channel is not rotated.
        layer.attention.query_key_value.bias.data.view(4, 3, -1)[:, :2, -1] = 200
    inner.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("adapter", ["full", "lora", "new tokens"])
def test_logits_near_a_thousand_keep_their_differences_in_16_bits(run, tmp_path, adapter):
    flags = {"load_model": write_offset_model(tmp_path / "base", 32), "ctx_len": 32}
    flags["lora_rank"] = 0 if adapter == "full" else 2
    if adapter == "new tokens":
        flags["add_tokens"] = tmp_path / "new.txt"
        flags["add_tokens"].write_text("<|new|>")
    run("exact", **flags, max_steps=2)
    run("whole", **flags, max_steps=2, precision="bf16")
    assert curve(tmp_path / "whole") == pytest.approx(curve(tmp_path / "exact"), rel=5e-3)
    run("run", **flags, precision="bf16")
    run("run", **flags, precision="bf16", max_steps=2, resume=True)
    assert_same_bits(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize("write", [write_offset_model, write_model_with_large_scores])
def test_auto_leaves_such_a_model_in_fp32(run, tmp_path, write):
    assert run("run", load_model=write(tmp_path / "base", 512)) == "fp32"


def test_the_attention_of_pythia_is_told_from_an_ordinary_model_s(shared, tmp_path):
    served.write_model(tmp_path, num_key_value_heads=2)
    assert 0 < rwkvtrain.load_model(tmp_path).attention_score < 100
    assert rwkvtrain.load_model("EleutherAI/pythia-70m").attention_score > 10_000
