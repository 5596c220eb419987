"""ZeRO's shortened step, beside DeepSpeed's own."""

import json

import pytest
import torch

from tests.gpu.helpers import run
from tests.runs import curve, final_weights


@pytest.mark.parametrize(
    ("more", "scale_power", "overflows"),
    [
        ({"grad_clip": 0.05}, 10, True),
        ({"grad_clip": 100, "grad_accum": 2, "max_steps": 2}, 6, False),
        ({"grad_clip": 100, "grad_accum": 2}, 11, True),
    ],
    ids=["clipped, after an overflow", "summed in fp32", "summed in fp32, after an overflow"],
)
@pytest.mark.parametrize("overlap_comm", [False, True])
def test_it_takes_the_steps_that_deepspeed_takes(
    overlap_comm, more, scale_power, overflows, tmp_path, text_file, monkeypatch
):
    config = {"zero_optimization": {"stage": 2, "overlap_comm": overlap_comm}}
    config["fp16"] = {"initial_scale_power": scale_power}
    (path := tmp_path / "zero2.json").write_text(json.dumps(config))
    # With so large an epsilon, AdamW's step follows the size of the gradient.
    flags = {"adam_eps": 1.0, "lr_init": 0.5, "warmup_steps": 0, "max_steps": 1} | more
    flags |= {"deepspeed": path, "n_layer": 1, "precision": "fp16", "cuda_graphs": "off"}
    run(tmp_path / "ours", text_file, **flags)
    monkeypatch.setattr("rwkvtrain.engine.zero_passes.shorten", lambda *_: None)
    run(tmp_path / "theirs", text_file, **flags)
    for key in ("loss", "grad_norm", "loss_scale"):
        assert curve(tmp_path / "ours", key) == pytest.approx(curve(tmp_path / "theirs", key), 1e-4)
    assert (curve(tmp_path / "ours", "loss_scale")[0] < 2**scale_power) == overflows
    weights = final_weights(tmp_path / "ours"), final_weights(tmp_path / "theirs")
    torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-6)
