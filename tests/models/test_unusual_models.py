"""One architecture of each kind that needs care. `python -m tests.sweep` takes them all."""

import json

import peft
import pytest
import torch
import transformers

import rwkvtrain
from tests import served, sweep, tiny_models, worker
from tests.runs import curve, json_of, refused

KINDS = {
    "gemma4_text": "buffers in its files, and a second table of embeddings",
    "deepseek_v3": "a router with a bias that is not trained",
    "mamba": "a layer that peft forbids",
    "phimoe": "a router that is a linear layer with several outputs",
    "qwen3_5": "a wrapper with a vision tower",
    "mistral3": "a wrapper that is not listed as causal",
}
SHORT = {"ctx_len": 32, "max_steps": 1, "batch_size": 2}
NEXT_ROLE_ENDS = (
    "{% for m in messages %}{{ '<|open|>' if m.role == 'user' else '<|close|>' }}{{ m.content }}"
    "{% endfor %}{% if add_generation_prompt %}<|close|>{% endif %}"
)


@pytest.fixture
def chats(tmp_path):
    records = ({"prompt": f"{n}?", "response": "North."} for n in range(8))
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
    return tmp_path / "chats.jsonl"


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [0, 2], ids=["full", "lora"])
@pytest.mark.parametrize("kind", KINDS)
def test_it_trains_resumes_reopens_and_exports(tmp_path, kind, lora_rank):
    tiny_models.write(tmp_path / "base", kind)
    assert sweep.live(tmp_path / "base", tmp_path / "runs", lora_rank) is None


def test_a_run_says_what_it_will_not_train(tmp_path, text_file, capsys):
    tiny_models.write(base := tmp_path / "base", "qwen3_moe")
    worker.run(load_model=base, data_file=text_file, lora_rank=2, proj_dir=tmp_path / "r", **SHORT)
    said = capsys.readouterr().out
    assert "Not trained: the experts" in said
    assert "auxiliary loss is not added" in said


def test_a_wrapper_keeps_its_processor_or_says_what_it_lost(tmp_path, text_file, capsys):
    tiny_models.write(base := tmp_path / "gemma3", "gemma3")
    (base / "preprocessor_config.json").write_text('{"size": 28}')
    run = worker.run(load_model=base, data_file=text_file, proj_dir=tmp_path / "run", **SHORT)
    assert "vision_tower, which no text reaches" in capsys.readouterr().out
    rwkvtrain.export.run(load_model=run.final, output=tmp_path / "export")
    assert (tmp_path / "export/preprocessor_config.json").read_text() == '{"size": 28}'
    opened = (
        transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / x)
        for x in ("gemma3", "export")
    )
    towers = [model.model.vision_tower.state_dict() for model in opened]
    torch.testing.assert_close(*towers, rtol=0, atol=0)


def test_a_lora_of_a_whole_wrapper_fits_its_language_model(tmp_path, text_file, capsys):
    config = tiny_models.config_of("qwen3_5")
    whole = transformers.AutoModelForImageTextToText.from_config(config).eval()
    whole.save_pretrained(base := tmp_path / "base")
    served.write_tokenizer(base, tokenizer_class="PreTrainedTokenizerFast")
    options = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    (adapted := peft.get_peft_model(whole, options)).save_pretrained(tmp_path / "lora")
    tokens, ours = (
        torch.arange(7, 19)[None],
        rwkvtrain.load_model(tmp_path / "lora", base_model=base),
    )
    theirs = adapted(input_ids=tokens).logits
    torch.testing.assert_close(ours.logits(tokens), theirs, atol=1e-4, rtol=0)
    worker.run(load_model=base, data_file=text_file, proj_dir=tmp_path / "run", **SHORT)
    assert "will lack the base's vision weights" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "config", "flags", "message"),
    [
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, [], "quantised already"),
        ("gemma4_text", {}, ["--add_tokens", "tokens.txt"], "further table"),
        ("bert", {"is_decoder": False}, [], "not a causal language model"),
        ("mamba", {}, ["--lora_rank=2", "--lora_targets=out_proj"], "can take no LoRA"),
    ],
)
def test_what_cannot_work_is_refused_at_once(
    tmp_path, text_file, capsys, monkeypatch, kind, config, flags, message
):
    monkeypatch.chdir(tmp_path)
    tiny_models.write(base := tmp_path / "base", kind)
    (tmp_path / "tokens.txt").write_text("<|new|>\n")
    saved = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(saved | config))
    words = ["--load_model", base, "--data_file", text_file, "--ctx_len", 16, *flags]
    assert message in refused(capsys, "finetune", *words)
    assert not (tmp_path / "out").exists()


def test_an_end_token_that_the_base_never_learned_trains_beside_a_lora(tmp_path, chats, capsys):
    served.write_tokenizer(base := tmp_path / "base", "plain")
    model, marks = served.write_model(base), [0, 3, 4]
    model.model.embed_tokens.weight.data[marks] = 0
    model.lm_head.weight.data[marks] = model.lm_head.weight.data[0].clone()
    model.save_pretrained(base)
    flags = SHORT | {"ctx_len": 64, "max_steps": 60, "lr_init": 3e-2, "lora_rank": 4}
    run = worker.run(load_model=base, data_file=chats, proj_dir=tmp_path / "run", **flags)
    assert "never learned" in capsys.readouterr().out
    tuned = rwkvtrain.load_model(run.final)
    assert tuned.generate("3?", chat=True, temperature=0, max_new_tokens=20) == "North."
    assert curve(run.proj_dir)[-1] < curve(run.proj_dir)[0]

    flags |= {"data_file": chats, "max_steps": 1, "lora_targets": "q_proj"}
    plain = worker.run(load_model=base, proj_dir=tmp_path / "plain", **flags)
    assert "cannot teach it to end" in capsys.readouterr().err
    rwkvtrain.export.run(load_model=plain.final, output=tmp_path / "lora", adapter="apart")
    worker.run(
        load_model=tmp_path / "lora", proj_dir=tmp_path / "on", **flags | {"lora_targets": None}
    )
    assert "cannot teach it to end" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        (NEXT_ROLE_ENDS, "North.<|open|>⟧"),
        (served.TEMPLATES["plain"].replace("<|close|>", "<|close|>\n{{ '' }}"), "North.<|close|>⟧"),
    ],
)
def test_the_end_of_an_answer_is_scored_and_nothing_after_it(
    tmp_path, chats, capsys, template, ending
):
    served.write_tokenizer(tmp_path / "tokenizer", template)
    words = ["--tokenizer", tmp_path / "tokenizer", "--data_file", chats, "--show", 1]
    assert ending in json_of(capsys, "prepare", *words)["examples"][0]
