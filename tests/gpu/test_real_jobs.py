"""The jobs that users bring, at full size and from their own command lines."""

import json
import sys

import pytest

from rwkvtrain.base.errors import UserError
from rwkvtrain.models.io import weights
from tests.runs import as_flags, curve, execute, launcher
from tests.simulator import blank_models


@pytest.mark.without_values
@pytest.mark.simulated_only
def test_the_reference_job_on_four_cards(shared, tmp_path):
    text = shared / "data/wikitext-2"
    flags = as_flags(
        config="spikegpt-216m-wikitext-2",
        load_model=blank_models.write("spikegpt-216m", tmp_path),
        model_type="SpikeGPT",
        tokenizer=shared / "data/20B_tokenizer.json",
        data_file=text / "wiki.valid.tokens",
        valid_file=text / "wiki.test.tokens",
        test_file=text / "wiki.test.raw",
        max_steps=3,
        proj_dir=tmp_path / "run",
    )
    ran = execute([*launcher(4), "-m", "rwkvtrain.finetune", *flags], on_gpu=True)
    assert ran.returncode == 0, ran.stderr
    assert "DeepSpeed ZeRO-2, fp16, 4 processes on Tesla V100" in ran.stdout
    assert "CUDA graphs: on" in ran.stdout
    assert len(curve(tmp_path / "run", "valid_loss")) == 2
    assert (tmp_path / "run/checkpoints/step-00000003/state.json").is_file()


def test_smollm2_trains_validates_and_generates_offline(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        weights.read_model(name)  # which downloads it, with its tokenizer
    except UserError as error:
        if "the Hub did not supply it" not in str(error):
            raise
        pytest.skip(f"needs {name} from the Hub")
    chats = (
        json.dumps({"prompt": f"What follows {n}?", "response": f"{n + 1}"}) for n in range(20)
    )
    (tmp_path / "chats.jsonl").write_text("\n".join(chats))
    training = as_flags(load_model=name, data_file=tmp_path / "chats.jsonl", valid_fraction=0.1)
    training += as_flags(lora_rank=8, batch_size=2, max_steps=2, proj_dir=tmp_path / "run")
    sampling = as_flags(load_model=tmp_path / "run", chat=True, prompt="Hi", max_new_tokens=3)
    for words in (["finetune", *training], ["generate", *sampling]):
        command = [sys.executable, "-m", "rwkvtrain", *words]
        ran = execute(command, {"HF_HUB_OFFLINE": "1"}, on_gpu=True)
        assert ran.returncode == 0, ran.stderr
        assert "Kernels: cuda" in ran.stdout + ran.stderr
    assert len(curve(tmp_path / "run", "valid_loss")) == 2
