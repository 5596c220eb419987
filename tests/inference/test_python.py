"""The commands, called from Python."""

import sys

import pytest
import torch

import rwkvtrain
from tests.models.live import live_model
from tests.runs import execute, json_of


def test_evaluate_returns_what_json_prints(tmp_path, text_file, capsys):
    torch.save(live_model("RWKV-7").state_dict(), path := tmp_path / "model.pth")
    words = ["--load_model", path, "--data_file", text_file, "--valid_fraction", 0.01]
    found = rwkvtrain.evaluate.run([*words, "--ctx_len", 8], ctx_len=32)
    assert found == json_of(capsys, "evaluate", *words, "--ctx_len", 32)


def test_plan_returns_what_json_prints(capsys):
    found = rwkvtrain.plan.run(["--n_layer", 2], gpus="4xV100-16GB", data_tokens=1e6)
    words = ["--n_layer=2", "--gpus=4xV100-16GB", "--data_tokens=1e6"]
    assert found == json_of(capsys, "plan", *words)


@pytest.mark.parametrize("name", ["evaluate", "plan"])
def test_mistakes_raise(name):
    run = getattr(rwkvtrain, name).run
    with pytest.raises(ValueError, match="Did you mean --ctx_len"):
        run(ctx_lne=4)
    with pytest.raises(TypeError, match="list of words"):
        run("--ctx_len 4")


def test_a_bare_import_reaches_the_commands_and_nothing_slow():
    code = "import sys, rwkvtrain as r; r.evaluate.run, r.plan.run, r.finetune.run, r.export.main\n"
    code += "print(sorted({'torch', 'lm_eval'} & set(sys.modules)))"
    assert execute([sys.executable, "-c", code]).stdout == "[]\n"
