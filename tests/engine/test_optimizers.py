"""Any optimizer behind the interface is unscaled, clipped, skipped and resumed."""

import pytest
import torch
from safetensors.torch import load_file

from rwkvtrain.engine import optimizers, plain
from tests import worker
from tests.runs import TINY, assert_same_bits, curve


class Momentum(optimizers.Optimizer):
    def __init__(self, groups, settings):
        self.inner = torch.optim.SGD(groups, momentum=0.9)

    def state_names(self, weight_name):
        return ("momentum_buffer",)

    def blank_state(self, like):
        return {"momentum_buffer": torch.zeros_like(like)}


@pytest.fixture
def run(monkeypatch, text_file):
    monkeypatch.setattr(plain, "make_optimizer", Momentum)
    return lambda **more: worker.run(**TINY | {"data_file": text_file} | more)


def momentum_after(folder, step):
    state = load_file(folder / f"checkpoints/step-{step:08}/optimizer.safetensors")
    assert all(key.endswith(".momentum_buffer") for key in state)
    return torch.cat([tensor.flatten() for tensor in state.values()])


@pytest.mark.parametrize("grad_clip", [0, 0.01])
def test_it_steps_on_the_unscaled_and_clipped_gradient(run, tmp_path, grad_clip):
    run(proj_dir=tmp_path, precision="fp16", grad_clip=grad_clip, max_steps=1)
    expected = grad_clip or curve(tmp_path, "grad_norm")[0]
    assert momentum_after(tmp_path, 1).norm() == pytest.approx(expected, rel=1e-4)


def test_it_skips_an_overflow_and_resumes_to_the_same_bits(run, tmp_path):
    flags = {"max_steps": 6, "overflow_at": [3], "save_every": 1, "keep_last": 0}
    run(proj_dir=tmp_path / "alone", **flags)
    assert torch.equal(*(momentum_after(tmp_path / "alone", step) for step in (2, 3)))
    run(proj_dir=tmp_path / "resumed", signal_at=4, **flags)
    run(proj_dir=tmp_path / "resumed", resume=True, **flags)
    assert_same_bits(tmp_path / "alone", tmp_path / "resumed")
