"""The step on which ZeRO's loss scale grows is a step like any other."""

import json

import pytest
import torch

from tests.runs import TINY, assert_same_bits, curve, final_weights, launch_many

pytest.importorskip("deepspeed")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("scale growth")]

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
ENGINES = {
    "zero1": {"stage": 1},
    "zero2": {"stage": 2},
    "zero2-offload": {"stage": 2, **OFFLOAD},
    "zero3": {"stage": 3},
    "zero3-offload": {"stage": 3, **OFFLOAD},
}
# With so large an epsilon and no clipping, AdamW's step follows the size of the gradient.
FLAGS = {"adam_eps": 1.0, "lr_init": 0.1, "lr_schedule": "constant", "grad_clip": 1e4}
FLAGS |= {"warmup_steps": 0, "n_layer": 1, "max_steps": 4, "precision": "fp16"}


def write_config(path, zero, window):
    fp16 = {"initial_scale_power": 5, "loss_scale_window": window}
    path.write_text(json.dumps({"zero_optimization": zero, "fp16": fp16}))
    return path


@pytest.fixture(scope="module")
def home(tmp_path_factory, text_file):
    folder = tmp_path_factory.mktemp("growth")
    runs = []
    for name, zero in ENGINES.items():
        usual = TINY | FLAGS | {"data_file": text_file}
        steady = usual | {"deepspeed": write_config(folder / f"{name}-100.json", zero, 100)}
        growing = usual | {"deepspeed": write_config(folder / f"{name}-1.json", zero, 1)}
        resumed = growing | {"proj_dir": folder / f"{name}-resumed", "resume": True}
        runs.append(steady | {"proj_dir": folder / f"{name}-steady"})
        runs.append(growing | {"proj_dir": folder / name})
        runs += [resumed | {"signal_at": 2}, resumed]
    launch_many(2, runs, folder)
    return folder


@pytest.mark.parametrize("name", ENGINES)
def test_it_follows_a_run_whose_scale_stays(home, name):
    growing, steady = home / name, home / f"{name}-steady"
    assert curve(growing, "loss_scale") == [32, 32, 64, 128]
    assert curve(steady, "loss_scale") == [32] * 4
    assert curve(growing, "grad_norm") == pytest.approx(curve(steady, "grad_norm"), rel=1e-3)
    torch.testing.assert_close(final_weights(growing), final_weights(steady), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ENGINES)
def test_a_resume_from_that_step_ends_on_the_same_bits(home, name):
    resumed = home / f"{name}-resumed"
    assert_same_bits(resumed, home / name)
    assert curve(resumed, "loss_scale") == curve(home / name, "loss_scale")
