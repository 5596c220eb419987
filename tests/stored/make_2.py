"""How `release-2/` was made, by the commit that added it. Its files never change.

    python -m tests.stored.make_2 /srv/example

As in make_1.py, whose data and base model it uses, each run is stopped at step 3 of 6.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import torch

import rwkvtrain
from rwkvtrain.config import flags
from rwkvtrain.prepare import prepare
from tests import runs, worker

LENGTH = {"max_steps": 6, "batch_size": 2, "lr_init": 0.01, "valid_fraction": 0.2, "ctx_len": 80}


def main(home):
    os.environ["RWKVTRAIN_CACHE"] = f"{home}-cache"
    first = shutil.copytree(Path(__file__).with_name("release-1"), home / "release-1")
    (out := home / "release-2").mkdir()
    (home / "words.txt").write_text("1910\n<|tool|>\n")
    chats, text = first / "chat.jsonl", first / "texts/a.txt"
    cases = {
        "muon": {"n_layer": 1, "n_embd": 8, "optimizer": "muon", "group_by_length": True}
        | {"data_file": [chats, text], "data_weights": [2, 1]},
        "nf4": {"load_model": first / "llama", "lora_rank": 2, "quant": "nf4"}
        | {"data_file": chats, "add_tokens": home / "words.txt"},
    }
    expected = {}
    for name, case in cases.items():
        worker.run(**LENGTH | case, proj_dir=home / name)
        worker.run(**LENGTH | case, proj_dir=out / name, signal_at=3)
        expected[name] = {key: runs.curve(home / name, key) for key in ("loss", "valid_loss")}
    shutil.copytree(home / "nf4/final", out / "nf4-final")
    rwkvtrain.export.run(load_model=home / "nf4", output=out / "whole.safetensors")
    lora = {"load_model": first / "adapter-final", "base_model": first / "llama"}
    rwkvtrain.export.run(**lora, adapter="apart", output=out / "lora.safetensors")
    for name in ("nf4-final", "whole.safetensors", "lora.safetensors"):
        logits = rwkvtrain.load_model(out / name)(torch.arange(8)[None]).logits
        expected[name] = logits[0, -1].tolist()
    cache = Path(prepare(flags.parse("prepare", keywords={"data_file": chats}))["prefix"]).parent
    shutil.copytree(cache, out / "cache/tokens" / cache.name)
    for leftover in out.glob("*.json"):
        leftover.unlink()
    (out / "expected.json").write_text(json.dumps(expected) + "\n")


main(Path(sys.argv[1]))
