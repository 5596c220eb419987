"""Muon, four bits, new tokens, mixtures and length groups: one launch holds every engine."""

import json

import pytest
import torch

from tests import served, worker
from tests.models.live import live_model
from tests.runs import TINY, assert_same_bits, curve, final_weights, launch_many

pytest.importorskip("deepspeed")
pytest.importorskip("bitsandbytes")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("small card")]

# By name: the case, the engine, and the precision.
ON_TWO = {
    "muon-ddp": ("muon", None, "fp32"),
    "muon-zero2": ("muon", "zero2", "fp32"),
    "muon-offload": ("muon", "zero2-offload", "fp32"),
    "lora-ddp": ("lora", None, "fp32"),
    "lora-zero2": ("lora", "zero2", "fp32"),
    "state-zero2": ("state", "zero2", "fp32"),
    "tokens-zero3": ("tokens", "zero3", "fp32"),
    "muon-fp16": ("muon", "zero2", "fp16"),
    "lora-fp16": ("lora", "zero2", "fp16"),
}
RESUMED = ["muon-ddp", "muon-fp16", "lora-ddp", "lora-fp16"]


def settings(home, case):
    common = TINY | {"data_file": home / "text.txt", "max_steps": 5, "valid_fraction": 0.1}
    if case == "muon":  # with sizes at which a matrix lies across the two shards
        return common | {"optimizer": "muon", "n_layer": 3, "n_embd": 20, "weight_decay": 0.1}
    tuning = common | {"n_layer": None, "n_embd": None, "ctx_len": 64}
    if case == "state":
        return tuning | {"load_model": home / "rwkv7.pth", "tune_state": True, "quant": "nf4"}
    tuning |= {"load_model": home / "llama", "lora_rank": 2, "add_tokens": home / "new.txt"}
    if case == "tokens":
        return tuning
    mixture = {"data_file": [home / "chats.jsonl", home / "text.txt"], "data_weights": [3, 1]}
    return tuning | mixture | {"quant": "nf4", "group_by_length": True}


@pytest.fixture(scope="module")
def home(tmp_path_factory, text_file):
    home = tmp_path_factory.mktemp("small-card")
    (home / "text.txt").write_bytes(text_file.read_bytes()[:2000])
    rows = [{"prompt": "Säg", "response": "också " * (1 + n % 13)} for n in range(30)]
    (home / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (home / "new.txt").write_text("också\nthat is", encoding="utf-8")
    served.write_tokenizer(home / "llama", "plain")
    served.write_model(home / "llama")
    torch.save(live_model("RWKV-7").state_dict(), home / "rwkv7.pth")
    for case in ("muon", "lora", "state", "tokens"):
        worker.run(**settings(home, case), proj_dir=home / case)

    runs = []
    for name, (case, preset, precision) in ON_TWO.items():
        run = settings(home, case) | {"deepspeed": preset, "precision": precision, "batch_size": 2}
        runs.append(run | {"proj_dir": home / name})
        if name in RESUMED:
            run["proj_dir"] = home / f"{name}-resumed"
            runs += [run | {"signal_at": 2}, run | {"resume": True}]
    elastic = settings(home, "muon") | {"proj_dir": home / "elastic"}
    runs.append(elastic | {"deepspeed": "zero2", "batch_size": 2, "signal_at": 2})
    launch_many(2, runs, home)
    worker.run(**elastic, resume=True)
    return home


# In lora-fp16 the loss scale overflows at the second step, which is then rightly skipped.
@pytest.mark.parametrize("name", sorted({*ON_TWO, "elastic"} - {"lora-fp16"}))
def test_it_follows_one_process(home, name):
    case, _, precision = ON_TWO.get(name, ON_TWO["muon-zero2"])
    allowed = 1e-4 if precision == "fp32" else 0.02
    for key in ("loss", "valid_loss"):
        assert curve(home / name, key) == pytest.approx(curve(home / case, key), abs=allowed)
    if precision == "fp32":
        found, expected = final_weights(home / name), final_weights(home / case)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", RESUMED)
def test_it_resumes_to_the_same_bits(home, name):
    assert_same_bits(home / name, home / f"{name}-resumed")


def test_four_bits_in_fp16_start_as_in_fp32_and_learn(home):
    assert curve(home / "lora-fp16")[:2] == pytest.approx(curve(home / "lora")[:2], abs=0.02)
    before, after = curve(home / "lora-fp16", "valid_loss")
    assert after < before
