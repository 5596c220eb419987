"""A card in its own precision gives what a CPU gives in fp32."""

import pytest
import torch

import rwkvtrain
from tests import served
from tests.gpu.helpers import LOADED, SMALL, run
from tests.models.test_architectures import ARCHITECTURES
from tests.runs import command, curve, json_of, launch_many
from tests.simulator import cards

ON_THE_CPU = {"device": "cpu", "kernel": "auto"}


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "mixtral"])
def test_a_loaded_model_trains_scores_and_generates(kind, tmp_path, text_file, capsys):
    served.write_tokenizer(tmp_path / "base", tokenizer_class="PreTrainedTokenizerFast")
    served.write_model(tmp_path / "base", kind, **ARCHITECTURES[kind])
    tuning = LOADED | {"load_model": tmp_path / "base", "lora_rank": 2, "max_steps": 3}
    tuning |= {"valid_fraction": 0.005}
    run(tmp_path / "cpu", text_file, **tuning, **ON_THE_CPU)
    run(tmp_path / "card", text_file, **tuning)
    for key in ("loss", "valid_loss"):
        assert curve(tmp_path / "card", key) == pytest.approx(
            curve(tmp_path / "cpu", key), abs=0.02
        )

    scoring = ["evaluate", "--load_model", tmp_path / "card", "--data_file", text_file]
    scoring += ["--valid_fraction", 0.005]
    on_cpu = json_of(capsys, *scoring, "--device", "cpu")["loss"]
    assert json_of(capsys, *scoring)["loss"] == pytest.approx(on_cpu, abs=1e-4)
    sampling = ["generate", "--load_model", tmp_path / "card", "--prompt", "The value of"]
    sampling += ["--temperature", 0, "--max_new_tokens", 4]
    assert command(capsys, *sampling)[:2] == command(capsys, *sampling, "--device", "cpu")[:2]


def test_lora_over_four_bits_in_fp16(tmp_path, text_file):
    pytest.importorskip("bitsandbytes")
    base = run(tmp_path / "base", text_file, **ON_THE_CPU).final
    tuning = LOADED | {"load_model": base, "lora_rank": 2, "quant": "nf4"}
    run(tmp_path / "cpu", text_file, **tuning, **ON_THE_CPU)
    run(tmp_path / "card", text_file, precision="fp16", **tuning)
    assert curve(tmp_path / "card") == pytest.approx(curve(tmp_path / "cpu"), abs=0.05)


def test_a_model_in_python_carries_its_state_on_the_card(tmp_path, text_file):
    final = run(tmp_path / "run", text_file, **ON_THE_CPU).final
    tokens, model = torch.arange(12)[None], rwkvtrain.load_model(final, device="cuda")
    state = model(tokens[:, :7].cuda()).state
    found = model(tokens[:, 7:].cuda(), state).logits.cpu()
    expected = rwkvtrain.load_model(final)(tokens).logits[:, 7:]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.simulated_only
@pytest.mark.parametrize(
    ("card", "precision", "model_type", "allowed"),
    [("P100", "fp32", "RWKV-7", 1e-4), ("A100-80GB", "bf16", "RWKV-6", 0.05)],
)
def test_older_and_newer_cards(card, precision, model_type, allowed, tmp_path, text_file):
    run(tmp_path / "cpu", text_file, model_type=model_type, **ON_THE_CPU)
    settings = SMALL | {"model_type": model_type, "data_file": text_file, "cuda_graphs": "on"}
    runs = [settings | {"proj_dir": tmp_path / "card"}]
    printed = launch_many(1, runs, tmp_path, cards.variables(card)).stdout
    assert f"{precision}, 1 process on {cards.CARDS[card].name}" in printed
    assert curve(tmp_path / "card") == pytest.approx(curve(tmp_path / "cpu"), abs=allowed)
