"""Real CUDA graphs, and runs in a card's own precision. `pytest --gpu` runs these."""

import pytest
import torch

from rwkvtrain.models.loss import Objective
from tests import worker
from tests.runs import assert_same_bits, curve

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and --gpu"),
]

SMALL = {"n_layer": 4, "n_embd": 128, "ctx_len": 128, "batch_size": 4, "max_steps": 8}
CASES = {
    "SpikeGPT": {"model_type": "SpikeGPT", "precision": "fp16", "grad_accum": 2},
    "SpikeGPT under ZeRO-2": {"model_type": "SpikeGPT", "deepspeed": "zero2-v100", "grad_accum": 2},
    "RWKV-7 under ZeRO-2": {"model_type": "RWKV-7", "deepspeed": "zero2"},
    "RWKV-6 with grad_cp": {"model_type": "RWKV-6", "grad_cp": True},
    "GPT": {"model_type": "GPT"},
    "Muon in fp16 under ZeRO-2": {"optimizer": "muon", "precision": "fp16", "deepspeed": "zero2"},
}


@pytest.mark.parametrize("case", CASES)
def test_graphs_follow_ordinary_steps_and_resume_to_the_same_bits(case, tmp_path, text_file):
    def run(name, **more):
        worker.run(proj_dir=tmp_path / name, data_file=text_file, **SMALL, **CASES[case], **more)

    run("eager", cuda_graphs="off")
    run("replayed", cuda_graphs="on")
    assert curve(tmp_path / "replayed") == pytest.approx(curve(tmp_path / "eager"), rel=1e-4)
    run("resumed", cuda_graphs="on", signal_at=4)
    run("resumed", cuda_graphs="on", resume=True)
    assert_same_bits(tmp_path / "replayed", tmp_path / "resumed")


def test_lora_over_four_bits_in_fp16_follows_the_cpu(tmp_path, text_file):
    pytest.importorskip("bitsandbytes")
    base = worker.run(proj_dir=tmp_path / "base", data_file=text_file, **SMALL).final
    tuning = SMALL | {"data_file": text_file, "load_model": base, "lora_rank": 2, "quant": "nf4"}
    worker.run(proj_dir=tmp_path / "cpu", device="cpu", **tuning)
    worker.run(proj_dir=tmp_path / "card", precision="fp16", **tuning)
    assert curve(tmp_path / "card") == pytest.approx(curve(tmp_path / "cpu"), abs=0.05)


@pytest.mark.slow
def test_compiled_blocks_follow_ordinary_ones(tmp_path, text_file):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs an Ampere card or newer")
    for name in ("ordinary", "compiled"):
        more = {"model_type": "GPT", "precision": "fp32", "compile": name == "compiled"}
        worker.run(proj_dir=tmp_path / name, data_file=text_file, **SMALL, **more)
    assert curve(tmp_path / "compiled") == pytest.approx(curve(tmp_path / "ordinary"), rel=1e-4)


def test_a_run_goes_on_after_a_recording_that_the_driver_rejects(
    monkeypatch, tmp_path, text_file, capsys
):
    def forward(self, *batch, real=Objective.forward):
        if torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()
        return real(self, *batch)

    worker.run(proj_dir=tmp_path / "eager", data_file=text_file, cuda_graphs="off", **SMALL)
    monkeypatch.setattr(Objective, "forward", forward)
    worker.run(proj_dir=tmp_path / "auto", data_file=text_file, **SMALL)
    assert "CUDA graphs: off; this model could not be recorded" in capsys.readouterr().out
    assert_same_bits(tmp_path / "eager", tmp_path / "auto")
    assert torch.rand(1, device="cuda") < 1
