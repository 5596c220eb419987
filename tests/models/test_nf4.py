"""Frozen weights in four bits: right, small, recorded, and left behind by an export."""

import copy
import json
import sys

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rwkvtrain
from rwkvtrain.base.mapped import MappedFiles
from rwkvtrain.models.adapters import nf4, quantization
from tests import served, worker
from tests.models.live import random_tokens
from tests.models.test_adapters import SIZES, base_of
from tests.runs import TINY, assert_same_bits, command, curve, execute, json_of, refused, tiny_flags

bnb = pytest.importorskip("bitsandbytes")
CPU = torch.device("cpu")
CASES = [(name, {"lora_rank": 2}) for name in ("SpikeGPT", "RWKV-4", "RWKV-5", "RWKV-7", "GPT")]
CASES += [("RWKV-6", {"tune_state": True, "grad_cp": True, "precision": "bf16"})]


@given(st.integers(2, 40), st.integers(1, 60).map(lambda half: 2 * half), st.booleans())
def test_in_pieces_it_equals_the_library_s_own_layer(outputs, inputs, has_bias):
    torch.manual_seed(outputs)
    dense = torch.nn.Linear(inputs, outputs, has_bias).requires_grad_(False)
    theirs = bnb.nn.Linear4bit(inputs, outputs, has_bias, torch.float32, False, "nf4")
    theirs.load_state_dict(dense.state_dict())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nf4, "_AT_ONCE", 4 * nf4.BLOCK)
        ours = nf4.Nf4Linear(dense.weight, dense.bias, CPU).half().float()
    x, results = torch.randn(2, 3, inputs, requires_grad=True), []
    theirs.bias = ours.bias
    for layer in (ours, theirs.to("cpu")):
        y = layer(x)
        results.append((y, *torch.autograd.grad(y.square().sum(), x)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    # Half the widest gap between NF4's levels.
    assert (ours.weight - dense.weight).abs().max() <= 0.152 * dense.weight.abs().max()


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "method"), CASES, ids=str)
def test_it_learns_resumes_scores_as_trained_and_exports_dense(
    tmp_path, text_file, capsys, model_type, method
):
    base, alone = base_of(tmp_path, model_type, text_file), tmp_path / "alone"
    (text := tmp_path / "text.txt").write_text("the cat " * 200)
    run = TINY | SIZES | method | {"load_model": base, "model_type": model_type, "quant": "nf4"}
    run |= {
        "data_file": text,
        "valid_fraction": 0.1,
        "overlap": "keep",
        "lr_init": 0.02,
        "max_steps": 6,
    }
    worker.run(**run, proj_dir=alone)
    worker.run(**run, proj_dir=tmp_path / "resumed", signal_at=3)
    worker.run(proj_dir=tmp_path / "resumed", resume=True)
    assert_same_bits(alone, tmp_path / "resumed")
    before, after = curve(alone, "valid_loss")
    assert after < before
    assert json.loads((alone / "final/model.json").read_text())["adapter"]["quant"] == "nf4"

    def loss(model, *more):
        data = ["--data_file", text, "--valid_fraction", 0.1, "--ctx_len", 16]
        kind = ["--model_type", model_type, "--precision", method.get("precision", "fp32")]
        return json_of(capsys, "evaluate", "--load_model", model, *data, *kind, *more)["loss"]

    as_trained = pytest.approx([before, after], abs=2e-2 if "precision" in method else 1e-5)
    assert [loss(base, "--quant=nf4"), loss(alone)] == as_trained
    merged = tmp_path / ("merged" if model_type == "GPT" else "merged.pth")
    assert command(capsys, "export", "--load_model", alone, "--output", merged)[0] == 0
    assert loss(merged, "--tokenizer=bytes") == loss(alone, "--quant=none") != loss(alone)
    assert command(capsys, "generate", "--load_model", alone, "--max_new_tokens", 2)[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_logits_equal_those_of_transformers_in_nf4(tmp_path, kind):
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    served.write_model(tmp_path, kind)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    ours, tokens = rwkvtrain.load_model(tmp_path), random_tokens(2, 9)
    dense = ours(tokens).logits
    quantization.quantize(ours, CPU)
    # In eval mode, the library would repack its weights for some CPUs, in bf16.
    for layer in theirs.modules():
        layer.training = isinstance(layer, bnb.nn.Linear4bit)
    torch.testing.assert_close(ours(tokens).logits, theirs(tokens).logits, atol=1e-5, rtol=0)
    assert (ours(tokens).logits - dense).abs().max() > 0.01


def test_a_model_that_multiplies_with_its_weights_itself_runs_in_16_bits(tmp_path):
    served.write_model(tmp_path, "mamba")
    model, tokens = rwkvtrain.load_model(tmp_path, quant="nf4"), random_tokens(1, 5)
    exact = model(tokens).logits
    for narrow in (copy.deepcopy(model).cast(CPU, torch.bfloat16), model.bfloat16()):
        assert (narrow(tokens).logits - exact).norm() < 0.1 * exact.norm()


def resident(path):
    mappings = psutil.Process().memory_maps(grouped=False)
    return sum(mapping.rss for mapping in mappings if mapping.path == str(path))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_only_unchanged_pages_of_a_file_are_let_go(tmp_path):
    torch.save(torch.ones(1 << 22), path := tmp_path / "weights.pt")
    weight, in_memory = torch.load(path, mmap=True), torch.ones(1 << 22)
    assert weight.all() and resident(path) > 15 << 20
    MappedFiles().release(weight)
    assert resident(path) < 5 << 20
    assert weight.all()
    weight += 1
    for tensor in (weight, in_memory):
        MappedFiles().release(tensor)
    assert (weight == 2).all() and in_memory.all()


def test_what_cannot_work_is_refused(tmp_path, text_file, capsys, monkeypatch):
    base = base_of(tmp_path, "RWKV-7", text_file)
    flags = tiny_flags(tmp_path / "run", text_file, load_model=base, quant="nf4", **SIZES)
    assert "Add --lora_rank or --tune_state" in refused(capsys, "finetune", *flags)
    flags.append("--lora_rank=2")
    assert "--compile does not take" in refused(capsys, "finetune", *flags, "--compile")
    if sys.platform == "linux":
        assert "ZeRO-3 cannot" in refused(capsys, "finetune", *flags, "--deepspeed=zero3")
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    assert "pip install 'bitsandbytes" in refused(capsys, "finetune", *flags)


FETCHES = """
import sys, types
asked = []
sys.modules["kernels"] = types.SimpleNamespace(get_kernel=lambda *a, **k: asked.append(a))
from rwkvtrain.models.adapters import nf4
nf4.library()
print(asked, hasattr(sys.modules["kernels"], "get_kernel"))
"""


def test_importing_bitsandbytes_fetches_no_kernel():
    """Only on a CPU with AVX512-bf16 would it try."""
    result = execute([sys.executable, "-c", FETCHES])
    assert (result.stdout, result.stderr) == ("[] True\n", "")
