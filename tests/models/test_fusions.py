"""The fused LoRA layer, and the fused parts of Llama-style models, against the libraries' code."""

import copy

import pytest
import torch
from transformers.models.llama import modeling_llama

from rwkvtrain.config.sections import RuntimeConfig
from rwkvtrain.models.adapters import attaching, lora, quantization
from rwkvtrain.models.spec import AdapterSpec
from rwkvtrain.objectives.batch import Batch
from rwkvtrain.objectives.next_token import NextTokenObjective
from tests.conftest import cpu_backend
from tests.models.live import live_model
from tests.models.test_architectures import ARCHITECTURES
from tests.models.test_packing import CPU, transformer

LLAMA_STYLE = ["RMSNorm", "RoPE", "SwiGLU"]
FUSED = dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "granite"), LLAMA_STYLE)
FUSED |= {"mixtral": ["RMSNorm", "RoPE"], "phi3": ["RMSNorm", "RoPE"]}
FUSED |= {kind: ["RoPE"] for kind in ("gemma2", "gemma3_text", "gpt_neox", "falcon")}


def results(model):
    torch.manual_seed(0)
    with model.library_patches():
        loss = NextTokenObjective(model.train())(Batch.random(2, 11, 256)).loss_sum
        return [loss, *torch.autograd.grad(loss, list(model.trainable_parameters().values()))]


def assert_same_results(fused, plain):
    expected = results(plain)
    floor = 1e-3 * max(float(gradient.norm()) for gradient in expected[1:])
    for ours, theirs in zip(results(fused), expected, strict=True):
        assert (ours - theirs).norm() <= 1e-4 * max(floor, theirs.norm())


def with_lora(model, **runtime):
    attaching.attach(model, AdapterSpec("", "", rank=2, alpha=5, targets=(), tunes_state=False))
    for weight in model.trainable_parameters().values():
        weight.data.normal_(std=0.2)
    model.configure(RuntimeConfig(**runtime))
    return model


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_what_is_fused_gives_the_model_s_own_results(tmp_path, kind):
    plain, original = transformer(tmp_path, kind), modeling_llama.apply_rotary_pos_emb
    fused = copy.deepcopy(plain)
    assert fused.fuse(cpu_backend(), CPU, torch.float32) == FUSED.get(kind, [])
    assert_same_results(fused, plain)
    assert modeling_llama.apply_rotary_pos_emb is original


@pytest.mark.parametrize(
    ("owner", "name", "change", "left_out"),
    [
        (modeling_llama.LlamaRMSNorm, "forward", lambda y: 1.001 * y, "RMSNorm"),
        (modeling_llama.LlamaMLP, "forward", lambda y: y.clamp(max=7), "SwiGLU"),
        (modeling_llama, "rotate_half", lambda y: -y, "RoPE"),
    ],
)
def test_code_that_differs_is_left_alone(tmp_path, monkeypatch, owner, name, change, left_out):
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: change(real(*arguments)))
    fused = transformer(tmp_path, "llama").fuse(cpu_backend(), CPU, torch.float32)
    assert fused == [name for name in LLAMA_STYLE if name != left_out]


@pytest.mark.parametrize("lora_dropout", [0, 0.3])
@pytest.mark.parametrize("kind", ["RWKV-7", "qwen2", "gpt2", "llama in nf4"])
def test_the_fused_lora_is_peft_s(tmp_path, kind, lora_dropout):
    base = live_model(kind) if "RWKV" in kind else transformer(tmp_path, kind.split()[0])
    plain = with_lora(base, lora_dropout=lora_dropout, grad_cp=bool(lora_dropout))
    if "nf4" in kind:
        quantization.quantize(plain, CPU)
    fused = copy.deepcopy(plain)
    assert lora.fuse(fused.network)
    assert_same_results(fused, plain)
    assert fused.trainable_parameters().keys() == plain.trainable_parameters().keys()


@pytest.mark.parametrize("kind", ["RWKV-7", "gpt2", "llama in nf4"])
def test_so_is_one_whose_backward_merges_the_weights(tmp_path, kind, monkeypatch):
    base = live_model(kind) if "RWKV" in kind else transformer(tmp_path, kind.split()[0])
    plain = with_lora(base)
    if "nf4" in kind:
        quantization.quantize(plain, CPU)
    fused = copy.deepcopy(plain)
    assert lora.fuse(fused.network)
    monkeypatch.setattr(lora, "_is_worth_merging", lambda _: True)
    assert_same_results(fused, plain)


def test_each_lora_drops_other_inputs_and_none_in_evaluation():
    model, x = with_lora(live_model(), lora_dropout=0.5), torch.ones(4, 16)
    results(model)
    dropouts = [layer for layer in model.modules() if isinstance(layer, lora.SeededDropout)]
    assert len({tuple(layer(x).flatten().tolist()) for layer in dropouts}) == len(dropouts) > 9
    assert all(layer.eval()(x) is x for layer in dropouts)
