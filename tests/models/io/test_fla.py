"""RWKV-7 in flash-linear-attention's layout."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from rwkvtrain import export
from rwkvtrain.base.errors import UserError
from rwkvtrain.models.io.weights import read_model
from tests.models.io.helpers import ON_A_BASE, TOKENS, assert_close, logits_of, with_heads
from tests.runs import json_of, refused, train


def by_fla_s_names(folder, lora=None):
    """RWKV-7's formulas, token by token, on the folder's own names, shapes and epsilon."""
    config, w = json.loads((folder / "config.json").read_text()), {}
    for key, value in load_file(folder / "model.safetensors").items():
        w[key.removeprefix("model.")] = value
    for key, change in (lora or {}).items():
        w[key] = w[key] + change
    width, size = config["hidden_size"], config["head_dim"]

    def norm(x, name):
        return F.layer_norm(x, (width,), w[f"{name}.weight"], w[f"{name}.bias"], config["norm_eps"])

    def mixed(x, name):
        return x + (F.pad(x, (0, 0, 1, -1)) - x) * w[name].flatten()

    def low_rank(x, name, between=lambda x: x):
        inner = between(F.linear(x, w[f"{name}.lora.0.weight"]))
        return F.linear(inner, w[f"{name}.lora.2.weight"], w.get(f"{name}.lora.2.bias"))

    x, first = norm(w["embeddings.weight"][TOKENS[0]], "layers.0.pre_norm"), None
    for block in (f"layers.{n}" for n in range(config["num_hidden_layers"])):
        at, normed = f"{block}.attn", norm(x, f"{block}.attn_norm")
        mix = {letter: mixed(normed, f"{at}.x_{letter}") for letter in "rwkvag"}
        r, k, v = (F.linear(mix[letter], w[f"{at}.{letter}_proj.weight"]) for letter in "rkv")
        decay = torch.exp(-0.606531 * low_rank(mix["w"], f"{at}.w_lora", torch.tanh).sigmoid())
        rate = low_rank(mix["a"], f"{at}.a_lora").sigmoid()
        if first is None:
            first = v
        else:
            v = torch.lerp(v, first, low_rank(mix["v"], f"{at}.v_lora").sigmoid())
        parts = r, k * (1 + (rate - 1) * w[f"{at}.k_a"]), v, decay, rate, k * w[f"{at}.k_k"]
        r, k, v, decay, rate, unit = (part.view(len(x), -1, 1, size) for part in parts)
        unit, state, outputs = F.normalize(unit, dim=-1), torch.zeros(size, size), []
        for t in range(len(x)):
            state = state * decay[t] - state @ unit[t].mT @ (unit[t] * rate[t]) + v[t].mT @ k[t]
            outputs.append((state @ r[t].mT).flatten())
        affine = w[f"{at}.g_norm.weight"], w[f"{at}.g_norm.bias"]
        y = F.group_norm(torch.stack(outputs), width // size, *affine, size * config["norm_eps"])
        y = y + ((r * k * w[f"{at}.r_k"][:, None]).sum(-1, keepdim=True) * v).flatten(1)
        gate = low_rank(mix["g"], f"{at}.g_lora", torch.sigmoid)
        x = x + F.linear(y * gate, w[f"{at}.o_proj.weight"])
        shifted = mixed(norm(x, f"{block}.ffn_norm"), f"{block}.ffn.x_k")
        hidden = F.linear(shifted, w[f"{block}.ffn.key.weight"]).relu() ** 2
        x = x + F.linear(hidden, w[f"{block}.ffn.value.weight"])
    return F.linear(norm(x, "norm"), w["lm_head.weight"])[None]


def folder_of(tmp_path, head_size=64):
    source = with_heads(tmp_path / "model.pth", head_size=head_size)
    export.run(load_model=source, output=tmp_path / "folder")
    return source, tmp_path / "folder"


def configure(folder, **options):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | options))


@pytest.mark.parametrize("head_size", [8, 64, 128])
def test_out_and_in_with_any_head_size(tmp_path, head_size):
    source, folder = folder_of(tmp_path, head_size)
    assert_close(by_fla_s_names(folder), logits_of(source))
    assert_close(logits_of(folder), logits_of(source))
    shapes = {key: tuple(x.shape) for key, x in load_file(folder / "model.safetensors").items()}
    assert shapes["model.layers.1.attn.x_r"] == (1, 1, 2 * head_size)
    assert shapes["model.layers.1.ffn.x_k"] == (2 * head_size,)
    assert not any(".0.attn.v_lora" in key for key in shapes)


@pytest.mark.slow
def test_a_lora_goes_out_under_fla_s_names_and_comes_back(tmp_path, text_file):
    _, base = folder_of(tmp_path, head_size=16)
    final = train(tmp_path / "run", text_file, load_model=base, lora_rank=2, **ON_A_BASE).final
    export.run(load_model=final, output=tmp_path / "lora", adapter="apart")
    halves, changes = load_file(tmp_path / "lora/adapter_model.safetensors"), {}
    for key in (key for key in halves if "lora_A" in key):
        name = key.removeprefix("base_model.model.model.").replace("lora_A.", "")
        changes[name] = 2 * halves[key.replace("lora_A", "lora_B")] @ halves[key]
    assert (logits_of(final) - logits_of(base)).abs().max() > 0.01
    assert_close(by_fla_s_names(base, changes), logits_of(final))
    assert_close(logits_of(tmp_path / "lora"), logits_of(final))


def test_an_early_folder_loads_and_its_code_is_not_run(tmp_path):
    source, folder = folder_of(tmp_path)
    weights = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    for at in ("model.layers.0.attn", "model.layers.1.attn"):
        weights[f"{at}.x_x"] = torch.stack([weights.pop(f"{at}.x_{c}").flatten() for c in "rwkvag"])
    save_file(weights, folder / "model.safetensors")
    for name in ("tokenizer_kind.json", "tokenizer.json"):
        (folder / name).unlink()
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    configure(folder, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    own = {"tokenizer_class": "RwkvTokenizer", "auto_map": {"AutoTokenizer": ["own.Entries", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(own))
    assert torch.equal(logits_of(folder), logits_of(source))
    assert read_model(str(folder)).tokenizer.kind == "world"
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "option", [{"norm_eps": 1e-6}, {"hidden_act": "swish"}, {"attn": {"layers": [1]}}], ids=str
)
def test_another_model_in_that_layout_is_refused(tmp_path, option):
    _, folder = folder_of(tmp_path, head_size=8)
    configure(folder, **option)
    with pytest.raises(UserError, match=f"sets {next(iter(option))} to"):
        logits_of(folder)


def test_a_tuned_state_is_not_dropped(tmp_path, text_file, capsys):
    base = with_heads(tmp_path / "base.pth", head_size=8)
    final = train(tmp_path / "run", text_file, load_model=base, tune_state=True, **ON_A_BASE).final
    for adapter in ("merged", "apart"):
        words = ["--load_model", final, "--output", tmp_path / "out", "--adapter", adapter]
        assert "would drop the tuned state" in refused(capsys, "export", *words)


def test_a_plan_for_other_cards_takes_the_sizes_from_the_config(tmp_path, capsys):
    words = ["plan", "--gpus", "4xV100-16GB", "--data_tokens", 10**6, "--load_model"]
    first, second = (json_of(capsys, *words, model) for model in folder_of(tmp_path))
    assert first == second
