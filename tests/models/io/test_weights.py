"""Reading the files that users hold."""

import dataclasses
import os
import sys

import pytest
import torch
from safetensors.torch import save_file

import rwkvtrain
from rwkvtrain.base.errors import UserError
from rwkvtrain.models.io import weights
from rwkvtrain.models.stack import LanguageModel
from tests import served
from tests.models.live import live_model, random_tokens
from tests.runs import execute, refused
from tests.server import serving


def saved(tmp_path, content):
    torch.save(content, path := tmp_path / "model.pth")
    return path


def test_every_size_comes_from_the_file(tmp_path):
    spec = live_model("RWKV-ffnPre").spec
    spec = dataclasses.replace(spec, n_layer=18, n_ffn=40, n_att=24, vocab_size=320)
    path = saved(tmp_path, LanguageModel.from_scratch(spec, 0).state_dict())
    assert weights.read_model(str(path)).spec == spec


@pytest.mark.parametrize(
    "form", ["prefixed", "nested", "squeezed", "legacy", "safetensors", "folder", "parameters"]
)
def test_ways_of_saving(tmp_path, form):
    model = live_model()
    state, path = model.state_dict(), tmp_path / "model.pth"
    if form == "safetensors":
        save_file(state, path := tmp_path / "MODEL.SAFETENSORS")
    else:
        content = {
            "prefixed": {f"_forward_module.{key}": value for key, value in state.items()},
            "nested": {"epoch": 3, "state_dict": state},
            "squeezed": {key: value.squeeze() for key, value in state.items()},
            "parameters": dict(model.named_parameters()),
        }.get(form, state)
        torch.save(content, path, _use_new_zipfile_serialization=form != "legacy")
    loaded = rwkvtrain.load_model(tmp_path if form == "folder" else path, "rwkv-4")
    tokens = random_tokens(1, 9)
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"head_q.weight": torch.zeros(2)}, "head_q"),
        ({"blocks.0.pos_emb_x": torch.zeros(2)}, "pos_emb"),
        ({"ln_out.bias": None}, "lacks weights: ln_out.bias"),
        ({"emb.weight": None}, "no matrix emb.weight"),
        ({"extra": torch.zeros(2)}, "unknown weights: extra"),
        ({"head.weight": torch.zeros(3, 16)}, r"head.weight is .*\(3, 16\)"),
        ({"ln_out.bias": torch.full((16,), torch.nan)}, "ln_out.bias holds NaN"),
    ],
)
def test_wrong_contents_are_named(tmp_path, change, message):
    state = {k: v for k, v in (live_model().state_dict() | change).items() if v is not None}
    with pytest.raises(UserError, match=message):
        weights.read_model(str(saved(tmp_path, state)))


def test_broken_files_are_explained(tmp_path):
    path = saved(tmp_path, live_model().state_dict())
    for data, message in [
        (path.read_bytes()[:5000], "cut short"),
        (b"", "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"just some text", "no PyTorch file|no model"),
    ]:
        path.write_bytes(data)
        with pytest.raises(UserError, match=message):
            weights.read_model(str(path))


def test_objects_are_never_unpickled(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(UserError, match="could run code"):
        weights.read_model(str(saved(tmp_path, {"emb.weight": MakesAFolder()})))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--n_layer", 12], "--n_layer is 12, but"),
        (["--model_type", "SpikeGPT-ffnPre"], "has no ffnPre block"),
        (["--tokenizer", "world"], "has 65,536 tokens and the model 256"),
    ],
)
def test_flags_that_contradict_the_file(tmp_path, capsys, flags, message):
    path = saved(tmp_path, live_model().state_dict())
    assert message in refused(capsys, "generate", "--load_model", path, *flags)


@pytest.mark.slow
def test_a_pth_in_a_hub_repository(tmp_path):
    data = saved(tmp_path, live_model().state_dict()).read_bytes()
    listing = b'[{"type": "file", "path": "model.pth", "size": 1, "oid": "0"}]'
    pages = {"/a/tiny/resolve/main/model.pth": data, "/api/models/a/tiny/tree/main": listing}
    code = "from rwkvtrain import load_model\n"
    code += "print([load_model(name).spec.n_embd for name in ('a/tiny', 'a/tiny/model.pth')])"
    with serving(pages) as server:
        environment = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hub")}
        result = execute([sys.executable, "-c", code], environment)
    assert "[16, 16]" in result.stdout, result.stderr


@pytest.mark.slow
def test_a_repository_may_get_a_new_commit_between_a_plan_and_its_run(tmp_path):
    served.write_model(folder := tmp_path / "model", "llama")
    pages = {f"/a/tiny/resolve/main/{path.name}": path.read_bytes() for path in folder.iterdir()}
    plan = "from rwkvtrain.base import hub; hub.download('a/tiny', 'config.json', '')"
    load = "import rwkvtrain; print(rwkvtrain.load_model('a/tiny').spec.family)"
    with serving(pages) as server:
        environment = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hub")}
        execute([sys.executable, "-c", plan], environment, check=True)
        server.commit = "1" * 40
        result = execute([sys.executable, "-c", load], environment)
    assert result.stdout == "GPT\n", result.stderr
