"""How many torch calls a step of the reference depth makes. On a GPU each would be a launch."""

import pytest
import torch

from rwkvtrain.config.settings import Settings
from rwkvtrain.tools.bench import launches, steps
from tests.conftest import cuda_backend

CPU = torch.device("cpu")


@pytest.mark.slow
@pytest.mark.parametrize(("deepspeed", "budget"), [(None, 657), ("zero2-v100", 961)])
def test_the_budget_of_an_fp16_step_of_18_spiking_blocks(deepspeed, budget, monkeypatch):
    """With the CUDA kernels, emulated: the CPU's own would add calls to widen their inputs.

    Each budget is 10% over the count in docs/performance.md.
    """
    shape = {"n_layer": 18, "n_embd": 64, "ctx_len": 2, "batch_size": 1}
    settings = Settings(model_type="SpikeGPT", precision="fp16", deepspeed=deepspeed, **shape)
    model = steps.live_model(settings, CPU)
    model.backend = cuda_backend()
    monkeypatch.setattr(steps, "live_model", lambda *_: model)
    with steps.our_step(settings, CPU) as step:
        while step().skipped:  # a skipped step makes fewer calls
            pass
        with launches.TorchCalls() as calls:
            assert not step().skipped
    print(calls.counts.total(), calls.counts)
    assert calls.counts["mm"] >= 18 * 7 * 3
    assert calls.counts.total() <= budget, calls.counts
